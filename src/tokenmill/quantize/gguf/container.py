"""Builds a GGUF file from tensors that arrive one by one."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGUFValue, GGUFValueType

from ...checkpoints.gguf.container import Entry
from ...checkpoints.storage import WeightFile
from ...formats import Stored
from .blocks import encode, type_of

Metadata = dict[str, GGUFValue]

_TYPES = {bool: GGUFValueType.BOOL, int: GGUFValueType.UINT32, float: GGUFValueType.FLOAT32, str: GGUFValueType.STRING}


def typed(values: Mapping[str, Any]) -> Metadata:
    """Gives plain values the types that llama.cpp expects of most keys. Those that are None are left out."""
    return {
        key: value if isinstance(value, GGUFValue) else GGUFValue(value, _TYPES.get(type(value), GGUFValueType.ARRAY))
        for key, value in values.items()
        if value is not None
    }


def read_metadata(file: Path) -> Metadata:
    """Returns a file's keys with their types, which our own reader does not keep. Strings stay bytes."""
    metadata = {}
    for key, field in gguf.GGUFReader(file).fields.items():
        if key.startswith("GGUF.") or not field.data:  # the header's own fields, and empty arrays
            continue
        is_text = field.types[-1] == GGUFValueType.STRING
        items = [field.parts[index].tobytes() if is_text else field.parts[index].item() for index in field.data]
        is_array = field.types[0] == GGUFValueType.ARRAY
        metadata[key] = GGUFValue(items, *field.types) if is_array else GGUFValue(items[0], field.types[0])
    return metadata


class Container:
    """The header comes first and lists every tensor, so their bytes wait in a file beside `file` until `finish`."""

    def __init__(self, file: Path) -> None:
        self._file = file
        self._spool = file.with_name(f"{file.name}.tensors")
        self._spool.touch()
        self.entries: dict[str, Entry] = {}

    @property
    def total_bytes(self) -> int:
        return self._spool.stat().st_size

    def add(self, name: str, shape: tuple[int, ...], pieces: Iterable[Stored]) -> None:
        """Adds a tensor whose rows are those of all `pieces`, which have one format."""
        start = self.total_bytes
        with self._spool.open("ab") as stream:
            for piece in pieces:
                kind = type_of(piece)
                stream.write(encode(piece).data)
        self.entries[name] = Entry(file=WeightFile.at(self._spool), name=name, type=kind, shape=shape, start=start)

    def finish(self, metadata: Metadata) -> None:
        writer = gguf.GGUFWriter(self._file, "")
        writer.kv_data[0] = metadata
        for entry in self.entries.values():
            size = entry.stop - entry.start
            kind = gguf.GGMLQuantizationType[entry.type.name]
            writer.add_tensor_info(entry.name, entry.shape, entry.type.layout, size, kind)
        try:
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
            with self._spool.open("rb") as stream:
                for entry in self.entries.values():
                    writer.write_tensor_data(np.fromfile(stream, np.uint8, entry.stop - entry.start))
        finally:
            writer.close()
