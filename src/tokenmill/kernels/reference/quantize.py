"""Quantisation. Codes are defined by float32 arithmetic, so that every backend finds the same ones."""

import torch
from torch.nn.functional import pad

from ...formats import PANEL, PackedWeight, QuantizedRows, QuantizedTensor, Routing, WeightFormat
from ...formats.activations import grouping
from ...formats.quantized import largest_code, scaled_by_row, unpacked_codes
from .routing import of_experts, routed_rows

_TINY = 1e-35  # a scale below this may have no finite inverse


def _groups(x: torch.Tensor, padded_width: int, groups: int) -> torch.Tensor:
    return pad(x.float(), (0, padded_width - x.shape[1])).reshape(len(x), groups, padded_width // groups)


def _divide(x: torch.Tensor, divisor: float) -> torch.Tensor:
    """Divides by a tensor. On CUDA, torch divides by a plain number through its reciprocal, which rounds otherwise."""
    return x / x.new_full((), divisor)


def _saturated(y: torch.Tensor, dtype: torch.dtype, qmax: int = 127) -> torch.Tensor:
    return (y.nan_to_num(-128).round().clamp(-qmax - 1, qmax) if dtype == torch.int8 else y.clamp(-448, 448)).to(dtype)


def _scale_groups(groups: torch.Tensor, qmax: float) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the groups scaled so that each one's largest magnitude is `qmax`, and the scales that undo that."""
    amax = groups.abs().amax(-1)
    return groups * torch.where(amax > _TINY, amax.new_tensor(qmax) / amax, 0.0)[..., None], _divide(amax, qmax)


def encode(x: torch.Tensor, like: QuantizedTensor, scales: torch.Tensor | None) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the codes of `x` in the format of `like`, and their scales. Without `scales`, it finds absmax ones."""
    groups = x.float().unflatten(-1, (like.scales.shape[-1], like.group_size))
    if scales is None:
        groups, scales = _scale_groups(groups, largest_code(like))
    else:
        groups = torch.where(scales[..., None] == 0, 0, groups / scales[..., None])
    return _saturated(groups.flatten(-2), like.codes.dtype, int(largest_code(like))), scales


def quantize(x: torch.Tensor, scale: torch.Tensor, routing: Routing, out: torch.Tensor) -> None:
    rows, sources, experts = routed_rows(routing, len(out), x.device)
    out[rows] = _saturated(x[sources].float() * of_experts(scale, experts).float(), out.dtype)


def quantize_rows(x: torch.Tensor, smooth: torch.Tensor | None, routing: Routing, out: QuantizedRows) -> None:
    rows, sources, experts = routed_rows(routing, len(out.data), x.device)
    y = x[sources] if smooth is None else x[sources].float() * of_experts(smooth, experts).float()
    scaled, scales = _scale_groups(_groups(y, out.data.shape[1], out.statistics.shape[1]), 127.0)
    codes = scaled.round()
    out.data[rows] = codes.flatten(1).to(torch.int8)
    out.statistics[rows] = torch.stack([scales, scales * codes.sum(-1), codes.sum(-1)], -1)


def weight_codes(values: torch.Tensor, format: WeightFormat) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns padded codes and scales: Q8_0 and Q4_0 as ggml defines them, or int8 with a scale for each row."""
    assert format.group is not None
    padded_width, size = grouping(values.shape[1], format.group)
    groups = _groups(values, padded_width, padded_width // size)
    extreme = groups.gather(-1, groups.abs().argmax(-1, keepdim=True))
    scales = extreme / -8 if format.bits == 4 else _divide(extreme.abs(), 127)
    scaled = groups * torch.where(scales.abs() > _TINY, 1 / scales, 0.0)
    if format.bits == 4:
        codes = (scaled + 8.5).trunc().clamp(max=15)
    elif format.group == "row":
        codes = scaled.round()
    else:
        codes = (scaled + torch.full_like(scaled, 0.49999997).copysign(scaled)).trunc()  # halves away from zero
    return codes.flatten(1), scales[..., 0]


def quantize_weight(values: torch.Tensor, out: PackedWeight) -> None:
    out.set_codes(*weight_codes(values, out.format))


def repack_weight(weight: QuantizedTensor, out: PackedWeight) -> None:
    """Packs the codes and scales of `weight` into `out`. Each expert's rows are padded to whole panels."""
    codes = unpacked_codes(weight).view(torch.int8)
    scales = scaled_by_row(weight).scales
    scales = scales.expand(*codes.shape[:-1], -1)
    missing = -codes.shape[-2] % PANEL
    codes, scales = (pad(part, (0, 0, 0, missing)).flatten(0, -2) for part in (codes, scales))
    out.set_codes(codes + out.format.zero, scales)
