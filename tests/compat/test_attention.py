import pytest
import torch

import tokenmill.compat.torch_mlu_ops as tmo

from ..tiers import mostly_exhaustive
from .oracles import assert_close, assert_refused, codes, floats, ints, pack, scales

F32, SCALE = torch.float32, 0.2
TABLES = [[3, 1], [4, -1], [0, 2]]


def scores_of(q, k, causal=True, left=-1, right=-1, slopes=None, bias=None):
    """[Hq, Sq, Skv], for one sequence's [S, H, D]."""
    scores = SCALE * torch.einsum("ihd,jhd->hij", q.double(), k.double().repeat_interleave(q.shape[1] // k.shape[1], 1))
    p, j = torch.arange(len(q))[:, None] + len(k) - len(q), torch.arange(len(k))
    scores += (0 if slopes is None else -slopes[:, None, None] * (p - j).abs().double()) + (0 if bias is None else bias)
    hidden = (causal & (j > p)) | ((left >= 0) & (j < p - left)) | ((right >= 0) & (j > p + right))
    return scores.masked_fill(hidden, -torch.inf)


def weighted(scores, v):
    v = v.double().repeat_interleave(len(scores) // v.shape[1], 1)
    return torch.einsum("hij,jhd->ihd", scores.softmax(-1).nan_to_num(0), v), scores.logsumexp(-1)


def cached(cache, b, length):
    return cache[TABLES[b]].transpose(1, 2).flatten(0, 1)[:length]


@pytest.mark.parametrize(("causal", "left", "right"), [(True, -1, -1), (False, 2, 1), (True, 0, 0), (False, -1, -1)])
def test_flash_attention_padded(dtype, causal, left, right):
    q, k, v = floats(dtype, 2, 7, 8, 16).split([4, 2, 2], 2)
    q, v, out = q[:, :5], v[..., :10], floats(dtype, 2, 4, 5, 10).transpose(1, 2)
    result, lse = tmo.flash_attention(q, k, v, out, None, None, None, None, 5, 7, SCALE, causal, left, right, F32, True)
    assert result is out
    for b in range(2):
        expected, expected_lse = weighted(scores_of(q[b], k[b], causal, left, right), v[b])
        assert_close(out[b], expected, dtype)
        assert_close(lse[b], expected_lse, F32)
    assert torch.equal(
        tmo.flash_attention(q, k, v, None, None, None, None, None, 5, 7, SCALE, causal, left, right), out
    )


@pytest.mark.parametrize("by_head", [False, True])
def test_flash_attention_packed(dtype, by_head):
    q, (k, v) = floats(dtype, 9, 4, 16), floats(dtype, 10, 4, 16).chunk(2, 1)
    starts, kv_starts = [0, 3, 3, 7, 9], [0, 6, 8, 10, 10]
    slopes, bias = scales(*[4] * by_head, 4, unit=0.3), floats(dtype, 4, *[4] * by_head, 5, 6)
    out, lse = tmo.flash_attention(
        q, k, v, None, ints(starts), ints(kv_starts), slopes, bias, 5, 6, SCALE, True, return_lse=True
    )
    assert lse.shape == (4, 4, 5)
    for b in range(4):
        own, keys = slice(*starts[b : b + 2]), slice(*kv_starts[b : b + 2])
        corner = bias[b, ..., : len(q[own]), : len(k[keys])].double()
        scores = scores_of(q[own], k[keys], slopes=slopes[b] if by_head else slopes, bias=corner)
        expected, expected_lse = weighted(scores, v[keys])
        assert_close(out[own], expected, dtype)
        assert_close(lse[b, :, : len(expected)], expected_lse, F32)


@pytest.mark.parametrize("packed", [True, False])
def test_flash_attention_paged(dtype, packed):
    q, (k, v), lengths = floats(dtype, 3, 2, 4, 16), floats(dtype, 2, 5, 2, 6, 16), [9, 2, 12]
    rows, starts = (q.flatten(0, 1), ints([0, 2, 4, 6])) if packed else (q, None)
    out = tmo.flash_attention(
        rows, k, v, None, starts, ints([0, 9, 11, 23]), None, None, 2, 12, SCALE, True, block_tables=ints(TABLES)
    )
    expected = [weighted(scores_of(q[b], cached(k, b, n)), cached(v, b, n))[0] for b, n in enumerate(lengths)]
    assert_close(out, torch.stack(expected).view(rows.shape), dtype)


def test_flash_attention_without_tokens(dtype):
    q, starts = floats(dtype, 0, 2, 16), ints([0])
    out, lse = tmo.flash_attention(q, q, q, None, starts, starts, None, None, 0, 0, SCALE, True, return_lse=True)
    assert (out.shape, lse.shape) == ((0, 2, 16), (0, 2, 0))


def caches_of(dtype, kind):
    """(caches, scales, bit size, the values that they stand for)."""
    if kind == "floats":
        values = floats(dtype, 2, 5, 2, 6, 16)
        return values, (None, None), -1, values
    values = codes(2, 5, 2, 6, 16, bits=4 if kind == "int4" else 8)
    if kind == "channel":
        scale = scales(2, 2, 16)
        return values, scale, -1, values.double() * scale[:, None, :, None]
    scale = scales(2, 5, 2, 6, 1, unit=0.2 if kind == "int4" else 0.01)
    if kind == "token":
        return values, scale[..., 0], 8, values.double() * scale
    return (pack(values[0], -1), pack(values[1], -2)), scale, 4, values.double() * scale


@pytest.mark.parametrize("kind", mostly_exhaustive(["floats", "int4", "channel", "token"], "floats", "int4"))
@pytest.mark.parametrize(("queries", "left"), [(1, 0), (2, -1), (2, 3)])
def test_single_query_cached_kv_attn(dtype, kind, queries, left):
    (caches, scale, bits, (k, v)), lengths = caches_of(dtype, kind), [9, 2, 12]
    q, slopes = floats(dtype, 3, queries, 8, 16)[:, :, :4], scales(3, 4, unit=0.3)
    arguments = ints(TABLES), ints(lengths), *scale, slopes, 12, left, min(left, 0), SCALE
    out, lse = tmo.single_query_cached_kv_attn(q, *caches, None, *arguments, True, bits)
    for b, n in enumerate(lengths):
        scores = scores_of(q[b], cached(k, b, n), left=left or -1, slopes=slopes[b])
        expected, expected_lse = weighted(scores, cached(v, b, n))
        assert_close(out[b], expected, dtype)
        assert_close(lse[b], expected_lse, F32)
    given = torch.empty_like(out)
    assert tmo.single_query_cached_kv_attn(q, *caches, given, *arguments, False, bits) is given
    assert torch.equal(given, out)


def test_mixed_attention_applies_alibi_to_each_part(dtype):
    (low, low_scale, _, old), (high, high_scale, _, new) = caches_of(dtype, "int4"), caches_of(dtype, "channel")
    q, slopes, lengths, tables = (
        floats(dtype, 3, 1, 4, 16),
        scales(3, 4, unit=0.3),
        [[9, 0, 0], [7, 3, 0]],
        ints(TABLES),
    )
    arguments = tables, tables, *ints(lengths), *low_scale, *high_scale, slopes, 9, 7, SCALE
    out, lse = tmo.single_query_mixed_cached_kv_attn(q, *low, *high, None, *arguments, True, 4, 8)
    for b in range(3):
        parts = [(cached(k, b, n[b]), cached(v, b, n[b])) for (k, v), n in zip((old, new), lengths, strict=True)]
        scores = torch.cat([scores_of(q[b], k, slopes=slopes[b]) for k, _ in parts], -1)
        expected, expected_lse = weighted(scores, torch.cat([v for _, v in parts]))
        assert_close(out[b], expected, dtype)
        assert_close(lse[b], expected_lse, F32)
    given = torch.empty_like(out)
    assert tmo.single_query_mixed_cached_kv_attn(q, *low, *high, given, *arguments, False, 4) is given
    assert torch.equal(given, out)


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(("length", "offsets"), [(4, None), (2, None), (2, [2, 1])])
def test_update_out_and_lse(dtype, packed, length, offsets):
    out, block = floats(dtype, 2, 4, 3, 10), floats(dtype, 2, length, 3, 10)
    lse, block_lse = floats(F32, 2, 3, 4), floats(F32, 2, 3, length)
    lse[0, :2], block_lse[0, 1:] = -torch.inf, -torch.inf
    expected, expected_lse = out.double().clone(), lse.double()
    for b, first in enumerate(offsets or [0, 0]):
        own = slice(first, first + length)
        share = torch.sigmoid(block_lse[b] - expected_lse[b, :, own]).nan_to_num(0).T[..., None]
        expected[b, own] += share * (block[b] - expected[b, own])
        expected_lse[b, :, own] = torch.logaddexp(expected_lse[b, :, own], block_lse[b].double())
    tensors = (out.flatten(0, 1), lse, block.flatten(0, 1), block_lse) if packed else (out, lse, block, block_lse)
    starts = (ints([0, 4, 8]), ints([0, length, 2 * length])) if packed else ()
    assert tmo.update_out_and_lse(*tensors, offsets and ints(offsets), *starts) is None
    assert_close(lse, expected_lse, F32)
    assert out.isfinite().all()
    seen = expected_lse.isfinite().mT
    assert_close(out[seen], expected[seen], dtype)


def test_bad_arguments():
    q, k, v, out = floats(torch.float16, 4, 5, 2, 16)
    call = {"q": q, "k": k, "v": v, "out": out, "alibi_slope": None, "attn_bias": None, "is_causal": True}
    call |= {"cu_seq_lens_q": ints([0, 2, 5]), "cu_seq_lens_kv": ints([0, 3, 5]), "softmax_scale": SCALE}
    for name, bad in [
        ("max_seq_len_q", 2),
        ("max_seq_len_kv", 2),
        ("cu_seq_lens_q", ints([0, 2, 6])),
        ("cu_seq_lens_kv", None),
        ("attn_bias", floats(F32, 2, 3, 2)),
        ("alibi_slope", scales(3)),
        ("window_size_left", -2),
        ("k_cache_quant_scale", scales(2, 16)),
    ]:
        assert_refused(tmo.flash_attention, call | {"max_seq_len_q": 3, "max_seq_len_kv": 3}, name, **{name: bad})
    call = {"q": q[:3, None], "out": out[:3, None], "block_tables": ints(TABLES), "context_lens": ints([9, 2, 12])}
    call |= {"alibi_slopes": None, "max_context_len": 20, "windows_size_left": 0, "windows_size_right": 0}
    for side in "kv":
        call |= {
            f"{side}_cache": codes(5, 2, 6, 16),
            f"{side}_cache_quant_scale": scales(2, 16),
            "softmax_scale": SCALE,
        }
    for name, bad in [
        ("context_lens", ints([9, 2, 13])),
        ("max_context_len", 11),
        ("block_tables", ints([[0, 1], [2, 3], [4, -1]])),
        ("k_cache_quant_scale", scales(16)),
        ("v_cache_quant_scale", None),
        ("windows_size_right", 1),
        ("kv_cache_quant_bit_size", 2),
    ]:
        assert_refused(tmo.single_query_cached_kv_attn, call, name, **{name: bad})
    call = {"out": out[None], "lse": floats(F32, 1, 2, 5), "block_out": q[None, :2], "block_lse": floats(F32, 1, 2, 2)}
    assert_refused(tmo.update_out_and_lse, call, "seq_offsets", seq_offsets=ints([4]))
    assert_refused(tmo.update_out_and_lse, call, "lse", lse=floats(F32, 1, 2, 4))
