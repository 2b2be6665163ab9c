"""SmoothQuant (Xiao et al., 2022): channels whose inputs are large get smaller inputs and larger weights."""

import torch

from .statistics import InputStatistics

_ALPHAS = (0.3, 0.4, 0.5, 0.6, 0.7, 0.8)
_WIDEST_RATIO = 1e3  # between channels; one that the text left silent may still speak later


def _floored(absmax: torch.Tensor) -> torch.Tensor:
    return (absmax / absmax.max()).nan_to_num(1).clamp(min=1 / _WIDEST_RATIO)


def _noise(x: torch.Tensor, weights: torch.Tensor) -> float:
    """Estimates the squared error of x @ weights.T, up to a factor, if each row of both is rounded with one scale."""
    x_steps, weight_steps = (part.abs().amax(1).square().sum() for part in (x, weights))
    return float(x_steps * weights.square().sum() + weight_steps * x.square().sum())


def smoothing_for(weights: torch.Tensor, stats: InputStatistics) -> torch.Tensor:
    """Returns a factor for each input of `weights`, at the migration strength that promises the least error."""
    candidates = [torch.ones(weights.shape[1])]
    if not stats.rows:
        return candidates[0]
    x = torch.cat(stats.samples)
    input_absmax = _floored(stats.absmax)
    weight_absmax = _floored(weights.abs().amax(0))
    candidates += [weight_absmax ** (1 - alpha) / input_absmax**alpha for alpha in _ALPHAS]
    return min(candidates, key=lambda smooth: _noise(x * smooth, weights / smooth))
