"""Writes JSON of any size, a piece at a time."""

import json
from collections.abc import Iterator
from typing import Any

to_json = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode


def json_pieces(value: Any) -> Iterator[str]:
    """Yields the value's JSON. An iterator in it stands for an array, whose items are made only as they are written."""
    try:
        yield to_json(value)
    except TypeError:
        if not isinstance(value, dict | list | Iterator):
            raise
        is_object = isinstance(value, dict)
        yield "{" if is_object else "["
        for index, item in enumerate(value):
            yield "," * bool(index) + (f"{to_json(item)}:" if is_object else "")
            yield from json_pieces(value[item] if isinstance(value, dict) else item)
        yield "}" if is_object else "]"
