"""Writes a step's keys and values to a paged cache of any precision, and attends over it."""

from dataclasses import replace
from typing import Any, NamedTuple, cast

import torch

from .. import ops
from ..cache import ForwardBatch, KVPages, StepImages
from .rotary import Rotary


class QKRope(NamedTuple):
    """RoPE, and a norm of each head of the queries and keys: before it or, with `norm_last`, after it.

    A layer may lack either.
    """

    rotary: Rotary | None
    q_norm: ops.Norm | None = None
    k_norm: ops.Norm | None = None
    norm_last: bool = False


def write(k: torch.Tensor, v: torch.Tensor, batch: ForwardBatch, cache: KVPages) -> None:
    """Writes `k` and `v` [tokens, heads, head_dim] to their slots, in both pools of a mixed cache."""
    ops.write_kv(k, v, cache.k, cache.v, batch.slot_mappings[cache.group])
    if cache.recent is not None:
        ops.write_kv(k, v, cache.recent.k, cache.recent.v, batch.recent_slots)


def normed_heads(x: torch.Tensor, norm: ops.Norm) -> torch.Tensor:
    """Returns the RMSNorm of each head of `x` [tokens, heads, head_dim], which may be a view, as a new tensor."""
    heads = ops.cast(x, x.dtype)  # a norm needs evenly spaced rows
    return cast(torch.Tensor, ops.rms_norm(heads, norm.weight, eps=norm.eps, out=heads))


def _encoded(
    x: torch.Tensor, norm: ops.Norm | None, qk_rope: QKRope, batch: ForwardBatch, cache: KVPages
) -> torch.Tensor:
    """Returns queries or keys in the form in which they meet. It may overwrite `x`."""
    if rotary := qk_rope.rotary:
        rotation = batch.rotation or (rotary.cos, rotary.sin, batch.positions)
        ops.rope(x, *rotation, norm=norm, interleaved=rotary.interleaved, norm_last=qk_rope.norm_last)
    elif norm is not None:
        x = normed_heads(x, norm)
    if not (isinstance(cache.k, torch.Tensor) or cache.k.static):  # static scales were found without this
        # Keys have a few huge channels. Rotating them and the queries alike spreads those out, and changes no score.
        heads = x.flatten(1)
        ops.hadamard(heads, block=x.shape[2] & -x.shape[2], out=heads)
    return x


def _paged_attention(
    q: torch.Tensor, batch: ForwardBatch, cache: KVPages, whole_spans: bool = False, **scoring: Any
) -> torch.Tensor:
    """With `whole_spans`, an image's slots also see the later slots of their own span."""
    page_table = batch.page_tables[cache.group]
    if cache.recent is None:
        out = ops.paged_attention(q, cache.k, cache.v, page_table, batch.query_starts, batch.kv_lengths, **scoring)
    else:
        recent = cache.recent.k, cache.recent.v, batch.recent_table, batch.query_starts, batch.recent_lengths
        out = ops.paged_attention(q, *recent, older=(cache.k, cache.v, page_table, batch.older_lengths), **scoring)
    if whole_spans and (images := batch.images):
        window = scoring.get("window")  # which limits only how far back a slot sees
        scoring |= {"causal": False, "window": window and (window - 1, None)}
        slots = _paged_attention(ops.gather(q, images.slot_rows), _of_spans(batch, images, cache), cache, **scoring)
        ops.set_rows(out.flatten(1), slots.flatten(1), images.slot_rows)
    return out


def _of_spans(batch: ForwardBatch, images: StepImages, cache: KVPages) -> ForwardBatch:
    """Returns a batch for attention in which each span is a sequence that ends with it."""
    owners = images.span_sequences
    spans = ForwardBatch(
        query_starts=images.span_starts, kv_lengths=images.span_stops, page_tables=batch.page_tables[:, owners]
    )
    if cache.recent is None:
        return spans
    older = batch.older_lengths[owners]
    return replace(
        spans, recent_table=batch.recent_table[owners], recent_lengths=images.span_stops - older, older_lengths=older
    )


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
    `scoring` holds options of `ops.paged_attention`, and `whole_spans` as in `AttentionSpec`.
    """
    qk_rope = qk_rope or QKRope(rotary=None)
    rotary, q_norm, k_norm, norm_last = qk_rope
    if rotary and isinstance(cache.k, torch.Tensor):
        rotation = batch.rotation or (rotary.cos, rotary.sin, batch.positions)
        options: dict[str, Any] = {"interleaved": rotary.interleaved, "norm_last": norm_last}
        slots = batch.slot_mappings[cache.group]
        ops.rope_write_kv(q, k, v, *rotation, cache.k, cache.v, slots, q_norm=q_norm, k_norm=k_norm, **options)
    else:
        q = _encoded(q, q_norm, qk_rope, batch, cache)
        write(_encoded(k, k_norm, qk_rope, batch, cache), v, batch, cache)
    return _paged_attention(q, batch, cache, **scoring)


def attend_shared(
    q: torch.Tensor, batch: ForwardBatch, cache: KVPages, qk_rope: QKRope | None = None, **scoring: Any
) -> torch.Tensor:
    """Computes `attend` over keys and values that an earlier layer has written in this step."""
    qk_rope = qk_rope or QKRope(rotary=None)
    return _paged_attention(_encoded(q, qk_rope.q_norm, qk_rope, batch, cache), batch, cache, **scoring)
