"""Attention."""

import numpy as np
import torch

from ._checks import (
    FLOAT32,
    FLOATS,
    INDICES,
    check,
    check_apart,
    check_range,
    number,
    on_host,
    optional,
    output,
    readable,
)
from ._dispatch import operator


def _check_pages(
    q: torch.Tensor,
    k_cache: torch.Tensor,
    page_table: torch.Tensor,
    query_starts: torch.Tensor,
    kv_lengths: torch.Tensor,
) -> None:
    pages, _, page_size, _ = k_cache.shape
    starts, lengths, table = on_host(query_starts), on_host(kv_lengths), on_host(page_table)
    if starts[0] != 0 or starts[-1] != len(q) or (starts[1:] < starts[:-1]).any():
        raise ValueError(f"query_starts must rise from 0 to the number of queries, {len(q)}")
    check_range("kv_lengths", lengths, 0, min(table.shape[1] * page_size, 2**31 - 1))
    check_range("page_table", table[np.arange(table.shape[1]) * page_size < lengths[:, None]], 0, pages - 1)


_paged_attention = operator("paged_attention", mutates=["out", "lse"], check_values=_check_pages)
_merge_attention = operator("merge_attention", mutates=["out", "lse"])


def paged_attention(
    q: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    page_table: torch.Tensor,
    query_starts: torch.Tensor,
    kv_lengths: torch.Tensor,
    *,
    scale: float | None = None,
    causal: bool = True,
    window: int | None = None,
    softcap: float | None = None,
    alibi_slopes: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
    lse_out: torch.Tensor | None = None,
) -> torch.Tensor:
    """Attention of packed queries over a paged cache. Any mix of prefilling and decoding sequences is one call.

    q: [tokens, heads, size]. Sequence b owns tokens `query_starts[b]` to `query_starts[b + 1]`, and they are the last
        of its `kv_lengths[b]` positions. Query head h reads KV head `h // (heads / kv_heads)`.
    k_cache, v_cache: [pages, kv_heads, page size, size or value size], with any strides. Position p of sequence b is in
        page `page_table[b, p // page size]`. Entries and slots past a sequence's length are never used.
    scale: multiplies q . k; by default 1 / sqrt(size).
    window: a query sees keys less than this far away, so if causal, `window` keys with its own.
    softcap: scores become softcap * tanh(score / softcap).
    alibi_slopes: float32 [heads]; slope * distance is then subtracted.
    lse_out: float32 [tokens, heads]; receives the natural log-sum-exp of each query's scores.

    Returns `out` or a new tensor [tokens, heads, value size] in q's dtype. A query that sees no key gets 0, and -inf.
    """
    check("q", q, FLOATS, (None, None, None))
    (tokens, heads, size), device = q.shape, q.device
    check("k_cache", k_cache, FLOATS, (None, None, None, size), device)
    check("v_cache", v_cache, FLOATS, (*k_cache.shape[:3], None), device)
    if 0 in (*q.shape[1:], *v_cache.shape[1:]):
        raise ValueError(f"q {list(q.shape)} or v_cache {list(v_cache.shape)} has no heads, channels or rows in a page")
    if heads % k_cache.shape[1]:
        raise ValueError(f"q has {heads} heads, which is no multiple of the {k_cache.shape[1]} in k_cache")
    page_table = readable("page_table", page_table, INDICES, (None, None), device)
    query_starts = readable("query_starts", query_starts, INDICES, (page_table.shape[0] + 1,), device)
    kv_lengths = readable("kv_lengths", kv_lengths, INDICES, page_table.shape[:1], device)
    scale = size**-0.5 if scale is None else number("scale", scale)
    if window is not None and (type(window) is not int or window < 1):
        raise ValueError(f"window must be a positive integer or None, not {window!r}")
    softcap = None if softcap is None else number("softcap", softcap, 0, strictly=True)
    alibi_slopes = optional("alibi_slopes", alibi_slopes, FLOAT32, (heads,), device)
    result = output("out", out, (tokens, heads, v_cache.shape[3]), q.dtype, device)
    lse = None if lse_out is None else output("lse_out", lse_out, (tokens, heads), torch.float32, device, FLOAT32)
    indices = {"page_table": page_table, "query_starts": query_starts, "kv_lengths": kv_lengths}
    for name, given in (("out", out), ("lse_out", lse)):
        if given is not None:
            check_apart(name, given, or_same=False, q=q, k_cache=k_cache, v_cache=v_cache, **indices)
            check_apart(name, given, alibi_slopes=alibi_slopes, out=out if name == "lse_out" else None)
    q = readable("q", q, FLOATS, None, device)
    _paged_attention(
        q, k_cache, v_cache, *indices.values(), scale, bool(causal), window, softcap, alibi_slopes, result, lse
    )
    return result


def merge_attention(
    first: torch.Tensor,
    first_lse: torch.Tensor,
    second: torch.Tensor,
    second_lse: torch.Tensor,
    *,
    out: torch.Tensor | None = None,
    lse_out: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Attention over two disjoint sets of keys together, from that over each.

    Outputs are [tokens, heads, size] and their log-sum-exps float32 [tokens, heads]. A side whose log-sum-exp is -inf
    adds nothing. Returns (output, log-sum-exp); `out` and `lse_out` may be either side's tensors.
    """
    check("first", first, FLOATS, (None, None, None))
    shape, device = first.shape, first.device
    first, second = readable("first", first, FLOATS, shape, device), readable("second", second, FLOATS, shape, device)
    first_lse = readable("first_lse", first_lse, FLOAT32, shape[:2], device)
    second_lse = readable("second_lse", second_lse, FLOAT32, shape[:2], device)
    out = output("out", out, shape, first.dtype, device)
    lse_out = output("lse_out", lse_out, shape[:2], torch.float32, device, FLOAT32)
    check_apart("out", out, or_same=True, first=first, second=second)
    check_apart("lse_out", lse_out, or_same=True, first_lse=first_lse, second_lse=second_lse)
    check_apart("out", out, first_lse=first_lse, second_lse=second_lse)
    check_apart("lse_out", lse_out, first=first, second=second, out=out)
    _merge_attention(first, first_lse, second, second_lse, out, lse_out)
    return out, lse_out
