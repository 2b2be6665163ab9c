"""Writes tokens to a paged KV cache, with or without RoPE, and reads them back."""

import torch

from ...formats import Cache, Destination, QuantizedTensor, Rotation
from .precision import upcast
from .quantize import encode
from .rope import rotated


def _place(cache: Cache, slots: torch.Tensor | None, tokens: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Returns a mask of the tokens that have a slot, and the pages and rows of those slots."""
    slots = torch.arange(tokens, device=cache.device) if slots is None else slots
    used = slots >= 0
    return used, slots[used] // cache.shape[2], slots[used] % cache.shape[2]


def _scales(cache: QuantizedTensor) -> torch.Tensor:
    return cache.scales.expand(*cache.shape[:3], -1)


def _write(x: torch.Tensor, cache: Cache, slots: torch.Tensor | None) -> None:
    used, pages, rows = _place(cache, slots, len(x))
    if isinstance(cache, torch.Tensor):
        cache[pages, :, rows] = x[used].to(cache.dtype)
        return
    codes, scales = encode(x[used], cache, _scales(cache)[pages, :, rows] if cache.static else None)
    if not cache.static:
        cache.scales[pages, :, rows] = scales
    if cache.nibbles == -2:
        for half, kept in enumerate((-16, 15)):
            chosen = rows % 2 == half
            at = pages[chosen], slice(None), rows[chosen] // 2
            cache.codes[at] = cache.codes[at] & kept | (codes[chosen] & 15) << 4 * half
    else:
        cache.codes[pages, :, rows] = codes[..., ::2] & 15 | codes[..., 1::2] << 4 if cache.nibbles else codes


def rope_and_store(
    q: torch.Tensor | None,
    k: torch.Tensor | None,
    v: torch.Tensor | None,
    rotation: Rotation | None,
    first: Destination | None,
    second: Destination | None,
) -> None:
    if q is not None and rotation is not None:
        q.copy_(rotated(q, rotation, rotation.q_norm))
        k = None if k is None else rotated(k, rotation, rotation.k_norm)
    for to in filter(None, (first, second)):
        for x, cache in ((k, to.k_cache), (v, to.v_cache)):
            if x is not None and cache is not None:
                _write(x, cache, to.slots)


def gather(cache: Cache, pages: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    """Returns the dequantised values [tokens, heads, head_dim] at these pages and rows."""
    if isinstance(cache, torch.Tensor):
        return upcast(cache[pages, :, rows])
    codes = cache.codes[pages, :, rows // 2 if cache.nibbles == -2 else rows]
    if cache.nibbles == -2:
        codes = torch.where(rows[:, None, None] % 2 == 0, codes << 4, codes) >> 4
    scales = _scales(cache)[pages, :, rows]
    block = (1, cache.group_size)
    return upcast(QuantizedTensor(codes, scales, nibbles=-1 if cache.nibbles == -1 else None, block=block))


def read_cache(cache: Cache, slots: torch.Tensor | None, out: torch.Tensor) -> None:
    used, pages, rows = _place(cache, slots, len(out))
    out[used] = gather(cache, pages, rows).to(out.dtype)
