"""The packed (repacked) layout of weights for matmul, which is the same on every instruction set.

Output rows form *panels* of 16. A panel is a run of *lines*, each holding a few consecutive inputs of all 16 rows side
by side, so a matmul reads it front to back and never sums across lanes.

    float32, float16   a line holds 1 input of each row
    bfloat16           2 inputs, so that a shift or a mask widens either
    quantised          4 bytes of each row, as `codec` describes
"""

from dataclasses import dataclass
from typing import TypeAlias

import torch
from torch.nn.functional import pad

from ..runtime.memory import round_up, weight_zeros
from .activations import SPAN, Group, grouping
from .codec import STEP, WeightFormat
from .packing import PANEL, decode, pack_codes, pack_scales, scale_storage, to_panels, unpack_codes, unpack_scales
from .quantized import QuantizedTensor

MAX_ROW_GROUP = 1 << 16  # a longer group could overflow the int32 sum of its products
_CODES_PER_CHUNK = 1 << 20  # while packing, so that the intermediate tensors stay in the cache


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
            return cls(
                format, shape, weight_zeros((panels, lines, PANEL, format.inputs_per_line), format.dtype, device)
            )
        padded, size = grouping(shape[1], format.group)
        if size > MAX_ROW_GROUP:
            raise ValueError(f"{format} takes at most {MAX_ROW_GROUP} inputs to a scale, but weight has {size}")
        data = weight_zeros((panels, padded // SPAN * format.bits, PANEL, STEP), torch.uint8, device)
        lines = -(-padded // format.block) * format.lines_per_block if format.block else padded // size
        extras = (
            weight_zeros((panels, lines, PANEL), scale_storage(format), device) for _ in range(1 + format.minimum)
        )
        return cls(format, shape, data, *extras)

    def set_values(self, values: torch.Tensor) -> None:
        """Fills a float weight from [out_features, in_features]."""
        if missing := -values.shape[1] % self.format.inputs_per_line:
            values = pad(values, (0, missing))
        lines = values.contiguous().unflatten(1, (-1, self.format.inputs_per_line))
        if self.format.inputs_per_line == 2 and lines.storage_offset() % 2 == 0:
            to_panels(lines.view(torch.int32), self.data.view(torch.int32))  # moving pairs is much faster
        else:
            to_panels(lines, self.data)

    def set_codes(self, codes: torch.Tensor, scales: torch.Tensor, minimums: torch.Tensor | None = None) -> None:
        """Fills a quantised weight from integer codes [out_features, in_features] and [out_features, groups].

        With a block, scales and minimums are [out_features, groups, 2]: super-block scale and sub-scale.
        """
        codes = codes.view(torch.uint8) if codes.element_size() == 1 else codes.to(torch.uint8)
        panels_per_chunk = max(_CODES_PER_CHUNK // (PANEL * self.padded_width), 1)
        for rows, panels in zip(
            codes.split(panels_per_chunk * PANEL), self.data.view(torch.int32).split(panels_per_chunk), strict=True
        ):
            if missing := self.padded_width - rows.shape[1]:
                rows = pad(rows, (0, missing), value=self.format.zero)
            to_panels(pack_codes(rows, self.format), panels[..., 0])
        for source, target in ((scales, self.scales), (minimums, self.minimums)):
            if source is not None and target is not None:
                pack_scales(source, target, self.format)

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

    def codes(self, rows: torch.Tensor | None = None) -> list[torch.Tensor]:
        """Returns what `set_codes` was given, or only some rows of that: codes, scales and any minimums."""
        assert self.format.group is not None
        rows = torch.arange(self.shape[0], device=self.device) if rows is None else rows
        width = self.shape[1]
        groups = -(-width // grouping(width, self.format.group)[1])
        codes = unpack_codes(self.data[rows // PANEL, :, rows % PANEL], self.format)[:, :width]
        return [codes, *(unpack_scales(part, self.format, rows)[:, :groups] for part in self.parts()[1:])]

    def dequantize(self, dtype: torch.dtype = torch.float32, rows: torch.Tensor | None = None) -> torch.Tensor:
        """Returns the values [out_features, in_features], or only the given rows."""
        if self.format.group is not None:
            return decode(self.format, grouping(self.shape[1], self.format.group)[1], dtype, *self.codes(rows))
        rows = torch.arange(self.shape[0], device=self.device) if rows is None else rows
        return self.data[rows // PANEL, :, rows % PANEL].flatten(1)[:, : self.shape[1]].to(dtype)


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
