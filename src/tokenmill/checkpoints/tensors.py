"""The interface through which models read a checkpoint's tensors."""

import abc
from collections.abc import Callable, Sequence

import torch

from ..formats import Stored
from .file_matrix import FileMatrix

FLOATS = (torch.float32, torch.float16, torch.bfloat16)
ALL = slice(None)
RowReader = Callable[[slice], Stored]  # takes a start and a stop within a matrix


class Tensors(abc.ABC):
    """In any format of file, tensors have the names and layouts of the model's float checkpoint in transformers.

    Whatever is read is finite: NaN or infinity is an error that names the tensor.
    """

    @abc.abstractmethod
    def __contains__(self, name: str) -> bool: ...

    @abc.abstractmethod
    def unread(self) -> list[str]:
        """Lists the tensors that have not been read, without those that are known to change no result."""

    @abc.abstractmethod
    def read(self, name: str, shape: Sequence[int]) -> torch.Tensor:
        """Returns a tensor as floats, dequantised if need be. The caller must not change it in place."""

    def read_in_stack(self, name: str, shape: Sequence[int], index: int) -> torch.Tensor:
        """Returns `read(name, shape)[index]`, such as one expert of a stack."""
        return self.read(name, shape)[index]

    def cache_scales(self, attention: str, heads: int) -> torch.Tensor | None:
        """Returns a layer's calibrated scales for FP8 keys and values, [2, heads], if the checkpoint has them."""
        return None

    def matrix(self, name: str, shape: tuple[int, int]) -> Stored:
        """Returns a matrix as it is stored, which is as floats or as quantised codes."""
        return self.read(name, shape)

    def row_reader(self, name: str, shape: tuple[int, int]) -> RowReader | None:
        """Returns a function that reads only some rows of `matrix`, or None if that can only be read whole."""
        return None

    def matrix_in_stack(self, name: str, shape: tuple[int, int, int], index: int, rows: slice = ALL) -> Stored:
        """Returns these `rows` of the matrix `index` of a stack, as it is stored."""
        return self.read_in_stack(name, shape, index)[rows]

    def transposed_in_stack(self, name: str, shape: tuple[int, int, int], index: int) -> Stored:
        """Returns the matrix `index` as [outputs, inputs], from a stack whose `shape` has the inputs first."""
        return self.read_in_stack(name, shape, index).T

    def locate(self, name: str, shape: tuple[int, int]) -> FileMatrix | None:
        """Returns `matrix(name, shape)` unread, if it can be packed straight from its file."""
        return None

    def locate_in_stack(self, name: str, shape: tuple[int, int, int], index: int) -> FileMatrix | None:
        """Does what `locate` does, for `matrix_in_stack`."""
        return None
