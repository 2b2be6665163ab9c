"""Rounds weights to the formats whose scales are searched for: the K-quants, and Q5_0 and Q5_1. It is not public."""

import itertools

import numpy as np
import torch
from torch.nn.functional import pad

from ..formats import CodedMatrix, WeightFormat
from ._checks import unit_stride
from ._dispatch import operator

_search_codes = operator("search_codes", mutates=["out"])

_LARGEST_VALUE = 2.0**15  # so that every scale and minimum fits float16
_SHIFTS = (0.0, -0.2, 0.2, -0.4, 0.4)  # of the middle of a group's range from the middle of the codes


def is_searched(format: WeightFormat) -> bool:
    return bool(format.block) or format.bits == 5


def _candidates(format: WeightFormat, thorough: bool) -> list[tuple[float, float]]:
    """Lists what to try for a group, as `kernels.reference.search_codes` takes it.

    A reach that spans more steps than there are is clipped, which gives the other values finer steps. One that spans
    fewer may happen to fall closer to the codes.
    """
    if not format.minimum:
        spans = np.linspace(0.81 * format.zero, format.zero + 0.6, 23).tolist()
        spans += (format.zero * np.linspace(1.04, 1.3, 8)).tolist() * thorough
        return [(-1 / span, 0.0) for span in spans]
    top = (1 << format.bits) - 1
    spans = np.linspace(0.93 * top, top + 1.4, 8).tolist()
    shifts = list(_SHIFTS)
    if thorough:
        spans = np.linspace(0.87 * top, 1.25 * top, 24).tolist()
        shifts += [sign * shift for shift in (0.6, 0.8, 1.1, 1.5) for sign in (-1, 1)]
    return [(1 / span, top / 2 + shift) for span, shift in itertools.product(spans, shifts)]


def searched(
    name: str,
    values: torch.Tensor,
    format: WeightFormat,
    importance: torch.Tensor | None = None,
    thorough: bool = False,
) -> CodedMatrix:
    """Rounds floats [rows, width], with the scales that give each group the least sum of importance * error^2.

    Every candidate is first rounded to what the format can store, so the error that decides is the final one. The
    result has the same bits on any device and with any number of threads.

    importance: [width], not negative. By default, all inputs count alike.
    thorough: tries up to eight times the candidates, for an importance that is very uneven.
    """
    assert isinstance(format.group, int)
    rows, width = values.shape
    device = values.device
    if not all(abs(float(bound)) < _LARGEST_VALUE for bound in values.aminmax()):
        raise ValueError(f"{name} holds NaN, infinity or values too large for {format}")
    importance = torch.ones(width, device=device) if importance is None else importance.to(device, torch.float32)
    shape = (rows, -(-width // format.group), 2)[: 3 if format.block else 2]
    scales = (torch.empty(shape, dtype=format.dtype, device=device) for _ in range(1 + format.minimum))
    out = CodedMatrix(format, torch.empty(rows, width, dtype=torch.uint8, device=device), *scales)
    # The widest group's plain scale gets a little less than the largest sub-scale, so that it too has room to search.
    scale_share = 1.04 / 63 / ((1 << format.bits) - 1) if format.minimum else 1.12 / 127 / format.zero
    candidates = torch.tensor(_candidates(format, thorough), dtype=torch.float32, device=device)
    padded = pad(importance, (0, -width % format.group)).contiguous()
    _search_codes(unit_stride(values), padded, candidates, scale_share, 1.04 / 63, out)
    return out
