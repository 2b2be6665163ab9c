"""Attention. The operators count log-sum-exps by token, [T, H], and this interface by sequence, [B, H, S]."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ... import ops
from ...formats import Cache
from ...ops.internal import CODES, FLOAT32, FLOATS, INDICES, check, check_apart, check_choice, check_writable, guarded
from ._arguments import check_integer, check_output, deliver, refuse, renaming_errors, token_view
from ._layouts import coded_cache, nibbles_of
from ._lengths import check_bound, check_fits, counts, lengths_of, starts_of, tokens_of


def _lengths(name: str, x: Tensor, starts: Tensor | None, batch: int | None = None) -> Tensor:
    """Returns the lengths [B] of the sequences in `x`, which is packed [T, H, D] or padded [B, S, H, D]."""
    if x.ndim == 3:
        return lengths_of(name, starts, len(x), x.device, batch)
    refuse("for padded input", **{name: starts})
    return torch.full(x.shape[:1], x.shape[1], device=x.device)


def _check_tokens(name: str, x: Any) -> None:
    check(name, x, FLOATS, (None,) * (3 if getattr(x, "ndim", 4) == 3 else 4))


def _by_sequence(lse: Tensor, lengths: Tensor, max_length: int) -> Tensor:
    padded = lse.new_full((len(lengths), lse.shape[1], max_length), -torch.inf)
    sequence, index = tokens_of(lengths)
    padded[sequence, :, index] = lse
    return padded


def _side(name: str, size: int) -> int | None:
    check_integer(name, size, -1)
    return None if size < 0 else size


@guarded
def flash_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor | None,
    cu_seq_lens_q: Tensor | None,
    cu_seq_lens_kv: Tensor | None,
    alibi_slope: Tensor | None,
    attn_bias: Tensor | None,
    max_seq_len_q: int,
    max_seq_len_kv: int,
    softmax_scale: float,
    is_causal: bool,
    window_size_left: int = -1,
    window_size_right: int = -1,
    compute_dtype: torch.dtype = torch.float,
    return_lse: bool = False,
    block_tables: Tensor | None = None,
    k_cache_quant_scale: Tensor | None = None,
    v_cache_quant_scale: Tensor | None = None,
    q_quant_scale: Tensor | None = None,
    out_quant_scale: Tensor | None = None,
    out_dtype: torch.dtype = torch.half,
) -> Any:
    """Attention over padded [B, S, H, D] or packed [T, H, D] tensors or, with `block_tables`, over paged caches.

    Returns the output or, with `return_lse`, (output, log-sum-exp [B, Hq, max_seq_len_q]). The output has the type of
    `out` or else of `q`, since `out_dtype` is for quantised queries.
    """
    refuse("because it is reserved", k_cache_quant_scale=k_cache_quant_scale, v_cache_quant_scale=v_cache_quant_scale)
    refuse("because queries and outputs are floats", q_quant_scale=q_quant_scale, out_quant_scale=out_quant_scale)
    check_choice("compute_dtype", compute_dtype, FLOATS)
    _check_tokens("q", q)
    device = q.device
    lengths = _lengths("cu_seq_lens_q", q, cu_seq_lens_q)
    for name, x in (("k", k), ("v", v)):
        check(name, x, FLOATS, (None,) * (q.ndim if block_tables is None else 4), device)
    if block_tables is None:
        kv_lengths = _lengths("cu_seq_lens_kv", k, cu_seq_lens_kv, len(lengths))
    else:
        check("block_tables", block_tables, INDICES, (len(lengths), None), device)
        kv_lengths = lengths_of("cu_seq_lens_kv", cu_seq_lens_kv, None, device, len(lengths))
        check_fits("cu_seq_lens_kv", kv_lengths, "block_tables", block_tables.shape[1] * k.shape[2])
    check_bound("max_seq_len_q", max_seq_len_q, lengths)
    check_bound("max_seq_len_kv", max_seq_len_kv, kv_lengths)
    shape = (*q.shape[:-1], v.shape[-1])
    check_output("out", out, shape, device)

    rows = q.flatten(0, -3)
    result = token_view(out, 2, or_same=False, q=q, k=k, v=v)
    result = rows.new_empty(*rows.shape[:2], v.shape[-1]) if result is None else result
    lse = rows.new_empty(rows.shape[:2], dtype=torch.float32) if return_lse else None
    options: dict[str, Any] = {
        "scale": softmax_scale,
        "causal": bool(is_causal),
        "window": (_side("window_size_left", window_size_left), _side("window_size_right", window_size_right)),
        "alibi_slopes": alibi_slope,
        "bias": attn_bias[:, None] if isinstance(attn_bias, Tensor) and attn_bias.ndim == 3 else attn_bias,
    }
    names = {"scale": "softmax_scale", "alibi_slopes": "alibi_slope", "bias": "attn_bias", "page_table": "block_tables"}
    with renaming_errors(k_cache="k", v_cache="v", **names):
        if block_tables is not None:
            ops.paged_attention(
                rows, k, v, block_tables, starts_of(lengths), kv_lengths, out=result, lse_out=lse, **options
            )
        else:
            options |= {"query_starts": cu_seq_lens_q, "kv_starts": cu_seq_lens_kv}
            lse_out = None if lse is None else lse.view(shape[:-1])
            ops.attention(q, k, v, out=result.view(shape), lse_out=lse_out, **options)
    output = deliver(result.view(shape), out)
    return output if lse is None else (output, _by_sequence(lse, lengths, max_seq_len_q))


def _cached(part: str, codes: tuple[Any, Any], scales: tuple[Any, Any], bits: int) -> list[Cache]:
    """Returns the caches of keys and values. `part` is the suffix of their arguments' names."""
    nibbles = nibbles_of(f"kv_cache_quant_bit_size{part}", bits, (-1, 4, 8))
    names = f"k_cache{part}", f"v_cache{part}"
    if bits == -1 and scales[0] is None and scales[1] is None and getattr(codes[0], "dtype", None) not in CODES:
        for name, cache in zip(names, codes, strict=True):
            check(name, cache, FLOATS, (None,) * 4)
        return list(codes)
    return [
        coded_cache(name, cache, f"{name[0]}_cache_quant_scale{part}", scale, "token", "channel", "group", nibbles=dim)
        for name, cache, scale, dim in zip(names, codes, scales, nibbles, strict=True)
    ]


def _value_channels(cache: Cache, head_size_v: int) -> Cache:
    """Views the first channels of a cache, as MLA takes its values from the latent keys. -1 stands for all."""
    if head_size_v in (-1, cache.shape[3]):
        return cache
    check_integer("head_size_v", head_size_v, 1, cache.shape[3])
    if isinstance(cache, Tensor):
        return cache[..., :head_size_v]
    if cache.nibbles or cache.scales.shape[3] not in (1, cache.shape[3]):
        raise ValueError("head_size_v cannot cut a cache of 4 bits, or one with groups of channels")
    return replace(cache, codes=cache.codes[..., :head_size_v], scales=cache.scales[..., :head_size_v])


def _check_context(part: str, name: str, bound: int, lengths: Tensor, q: Tensor) -> None:
    """A `bound` of -1 says that the caller does not know it."""
    lengths = counts(f"context_lens{part}", lengths, len(q), q.device)
    if bound != -1:
        check_bound(name + part, bound, lengths)


def _decode(part: str, q: Tensor, caches: list[Cache], tables: Tensor, lengths: Tensor, **options: Any) -> Tensor:
    """Runs paged attention for `q` [B, Sq, Hq, D], and returns [B * Sq, Hq, Dv]."""
    check(f"block_tables{part}", tables, INDICES, (len(q), None), q.device)
    starts = torch.arange(len(q) + 1, device=q.device) * q.shape[1]
    names = {"k_cache": "k_cache", "v_cache": "v_cache", "page_table": "block_tables", "kv_lengths": "context_lens"}
    with renaming_errors(scale="softmax_scale", **{ours: theirs + part for ours, theirs in names.items()}):
        return ops.paged_attention(q.flatten(0, 1), caches[0], caches[1], tables, starts, lengths, **options)


def _decoded(q: Tensor, result: Tensor, out: Tensor | None, lse: Tensor | None) -> Any:
    output = deliver(result.unflatten(0, q.shape[:2]), out)
    return output if lse is None else (output, lse.unflatten(0, q.shape[:2]).mT.contiguous())


@guarded
def single_query_cached_kv_attn(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor | None,
    out: Tensor | None,
    block_tables: Tensor,
    context_lens: Tensor,
    k_cache_quant_scale: Tensor | None,
    v_cache_quant_scale: Tensor | None,
    alibi_slopes: Tensor | None,
    max_context_len: int,
    windows_size_left: int,
    windows_size_right: int,
    softmax_scale: float,
    return_lse: bool = False,
    kv_cache_quant_bit_size: int = -1,
    *,
    q_quant_scale: Tensor | None = None,
    head_size_v: int = -1,
    compute_dtype: torch.dtype = torch.float,
    mask: Tensor | None = None,
) -> Any:
    """Causal attention of `q` [B, Sq, Hq, D], the last of `context_lens` [B] tokens, over paged caches.

    Scales are [Hkv, D] or [blocks, Hkv, block size]. A left window of 0 or less is open. Values are the first
    `head_size_v` channels of `v_cache` or, without one, of `k_cache`. `out` may be `q`. Returns the output or, with
    `return_lse`, (output, log-sum-exp [B, Hq, Sq]).
    """
    check("q", q, FLOATS, (None,) * 4)
    refuse("because queries are floats", q_quant_scale=q_quant_scale)
    refuse("because only the causal mask is supported", mask=mask)
    check_choice("compute_dtype", compute_dtype, FLOATS)
    if v_cache is None:
        refuse("without v_cache", v_cache_quant_scale=v_cache_quant_scale)
        check_choice("kv_cache_quant_bit_size", kv_cache_quant_bit_size, (-1, 8))
        v_cache, v_cache_quant_scale = k_cache, k_cache_quant_scale
    caches = _cached("", (k_cache, v_cache), (k_cache_quant_scale, v_cache_quant_scale), kv_cache_quant_bit_size)
    caches[1] = _value_channels(caches[1], head_size_v)
    _check_context("", "max_context_len", max_context_len, context_lens, q)
    check_integer("windows_size_left", windows_size_left, -(2**31))
    check_integer("windows_size_right", windows_size_right, -(2**31), 0)
    check_output("out", out, (*q.shape[:3], caches[1].shape[3]), q.device)
    lse = q.new_empty(q.shape[:2].numel(), q.shape[2], dtype=torch.float32) if return_lse else None
    window = (windows_size_left, None) if windows_size_left > 0 else None
    options = {"scale": softmax_scale, "window": window, "alibi_slopes": alibi_slopes}
    target = token_view(out, 2, or_same=False, q=q)
    result = _decode("", q, caches, block_tables, context_lens, out=target, lse_out=lse, **options)
    return _decoded(q, result, out, lse)


@guarded
def single_query_mixed_cached_kv_attn(
    q: Tensor,
    k_cache_lp: Tensor,
    v_cache_lp: Tensor,
    k_cache_hp: Tensor,
    v_cache_hp: Tensor,
    out: Tensor | None,
    block_tables_lp: Tensor,
    block_tables_hp: Tensor,
    context_lens_lp: Tensor,
    context_lens_hp: Tensor,
    k_cache_quant_scale_lp: Tensor | None,
    v_cache_quant_scale_lp: Tensor | None,
    k_cache_quant_scale_hp: Tensor | None,
    v_cache_quant_scale_hp: Tensor | None,
    alibi_slopes: Tensor | None,
    max_contxt_len_lp: int,
    max_contxt_len_hp: int,
    softmax_scale: float,
    return_lse: bool = False,
    kv_cache_quant_bit_size_lp: int = -1,
    kv_cache_quant_bit_size_hp: int = -1,
) -> Any:
    """`single_query_cached_kv_attn` of `q` [B, 1, Hq, D] over two caches together.

    ALiBi measures distances in each cache from that cache's own last token.
    """
    check("q", q, FLOATS, (None, 1, None, None))
    scales_lp = k_cache_quant_scale_lp, v_cache_quant_scale_lp
    scales_hp = k_cache_quant_scale_hp, v_cache_quant_scale_hp
    low = _cached("_lp", (k_cache_lp, v_cache_lp), scales_lp, kv_cache_quant_bit_size_lp)
    high = _cached("_hp", (k_cache_hp, v_cache_hp), scales_hp, kv_cache_quant_bit_size_hp)
    _check_context("_lp", "max_contxt_len", max_contxt_len_lp, context_lens_lp, q)
    _check_context("_hp", "max_contxt_len", max_contxt_len_hp, context_lens_hp, q)
    batch = len(q)
    heads = q.shape[2]
    head_dim = high[1].shape[3]
    if low[1].shape[3] != head_dim:
        raise ValueError(f"v_cache_lp must have the head size of v_cache_hp, {head_dim}, not {low[1].shape[3]}")
    check_output("out", out, (batch, 1, heads, head_dim), q.device)

    # Not `older=`, which would place the first part's keys before the second's and so change ALiBi.
    partials = q.new_empty(2, batch, heads, head_dim, dtype=torch.float32)
    lses = partials.new_empty(2, batch, heads)
    options = {"scale": softmax_scale, "alibi_slopes": alibi_slopes}
    _decode("_lp", q, low, block_tables_lp, context_lens_lp, out=partials[0], lse_out=lses[0], **options)
    _decode("_hp", q, high, block_tables_hp, context_lens_hp, out=partials[1], lse_out=lses[1], **options)
    target = token_view(out, 2)
    target = q.new_empty(batch, heads, head_dim) if target is None else target
    result, lse = ops.merge_attention(partials[0], lses[0], partials[1], lses[1], out=target)
    return _decoded(q, result, out, lse if return_lse else None)


@guarded
def update_out_and_lse(
    out: Tensor,
    lse: Tensor,
    block_out: Tensor,
    block_lse: Tensor,
    seq_offsets: Tensor | None = None,
    cu_seqs: Tensor | None = None,
    block_cu_seqs: Tensor | None = None,
) -> None:
    """Merges attention over a further block of keys into `out` and `lse`, in place.

    Outputs are both padded or both packed, and log-sum-exps [B, H, S]. The block's token t joins `seq_offsets[b] + t`.
    """
    _check_tokens("out", out)
    device = out.device
    lengths = _lengths("cu_seqs", out, cu_seqs)
    batch = len(lengths)
    heads, head_dim = out.shape[-2:]
    check("block_out", block_out, FLOATS, (*[batch] * (out.ndim - 3), None, heads, head_dim), device)
    block_lengths = _lengths("block_cu_seqs", block_out, block_cu_seqs, batch)
    for name, x, needed in (("lse", lse, lengths), ("block_lse", block_lse, block_lengths)):
        check(name, x, FLOAT32, (batch, heads, None), device)
        check_fits("the sequences", needed, name, x.shape[2])
    check_writable("out", out, any_strides=True)
    check_writable("lse", lse, any_strides=True)
    check_apart("lse", lse, out=out)
    offsets = torch.zeros_like(lengths) if seq_offsets is None else counts("seq_offsets", seq_offsets, batch, device)
    check_fits("seq_offsets and block_out", offsets + block_lengths, "out", lengths)

    sequence, index = tokens_of(block_lengths)
    position = offsets[sequence] + index
    block = (block_out.flatten(0, -3), block_lse[sequence, :, index])
    old_lse = lse[sequence, :, position]
    tokens = token_view(out, 2, block_out=block[0])
    if tokens is not None and len(tokens) == len(sequence):
        _, new_lse = ops.merge_attention(tokens, old_lse, *block, out=tokens)
    else:
        chosen = (sequence, position) if out.ndim == 4 else (starts_of(lengths)[sequence] + position,)
        out[chosen], new_lse = ops.merge_attention(out[chosen], old_lse, *block)
    lse[sequence, :, position] = new_lse
