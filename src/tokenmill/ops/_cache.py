"""RoPE and the paged KV cache: writing tokens, rotated or not, reading them back, and copying pages."""

import collections
from collections.abc import Sequence
from typing import Any

import torch

from ..formats import Cache, Destination, Norm, QuantizedTensor, Rotation
from ._checks import (
    FLOATS,
    INDICES,
    STORED,
    check,
    check_apart,
    check_range,
    check_writable,
    output,
    readable,
    result_dtype,
    unit_stride,
)
from ._compound import check_cache, check_cache_writable, norm_of
from ._dispatch import operator
from ._shortcut import shortcut
from ._skipped_rows import zero_rows_of_no_slot


def _check_slots(cache: Cache, slots: torch.Tensor | None) -> None:
    if slots is not None:
        pages, _, page_size, _ = cache.shape
        check_range("slots", slots, -torch.inf, pages * page_size - 1)


def check_slots_to_write(cache: Cache, slots: torch.Tensor | None) -> None:
    """Refuses a slot that lies outside the cache or is named twice.

    Threads would race for a repeated slot, and could leave one token's key beside another's value.
    """
    if slots is not None and (values := slots.tolist()):
        pages, _, page_size, _ = cache.shape
        if max(values) >= pages * page_size:
            _check_slots(cache, slots)
        if len(set(values)) < len(values):
            for slot, count in collections.Counter(values).items():
                if slot >= 0 and count > 1:
                    raise ValueError(f"slots must differ from each other, but {count} tokens have slot {slot}")


def _check_indices(rotation: Rotation | None, first: Destination | None, second: Destination | None) -> None:
    if rotation is not None:
        check_range("positions", rotation.positions, 0, rotation.cos.shape[-2] - 1)
        if rotation.tables is not None:
            check_range("tables", rotation.tables, 0, rotation.cos.shape[0] - 1)
    for to in (first, second):
        if to is not None:
            check_slots_to_write(to.k_cache, to.slots)


store = operator("rope_and_store", mutates=["q", "first", "second"], check_values=_check_indices)
read = operator("read_cache", mutates=["out"], check_values=_check_slots)


def _rotation(
    name: str,
    x: Any,
    cos: Any,
    sin: Any,
    positions: Any,
    *,
    tables: Any,
    interleaved: bool,
    norms: dict[str, Any],
    norm_last: bool,
) -> Rotation:
    """Checks the arguments of RoPE on `x`. `norms` holds the norm of the queries, and any of the keys, by name."""
    check(name, x, FLOATS, (None, None, None))
    check_writable(name, x)
    tokens, _, head_dim = x.shape
    device = x.device
    cos = readable("cos", cos, FLOATS, (None, None) if tables is None else (None, None, None), device)
    if cos.shape[-1] % 2 or cos.shape[-1] > head_dim:
        raise ValueError(f"cos has {cos.shape[-1]} columns; it needs an even number, at most the head size {head_dim}")
    sin = readable("sin", sin, FLOATS, cos.shape, device)
    positions = readable("positions", positions, INDICES, (tokens,), device)
    tables = None if tables is None else readable("tables", tables, INDICES, (tokens,), device)
    check_apart(name, x, cos=cos, sin=sin, positions=positions, tables=tables)
    if norm_last and all(norm is None for norm in norms.values()):
        raise ValueError(f"norm_last needs {' or '.join(norms)}")
    q_norm, *k_norm = [norm_of(argument, norm, head_dim, device) for argument, norm in norms.items()]
    return Rotation(
        cos=cos,
        sin=sin,
        positions=positions,
        tables=tables,
        interleaved=bool(interleaved),
        q_norm=q_norm,
        k_norm=k_norm[0] if k_norm else None,
        norm_last=bool(norm_last),
    )


def _destination(k: torch.Tensor, v: torch.Tensor | None, k_cache: Any, v_cache: Any, slots: Any) -> Destination:
    tokens, heads, head_dim = k.shape
    device = k.device
    check_cache("k_cache", k_cache, (None, heads, None, head_dim), device)
    if (v is None) != (v_cache is None):
        raise ValueError("give both v and v_cache, or neither")
    if v is not None:
        check_cache("v_cache", v_cache, (*k_cache.shape[:3], v.shape[2]), device)
    return Destination(k_cache=k_cache, v_cache=v_cache, slots=readable("slots", slots, INDICES, (tokens,), device))


def _check_writable(to: Destination, **indices: Any) -> None:
    check_cache_writable("k_cache", to.k_cache, **indices)
    if to.v_cache is not None:
        check_cache_writable("v_cache", to.v_cache, **indices)


def _values(v: torch.Tensor | None, k: torch.Tensor) -> torch.Tensor | None:
    return None if v is None else readable("v", v, FLOATS, (*k.shape[:2], None), k.device)


@shortcut
def rope(
    x: torch.Tensor,
    cos: torch.Tensor,
    sin: torch.Tensor,
    positions: torch.Tensor,
    *,
    interleaved: bool = False,
    tables: torch.Tensor | None = None,
    norm: Norm | None = None,
    norm_last: bool = False,
) -> torch.Tensor:
    """Rotates the first R channels of `x` [tokens, heads, head_dim] in place, and returns it.

    cos, sin: [P, R], as from `rope_tables`; token t uses row `positions[t]`. Channel i pairs with i + R / 2 or, if
        `interleaved`, channel 2i with 2i + 1.
    tables: [tokens]. cos and sin are then [any, P, R], and token t uses the table `tables[t]`.
    norm: normalises each head before the rotation or, with `norm_last`, after it.
    """
    rotation = _rotation(
        "x", x, cos, sin, positions, tables=tables, interleaved=interleaved, norms={"norm": norm}, norm_last=norm_last
    )
    store(x, None, None, rotation, None, None)
    return x


@shortcut
def write_kv(
    k: torch.Tensor, v: torch.Tensor | None, k_cache: Cache, v_cache: Cache | None, slots: torch.Tensor
) -> None:
    """Writes `k` and `v` [tokens, heads, head_dim] into caches [pages, heads, page size, head_dim] of any strides.

    Token t goes to page `slots[t] // page size`, row `slots[t] % page size`, converted to the cache's dtype, or
    quantised if the cache is a `QuantizedTensor`. A negative slot skips its token. Slots must differ from each other.
    """
    check("k", k, FLOATS, (None, None, None))
    v = _values(v, k)
    to = _destination(k, v, k_cache, v_cache, slots)
    _check_writable(to, slots=slots, k=k, v=v)
    store(None, unit_stride(k), v, None, to, None)


@shortcut
def rope_write_kv(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor | None,
    cos: torch.Tensor,
    sin: torch.Tensor,
    positions: torch.Tensor,
    k_cache: Cache,
    v_cache: Cache | None,
    slots: torch.Tensor,
    *,
    interleaved: bool = False,
    tables: torch.Tensor | None = None,
    q_norm: Norm | None = None,
    k_norm: Norm | None = None,
    norm_last: bool = False,
    also: tuple[Cache, Cache | None, torch.Tensor] | None = None,
) -> None:
    """Fuses `rope` on `q`, in place, with `write_kv` of the rotated `k` and of `v`. `k` is not changed.

    q_norm, k_norm: normalise each head before the rotation or, with `norm_last`, after it.
    also: a second (k_cache, v_cache, slots) that receives the same values, as a mixed-precision cache needs.
    """
    norms = {"q_norm": q_norm, "k_norm": k_norm}
    rotation = _rotation(
        "q", q, cos, sin, positions, tables=tables, interleaved=interleaved, norms=norms, norm_last=norm_last
    )
    tokens, _, head_dim = q.shape
    device = q.device
    k = readable("k", k, FLOATS, (tokens, None, head_dim), device)
    v = _values(v, k)
    if also is not None and (not isinstance(also, tuple | list) or len(also) != 3):
        raise TypeError("also must be (k_cache, v_cache, slots)")
    first = _destination(k, v, k_cache, v_cache, slots)
    second = None if also is None else _destination(k, v, *also)
    indices = {"slots": slots, "also": also and also[2], "positions": positions, "tables": tables}
    check_apart("q", q, k=k, v=v, slots=slots, also=indices["also"])
    for to in (first, second):
        if to is not None:
            _check_writable(to, **indices)
    store(q, k, v, rotation, first, second)


@shortcut
def read_cache(
    cache: Cache, slots: torch.Tensor, *, dtype: torch.dtype | None = None, out: torch.Tensor | None = None
) -> torch.Tensor:
    """Reads the values [tokens, heads, head_dim] that a cache holds in `slots` [tokens], dequantised if need be.

    A negative slot's row is left alone in `out`, and is zeros in a new result. Returns `out`, or a new tensor in
    `dtype`: by default the cache's, or float32 if that is quantised.
    """
    check_cache("cache", cache, (None,) * 4, None)
    slots = readable("slots", slots, INDICES, (None,), cache.device)
    _, heads, _, head_dim = cache.shape
    dtype = result_dtype(dtype, out, cache.dtype if isinstance(cache, torch.Tensor) else torch.float32)
    result = output("out", out, (slots.shape[0], heads, head_dim), dtype, cache.device)
    if out is None:
        zero_rows_of_no_slot(result, slots)
    else:
        check_apart("out", out, cache=cache, slots=slots)
    read(cache, slots, result)
    return result


def _check_pages(
    source: torch.Tensor | None, sources: torch.Tensor, targets: torch.Tensor, target: torch.Tensor
) -> None:
    check_range("sources", sources, 0, len(target if source is None else source) - 1)
    check_range("targets", targets, 0, len(target) - 1)
    written = set(targets.tolist())
    if len(written) < len(targets):
        raise ValueError("targets names a page twice")
    if source is None and not written.isdisjoint(sources.tolist()):
        raise ValueError("a page is in both sources and targets")


_copy_pages = operator("copy_pages", mutates=["target"], check_values=_check_pages)


def _paged_parts(name: str, caches: Any) -> list[torch.Tensor]:
    if isinstance(caches, list | tuple):
        return [part for cache in caches for part in _paged_parts(name, cache)]
    if isinstance(caches, QuantizedTensor):
        return _paged_parts(name, [caches.codes] if caches.static else [caches.codes, caches.scales])
    check(name, caches, STORED)
    if caches.ndim == 0:
        raise ValueError(f"{name} must have a dimension of pages")
    return [caches]


@shortcut
def copy_pages(
    caches: Cache | Sequence[Cache],
    sources: torch.Tensor,
    targets: torch.Tensor,
    *,
    into: Cache | Sequence[Cache] | None = None,
) -> None:
    """cache[targets[i]] = cache[sources[i]], for one cache [pages, ...] or a list, of any dtype and strides.

    The dynamic scales of a `QuantizedTensor` go with their pages. A page may be copied to many, but none may be written
    twice, or both read and written.

    into: caches of the same dtypes and page shapes that receive the pages instead. They may be on another device.
    """
    parts = _paged_parts("caches", caches)
    receivers, name = (parts, "caches") if into is None else (_paged_parts("into", into), "into")
    if len(receivers) != len(parts):
        raise ValueError(f"into must match caches, which hold {len(parts)} tensors, but it holds {len(receivers)}")
    check("sources", sources, INDICES, (None,))
    sources = unit_stride(sources)
    targets = readable("targets", targets, INDICES, sources.shape, sources.device)
    for part, receiver in zip(parts, receivers, strict=True):
        check(name, receiver, (part.dtype,), (None, *part.shape[1:]))
        check_writable(name, receiver, any_strides=True)
        check_apart(name, receiver, sources=sources, targets=targets, caches=None if into is None else part)
    if len(parts) > 1 and not torch.compiler.is_compiling():  # a later cache's error must come before the first write
        fewest = [min(group, key=len) for group in (parts, receivers)]
        _check_pages(None if into is None else fewest[0], sources, targets, fewest[1])
    for part, receiver in zip(parts, receivers, strict=True):
        pages = sources.to(part.device), targets.to(receiver.device)
        if part.device == receiver.device:
            _copy_pages(None if into is None else part, *pages, receiver)
        else:
            _check_pages(part, sources, targets, receiver)
            receiver[pages[1]] = part[pages[0]].to(receiver.device)
