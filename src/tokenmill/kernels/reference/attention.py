"""Paged attention by its definition, softmax(Q·K) V with the whole score matrix, and the merge of attention states."""

import itertools

import torch

from ...formats import Cache, Scoring, Sequences
from .cache import gather
from .precision import upcast


def paged_attention(
    q: torch.Tensor,
    k_cache: Cache,
    q_tail: torch.Tensor | None,
    k_tail: Cache | None,
    v_cache: Cache,
    sequences: Sequences,
    scoring: Scoring,
    out: torch.Tensor,
    lse: torch.Tensor | None,
) -> None:
    """Attends a sequence at a time. `q_tail` and `k_tail` hold further channels of the queries and keys, as in MLA."""
    _, kv_heads, page_size, _ = k_cache.shape
    q = q if q_tail is None else torch.cat([upcast(q), upcast(q_tail)], 2)
    for b, (start, stop) in enumerate(itertools.pairwise(sequences.query_starts.tolist())):
        length = int(sequences.kv_lengths[b])
        keys = torch.arange(length, device=q.device)
        rows = keys if sequences.kv_starts is None else keys + sequences.kv_starts[b]
        place = sequences.page_table[b, rows // page_size], rows % page_size
        k = gather(k_cache, *place)
        v = gather(v_cache, *place)
        k = k if k_tail is None else torch.cat([k, gather(k_tail, *place)], 2)
        queries = upcast(q[start:stop]).unflatten(1, (kv_heads, -1))
        scores = scoring.scale * torch.einsum("qhgd,khd->qhgk", queries, k).flatten(1, 2)
        end = length if sequences.later is None else length + int(sequences.later[b])
        positions = torch.arange(end - (stop - start), end, device=q.device)[:, None, None]
        distance = positions - keys
        if scoring.softcap is not None:
            scores = scoring.softcap * torch.tanh(scores / scoring.softcap)
        if scoring.slopes is not None:
            scores = scores - upcast(scoring.slopes[b % len(scoring.slopes)])[:, None] * distance.abs()
        if scoring.bias is not None:
            scores = scores + upcast(scoring.bias[b % len(scoring.bias), :, : stop - start, :length]).transpose(0, 1)
        hidden = (distance > scoring.before) | (distance < -scoring.after)
        if scoring.chunk is not None:
            absolute = positions if sequences.earlier is None else positions + sequences.earlier[b]
            hidden |= distance > absolute % scoring.chunk
        scores = scores.masked_fill(hidden, -torch.inf)
        # Pages that no query sees may have been freed and hold NaN, which a probability of 0 would not cancel.
        v = v.masked_fill(hidden.all(0).T[..., None], 0)
        row_lse = scores.logsumexp(-1)
        if scoring.sinks is not None:
            row_lse = torch.logaddexp(row_lse, upcast(scoring.sinks))
        probs = (scores - row_lse.masked_fill(row_lse == -torch.inf, 0)[..., None]).exp()
        out[start:stop] = torch.einsum("qhgk,khd->qhgd", probs.unflatten(1, (kv_heads, -1)), v).flatten(1, 2)
        if lse is not None:
            lse[start:stop] = row_lse


def merge_attention(
    first: torch.Tensor,
    first_lse: torch.Tensor,
    second: torch.Tensor,
    second_lse: torch.Tensor,
    out: torch.Tensor,
    lse: torch.Tensor,
) -> None:
    row_lse = torch.logaddexp(upcast(first_lse), upcast(second_lse))
    one, other = (
        torch.where(side_lse[..., None] == -torch.inf, 0, upcast(side) * (side_lse - row_lse).exp()[..., None])
        for side, side_lse in ((first, first_lse), (second, second_lse))
    )
    out.copy_(one + other)
    lse.copy_(row_lse)
