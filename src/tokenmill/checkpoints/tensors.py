"""A checkpoint's tensors."""

import abc
import json
import math
import mmap
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open

from ..formats import Stored

FLOATS = (torch.float32, torch.float16, torch.bfloat16)
_DTYPES = {
    **{"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16},
    **{"F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2, "BOOL": torch.bool, "U8": torch.uint8},
    **{"I8": torch.int8, "I16": torch.int16, "I32": torch.int32, "I64": torch.int64},
}


class Tensors(abc.ABC):
    """In any format of file, tensors have the names and layouts of the model's float checkpoint in transformers."""

    @abc.abstractmethod
    def __contains__(self, name: str) -> bool: ...

    @abc.abstractmethod
    def unread(self) -> list[str]: ...

    @abc.abstractmethod
    def read(self, name: str, shape: Sequence[int]) -> torch.Tensor:
        """Floats, even if it is stored quantised. They may be a view of the file."""

    def matrix(self, name: str, shape: tuple[int, int]) -> Stored:
        """As it is stored: floats, or codes."""
        return self.read(name, shape)

    def matrix_in_stack(self, name: str, shape: tuple[int, int, int], index: int) -> Stored:
        return self.read(name, shape)[index]


class Entry(NamedTuple):
    file: Path
    start: int  # of its bytes
    dtype: torch.dtype | str  # as the file spells it, if it is none that we know
    shape: tuple[int, ...]


def _entries(file: Path) -> Iterator[tuple[str, Entry]]:
    try:
        with safe_open(file, "pt"):  # proves that the header is sound, and that its tensors fill the file
            pass
    except SafetensorError as error:
        raise ValueError(f"{file} is truncated or damaged: {error}") from None
    with file.open("rb") as stream:
        header = json.loads(stream.read(int.from_bytes(stream.read(8), "little")))
        data = stream.tell()
    header.pop("__metadata__", None)
    for name, fields in sorted(header.items()):
        dtype = _DTYPES.get(fields["dtype"], fields["dtype"])
        yield name, Entry(file, data + fields["data_offsets"][0], dtype, tuple(fields["shape"]))


def _mapped(file: Path, start: int, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    size, skipped = math.prod(shape) * dtype.itemsize, start % mmap.ALLOCATIONGRANULARITY
    if not size:
        return torch.empty(shape, dtype=dtype)
    with file.open("rb") as stream:
        mapping = mmap.mmap(stream.fileno(), skipped + size, access=mmap.ACCESS_COPY, offset=start - skipped)
    data = torch.frombuffer(mapping, dtype=torch.uint8, offset=skipped)
    return (data.clone() if start % dtype.itemsize else data).view(dtype).view(shape)


class SafeTensors(Tensors):
    """Each read maps its bytes anew, so the file's pages leave the process's memory with the tensor.

    Headers are parsed once: that of a quantised mixture of experts lists tens of thousands of tensors.
    """

    def __init__(self, files: Sequence[Path], origin: str) -> None:
        self._origin = origin
        self._read: set[str] = set()
        self.entries = {name: entry for file in files for name, entry in _entries(file)}

    def __contains__(self, name: str) -> bool:
        return name in self.entries

    def unread(self) -> list[str]:
        """Old checkpoints store RoPE's frequencies, which follow from the config, so those do not count."""
        return [name for name in self.entries if name not in self._read and not name.endswith("inv_freq")]

    def entry(self, name: str) -> Entry:
        if name not in self.entries:
            raise ValueError(f"{self._origin} lacks the tensor {name}")
        return self.entries[name]

    def fault(self, name: str, problem: str) -> ValueError:
        return ValueError(f"{self.entry(name).file}: {name} {problem}")

    def peek(self, name: str) -> torch.Tensor:
        """A view of the file: only the parts that are used get read. It still counts as unread."""
        file, start, dtype, shape = self.entry(name)
        if isinstance(dtype, str):
            raise self.fault(name, f"is of the type {dtype}, which is not supported")
        return _mapped(file, start, dtype, shape)

    def raw(self, name: str, shape: Sequence[int] | None = None, dtypes: Sequence[torch.dtype] = ()) -> torch.Tensor:
        """As `peek`, checked against what is given. A single value may be stored in any shape."""
        entry = self.entry(name)
        if dtypes and entry.dtype not in dtypes:
            wanted = " or ".join(str(dtype).removeprefix("torch.") for dtype in dtypes)
            raise self.fault(name, f"is {entry.dtype}, but config.json implies {wanted}")
        shape = entry.shape if shape is None else tuple(shape)
        if entry.shape != shape and not math.prod(entry.shape) == math.prod(shape) == 1:
            raise self.fault(name, f"has shape {list(entry.shape)}, but config.json implies {list(shape)}")
        self._read.add(name)
        return self.peek(name).view(shape)

    def read(self, name: str, shape: Sequence[int]) -> torch.Tensor:
        return self.raw(name, shape, FLOATS)
