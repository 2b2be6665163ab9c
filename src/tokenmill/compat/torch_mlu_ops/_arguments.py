"""What the adapters share: errors in the caller's terms, and optional outputs."""

import contextlib
import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ...ops.internal import (
    FLOATS,
    INT32_MAX,
    check,
    check_apart,
    check_choice,
    check_writable,
)

INT8 = (torch.int8,)
_ARGUMENT = re.compile(r"(?:^|(?<=overlaps )|(?<=, but ))\w+")


@contextlib.contextmanager
def renaming_errors(**names: str) -> Iterator[None]:
    """Rewords an operator's complaints about its arguments, so that they name what the caller passed."""
    try:
        yield
    except (TypeError, ValueError) as error:
        if error.args and isinstance(error.args[0], str):
            error.args = (_ARGUMENT.sub(lambda word: names.get(word[0], word[0]), error.args[0]),)
        raise


def refuse(reason: str, **arguments: Any) -> None:
    """Raises unless all these arguments are None, since they would have no effect."""
    for name, value in arguments.items():
        if value is not None:
            raise ValueError(f"{name} must be None {reason}")


def check_integer(name: str, value: Any, low: int = 0, high: int = INT32_MAX) -> None:
    if type(value) is not int or not low <= value <= high:
        raise ValueError(f"{name} must be an integer from {low} to {high}, not {value!r}")


def activation_of(act_mode: str, modes: Sequence[str] = ("none", "relu", "gelu", "silu")) -> str | None:
    check_choice("act_mode", act_mode, modes)
    return None if act_mode == "none" else act_mode


def halves(name: str, x: Tensor, dim: int = -1) -> tuple[Tensor, Tensor]:
    """Splits a gated unit's tensor into the half that is activated, and the half that multiplies it."""
    if x.shape[dim] % 2:
        raise ValueError(f"{name} is gated, so it needs an even number of channels, not {x.shape[dim]}")
    first, second = x.tensor_split(2, dim)
    return first, second


def check_output(
    name: str, out: Tensor | None, shape: Sequence[int], device: torch.device, dtypes: Collection[torch.dtype] = FLOATS
) -> None:
    if out is not None:
        check(name, out, dtypes, shape, device)
        check_writable(name, out, any_strides=True)


def token_view(x: Tensor | None, kept: int, /, *, or_same: bool = True, **inputs: Tensor | None) -> Tensor | None:
    """Views all but the last `kept` dimensions of `x` as one, if a kernel can write that while it reads `inputs`.

    `or_same` says that the kernel can work in place.
    """
    if x is None or x.stride(-1) != 1:
        return None
    try:
        view = x.view(x.shape[:-kept].numel(), *x.shape[-kept:])
        check_apart("x", view, or_same=or_same, **inputs)
    except (RuntimeError, ValueError):  # the tokens are unevenly spaced, or overlap an input
        return None
    return view


def deliver(result: Tensor, out: Tensor | None) -> Tensor:
    """Returns `out` if there is one, and copies `result` there unless a kernel has written it in place."""
    if out is None:
        return result
    in_place = result.data_ptr() == out.data_ptr()
    return out if in_place else out.copy_(result.view(out.shape))
