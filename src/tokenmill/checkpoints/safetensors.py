"""The safetensors format: the length of a JSON header, the header, and then the tensors' bytes without gaps.

The library of that name maps a whole file, which fails for one that is larger than memory or than `ulimit -v`.
"""

import json
import math
import re
import reprlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

import torch

from ..formats import SPAN
from . import limits
from .config import parse_object
from .file_matrix import Extent, FileMatrix, float_encoding
from .storage import TensorInfo, WeightFile
from .tensors import FLOATS, RowReader, Tensors

_DTYPES = {
    **{"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16},
    **{"F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2, "BOOL": torch.bool},
    **{"I8": torch.int8, "I16": torch.int16, "I32": torch.int32, "I64": torch.int64},
    **{"U8": torch.uint8, "U16": torch.uint16, "U32": torch.uint32, "U64": torch.uint64},
}
_MAX_NDIM = 16
_PIECE_BYTES = 1 << 24
_BODY = ("embed_tokens.", "layers.", "norm.")  # a model that was saved without its head has these at the top
PADDLE_EMBEDDING = "ernie.embed_tokens.weight"  # marks a checkpoint that Paddle wrote

# Old checkpoints store RoPE's tables and causal masks, which follow from the config. Quantised ones may store scales
# for a cache of 8 bits, which only an FP8 `kv_cache` reads.
_REDUNDANT = re.compile(
    r"(inv_freq|\.(cos|sin)_cached|\.masked_bias|\.causal_mask|\.(attn|attention)\.bias"
    r"|\.([qkv]|kv|prob)_(scale|zero_point)|\.[kv]_proj\.output_scale|\.cache[kv]_matmul\.activation_\w+)$"
)


class Entry(NamedTuple):
    """The place, dtype and shape of one tensor in a file."""

    file: WeightFile
    name: str  # in the file
    start: int  # of its bytes
    nbytes: int
    dtype: torch.dtype | str  # as the file spells it, if it is none that we know
    shape: tuple[int, ...]


def _are_counts(values: Any) -> bool:
    return isinstance(values, list) and all(type(value) is int and 0 <= value < 2**63 for value in values)


def _damaged(file: WeightFile, problem: str) -> ValueError:
    return ValueError(f"{file} is truncated or damaged: {problem}")


def _entry(file: WeightFile, name: str, fields: Any, data_start: int) -> Entry:
    match fields:
        case {"dtype": str(dtype_name), "shape": shape, "data_offsets": [begin, end]} if (
            _are_counts(shape) and len(shape) <= _MAX_NDIM and _are_counts([begin, end]) and begin <= end
        ):
            dtype = _DTYPES.get(dtype_name, dtype_name)
        case _:
            raise _damaged(file, f"its header describes {name} as {reprlib.repr(fields)}")
    fills = isinstance(dtype, str) or math.prod(shape) * dtype.itemsize == end - begin
    if not fills or math.prod(filter(None, shape)) >= 2**60:  # torch counts even an empty tensor's strides in int64
        raise _damaged(file, f"{name} has {end - begin} bytes, which is not {dtype_name} of shape {shape}")
    return Entry(file=file, name=name, start=data_start + begin, nbytes=end - begin, dtype=dtype, shape=tuple(shape))


def read_header(file: WeightFile, stream: IO[bytes]) -> list[Entry]:
    """Returns the tensors of `file`, in the order of their bytes. `stream` must be at its start."""
    prefix = stream.read(8)
    if prefix == b"version ":
        raise _damaged(file, "it is a Git LFS pointer, which `git lfs pull` replaces with the weights")
    length = int.from_bytes(prefix, "little")
    if 8 + length > file.size:
        raise _damaged(file, "its header runs past the end of the file")
    if length > limits.HEADER_BYTES:
        raise _damaged(file, f"its header is larger than {limits.HEADER_BYTES} bytes")
    header = parse_object(stream.read(length), f"{file} is truncated or damaged: its header")
    header.pop("__metadata__", None)
    position = 8 + length
    entries = [_entry(file, name, fields, position) for name, fields in header.items()]
    entries.sort(key=lambda entry: (entry.start, entry.nbytes))
    for entry in entries:
        if entry.start != position:
            raise _damaged(file, f"{entry.name} does not start where the tensor before it ends")
        position += entry.nbytes
        if position > file.size:
            raise _damaged(file, f"it ends before the tensor {entry.name} does")
    if position != file.size:
        raise _damaged(file, f"{file.size - position} bytes follow its last tensor")
    return entries


def _local_header(path: Path) -> list[Entry]:
    file = WeightFile.at(path)
    with path.open("rb") as stream:
        return read_header(file, stream)


def by_name(headers: Iterable[Sequence[Entry]], weight_map: Mapping[str, str]) -> dict[str, Entry]:
    """Merges the shards' headers, under the names that a model with an LM head gives its tensors.

    The index's `weight_map` decides where two shards hold the same name.
    """
    entries: dict[str, Entry] = {}
    for entry in (entry for header in headers for entry in header):
        earlier = entries.setdefault(entry.name, entry)
        shard = weight_map.get(entry.name)
        if earlier is not entry and shard is None:
            raise ValueError(f"{entry.name} is both in {earlier.file} and in {entry.file}")
        if shard == entry.file.path.name:
            entries[entry.name] = entry
    if any(name.startswith(_BODY[0]) for name in entries):
        for name in [name for name in entries if name.startswith(_BODY)]:
            if entries.setdefault(f"model.{name}", entries[name]) is not entries.pop(name):
                raise ValueError(f"{entries[f'model.{name}'].file} has both {name} and model.{name}")
    if PADDLE_EMBEDDING in entries:  # Paddle saves through NumPy, where its bfloat16 is uint16
        entries |= {
            n: entry._replace(dtype=torch.bfloat16) for n, entry in entries.items() if entry.dtype == torch.uint16
        }
    return dict(sorted(entries.items()))


def inventory_of(entries: Mapping[str, Entry]) -> list[TensorInfo]:
    return [
        TensorInfo(name=name, shape=entry.shape, nbytes=entry.nbytes, is_float=entry.dtype in FLOATS)
        for name, entry in entries.items()
    ]


def refuse_types(entries: Mapping[str, Entry], *, quantized: bool) -> None:
    """Refuses a layer's matrix of a type that no reader takes, or that needs a quantisation config and has none."""
    for name, entry in entries.items():
        if len(entry.shape) < 2 or not (".layers." in name and name.endswith("weight")):
            continue
        if isinstance(entry.dtype, str):
            raise ValueError(f"{entry.file}: {name} is of the type {entry.dtype}, which is not supported")
        if entry.dtype not in FLOATS and not quantized:
            raise ValueError(f"{entry.file}: {name} is {entry.dtype}, but config.json has no quantization_config")


def _pieces(entry: Entry) -> Iterator[torch.Tensor]:
    for at in range(0, entry.nbytes, _PIECE_BYTES):
        yield entry.file.read(entry.name, entry.start + at, [min(entry.nbytes - at, _PIECE_BYTES)], torch.uint8)


def _same_tensor(one: Entry, other: Entry) -> bool:
    alike = (one.dtype, one.shape, one.nbytes) == (other.dtype, other.shape, other.nbytes)
    return alike and all(map(torch.equal, _pieces(one), _pieces(other)))


def copy_alone(name: str, entry: Entry, target: Path) -> None:
    """Writes a file with one tensor, a piece at a time, so that the tensor may be of any size and type."""
    dtype_name = next((dtype_name for dtype_name, dtype in _DTYPES.items() if dtype == entry.dtype), entry.dtype)
    header = json.dumps({name: {"dtype": dtype_name, "shape": entry.shape, "data_offsets": [0, entry.nbytes]}}).encode()
    header += b" " * (-len(header) % 8)
    with target.open("xb") as stream:
        stream.write(len(header).to_bytes(8, "little") + header)
        for piece in _pieces(entry):
            stream.write(piece.numpy().data)


class SafeTensors(Tensors):
    """The tensors of safetensors shards. Headers are parsed once, as they may list tens of thousands."""

    def __init__(self, files: Sequence[Path], origin: str, weight_map: Mapping[str, str] | None = None) -> None:
        self._origin = origin
        self._read: set[str] = set()
        self.entries = by_name(map(_local_header, files), weight_map or {})

    def __contains__(self, name: str) -> bool:
        return name in self.entries

    def unread(self) -> list[str]:
        return [name for name in self.entries if name not in self._read and not self.is_redundant(name)]

    def is_redundant(self, name: str) -> bool:
        """Whether a model that has no place for this tensor loses nothing."""
        return bool(_REDUNDANT.search(name)) or self._is_zero_bias(name)

    def _is_zero_bias(self, name: str) -> bool:
        """Whether this is a bias of zeros, which AutoGPTQ stores where the model has none."""
        if (entry := self.entries.get(name)) is None:
            return False
        is_vector = entry.dtype in FLOATS and len(entry.shape) == 1 and entry.shape[0] <= limits.VOCAB_SIZE
        return name.endswith(".bias") and is_vector and not self.peek(name).any()

    def equals(self, other: "SafeTensors") -> bool:
        """Whether both have the same tensors, bit for bit."""
        pairs = zip(self.entries.values(), other.entries.values(), strict=True)
        return self.entries.keys() == other.entries.keys() and all(_same_tensor(*pair) for pair in pairs)

    def entry(self, name: str) -> Entry:
        if name not in self.entries:
            raise ValueError(f"{self._origin} lacks the tensor {name}")
        return self.entries[name]

    def fault(self, name: str, problem: str) -> ValueError:
        """Returns an error that names the tensor and its file."""
        entry = self.entry(name)
        return ValueError(f"{entry.file}: {entry.name} {problem}")

    def _dtype(self, name: str) -> torch.dtype:
        if isinstance(dtype := self.entry(name).dtype, str):
            raise self.fault(name, f"is of the type {dtype}, which is not supported")
        return dtype

    def peek(self, name: str) -> torch.Tensor:
        """Reads a tensor as it is stored, finite or not. It still counts as unread."""
        entry = self.entry(name)
        return entry.file.read(entry.name, entry.start, entry.shape, self._dtype(name), finite=False)

    def mark_read(self, name: str) -> None:
        """Counts a tensor as read, if there is one of this name."""
        self._read.add(name)

    def raw(
        self, name: str, shape: Sequence[int], dtypes: Sequence[torch.dtype] = (), index: int | slice | None = None
    ) -> torch.Tensor:
        """Reads a tensor, or only `index` of its first axis, after checking its shape and that it has one of `dtypes`.

        A single value may be stored in any shape.
        """
        entry = self.entry(name)
        if dtypes and entry.dtype not in dtypes:
            wanted = " or ".join(str(dtype).removeprefix("torch.") for dtype in dtypes)
            raise self.fault(name, f"is {entry.dtype}, but config.json implies {wanted}")
        if entry.shape != tuple(shape) and not math.prod(entry.shape) == math.prod(shape) == 1:
            raise self.fault(name, f"has shape {list(entry.shape)}, but config.json implies {list(shape)}")
        self._read.add(name)
        if index is None:
            return entry.file.read(entry.name, entry.start, shape, self._dtype(name))
        first, lead = (index, []) if isinstance(index, int) else (index.start, [index.stop - index.start])
        start = entry.start + entry.nbytes // shape[0] * first
        return entry.file.read(entry.name, start, [*lead, *shape[1:]], self._dtype(name))

    def read(self, name: str, shape: Sequence[int]) -> torch.Tensor:
        return self.raw(name, shape, FLOATS)

    def row_reader(self, name: str, shape: tuple[int, int]) -> RowReader:
        return lambda rows: self.raw(name, shape, FLOATS, rows)

    def read_in_stack(self, name: str, shape: Sequence[int], index: int) -> torch.Tensor:
        return self.raw(name, shape, FLOATS, index)

    def locate(self, name: str, shape: tuple[int, int]) -> FileMatrix | None:
        return self._located(name, shape, 0, lambda: self.read(name, shape))

    def locate_in_stack(self, name: str, shape: tuple[int, int, int], index: int) -> FileMatrix | None:
        return self._located(name, shape, index, lambda: self.read_in_stack(name, shape, index))

    def _located(
        self, name: str, shape: tuple[int, ...], index: int, read: Callable[[], torch.Tensor]
    ) -> FileMatrix | None:
        entry = self.entry(name)
        *_, rows, width = shape
        if isinstance(dtype := entry.dtype, str) or dtype not in FLOATS or entry.shape != shape:
            return None
        if width % SPAN or not entry.nbytes:
            return None
        self.mark_read(name)
        start = entry.start + index * rows * width * dtype.itemsize
        extent = Extent.of(entry.file, float_encoding(dtype), start, (rows, width))
        return FileMatrix(extents=(extent,), width=width, read=read)
