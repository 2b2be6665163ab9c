"""The engine's handle on the fork server: a small process that indexes the vocabulary once, and forks for each
constraint. A fork takes a millisecond, where starting Python and indexing would take a second.
"""

import contextlib
import itertools
import json
import os
import socket
import struct
import subprocess
import sys
import weakref
from typing import NamedTuple

ORDER = struct.Struct("<q")  # a process's number: with a socket attached it is started, and without one it is killed


class Vocabulary(NamedTuple):
    tokens: list[bytes]  # the text of each id that the model can generate
    special_ids: list[int]  # these match no text, only a grammar's reference to the token
    eos_ids: list[int]
    tokenizer: str  # as tokenizer.json

    def to_bytes(self) -> bytes:
        return json.dumps([[token.hex() for token in self.tokens], *self[1:]]).encode()

    @classmethod
    def from_bytes(cls, encoded: bytes) -> "Vocabulary":
        tokens, *rest = json.loads(encoded)
        return cls([bytes.fromhex(token) for token in tokens], *rest)


def _shut_down(control: socket.socket, process: "subprocess.Popen[bytes]", owner: int) -> None:
    if os.getpid() == owner:
        with contextlib.suppress(OSError):
            control.shutdown(socket.SHUT_RDWR)  # a fork of this process may hold the socket open
        process.wait()
    control.close()


class ForkServer:
    """The server and its children end when this object does, or when this process does in any way."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._owner = os.getpid()
        self._numbers = itertools.count()
        self._control, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", f"{__package__}.worker", str(theirs.fileno())],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                process_group=0,  # so that Ctrl-C in a terminal does not reach it
            )
        weakref.finalize(self, _shut_down, self._control, self._process, self._owner)
        assert self._process.stdin is not None
        assert self._process.stderr is not None
        encoded = vocabulary.to_bytes()
        with contextlib.suppress(BrokenPipeError), self._process.stdin as pipe:
            pipe.write(ORDER.pack(len(encoded)) + encoded)
        with self._process.stderr as complaints:
            if not self._control.recv(1):
                cause = complaints.read().decode(errors="replace").strip().rpartition("\n")[2]
                raise ValueError(f"the output of a model with this tokenizer cannot be constrained: {cause}")

    @property
    def usable(self) -> bool:
        return os.getpid() == self._owner and self._process.poll() is None

    def fork(self) -> tuple[int, socket.socket]:
        """Returns the number of a new process, and a non-blocking socket to it."""
        number = next(self._numbers)
        ours, theirs = socket.socketpair()
        with theirs:
            socket.send_fds(self._control, [ORDER.pack(number)], [theirs.fileno()])
        ours.setblocking(False)
        return number, ours

    def kill(self, number: int) -> None:
        if os.getpid() == self._owner:
            with contextlib.suppress(OSError):  # the server has ended, and its children with it
                self._control.send(ORDER.pack(number))
