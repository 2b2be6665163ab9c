"""Gathering and scattering rows."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch

from .. import runtime
from ..formats import PackedExperts, PackedWeight
from ._checks import (
    FLOATS,
    INDICES,
    INT32_MAX,
    STORED,
    check,
    check_apart,
    check_count,
    check_range,
    check_writable,
    output,
    output_matrix,
    readable,
    result_dtype,
    unit_stride,
)
from ._dispatch import operator
from ._shortcut import is_rare_case, shortcut
from ._weights import weight_of


def _check_ids(ids: torch.Tensor, weight: torch.Tensor | PackedWeight, first_id: int | None) -> None:
    if first_id is None:
        check_range("ids", ids, 0, weight.shape[0] - 1)


def _check_indices(source: torch.Tensor, source_rows: Any, target_rows: Any, target: torch.Tensor) -> None:
    for x, rows in ((source, source_rows), (target, target_rows)):
        if rows is not None:
            check_range("indices", rows, 0, x.shape[2] - 1)


_embedding = operator("embedding", mutates=["out"], check_values=_check_ids)
move_rows = operator("move_rows", mutates=["target"], check_values=_check_indices)


@shortcut
def embedding(
    ids: torch.Tensor,
    weight: torch.Tensor | PackedWeight,
    *,
    first_id: int | None = None,
    dtype: torch.dtype | None = None,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """Looks up int32 or int64 `ids` [...] in `weight` [vocab_size, width], plain or packed. Returns [..., width].

    first_id: `weight` is a shard that starts at this id. Ids outside it give zeros, so the shards' results add up.

    The result's dtype is that of `out`, else `dtype`, else the weight's (float32 if it is quantised).
    """
    check("ids", ids, INDICES)
    if isinstance(weight, PackedWeight):
        natural = torch.float32 if weight.format.bits else weight.format.dtype
    else:
        weight = readable("weight", weight, FLOATS, (None, None), ids.device)
        natural = weight.dtype
    weight = weight_of("weight", weight, 2, ids.device)
    if first_id is not None:
        check_count("first_id", first_id, INT32_MAX, least=0)
    result = output("out", out, (*ids.shape, weight.shape[1]), result_dtype(dtype, out, natural), ids.device)
    if out is not None:
        check_apart("out", out, ids=ids, weight=weight)
    _embedding(unit_stride(ids if ids.ndim == 1 else ids.reshape(-1)), weight, first_id, output_matrix("out", result))
    return result


def with_rank(x: torch.Tensor, rank: int) -> torch.Tensor:
    return x[(None,) * (rank - x.ndim)] if x.ndim < rank else x


def check_table(name: str, x: Any, least_rank: int) -> tuple[torch.dtype, ...]:
    """Checks a tensor of up to 4 dimensions, and returns the dtypes that its rows can be converted to and from."""
    check(name, x, STORED)
    if not least_rank <= x.ndim <= 4:
        raise ValueError(f"{name} must have {least_rank} to 4 dimensions, but its shape is {list(x.shape)}")
    return FLOATS if x.dtype in FLOATS else (x.dtype,)


def _packed_rows(source: PackedExperts, indices: torch.Tensor, dtype: Any, out: Any) -> torch.Tensor:
    count, rows, _ = source.shape
    check("indices", indices, INDICES, (count, None), source.device)
    if not torch.compiler.is_compiling():
        check_range("indices", indices, 0, rows - 1)
    firsts = torch.arange(count, device=source.device)[:, None] * (source.stacked.shape[0] // count)
    ids = torch.where((indices >= 0) & (indices < rows), indices + firsts, -1)
    return embedding(ids, source.stacked, dtype=dtype, out=out)


@shortcut
def get_rows(
    source: torch.Tensor | PackedExperts,
    indices: torch.Tensor,
    *,
    dtype: torch.dtype | None = None,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """out[..., r, :] = source[..., indices[..., r], :], with up to two leading dimensions.

    source: [..., rows, width], of any dtype, or from `pack_experts`. Floats convert to the result's dtype.
    Returns `out`, or a new tensor in `dtype`: by default that of `source`, or float32 if that is quantised.
    """
    if isinstance(source, PackedExperts):
        return _packed_rows(source, indices, dtype, out)
    dtypes = check_table("source", source, 2)
    indices = readable("indices", indices, INDICES, (*source.shape[:-2], None), source.device)
    if dtype is not None and dtype not in dtypes:
        raise TypeError(f"dtype cannot be {dtype} for a source of {source.dtype}")
    shape = (*indices.shape, source.shape[-1])
    result = output("out", out, shape, dtype or source.dtype, source.device, (dtype,) if dtype else dtypes)
    if out is not None:
        check_apart("out", out, source=source, indices=indices)
    move_rows(with_rank(unit_stride(source), 4), with_rank(indices, 3), None, False, with_rank(result, 4))
    return result


def _names_a_row_twice(indices: torch.Tensor) -> bool:
    if indices.shape[-1] < 2:
        return False
    runs = [indices.tolist()] if indices.ndim == 1 else indices.flatten(0, -2).tolist()
    return any(len({*run}) < len(run) for run in runs)


@shortcut
def set_rows(target: torch.Tensor, source: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
    """target[..., indices[..., r], :] = source[..., r, :] in place, with up to two leading dimensions.

    Each leading dimension of `indices` divides that of `target`, and repeats along it. Floats convert to the dtype of
    `target`, which is returned. A row that is named twice gets the later values; on a GPU or under `torch.compile`,
    each element gets either's.
    """
    dtypes = check_table("target", target, 2)
    check_writable("target", target)
    *lead, _, width = target.shape
    source = readable("source", source, dtypes, (*lead, None, width), target.device)
    indices = readable("indices", indices, INDICES, (*[None] * len(lead), source.shape[-2]), target.device)
    if any(whole % part if part else whole for whole, part in zip(lead, indices.shape, strict=False)):
        raise ValueError(f"indices {list(indices.shape)} must have leading dimensions that divide {lead}")
    check_apart("target", target, source=source, indices=indices)
    in_order = not torch.compiler.is_compiling() and indices.is_cpu and is_rare_case(_names_a_row_twice, indices)
    with runtime.configured(fixed_threads=1) if in_order else contextlib.nullcontext():
        move_rows(with_rank(source, 4), None, with_rank(indices, 3), False, with_rank(target, 4))
    return target


def _into_view(target: Any, source: Any, strides: Any, offset: Any, in_place: bool, add: bool) -> torch.Tensor:
    check("target", target, FLOATS if add else STORED)
    check_table("source", source, 1)
    source = readable("source", source, FLOATS if target.dtype in FLOATS else (target.dtype,), None, target.device)
    if not target.is_contiguous():
        raise ValueError("target must be contiguous")
    if not isinstance(strides, list | tuple) or len(strides) != source.ndim - 1:
        raise ValueError(f"strides must give a step for each of the source's {source.ndim - 1} outer dimensions")
    if not all(type(step) is int and 0 <= step < 2**63 for step in (*strides, offset)):
        raise ValueError(f"strides and offset must be integers from 0, not {strides!r} and {offset!r}")
    last = offset + sum([(extent - 1) * step for extent, step in zip(source.shape, (*strides, 1), strict=True)])
    if source.numel() and last >= target.numel():
        raise ValueError(f"strides and offset reach element {last}, but target has {target.numel()}")
    if in_place:
        check_apart("target", target, source=source)
    result: torch.Tensor = target if in_place else target.clone()
    if source.numel():
        view = result.view(-1)[offset:].as_strided(source.shape, (*strides, 1))
        check_writable("the view that strides describe", view)
        move_rows(with_rank(source, 4), None, None, add, with_rank(view, 4))
    return result


@shortcut
def set(
    target: torch.Tensor, source: torch.Tensor, strides: Sequence[int], offset: int = 0, *, in_place: bool = False
) -> torch.Tensor:
    """Copies `source`, of up to 4 dimensions, into a view of the contiguous `target`, or of a copy of it.

    The view has the source's shape, starts at `offset`, and has the outer `strides` and an inner one of 1, all counted
    in elements. Returns the whole tensor, which is `target` if `in_place`.
    """
    return _into_view(target, source, strides, offset, in_place, False)


@shortcut
def acc(
    target: torch.Tensor, source: torch.Tensor, strides: Sequence[int], offset: int = 0, *, in_place: bool = False
) -> torch.Tensor:
    """As `set`, but adds the floats of `source` to the view."""
    return _into_view(target, source, strides, offset, in_place, True)
