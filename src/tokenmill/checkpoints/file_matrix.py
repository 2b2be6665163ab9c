"""A matrix that is still in its file, from where the CPU's kernels pack it without a copy in between."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np
import torch

from ..formats import QUANTIZATIONS, SPAN, PackedWeight, Stored, WeightFormat
from ..formats.bit_moves import BlockEncoding
from ..kernels.cpu.loading import FileRows, pack_rows, quantize_floats
from .storage import WeightFile, are_finite


@functools.cache
def float_encoding(dtype: torch.dtype) -> BlockEncoding:
    return BlockEncoding(
        format=WeightFormat(dtype),
        block=SPAN,
        block_bytes=SPAN * dtype.itemsize,
        decode=lambda data, rows: torch.from_numpy(data).view(dtype).view(rows, -1),
    )


class Extent(NamedTuple):
    """Where the blocks of a matrix are. If its scales are stored apart from its codes, it has an extent for each."""

    file: WeightFile
    encoding: BlockEncoding
    starts: np.ndarray  # int64 [rows], in bytes

    @classmethod
    def of(cls, file: WeightFile, encoding: BlockEncoding, start: int, shape: tuple[int, int]) -> "Extent":
        """Describes rows that follow each other from the byte `start`."""
        row_bytes = shape[1] // encoding.block * encoding.block_bytes
        return cls(file=file, encoding=encoding, starts=start + row_bytes * np.arange(shape[0], dtype=np.int64))

    def rows(self, descriptor: int, width: int) -> FileRows:
        starts = torch.from_numpy(np.ascontiguousarray(self.starts))
        row_bytes = width // self.encoding.block * self.encoding.block_bytes
        return FileRows(descriptor=descriptor, height=len(starts), row_bytes=row_bytes, starts=starts)


@dataclass(frozen=True, eq=False)
class FileMatrix:
    """A matrix [rows, width] of whole blocks. Taking rows, cutting and stacking only change where it will be read."""

    extents: tuple[Extent, ...]
    width: int
    read: Callable[[], Stored]  # the plain path, which is the reference and names any fault

    @property
    def format(self) -> WeightFormat:
        return self.extents[0].encoding.format

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.extents[0].starts), self.width

    def __getitem__(self, index: tuple[slice | torch.Tensor, slice]) -> "Source":
        """Returns the slice [rows, columns]. One that is empty or cuts a block is read at once."""
        rows, columns = index
        own = rows if isinstance(rows, slice) else rows.numpy()
        start, stop, step = columns.indices(self.width)
        block = self.extents[0].encoding.block
        if step != 1 or start % block or stop % block or start >= stop or not len(self.extents[0].starts[own]):
            return self.read()[index]
        extents = tuple(
            extent._replace(starts=extent.starts[own] + start // block * extent.encoding.block_bytes)
            for extent in self.extents
        )
        return FileMatrix(extents=extents, width=stop - start, read=lambda: self.read()[index])

    def packed(self, quant: str | None) -> PackedWeight | None:
        """Packs this on the CPU. `quant` applies to floats, and is no K-quant. Returns None if anything is amiss."""
        if quant and not self.format.bits:
            return self._quantized(QUANTIZATIONS[quant])
        weight = PackedWeight.zeros(self.format, self.shape)
        for extent in self.extents:
            with extent.file.opened() as stream:
                if not pack_rows(extent.rows(stream.fileno(), self.width), extent.encoding, weight):
                    return None
        return weight

    def _quantized(self, format: WeightFormat) -> PackedWeight | None:
        [extent] = self.extents
        weight = PackedWeight.zeros(format, self.shape)
        with extent.file.opened() as stream:
            is_read = quantize_floats(extent.rows(stream.fileno(), self.width), self.format.dtype, weight)
        assert weight.scales is not None  # a NaN or an infinity shows in the scale of its group
        return weight if is_read and are_finite(weight.scales.view(torch.uint8).numpy(), format.dtype) else None


Source: TypeAlias = Stored | FileMatrix


def in_memory(matrix: Source) -> Stored:
    return matrix.read() if isinstance(matrix, FileMatrix) else matrix


def stacked_in_file(matrices: Sequence[Source], read: Callable[[], Stored]) -> FileMatrix | None:
    """Concatenates the rows of `matrices`, if all lie in the same files in the same way. `read` is the plain path."""
    located = [matrix for matrix in matrices if isinstance(matrix, FileMatrix)]
    kinds = {(matrix.width, *((extent.file, extent.encoding) for extent in matrix.extents)) for matrix in located}
    if len(located) < len(matrices) or len(kinds) != 1:
        return None
    extents = tuple(
        alike[0]._replace(starts=np.concatenate([extent.starts for extent in alike]))
        for alike in zip(*(matrix.extents for matrix in located), strict=True)
    )
    return FileMatrix(extents=extents, width=located[0].width, read=read)
