import pytest
import torch

import tokenmill.compat.torch_mlu_ops as tmo

from .oracles import (
    ACTIVATIONS,
    assert_close,
    assert_codes,
    assert_refused,
    dynamic,
    floats,
    gated,
    ints,
    layer_norm,
    rounded,
    scales,
)

NORMS = pytest.mark.parametrize(("norm", "centered"), [(tmo.fused_layer_norm, True), (tmo.fused_rms_norm, False)])


@pytest.mark.parametrize(
    ("mode", "is_gated"), [("silu", True), ("gelu", False), ("quick_gelu", False), ("swish", True)]
)
def test_active(dtype, mode, is_gated):
    x, act = floats(dtype, 2, 3, 38), ACTIVATIONS.get(mode, lambda x: x * torch.sigmoid(0.3 * x))
    result = tmo.active(x, mode, is_gated, 0.3 if mode == "swish" else 1.0)
    assert_close(result, gated(x.double(), act) if is_gated else act(x.double()), dtype)
    assert tmo.active(x[:0], mode, is_gated).shape == (0, *result.shape[1:])


def norm_case(dtype, width, centered):
    x, residual = floats(dtype, 2, 5, width)[:, 1:4], floats(dtype, 2, 3, width)
    gamma, beta, bias = floats(dtype, 3, width)
    h = x.double() + bias.double() + residual.double()
    return (x, residual, gamma, beta, bias, 1e-3), h, layer_norm(h, gamma, beta, 1e-3, centered)


@NORMS
def test_norm_fills_out_of_any_strides(dtype, norm, centered):
    arguments, h, y = norm_case(dtype, 37, centered)
    for out in (None, floats(dtype, 2, 3, 37), floats(dtype, 3, 2, 37).transpose(0, 1), arguments[0]):
        result, sums = norm(*arguments, True, out=out)
        assert out is None or result is out
        assert_close(result, y, dtype)
        assert_close(sums, h, dtype)


def test_norm_returns_one_result_bare(dtype):
    x = floats(dtype, 3, 37)
    expected = layer_norm(x, torch.ones(1), torch.zeros(1), 1e-5, False)
    assert_close(tmo.fused_rms_norm(x, None, None, None, None, 1e-5, False), expected, dtype)


def test_norm_quantises_statically(dtype):
    (arguments, _, y), scale = norm_case(dtype, 37, False), scales(37, unit=60)
    result = tmo.fused_rms_norm(*arguments, False, scale)
    assert result.dtype == torch.int8
    assert_codes(result, rounded(y * scale))


@pytest.mark.parametrize("width", [37, 64])
def test_norm_quantises_dynamically(dtype, width):
    (arguments, h, y), smooth = norm_case(dtype, width, True), scales(width)
    expected, expected_scales = dynamic(y * smooth)
    for out in (None, torch.empty(2, 3, width, dtype=torch.int8)):
        result, sums, scale = tmo.fused_layer_norm(*arguments, True, smooth, out, True)
        assert result is out or (out is None and result.is_contiguous() and scale.is_contiguous())
        assert_codes(result, expected)
        assert_close(sums, h, dtype)
        assert_close(scale, expected_scales[..., 0], torch.float32)


def test_quantize_rounds_half_to_even_and_saturates(dtype):
    x = torch.tensor([[0.25, 0.75, 1.25, -100, 100]], dtype=dtype)
    assert tmo.quantize(x, torch.full((5,), 2.0)).tolist() == [[0, 2, 2, -128, 127]]


@pytest.mark.parametrize("runs", [None, [2, 0, 4]])
def test_per_token_smooth_quantize(dtype, runs):
    x, smooth = floats(dtype, 2, 3, 37), scales(37) if runs is None else scales(3, 37)
    x[0, 1] = 0
    by_row = smooth if runs is None else smooth.repeat_interleave(ints(runs), 0).view(x.shape)
    result, scale = tmo.per_token_smooth_quantize(x, smooth, None, runs and ints(runs))
    expected, expected_scales = dynamic(x.double() * by_row)
    assert_codes(result, expected)
    assert_close(scale, expected_scales[..., 0], torch.float32)
    assert scale[0, 1] == 0
    assert tmo.per_token_smooth_quantize(x[:0], smooth, None, runs and ints([0] * 3))[1].shape == (0, 3)


def test_bad_arguments():
    x = floats(torch.float16, 4, 6)
    active = {"input": x, "act_mode": "gelu", "is_gated": True}
    assert_refused(tmo.active, active, "act_mode", act_mode="tanh")
    assert_refused(tmo.active, active, "active_coef", active_coef=2.0)
    assert_refused(tmo.active, active, "input", input=x[:, :5])
    norm = dict.fromkeys(["residual", "gamma", "beta", "bias"]) | {
        "x": x,
        "eps": 1e-5,
        "store_output_before_norm": True,
    }
    assert_refused(tmo.fused_rms_norm, norm, "quant_scale", dynamic_quant=True)
    assert_refused(tmo.fused_rms_norm, norm, "quant_scale", quant_scale=scales(5))
    assert_refused(tmo.fused_layer_norm, norm, "gamma", gamma=x[0, :5], out=x)
    assert_refused(tmo.fused_layer_norm, norm, "out", quant_scale=scales(6), out=x)
    assert_refused(tmo.quantize, {"x": x, "scale": scales(6)}, "zero", zero=scales(6))
    smoothed = {"x": x, "smooth": scales(2, 6)}
    assert_refused(tmo.per_token_smooth_quantize, smoothed, "smooth")
    assert_refused(tmo.per_token_smooth_quantize, smoothed, "token_count", token_count=ints([3, 2]))
