"""Attention."""

import torch

from .precision import wide


def paged_attention(
    q: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    page_table: torch.Tensor,
    query_starts: torch.Tensor,
    kv_lengths: torch.Tensor,
    scale: float,
    causal: bool,
    window: int | None,
    softcap: float | None,
    alibi_slopes: torch.Tensor | None,
    out: torch.Tensor,
    lse: torch.Tensor | None,
) -> None:
    _, kv_heads, page_size, _ = k_cache.shape
    starts = query_starts.tolist()
    for pages, start, stop, length in zip(page_table, starts, starts[1:], kv_lengths.tolist(), strict=False):
        keys = torch.arange(length, device=q.device)
        k, v = (
            wide(cache[pages[keys // page_size], :, keys % page_size]).repeat_interleave(q.shape[1] // kv_heads, 1)
            for cache in (k_cache, v_cache)
        )
        scores = scale * torch.einsum("qhd,khd->qhk", wide(q[start:stop]), k)
        distance = torch.arange(length - (stop - start), length, device=q.device)[:, None, None] - keys
        if softcap is not None:
            scores = softcap * torch.tanh(scores / softcap)
        if alibi_slopes is not None:
            scores = scores - wide(alibi_slopes)[:, None] * distance.abs()
        if causal:
            scores = scores.masked_fill(distance < 0, -torch.inf)
        if window is not None:
            scores = scores.masked_fill(distance.abs() >= window, -torch.inf)
        total = scores.logsumexp(-1)
        weights = (scores - total.masked_fill(total == -torch.inf, 0)[..., None]).exp()
        out[start:stop] = torch.einsum("qhk,khd->qhd", weights, v)
        if lse is not None:
            lse[start:stop] = total


def merge_attention(
    first: torch.Tensor,
    first_lse: torch.Tensor,
    second: torch.Tensor,
    second_lse: torch.Tensor,
    out: torch.Tensor,
    lse: torch.Tensor,
) -> None:
    total = torch.logaddexp(wide(first_lse), wide(second_lse))
    one, other = (
        torch.where(side_lse[..., None] == -torch.inf, 0, wide(side) * (side_lse - total).exp()[..., None])
        for side, side_lse in ((first, first_lse), (second, second_lse))
    )
    out.copy_(one + other)
    lse.copy_(total)
