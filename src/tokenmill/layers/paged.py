"""Writes a step's keys and values to a paged cache of any precision, and attends over it."""

from typing import Any, NamedTuple

import torch

from .. import ops
from ..cache import ForwardBatch, KVPages
from .rotary import Rotary


class QKRope(NamedTuple):
    """What happens to queries and keys before they meet."""

    rotary: Rotary
    q_norm: ops.Norm | None = None
    k_norm: ops.Norm | None = None
    norm_last: bool = False


def write(k: torch.Tensor, v: torch.Tensor, batch: ForwardBatch, cache: KVPages) -> None:
    ops.write_kv(k, v, cache.k, cache.v, batch.slot_mappings[cache.group])
    if cache.recent is not None:
        ops.write_kv(k, v, cache.recent.k, cache.recent.v, batch.recent_slots)


def _prepare(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, batch: ForwardBatch, cache: KVPages, turning: QKRope | None
) -> None:
    quantized = not isinstance(cache.k, torch.Tensor)
    if turning is not None:
        rotary, q_norm, k_norm, norm_last = turning
        rotation = rotary.cos, rotary.sin, batch.positions
        options: dict[str, Any] = {"interleaved": rotary.interleaved, "norm_last": norm_last}
        if not quantized:
            ops.rope_write_kv(
                q,
                k,
                v,
                *rotation,
                cache.k,
                cache.v,
                batch.slot_mappings[cache.group],
                q_norm=q_norm,
                k_norm=k_norm,
                **options,
            )
            return
        ops.rope(q, *rotation, norm=q_norm, **options)
        ops.rope(k, *rotation, norm=k_norm, **options)
    if quantized:
        # Keys have a few huge channels. Turning them and the queries alike spreads those out, and changes no score.
        for heads in (q.flatten(1), k.flatten(1)):
            ops.hadamard(heads, block=k.shape[2] & -k.shape[2], out=heads)
    write(k, v, batch, cache)


def attend(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    batch: ForwardBatch,
    cache: KVPages,
    turning: QKRope | None = None,
    **scoring: Any,
) -> torch.Tensor:
    """All are [tokens, heads, size], with each token's heads side by side in memory. `q` and `k` are overwritten.

    `scoring` holds options of `ops.paged_attention`.
    """
    _prepare(q, k, v, batch, cache, turning)
    if cache.recent is None:
        return ops.paged_attention(
            q, cache.k, cache.v, batch.page_tables[cache.group], batch.query_starts, batch.kv_lengths, **scoring
        )
    recent = cache.recent.k, cache.recent.v, batch.recent_table, batch.query_starts, batch.recent_lengths
    return ops.paged_attention(
        q, *recent, older=(cache.k, cache.v, batch.page_tables[cache.group], batch.older_lengths), **scoring
    )
