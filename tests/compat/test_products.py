import pytest
import torch
import torch.nn.functional as F

import tokenmill.compat.torch_mlu_ops as tmo

from .oracles import ACTIVATIONS, assert_close, assert_refused, coded_experts, codes, floats, ints, linear, pack, scales

F32 = torch.float32
COUNTS, EXPERTS = [2, 0, 3], [0, 0, 2, 2, 2]


@pytest.mark.parametrize(("transposed", "approximate"), [(False, True), (True, False)])
def test_matmul(dtype, transposed, approximate):
    a, b, bias, c = floats(dtype, 5, 37, scale=0.2), floats(dtype, 19, 37), floats(dtype, 1, 19), floats(dtype, 5, 19)
    expected = F.gelu(0.5 * linear(a, b, bias) - 2 * c.double(), approximate="tanh" if approximate else "none")
    a, b = (a.T.contiguous(), b.T.contiguous()) if transposed else (a, b)
    options = {"approximate": approximate, "dtype": F32, "trans_a": transposed, "trans_b": not transposed}
    assert_close(tmo.matmul(a, b, bias, c, "gelu", 0.5, -2.0, **options), expected, F32)


def test_int8_products_are_divided_by_their_scales(dtype):
    a, b, bias = codes(2, 5, 37), codes(2, 19, 37), floats(dtype, 19)
    product = linear(a, b) / (100 * 300)
    result = tmo.matmul(a[0], b[0], bias, alpha=0.5, dtype=dtype, a_scale=100.0, b_scale=300.0)
    assert_close(result, 0.5 * (product[0] + bias), dtype)
    assert_close(tmo.batch_matmul(a, b, a_scale=100.0, b_scale=300.0), product, torch.float16)


def test_batch_matmul_overwrites_c(dtype):
    a, b = floats(dtype, 2, 5, 37), floats(dtype, 2, 19, 37)
    for c in (floats(dtype, 2, 5, 19), floats(dtype, 2, 6, 19)[:, :5]):
        expected = 0.5 * linear(a, b) + 2 * c.double()
        assert tmo.batch_matmul(a, b, c, 0.5, 2.0) is c
        assert_close(c, expected, dtype)
    assert_close(tmo.batch_matmul(a, b, c.fill_(torch.nan)), linear(a, b), dtype)
    assert tmo.batch_matmul(a[:, :0], b).shape == (2, 0, 19)


@pytest.mark.parametrize("scaled", [True, False])
def test_smooth_quant_matmul(dtype, scaled):
    a, b, a_scale, b_scale = codes(5, 37), codes(19, 37), scales(5, unit=1), scales(19, unit=1e-4)
    bias, c = floats(dtype, 19), floats(dtype, 5, 19)
    product = linear(a, b) * (a_scale[:, None] if scaled else 1) * b_scale
    result = tmo.smooth_quant_matmul(a, a_scale if scaled else None, b, b_scale, dtype, bias, c, "silu", 0.5)
    assert_close(result, 0.5 * F.silu(product + bias) + c, dtype)


@pytest.mark.parametrize(("bits", "groups"), [(8, None), (4, 2)])
def test_weight_only_quant_matmul(dtype, bits, groups):
    a, b, bias, c = floats(dtype, 5, 128), codes(19, 128, bits=bits), floats(dtype, 19), floats(dtype, 5, 19)
    scale = scales(19, groups).to(dtype) if groups else scales(19)
    weight = b.double() * scale.view(19, -1).repeat_interleave(128 // (groups or 1), 1)
    result = tmo.weight_only_quant_matmul(a, pack(b) if bits == 4 else b, scale, None, bias, c, "relu", bits, 0.5, 2.0)
    assert_close(result, 0.5 * F.relu(linear(a, weight, bias)) + 2 * c.double(), dtype)


def by_expert(a, b):
    return torch.stack([linear(row, b[e]) for row, e in zip(a, EXPERTS, strict=False)])


def test_group_gemm(dtype):
    a, b, index = floats(dtype, 4, 37), floats(dtype, 3, 19, 37, scale=0.2), ints([3, 0, 0, 2, 1, 1])
    c, bias, alpha, beta = floats(dtype, 6, 19), floats(dtype, 3, 19), torch.tensor([0.0, 1, -2]), floats(F32, 3)
    product = by_expert(a[index], b)
    result = tmo.group_gemm(a, b, ints(COUNTS), index, c, alpha, beta, 3, bias)
    assert result.shape == (6, 19)
    assert_close(result[:5], alpha[EXPERTS, None] * product + beta[EXPERTS, None] * c[:5] + bias[EXPERTS], dtype)
    result = tmo.group_gemm(a[index], b, ints(COUNTS), None, c, None, None, bias=bias)
    assert_close(result[:5], product + bias[EXPERTS], dtype)
    assert tmo.group_gemm(a[:0], b, ints([0, 0, 0]), None, None, None, None, bias=bias).shape == (0, 19)


@pytest.mark.parametrize("kind", ["int8", "int4", "mixed"])
def test_smooth_quant_group_gemm(dtype, kind):
    (b, b_scale, flags, values), index = coded_experts(kind, 3, 19, 64), ints([3, 0, 0, 2, 1])
    a, a_scale = codes(4, 64), scales(5)
    result = tmo.smooth_quant_group_gemm(
        a, b, ints(COUNTS), index, None, None, None, a_scale, b_scale, dtype, 3, None, flags
    )
    assert_close(result, by_expert(a[index].double() * a_scale[:, None], values), dtype)


def test_preload_changes_nothing():
    weight = codes(10, 10)
    before = weight.clone()
    assert tmo.preload(weight, 10**6) is None
    assert torch.equal(weight, before)
    assert_refused(tmo.preload, {"weight": weight}, "size", size=0)


def test_attention_project(dtype):
    x, weight, bias, residual = (floats(dtype, *shape) for shape in ((2, 3, 37), (19, 37), (19,), (2, 3, 19)))
    y = linear(x, weight, bias)
    assert_close(tmo.attention_project(x, weight, bias, None, 0.5), y, dtype)
    assert_close(tmo.attention_project(x, weight, bias, residual, 0.5, 2.0), 0.5 * y + 2 * residual.double(), dtype)


def ffn_layers(dtype, gated):
    up, down, gate = ((floats(dtype, n, k, scale=k**-0.5), floats(dtype, n)) for n, k in ((19, 37), (37, 19), (19, 37)))

    def ffn(x, mode):
        return linear(ACTIVATIONS[mode](linear(x, *up)) * (linear(x, *gate) if gated else 1), *down)

    return (*up, *down, *(gate if gated else (None, None))), ffn


@pytest.mark.parametrize(("gated", "mode"), [(True, "silu"), (False, "none")])
def test_ffn(dtype, gated, mode):
    x, (layers, ffn) = floats(dtype, 2, 3, 37), ffn_layers(dtype, gated)
    assert_close(tmo.ffn(x, *layers, mode), ffn(x, mode), dtype, roundings=2)


def normed(dtype):
    x, (weight, bias) = floats(dtype, 2, 3, 37), floats(dtype, 2, 37)
    return x, (weight, bias, 1e-3), F.layer_norm(x.double(), [37], weight.double(), bias.double(), 1e-3)


@pytest.mark.parametrize("residual_is", ["input", "normed_input", "none"])
def test_fused_norm_residual_ffn(dtype, residual_is):
    (x, norm, n), (layers, ffn) = normed(dtype), ffn_layers(dtype, True)
    f = ffn(n, "silu")
    expected = {"input": 0.5 * f + 2 * x.double(), "normed_input": 0.5 * f + 2 * n, "none": f}[residual_is]
    result = tmo.fused_norm_residual_ffn(x, *layers, *norm, "silu", residual_is, 0.5, 2.0)
    assert_close(result, expected, dtype, roundings=3)


def test_fused_norm_attention_project(dtype):
    (x, norm, n), layers = normed(dtype), [(floats(dtype, size, 37), floats(dtype, size)) for size in (20, 10, 10)]
    flat = [part for layer in layers for part in layer]
    *results, norm_out = tmo.fused_norm_attention_project(x, *flat, *norm, "nhtc", 5, True)
    assert_close(norm_out, n, dtype)
    for plain, result, layer in zip(tmo.fused_norm_attention_project(x, *flat, *norm), results, layers, strict=True):
        assert_close(plain, linear(n, *layer), dtype, roundings=2)
        assert torch.equal(result, plain.view(2, 3, -1, 5).transpose(1, 2))
    assert_close(tmo.fused_norm_attention_project(x, *layers[0], *[None] * 6, 1e-3), linear(x, *layers[0]), dtype)


def test_bad_arguments():
    x, a = floats(torch.float16, 4, 64), codes(4, 64)
    assert_refused(tmo.matmul, {"a": a, "b": a}, "dtype")
    for name, bad in [("a_scale", 2.0), ("b", x[:, :9]), ("c", x), ("act_mode", "swish"), ("bias", x[0])]:
        assert_refused(tmo.matmul, {"a": x, "b": x}, name, **{name: bad})
    assert_refused(tmo.batch_matmul, {"a": x[None], "b": x[None]}, "c", c=x[None])
    call = {"a": a, "a_scale": None, "b": a, "b_scale": scales(4), "dtype": torch.float16}
    assert_refused(tmo.smooth_quant_matmul, call, "b_scale", b_scale=scales(4, 1))
    for name, bad in [("zero", scales(4)), ("scale", scales(4, 3)), ("quant_bit_size", 2), ("a", x[:, :32])]:
        assert_refused(tmo.weight_only_quant_matmul, {"a": x, "b": a, "scale": scales(4)}, name, **{name: bad})
    call |= {"b": codes(2, 3, 64), "a_scale": scales(4), "b_scale": scales(2, 3), "m_list": ints([1, 3])}
    call |= dict.fromkeys(["expand_idx", "c", "alpha", "beta"])
    for name, bad in [
        ("m_list", ints([2, 3])),
        ("max_m", 2),
        ("expand_idx", ints([0, 1, 2, 4])),
        ("alpha", 2.0),
        ("b_scale", scales(3, 2)),
        ("b", codes(2, 3, 48)),
    ]:
        assert_refused(tmo.smooth_quant_group_gemm, call, name, **{name: bad})
    assert_refused(tmo.smooth_quant_group_gemm, call, "quant_flag", b=codes(288), quant_flag=[4, 6])
    assert_refused(tmo.smooth_quant_group_gemm, call, "b", b=codes(287), quant_flag=[4, 8])
    call = {"input": x, "up_fc_weight": x, "down_proj_weight": x.T, "act_mode": "relu"}
    call |= dict.fromkeys(["up_fc_bias", "down_proj_bias", "gate_up_proj_weight", "gate_up_proj_bias"])
    assert_refused(tmo.ffn, call, "down_proj_weight", down_proj_weight=x)
    assert_refused(tmo.ffn, call, "gate_up_proj_bias", gate_up_proj_bias=x[0, :4])
    call |= {"layernorm_weight": x[0], "layernorm_bias": None, "eps": 1e-5}
    assert_refused(tmo.fused_norm_residual_ffn, call, "residual_is", residual_is="output")
