"""Dequantising reads of KV caches."""

from typing import Any

import torch
from torch import Tensor

from ... import ops
from ...formats import QuantizedTensor
from ...ops.internal import FLOATS, INDICES, check, check_apart, check_choice, check_range, check_writable, guarded
from ._layouts import LONG_NAMES, cache_rows, coded_caches
from ._lengths import check_bound, check_fits, counts, indices, starts_of, tokens_of

_Sides = list[tuple[Tensor, QuantizedTensor]]


def _sides(key: Tensor, value: Tensor | None, codes: Any, scales: Any, mode: int, bits: int) -> _Sides:
    """Pairs each output with its cache. All are checked here, as the keys are written before the values are read."""
    check_choice("quant_mode", mode, (0, 1))
    keys, values = coded_caches(LONG_NAMES, "_quant_scale", codes, scales, "token" if mode else "channel", bits=bits)
    check("key", key, FLOATS, (None, *keys.shape[1::2]), keys.device)
    sides = [(key, keys)]
    if values is None:
        if value is not None:
            raise ValueError("value needs value_cache")
    elif value is None or values.shape[:3] != keys.shape[:3] or values.device != keys.device:
        raise ValueError("value_cache needs value, and must hold the same tokens as key_cache on the same device")
    else:
        check("value", value, FLOATS, (len(key), *values.shape[1::2]), keys.device)
        sides.append((value, values))
    for name, (out, _) in zip(("key", "value"), sides, strict=False):
        check_writable(name, out)
        check_apart(name, out, key_cache=keys, value_cache=values)
    return sides


def _spans(context_lengths: Tensor, bound: int, offsets: Tensor | None, device: torch.device) -> tuple[Tensor, Tensor]:
    """Returns each sequence's length, and its first row in the output."""
    lengths = counts("context_lengths", context_lengths, None, device)
    check_bound("max_context_len", bound, lengths)
    if offsets is None:
        return lengths, starts_of(lengths)[:-1]
    return lengths, indices("context_seq_offset", offsets, len(lengths), device)


def _tokens(key: Tensor, lengths: Tensor, targets: Tensor, kept: Tensor) -> tuple[Tensor, Tensor]:
    check_fits("context_seq_offset and context_lengths", (targets + lengths)[kept], "key", len(key))
    return tokens_of(lengths * kept)


def _read(sides: _Sides, rows: Tensor, sources: Tensor) -> None:
    slots = sources.new_full((len(sides[0][0]),), -1)
    slots[rows] = sources
    for out, cache in sides:
        ops.read_cache(cache, slots, out=out)


@guarded
def dequant_from_linear_cache(
    key: Tensor,
    value: Tensor | None,
    key_cache: Tensor,
    value_cache: Tensor | None,
    key_cache_quant_scale: Tensor,
    value_cache_quant_scale: Tensor | None,
    context_lengths: Tensor,
    max_context_len: int,
    context_seq_offset: Tensor | None,
    cache_bs_id: Tensor | None,
    cache_seq_offset: Tensor | None,
    quant_mode: int = 0,
    quant_bit: int = 8,
) -> None:
    """Fills `key` and `value` [T, Hkv, D] with code * scale: `context_lengths[b]` rows from `context_seq_offset[b]`.

    Scales are [Hkv, D] in mode 0 and [max_batch, Hkv, L] in mode 1. A sequence is skipped if one of its indices is
    negative, or if it runs past the end of the cache.
    """
    scales = key_cache_quant_scale, value_cache_quant_scale
    sides = _sides(key, value, (key_cache, value_cache), scales, quant_mode, quant_bit)
    rows, _, length, _ = key_cache.shape
    device = key.device
    lengths, targets = _spans(context_lengths, max_context_len, context_seq_offset, device)
    row = cache_rows("cache_bs_id", cache_bs_id, len(lengths), rows, device)
    first = torch.zeros_like(lengths)
    if cache_seq_offset is not None:
        first = indices("cache_seq_offset", cache_seq_offset, len(lengths), device)
    kept = (targets >= 0) & (row >= 0) & (first >= 0) & (first + lengths <= length)
    sequence, index = _tokens(key, lengths, targets, kept)
    _read(sides, targets[sequence] + index, (row * length + first)[sequence] + index)


@guarded
def dequant_from_paged_cache(
    key: Tensor,
    value: Tensor | None,
    key_cache: Tensor,
    value_cache: Tensor | None,
    key_cache_quant_scale: Tensor,
    value_cache_quant_scale: Tensor | None,
    context_lengths: Tensor,
    max_context_len: int,
    context_seq_offset: Tensor | None,
    block_tables: Tensor,
    quant_mode: int = 0,
    quant_bit: int = 8,
) -> None:
    """`dequant_from_linear_cache` for int8 blocks, which `block_tables` [B, max_blocks] lists."""
    check_choice("quant_bit", quant_bit, (8,))
    scales = key_cache_quant_scale, value_cache_quant_scale
    sides = _sides(key, value, (key_cache, value_cache), scales, quant_mode, quant_bit)
    blocks, _, block_size, _ = key_cache.shape
    device = key.device
    lengths, targets = _spans(context_lengths, max_context_len, context_seq_offset, device)
    check("block_tables", block_tables, INDICES, (len(lengths), None), device)
    kept = targets >= 0
    check_fits("context_lengths", lengths[kept], "block_tables", block_tables.shape[1] * block_size)
    sequence, index = _tokens(key, lengths, targets, kept)
    block = block_tables[sequence, index // block_size].long()
    check_range("block_tables", block, 0, blocks - 1)
    _read(sides, targets[sequence] + index, block * block_size + index % block_size)
