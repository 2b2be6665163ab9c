"""Quantisation. Codes are defined by float32 arithmetic, so that every backend finds the same ones."""

import torch
from torch.nn.functional import pad

from ...formats import PackedWeight, QuantizedRows

_TINY = 1e-35  # a scale below this may have no finite inverse


def _groups(x: torch.Tensor, padded_width: int, groups: int) -> torch.Tensor:
    return pad(x.float(), (0, padded_width - x.shape[1])).reshape(len(x), groups, padded_width // groups)


def quantize(x: torch.Tensor, scale: torch.Tensor, out: torch.Tensor) -> None:
    y = x.float() * scale.float()
    out.copy_(y.nan_to_num(-128).round().clamp(-128, 127) if out.dtype == torch.int8 else y.clamp(-448, 448))


def quantize_rows(x: torch.Tensor, smooth: torch.Tensor | None, out: QuantizedRows) -> None:
    groups = _groups(x if smooth is None else x.float() * smooth.float(), out.data.shape[1], out.statistics.shape[1])
    peak = groups.abs().amax(-1)
    codes = (groups * torch.where(peak > _TINY, peak.new_tensor(127.0) / peak, 0.0)[..., None]).round()
    out.data.copy_(codes.flatten(1))
    out.statistics.copy_(torch.stack([peak / 127, peak / 127 * codes.sum(-1), codes.sum(-1)], -1))


def quantize_weight(values: torch.Tensor, out: PackedWeight) -> None:
    """Q8_0 and Q4_0 as ggml defines them, or int8 with a scale for each row."""
    assert out.scales is not None
    groups = _groups(values, out.padded_width, out.scales.shape[1])
    extreme = groups.gather(-1, groups.abs().argmax(-1, keepdim=True))
    scales = extreme / -8 if out.format.bits == 4 else extreme.abs() / 127
    scaled = groups * torch.where(scales.abs() > _TINY, 1 / scales, 0.0)
    if out.format.bits == 4:
        codes = (scaled + 8.5).trunc().clamp(max=15)
    elif out.format.group == "row":
        codes = scaled.round()
    else:
        codes = (scaled + torch.full_like(scaled, 0.49999997).copysign(scaled)).trunc()  # halves away from zero
    out.set_codes(codes.flatten(1), scales[..., 0])
