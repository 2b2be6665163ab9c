"""A checkpoint's tensors."""

import abc
from collections.abc import Sequence

import torch

from ..formats import Stored

FLOATS = (torch.float32, torch.float16, torch.bfloat16)


class Tensors(abc.ABC):
    """In any format of file, tensors have the names and layouts of the model's float checkpoint in transformers.

    Whatever is read is finite: NaN or infinity is an error that names the tensor.
    """

    @abc.abstractmethod
    def __contains__(self, name: str) -> bool: ...

    @abc.abstractmethod
    def unread(self) -> list[str]:
        """The tensors that have not been read, without those that are known to change no result."""

    @abc.abstractmethod
    def read(self, name: str, shape: Sequence[int]) -> torch.Tensor:
        """Floats, even if it is stored quantised. They must not be changed in place."""

    def read_in_stack(self, name: str, shape: Sequence[int], index: int) -> torch.Tensor:
        """`read(name, shape)[index]`."""
        return self.read(name, shape)[index]

    def matrix(self, name: str, shape: tuple[int, int]) -> Stored:
        """As it is stored: floats, or codes."""
        return self.read(name, shape)

    def matrix_in_stack(self, name: str, shape: tuple[int, int, int], index: int) -> Stored:
        return self.read_in_stack(name, shape, index)
