"""Checked indices and lengths, and where they place the tokens of a batch."""

from typing import Any

import torch
from torch import Tensor

from ...ops.internal import INDICES, INT32_MAX, check, check_range, check_starts
from ._arguments import check_integer


def indices(name: str, x: Any, count: int | None, device: torch.device) -> Tensor:
    """Returns a checked vector as int64, so that sums and products of its entries cannot wrap."""
    check(name, x, INDICES, (count,), device)
    if x.dtype == torch.int64:
        check_range(name, x, -INT32_MAX - 1, INT32_MAX)
    return x.long()  # type: ignore[no-any-return]


def counts(name: str, x: Any, count: int | None, device: torch.device) -> Tensor:
    values = indices(name, x, count, device)
    check_range(name, values, 0, INT32_MAX)
    return values


def lengths_of(name: str, starts: Any, total: int | None, device: torch.device, batch: int | None = None) -> Tensor:
    """Returns lengths [B] from cumulative lengths [B + 1], which end at `total` if that is known."""
    starts = indices(name, starts, None if batch is None else batch + 1, device)
    if len(starts) == 0:
        raise ValueError(f"{name} is empty")
    check_starts(name, starts, int(starts[-1]) if total is None else total)
    return starts.diff()  # type: ignore[no-any-return]


def starts_of(lengths: Tensor) -> Tensor:
    return torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])


def offsets_of(name: str, sizes: Any, count: int | None, rows: int, device: torch.device) -> Tensor:
    """Returns the offsets [count + 1] of consecutive runs of `sizes`, which must fit in `rows`."""
    offsets = starts_of(counts(name, sizes, count, device))
    if offsets[-1] > rows:
        raise ValueError(f"{name} adds up to {int(offsets[-1])}, but there are only {rows} rows")
    return offsets


def check_bound(name: str, bound: int, lengths: Tensor) -> None:
    """Checks the caller's promise that no length is above `bound`."""
    check_integer(name, bound)
    if len(lengths) and (longest := int(lengths.max())) > bound:
        raise ValueError(f"{name} is {bound}, but a length is {longest}")


def check_fits(name: str, ends: Tensor, holder: str, capacity: int | Tensor) -> None:
    if (beyond := ends > capacity).any():
        raise ValueError(f"{name} reach {int(ends[beyond][0])} tokens, which is past the end of {holder}")


def tokens_of(lengths: Tensor) -> tuple[Tensor, Tensor]:
    """Returns, for each token of a packed batch, its sequence and its index in that."""
    sequence = torch.repeat_interleave(lengths)
    return sequence, torch.arange(len(sequence), device=lengths.device) - starts_of(lengths)[sequence]
