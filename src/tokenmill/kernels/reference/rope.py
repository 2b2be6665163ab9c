"""Rotary position embedding, and the write to a paged cache."""

import torch

from .precision import wide


def _rotated(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, interleaved: bool) -> torch.Tensor:
    width = cos.shape[-1]
    y = wide(x[..., :width])
    if interleaved:
        turned = torch.stack([-y[..., 1::2], y[..., ::2]], -1).flatten(-2)
    else:
        turned = torch.cat([-y[..., width // 2 :], y[..., : width // 2]], -1)
    return torch.cat([y * cos[:, None] + turned * sin[:, None], wide(x[..., width:])], -1)


def rope_and_store(
    q: torch.Tensor | None,
    k: torch.Tensor | None,
    v: torch.Tensor | None,
    cos: torch.Tensor | None,
    sin: torch.Tensor | None,
    positions: torch.Tensor | None,
    interleaved: bool,
    k_cache: torch.Tensor | None,
    v_cache: torch.Tensor | None,
    slots: torch.Tensor | None,
) -> None:
    if q is not None and cos is not None and sin is not None:
        cos, sin = cos[positions], sin[positions]
        q.copy_(_rotated(q, cos, sin, interleaved))
        k = None if k is None else _rotated(k, cos, sin, interleaved)
    for x, cache in ((k, k_cache), (v, v_cache)):
        if x is not None and cache is not None and slots is not None:
            used = slots[slots >= 0]
            cache[used // cache.shape[2], :, used % cache.shape[2]] = x[slots >= 0].to(cache.dtype)
