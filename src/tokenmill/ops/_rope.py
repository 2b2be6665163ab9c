"""Rotary position embedding, and the write to a paged cache."""

from typing import Any

import numpy as np
import torch

from ._checks import FLOATS, INDICES, check, check_apart, check_range, check_writable, readable
from ._dispatch import operator


def _check_indices(cos: torch.Tensor | None, positions: Any, k_cache: torch.Tensor | None, slots: Any) -> None:
    if cos is not None:
        check_range("positions", positions, 0, len(cos) - 1)
    if k_cache is not None:
        check_range("slots", slots, -torch.inf, k_cache.shape[0] * k_cache.shape[2] - 1)


_rope_and_store = operator("rope_and_store", mutates=["q", "k_cache", "v_cache"], check_values=_check_indices)


def rope_tables(
    positions: torch.Tensor, frequencies: torch.Tensor, *, interleaved: bool = False, scale: float = 1.0
) -> tuple[torch.Tensor, torch.Tensor]:
    """Float32 (cos, sin), each [positions, 2 * pairs] and times `scale`, for `positions` [P] and `frequencies` [pairs].

    Angles are float32 products, as in the training of the common models, so `frequencies` must be float32.
    """
    check("positions", positions, INDICES, (None,))
    check("frequencies", frequencies, (torch.float32,), (None,), positions.device)
    angles = positions.float()[:, None] * frequencies
    if angles.device.type == "cpu":  # NumPy keeps to one thread; torch's would hang in a forked child
        waves = [torch.from_numpy(wave(angles.double().numpy(force=True))) for wave in (np.cos, np.sin)]
    else:
        waves = [angles.cos(), angles.sin()]
    halves = [(wave * scale).float() for wave in waves]
    cos, sin = (half.repeat_interleave(2, 1) if interleaved else half.repeat(1, 2) for half in halves)
    return cos, sin


def _rotation(name: str, x: torch.Tensor, cos: Any, sin: Any, positions: Any, interleaved: bool) -> tuple[Any, ...]:
    check(name, x, FLOATS, (None, None, None))
    check_writable(name, x)
    cos = readable("cos", cos, FLOATS, (None, None), x.device)
    if cos.shape[1] % 2 or cos.shape[1] > x.shape[2]:
        raise ValueError(f"cos has {cos.shape[1]} columns; it needs an even number, at most the head size {x.shape[2]}")
    sin = readable("sin", sin, FLOATS, cos.shape, x.device)
    positions = readable("positions", positions, INDICES, x.shape[:1], x.device)
    check_apart(name, x, cos=cos, sin=sin, positions=positions)
    return cos, sin, positions, bool(interleaved)


def _destination(k: torch.Tensor, v: torch.Tensor | None, k_cache: Any, v_cache: Any, slots: Any) -> tuple[Any, ...]:
    check("k_cache", k_cache, FLOATS, (None, k.shape[1], None, k.shape[2]), k.device)
    if (v is None) != (v_cache is None):
        raise ValueError("give both v and v_cache, or neither")
    slots = readable("slots", slots, INDICES, k.shape[:1], k.device)
    if v is not None:
        check("v_cache", v_cache, FLOATS, (*k_cache.shape[:3], v.shape[2]), k.device)
    for name, cache in (("k_cache", k_cache), ("v_cache", v_cache)):
        if cache is not None:
            check_writable(name, cache, any_strides=True)
            check_apart(name, cache, slots=slots)
    return k_cache, v_cache, slots


def _values(v: torch.Tensor | None, k: torch.Tensor) -> torch.Tensor | None:
    return None if v is None else readable("v", v, FLOATS, (*k.shape[:2], None), k.device)


def rope(
    x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, positions: torch.Tensor, *, interleaved: bool = False
) -> torch.Tensor:
    """Rotates the first R channels of `x` [tokens, heads, size] in place, and returns it.

    cos, sin: [P, R], as from `rope_tables`; token t uses row `positions[t]`. Channel i pairs with i + R / 2 or, if
    `interleaved`, channel 2i with 2i + 1.
    """
    _rope_and_store(x, None, None, *_rotation("x", x, cos, sin, positions, interleaved), None, None, None)
    return x


def write_kv(
    k: torch.Tensor, v: torch.Tensor | None, k_cache: torch.Tensor, v_cache: torch.Tensor | None, slots: torch.Tensor
) -> None:
    """Writes `k` and `v` [tokens, heads, size] into caches [pages, heads, page size, size] of any strides.

    Token t goes to page `slots[t] // page size`, row `slots[t] % page size`, converted to the cache's dtype. A negative
    slot skips its token. Slots must differ from each other.
    """
    check("k", k, FLOATS, (None, None, None))
    k, v = readable("k", k, FLOATS, None, k.device), _values(v, k)
    _rope_and_store(None, k, v, None, None, None, False, *_destination(k, v, k_cache, v_cache, slots))


def rope_write_kv(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor | None,
    cos: torch.Tensor,
    sin: torch.Tensor,
    positions: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor | None,
    slots: torch.Tensor,
    *,
    interleaved: bool = False,
) -> None:
    """`rope` on `q` in place, and `write_kv` of the rotated `k` and of `v`, in one launch. `k` is not changed."""
    rotation = _rotation("q", q, cos, sin, positions, interleaved)
    k = readable("k", k, FLOATS, (q.shape[0], None, q.shape[2]), q.device)
    v = _values(v, k)
    check_apart("q", q, k=k, v=v)
    _rope_and_store(q, k, v, *rotation, *_destination(k, v, k_cache, v_cache, slots))
