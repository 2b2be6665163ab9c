"""The packed (repacked) layout of weights for matmul, which is the same on every instruction set.

Output rows form *panels* of 16. A panel is a run of *lines*, each holding a few consecutive inputs of all 16 rows side
by side, so a matmul reads it front to back and never sums across lanes.

    float32, float16   a line holds 1 input of each row
    bfloat16           2 inputs, so that a shift or a mask widens either
    quantised          4 bytes of each row; a *span* of 32 inputs takes `bits` lines

Byte b of *step* s is input 4s + b of the span. With 8 bits, line s is step s, in two's complement. With fewer, codes
are unsigned. Lines 0 to 3 hold their low four bits: step s is nibble s % 2 of line s // 2. The lines after that hold
the remaining one or two bits, step after step from the lowest bit up.

Scales have a line for each group, with a value for each row, and so do minimums. A format with a `block` has
*super-blocks*, as llama.cpp's K-quants do. Those values are then int8 *sub-scales*, and each super-block's lines come
after its 16 float16 *super-block scales*, which fill two more lines.
"""

import functools
from dataclasses import dataclass
from typing import TypeAlias

import torch
from torch.nn.functional import pad

from ..runtime.memory import large_zeros, round_up
from .activations import SPAN, Group, grouping, is_group
from .quantized import QuantizedTensor

PANEL = 16
STEP = 4
SUPER_SCALE_LINES = 2
MAX_ROW_GROUP = 1 << 16  # a longer group could overflow the int32 sum of its products
_CODES_PER_CHUNK = 1 << 20  # while packing, so that the intermediate tensors stay in the cache


@dataclass(frozen=True)
class WeightFormat:
    """How a weight is stored. A quantised value is scale * (code - zero) or, with a minimum, scale * code + minimum."""

    dtype: torch.dtype  # of the values or, if quantised, of the scales and minimums
    bits: int = 0  # 4, 5, 6 or 8; 0 for floats
    group: Group | None = None  # 16, a multiple of 32, or "row". Activations are quantised in the same groups
    minimum: bool = False
    floating: bool = False  # the 8 bits are FP8 E4M3, and multiply float activations
    block: int = 0  # if not 0, the inputs in a super-block: a group's scale is its float16 scale * an int8 sub-scale

    def __post_init__(self) -> None:
        floats = (self.bits, self.group, self.minimum) == (0, None, False)
        if not floats and not (self.bits in (4, 5, 6, 8) and is_group(self.group)):
            raise ValueError(f"weights have 4, 5, 6 or 8 bits in groups of 16, 32n or 'row', not {self!r}")
        if self.block and (self.dtype != torch.float16 or not isinstance(self.group, int) or self.block % self.group):
            raise ValueError(f"a block is a whole number of groups with a float16 scale, not {self!r}")

    def __str__(self) -> str:
        named = [name for name, known in QUANTIZATIONS.items() if known == self]
        return named[0] if named else repr(self) if self.bits else str(self.dtype).removeprefix("torch.")

    @property
    def input_group(self) -> Group | None:
        """The groups in which a matmul quantises its activations, or None if they stay floats."""
        return None if self.floating else self.group

    @property
    def zero(self) -> int:
        """The zero point: the code that stands for 0 in a symmetric format."""
        return 0 if self.bits in (0, 8) or self.minimum else 1 << self.bits - 1

    @property
    def inputs_per_line(self) -> int:
        """How many inputs of each row a line holds, in a float format."""
        return 2 if self.dtype == torch.bfloat16 else 1

    @property
    def groups_per_block(self) -> int:
        return self.block // self.group if isinstance(self.group, int) else 0


QUANTIZATIONS = {
    "q8_0": WeightFormat(torch.float16, 8, 32),
    "q4_0": WeightFormat(torch.float16, 4, 32),
    "w8a8": WeightFormat(torch.float32, 8, "row"),
    "q4_k": WeightFormat(torch.float16, 4, 32, minimum=True, block=256),
    "q5_k": WeightFormat(torch.float16, 5, 32, minimum=True, block=256),
    "q6_k": WeightFormat(torch.float16, 6, 16, block=256),
}


def _fields(bits: int) -> list[tuple[slice, int, int]]:
    """Returns, for each bit field of a code, the lines that hold it, its lowest bit and its width."""
    return [(slice(0, 4), 0, 4)] + [(slice(4, bits), 4, bits - 4)] * (bits > 4)


def _to_panels(rows: torch.Tensor, out: torch.Tensor) -> None:
    """Copies [rows, lines, ...] into `out` [panels, lines, PANEL, ...]. Its padding rows stay as they are."""
    whole, rest = divmod(len(rows), PANEL)
    out[:whole].copy_(rows[: whole * PANEL].unflatten(0, (whole, PANEL)).transpose(1, 2))
    if rest:
        out[whole, :, :rest].copy_(rows[whole * PANEL :].transpose(0, 1))


def _code_lines(codes: torch.Tensor, bits: int) -> torch.Tensor:
    """Packs uint8 codes [rows, padded width] into int32 [rows, lines]. A step's four codes move as one word."""
    words = codes.view(torch.int32)
    if bits == 8:
        return words
    steps = words.unflatten(1, (-1, SPAN // STEP)).movedim(2, 0).contiguous()
    lines = []
    for _, low, width in _fields(bits):
        fields = steps >> low & ((1 << width) - 1) * 0x01010101
        for line in fields.split(8 // width):
            lines.append(functools.reduce(torch.bitwise_or, (field << i * width for i, field in enumerate(line))))
    return torch.stack(lines, 2).flatten(1)


def _super_and_sub_scales(scales: torch.Tensor, format: WeightFormat) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns views of the super-block scales and the sub-scales in packed `scales`.

    They are float16 [panels, blocks, PANEL] and int8 [panels, blocks, groups per block, PANEL].
    """
    blocks = scales.unflatten(1, (-1, SUPER_SCALE_LINES + format.groups_per_block))
    return blocks[:, :, :SUPER_SCALE_LINES].flatten(2).view(format.dtype), blocks[:, :, SUPER_SCALE_LINES:]


def _set_scales(rows: torch.Tensor, out: torch.Tensor, format: WeightFormat) -> None:
    if not format.block:
        _to_panels(pad(rows, (0, out.shape[1] - rows.shape[1])), out)
        return
    super_scales, sub_scales = _super_and_sub_scales(out, format)
    groups_per_block = format.groups_per_block
    _to_panels(rows[:, ::groups_per_block, 0], super_scales)
    _to_panels(
        pad(rows[..., 1], (0, -rows.shape[1] % groups_per_block)).unflatten(1, (-1, groups_per_block)),
        sub_scales.transpose(2, 3),
    )


@dataclass(frozen=True, eq=False)
class PackedWeight:
    """A matrix [out_features, in_features], as `pack_weight` lays it out for `linear` and `embedding`.

    Only `shape`, `device`, `nbytes`, `group` and `dequantize(dtype)` are public.
    """

    format: WeightFormat
    shape: tuple[int, int]
    data: torch.Tensor  # [panels, lines, PANEL, inputs per line], or if quantised uint8 [panels, lines, PANEL, 4]
    scales: torch.Tensor | None = None  # [panels, groups, PANEL], or with a block int8 [panels, lines, PANEL]
    minimums: torch.Tensor | None = None  # as scales

    @classmethod
    def zeros(cls, format: WeightFormat, shape: tuple[int, int], device: torch.device | str = "cpu") -> "PackedWeight":
        panels = round_up(shape[0], PANEL) // PANEL
        if format.group is None:
            lines = -(-shape[1] // format.inputs_per_line)
            return cls(format, shape, large_zeros((panels, lines, PANEL, format.inputs_per_line), format.dtype, device))
        padded, size = grouping(shape[1], format.group)
        if size > MAX_ROW_GROUP:
            raise ValueError(f"{format} takes at most {MAX_ROW_GROUP} inputs to a scale, but weight has {size}")
        data = large_zeros((panels, padded // SPAN * format.bits, PANEL, STEP), torch.uint8, device)
        lines = padded // size
        dtype = format.dtype
        if format.block:
            lines = -(-padded // format.block) * (SUPER_SCALE_LINES + format.groups_per_block)
            dtype = torch.int8
        extras = (large_zeros((panels, lines, PANEL), dtype, device) for _ in range(1 + format.minimum))
        return cls(format, shape, data, *extras)

    def set_values(self, values: torch.Tensor) -> None:
        """Fills a float weight from [out_features, in_features]."""
        if missing := -values.shape[1] % self.format.inputs_per_line:
            values = pad(values, (0, missing))
        lines = values.contiguous().unflatten(1, (-1, self.format.inputs_per_line))
        if self.format.inputs_per_line == 2 and lines.storage_offset() % 2 == 0:
            _to_panels(lines.view(torch.int32), self.data.view(torch.int32))  # moving pairs is much faster
        else:
            _to_panels(lines, self.data)

    def set_codes(self, codes: torch.Tensor, scales: torch.Tensor, minimums: torch.Tensor | None = None) -> None:
        """Fills a quantised weight from integer codes [out_features, in_features] and [out_features, groups].

        With a block, scales and minimums are [out_features, groups, 2]: super-block scale and sub-scale.
        """
        codes = codes.view(torch.int8) if self.format.floating else codes
        panels_per_chunk = max(_CODES_PER_CHUNK // (PANEL * self.padded_width), 1)
        for rows, panels in zip(
            codes.split(panels_per_chunk * PANEL), self.data.view(torch.int32).split(panels_per_chunk), strict=True
        ):
            padded = torch.full((len(rows), self.padded_width), self.format.zero, dtype=torch.uint8, device=self.device)
            padded[:, : rows.shape[1]] = rows
            _to_panels(_code_lines(padded, self.format.bits), panels[..., 0])
        for source, target in ((scales, self.scales), (minimums, self.minimums)):
            if source is not None and target is not None:
                _set_scales(source, target, self.format)

    @property
    def device(self) -> torch.device:
        return self.data.device

    def parts(self) -> list[torch.Tensor]:
        return [part for part in (self.data, self.scales, self.minimums) if part is not None]

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts())

    @property
    def group(self) -> Group | None:
        """How `linear` quantises this weight's input, if it does; pass it to `rms_norm` to have that done there."""
        return self.format.input_group

    @property
    def padded_width(self) -> int:
        lines = self.data.shape[1]
        return lines // self.format.bits * SPAN if self.format.bits else lines * self.format.inputs_per_line

    @property
    def groups(self) -> int:
        """The number of quantisation groups in a row, or 0 for floats."""
        group = self.format.group
        return 0 if group is None else self.padded_width // grouping(self.shape[1], group)[1]

    def _by_row(self, scales: torch.Tensor, panel: torch.Tensor, lane: torch.Tensor) -> torch.Tensor:
        """Returns the scales or minimums of some rows, as [rows, groups, 1]."""
        if not self.format.block:
            return scales[panel, :, lane, None]
        super_scales, sub_scales = _super_and_sub_scales(scales, self.format)
        return (super_scales[panel, :, lane, None].float() * sub_scales[panel, :, :, lane]).flatten(1)[
            :, : self.groups, None
        ]

    def dequantize(self, dtype: torch.dtype = torch.float32, rows: torch.Tensor | None = None) -> torch.Tensor:
        """Returns the values [out_features, in_features], or only the given rows."""
        rows = torch.arange(self.shape[0], device=self.device) if rows is None else rows
        panel = rows // PANEL
        lane = rows % PANEL
        lines = self.data[panel, :, lane]
        if self.scales is None:
            return lines.flatten(1)[:, : self.shape[1]].to(dtype)
        if self.format.bits == 8:
            codes = lines.view(torch.float8_e4m3fn if self.format.floating else torch.int8)
        else:
            spans = lines.unflatten(1, (-1, self.format.bits))
            codes = lines.new_zeros(())
            for held, low, width in _fields(self.format.bits):
                shifts = torch.arange(0, 8, width, dtype=torch.uint8, device=self.device)[:, None]
                codes = codes | (spans[:, :, held, None] >> shifts & (1 << width) - 1).flatten(2, 3) << low
        exact = torch.promote_types(dtype, torch.float32)
        values: torch.Tensor = codes.flatten(1).to(exact).unflatten(1, (self.groups, -1))
        values = (values - self.format.zero) * self._by_row(self.scales, panel, lane)
        if self.minimums is not None:
            values = values + self._by_row(self.minimums, panel, lane)
        return values.flatten(1)[:, : self.shape[1]].to(dtype)


Matrix: TypeAlias = torch.Tensor | QuantizedTensor | PackedWeight  # [out_features, in_features]


def format_of(weight: "Matrix | PackedExperts") -> WeightFormat:
    """Returns the format that a weight has, or would have once packed."""
    if isinstance(weight, PackedExperts):
        return weight.stacked.format
    if isinstance(weight, PackedWeight):
        return weight.format
    if isinstance(weight, torch.Tensor):
        return WeightFormat(weight.dtype)
    group: Group = "row" if weight.scales.shape[-1] == 1 else weight.group_size
    return WeightFormat(torch.float32, 4 if weight.nibbles else 8, group, floating=weight.codes.is_floating_point())


@dataclass(frozen=True, eq=False)
class PackedExperts:
    """Matrices [experts, out_features, in_features], as `pack_experts` lays them out for `grouped_linear`.

    Only `shape`, `device`, `nbytes`, `group` and `dequantize(dtype)` are public.
    """

    shape: tuple[int, int, int]
    stacked: PackedWeight  # one after another, each padded to whole panels

    @classmethod
    def zeros(
        cls, format: WeightFormat, shape: tuple[int, int, int], device: torch.device | str = "cpu"
    ) -> "PackedExperts":
        return cls(shape, PackedWeight.zeros(format, (shape[0] * round_up(shape[1], PANEL), shape[2]), device))

    def __setitem__(self, index: int, weight: PackedWeight) -> None:
        for own, part in zip(self.parts(), weight.parts(), strict=True):
            own[index] = part

    def parts(self) -> list[torch.Tensor]:
        """Returns views of the data, scales and minimums whose first dimension is the expert."""
        return [part.unflatten(0, (self.shape[0], -1)) for part in self.stacked.parts()]

    @property
    def group(self) -> Group | None:
        return self.stacked.group

    @property
    def device(self) -> torch.device:
        return self.stacked.device

    @property
    def nbytes(self) -> int:
        return self.stacked.nbytes

    def dequantize(self, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        experts, rows, width = self.shape
        return self.stacked.dequantize(dtype).reshape(experts, -1, width)[:, :rows]
