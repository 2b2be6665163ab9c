"""Views that present the caller's caches to the operators, and places in them."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from ...formats import Cache, QuantizedTensor
from ...ops.internal import FLOAT32, check, check_choice, check_range
from ._arguments import INT8
from ._lengths import indices

ExpertParallelism = Literal["channel", "position", "token", "group"]  # what has a scale of its own
LONG_NAMES = "key_cache", "value_cache"
SHORT_NAMES = "k_cache", "v_cache"


def nibbles_of(name: str, bits: int, choices: Sequence[int] = (4, 8)) -> tuple[int | None, int | None]:
    """The packed dimensions of (keys, values): 4-bit keys pair their channels, and 4-bit values their tokens."""
    check_choice(name, bits, choices)
    return (-1, -2) if bits == 4 else (None, None)


def coded_cache(
    name: str, codes: Any, scale_name: str, scales: Any, *spreads: ExpertParallelism, nibbles: int | None = None
) -> QuantizedTensor:
    """The rank of `scales` picks among `spreads`. A write sets only the scales of tokens and groups."""
    check(name, codes, INT8, (None,) * 4)
    check(scale_name, scales, FLOAT32)
    pages, heads, rows, size = QuantizedTensor(codes, scales, nibbles=nibbles).shape
    shapes: dict[ExpertParallelism, tuple[int | None, ...]] = {
        "channel": (heads, size),
        "position": (heads, rows),
        "token": (pages, heads, rows),
        "group": (pages, heads, rows, None),
    }
    spread = next((spread for spread in spreads if len(shapes[spread]) == scales.ndim), spreads[0])
    check(scale_name, scales, FLOAT32, shapes[spread], codes.device)
    if spread == "channel":
        scales = scales[None, :, None, :]
    elif spread == "position":
        scales = scales[None, :, :, None]
    elif spread == "token":
        scales = scales[..., None]
    elif scales.shape[-1] == 0 or size % scales.shape[-1]:
        raise ValueError(f"{scale_name} has {scales.shape[-1]} groups, which do not divide the head size {size}")
    return QuantizedTensor(codes, scales, nibbles=nibbles, static=spread in ("channel", "position"))


def coded_caches(
    names: tuple[str, str],
    scale_suffix: str,
    codes: tuple[Tensor, Tensor | None],
    scales: tuple[Tensor, Tensor | None],
    *spreads: ExpertParallelism,
    bits: int = 8,
) -> tuple[QuantizedTensor, QuantizedTensor | None]:
    """The caches of keys and, if there is one, of values."""
    nibbles = nibbles_of("quant_bit", bits)

    def side(which: int) -> QuantizedTensor:
        name = names[which]
        return coded_cache(name, codes[which], name + scale_suffix, scales[which], *spreads, nibbles=nibbles[which])

    return side(0), None if codes[1] is None and scales[1] is None else side(1)


def cache_rows(name: str, ids: Tensor | None, batch: int, rows: int, device: torch.device) -> Tensor:
    """Each sequence's row of a linear cache. A negative one skips the sequence."""
    if ids is None and batch > rows:
        raise ValueError(f"{name} is None, so the cache needs a row for each of {batch} sequences, but it has {rows}")
    chosen = torch.arange(batch, device=device) if ids is None else indices(name, ids, batch, device)
    check_range(name, chosen, -torch.inf, rows - 1)
    return chosen


def cache_slots(name: str, slots: Any, count: int, cache: Cache, device: torch.device) -> Tensor:
    """Each token's slot in a paged cache. A negative one skips the token."""
    chosen = indices(name, slots, count, device)
    check_range(name, chosen, -torch.inf, cache.shape[0] * cache.shape[2] - 1)
    return chosen
