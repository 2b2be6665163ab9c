"""A tensor as one argument of a kernel. Offsets are 64 bits wide.

Triton compiles a kernel anew for an argument that is None and for a stride of 1, also inside a tuple. So an absent
tensor costs nothing, and contiguous rows are loaded as vectors. Triton's own tuples have the attributes `values` and
`type`, so no field may take those names. Assigning a tuple to a variable turns its constants into run-time values.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from ....formats.quantized import broadcast_strides
from .devices import hardware

_FIRST_WITH_FP8 = 89


class View(NamedTuple):
    pointer: Any
    strides: tuple[int, ...]


def check_fp8(device: torch.device) -> None:
    if (capability := hardware(device).capability) < _FIRST_WITH_FP8:
        raise ValueError(f"FP8 needs a GPU of compute capability 8.9 or more, not {capability / 10}")


def view(x: torch.Tensor | None, rank: int = 0) -> View | None:
    """Returns the `View` of a tensor. Dimensions of 1 broadcast, and so do those put in front to make up `rank`."""
    if x is None:
        return None
    if x.dtype == torch.float8_e4m3fn:
        check_fp8(x.device)
    return View(x, (*[0] * (rank - x.ndim), *broadcast_strides(x)))


def strided(x: torch.Tensor | None) -> View | None:
    """Returns a `View` that does not broadcast, and so needs no variant of its own for a batch of one."""
    return None if x is None else View(x, x.stride())


@triton.jit
def address(x: View, index: tl.tuple) -> tl.tensor:
    pointer = x.pointer
    for dimension in tl.static_range(len(index)):
        pointer += tl.cast(index[dimension], tl.int64) * x.strides[dimension]
    return pointer


@triton.jit
def load_raw(x: View, index: tl.tuple, mask: tl.tensor) -> tl.tensor:
    """Loads values in the tensor's own type, with zero where the mask is off."""
    return tl.load(address(x, index), mask, 0.0)


@triton.jit
def load(x: View, index: tl.tuple, mask: tl.tensor) -> tl.tensor:
    """Loads values as float32, with zero where the mask is off."""
    return load_raw(x, index, mask).to(tl.float32)


@triton.jit
def store(x: View, index: tl.tuple, values: tl.tensor, mask: tl.tensor) -> None:
    tl.store(address(x, index), values.to(x.pointer.dtype.element_ty), mask)
