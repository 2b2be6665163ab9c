"""SmoothQuant (Xiao et al., 2022): channels whose inputs are large get smaller inputs and larger weights."""

import torch

from .statistics import Statistics

_STRENGTHS = (0.3, 0.4, 0.5, 0.6, 0.7, 0.8)
_WIDEST_RATIO = 1e3  # between channels; one that the text left silent may still speak later


def _floored(peaks: torch.Tensor) -> torch.Tensor:
    return (peaks / peaks.max()).nan_to_num(1).clamp(min=1 / _WIDEST_RATIO)


def _noise(x: torch.Tensor, weights: torch.Tensor) -> float:
    """Proportional to the squared error of x @ weights.T, if each row of both is rounded with one scale."""
    x_steps, weight_steps = (part.abs().amax(1).square().sum() for part in (x, weights))
    return float(x_steps * weights.square().sum() + weight_steps * x.square().sum())


def smoothing_for(weights: torch.Tensor, seen: Statistics) -> torch.Tensor:
    """A factor for each input of `weights` [rows, width], at the strength that promises the least error."""
    candidates = [torch.ones(weights.shape[1])]
    if not seen.rows:
        return candidates[0]
    x = torch.cat(seen.samples)
    input_peaks = _floored(seen.peaks)
    weight_peaks = _floored(weights.abs().amax(0))
    candidates += [weight_peaks ** (1 - strength) / input_peaks**strength for strength in _STRENGTHS]
    return min(candidates, key=lambda smooth: _noise(x * smooth, weights / smooth))
