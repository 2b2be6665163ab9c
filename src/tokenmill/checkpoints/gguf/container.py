"""The GGUF container: typed metadata, a table of tensors, then their bytes. A model may be split over several files."""

import itertools
import math
import mmap
import re
import struct
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...formats import Stored
from ...formats.memory import round_up
from ..config import Config
from .blocks import OTHER_TYPES, TYPES, TensorType

_MAGIC, _VERSIONS = b"GGUF", (2, 3)
_STRING, _ARRAY = 8, 9
_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_LENGTH = struct.Struct("<Q")
_MOST_DIMENSIONS = 4
_PART = re.compile(r"(.+)-\d{5}-of-(\d{5})\.gguf")


class Entry(NamedTuple):
    """A tensor in a file."""

    file: Path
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
        """Some rows, counted over all leading dimensions. The file is not mapped, so it takes no resident memory."""
        data = np.fromfile(self.file, np.uint8, rows * self.row_bytes, offset=self.start + first * self.row_bytes)
        if len(data) < rows * self.row_bytes:
            raise ValueError(f"{self.file} is truncated: it ends before the tensor {self.name} does")
        return self.type.decode(data, rows)


class _Header:
    """Reads values in order. No count is believed unless the file has room for it."""

    def __init__(self, file: Path, content: mmap.mmap) -> None:
        self.file, self._content, self.position = file, content, len(_MAGIC)
        self.place = "the header"

    def damaged(self, fault: str) -> ValueError:
        return ValueError(f"{self.file} is truncated or damaged: {self.place} {fault}")

    def _expect(self, size: int) -> None:
        if size > len(self._content) - self.position:
            raise self.damaged("runs past the end of the file")

    def _take(self, size: int) -> bytes:
        self._expect(size)
        self.position += size
        return self._content[self.position - size : self.position]

    def numbers(self, code: str, count: int = 1) -> list[Any]:
        return list(struct.unpack(f"<{count}{code}", self._take(count * struct.calcsize(code))))

    def count(self) -> int:
        """Of items that each start with a string."""
        [count] = self.numbers("Q")
        self._expect(count * _LENGTH.size)
        return int(count)

    def string(self) -> str:
        return self._take(*_LENGTH.unpack(self._take(_LENGTH.size))).decode(errors="replace")

    def value(self) -> Any:
        [kind] = self.numbers("I")
        if kind == _STRING:
            return self.string()
        if kind != _ARRAY:
            [number] = self.numbers(self._code(kind))
            return float(str(np.float32(number))) if _NUMBERS[kind] == "f" else number  # 0.95, and not 0.9499999
        [kind] = self.numbers("I")
        if kind == _STRING:
            return [self.string() for _ in range(self.count())]
        return self.numbers(self._code(kind), *self.numbers("Q"))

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
        """Its start is still relative to the end of the header."""
        self.place = "the table of tensors"
        name = self.string()
        self.place = f"the tensor {name[:100]}"
        [rank] = self.numbers("I")
        if not 0 < rank <= _MOST_DIMENSIONS:
            raise self.damaged(f"has {rank} dimensions")
        shape, [number], [start] = self.numbers("Q", rank)[::-1], self.numbers("I"), self.numbers("Q")
        if number not in TYPES:
            raise ValueError(
                f"{self.place} in {self.file} has the type {OTHER_TYPES.get(number, number)}; "
                f"supported are {', '.join(kind.name for kind in TYPES.values())}"
            )
        if 0 in shape or shape[-1] % TYPES[number].block:
            raise self.damaged(f"has shape {shape}, which {TYPES[number].name} cannot hold")
        return Entry(self.file, name, TYPES[number], tuple(shape), start)


def _read_file(file: Path) -> tuple[Config, list[Entry]]:
    if not file.is_file():
        raise FileNotFoundError(f"{file} is missing")
    with file.open("rb") as opened:
        if opened.read(len(_MAGIC)) != _MAGIC:
            raise ValueError(f"{file} is not a GGUF file; for safetensors, give the folder that holds config.json")
        with mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ) as content:
            header, size = _Header(file, content), len(content)
            [version] = header.numbers("I")
            if version not in _VERSIONS:
                found = "is big-endian" if version >> 24 in _VERSIONS else f"has version {version}"
                raise ValueError(f"{file} {found}; supported is little-endian GGUF of version 2 or 3")
            tensors, keys = header.count(), header.count()
            metadata, entries = header.metadata(keys), [header.entry() for _ in range(tensors)]
    alignment = metadata.count("general.alignment", 32)
    stop = start = round_up(header.position, alignment)
    entries = sorted((entry._replace(start=start + entry.start) for entry in entries), key=lambda entry: entry.start)
    for entry in entries:
        if entry.start != round_up(stop, alignment):
            raise ValueError(f"{entry} does not start where the one before it ends, so the file is damaged")
        if (stop := entry.stop) > size:
            raise ValueError(f"{file} is truncated: it ends before the tensor {entry.name} does")
    return metadata, entries


def part_names(name: str) -> list[str]:
    """The names of all files of a model, given that of any one."""
    if not (part := _PART.fullmatch(name)) or not int(part[2]):
        return [name]
    return [f"{part[1]}-{number:05}-of-{part[2]}.gguf" for number in range(1, int(part[2]) + 1)]


def read_model(file: Path) -> tuple[Config, dict[str, Entry]]:
    """The metadata, and the tensors of all parts by name."""
    parts = [_read_file(file.with_name(name)) for name in part_names(file.name)]
    for index, (metadata, _) in enumerate(parts):
        [number], count = metadata.items("split.no", int) or [0], metadata.values.get("split.count") or 1
        if (number, count) != (index, len(parts)):
            raise ValueError(f"{metadata.origin} is part {number + 1} of {count}, but its name does not say so")
    metadata, entries = parts[0][0], dict[str, Entry]()
    for entry in itertools.chain.from_iterable(listed for _, listed in parts):
        if entries.setdefault(entry.name, entry) is not entry:
            raise ValueError(f"{entry} occurs twice")
    if (promised := metadata.values.get("split.tensors.count", len(entries))) != len(entries):
        raise ValueError(f"{metadata.origin} promises {promised} tensors, but its parts hold {len(entries)}")
    return metadata, entries
