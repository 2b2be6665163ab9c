"""Argument checks. Kernels take raw addresses, so these are all that stands between a mistake and a crash."""

import itertools
import math
import numbers
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import torch

from ..formats import SPAN, QuantizedTensor
from ..formats.activations import is_group
from ._dispatch import allocator

FLOATS = (torch.float32, torch.float16, torch.bfloat16)
FLOAT32 = (torch.float32,)
INDICES = (torch.int32, torch.int64)
CODES = (torch.int8, torch.float8_e4m3fn)
STORED = (*FLOATS, *INDICES, *CODES, torch.float64, torch.int16, torch.uint8, torch.bool)  # what can be copied as it is
INT32_MAX = 2**31 - 1
_FLOAT32 = torch.finfo(torch.float32)
_FEW = 64  # values that Python looks through sooner than NumPy starts to
Shape = Sequence[int | None]  # None matches any extent


def check_shape(name: str, actual: Sequence[int], shape: Shape | None) -> None:
    if shape is None:
        return
    if len(actual) == len(shape):
        for want, have in zip(shape, actual, strict=False):
            if want is not None and want != have:
                break
        else:
            return
    wanted = ", ".join("any" if extent is None else str(extent) for extent in shape)
    raise ValueError(f"{name} must have shape [{wanted}], not {list(actual)}")


def _holds_its_values(x: torch.Tensor) -> bool:
    """Whether a kernel can read `x` from its memory. It cannot for a subclass such as DTensor, or a negated view."""
    return not x.is_neg() and type(x).__torch_dispatch__ is torch.Tensor.__torch_dispatch__


def check(
    name: str, x: Any, dtypes: Collection[torch.dtype], shape: Shape | None = None, device: torch.device | None = None
) -> None:
    if not isinstance(x, torch.Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(x).__name__}")
    if x.dtype not in dtypes:
        raise TypeError(f"{name} must be {' or '.join(str(d).removeprefix('torch.') for d in dtypes)}, not {x.dtype}")
    if x.layout != torch.strided or x.is_nested or not (torch.compiler.is_compiling() or _holds_its_values(x)):
        raise TypeError(f"{name} must be a plain dense tensor")
    if shape is not None:
        check_shape(name, x.shape, shape)
    if device is not None and x.device != device:
        raise ValueError(f"{name} is on {x.device}, but the other arguments are on {device}")


def check_rows(name: str, x: Any) -> None:
    """Refuses anything but floats [..., width] with a width above zero."""
    check(name, x, FLOATS)
    if x.ndim == 0 or x.shape[-1] == 0:
        raise ValueError(f"{name} must have a last dimension that is not empty, but its shape is {list(x.shape)}")


def readable(
    name: str, x: Any, dtypes: Collection[torch.dtype], shape: Shape | None, device: torch.device
) -> torch.Tensor:
    """Checks a tensor and returns it, copied if its last dimension is not contiguous."""
    check(name, x, dtypes, shape, device)
    return unit_stride(x)


def optional(
    name: str, x: Any, dtypes: Collection[torch.dtype], shape: Shape, device: torch.device
) -> torch.Tensor | None:
    return None if x is None else readable(name, x, dtypes, shape, device)


def unit_stride(x: torch.Tensor) -> torch.Tensor:
    return x if x.ndim == 0 or x.stride(-1) == 1 else x.contiguous()


def as_matrix(x: Any) -> Any:
    """Returns `x` as [rows, width] with contiguous rows, and as a view if there is one. None stays None."""
    return None if x is None else unit_stride(x if x.ndim == 2 else x.reshape(-1, x.shape[-1]))


def check_writable(name: str, x: torch.Tensor, *, any_strides: bool = False) -> None:
    if x.is_contiguous():
        return
    if not any_strides and x.shape[-1] > 1 and x.stride(-1) != 1:
        raise ValueError(f"{name} is written in place, so its last dimension must be contiguous")
    steps = [(stride, extent) for stride, extent in zip(x.stride(), x.shape, strict=True) if extent > 1]
    if any(stride == 0 for stride, _ in steps):
        raise ValueError(f"{name} is written in place, so it cannot be an expanded view")
    if not torch.compiler.is_compiling():
        reach = 1
        for stride, extent in sorted(steps):
            if stride < reach:
                raise ValueError(f"{name} is written in place, so its elements must not share memory")
            reach += stride * (extent - 1)


def output(
    name: str,
    out: Any,
    shape: Sequence[int],
    dtype: torch.dtype,
    device: torch.device,
    dtypes: Collection[torch.dtype] = FLOATS,
) -> torch.Tensor:
    """Checks and returns the caller's `out`, which may have any of `dtypes`, or else allocates one in `dtype`."""
    if out is None:
        return allocator(device)(shape, dtype)
    check(name, out, dtypes, shape, device)
    check_writable(name, out)
    return out  # type: ignore[no-any-return]


def output_matrix(name: str, out: torch.Tensor) -> torch.Tensor:
    try:
        return out if out.ndim == 2 else out.view(-1, out.shape[-1])
    except RuntimeError:
        raise ValueError(f"{name} is written in place, so its rows must be evenly spaced in memory") from None


def _has_even_rows(x: torch.Tensor) -> bool:
    steps = [(extent, stride) for extent, stride in zip(x.shape[:-1], x.stride(), strict=False) if extent != 1]
    return 0 in x.shape or all(outer == extent * inner for (_, outer), (extent, inner) in itertools.pairwise(steps))


def rows_to_write(out: torch.Tensor) -> torch.Tensor:
    """Returns `out` as a matrix or, if it is like the heads of a fused projection, a copy for `write_back`."""
    return out if out.ndim == 2 else out.reshape(-1, out.shape[-1])


def write_back(out: torch.Tensor, rows: torch.Tensor) -> None:
    if out.ndim > 2 and not _has_even_rows(out):
        out.copy_(rows.view(out.shape))


def _overlap(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Whether two tensors may share memory. It errs towards yes, but tells apart column slices of one matrix."""
    one = a.untyped_storage()
    other = b.untyped_storage()
    if (
        not -one.nbytes() < one.data_ptr() - other.data_ptr() < other.nbytes()
        or a.is_meta
        or 0 in (a.numel(), b.numel())
    ):
        return False
    a, b = (x if x.ndim else x[None] for x in (a, b))

    def reach(x: torch.Tensor, first_dim: int) -> int:
        steps = zip(x.shape[first_dim:], x.stride()[first_dim:], strict=True)
        return (sum((extent - 1) * stride for extent, stride in steps) + 1) * x.element_size()

    a, b = sorted((a, b), key=torch.Tensor.data_ptr)
    gap = b.data_ptr() - a.data_ptr()
    pitch = a.stride(0) * a.element_size()
    side_by_side = pitch == b.stride(0) * b.element_size() and reach(a, 1) <= gap <= pitch - reach(b, 1)
    return gap < reach(a, 0) and not side_by_side


def check_apart(name: str, out: torch.Tensor, /, *, or_same: bool = False, **inputs: Any) -> None:
    """An output must not share memory with these inputs, unless `or_same` lets it be exactly one of them."""
    if torch.compiler.is_compiling():
        return
    for other, x in inputs.items():
        if isinstance(x, QuantizedTensor):
            check_apart(name, out, or_same=False, **{f"{other}.codes": x.codes, f"{other}.scales": x.scales})
        elif isinstance(x, torch.Tensor) and _overlap(out, x):
            same = (x.data_ptr(), x.shape, x.stride(), x.dtype) == (out.data_ptr(), out.shape, out.stride(), out.dtype)
            if not (or_same and same):
                raise ValueError(f"{name} overlaps {other}")


def result_dtype(dtype: Any, out: Any, default: torch.dtype) -> torch.dtype:
    if dtype is None:
        return default
    if dtype not in FLOATS:
        raise TypeError(f"dtype must be float32, float16 or bfloat16, not {dtype}")
    if out is not None:
        check("out", out, (dtype,))
    return dtype  # type: ignore[no-any-return]


def number(name: str, value: Any, low: float = -math.inf, *, strictly: bool = False) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real | torch.SymFloat | torch.SymInt):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    if not (-math.inf < value < math.inf and (value > low if strictly else value >= low)):  # type: ignore[operator]
        bound = "" if low == -math.inf else f" and {'above' if strictly else 'at least'} {low:g}"
        raise ValueError(f"{name} must be finite{bound}, not {value}")
    if abs(value) > _FLOAT32.max or (strictly and value < low + _FLOAT32.tiny):  # type: ignore[operator, arg-type]
        raise ValueError(f"{name} is outside the range of float32: {value}")
    return float(value)


def check_group(name: str, group: Any) -> None:
    if not is_group(group):
        raise ValueError(f"{name} must be 16, a multiple of {SPAN} or 'row', not {group!r}")


def check_choice(name: str, value: Any, choices: Sequence[Any]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(str, choices))}, not {value!r}")


def check_count(name: str, value: Any, most: int, *, least: int = 1) -> None:
    if type(value) is not int or not least <= value <= most:
        raise ValueError(f"{name} must be an integer from {least} to {most}, not {value!r}")


def on_host(x: torch.Tensor) -> np.ndarray:
    return x.numpy(force=True)


def within(values: torch.Tensor | np.ndarray, low: float, high: float) -> bool:
    """Whether all values lie between `low` and `high`, both included."""
    if isinstance(values, torch.Tensor) and 0 < values.numel() <= _FEW and not values.is_floating_point():
        listed = values.tolist() if values.ndim == 1 else values.reshape(-1).tolist()
        return bool(low <= min(listed) and max(listed) <= high)
    values = on_host(values) if isinstance(values, torch.Tensor) else values
    return values.size == 0 or bool(low <= values.min() and values.max() <= high)


def check_range(name: str, values: torch.Tensor | np.ndarray, low: float, high: float) -> None:
    if not within(values, low, high):
        values = on_host(values) if isinstance(values, torch.Tensor) else values
        outside = values[~((values >= low) & (values <= high))].flat[0]
        raise ValueError(f"{name} must be between {low} and {high}, but holds {outside}")


def check_starts(name: str, starts: torch.Tensor, total: int) -> None:
    values = starts.tolist()
    if values[0] != 0 or values[-1] != total or values != sorted(values):
        raise ValueError(f"{name} must rise from 0 to the number of tokens, {total}")
