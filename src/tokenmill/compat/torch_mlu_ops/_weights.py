"""Views that present the caller's quantised matrices to the operators."""

from typing import Any

import torch
from torch import Tensor

from ...formats import SPAN, QuantizedTensor
from ...ops.internal import FLOAT32, FLOATS, check
from ._arguments import INT8


def coded_matrix(name: str, codes: Tensor, scale_name: str, scales: Tensor) -> QuantizedTensor:
    """Views int8 codes [N, K], with a scale for each row, as a quantised matrix."""
    check(name, codes, INT8, (None, None))
    check(scale_name, scales, FLOAT32, (len(codes),), codes.device)
    return QuantizedTensor(codes, scales[:, None])


def check_groups(name: str, groups: int, in_features: int) -> None:
    if groups != 1 and (
        groups == 0 or in_features % groups or (in_features // groups != 16 and in_features // groups % SPAN)
    ):
        raise ValueError(
            f"{name} has {groups} groups for {in_features} inputs; their size must be 16 or a multiple of {SPAN}"
        )


def coded_experts(
    name: str, codes: Any, scale_name: str, scales: Any, flag_name: str, flags: Any, in_features: int
) -> QuantizedTensor:
    """Views codes of 8 bits, 4 bits or both, with scales [E, N] or [G, E, N], as experts [E, N, in_features]."""
    check(name, codes, INT8, (None,) * (3 if flags is None else 1))
    check(scale_name, scales, FLOATS, (None,) * (3 if getattr(scales, "ndim", 2) == 3 else 2), codes.device)
    by_row = scales.permute(1, 2, 0) if scales.ndim == 3 else scales[..., None]
    experts, rows, groups = by_row.shape
    check_groups(scale_name, groups, in_features)
    if flags is not None:
        widths = _column_widths(flag_name, flags, experts, groups, in_features, codes.device)
        return QuantizedTensor(_widened(name, codes, widths, rows), by_row)
    if codes.shape[:2] != (experts, rows):
        raise ValueError(f"{scale_name} must end in the shape {list(codes.shape[:2])}, not {[experts, rows]}")
    if in_features not in (codes.shape[2], 2 * codes.shape[2]):
        raise ValueError(f"{name} must hold {in_features} inputs of 8 or 4 bits in a row, not {codes.shape[2]} bytes")
    return QuantizedTensor(codes, by_row, nibbles=None if codes.shape[2] == in_features else -1)


def _column_widths(name: str, flags: Any, experts: int, groups: int, in_features: int, device: torch.device) -> Tensor:
    """Returns [experts, in_features], the bits of each input's code."""
    if not isinstance(flags, list | tuple) or len(flags) != experts * groups or any(n not in (4, 8) for n in flags):
        raise ValueError(f"{name} must be a list of {experts * groups} widths, each 4 or 8")
    if in_features % 2 and 4 in flags:
        raise ValueError(f"{name} cannot give 4 bits to an odd number of inputs, {in_features}")
    widths = torch.tensor(flags, dtype=torch.int64, device=device).view(experts, groups)
    return widths.repeat_interleave(in_features // groups, 1)


def _widened(name: str, data: Tensor, widths: Tensor, rows: int) -> Tensor:
    """Returns a copy as int8 [experts, rows, in_features], since no kernel reads a matrix of two bit widths."""
    row_bytes = (widths.sum(1) // 8).tolist()
    check(name, data, INT8, (rows * sum(row_bytes),))
    first_bits = widths.cumsum(1) - widths
    # Shifting a code to the top of its byte and back down extends its sign.
    up = (8 - widths - first_bits % 8).to(torch.int8)
    down = (8 - widths).to(torch.int8)
    codes = data.new_empty(len(widths), rows, widths.shape[1])
    for expert, part in enumerate(data.split([rows * size for size in row_bytes])):
        codes[expert] = part.view(rows, row_bytes[expert])[:, first_bits[expert] // 8] << up[expert] >> down[expert]
    return codes
