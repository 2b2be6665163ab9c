"""Weights: what counts as one, and packing it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from ..formats import PANEL, QUANTIZATIONS, SPAN, Matrix, PackedExperts, PackedWeight, QuantizedTensor, WeightFormat
from ..formats.quantized import scaled_by_row
from ..formats.weights import MAX_ROW_GROUP, format_of
from ..runtime.memory import round_up
from ._autograd import guarded
from ._checks import FLOATS, STORED, check, check_choice, check_count, on_host, unit_stride
from ._compound import check_quantized
from ._dispatch import operator
from ._search import is_searched, searched

_quantize_weight = operator("quantize_weight", mutates=["out"])
_repack_weight = operator("repack_weight", mutates=["out"])
_preload = operator("preload", mutates=[])


def _in_lines(x: torch.Tensor, transposable: bool) -> torch.Tensor:
    return x if transposable and x.stride(-2) == 1 and x.stride(-1) > 1 else unit_stride(x)


def weight_of(name: str, weight: Any, rank: int, device: torch.device | None) -> Any:
    """Checks a matrix (rank 2) or a stack of experts (rank 3). It is copied if neither dimension is contiguous."""
    if isinstance(weight, PackedWeight if rank == 2 else PackedExperts):
        if device is not None and weight.device != device:
            raise ValueError(f"{name} is on {weight.device}, but the other arguments are on {device}")
        return weight
    if isinstance(weight, QuantizedTensor):
        check_quantized(name, weight, (None,) * rank, device)
        size = weight.group_size
        grouped = weight.scales.shape[-1] > 1
        if weight.nibbles == -2:
            raise ValueError(f"{name} must pair its nibbles along the inputs, so with nibbles=-1")
        if (grouped and size != 16 and size % SPAN) or min(size, weight.shape[-1]) > MAX_ROW_GROUP:
            raise ValueError(
                f"{name} needs a scale for each row, or groups of 16 or 32n up to {MAX_ROW_GROUP}, not {size}"
            )
        codes = _in_lines(weight.codes, not weight.nibbles)
        weight = weight if codes is weight.codes else replace(weight, codes=codes)
    else:
        check(name, weight, FLOATS, (None,) * rank, device)
        weight = _in_lines(weight, True)
    if 0 in weight.shape:
        raise ValueError(f"{name} is empty: its shape is {list(weight.shape)}")
    return weight


def _stacked(parts: Sequence[Any]) -> torch.Tensor | QuantizedTensor:
    parts = [weight_of("weight", part, 2, None) for part in parts]
    kinds = {(type(part), format_of(part), part.shape[1], part.device) for part in parts}
    if len(kinds) != 1 or isinstance(parts[0], PackedWeight):
        raise ValueError("weight must list unpacked matrices of one format, width and device")
    if isinstance(parts[0], torch.Tensor):
        return torch.cat(parts)
    parts = [scaled_by_row(part) for part in parts]
    scales = torch.cat([part.scales.expand(part.shape[0], -1).float() for part in parts])
    block = (1, parts[0].group_size)
    return QuantizedTensor(torch.cat([part.codes for part in parts]), scales, nibbles=parts[0].nibbles, block=block)


def _pack(name: str, weight: Any, rank: int, quant: str | None) -> PackedWeight:
    if isinstance(weight, PackedWeight | PackedExperts):
        raise TypeError(f"{name} is packed already")
    weight = weight_of(name, weight, rank, None)
    check_choice("quant", quant, [*QUANTIZATIONS, None])
    *_, rows, width = weight.shape
    shape = rows if rank == 2 else weight.shape[0] * round_up(rows, PANEL), width
    if isinstance(weight, QuantizedTensor):
        if quant is not None:
            raise ValueError(f"{name} is quantised already, so quant must be None")
        packed = PackedWeight.zeros(format_of(weight), shape, weight.device)
        _repack_weight(weight, packed)
        return packed
    if rank == 3:
        weight = (torch.nn.functional.pad(weight, (0, 0, 0, -rows % PANEL)) if rows % PANEL else weight).flatten(0, 1)
    format = WeightFormat(weight.dtype) if quant is None else QUANTIZATIONS[quant]
    if is_searched(format):
        return searched(name, weight, format).packed(weight.device)
    packed = PackedWeight.zeros(format, shape, weight.device)
    if packed.scales is None:
        packed.set_values(weight)
        return packed
    _quantize_weight(unit_stride(weight), packed)
    if not np.isfinite(on_host(packed.scales)).all():
        raise ValueError(f"{name} holds NaN, infinity or values too large for {quant}")
    return packed


@guarded
@torch.no_grad()
def pack_weight(weight: Matrix | Sequence[Matrix], quant: str | None = None) -> PackedWeight:
    """Lays out a matrix [out_features, in_features], of any size, for `linear` and `embedding`.

    weight: floats, or a `QuantizedTensor`, which keeps its codes. A list of them is stacked into one projection.
    quant: for floats, "q8_0" or "q4_0" (8 or 4 bits, a scale for every 32 inputs), "q4_k", "q5_k" or "q6_k"
        (llama.cpp's K-quants, with the scales that give the least squared error), "w8a8" (8 bits, a scale for each
        row), or None to keep the values as they are.

    The result is a constant, as from `weight.detach().clone()`.
    """
    return _pack("weight", _stacked(weight) if isinstance(weight, list | tuple) else weight, 2, quant)


@guarded
@torch.no_grad()
def pack_experts(weights: torch.Tensor | QuantizedTensor, quant: str | None = None) -> PackedExperts:
    """Does what `pack_weight` does, for a stack [experts, out_features, in_features]."""
    packed = _pack("weights", weights, 3, quant)
    experts, rows, width = weights.shape
    return PackedExperts((experts, rows, width), packed)


@guarded
def preload(weight: torch.Tensor | PackedWeight, size: int | None = None) -> None:
    """Asks the processor to cache the first `size` bytes of a contiguous weight, or all of it. Changes nothing."""
    data = weight.data if isinstance(weight, PackedWeight) else weight
    check("weight", data, STORED)
    if not data.is_contiguous():
        raise ValueError("weight must be contiguous")
    whole = data.numel() * data.element_size()
    if size is not None:
        check_count("size", size, 2**63 - 1)
    _preload(data, whole if size is None else min(size, whole))
