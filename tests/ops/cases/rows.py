"""Operators that work a row at a time."""

from functools import partial

import torch

from tokenmill import ops

from .draw import F32, Case


def norm(g, dtype, fused=False, quantize=None):
    shape = g.rows(), g.width() + 2
    call = {"x": g.floats(dtype, *shape), "eps": g.choice([1e-6, 0.1]), "quantize": quantize}
    if fused:
        stream = g.out(dtype, *shape)
        call |= {name: g.floats(dtype, shape[1]) for name in ("weight", "shift", "bias")}
        call |= {"residual": stream, "sum_out": stream}
    if quantize in ("static", "row"):
        call["smooth"] = g.floats(dtype, shape[1], scale=40)
    return call if quantize else call | {"out": g.out(dtype, *shape)}


def activate(g, dtype, activation, gated=False, slope=None, by_row=False, scale=3):
    rows, width = g.rows(), g.width()
    x, times = g.floats(dtype, rows, 2 * width, scale=scale).chunk(2, -1)
    return {
        "x": x,
        "activation": activation,
        "times": times[:, :1] if by_row else times if gated else None,
        "slope": slope,
        "out": g.out(dtype, rows, width),
    }


def hadamard(g, dtype, order, runs):
    block = order * g.choice(runs)
    x = g.out(dtype, g.rows(40), block * g.randint(1, 3))
    return {"x": x, "block": block, "out": x}


def quantize(g, dtype, to):
    rows, width = g.rows(), g.width()
    x, scale = g.floats(dtype, rows, width), g.floats(dtype, width, scale=150)
    return {"x": x, "scale": scale, "dtype": to, "out": g.out(to, rows, width)}


def quantize_rows(g, dtype, group, smooth=False):
    x = g.floats(dtype, g.rows(), g.width())
    return {"x": x, "group": group, "smooth": g.floats(dtype, x.shape[1]) if smooth else None}


def sample(g, dtype, filtered=False):
    rows, vocabulary = g.rows(many=60), g.choice([g.width(), 5003])

    def each(*choices):
        return torch.tensor(choices)[g.integers(0, len(choices), rows)]

    logits = g.floats(dtype, rows, vocabulary, scale=3)
    if g.index % 3 == 0:
        logits.round_()  # many ties
    logits.masked_fill_(g.normal(rows, vocabulary) > 1.5, g.choice([-torch.inf, torch.nan]))
    call = {"logits": logits, "temperature": each(0, 0.7, 1, 5), "out": g.out(torch.int64, rows)}
    call |= {"seeds": g.integers(-(2**62), 2**62, rows), "positions": g.integers(0, 9999, rows)}
    if filtered:
        seen = g.integers(0, min(vocabulary, 20), rows, 30), g.integers(0, 9, rows), g.integers(9, 31, rows)
        call |= {"top_k": each(0, 1, 7, 50, 10**6), "top_p": each(0, 0.31, 0.93, 1), "min_p": each(0, 0, 0.05, 1)}
        call["penalties"] = ops.Penalties(*seen, each(0.5, 1, 2), each(-4, 0, 0.5), each(-1, 0, 0.25))
    return call


def token_logprobs(g, dtype):
    rows, vocabulary = g.rows(), g.width()
    logits = g.floats(dtype, rows, vocabulary, scale=9)
    return {"logits": logits, "tokens": g.integers(0, vocabulary, rows), "out": g.out(F32, rows)}


def quantize_groups(g, dtype, codes, group):
    width = 2 * group * g.randint(1, 7) if group else 2 * g.width()
    return {"x": g.floats(dtype, g.rows(), 2, width), "group": group, "codes": codes}


def dequantize(g, dtype, kind, group=None):
    rows, groups = g.rows(), g.randint(2, 9)
    width = 2 * group * groups if group else 2 * g.width()
    x = g.quantized(kind, 2, rows, width, groups=width // group if group else 1, dtype=dtype)
    return {"x": x, "out": g.out(dtype, 2, rows, width)}


def _table(g, dtype, *shape):
    return g.codes("int8", *shape)[0] if dtype == torch.int8 else g.floats(dtype, *shape)


def get_rows(g, dtype, codes=False):
    lead, rows, count, width = (2, 3)[: g.index % 3], g.width(), g.rows(), g.width()
    source, out = _table(g, torch.int8 if codes else dtype, *lead, rows, width), torch.int8 if codes else F32
    return {"source": source, "indices": g.integers(0, rows, *lead, count), "out": g.out(out, *lead, count, width)}


def get_packed_rows(g, dtype):
    source = ops.pack_experts(g.normal(3, g.width(), g.width()), "q8_0")
    return {"source": source, "indices": g.integers(0, source.shape[1], 3, g.rows()), "dtype": dtype}


def set_rows(g, dtype):
    count, width = g.rows(), g.width()
    indices = g.normal(2, 1, count + 3).argsort()[..., :count]
    return {
        "target": g.out(dtype, 4, 3, count + 3, width),
        "source": g.floats(F32, 4, 3, count, width),
        "indices": indices,
    }


def into_view(g, dtype):
    rows, width = g.rows(), g.choice([g.width(), 17000 if g.index > 2 else 5])
    strides, offset = ((width + 2) * (rows + 1), width + 2), g.randint(0, 5)
    call = {"target": g.out(dtype, 2 * strides[0] + 5), "source": g.floats(dtype, 2, rows, width)}
    return call | {"strides": strides, "offset": offset, "in_place": g.index % 4 < 2}


CASES = [
    Case("rms_norm", "bare", norm),
    Case("rms_norm", "fused", partial(norm, fused=True), True),
    *(Case("rms_norm", f"group-{n}", partial(norm, fused=True, quantize=n), n == 16) for n in (16, 64, "row")),
    Case("layer_norm", "bare", norm),
    Case("layer_norm", "static", partial(norm, quantize="static")),
    Case("layer_norm", "row", partial(norm, fused=True, quantize="row")),
    Case("layer_norm", "fused", partial(norm, fused=True), True),
    *(Case("activate", name, partial(activate, activation=name)) for name in ("relu", "gelu_tanh", "quick_gelu")),
    *(Case("activate", name, partial(activate, activation=name)) for name in ("sigmoid", "tanh", "relu2")),
    Case("activate", "swiglu_oai", partial(activate, activation="swiglu_oai", gated=True, scale=8)),
    Case("activate", "hardtanh-by-row", partial(activate, activation="hardtanh", by_row=True)),
    Case("activate", "softplus-by-row", partial(activate, activation="softplus", by_row=True)),
    Case("activate", "swish", partial(activate, activation="silu", slope=0.6)),
    Case("activate", "gated-gelu", partial(activate, activation="gelu", gated=True), True),
    Case("hadamard", "short", partial(hadamard, order=1, runs=[1, 2, 8])),
    Case("hadamard", "long", partial(hadamard, order=1, runs=[16, 32, 1024]), True),
    Case("hadamard", "28", partial(hadamard, order=28, runs=[16, 128]), True),
    Case("hadamard", "36", partial(hadamard, order=36, runs=[1, 4, 64])),
    Case("quantize", "int8", partial(quantize, to=torch.int8), True),
    Case("quantize", "fp8", partial(quantize, to=torch.float8_e4m3fn), True),
    *(Case("quantize_rows", f"group-{n}", partial(quantize_rows, group=n)) for n in (16, 32, 128)),
    Case("quantize_rows", "smoothed", partial(quantize_rows, group="row", smooth=True), True),
    Case("sample", "bare", sample),
    Case("sample", "filtered", partial(sample, filtered=True), True),
    Case("token_logprobs", "bare", token_logprobs, True),
    Case("quantize_groups", "int8", partial(quantize_groups, codes="int8", group=None)),
    Case("quantize_groups", "int4-16", partial(quantize_groups, codes="int4", group=16), True),
    Case("quantize_groups", "fp8-5", partial(quantize_groups, codes="fp8", group=5)),
    Case("dequantize", "int8", partial(dequantize, kind="int8")),
    Case("dequantize", "int4-3", partial(dequantize, kind="int4", group=3), True),
    Case("dequantize", "fp8-32", partial(dequantize, kind="fp8", group=32)),
    Case("get_rows", "floats", get_rows, True),
    Case("get_rows", "codes", partial(get_rows, codes=True)),
    Case("get_rows", "q8_0", get_packed_rows),
    Case("set_rows", "broadcast", set_rows, True),
    Case("set", "strided", into_view, True),
    Case("acc", "strided", into_view, True),
]
