"""Writes a step's keys and values to a paged cache of any precision, and attends over it."""

from typing import Any, NamedTuple

import torch

from .. import ops
from ..cache import ForwardBatch, KVPages
from .rotary import Rotary


class QKRope(NamedTuple):
    """RoPE, with an optional norm of each head of the queries and keys: before it or, with `norm_last`, after it."""

    rotary: Rotary
    q_norm: ops.Norm | None = None
    k_norm: ops.Norm | None = None
    norm_last: bool = False


def write(k: torch.Tensor, v: torch.Tensor, batch: ForwardBatch, cache: KVPages) -> None:
    """Writes `k` and `v` [tokens, heads, head_dim] to their slots, in both pools of a mixed cache."""
    ops.write_kv(k, v, cache.k, cache.v, batch.slot_mappings[cache.group])
    if cache.recent is not None:
        ops.write_kv(k, v, cache.recent.k, cache.recent.v, batch.recent_slots)


def _rope_and_write(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, batch: ForwardBatch, cache: KVPages, qk_rope: QKRope | None
) -> None:
    quantized = not isinstance(cache.k, torch.Tensor)
    if qk_rope is not None:
        rotary, q_norm, k_norm, norm_last = qk_rope
        rotation = rotary.cos, rotary.sin, batch.positions
        options: dict[str, Any] = {"interleaved": rotary.interleaved, "norm_last": norm_last}
        if not quantized:
            slots = batch.slot_mappings[cache.group]
            ops.rope_write_kv(q, k, v, *rotation, cache.k, cache.v, slots, q_norm=q_norm, k_norm=k_norm, **options)
            return
        ops.rope(q, *rotation, norm=q_norm, **options)
        ops.rope(k, *rotation, norm=k_norm, **options)
    if quantized:
        # Keys have a few huge channels. Rotating them and the queries alike spreads those out, and changes no score.
        for heads in (q.flatten(1), k.flatten(1)):
            ops.hadamard(heads, block=k.shape[2] & -k.shape[2], out=heads)
    write(k, v, batch, cache)


def attend(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    batch: ForwardBatch,
    cache: KVPages,
    qk_rope: QKRope | None = None,
    **scoring: Any,
) -> torch.Tensor:
    """Applies `qk_rope`, writes the cache, and returns the paged attention of `q` over it.

    All are [tokens, heads, head_dim], with each token's heads side by side in memory. `q` and `k` are overwritten.
    `scoring` holds options of `ops.paged_attention`.
    """
    _rope_and_write(q, k, v, batch, cache, qk_rope)
    page_table = batch.page_tables[cache.group]
    if cache.recent is None:
        return ops.paged_attention(q, cache.k, cache.v, page_table, batch.query_starts, batch.kv_lengths, **scoring)
    recent = cache.recent.k, cache.recent.v, batch.recent_table, batch.query_starts, batch.recent_lengths
    return ops.paged_attention(q, *recent, older=(cache.k, cache.v, page_table, batch.older_lengths), **scoring)
