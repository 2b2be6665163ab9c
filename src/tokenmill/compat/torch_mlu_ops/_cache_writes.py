"""Writes to KV caches. A linear cache [max_batch, Hkv, L, D] is a paged cache with a page for each row."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import ops
from ...formats import Cache, QuantizedTensor
from ...ops.internal import FLOATS, STORED, check, check_slots_to_write, check_writable, guarded
from ._arguments import refuse, renaming_errors
from ._layouts import LONG_NAMES, SHORT_NAMES, cache_rows, cache_slots, coded_caches
from ._lengths import check_bound, check_fits, counts, indices, lengths_of, tokens_of


class _Placement(NamedTuple):
    """Which tokens go where in a linear cache."""

    context_lengths: Tensor
    max_context_len: int
    packed: bool
    context_seq_offset: Tensor | None
    cache_bs_id: Tensor | None
    cache_seqlen_offset: Tensor | None

    def slots(self, key: Tensor, rows: int, length: int) -> Tensor:
        """Returns the slot mapping of `key`'s tokens, which is -1 for padding and for skipped sequences."""
        device = key.device
        if self.packed:
            refuse("for packed input", context_seq_offset=self.context_seq_offset)
            lengths = lengths_of("context_lengths", self.context_lengths, len(key), device)
        else:
            lengths = counts("context_lengths", self.context_lengths, len(key), device)
        check_bound("max_context_len", self.max_context_len, lengths)
        row = cache_rows("cache_bs_id", self.cache_bs_id, len(lengths), rows, device)
        first = torch.zeros_like(lengths)
        if self.cache_seqlen_offset is not None:
            first = indices("cache_seqlen_offset", self.cache_seqlen_offset, len(lengths), device)
        kept = (row >= 0) & (first >= 0)
        check_fits("cache_seqlen_offset and context_lengths", (first + lengths)[kept], "key_cache", length)
        if self.packed:
            sequence, index = tokens_of(lengths)
            return torch.where(kept[sequence], (row * length + first)[sequence] + index, -1)
        source = torch.zeros_like(lengths)
        if self.context_seq_offset is not None:
            source = counts("context_seq_offset", self.context_seq_offset, len(lengths), device)
        check_fits("context_seq_offset and context_lengths", (source + lengths)[kept], "key", key.shape[1])
        index = torch.arange(key.shape[1], device=device) - source[:, None]
        stored = kept[:, None] & (index >= 0) & (index < lengths[:, None])
        return torch.where(stored, (row * length + first)[:, None] + index, -1).flatten()


def _check_side(name: str, x: Any, tokens: Any, cache: Cache | None, pages: Any, device: torch.device) -> None:
    """Checks keys or values [*tokens, Hkv, D] against their cache [*pages, D]."""
    if isinstance(cache, QuantizedTensor):
        if pages is not None and cache.shape[:3] != tuple(pages):
            raise ValueError(f"{name}_cache must hold {list(pages)} tokens, not {list(cache.shape[:3])}")
        check(name, x, FLOATS, (*tokens, *cache.shape[1::2]), device)
    else:
        check(f"{name}_cache", cache, STORED, (*(pages or [None] * 3), None), device)
        check(name, x, (cache.dtype,), (*tokens, *cache.shape[1::2]), device)  # type: ignore[union-attr]


def _check_sides(names: tuple[str, str], rank: int, k: Tensor, v: Any, keys: Cache, values: Cache | None) -> None:
    check(names[0], k, STORED, (None,) * rank)
    _check_side(names[0], k, k.shape[:-2], keys, None, k.device)
    if v is not None or values is not None:
        check(names[1], v, FLOATS if k.dtype in FLOATS else (k.dtype,))
        _check_side(names[1], v, k.shape[:-2], values, keys.shape[:3], k.device)


def _store(k: Tensor, v: Tensor | None, keys: Any, values: Any, slots: Tensor) -> None:
    if k.dtype in FLOATS:
        ops.write_kv(k, v, keys, values, slots)
        return
    # `write_kv` takes only floats, and tokens that are codes already need no more than a scatter.
    sides = [("k_cache", k, keys)] if v is None else [("k_cache", k, keys), ("v_cache", v, values)]
    for name, _, cache in sides:
        check_writable(name, cache, any_strides=True)
    check_slots_to_write(keys, slots)
    kept = slots >= 0
    page_size = keys.shape[2]
    for _, x, cache in sides:
        cache[slots[kept] // page_size, :, slots[kept] % page_size] = x[kept]


def _write_linear(key: Tensor, value: Tensor | None, keys: Cache, values: Cache | None, placement: _Placement) -> None:
    _check_sides(("key", "value"), 3 if placement.packed else 4, key, value, keys, values)
    slots = placement.slots(key, keys.shape[0], keys.shape[2])
    with renaming_errors(slots="the cache positions", k="key", v="value", k_cache="key_cache", v_cache="value_cache"):
        _store(key.flatten(0, -3), None if value is None else value.flatten(0, -3), keys, values, slots)


def _write_paged(k: Tensor, v: Tensor | None, keys: Cache, values: Cache | None, slot_mapping: Tensor) -> None:
    _check_sides(("k", "v"), 3, k, v, keys, values)
    with renaming_errors(slots="slot_mapping"):
        _store(k, v, keys, values, cache_slots("slot_mapping", slot_mapping, len(k), keys, k.device))


@guarded
def reshape_linear_cache(
    key: Tensor,
    value: Tensor | None,
    key_cache: Tensor,
    value_cache: Tensor | None,
    context_lengths: Tensor,
    max_context_len: int,
    packed: bool,
    context_seq_offset: Tensor | None,
    cache_bs_id: Tensor | None,
    cache_seqlen_offset: Tensor | None,
) -> None:
    """Copies each sequence into row `cache_bs_id[b]` of the caches, from position `cache_seqlen_offset[b]`.

    Packed: `key` is [T, Hkv, D], and `context_lengths` [B + 1] is cumulative. Padded: `key` is [B, S, Hkv, D], and a
    sequence is the `context_lengths[b]` tokens from `context_seq_offset[b]`. A negative row or position skips it.
    """
    placement = _Placement(
        context_lengths=context_lengths,
        max_context_len=max_context_len,
        packed=packed,
        context_seq_offset=context_seq_offset,
        cache_bs_id=cache_bs_id,
        cache_seqlen_offset=cache_seqlen_offset,
    )
    _write_linear(key, value, key_cache, value_cache, placement)


@guarded
def quant_to_linear_cache(
    key: Tensor,
    value: Tensor | None,
    key_cache: Tensor,
    value_cache: Tensor | None,
    key_cache_quant_scale: Tensor,
    value_cache_quant_scale: Tensor | None,
    context_lengths: Tensor,
    max_context_len: int,
    packed: bool,
    context_seq_offset: Tensor | None,
    cache_bs_id: Tensor | None,
    cache_seqlen_offset: Tensor | None,
    quant_bit: int = 8,
) -> None:
    """`reshape_linear_cache` as int8 or int4. Writes the scales too: [max_batch, Hkv, L] or [max_batch, Hkv, L, G]."""
    codes = (key_cache, value_cache)
    scales = (key_cache_quant_scale, value_cache_quant_scale)
    caches = coded_caches(LONG_NAMES, "_quant_scale", codes, scales, "token", "group", bits=quant_bit)
    placement = _Placement(
        context_lengths=context_lengths,
        max_context_len=max_context_len,
        packed=packed,
        context_seq_offset=context_seq_offset,
        cache_bs_id=cache_bs_id,
        cache_seqlen_offset=cache_seqlen_offset,
    )
    _write_linear(key, value, *caches, placement)


@guarded
def offline_quant_to_linear_cache(
    key: Tensor,
    value: Tensor | None,
    key_cache: Tensor,
    value_cache: Tensor | None,
    key_cache_quant_scale: Tensor,
    value_cache_quant_scale: Tensor | None,
    context_lengths: Tensor,
    max_context_len: int,
    quant_mode: int,
    packed: bool,
    context_seq_offset: Tensor | None,
    cache_bs_id: Tensor | None,
    cache_seqlen_offset: Tensor | None,
) -> None:
    """`reshape_linear_cache` of x / scale as int8. Scales are [Hkv, D] in mode 0, else [Hkv, L] by destination."""
    codes = (key_cache, value_cache)
    scales = (key_cache_quant_scale, value_cache_quant_scale)
    caches = coded_caches(LONG_NAMES, "_quant_scale", codes, scales, "channel" if quant_mode == 0 else "position")
    placement = _Placement(
        context_lengths=context_lengths,
        max_context_len=max_context_len,
        packed=packed,
        context_seq_offset=context_seq_offset,
        cache_bs_id=cache_bs_id,
        cache_seqlen_offset=cache_seqlen_offset,
    )
    _write_linear(key, value, *caches, placement)


@guarded
def reshape_paged_cache(
    k: Tensor, v: Tensor | None, k_cache: Tensor, v_cache: Tensor | None, slot_mapping: Tensor
) -> None:
    """Copies `k` and `v` [T, Hkv, D] into slots of caches [blocks, Hkv, block size, D]. A negative slot is skipped."""
    _write_paged(k, v, k_cache, v_cache, slot_mapping)


@guarded
def quant_to_paged_cache(
    k: Tensor,
    v: Tensor | None,
    k_cache: Tensor,
    v_cache: Tensor | None,
    k_cache_quant_scale: Tensor,
    v_cache_quant_scale: Tensor | None,
    slot_mapping: Tensor,
) -> None:
    """`reshape_paged_cache` as int8. Writes the scales [blocks, Hkv, block size] too."""
    scales = k_cache_quant_scale, v_cache_quant_scale
    _write_paged(k, v, *coded_caches(SHORT_NAMES, "_quant_scale", (k_cache, v_cache), scales, "token"), slot_mapping)


@guarded
def offline_quant_to_paged_cache(
    k: Tensor,
    v: Tensor | None,
    k_cache_scale: Tensor,
    v_cache_scale: Tensor | None,
    slot_mapping: Tensor,
    k_cache: Tensor,
    v_cache: Tensor | None,
) -> None:
    """`reshape_paged_cache` of x / scale as int8, with scales [Hkv, D]."""
    scales = k_cache_scale, v_cache_scale
    _write_paged(k, v, *coded_caches(SHORT_NAMES, "_scale", (k_cache, v_cache), scales, "channel"), slot_mapping)
