"""A checkpoint's quantised matrix, between its file and its packed form."""

import math
from dataclasses import dataclass, replace
from typing import TypeAlias

import torch

from ..runtime.memory import CPU
from .activations import SPAN, grouping
from .codec import WeightFormat
from .packing import decode
from .weights import PackedWeight

_SMALLEST_GROUP = 16


@dataclass(frozen=True, eq=False)
class CodedMatrix:
    """A matrix [rows, width] with a byte for each code. `format` says what the codes mean."""

    format: WeightFormat
    codes: torch.Tensor  # uint8 below 8 bits, else int8 or float8_e4m3fn
    scales: torch.Tensor  # floats [rows, groups], or [rows, groups, 2]: super-block scale and sub-scale
    minimums: torch.Tensor | None = None  # as scales

    @property
    def shape(self) -> tuple[int, int]:
        return self.codes.shape[0], self.codes.shape[1]

    @property
    def parts(self) -> list[torch.Tensor]:
        """The codes, the scales and any minimums. Each has a row for each row of the matrix."""
        return [part for part in (self.codes, self.scales, self.minimums) if part is not None]

    def __getitem__(self, index: tuple[slice | torch.Tensor, slice]) -> "CodedMatrix":
        """Returns the slice [rows, columns]. If the columns start within a group, the groups are divided first."""
        rows, columns = index
        groups = slice(None)
        if self.format.group is not None and self.format.group != "row":
            start, stop, _ = columns.indices(self.shape[1])
            _, size = grouping(self.shape[1], self.format.group)
            if self.format.block and start % self.format.block:
                return self._in_super_blocks_of(math.gcd(start, self.format.block), size)[index]
            if start % size:
                if (smaller := math.gcd(start, size)) % _SMALLEST_GROUP:
                    raise ValueError(f"weights in groups of {size} cannot be cut at input {start}")
                return self._in_groups_of(smaller, size)[index]
            groups = slice(start // size, -(-stop // size))
        minimums = None if self.minimums is None else self.minimums[rows, groups]
        return replace(self, codes=self.codes[rows, columns], scales=self.scales[rows, groups], minimums=minimums)

    def _in_groups_of(self, smaller: int, size: int) -> "CodedMatrix":
        """Returns the same values in smaller groups, by repeating each scale."""
        smaller = smaller if smaller % SPAN == 0 else _SMALLEST_GROUP
        repeated = (part.repeat_interleave(size // smaller, 1) for part in self.parts[1:])
        return CodedMatrix(replace(self.format, group=smaller), self.codes, *repeated)

    def _in_super_blocks_of(self, smaller: int, size: int) -> "CodedMatrix":
        """Returns the same values in smaller super-blocks or, if those would cut a group of `size`, without any."""
        if smaller % size == 0:
            return CodedMatrix(replace(self.format, block=smaller), *self.parts)
        scales = (part.float().prod(2) for part in self.parts[1:])
        return CodedMatrix(replace(self.format, dtype=torch.float32, block=0, sub_scale="int8"), self.codes, *scales)

    def scaled(self, factor: torch.Tensor | float) -> "CodedMatrix":
        """Returns the matrix times one `factor`, or one for each row. The codes stay, and the scales become float32."""
        factor = torch.as_tensor(factor, dtype=torch.float32).reshape(-1, 1)
        if self.format.block:
            factor = torch.stack([factor, torch.ones_like(factor)], 2)
        minimums = None if self.minimums is None else self.minimums * factor
        format = replace(self.format, dtype=torch.float32)
        return replace(self, format=format, scales=self.scales * factor, minimums=minimums)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        """Returns the values [rows, width]."""
        assert self.format.group is not None
        return decode(self.format, grouping(self.shape[1], self.format.group)[1], dtype, *self.parts)

    def packed(self, device: torch.device = CPU) -> PackedWeight:
        weight = PackedWeight.zeros(self.format, self.shape, device)
        weight.set_codes(*(part.to(device) for part in self.parts))
        return weight


Stored: TypeAlias = torch.Tensor | CodedMatrix  # a matrix as a checkpoint has it
