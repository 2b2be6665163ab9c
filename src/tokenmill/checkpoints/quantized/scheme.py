"""The interface of a quantised layout, and the reader of tensors that is built on it."""

import abc
import re
import reprlib
from collections.abc import Sequence
from typing import Any

import regex  # type: ignore[import-untyped]
import torch

from ...formats import CodedMatrix, Stored
from .. import limits
from ..config import Config
from ..file_matrix import FileMatrix
from ..safetensors import SafeTensors
from ..tensors import ALL, RowReader, Tensors
from .cache_scales import is_for_8_bits, read_cache_scales
from .codes import dequantized


def choice(settings: Config, key: str, supported: Sequence[Any], default: Any = None) -> Any:
    """Returns a setting that must have one of the `supported` values. The case of a string does not matter."""
    value = settings.values.get(key, default)
    value = value.lower() if isinstance(value, str) else value
    if value is None and None not in supported:
        raise ValueError(f"{settings.origin} lacks {key}")
    if not any(type(value) is type(known) and value == known for known in supported):
        names = ", ".join(str(known) for known in supported if known is not None)
        found = reprlib.repr(value)
        raise ValueError(f"{key} in {settings.origin} is {found}, which is not supported; supported: {names}")
    return value


class ModulePattern:
    """A checkpoint's regular expression for names of modules. Unlike `re`, the `regex` package can stop a match."""

    def __init__(self, settings: Config, expression: str) -> None:
        self._described = f"{reprlib.repr(expression)} in {settings.origin}"
        written_out = len(expression)
        for count in re.findall(r"\{([0-9]+)", expression):  # compiling writes counted repeats out
            written_out = min(written_out * max(int(count[:9]), 1), limits.PATTERN_CHARACTERS + 1)
        if written_out > limits.PATTERN_CHARACTERS:
            raise ValueError(f"{self._described} stands for more than {limits.PATTERN_CHARACTERS} characters")
        try:
            re.compile(expression)  # the makers' syntax
            self._pattern = regex.compile(expression)
        except (re.error, regex.error, RecursionError, OverflowError) as error:
            raise ValueError(f"{self._described} is no regular expression: {error}") from None

    def matches(self, module: str) -> bool:
        try:
            return bool(self._pattern.match(module, timeout=limits.PATTERN_SECONDS))
        except TimeoutError:
            raise ValueError(f"{self._described} takes too long to match {module}") from None


class Scheme(abc.ABC):
    """One quantiser's layout. Names are those of the float checkpoint, and any matrix may have been left as floats."""

    @abc.abstractmethod
    def is_coded(self, files: SafeTensors, name: str) -> bool: ...

    @abc.abstractmethod
    def codes(self, files: SafeTensors, name: str, shape: tuple[int, int]) -> CodedMatrix: ...

    def row_reader(self, files: SafeTensors, name: str, shape: tuple[int, int]) -> RowReader | None:
        """Does what `Tensors.row_reader` does. Most layouts have no quantised tables, and read only floats so."""
        return None if self.is_coded(files, name) else files.row_reader(name, shape)

    def locate_codes_in_stack(
        self, files: SafeTensors, name: str, shape: tuple[int, int, int], index: int
    ) -> FileMatrix | None:
        """Returns `codes_in_stack` unread, if it can be packed straight from its files."""
        return None

    def codes_in_stack(
        self, files: SafeTensors, name: str, shape: tuple[int, int, int], index: int, rows: slice
    ) -> CodedMatrix:
        raise files.fault(name, "is a quantised stack; in this format, experts must be stored one by one")

    def transposed_codes_in_stack(
        self, files: SafeTensors, name: str, shape: tuple[int, int, int], index: int
    ) -> CodedMatrix:
        raise files.fault(name, "is a quantised stack with its inputs first, which is not supported in this format")

    def cache_scales(self, files: SafeTensors, attention: str, heads: int) -> torch.Tensor | None:
        return read_cache_scales(files, attention, heads)

    def has_floats(self, files: SafeTensors, name: str) -> bool:
        return name in files

    def floats(self, files: SafeTensors, name: str, shape: Sequence[int]) -> torch.Tensor:
        return files.read(name, shape)

    def locate_floats(self, files: SafeTensors, name: str, shape: tuple[int, int]) -> FileMatrix | None:
        return files.locate(name, shape)


class QuantizedTensors(Tensors):
    def __init__(self, files: SafeTensors, scheme: Scheme, settings: Config) -> None:
        self._files = files
        self._scheme = scheme
        self._settings = settings

    def __contains__(self, name: str) -> bool:
        return self._scheme.is_coded(self._files, name) or self._scheme.has_floats(self._files, name)

    def unread(self) -> list[str]:
        return self._files.unread()

    def read(self, name: str, shape: Sequence[int]) -> torch.Tensor:
        if len(shape) == 2 and self._scheme.is_coded(self._files, name):
            return dequantized(self._scheme.codes(self._files, name, (shape[0], shape[1])))
        return self._scheme.floats(self._files, name, shape)

    def read_in_stack(self, name: str, shape: Sequence[int], index: int) -> torch.Tensor:
        return self._files.read_in_stack(name, shape, index)

    def cache_scales(self, attention: str, heads: int) -> torch.Tensor | None:
        return self._scheme.cache_scales(self._files, attention, heads) if is_for_8_bits(self._settings) else None

    def matrix(self, name: str, shape: tuple[int, int]) -> Stored:
        if self._scheme.is_coded(self._files, name):
            return self._scheme.codes(self._files, name, shape)
        return self.read(name, shape)

    def row_reader(self, name: str, shape: tuple[int, int]) -> RowReader | None:
        return self._scheme.row_reader(self._files, name, shape)

    def matrix_in_stack(self, name: str, shape: tuple[int, int, int], index: int, rows: slice = ALL) -> Stored:
        if self._scheme.is_coded(self._files, name):
            return self._scheme.codes_in_stack(self._files, name, shape, index, rows)
        return super().matrix_in_stack(name, shape, index, rows)

    def transposed_in_stack(self, name: str, shape: tuple[int, int, int], index: int) -> Stored:
        if self._scheme.is_coded(self._files, name):
            return self._scheme.transposed_codes_in_stack(self._files, name, shape, index)
        return super().transposed_in_stack(name, shape, index)

    def locate(self, name: str, shape: tuple[int, int]) -> FileMatrix | None:
        if self._scheme.is_coded(self._files, name):
            return None
        return self._scheme.locate_floats(self._files, name, shape)

    def locate_in_stack(self, name: str, shape: tuple[int, int, int], index: int) -> FileMatrix | None:
        if self._scheme.is_coded(self._files, name):
            return self._scheme.locate_codes_in_stack(self._files, name, shape, index)
        return self._files.locate_in_stack(name, shape, index)
