"""Activations that are dynamically quantised to int8 for a matmul."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

import torch

from ..runtime.memory import round_up

SPAN = 32  # quantised rows, of weights or activations, are padded with zeros to a multiple of this
Group: TypeAlias = int | Literal["row"]  # how many consecutive values share a scale


def is_group(group: object) -> bool:
    return group == "row" or (type(group) is int and (group == 16 or (group > 0 and group % SPAN == 0)))


def grouping(width: int, group: Group) -> tuple[int, int]:
    """Returns the padded width and the group size of rows of `width` values."""
    if group == "row":
        return (round_up(width, SPAN),) * 2
    return round_up(width, max(group, SPAN)), group


@dataclass(frozen=True, eq=False)
class QuantizedRows:
    """Rows of int8 codes in [-127, 127], with a float32 scale for each group. A value is code * scale.

    Made by `quantize_rows` and the norms, and taken by `linear`. Only `shape`, `device`, `group`, `codes`, `scales` and
    `dequantize(dtype)` are public.
    """

    data: torch.Tensor  # int8 [rows, padded width]
    statistics: torch.Tensor  # float32 [rows, groups, 3]: a group's scale, scale * the sum of its codes, and that sum
    shape: tuple[int, ...]
    dtype: torch.dtype  # of the values that were quantised
    group: Group

    @classmethod
    def empty(
        cls, shape: Sequence[int], dtype: torch.dtype, group: Group, allocate: Callable[..., torch.Tensor]
    ) -> "QuantizedRows":
        rows = 1
        padded, size = grouping(shape[-1], group)
        for extent in shape[:-1]:
            rows *= extent
        data = allocate((rows, padded), torch.int8)
        statistics = allocate((rows, padded // size, 3), torch.float32)
        return cls(data=data, statistics=statistics, shape=tuple(shape), dtype=dtype, group=group)

    @property
    def device(self) -> torch.device:
        return self.data.device

    @property
    def group_size(self) -> int:
        return self.data.shape[1] // self.statistics.shape[1]

    @property
    def codes(self) -> torch.Tensor:
        """The int8 codes, in `shape`."""
        return self.data[:, : self.shape[-1]].view(self.shape)

    @property
    def scales(self) -> torch.Tensor:
        """The float32 scales [..., groups]."""
        return self.statistics[..., 0].view(*self.shape[:-1], self.statistics.shape[1])

    def dequantize(self, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        scales = self.scales.to(torch.promote_types(dtype, torch.float32)).repeat_interleave(self.group_size, -1)
        return (self.codes * scales[..., : self.shape[-1]]).to(dtype)
