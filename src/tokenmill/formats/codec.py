"""The weight codec: how a format's codes lie in bits, what they stand for, and how its scales are stored.

The packer, the reference and the kernels of every back end read all three from `WeightFormat`.

Bit planes. A *span* of 32 inputs takes `bits` lines, each with 4 bytes of a row. Byte b of *step* s is input 4s + b of
the span. A code is cut into planes of 8, 4, 2 or 1 bits, the widest and lowest first. A plane of w bits fills w lines,
step after step from the lowest bit of each byte up.

Value map. A code of 8 bits is an int8 or an FP8 number. A shorter one is unsigned, and stands for code - zero or for
its entry in a table. That *level* is multiplied by its group's scale, and a minimum may be added.

Scale encoding. Scales have a line for each group, with a value for each row, and so do minimums. A format with a
`block` has *super-blocks*, as llama.cpp's K-quants do. Its lines are bytes: first the *super-block scales*, and then
the *sub-scales* that multiply them. Sub-scales of 4 bits share a line, with the even group in the low half.
"""

import functools
from dataclasses import dataclass, fields
from typing import Any, Literal, NamedTuple, TypeAlias, get_args

import torch

from .activations import SPAN, Group, is_group

STEP = 4
E8M0 = torch.float8_e8m0fnu  # a byte e that stands for 2^(e - 127)
SubScale: TypeAlias = Literal["int8", "int6", "uint4", "e4m3"]  # an int6 takes a whole byte

_PLANE_WIDTHS = {1: (1,), 2: (2,), 3: (2, 1), 4: (4,), 5: (4, 1), 6: (4, 2), 8: (8,)}
_NARROW_SUB_SCALES = {"int6": (-32, 31), "uint4": (0, 15)}
_SUMMED_BLOCKS = (32, 64, 128, 256)


class Plane(NamedTuple):
    """The `width` bits of a code from bit `low` up. They fill as many lines of a span, from line `low` on."""

    low: int
    width: int

    @property
    def mask(self) -> int:
        """The plane's bits in a word of four codes, once they are shifted to the bottom of their bytes."""
        return ((1 << self.width) - 1) * 0x01010101

    def place(self, step: Any) -> tuple[Any, Any]:
        """Returns the line of a span that holds this plane of a step, and its lowest bit in each byte."""
        position = step * self.width
        return self.low + (position >> 3), position & 7


@dataclass(frozen=True, repr=False)
class WeightFormat:
    """How a weight is stored. A quantised value is level * scale / divisor, plus a minimum if the format has them."""

    dtype: torch.dtype  # of the values or, if quantised, of the scales and minimums or their super-block scales
    bits: int = 0  # 1 to 6, or 8; 0 for floats
    group: Group | None = None  # the inputs that share a scale: 16, a multiple of 32, or "row"
    minimum: bool = False
    floating: bool = False  # the 8 bits are FP8 E4M3, and multiply float activations
    block: int = 0  # if not 0, the inputs in a super-block: a group's scale is the block's scale * a sub-scale
    sub_scale: SubScale = "int8"
    table: tuple[int, ...] = ()  # if not empty, the int8 level of each code
    divisor: int = 1  # a power of two, which would make a float16 scale underflow if it were part of that

    def __post_init__(self) -> None:
        floats = (self.bits, self.group, self.minimum) == (0, None, False)
        if not floats and not (self.bits in _PLANE_WIDTHS and is_group(self.group)):
            raise ValueError(f"weights have 1 to 6 or 8 bits in groups of 16, 32n or 'row', not {self!r}")
        if self.block and (
            self.dtype not in (torch.float16, torch.float32)
            or not isinstance(self.group, int)
            or self.block % self.group
        ):
            raise ValueError(f"a block is a whole number of groups with a float16 or float32 scale, not {self!r}")
        if self.table and (self.bits > 4 or len(self.table) != 1 << self.bits or max(map(abs, self.table)) > 127):
            raise ValueError(f"a table has a level from -127 to 127 for each code of up to 4 bits, not {self!r}")
        if self.sub_scale not in (get_args(SubScale) if self.block else ["int8"]):
            raise ValueError(f"sub-scales need a block, and one of the types {get_args(SubScale)}, unlike {self!r}")
        if self.divisor < 1 or self.divisor.bit_count() != 1:
            raise ValueError(f"a divisor is a power of two, not {self.divisor}")
        if self.minimum and (self.table or self.divisor != 1):
            raise ValueError(f"minimums exclude a table and a divisor, unlike {self!r}")

    def __repr__(self) -> str:
        given = (field.name for field in fields(self) if getattr(self, field.name) != field.default)
        return f"WeightFormat({', '.join(f'{name}={getattr(self, name)!r}' for name in given)})"

    def __str__(self) -> str:
        named = [name for name, known in (QUANTIZATIONS | {"mxfp4": MXFP4, "nvfp4": NVFP4}).items() if known == self]
        return named[0] if named else repr(self) if self.bits else str(self.dtype).removeprefix("torch.")

    @property
    def input_group(self) -> Group | None:
        """The groups in which a matmul quantises its activations, or None if they stay floats."""
        return None if self.floating else self.block if self.sums_blocks else self.group

    @property
    def sums_blocks(self) -> bool:
        """Whether activations have one scale for each super-block, as llama.cpp's have for K-quants.

        Only the integer sub-scales are then left to apply to each group.
        """
        return self.block in _SUMMED_BLOCKS and self.group in (16, SPAN) and self.sub_scale != "e4m3"

    @functools.cached_property
    def folded_range(self) -> range | None:
        """The values of level * sub-scale, if a byte holds them all. A super-block can then be summed in integers."""
        if not self.sums_blocks or self.group == SPAN or self.table or self.sub_scale not in _NARROW_SUB_SCALES:
            return None
        levels = -self.zero, (1 << self.bits) - 1 - self.zero
        ends = [level * sub_scale for level in levels for sub_scale in _NARROW_SUB_SCALES[self.sub_scale]]
        values = range(min(ends), max(ends) + 1)
        return values if len(values) <= 256 and not (self.minimum and values.start) else None

    @property
    def inputs_per_line(self) -> int:
        """How many inputs of each row a line holds, in a float format."""
        return 2 if self.dtype == torch.bfloat16 else 1

    @property
    def planes(self) -> tuple[Plane, ...]:
        widths = _PLANE_WIDTHS[self.bits]
        return tuple(Plane(low=sum(widths[:index]), width=width) for index, width in enumerate(widths))

    @property
    def zero(self) -> int:
        """The zero point: the code that stands for 0 in a symmetric format without a table."""
        return 0 if self.bits in (0, 8) or self.minimum or self.table else 1 << self.bits - 1

    def levels(self, codes: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        """Returns what `codes` stand for before they are scaled, as a new tensor of floats."""
        if self.table:
            return torch.tensor(self.table, dtype=dtype, device=codes.device)[codes.int()]
        return codes.to(dtype).sub_(self.zero)

    @property
    def groups_per_block(self) -> int:
        return self.block // self.group if isinstance(self.group, int) else 0

    @property
    def groups_per_line(self) -> int:
        """How many groups' sub-scales share a line."""
        return 2 if self.sub_scale == "uint4" else 1

    @property
    def super_scale_lines(self) -> int:
        return self.dtype.itemsize

    @property
    def lines_per_block(self) -> int:
        """The lines of a super-block's scale and its sub-scales."""
        return self.super_scale_lines + -(-self.groups_per_block // self.groups_per_line)

    @property
    def bits_per_weight(self) -> float:
        """What a packed weight takes, with its share of the scales and minimums, in a long row."""
        if not isinstance(self.group, int):
            return self.bits or 8 * self.dtype.itemsize
        scale_bytes = self.lines_per_block / self.block if self.block else self.dtype.itemsize / self.group
        return self.bits + 8 * scale_bytes * (1 + self.minimum)


QUANTIZATIONS = {
    "q8_0": WeightFormat(torch.float16, 8, 32),
    "q4_0": WeightFormat(torch.float16, 4, 32),
    "w8a8": WeightFormat(torch.float32, 8, "row"),
    "q4_k": WeightFormat(torch.float16, 4, 32, minimum=True, block=256),
    "q5_k": WeightFormat(torch.float16, 5, 32, minimum=True, block=256),
    "q6_k": WeightFormat(torch.float16, 6, 16, block=256),
}

_TWICE_E2M1 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)
MXFP4 = WeightFormat(E8M0, 4, 32, table=_TWICE_E2M1, divisor=2)
# The tensor's float32 factor serves as every super-block's scale, so matrices with different factors can be stacked.
NVFP4 = WeightFormat(torch.float32, 4, 16, block=256, sub_scale="e4m3", table=_TWICE_E2M1, divisor=2)
