"""Reads the bytes of weights. Files are not mapped: one that shrank would then end the process with SIGBUS."""

import contextlib
import io
import math
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, NamedTuple, Self

import numpy as np
import torch

from ..runtime.memory import fresh

_CHUNK = 1 << 19  # bytes that are read and then checked while they are still in the processor's cache

# The smallest bit pattern that is no finite number. All above it, and the same with the sign bit set, are none either.
_FIRST_NOT_FINITE = {
    torch.float64: 0x7FF << 52,
    torch.float32: 0xFF << 23,
    torch.float16: 0x1F << 10,
    torch.bfloat16: 0xFF << 7,
    torch.float8_e5m2: 0x1F << 2,
    torch.float8_e4m3fn: 0x7F,
}


class TensorInfo(NamedTuple):
    """What a header says of a tensor's size."""

    name: str
    shape: tuple[int, ...]
    nbytes: int
    is_float: bool  # of 16 bits or more, so that `quant` applies to it


def are_finite(octets: np.ndarray, dtype: torch.dtype) -> bool:
    """Whether all values are finite. Two integer maxima are much faster than a test of 8-bit or 16-bit floats."""
    first = _FIRST_NOT_FINITE[dtype]
    sign = 1 << 8 * dtype.itemsize - 1
    signed = octets.view(f"i{dtype.itemsize}")
    unsigned = octets.view(f"u{dtype.itemsize}")
    return int(signed.max()) < first and int(unsigned.max()) < sign + first


class WeightFile(NamedTuple):
    """A file as it was when its header was read."""

    path: Path
    size: int
    modified_ns: int = 0

    @classmethod
    def at(cls, path: Path) -> Self:
        if not path.is_file():
            raise FileNotFoundError(f"{path} is missing")
        status = path.stat()
        return cls(path=path, size=status.st_size, modified_ns=status.st_mtime_ns)

    def __str__(self) -> str:
        return str(self.path)

    @contextlib.contextmanager
    def opened(self) -> Iterator[io.BufferedReader]:
        """Opens the file, and checks after the block that it is still the one whose header was read."""
        with self.path.open("rb") as stream:
            yield stream
            status = os.fstat(stream.fileno())
        if (status.st_size, status.st_mtime_ns) != (self.size, self.modified_ns):
            raise ValueError(f"{self} was truncated or changed while it was being loaded")

    def read(
        self, name: str, start: int, shape: Sequence[int], dtype: torch.dtype, *, finite: bool = True
    ) -> torch.Tensor:
        """Reads the tensor `name` from the byte offset `start` into new memory, and checks that it is `finite`."""
        data = fresh([math.prod(shape) * dtype.itemsize], torch.uint8)
        octets = data.numpy()
        with self.opened() as stream:
            stream.seek(start)
            for at in range(0, len(octets), _CHUNK):
                chunk = octets[at : at + _CHUNK]
                if stream.readinto(chunk.data) < len(chunk):
                    raise ValueError(f"{self} is truncated: it ends before the tensor {name} does")
                if finite and dtype in _FIRST_NOT_FINITE and not are_finite(chunk, dtype):
                    raise ValueError(f"{self}: {name} holds NaN or infinity")
        return data.view(dtype).view(tuple(shape)) if len(octets) else torch.empty(tuple(shape), dtype=dtype)


RemoteFile = tuple[WeightFile, contextlib.AbstractContextManager[IO[bytes]]]  # not downloaded, and a stream of it
