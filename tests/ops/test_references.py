"""The references, and the formats, against code that is not ours."""

import itertools

import gguf
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from tokenmill import ops
from tokenmill.formats import WeightFormat

from .cases import DTYPES, F32, FORMATS, Draw, coded_weight, paged


@pytest.mark.parametrize(
    ("name", "function"),
    [
        (None, lambda x: x),
        ("relu", lambda x: x.clamp(min=0)),
        ("relu2", lambda x: x.clamp(min=0) ** 2),
        ("silu", lambda x: x / (1 + (-x).exp())),
        ("gelu", lambda x: x * torch.special.ndtr(x)),
        ("gelu_tanh", lambda x: x / 2 * (1 + ((2 / torch.pi) ** 0.5 * (x + 0.044715 * x**3)).tanh())),
        ("sigmoid", lambda x: 1 / (1 + (-x).exp())),
        ("hardtanh", lambda x: x.clamp(-1, 1)),
        ("softplus", lambda x: x.exp().log1p()),
        ("tanh", lambda x: x.sinh() / x.cosh()),
        ("quick_gelu", lambda x: x / (1 + (-1.702 * x).exp())),
    ],
)
def test_linear(name, function):
    x, (weight, gate), (bias, gate_bias), residual = map(torch.randn, [(5, 9), (2, 19, 9), (2, 19), (5, 19)])
    with ops.use_reference():
        simple = ops.linear(x, ops.pack_weight(weight), bias, activation=name)
        gated = ops.linear(x, weight, bias, activation=name, gate=gate, gate_bias=gate_bias, residual=residual)
    up = functional.linear(x, weight, bias)
    torch.testing.assert_close(simple, function(up))
    torch.testing.assert_close(gated, function(functional.linear(x, gate, gate_bias)) * up + residual)


def test_the_clamped_gate():
    x, (weight, gate) = 3 * torch.randn(5, 9), torch.randn(2, 19, 9)
    gates, ups = x @ gate.T, x @ weight.T
    limited = gates.clamp(max=7)
    expected = (ups.clamp(-7, 7) + 1) * limited / (1 + (-1.702 * limited).exp())
    with ops.use_reference():
        torch.testing.assert_close(ops.activate(gates, "swiglu_oai", times=ups), expected)
        torch.testing.assert_close(
            ops.linear(x, weight, activation="swiglu_oai", gate=gate), expected, atol=1e-4, rtol=0
        )


def test_an_epsilon_joins_the_sum_that_normalises_routing_weights():
    logits = torch.randn(5, 9)
    scores = logits.sigmoid().topk(3).values
    with ops.use_reference():
        weights, _ = ops.route(logits, 3, scoring="sigmoid", normalize="chosen", eps=0.5, scale=2)
    torch.testing.assert_close(weights, 2 * scores / (scores.sum(1, keepdim=True) + 0.5))


def test_a_sink_is_a_score_without_a_value():
    (q, k, v), sinks = torch.randn(3, 1, 5, 4, 8), torch.randn(4)
    scores = torch.cat([torch.einsum("qhd,khd->qhk", q[0], k[0]), sinks[:, None].expand(5, 4, 1)], 2)
    lse = torch.empty(1, 5, 4)
    with ops.use_reference():
        result = ops.attention(q, k, v, scale=1, causal=False, sinks=sinks, lse_out=lse)
    torch.testing.assert_close(result[0], torch.einsum("qhk,khd->qhd", scores.softmax(2)[..., :-1], v[0]))
    torch.testing.assert_close(lse[0], scores.logsumexp(2))


def test_rms_norm():
    (x, residual, total), weight = torch.randn(3, 5, 37), torch.randn(37)
    with ops.use_reference():
        result = ops.rms_norm(x, weight, eps=0.1, residual=residual, sum_out=total)
    torch.testing.assert_close(result, functional.rms_norm(x + residual, (37,), weight, 0.1))
    assert torch.equal(total, x + residual)


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("window", [None, 4])
@pytest.mark.parametrize("slopes", [None, torch.linspace(0.1, 1, 6)], ids=["flat", "alibi"])
def test_attention(causal, window, slopes):
    q, k, v = torch.randn(5, 6, 8), torch.randn(13, 2, 8), torch.randn(13, 2, 7)
    bias = torch.zeros(6, 5, 13)
    for query, key in itertools.product(range(5), range(13)):
        distance = 8 + query - key
        hidden = (causal and distance < 0) or abs(distance) >= (window or 99)
        bias[:, query, key] = -torch.inf if hidden else 0 if slopes is None else -slopes * abs(distance)
    expected = functional.scaled_dot_product_attention(*(x.transpose(0, 1) for x in (q, k, v)), bias, enable_gqa=True)
    with ops.use_reference():
        result = ops.paged_attention(q, **paged([k], [v], [5], 3), causal=causal, window=window, alibi_slopes=slopes)
    torch.testing.assert_close(result, expected.transpose(0, 1))


def test_softcap_and_log_sum_exp():
    (q, k, v), lse = torch.randn(3, 6, 1, 4), torch.empty(6, 1)
    with ops.use_reference():
        result = ops.paged_attention(q, **paged([k], [v], [6], 4), causal=False, softcap=1.5, lse_out=lse)
    scores = (q[:, 0] @ k[:, 0].T / 2 / 1.5).tanh() * 1.5
    torch.testing.assert_close(result[:, 0], scores.softmax(1) @ v[:, 0])
    torch.testing.assert_close(lse[:, 0], scores.logsumexp(1))


@pytest.mark.parametrize("interleaved", [False, True])
def test_rope_is_a_complex_rotation(interleaved):
    x, positions, frequencies = torch.randn(4, 3, 10), torch.tensor([0, 6, 2, 6]), torch.rand(4)
    real, imaginary = (slice(0, 8, 2), slice(1, 8, 2)) if interleaved else (slice(0, 4), slice(4, 8))
    turned = torch.complex(x[..., real], x[..., imaginary]) * (1j * positions[:, None, None] * frequencies).exp() * 2
    expected = x.clone()
    expected[..., real], expected[..., imaginary] = turned.real, turned.imag
    tables = ops.rope_tables(torch.arange(7), frequencies, interleaved=interleaved, scale=2)
    with ops.use_reference():
        torch.testing.assert_close(ops.rope(x, *tables, positions, interleaved=interleaved), expected)


@pytest.mark.parametrize("quant", ["q8_0", "q4_0"])
def test_packing_gives_the_values_of_gguf(backend, quant):
    weight = torch.randn(37, 256) * torch.logspace(-8, 3, 37)[:, None]
    weight[0] = 0
    weight[1] = (torch.arange(256) - 128).clamp(-127, 127) / 2
    weight[1, ::32] = 127  # the scale is 1, so halves are ties
    weight[2], weight[3] = torch.tensor([1.0, -1.0]).repeat(128), torch.tensor([-1.0, 1.0]).repeat(128)
    kind = gguf.GGMLQuantizationType[quant.upper()]
    blocks = gguf.quantize(weight.numpy(), kind)
    packed = ops.pack_weight(weight, quant)
    scales = blocks.reshape(37, 8, -1)[..., :2].copy().view(np.int16)[..., 0]
    assert np.array_equal(packed.scales.mT.flatten(0, 1)[:37].view(torch.int16), scales)
    assert np.array_equal(packed.dequantize(), gguf.dequantize(blocks, kind))


@given(
    st.builds(WeightFormat, st.just(F32), *map(st.sampled_from, ([4, 5, 6, 8], [16, 32, 96, "row"], [False, True]))),
    st.integers(1, 40),
    st.integers(1, 200),
)
def test_codes_survive_packing(format, rows, width):
    weight, matrix = coded_weight(Draw(width), format, rows, width)
    assert torch.equal(weight.dequantize(torch.float64), matrix)


@given(st.sampled_from(DTYPES), st.integers(1, 34), st.integers(1, 6), st.integers(0, 3), st.booleans())
def test_floats_survive_packing_from_any_view(dtype, rows, width, margin, transposed):
    weight = torch.randn(rows + margin, width + margin).to(dtype)[margin:, margin:]
    weight = weight.T if transposed else weight
    assert torch.equal(ops.pack_weight(weight).dequantize(dtype), weight)


@pytest.mark.parametrize("format", FORMATS.values(), ids=FORMATS)
def test_coded_weights_act_as_their_matrix(format):
    weight, matrix = coded_weight(Draw(0), format, 37, 301)
    x = ops.quantize_rows(torch.randn(11, 301), weight.group)
    torch.testing.assert_close(ops.linear(x, weight), (x.dequantize(torch.float64) @ matrix.T).float())
    torch.testing.assert_close(ops.embedding(torch.arange(37, dtype=torch.int32), weight), matrix.float())
