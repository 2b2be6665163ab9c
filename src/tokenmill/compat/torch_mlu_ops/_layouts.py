"""Views that present the caller's caches to the operators, and places in them."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from ...formats import Cache, QuantizedTensor
from ...ops.internal import CODES, FLOAT32, check, check_choice, check_range
from ._arguments import INT8
from ._lengths import indices

Granularity = Literal["channel", "position", "token", "group"]  # what has a scale of its own
LONG_NAMES = "key_cache", "value_cache"
SHORT_NAMES = "k_cache", "v_cache"


def nibbles_of(name: str, bits: int, choices: Sequence[int] = (4, 8)) -> tuple[int | None, int | None]:
    """Returns the packed dimensions of (keys, values): 4-bit keys pair their channels, and values their tokens."""
    check_choice(name, bits, choices)
    return (-1, -2) if bits == 4 else (None, None)


def coded_cache(
    name: str, codes: Any, scale_name: str, scales: Any, *granularities: Granularity, nibbles: int | None = None
) -> QuantizedTensor:
    """Views a quantised cache. The rank of `scales` picks among `granularities`.

    A write sets only the scales of tokens and groups; the others are static.
    """
    check(name, codes, INT8 if nibbles else CODES, (None,) * 4)
    check(scale_name, scales, FLOAT32)
    pages, heads, rows, head_dim = QuantizedTensor(codes, scales, nibbles=nibbles).shape
    shapes: dict[Granularity, tuple[int | None, ...]] = {
        "channel": (heads, head_dim),
        "position": (heads, rows),
        "token": (pages, heads, rows),
        "group": (pages, heads, rows, None),
    }
    granularity = next(
        (granularity for granularity in granularities if len(shapes[granularity]) == scales.ndim), granularities[0]
    )
    check(scale_name, scales, FLOAT32, shapes[granularity], codes.device)
    if granularity == "channel":
        scales = scales[None, :, None, :]
    elif granularity == "position":
        scales = scales[None, :, :, None]
    elif granularity == "token":
        scales = scales[..., None]
    elif scales.shape[-1] == 0 or head_dim % scales.shape[-1]:
        raise ValueError(f"{scale_name} has {scales.shape[-1]} groups, which do not divide the head size {head_dim}")
    return QuantizedTensor(codes, scales, nibbles=nibbles, static=granularity in ("channel", "position"))


def coded_caches(
    names: tuple[str, str],
    scale_suffix: str,
    codes: tuple[Tensor, Tensor | None],
    scales: tuple[Tensor, Tensor | None],
    *granularities: Granularity,
    bits: int = 8,
) -> tuple[QuantizedTensor, QuantizedTensor | None]:
    """Views the quantised cache of keys and, if there is one, that of values."""
    nibbles = nibbles_of("quant_bit", bits)

    def side(which: int) -> QuantizedTensor:
        name = names[which]
        return coded_cache(
            name, codes[which], name + scale_suffix, scales[which], *granularities, nibbles=nibbles[which]
        )

    return side(0), None if codes[1] is None and scales[1] is None else side(1)


def cache_rows(name: str, ids: Tensor | None, batch: int, rows: int, device: torch.device) -> Tensor:
    """Returns each sequence's row of a linear cache. A negative one skips the sequence."""
    if ids is None and batch > rows:
        raise ValueError(f"{name} is None, so the cache needs a row for each of {batch} sequences, but it has {rows}")
    chosen = torch.arange(batch, device=device) if ids is None else indices(name, ids, batch, device)
    check_range(name, chosen, -torch.inf, rows - 1)
    return chosen


def cache_slots(name: str, slots: Any, count: int, cache: Cache, device: torch.device) -> Tensor:
    """Returns each token's slot in a paged cache. A negative one skips the token."""
    chosen = indices(name, slots, count, device)
    check_range(name, chosen, -torch.inf, cache.shape[0] * cache.shape[2] - 1)
    return chosen
