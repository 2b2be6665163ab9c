"""The search for the scales and minimums of K-quants. Each float32 step and the order of each sum are part of it."""

import torch
from torch.nn.functional import pad

from ...formats import CodedMatrix, WeightFormat

_CHUNK_VALUES = 1 << 22
_HALF_OF_LEAST = 2.0**-25  # of float16's numbers: adding it makes a subnormal super-block scale round up


def _inverse(x: torch.Tensor) -> torch.Tensor:
    return torch.where(x == 0, 0, x.reciprocal())


def _super_scales(needs: torch.Tensor, share: float, format: WeightFormat) -> torch.Tensor:
    """Returns `share` of the largest magnitude in each super-block of `needs` [rows, groups], for each group."""
    groups = needs.shape[1]
    size = format.groups_per_block or 1
    largest: torch.Tensor = pad(needs.abs(), (0, -groups % size)).unflatten(1, (-1, size)).amax(2)
    return (largest * share + _HALF_OF_LEAST).half().float().repeat_interleave(size, 1)[:, :groups]


def _factors(wanted: torch.Tensor, unit: torch.Tensor, format: WeightFormat) -> torch.Tensor:
    """Returns [rows, groups, 2]: two factors whose product is the nearest to `wanted` that the format can hold."""
    if not format.block:
        return torch.stack([wanted.half().float(), torch.ones_like(wanted)], 2)
    limits = (0, 63) if format.minimum else (-127, 127)
    return torch.stack([unit, (wanted * _inverse(unit)).clamp(*limits).round() + 0.0], 2)  # never -0


def _steps(above: torch.Tensor, scale: torch.Tensor, format: WeightFormat) -> torch.Tensor:
    """Returns the nearest codes, less the zero point, for values that lie so far `above` their minimum."""
    return (above * _inverse(scale)).clamp_(-format.zero, (1 << format.bits) - 1 - format.zero).round_()


def _summed(terms: torch.Tensor) -> torch.Tensor:
    """Sums the first dimension by a tree of neighbours."""
    while len(terms) > 1:
        terms = terms[0::2] + terms[1::2]
    return terms[0]


def _search(
    values: torch.Tensor,
    importance: torch.Tensor,
    candidates: list[list[float]],
    shares: tuple[float, float],
    out: CodedMatrix,
) -> None:
    format = out.format
    assert isinstance(format.group, int)
    x, weights = (
        pad(part.float(), (0, -part.shape[1] % format.group))
        .unflatten(1, (-1, format.group))
        .movedim(2, 0)
        .contiguous()
        for part in (values, importance[None, : values.shape[1]])
    )
    low = x.amin(0).clamp(max=0)
    high = x.amax(0)
    reach = high - low if format.minimum else torch.where(high > -low, high, low)
    centre = (high + low) * 0.5
    scale_unit = _super_scales(reach, shares[0], format)
    minimum_unit = -_super_scales(low, shares[1], format)

    least = torch.full_like(low, torch.inf)
    best = low.new_zeros((*low.shape, 4))
    for factor, middle in candidates:
        scales = _factors(reach * factor, scale_unit, format)
        scale = scales.prod(2)
        minimums = _factors(centre - scale * middle, minimum_unit, format) if format.minimum else scales * 0
        above = x - minimums.prod(2)
        error = _summed(_steps(above, scale, format).mul_(scale).sub_(above).square_().mul_(weights))
        best = torch.where((error < least)[..., None], torch.cat([scales, minimums], 2), best)
        least = torch.minimum(error, least)

    scales, minimums = best.split(2, 2)
    codes = _steps(x - minimums.prod(2), scales.prod(2), format) + format.zero
    out.codes.copy_(codes.movedim(0, 2).flatten(1)[:, : values.shape[1]])
    for part, factors in zip(out.parts[1:], (scales, minimums), strict=False):
        part.copy_(factors if format.block else factors[..., 0])


def search_codes(
    values: torch.Tensor,
    importance: torch.Tensor,
    candidates: torch.Tensor,
    scale_share: float,
    minimum_share: float,
    out: CodedMatrix,
) -> None:
    """Gives each group of `values` [rows, width] the candidate with the least sum of importance * error^2.

    importance: float32 [width], padded with zeros to whole groups.
    candidates: float32 [count, 2]. The first is the scale over the group's reach, which is its range if there are
        minimums, and else its most extreme value. The second is the code that the middle of that range gets.
    scale_share, minimum_share: a super-block's scales, over its largest reach and over its lowest value.
    """
    listed = candidates.tolist()
    height = max(_CHUNK_VALUES // values.shape[1], 1)
    for start in range(0, len(values), height):
        rows = slice(start, start + height)
        piece = CodedMatrix(out.format, *(part[rows] for part in out.parts))
        _search(values[rows], importance, listed, (scale_share, minimum_share), piece)
