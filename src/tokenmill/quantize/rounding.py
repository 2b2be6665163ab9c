"""Rounds a float matrix [out_features, in_features] to codes and scales, by round-to-nearest or by GPTQ."""

import torch
from torch.nn.functional import pad

from ..formats import QUANTIZATIONS, CodedMatrix, WeightFormat
from ..formats.activations import grouping
from ..kernels.reference.quantize import weight_codes
from ..ops.internal import is_searched, searched
from .statistics import InputStatistics

_CHUNK_VALUES = 1 << 18  # so that intermediate tensors stay in the cache
_LAZY_BLOCK_COLUMNS = 64
# Codes that a group's most extreme value may be given. Past -8 it is clipped, and the others get finer steps.
_EXTREME_CODES = (7.5, 7, -7, -7.25, -7.5, -7.75, -8, -8.25, -8.5, -8.75, -9, -9.5, -10, -11, -12, -14, -16)
_MIN_DAMPING = 0.01
_DRIFT_SHARE = 0.5  # undoing all of it would also fit the calibration text's noise


def _limits(format: WeightFormat) -> tuple[int, int]:
    return (-127, 127) if format.bits == 8 else (-format.zero, (1 << format.bits) - 1 - format.zero)


def _pieces(weights: torch.Tensor) -> list[torch.Tensor]:
    return list(weights.split(max(_CHUNK_VALUES // weights.shape[1], 1)))


def _inverse(scales: torch.Tensor) -> torch.Tensor:
    return scales.float().reciprocal().nan_to_num(0, 0, 0)


def _group_size(in_features: int, format: WeightFormat) -> int:
    assert format.group is not None
    return grouping(in_features, format.group)[1]


def _best_scales(weights: torch.Tensor, format: WeightFormat, importance: torch.Tensor) -> torch.Tensor:
    """Searches for the scales [rows, groups] with the least sum of importance * error^2."""
    size = _group_size(weights.shape[1], format)
    groups, importance = (
        pad(x.float(), (0, -x.shape[-1] % size)).unflatten(-1, (-1, size)) for x in (weights, importance)
    )
    extremes = groups.gather(2, groups.abs().argmax(2, keepdim=True))
    if format.bits == 8:
        return torch.div(extremes[..., 0].abs(), 127).to(format.dtype)
    units = groups * _inverse(extremes)
    weighted = groups * importance
    scales = torch.zeros(groups.shape[:2])
    gains = torch.zeros(groups.shape[:2])
    for extreme_code in _EXTREME_CODES:
        codes = (units * extreme_code).round_().clamp_(*_limits(format))
        overlap = (codes * weighted).sum(2)
        fitted = overlap / codes.square_().mul_(importance).sum(2)
        better = fitted * overlap > gains  # by so much, this scale lowers the error below that of all zeros
        scales = torch.where(better, fitted, scales)
        gains = torch.where(better, fitted * overlap, gains)
    return scales.to(format.dtype)


def _expand_scales(scales: torch.Tensor, format: WeightFormat, in_features: int) -> torch.Tensor:
    scales = scales.float().prod(2) if format.block else scales
    return scales.float().repeat_interleave(_group_size(in_features, format), 1)[:, :in_features]


def _as_bytes(codes: torch.Tensor, format: WeightFormat) -> torch.Tensor:
    return codes.to(torch.int8 if format.bits == 8 else torch.uint8).contiguous()


def round_to_nearest(weights: torch.Tensor, format: WeightFormat) -> CodedMatrix:
    """Rounds each weight to its nearest code. A format that `quant` offers gets the very same codes as there."""
    in_features = weights.shape[1]

    def rounded(piece: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        if format in QUANTIZATIONS.values():
            codes, scales = weight_codes(piece, format)
        else:
            scales = _best_scales(piece, format, torch.ones(in_features))
            codes = (piece * _inverse(_expand_scales(scales, format, in_features))).round().clamp(
                *_limits(format)
            ) + format.zero
        return _as_bytes(codes[:, :in_features], format), scales.to(format.dtype)

    codes, scales = zip(*map(rounded, _pieces(weights)), strict=True)
    return CodedMatrix(format, torch.cat(codes), torch.cat(scales))


def _with_feedback(
    columns: torch.Tensor, steps: torch.Tensor, feedback: torch.Tensor, limits: tuple[int, int]
) -> torch.Tensor:
    """Rounds `columns` [inputs, outputs] in order. Column i first gains feedback[i, j] times each earlier error."""
    codes = torch.empty_like(columns)
    errors = torch.empty_like(columns)
    inverses = _inverse(steps)
    for start in range(0, len(columns), _LAZY_BLOCK_COLUMNS):
        run = slice(start, start + _LAZY_BLOCK_COLUMNS)
        for i, target in enumerate(columns[run].addmm(feedback[run, :start], errors[:start]), start):
            target.addmv_(errors[start:i].T, feedback[i, start:i])
            torch.clamp(target.mul_(inverses[i]).round_(), *limits, out=codes[i])
            torch.addcmul(columns[i], codes[i], steps[i], value=-1, out=errors[i])
    return codes


def gptq(
    name: str, weights: torch.Tensor, format: WeightFormat, stats: InputStatistics, smooth: torch.Tensor | None = None
) -> CodedMatrix:
    """Returns codes for weights / smooth that keep the outputs close, by GPTQ (Frantar et al., 2022).

    Columns are rounded from the most active input down, and each makes up for the errors of those before it. Scales
    are fixed beforehand, so groups stay contiguous and nothing is reordered at run time. `name` is for errors.
    """
    in_features = weights.shape[1]
    smooth = torch.ones(weights.shape[1]) if smooth is None else smooth
    weights = weights / smooth
    order = (stats.hessian.diag() * smooth**2).argsort(stable=True)

    def sorted_sums(sums: torch.Tensor) -> torch.Tensor:
        return (sums * smooth * smooth[:, None])[order][:, order]

    hessian = sorted_sums(stats.hessian).double()
    damping = max(_MIN_DAMPING, 0.1 * in_features / max(stats.rows, 1))  # the fewer rows, the less they can be trusted
    hessian.diagonal().add_(float(hessian.diagonal().mean()) * damping or 1)
    factor = torch.linalg.cholesky(hessian).float()
    if stats.drift is not None:  # aim at the float model's outputs, from inputs that earlier layers have changed
        weights[:, order] += (
            _DRIFT_SHARE * torch.cholesky_solve(sorted_sums(stats.drift) @ weights[:, order].T, factor).T
        )

    factor = factor.flip(0, 1)
    order = order.flip(0)
    importance = factor.diagonal()[order.argsort()] ** 2  # what an error costs once later columns have made up for it
    importance /= importance.mean()
    minimums = None
    if is_searched(format):
        found = searched(name, weights, format, importance, thorough=True)
        scales = found.scales
        if (minimums := found.minimums) is not None:
            weights -= _expand_scales(minimums, format, in_features)
    else:
        scales = torch.cat([_best_scales(piece, format, importance) for piece in _pieces(weights)])
    columns, steps = (x.T[order].contiguous() for x in (weights, _expand_scales(scales, format, in_features)))
    codes = _with_feedback(columns, steps, (factor / factor.diagonal()).T.contiguous(), _limits(format))
    return CodedMatrix(format, _as_bytes(codes[order.argsort()].T + format.zero, format), scales, minimums)
