"""The GGUF container: typed metadata, a table of tensors, then their bytes. A model may be split over several files."""

import itertools
import math
import re
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import torch

from ...formats import Stored
from ...runtime.memory import round_up
from .. import limits
from ..config import Config
from ..storage import WeightFile
from .blocks import OTHER_TYPES, TYPES, TensorType

_MAGIC = b"GGUF"
_VERSIONS = (2, 3)
_STRING = 8
_ARRAY = 9
_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_LENGTH = struct.Struct("<Q")
_MAX_NDIM = 4
_OLLAMA_MXFP4 = 4  # a number that ggml has retired
_PART = re.compile(r"(.+)-\d{5}-of-(\d{5})\.gguf")


class Entry(NamedTuple):
    """A tensor in a file."""

    file: WeightFile
    name: str
    type: TensorType
    shape: tuple[int, ...]  # in torch's order, which is the reverse of the file's
    start: int

    def __str__(self) -> str:
        return f"the tensor {self.name} in {self.file}"

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def row_bytes(self) -> int:
        return self.shape[-1] // self.type.block * self.type.layout.itemsize

    @property
    def stop(self) -> int:
        return self.start + self.rows * self.row_bytes

    def read(self, first: int, rows: int) -> Stored:
        """Reads `rows` rows from the row `first`, counted over all leading dimensions."""
        data = self.file.read(self.name, self.start + first * self.row_bytes, [rows * self.row_bytes], torch.uint8)
        return self.type.decode(data.numpy(), rows)


class _Header:
    """Reads values in order. No count is believed unless the file has room for it."""

    def __init__(self, file: WeightFile, stream: IO[bytes]) -> None:
        self.file = file
        self.position = len(_MAGIC)
        self._stream = stream
        self._values = 0
        self.place = "the header"

    def damaged(self, fault: str) -> ValueError:
        return ValueError(f"{self.file} is truncated or damaged: {self.place} {fault}")

    def _expect(self, size: int) -> None:
        if size > self.file.size - self.position:
            raise self.damaged("runs past the end of the file")
        if size > limits.HEADER_BYTES - self.position:
            raise self.damaged(f"runs past the first {limits.HEADER_BYTES} bytes")

    def _take(self, size: int) -> bytes:
        self._expect(size)
        self.position += size
        if len(content := self._stream.read(size)) < size:
            raise self.damaged("runs past the end of the file")
        return content

    def numbers(self, code: str, count: int = 1) -> list[Any]:
        return list(struct.unpack(f"<{count}{code}", self._take(count * struct.calcsize(code))))

    def count(self, least_bytes: int = _LENGTH.size) -> int:
        """Reads the number of items that follow, each of which takes at least `least_bytes` of the file."""
        [count] = self.numbers("Q")
        self._expect(count * least_bytes)
        self._values += count
        if self._values > limits.GGUF_VALUES:
            raise self.damaged(f"brings the header to more than {limits.GGUF_VALUES} values")
        return int(count)

    def strings(self, count: int) -> list[str]:
        """Reads so many strings. A vocabulary has hundreds of thousands, so the loop makes as few calls as it can."""
        read = self._stream.read
        limit = min(self.file.size, limits.HEADER_BYTES)
        texts = []
        for _ in range(count):
            length = read(_LENGTH.size)
            size = _LENGTH.size + int.from_bytes(length, "little")
            if self.position + size > limit:
                self._expect(size)
            content = read(size - _LENGTH.size)
            if len(length) + len(content) < size:
                raise self.damaged("runs past the end of the file")
            self.position += size
            texts.append(content.decode(errors="replace"))
        return texts

    def string(self) -> str:
        return self.strings(1)[0]

    def value(self) -> Any:
        [kind] = self.numbers("I")
        if kind == _STRING:
            return self.string()
        if kind != _ARRAY:
            [number] = self.numbers(self._code(kind))
            return float(str(np.float32(number))) if _NUMBERS[kind] == "f" else number  # 0.95, and not 0.9499999
        [kind] = self.numbers("I")
        if kind == _STRING:
            return self.strings(self.count())
        code = self._code(kind)
        return self.numbers(code, self.count(struct.calcsize(code)))

    def _code(self, kind: int) -> str:
        if kind not in _NUMBERS:
            raise self.damaged(f"has the unknown type {kind}")
        return _NUMBERS[kind]

    def metadata(self, count: int) -> Config:
        values: dict[str, Any] = {}
        for _ in range(count):
            self.place = "the metadata"
            key = self.string()
            self.place = f"the key {key[:100]}"
            if key in values:
                raise self.damaged("occurs twice")
            values[key] = self.value()
        return Config(values, str(self.file))

    def entry(self) -> Entry:
        """Reads one tensor's description, whose start is still relative to the end of the header."""
        self.place = "the table of tensors"
        name = self.string()
        self.place = f"the tensor {name[:100]}"
        [ndim] = self.numbers("I")
        if ndim > _MAX_NDIM:
            raise self.damaged(f"has {ndim} dimensions")
        shape = self.numbers("Q", ndim)[::-1] or [1]
        [number] = self.numbers("I")
        [start] = self.numbers("Q")
        if number == _OLLAMA_MXFP4:
            raise ValueError(
                f"{self.place} in {self.file} has the type {number}, as in Ollama's first gpt-oss files; pull it again"
            )
        if number not in TYPES:
            raise ValueError(
                f"{self.place} in {self.file} has the type {OTHER_TYPES.get(number, number)}; "
                f"supported are {', '.join(kind.name for kind in TYPES.values())}"
            )
        if 0 in shape or shape[-1] % TYPES[number].block:
            raise self.damaged(f"has shape {shape}, which {TYPES[number].name} cannot hold")
        return Entry(file=self.file, name=name, type=TYPES[number], shape=tuple(shape), start=start)


def read_header(file: WeightFile, stream: IO[bytes]) -> tuple[Config, list[Entry]]:
    """Returns the metadata and the tensors of one file. `stream` must be at its start."""
    if stream.read(len(_MAGIC)) != _MAGIC:
        raise ValueError(f"{file} is not a GGUF file; for safetensors, give the folder that holds config.json")
    header = _Header(file, stream)
    [version] = header.numbers("I")
    if version not in _VERSIONS:
        found = "is big-endian" if version >> 24 in _VERSIONS else f"has version {version}"
        raise ValueError(f"{file} {found}; supported is little-endian GGUF of version 2 or 3")
    tensors = header.count()
    metadata = header.metadata(header.count())
    entries = [header.entry() for _ in range(tensors)]
    alignment = metadata.count("general.alignment", 32)
    start = round_up(header.position, alignment)
    entries = sorted((entry._replace(start=start + entry.start) for entry in entries), key=lambda entry: entry.start)
    stop = start
    for entry in entries:
        if entry.start != round_up(stop, alignment):
            raise ValueError(f"{entry} does not start where the one before it ends, so the file is damaged")
        if (stop := entry.stop) > file.size:
            raise ValueError(f"{file} is truncated: it ends before the tensor {entry.name} does")
    return metadata, entries


def part_names(name: str) -> list[str]:
    """Returns the names of all files of a split model, given that of any one."""
    if not (part := _PART.fullmatch(name)) or not int(part[2]):
        return [name]
    return [f"{part[1]}-{number:05}-of-{part[2]}.gguf" for number in range(1, int(part[2]) + 1)]


def merge_parts(parts: Sequence[tuple[Config, list[Entry]]]) -> tuple[Config, dict[str, Entry]]:
    """Merges the headers of a split model, and returns its metadata and all its tensors by name."""
    for index, (metadata, _) in enumerate(parts):
        number = metadata.integer("split.no", 0)
        count = metadata.integer("split.count", 1) or 1
        if (number, count) != (index, len(parts)):
            raise ValueError(f"{metadata.origin} is part {number + 1} of {count}, but its name does not say so")
    metadata = parts[0][0]
    entries = dict[str, Entry]()
    for entry in itertools.chain.from_iterable(listed for _, listed in parts):
        if entries.setdefault(entry.name, entry) is not entry:
            raise ValueError(f"{entry} occurs twice")
    if (promised := metadata.integer("split.tensors.count", len(entries))) != len(entries):
        raise ValueError(f"{metadata.origin} promises {promised} tensors, but its parts hold {len(entries)}")
    return metadata, entries


def read_model(file: Path) -> tuple[Config, dict[str, Entry]]:
    """Reads and merges the headers of the model of which `file` is any part."""
    parts = []
    for name in part_names(file.name):
        part = WeightFile.at(file.with_name(name))
        with part.path.open("rb") as stream:
            parts.append(read_header(part, stream))
    return merge_parts(parts)
