"""Measures JSON against the limits before it is parsed."""

import numpy as np

from .. import limits

_NOT_STRUCTURE = bytes(set(range(256)).difference(b'"[]{},'))


def check_json_size(text: bytes) -> None:
    """Raises ValueError past a limit. Parsed, a small value takes up to 50 times the memory of its text."""
    unescaped = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(unescaped.translate(None, _NOT_STRUCTURE), np.uint8)
    quotes = marks == ord('"')
    outside = marks[~(np.logical_xor.accumulate(quotes) | quotes)].tobytes()
    brackets = outside.translate(bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff"), b",")  # +1 and -1 as int8
    if (np.count_nonzero(quotes) + len(brackets)) // 2 > limits.JSON_NODES:
        raise ValueError(f"the JSON has more than {limits.JSON_NODES} objects, arrays and strings")
    if len(outside) - len(brackets) >= limits.JSON_ITEMS:
        raise ValueError(f"the JSON has more than {limits.JSON_ITEMS} items")
    if np.frombuffer(brackets, np.int8).cumsum().max(initial=0) > limits.JSON_DEPTH:
        raise ValueError(f"the JSON is nested more than {limits.JSON_DEPTH} deep")
