"""Codes and scales in tensors that the caller owns: a cache, a checkpoint's weights, or activations."""

from dataclasses import KW_ONLY, dataclass, replace
from typing import TypeAlias

import torch


@dataclass(frozen=True, eq=False)
class QuantizedTensor:
    """A tensor [..., rows, width] whose values are code * scale. Operators use its parts where they lie.

    codes: int8 or float8_e4m3fn.
    scales: floats of the same rank. Their last dimension cuts the width into equal groups, and the others broadcast.
    nibbles: -1 or -2 if the codes are 4 bits wide, in two's complement. That dimension of `codes` is then halved, and
        a byte holds the even index in its low half.
    block: the (rows, columns) that share a scale, where the last blocks may be partial.
    static: a write to this cache divides by its scales. Otherwise it sets them, to each group's max|value| / 127
        (7 for 4 bits, 448 for FP8).
    """

    codes: torch.Tensor
    scales: torch.Tensor
    _: KW_ONLY
    nibbles: int | None = None
    block: tuple[int, int] | None = None
    static: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        extents = list(self.codes.shape)
        if self.nibbles:
            extents[self.nibbles] *= 2
        return tuple(extents)

    @property
    def device(self) -> torch.device:
        return self.codes.device

    @property
    def group_size(self) -> int:
        return self.block[1] if self.block else self.shape[-1] // self.scales.shape[-1]

    def dequantize(self, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        """Returns the values, by plain torch calls. `ops.dequantize` is faster."""
        exact = torch.promote_types(dtype, torch.float32)
        scales = scaled_by_row(self).scales
        group = torch.arange(self.shape[-1], device=self.device) // self.group_size
        return (unpacked_codes(self).to(exact) * scales.to(exact)[..., group]).to(dtype)


Cache: TypeAlias = torch.Tensor | QuantizedTensor  # [pages, heads, page size, size]


def unpacked_codes(x: QuantizedTensor) -> torch.Tensor:
    return torch.stack([x.codes << 4 >> 4, x.codes >> 4], x.nibbles).reshape(x.shape) if x.nibbles else x.codes


def largest_code(x: QuantizedTensor) -> float:
    return 7.0 if x.nibbles else 127.0 if x.codes.dtype == torch.int8 else 448.0


def scaled_by_row(x: QuantizedTensor) -> QuantizedTensor:
    """Returns the same values with blocks of scales that are one row high."""
    if x.block is None or x.block[0] == 1:
        return x
    rows = torch.arange(x.shape[-2], device=x.device) // x.block[0]
    return replace(x, scales=x.scales.index_select(-2, rows), block=(1, x.block[1]))


def as_cache(x: QuantizedTensor) -> QuantizedTensor:
    """Views a matrix as a cache of one page and one head, so that the kernels of caches can write and read it."""
    return replace(x, codes=x.codes[None, None], scales=x.scales[None, None])


def broadcast_strides(x: torch.Tensor) -> list[int]:
    return [0 if extent == 1 else stride for extent, stride in zip(x.shape, x.stride(), strict=True)]
