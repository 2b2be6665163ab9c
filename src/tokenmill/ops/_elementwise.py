"""Plain operators for model code. A recorded step can hold them, which it cannot PyTorch's `+`, `*`, `to` and indexing.

They have no kernels of their own: `mul` runs that of `activate`, and the others that of `get_rows` and `acc`.
"""

from typing import Any

import torch

from ._activation import activate
from ._checks import FLOATS, INDICES, check, check_apart, check_rows, output, readable, result_dtype, unit_stride
from ._compound import check_broadcasts
from ._dispatch import allocator
from ._rows import check_table, move_rows, with_rank
from ._shortcut import shortcut


def _check_floats(x: Any) -> None:
    check_rows("x", x)
    check_table("x", x, 1)


def _broadcast(y: Any, x: torch.Tensor) -> torch.Tensor:
    """Returns `y` expanded to the leading dimensions of `x`. Its last dimension is x's, or 1."""
    check("y", y, FLOATS, None, x.device)
    if not 1 <= y.ndim <= x.ndim:
        raise ValueError(f"y must have at least one dimension and no more than x, but its shape is {list(y.shape)}")
    check_broadcasts("y", y.shape, x.shape[x.ndim - y.ndim :])
    rows = unit_stride(with_rank(y, x.ndim))
    return rows if rows.shape[:-1] == x.shape[:-1] else rows.expand(*x.shape[:-1], -1)


def _output(x: torch.Tensor, y: torch.Tensor, out: Any) -> torch.Tensor:
    result = output("out", out, x.shape, x.dtype, x.device)
    if out is not None:
        check_apart("out", out, or_same=True, x=x, y=y)
    return result


def _copy(source: torch.Tensor, target: torch.Tensor, *, accumulate: bool = False) -> None:
    move_rows(with_rank(unit_stride(source), 4), None, None, accumulate, with_rank(target, 4))


@shortcut
def add(x: torch.Tensor, y: torch.Tensor, *, out: torch.Tensor | None = None) -> torch.Tensor:
    """Computes x + y in float32, for floats [..., width] of up to 4 dimensions.

    y: [..., width], broadcast over x's leading dimensions.

    Returns `out`, or a new tensor in x's dtype. `out` may be `x` or `y`, and the sum then takes only one launch.
    """
    _check_floats(x)
    addend = _broadcast(y, x)
    if addend.shape[-1] != x.shape[-1]:
        raise ValueError(f"y must have x's last dimension of {x.shape[-1]}, but its shape is {list(y.shape)}")
    result = _output(x, y, out)
    if out is x or out is y:
        _copy(addend if out is x else x, result, accumulate=True)
        return result
    # The kernel only accumulates, so the result starts as a copy of x. That must neither round x nor overwrite y.
    rounds_x = result.dtype not in (x.dtype, torch.float32)
    may_be_y = out is not None and (torch.compiler.is_compiling() or out.data_ptr() == y.data_ptr())
    total = allocator(x.device)(x.shape, torch.float32) if rounds_x or may_be_y else result
    _copy(x, total)
    _copy(addend, total, accumulate=True)
    if total is not result:
        _copy(total, result)
    return result


@shortcut
def mul(x: torch.Tensor, y: torch.Tensor, *, out: torch.Tensor | None = None) -> torch.Tensor:
    """Computes x * y in float32, for floats [..., width] of up to 4 dimensions.

    y: [..., width or 1], broadcast to x's shape. So it may hold one factor for all, or one for each row or channel.

    Returns `out`, which may be `x` or `y`, or a new tensor in x's dtype.
    """
    _check_floats(x)
    factors = _broadcast(y, x)
    return activate(x, None, times=factors, out=_output(x, y, out))


@shortcut
def cast(x: torch.Tensor, dtype: torch.dtype | None = None, *, out: torch.Tensor | None = None) -> torch.Tensor:
    """Copies floats [..., width] of up to 4 dimensions, and rounds them to the result's dtype.

    Returns `out`, or a new contiguous tensor in `dtype`, which by default is x's. It never returns `x` itself.
    """
    _check_floats(x)
    result = output("out", out, x.shape, result_dtype(dtype, out, x.dtype), x.device)
    if out is not None:
        check_apart("out", out, x=x)
    _copy(x, result)
    return result


@shortcut
def gather(
    x: torch.Tensor, indices: torch.Tensor, *, dtype: torch.dtype | None = None, out: torch.Tensor | None = None
) -> torch.Tensor:
    """Computes x[indices], as `torch.index_select` does along the first dimension.

    x: [rows, ...] of up to 4 dimensions and any dtype. Floats convert to the result's dtype.
    indices: int32 or int64 [count], from 0 to rows - 1.

    Returns `out`, or a new tensor [count, ...] in `dtype`, which by default is x's.
    """
    dtypes = check_table("x", x, 1)
    indices = readable("indices", indices, INDICES, (None,), x.device)
    if dtype is not None and dtype not in dtypes:
        raise TypeError(f"dtype cannot be {dtype} for an x of {x.dtype}")
    shape = (indices.shape[0], *x.shape[1:])
    result = output("out", out, shape, dtype or x.dtype, x.device, (dtype,) if dtype else dtypes)
    if out is not None:
        check_apart("out", out, x=x, indices=indices)
    move_rows(_rows_next_to_last(unit_stride(x)), indices[None, None], None, False, _rows_next_to_last(result))
    return result


def _rows_next_to_last(x: torch.Tensor) -> torch.Tensor:
    """Views [rows, ...] as the kernel's [outer, inner, rows, width]."""
    return with_rank(x[:, None] if x.ndim == 1 else x.movedim(0, -2), 4)
