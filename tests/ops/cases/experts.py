"""Mixtures of experts."""

from functools import partial

import torch

from tokenmill import ops
from tokenmill.formats import MXFP4, PackedExperts

from .draw import F32, Case
from .products import coded_weight, loose_weight


def route(g, dtype, biased=False, masked=False, **options):
    groups, size, rows = g.randint(1, 8), g.randint(1, 37), g.rows()
    best = g.randint(1, groups)
    call = {"logits": g.floats(dtype, rows, groups * size), "top_k": g.randint(1, min(best * size, 9)), "scale": 2.5}
    call["bias"] = g.floats(F32, groups * size, scale=0.1) if biased else None
    call["mask"] = g.integers(0, 2, rows, groups * size).to(dtype) if masked else None
    return call | {"groups": groups, "best_groups": best} | options


def sort_by_expert(g, dtype):
    count = g.randint(1, 40)
    return {"experts": g.embed(g.integers(0, count, g.rows(), g.randint(1, 6)), -1)[0], "count": count}


def _experts(g, dtype, quant, *shape):
    if quant == MXFP4:
        stack = PackedExperts.zeros(MXFP4, shape)
        for expert in range(shape[0]):
            stack[expert] = coded_weight(g, MXFP4, *shape[1:])[0]
        return stack
    return ops.pack_experts((g.normal(*shape) * shape[2] ** -0.5).to(dtype), quant)


def _offsets(g, rows, count):
    return g.integers(0, rows + 1, count + 1).sort().values


def grouped_linear(g, dtype, quant):
    count, rows, columns, width = g.randint(1, 6), g.rows(700), g.width(), g.width()
    call = {name: _experts(g, dtype, quant, count, columns, width) for name in ("weight", "gate")}
    call |= {name: g.floats(dtype, count, columns) for name in ("bias", "gate_bias")}
    call["offsets"] = _offsets(g, rows, count)
    return call | {"x": g.floats(dtype, rows, width), "activation": "silu", "out": g.out(dtype, rows, columns)}


def clamped_experts(g, dtype):
    call = grouped_linear(g, dtype, MXFP4)
    biases = {name: g.floats(dtype, *call[name].shape, scale=8) for name in ("bias", "gate_bias")}
    return call | biases | {"activation": "swiglu_oai"}


def combine_experts(g, dtype):
    tokens, top_k, width = g.rows(), g.randint(1, 6), g.width()
    rows = torch.randperm(tokens * top_k, generator=g.generator).view(tokens, top_k)
    results, offsets = g.floats(dtype, tokens * top_k, width), _offsets(g, tokens * top_k, 2)
    results[: offsets[0]] = results[offsets[-1] :] = torch.nan
    stream = g.out(dtype, tokens, width)
    call = {"results": results, "weights": g.floats(F32, tokens, top_k), "rows": rows, "offsets": offsets}
    return call | {"bias": g.floats(dtype, 2, width), "residual": stream, "out": stream}


def fused_moe(g, dtype):
    tokens, top_k, held, width, inner = g.rows(), g.randint(1, 4), g.randint(1, 5), g.width(), g.width()
    call = {name: _experts(g, dtype, None, held, inner, width) for name in ("up", "gate")}
    call |= {"down": _experts(g, dtype, None, held, width, inner), "down_bias": g.floats(dtype, held, width)}
    call |= {
        "x": g.floats(dtype, tokens, width),
        "weights": g.floats(F32, tokens, top_k),
        "out": g.out(dtype, tokens, width),
    }
    return call | {"experts": g.integers(0, held + 3, tokens, top_k), "first_expert": 2, "total_experts": held + 3}


def loose_grouped_linear(g, dtype, kind=None, group=None, inputs=None):
    count, rows, columns = g.randint(1, 6), g.rows(700), g.width()
    width = group * g.randint(2, 4) if group else 2 * g.width()
    call = {"x": g.quantized(inputs, rows, width) if inputs else g.floats(dtype, rows, width)}
    call |= {
        "weight": loose_weight(g, kind or dtype, group, count, columns, width),
        "offsets": _offsets(g, rows, count),
    }
    call |= {name: g.floats(F32, count) for name in ("scale", "residual_scale")}
    return call | {"residual": g.floats(dtype, rows, columns), "out": g.out(dtype, rows, columns)}


def weight_only_moe(g, dtype):
    call = fused_moe(g, dtype)
    codes = {name: loose_weight(g, "int8", None, *call[name].shape) for name in ("up", "gate", "down")}
    return call | codes | {"weight_only": True}


def mul_mat_id(g, dtype, quant, shared):
    tokens, top_k, count, width = g.rows(), g.randint(1, 4), g.randint(1, 5), g.width()
    call = {
        "weight": _experts(g, dtype, quant, count, g.width(), width),
        "experts": g.integers(0, count, tokens, top_k),
    }
    return call | {"x": g.floats(dtype, tokens, 1 if shared else top_k, width)}


def activate(g, dtype):
    count, rows, width = g.randint(1, 6), g.rows(), g.width()
    (x, times), biases = g.out(dtype, rows, 2 * width).chunk(2, -1), g.floats(dtype, count, 2 * width).chunk(2, -1)
    call = {"x": x, "activation": "silu", "times": times, "offsets": _offsets(g, rows, count), "out": x}
    return call | dict(zip(("bias", "times_bias"), biases, strict=True))


def quantize(g, dtype, dynamic):
    count, tokens, rows, width = g.randint(1, 6), g.randint(1, 9), g.rows(), g.width()
    call = {
        "x": g.floats(dtype, tokens, width),
        "tokens": g.integers(0, tokens, rows),
        "offsets": _offsets(g, rows, count),
    }
    factors = g.floats(F32, count, width, scale=60)
    if not dynamic:
        return call | {"scale": factors, "out": g.out(torch.int8, rows, width)}
    with ops.use_reference():
        return call | {"smooth": factors, "out": ops.quantize_rows(g.normal(rows, width))}


CASES = [
    Case("route", "softmax", route),
    Case("route", "masked", partial(route, masked=True, normalize="all")),
    Case("route", "sigmoid", partial(route, scoring="sigmoid", biased=True, normalize="chosen"), True),
    Case("route", "eps", partial(route, scoring="sigmoid", biased=True, normalize="chosen", eps=0.25)),
    Case("sort_by_expert", "bare", sort_by_expert, True),
    *(
        Case("grouped_linear", str(quant), partial(grouped_linear, quant=quant), quant == "q4_0")
        for quant in (None, "q8_0", "q4_0", "w8a8")
    ),
    Case("grouped_linear", "mxfp4-swiglu_oai", clamped_experts),
    Case("combine_experts", "range", combine_experts, True),
    Case("fused_moe", "range", fused_moe),
    Case("fused_moe", "weight-only", weight_only_moe),
    Case("grouped_linear", "loose", loose_grouped_linear),
    Case("grouped_linear", "loose-w8a8", partial(loose_grouped_linear, kind="int8", inputs="int8")),
    Case("grouped_linear", "loose-w4a8", partial(loose_grouped_linear, kind="int4", group=128, inputs="int8")),
    Case("grouped_linear", "loose-w4afp8", partial(loose_grouped_linear, kind="int4", inputs="fp8")),
    Case("mul_mat_id", "floats", partial(mul_mat_id, quant=None, shared=False)),
    Case("mul_mat_id", "q8_0-shared", partial(mul_mat_id, quant="q8_0", shared=True)),
    Case("activate", "experts", activate),
    Case("quantize", "experts", partial(quantize, dynamic=False)),
    Case("quantize_rows", "experts", partial(quantize, dynamic=True)),
]
