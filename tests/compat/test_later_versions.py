"""The calls that vllm-mlu and others make of versions of torch_mlu_ops after 1.3.2."""

import pytest
import torch
import torch.nn.functional as F

import tokenmill.compat.torch_mlu_ops as tmo

from .oracles import assert_close, codes, dynamic, floats, ints, pack, rounded, scales
from .test_attention import SCALE, TABLES, cached, caches_of, scores_of, weighted

FP8 = torch.float8_e4m3fn
LENGTHS = [9, 2, 12]


def decode(q, k, v, out, quant_scales=(None, None), bound=12, **options):
    arguments = ints(TABLES), ints(LENGTHS), *quant_scales, None, bound, -1, -1, SCALE
    return tmo.single_query_cached_kv_attn(q, k, v, out, *arguments, **options)


def test_attention_may_overwrite_its_queries_and_not_know_the_longest_context(dtype):
    caches, quant_scales, _, _ = caches_of(dtype, "channel")
    q = floats(dtype, 3, 2, 4, 16)
    expected = decode(q, *caches, None, quant_scales)
    later = {"q_quant_scale": None, "head_size_v": -1, "compute_dtype": torch.float32, "mask": None}
    assert decode(q, *caches, q, quant_scales, -1, **later) is q
    assert torch.equal(q, expected)

    q, k, v = floats(dtype, 3, 2, 5, 4, 16)
    arguments = None, None, None, None, 5, 5, SCALE, True
    expected = tmo.flash_attention(q, k, v, None, *arguments)
    assert tmo.flash_attention(q, k, v, q, *arguments, -1, -1, torch.float, False, *[None] * 5, torch.half) is q
    assert torch.equal(q, expected)


@pytest.mark.parametrize("kind", ["floats", "token", "channel"])
def test_mla_takes_its_values_from_the_keys(dtype, kind):
    (k_cache, _), (k_scale, _), _, (k, _) = caches_of(dtype, kind)
    q = floats(dtype, 3, 1, 4, 16)
    out = decode(q, k_cache, None, None, (k_scale, None), head_size_v=8)
    for b, n in enumerate(LENGTHS):
        assert_close(out[b], weighted(scores_of(q[b], cached(k, b, n)), cached(k, b, n)[..., :8])[0], dtype)


def test_an_fp8_cache_is_written_and_read(dtype):
    shape = caches_of(dtype, "floats")[0][0].shape
    pages, heads, rows, head_dim = shape
    caches, quant_scales = torch.zeros(2, *shape, dtype=FP8), torch.zeros(2, *shape[:3])
    tokens = floats(dtype, 2, pages * rows, heads, head_dim)
    tmo.quant_to_paged_cache(*tokens, *caches, *quant_scales, ints(range(pages * rows)))
    k, v = values = caches.double() * quant_scales[..., None]
    torch.testing.assert_close(values.transpose(2, 3).flatten(1, 2), tokens.double(), rtol=2**-4, atol=1e-4)
    out = decode(q := floats(dtype, 3, 1, 4, 16), *caches, None, quant_scales)
    for b, n in enumerate(LENGTHS):
        assert_close(out[b], weighted(scores_of(q[b], cached(k, b, n)), cached(v, b, n))[0], dtype)


def test_a_grouped_product_takes_either_bound_and_either_layout(dtype):
    a, b, sizes = floats(dtype, 7, 32), floats(dtype, 2, 8, 32), ints([3, 4])
    expected = torch.cat([a[:3].double() @ b[0].double().T, a[3:].double() @ b[1].double().T])
    for options in ({"max_m": 0}, {"max_in_group_list": 0}, {"max_in_group_list": 4, "trans_a": False}):
        assert_close(tmo.group_gemm(a, b, sizes, None, None, None, None, **options), expected, dtype)
    assert_close(tmo.group_gemm(a, b.mT.contiguous(), sizes, None, None, None, None, trans_b=False), expected, dtype)
    with pytest.raises(ValueError, match="max_in_group_list is 3"):
        tmo.group_gemm(a, b, sizes, None, None, None, None, max_in_group_list=3)


def test_results_go_to_the_outputs_given(dtype):
    a, a_scale, b, b_scale = codes(6, 32), scales(6), codes(2, 8, 32), scales(2, 8)
    rows, weights, order = floats(dtype, 12, 8), scales(6, 2), torch.randperm(12).int()
    calls = [
        ("output", tmo.smooth_quant_matmul, (a, a_scale, b[0], b_scale[0], dtype), rows.new_empty(6, 8)),
        ("d", tmo.smooth_quant_group_gemm, (a, b, ints([2, 4]), *[None] * 4, a_scale, b_scale, dtype, 0), rows[6:]),
        ("output", tmo.moe_combine_result, (rows, weights, order, None, None, 0, 0), rows.new_empty(6, 8)),
        ("output", tmo.moe_combine_result, (rows, weights, order, None, None, 0, 0), rows[:6]),
    ]
    for name, function, arguments, out in calls:
        expected = function(*arguments)
        assert function(*arguments, **{name: out}) is out
        assert torch.equal(out, expected)


def test_routing_scales_its_weights_into_the_outputs_given():
    logits, outputs = torch.randn(5, 8), (torch.empty(5, 2), torch.empty(5, 2, dtype=torch.int32))
    weights, experts = tmo.moe_softmax_topk(logits, 2, True, -1, 0, None, "topk_logit", 2.5, *outputs)
    assert weights is outputs[0]
    assert experts is outputs[1]
    best = logits.topk(2)
    assert torch.equal(experts, best.indices.int())
    torch.testing.assert_close(weights, 2.5 * best.values.softmax(1))


def test_sigmoid_routing_is_that_of_deepseek_v3():
    logits, bias = torch.randn(9, 16), torch.randn(16) / 4
    weights, experts = tmo.moe_sigmoid_topk(logits, 3, True, 4, 2, 2.5, bias)
    ranks = (logits.sigmoid() + bias).view(9, 4, 4)
    worst_groups = ranks.topk(2).values.sum(2).argsort(1)[:, :2]
    chosen = ranks.scatter(1, worst_groups[..., None].expand(9, 2, 4), -torch.inf).flatten(1).topk(3).indices
    assert torch.equal(experts, chosen.int())
    torch.testing.assert_close(weights, 2.5 * F.normalize(logits.sigmoid().gather(1, chosen), 1))


def test_quantisers_activate_first(dtype):
    x, smooth, sizes = floats(dtype, 5, 64), scales(2, 32, unit=1), ints([2, 3])
    expected, expected_scales = dynamic(F.silu(x[:, :32].double()) * x[:, 32:] * smooth.repeat_interleave(sizes, 0))
    for got, got_scales in (
        tmo.per_token_smooth_quantize(x, smooth, None, sizes, "silu", 1.0, True),
        tmo.moe_quantize(x, smooth, None, sizes, output=codes(5, 64)[:, :32], act_mode="silu", is_gated=True),
    ):
        assert (got - expected).abs().max() <= 1
        assert_close(got_scales, expected_scales[:, 0], torch.float32)


def test_scaled_quantize(dtype):
    x, scale = floats(dtype, 2, 3, 32), 2.0 ** torch.randint(2, 6, (32,))
    x[0, 1] = 0
    assert torch.equal(tmo.scaled_quantize(x, scale, quant_mode="static_per_channel"), rounded(x.float() * scale))
    static = tmo.scaled_quantize(x, scale[:1], quant_type=FP8, quant_mode="static_per_tensor")
    assert torch.equal(static.float(), (x.float() * scale[0]).to(FP8).float())
    got, got_scales = tmo.scaled_quantize(x)
    assert (got - dynamic(x)[0]).abs().max() <= 1
    assert_close(got_scales, dynamic(x)[1][..., 0], torch.float32)
    for bound in (1e9, 0.05):
        got, got_scales = tmo.scaled_quantize(x, scale, None, torch.tensor([bound]), quant_type=FP8)
        smoothed = x.float() * scale
        torch.testing.assert_close(got_scales, (smoothed.abs().amax(-1) / 448).clamp(max=bound))
        clipped = smoothed.clamp(-448 * bound, 448 * bound)
        torch.testing.assert_close(got.float() * got_scales[..., None], clipped, rtol=2**-4, atol=1e-3)


@pytest.mark.parametrize("left", ["floats", "codes"])
@pytest.mark.parametrize(("right", "groups"), [("int8", 1), ("int4", 2), ("fp8", 1)])
def test_scaled_matmul(dtype, left, right, groups):
    def coded(*shape, bits=8):
        return floats(FP8, *shape, scale=50) if right == "fp8" else codes(*shape, bits=bits)

    bits = 4 if right == "int4" else 8
    a, a_scale = (floats(dtype, 5, 64), None) if left == "floats" else (coded(5, 64), scales(5))
    b, b_scale, bias, c = coded(8, 64, bits=bits), scales(8, groups), floats(dtype, 8), floats(dtype, 5, 8)
    x = a.double() * (1 if a_scale is None else a_scale[:, None])
    expected = 0.5 * F.silu(x @ (b.double() * b_scale.repeat_interleave(64 // groups, 1)).T + bias) + 2 * c.double()
    stored = pack(b) if bits == 4 else b
    got = tmo.scaled_matmul(a, stored, a_scale, b_scale.squeeze(1), dtype, bias, c, "silu", bits, 0.5, 2.0, False)
    assert_close(got, expected, dtype)
