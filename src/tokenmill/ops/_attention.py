"""Flash attention with an online softmax, over a paged cache, plain tensors or latents.

The three forms differ only in where the keys lie, and share their options and their kernels.
"""

from typing import Any, TypeAlias

import numpy as np
import torch

from ..formats import Cache, Scoring, Sequences
from ._checks import (
    FLOAT32,
    FLOATS,
    INDICES,
    INT32_MAX,
    check,
    check_apart,
    check_count,
    check_range,
    check_starts,
    number,
    on_host,
    optional,
    output,
    readable,
    unit_stride,
    within,
)
from ._compound import check_broadcasts, check_cache
from ._dispatch import allocator, operator, steps
from ._shortcut import shortcut

Window: TypeAlias = int | tuple[int | None, int | None] | None
_Keys: TypeAlias = tuple[Cache, Cache, Sequences]  # keys, values, and where each sequence's lie
_OLDER_NAMES = "older k_cache", "older v_cache", "older page_table", "older kv_lengths"


def _check_sequences(q: torch.Tensor, k_cache: Cache, sequences: Sequences, scoring: Scoring) -> None:
    pages, _, page_size, _ = k_cache.shape
    check_starts("query_starts", sequences.query_starts, q.shape[0])
    if sequences.kv_starts is not None:
        check_starts("kv_starts", sequences.kv_starts, page_size)
    table = sequences.page_table
    lengths = sequences.kv_lengths
    check_range("kv_lengths", lengths, 0, min(table.shape[1] * page_size, INT32_MAX))
    if sequences.later is not None:
        check_range("kv_lengths", sequences.later, 0, INT32_MAX)
    if not within(table, 0, pages - 1):
        used = np.arange(table.shape[1]) * page_size < on_host(lengths)[:, None]
        check_range("page_table", on_host(table)[used], 0, pages - 1)
    if scoring.bias is not None and len(lengths):
        queries = np.diff(on_host(sequences.query_starts)).max()
        keys = on_host(lengths).max()
        if queries > scoring.bias.shape[2] or keys > scoring.bias.shape[3]:
            raise ValueError(f"bias must cover {queries} queries and {keys} keys, not {list(scoring.bias.shape)}")


_attend = operator("paged_attention", mutates=["out", "lse"], check_values=_check_sequences)
_merge_attention = operator("merge_attention", mutates=["out", "lse"])


def _window_bounds(window: Any, causal: bool) -> tuple[int, int]:
    """Returns how many keys a query sees before its own position, and how many after it."""
    if window is None:
        return INT32_MAX, 0 if causal else INT32_MAX
    sides = (window - 1, window - 1) if type(window) is int else window
    if type(sides) is not tuple or len(sides) != 2 or not all(n is None or (type(n) is int and n >= 0) for n in sides):
        raise ValueError(f"window must be a positive integer, a pair of counts or None, not {window!r}")
    before, after = [INT32_MAX if n is None else min(n, INT32_MAX) for n in sides]
    return before, 0 if causal else after


def _scoring(
    q: torch.Tensor,
    count: int,
    *,
    scale: Any,
    causal: bool,
    window: Any = None,
    chunk: Any = None,
    softcap: Any = None,
    slopes: Any = None,
    bias: Any = None,
    sinks: Any = None,
) -> Scoring:
    """Checks the options that shape the scores of `count` sequences."""
    _, heads, head_dim = q.shape
    if slopes is not None:
        shape = (count, heads) if getattr(slopes, "ndim", 1) == 2 else (heads,)
        slopes = readable("alibi_slopes", slopes, FLOAT32, shape, q.device)
        slopes = slopes if slopes.ndim == 2 else slopes[None]
    if bias is not None:
        bias = readable("bias", bias, FLOATS, (None,) * 4, q.device)
        check_broadcasts("bias", bias.shape[:2], (count, heads))
    sinks = optional("sinks", sinks, FLOAT32, (heads,), q.device)
    softcap = None if softcap is None else number("softcap", softcap, 0, strictly=True)
    scale = head_dim**-0.5 if scale is None else number("scale", scale)
    before, after = _window_bounds(window, causal)
    if chunk is not None:
        check_count("chunk", chunk, INT32_MAX)
        if not causal:
            raise ValueError("chunk needs causal")
    return Scoring(
        scale=scale, softcap=softcap, slopes=slopes, bias=bias, before=before, after=after, chunk=chunk, sinks=sinks
    )


def _check_caches(q: torch.Tensor, k_cache: Any, v_cache: Any, k_name: str, v_name: str) -> None:
    _, heads, head_dim = q.shape
    check_cache(k_name, k_cache, (None, None, None, head_dim), q.device)
    pages, kv_heads, page_size, _ = k_cache.shape
    check_cache(v_name, v_cache, (pages, kv_heads, page_size, None), q.device)
    if 0 in (heads, head_dim, kv_heads, v_cache.shape[3]):
        raise ValueError(f"q {list(q.shape)} or {v_name} {list(v_cache.shape)} has no heads or no channels")
    if heads % kv_heads:
        raise ValueError(f"q has {heads} heads, which is no multiple of the {kv_heads} in {k_name}")


def _sequences(page_table: Any, query_starts: Any, kv_lengths: Any, device: torch.device) -> Sequences:
    page_table = readable("page_table", page_table, INDICES, (None, None), device)
    count = page_table.shape[0]
    query_starts = readable("query_starts", query_starts, INDICES, (count + 1,), device)
    kv_lengths = readable("kv_lengths", kv_lengths, INDICES, (count,), device)
    return Sequences(page_table=page_table, query_starts=query_starts, kv_lengths=kv_lengths)


def _outputs(q: torch.Tensor, head_dim: int, out: Any, lse_out: Any, **inputs: Any) -> tuple[torch.Tensor, Any]:
    rows = q.shape[:-1]
    result = output("out", out, (*rows, head_dim), q.dtype, q.device)
    if out is not None:
        check_apart("out", out, q=q, **inputs)
    if lse_out is not None:
        output("lse_out", lse_out, rows, torch.float32, q.device, FLOAT32)
        check_apart("lse_out", lse_out, q=q, out=out, **inputs)
    return result, lse_out


@shortcut
def paged_attention(
    q: torch.Tensor,
    k_cache: Cache,
    v_cache: Cache,
    page_table: torch.Tensor,
    query_starts: torch.Tensor,
    kv_lengths: torch.Tensor,
    *,
    scale: float | None = None,
    causal: bool = True,
    window: Window = None,
    chunk: int | None = None,
    softcap: float | None = None,
    alibi_slopes: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    sinks: torch.Tensor | None = None,
    older: tuple[Cache, Cache, torch.Tensor, torch.Tensor] | None = None,
    out: torch.Tensor | None = None,
    lse_out: torch.Tensor | None = None,
) -> torch.Tensor:
    """Computes attention of packed queries over a paged cache. One call takes any mix of prefill and decode.

    q: [tokens, heads, head_dim]. Sequence b owns tokens `query_starts[b]` to `query_starts[b + 1]`, and they are the
        last of its `kv_lengths[b]` positions. Query head h reads KV head `h // (heads / kv_heads)`.
    k_cache, v_cache: [pages, kv_heads, page size, head_dim or v_head_dim], floats or `QuantizedTensor`, of any strides.
        Position p of sequence b is in page `page_table[b, p // page size]`. What lies past its length is never used.
    scale: multiplies q . k; by default 1 / sqrt(head_dim).
    window: a query sees keys less than this far away, so if causal, `window` keys with its own. A pair gives how many
        keys it sees before and after its own, with None for all.
    chunk: positions are cut into runs of this length, and a causal query sees only keys of its own run.
    softcap: scores become softcap * tanh(score / softcap).
    alibi_slopes: float32 [heads] or [sequences, heads]; slope * distance is then subtracted.
    bias: [sequences or 1, heads or 1, queries, keys]; then added. A shorter sequence uses the top left corner.
    sinks: float32 [heads]; attention sinks. Each is one more score in its head's softmax, and has no value.
    older: (k_cache, v_cache, page_table, kv_lengths) of further keys that come before each sequence's others, as in a
        mixed-precision cache. It does not combine with `bias`.
    lse_out: float32 [tokens, heads]; receives the natural log-sum-exp of each query's scores, with its sink.

    Returns `out` or a new tensor [tokens, heads, v_head_dim] in q's dtype. A query that sees no key gets 0, and a
    log-sum-exp that is its sink or -inf.
    """
    check("q", q, FLOATS, (None, None, None))
    _check_caches(q, k_cache, v_cache, "k_cache", "v_cache")
    sequences = _sequences(page_table, query_starts, kv_lengths, q.device)
    scoring = _scoring(
        q,
        page_table.shape[0],
        scale=scale,
        causal=causal,
        window=window,
        chunk=chunk,
        softcap=softcap,
        slopes=alibi_slopes,
        bias=bias,
        sinks=sinks,
    )
    inputs: dict[str, Any] = {"page_table": page_table, "query_starts": query_starts, "kv_lengths": kv_lengths}
    inputs |= {"k_cache": k_cache, "v_cache": v_cache, "alibi_slopes": alibi_slopes, "bias": bias, "sinks": sinks}
    if older is None:
        result, lse = _outputs(q, v_cache.shape[3], out, lse_out, **inputs)
        _attend(unit_stride(q), k_cache, None, None, v_cache, sequences, scoring, result, lse)
        return result
    if bias is not None:
        raise ValueError("bias does not combine with older")
    first = _older_keys(q, older, v_cache.shape[3], sequences)
    inputs |= dict(zip(_OLDER_NAMES, older, strict=True))
    result, lse = _outputs(q, v_cache.shape[3], out, lse_out, **inputs)
    if chunk is not None:
        sequences = Sequences(
            page_table=sequences.page_table,
            query_starts=sequences.query_starts,
            kv_lengths=sequences.kv_lengths,
            earlier=first[2].kv_lengths,
        )
    _attend_to_both(unit_stride(q), first, (k_cache, v_cache, sequences), scoring, result, lse)
    return result


def _older_keys(q: torch.Tensor, older: Any, v_head_dim: int, recent: Sequences) -> _Keys:
    if not isinstance(older, tuple | list) or len(older) != 4:
        raise TypeError("older must be (k_cache, v_cache, page_table, kv_lengths)")
    k_cache, v_cache, page_table, kv_lengths = older
    _check_caches(q, k_cache, v_cache, "older k_cache", "older v_cache")
    if v_cache.shape[3] != v_head_dim:
        raise ValueError(f"older v_cache must have the value size {v_head_dim}, not {v_cache.shape[3]}")
    count = recent.page_table.shape[0]
    page_table = readable("older page_table", page_table, INDICES, (count, None), q.device)
    kv_lengths = readable("older kv_lengths", kv_lengths, INDICES, (count,), q.device)
    sequences = Sequences(
        page_table=page_table, query_starts=recent.query_starts, kv_lengths=kv_lengths, later=recent.kv_lengths
    )
    return k_cache, v_cache, sequences


def _attend_to_both(
    q: torch.Tensor, first: _Keys, second: _Keys, scoring: Scoring, out: torch.Tensor, lse: torch.Tensor | None
) -> None:
    allocate = allocator(q.device)
    sides = []
    without_sinks = scoring._replace(sinks=None)  # a sink counts once
    for (k_cache, v_cache, sequences), own_scoring in ((first, without_sinks), (second, scoring)):
        side = [allocate(out.shape, torch.float32), allocate(out.shape[:2], torch.float32)]
        _attend(q, k_cache, None, None, v_cache, sequences, own_scoring, *side)
        sides += side
    _merge_attention(*sides, out, allocate(out.shape[:2], torch.float32) if lse is None else lse)


@shortcut
def attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    *,
    query_starts: torch.Tensor | None = None,
    kv_starts: torch.Tensor | None = None,
    kv_lengths: torch.Tensor | None = None,
    scale: float | None = None,
    causal: bool = True,
    window: Window = None,
    softcap: float | None = None,
    alibi_slopes: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    sinks: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
    lse_out: torch.Tensor | None = None,
) -> torch.Tensor:
    """Computes `paged_attention` over keys and values that lie in plain tensors.

    Padded: q, k and v are [sequences, tokens, heads, head_dim]. With `kv_lengths`, only so many keys of each count.
    Packed: they are [tokens, heads, head_dim], and `query_starts` and `kv_starts` [sequences + 1] delimit sequences.

    Returns `out` or a new tensor, in q's shape but for v_head_dim. `lse_out` has that shape without v_head_dim.
    """
    packed = query_starts is not None or kv_starts is not None
    for name, x in (("q", q), ("k", k), ("v", v)):
        check(name, x, FLOATS, (None,) * (3 if packed else 4), q.device if name != "q" else None)
    if packed:
        if kv_lengths is not None:
            raise ValueError("kv_lengths is for padded sequences, so it does not combine with kv_starts")
        sequences = _packed(query_starts, kv_starts, q.device)
        rows = q
        keys = k[None]
        values = v[None]
    else:
        sequences = _padded(q, k, kv_lengths)
        rows = q.flatten(0, 1)
        keys = k
        values = v
    keys = keys.transpose(1, 2)
    values = values.transpose(1, 2)
    _check_caches(rows, keys, values, "k", "v")
    count = sequences.page_table.shape[0]
    scoring = _scoring(
        rows,
        count,
        scale=scale,
        causal=causal,
        window=window,
        softcap=softcap,
        slopes=alibi_slopes,
        bias=bias,
        sinks=sinks,
    )
    inputs = {"query_starts": query_starts, "kv_starts": kv_starts, "kv_lengths": kv_lengths}
    inputs |= {"k": k, "v": v, "alibi_slopes": alibi_slopes, "bias": bias, "sinks": sinks}
    result, lse = _outputs(q, v.shape[-1], out, lse_out, **inputs)
    flat = [result, lse] if packed else [_by_token("out", result), None if lse is None else _by_token("lse_out", lse)]
    _attend(unit_stride(rows), keys, None, None, values, sequences, scoring, *flat)
    return result


def _by_token(name: str, x: torch.Tensor) -> torch.Tensor:
    if x.shape[0] > 1 and x.shape[1] > 1 and x.stride(0) != x.shape[1] * x.stride(1):
        raise ValueError(f"{name} is written in place, so its tokens must be evenly spaced in memory")
    return x.flatten(0, 1)


def _packed(query_starts: Any, kv_starts: Any, device: torch.device) -> Sequences:
    """Describes packed (variable-length) sequences as a paged cache whose one page holds all the keys."""
    query_starts = readable("query_starts", query_starts, INDICES, (None,), device)
    kv_starts = readable("kv_starts", kv_starts, INDICES, query_starts.shape, device)
    if query_starts.shape[0] == 0:
        raise ValueError("query_starts is empty")
    return Sequences(
        page_table=kv_starts.new_zeros(kv_starts.shape[0] - 1, 1),
        query_starts=query_starts,
        kv_lengths=kv_starts.diff(),
        kv_starts=kv_starts,
    )


def _padded(q: torch.Tensor, k: torch.Tensor, kv_lengths: Any) -> Sequences:
    """Describes padded sequences as a paged cache with a page for each sequence."""
    count = q.shape[0]
    device = q.device
    check("k", k, FLOATS, (count, None, None, None))
    lengths = steps(count, 0, device, k.shape[1]) if kv_lengths is None else kv_lengths
    lengths = readable("kv_lengths", lengths, INDICES, (count,), device)
    return Sequences(
        page_table=steps(count, 1, device)[:, None],
        query_starts=steps(count + 1, q.shape[1], device),
        kv_lengths=lengths,
    )


@shortcut
def mla_attention(
    q: torch.Tensor,
    q_rope: torch.Tensor,
    latent_cache: Cache,
    rope_cache: Cache,
    page_table: torch.Tensor,
    query_starts: torch.Tensor,
    kv_lengths: torch.Tensor,
    *,
    scale: float,
    causal: bool = True,
    out: torch.Tensor | None = None,
    lse_out: torch.Tensor | None = None,
) -> torch.Tensor:
    """Computes multi-head latent attention (MLA) with its up-projections absorbed: the latent is both key and value.

    q, q_rope: [tokens, heads, latent size or rope size], already rotated.
    latent_cache, rope_cache: [pages, 1, page size, latent size or rope size].

    A score is scale * (q . latent + q_rope . rope). The rest is as in `paged_attention`.
    """
    check("q", q, FLOATS, (None, None, None))
    q_rope = readable("q_rope", q_rope, FLOATS, (*q.shape[:2], None), q.device)
    _check_caches(q, latent_cache, latent_cache, "latent_cache", "latent_cache")
    check_cache("rope_cache", rope_cache, (*latent_cache.shape[:3], q_rope.shape[2]), q.device)
    sequences = _sequences(page_table, query_starts, kv_lengths, q.device)
    scoring = _scoring(q, page_table.shape[0], scale=number("scale", scale), causal=causal)
    inputs = {"page_table": page_table, "query_starts": query_starts, "kv_lengths": kv_lengths, "q_rope": q_rope}
    result, lse = _outputs(q, q.shape[2], out, lse_out, latent_cache=latent_cache, rope_cache=rope_cache, **inputs)
    _attend(unit_stride(q), latent_cache, q_rope, rope_cache, latent_cache, sequences, scoring, result, lse)
    return result


@shortcut
def merge_attention(
    first: torch.Tensor,
    first_lse: torch.Tensor,
    second: torch.Tensor,
    second_lse: torch.Tensor,
    *,
    out: torch.Tensor | None = None,
    lse_out: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Merges attention over two disjoint sets of keys into that over both, as an online softmax does.

    Outputs are [tokens, heads, head_dim] and their log-sum-exps float32 [tokens, heads]. A side whose log-sum-exp is
    -inf adds nothing. Returns (output, log-sum-exp); `out` and `lse_out` may be either side's tensors.
    """
    check("first", first, FLOATS, (None, None, None))
    shape = first.shape
    device = first.device
    first = readable("first", first, FLOATS, shape, device)
    second = readable("second", second, FLOATS, shape, device)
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
