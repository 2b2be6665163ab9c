"""What a quantised layout must tell, and the tensors that follow from it."""

import abc
import re
from collections.abc import Sequence
from typing import Any

import torch

from ...formats import CodedMatrix, Stored
from ..config import Config
from ..tensors import SafeTensors, Tensors
from .codes import dequantized


def choice(settings: Config, key: str, supported: Sequence[Any], default: Any = None) -> Any:
    """A setting that must have one of some values. The case of a string does not matter."""
    value = settings.values.get(key, default)
    value = value.lower() if isinstance(value, str) else value
    if value is None and None not in supported:
        raise ValueError(f"{settings.origin} lacks {key}")
    if not any(type(value) is type(known) and value == known for known in supported):
        names = ", ".join(str(known) for known in supported if known is not None)
        raise ValueError(f"{key} in {settings.origin} is {value!r}, which is not supported; supported: {names}")
    return value


def pattern(settings: Config, expression: str) -> re.Pattern[str]:
    try:
        return re.compile(expression)
    except re.error as error:
        raise ValueError(f"{expression!r} in {settings.origin} is no regular expression: {error}") from None


class Scheme(abc.ABC):
    """Names are those of the float checkpoint. Any of its matrices may have been left as floats."""

    @abc.abstractmethod
    def is_coded(self, files: SafeTensors, name: str) -> bool: ...

    @abc.abstractmethod
    def codes(self, files: SafeTensors, name: str, shape: tuple[int, int]) -> CodedMatrix: ...

    def codes_in_stack(self, files: SafeTensors, name: str, shape: tuple[int, int, int], index: int) -> CodedMatrix:
        raise files.fault(name, "is a quantised stack; in this format, experts must be stored one by one")

    def has_floats(self, files: SafeTensors, name: str) -> bool:
        return name in files

    def floats(self, files: SafeTensors, name: str, shape: Sequence[int]) -> torch.Tensor:
        return files.read(name, shape)


class QuantizedTensors(Tensors):
    def __init__(self, files: SafeTensors, scheme: Scheme) -> None:
        self._files, self._scheme = files, scheme

    def __contains__(self, name: str) -> bool:
        return self._scheme.is_coded(self._files, name) or self._scheme.has_floats(self._files, name)

    def unread(self) -> list[str]:
        return self._files.unread()

    def read(self, name: str, shape: Sequence[int]) -> torch.Tensor:
        if len(shape) == 2 and self._scheme.is_coded(self._files, name):
            return dequantized(self._scheme.codes(self._files, name, (shape[0], shape[1])))
        return self._scheme.floats(self._files, name, shape)

    def matrix(self, name: str, shape: tuple[int, int]) -> Stored:
        if self._scheme.is_coded(self._files, name):
            return self._scheme.codes(self._files, name, shape)
        return self.read(name, shape)

    def matrix_in_stack(self, name: str, shape: tuple[int, int, int], index: int) -> Stored:
        if self._scheme.is_coded(self._files, name):
            return self._scheme.codes_in_stack(self._files, name, shape, index)
        return super().matrix_in_stack(name, shape, index)
