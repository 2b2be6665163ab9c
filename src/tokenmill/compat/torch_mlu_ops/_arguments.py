"""What the adapters share: errors in the caller's terms, optional outputs, and lengths."""

import contextlib
import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ...ops._checks import (
    FLOATS,
    INDICES,
    INT32_MAX,
    check,
    check_apart,
    check_choice,
    check_range,
    check_starts,
    check_writable,
)

INT8 = (torch.int8,)
_ARGUMENT = re.compile(r"(?:^|(?<=overlaps )|(?<=, but ))\w+")


@contextlib.contextmanager
def known_as(**names: str) -> Iterator[None]:
    """Rewords an operator's complaints about its arguments, so that they name what the caller passed."""
    try:
        yield
    except (TypeError, ValueError) as error:
        if error.args and isinstance(error.args[0], str):
            error.args = (_ARGUMENT.sub(lambda word: names.get(word[0], word[0]), error.args[0]),)
        raise


def refuse(reason: str, **arguments: Any) -> None:
    """These arguments would have no effect, so they must be None."""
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
    """The activated half of a gated unit, and the half that multiplies it."""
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


def token_view(x: Tensor | None, kept: int, /, **inputs: Tensor | None) -> Tensor | None:
    """`x` with all but its last `kept` dimensions as one, if a kernel can write it so while it reads `inputs`."""
    if x is None or x.stride(-1) != 1:
        return None
    try:
        view = x.view(x.shape[:-kept].numel(), *x.shape[-kept:])
        check_apart("x", view, or_same=True, **inputs)
    except (RuntimeError, ValueError):  # the tokens are unevenly spaced, or overlap an input
        return None
    return view


def deliver(result: Tensor, out: Tensor | None) -> Tensor:
    """Returns `out` if there is one, and copies `result` there unless a kernel has written it in place."""
    if out is None:
        return result
    in_place = result.data_ptr() == out.data_ptr()
    return out if in_place else out.copy_(result.view(out.shape))


def indices(name: str, x: Any, count: int | None, device: torch.device) -> Tensor:
    """A checked vector, as int64 so that sums and products of its entries cannot wrap."""
    check(name, x, INDICES, (count,), device)
    if x.dtype == torch.int64:
        check_range(name, x, -INT32_MAX - 1, INT32_MAX)
    return x.long()  # type: ignore[no-any-return]


def counts(name: str, x: Any, count: int | None, device: torch.device) -> Tensor:
    values = indices(name, x, count, device)
    check_range(name, values, 0, INT32_MAX)
    return values


def lengths_of(name: str, starts: Any, total: int | None, device: torch.device, batch: int | None = None) -> Tensor:
    """[B], from cumulative lengths [B + 1], which end at `total` if that is known."""
    starts = indices(name, starts, None if batch is None else batch + 1, device)
    if len(starts) == 0:
        raise ValueError(f"{name} is empty")
    check_starts(name, starts, int(starts[-1]) if total is None else total)
    return starts.diff()  # type: ignore[no-any-return]


def starts_of(lengths: Tensor) -> Tensor:
    return torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])


def offsets_of(name: str, sizes: Any, count: int | None, rows: int, device: torch.device) -> Tensor:
    """[count + 1], for consecutive runs of `sizes` among `rows`."""
    offsets = starts_of(counts(name, sizes, count, device))
    if offsets[-1] > rows:
        raise ValueError(f"{name} adds up to {int(offsets[-1])}, but there are only {rows} rows")
    return offsets


def check_bound(name: str, bound: int, lengths: Tensor) -> None:
    """The caller promised that no length is above `bound`."""
    check_integer(name, bound)
    if len(lengths) and (longest := int(lengths.max())) > bound:
        raise ValueError(f"{name} is {bound}, but a length is {longest}")


def check_fits(name: str, ends: Tensor, holder: str, room: int | Tensor) -> None:
    if (beyond := ends > room).any():
        raise ValueError(f"{name} reach {int(ends[beyond][0])} tokens, which is past the end of {holder}")


def tokens_of(lengths: Tensor) -> tuple[Tensor, Tensor]:
    """For each token of a packed batch: its sequence, and its index in that."""
    sequence = torch.repeat_interleave(lengths)
    return sequence, torch.arange(len(sequence), device=lengths.device) - starts_of(lengths)[sequence]
