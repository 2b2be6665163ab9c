"""The layout of a kernel's arguments: what is compiled in, and which 64-bit slot holds each of the rest."""

from dataclasses import dataclass
from typing import Any

from .dtypes import DType


@dataclass(frozen=True)
class Slot:
    index: int
    dtype: DType
    is_pointer: bool = False


@dataclass(frozen=True)
class Layout:
    """A field is a `Slot`, a nested `Layout` that starts at slot `start`, or a constant."""

    fields: tuple[tuple[str, Any], ...]
    start: int = 0

    def __getitem__(self, name: str) -> Any:
        return dict(self.fields)[name]
