"""The messages between the engine and a constraint's process."""

import enum
import struct
from typing import NamedTuple

_HEADER = struct.Struct("<BqqI")


class Kind(enum.IntEnum):
    COMPILE = 0  # to the process: the payload is a grammar, and the value its allowance in milliseconds
    ADVANCE = 1  # to the process: the value is the sequence's next token
    FORGET = 2  # to the process: the sequence has ended
    MASK = 3  # from it: the payload has a bit for each token that may come next
    COMPLETE = 4  # from it: nothing can follow
    ERROR = 5  # from it: the payload says why


class Message(NamedTuple):
    kind: Kind
    sequence: int = 0  # 0 stands for the grammar itself
    value: int = 0
    payload: bytes = b""

    def to_bytes(self) -> bytes:
        return _HEADER.pack(self.kind, self.sequence, self.value, len(self.payload)) + self.payload


def take_messages(received: bytearray) -> list[Message]:
    """Removes the whole messages from the front of `received`, and returns them."""
    messages = []
    while len(received) >= _HEADER.size:
        kind, sequence, value, size = _HEADER.unpack_from(received)
        end = _HEADER.size + size
        if len(received) < end:
            break
        messages.append(Message(Kind(kind), sequence, value, bytes(received[_HEADER.size : end])))
        del received[:end]
    return messages
