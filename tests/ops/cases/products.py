"""Weights and matrix products."""

from functools import partial

import torch

from tokenmill import ops
from tokenmill.formats import MXFP4, NVFP4, QUANTIZATIONS, PackedWeight, WeightFormat
from tokenmill.formats.activations import grouping

from .draw import BF16, F16, F32, Case


def in_blocks(g, format, scales):
    """Super-block scales and sub-scales [rows, groups, 2] whose products are about as large as `scales`."""
    low, high = {"uint4": (0, 16), "int6": (-32, 32)}.get(format.sub_scale, (-128, 128))
    sub_scales = g.integers(low, high, *scales.shape).float()
    if format.sub_scale == "e4m3":
        sub_scales = (sub_scales**3 / high**2).to(torch.float8_e4m3fn)
    first = torch.arange(scales.shape[1]) // format.groups_per_block * format.groups_per_block
    return torch.stack([scales[:, first] / (high // 2), sub_scales.to(scales.dtype)], 2)


def coded_weight(g, format, rows, width):
    """A weight of random codes, and the float64 matrix that they stand for."""
    size = grouping(width, format.group)[1]
    low = -128 if format.bits == 8 else 0
    codes = g.integers(low, low + 2**format.bits, rows, width)
    step = format.divisor / max(format.table, default=2**format.bits)
    scales, minimums = (g.normal(rows, -(-width // size)) * width**-0.5 * unit for unit in (step, 1))
    if format == MXFP4:
        scales = scales.abs().log2().round().exp2()
    else:
        scales, minimums = (values.to(format.dtype) for values in (scales, minimums))
    weight = PackedWeight.zeros(format, (rows, width))
    if format.block:
        stored = [in_blocks(g, format, values) for values in (scales, minimums)]
        scales, minimums = (factors.double().prod(2) for factors in stored)
    else:
        stored = scales, minimums
    weight.set_codes(codes, *stored[: 1 + format.minimum])
    group = torch.arange(width) // size
    if format.table:
        return weight, torch.tensor(format.table)[codes] * scales.double()[:, group] / format.divisor
    if format.minimum:
        return weight, codes * scales.double()[:, group] + minimums.double()[:, group]
    return weight, (codes - (0 if format.bits == 8 else 2 ** (format.bits - 1))) * scales.double()[:, group]


def make_weight(g, dtype, kind, rows, width):
    """`kind` is "plain", what `pack_weight` takes as `quant`, or a `WeightFormat`."""
    if isinstance(kind, WeightFormat):
        return coded_weight(g, kind, rows, width)[0]
    values = g.floats(dtype, rows, width, scale=width**-0.5)
    with ops.use_reference():
        return values if kind == "plain" else ops.pack_weight(values, kind)


def pack_weight(g, dtype, quant):
    return {"weight": g.floats(dtype, g.rows() + 1, g.width()), "quant": quant}


def linear(g, dtype, kind=None, activation=None, extras=()):
    lead, depth, columns = (g.rows(), 2)[: 1 + (g.index == 5)], g.width(), g.width()
    x, weight = g.floats(dtype, *lead, depth), make_weight(g, dtype, kind, columns, depth)
    with ops.use_reference():
        x = ops.quantize_rows(x, weight.group) if "quantized" in extras else x
    options = {
        "bias": g.floats(dtype, columns),
        "gate": make_weight(g, dtype, kind, columns, depth),
        "gate_bias": g.floats(dtype, columns),
        "residual": g.floats(dtype, *lead, columns),
    }
    call = {"x": x, "weight": weight, "activation": activation, "out": g.out(dtype, *lead, columns)}
    if "accumulate" in extras:
        call["residual"] = call["out"]
    return call | {name: value for name, value in options.items() if name in extras}


def embedding(g, dtype, kind):
    rows, vocabulary, width = g.rows(), g.width(), g.width()
    ids = g.integers(0, vocabulary, rows, 2).to(torch.int32 if kind else torch.int64)
    return {"ids": ids, "weight": make_weight(g, dtype, kind, vocabulary, width), "out": g.out(dtype, rows, 2, width)}


def loose_weight(g, kind, group, *shape, transposed=False):
    """`kind` is a float dtype or a kind of code. The width must hold whole groups."""
    *lead, rows, width = shape
    if transposed and isinstance(kind, torch.dtype):
        return g.floats(kind, *lead, width, rows, scale=width**-0.5).mT
    if isinstance(kind, torch.dtype):
        return g.floats(kind, *shape, scale=width**-0.5)
    return g.quantized(kind, *shape, groups=width // group if group else 1, scale=width**-0.5)


def loose_linear(g, dtype, kind=None, group=None, inputs=None, transposed=False, packed=False, smooth=False, **options):
    rows, columns, depth = g.rows(), g.width(), group * g.randint(2, 5) if group else 2 * g.width()
    weight = loose_weight(g, kind or dtype, group, columns, depth, transposed=transposed)
    with ops.use_reference():
        weight = ops.pack_weight(weight) if packed else weight
    call = {"x": g.quantized(inputs, rows, depth) if inputs else g.floats(dtype, rows, depth), "weight": weight}
    call |= {"bias": g.floats(dtype, columns), "residual": g.floats(dtype, rows, columns), "activation": "gelu"}
    call["smooth"] = g.floats(F32, depth) if smooth else None
    return call | {"scale": 0.75, "residual_scale": -1.5, "out": g.out(dtype, rows, columns)} | options


def blocked(g, rows, width, block):
    scales = g.floats(F32, -(-rows // block[0]), -(-width // block[1]), scale=width**-0.5 / 70)
    return ops.QuantizedTensor(g.codes("fp8", rows, width)[0], scales, block=block)


def blocked_linear(g, dtype):
    rows, columns, depth = g.rows(), g.width(), g.width() + 32
    weight, gate = (blocked(g, columns, depth, (24, 32)) for _ in range(2))
    return {"x": g.floats(dtype, rows, depth), "weight": weight, "gate": gate, "out": g.out(dtype, rows, columns)}


def repack_weight(g, dtype, kind, group):
    return {"weight": loose_weight(g, kind, group, g.width(), group * g.randint(2, 5) if group else 2 * g.width())}


def repack_experts(g, dtype):
    return {"weights": loose_weight(g, "int4", 32, g.randint(1, 4), g.width(), 32 * g.randint(2, 5))}


def matmul(g, dtype, batched=True, integers=False, rows_are_inputs=True):
    batch, rows, depth, columns = (g.randint(1, 3),) * batched, g.rows(90), g.width(), g.width()
    shapes = (*batch, rows, depth), (*batch, *((depth, columns) if rows_are_inputs else (columns, depth)))
    a, b = (g.codes("int8", *shape)[0] if integers else g.floats(dtype, *shape, scale=depth**-0.25) for shape in shapes)
    out, alpha = g.out(dtype, *batch, rows, columns), 1e-4 * depth**-0.5 if integers else 0.5
    call = {"a": a, "b": b if rows_are_inputs else b.mT, "bias": g.floats(dtype, columns), "addend": out, "out": out}
    return call | {"alpha": alpha, "beta": 2.0, "activation": "silu"}


def _norm(g, dtype, width):
    return ops.Norm(g.floats(dtype, width), g.floats(dtype, width, scale=0.1), 1e-3, centered=True)


def project(g, dtype):
    """Only the first step's dtype varies, so that no later step meets an input that was rounded the other way."""
    rows, width, sizes = g.rows(), g.width() + 2, [g.width() for _ in range(3)]
    weights = [loose_weight(g, dtype, None, size, width) for size in sizes]
    call = {"x": g.floats(F32, rows, 2, width), "weights": weights, "biases": [g.floats(dtype, n) for n in sizes]}
    return call | {"norm": _norm(g, dtype, width), "norm_out": g.out(F32, rows, 2, width)}


def feed_forward(g, dtype):
    rows, width, inner = g.rows(), g.width() + 2, g.width()
    x, call = g.floats(F32, rows, width), {name: loose_weight(g, dtype, None, inner, width) for name in ("up", "gate")}
    call |= {"down": loose_weight(g, dtype, None, width, inner), "down_bias": g.floats(dtype, width), "scale": 0.5}
    return call | {"x": x, "norm": _norm(g, dtype, width), "residual": x, "out": g.out(dtype, rows, width)}


def sharded_embedding(g, dtype):
    call = embedding(g, dtype, "q8_0")
    return call | {"ids": call["ids"] * 2 - 3, "first_id": 2}


def preload(g, dtype):
    return {"weight": g.out(dtype, g.rows() * g.width()), "size": g.choice([None, 1, 100, 10**9])}


FORMATS = {
    "4bit-128-min": WeightFormat(F16, 4, 128, True),
    "5bit-32-min": WeightFormat(F32, 5, 32, True),
    "5bit-64": WeightFormat(F16, 5, 64),
    "6bit-16": WeightFormat(F32, 6, 16),
    "8bit-16-min": WeightFormat(BF16, 8, 16, True),
    "4bit-32-min-blocks": WeightFormat(F16, 4, 32, True, block=256),
    "6bit-16-blocks": WeightFormat(F16, 6, 16, block=96),
    "6bit-16-summed-blocks": WeightFormat(F16, 6, 16, block=256),
    "8bit-32-min-blocks": WeightFormat(F32, 8, 32, True, block=128, sub_scale="uint4"),
    "2bit-16-min-nibbles": WeightFormat(F16, 2, 16, True, block=256, sub_scale="uint4"),
    "3bit-16-blocks": WeightFormat(F16, 3, 16, block=256, sub_scale="int6"),
    "1bit-table": WeightFormat(F16, 1, 128, table=(-1, 1)),
    "3bit-table-blocks": WeightFormat(F16, 3, 32, block=64, table=(8, 25, 43, 0, -8, -25, -43, 0), divisor=8),
    "4bit-wide-table": WeightFormat(F16, 4, 32, table=(-127, *range(-90, 100, 14), 113)),
    "mxfp4": MXFP4,
    "nvfp4": NVFP4,
}
_CORE_FORMATS = "5bit-32-min", "6bit-16"
# The K-quants are packed by a search, and their kernels are those of FORMATS.
_ROUNDED = [quant for quant, format in QUANTIZATIONS.items() if not format.block]
_GATED = "bias", "gate", "gate_bias", "residual"

CASES = [
    *(Case("pack_weight", quant, partial(pack_weight, quant=quant), quant in _ROUNDED) for quant in QUANTIZATIONS),
    Case("linear", "packed", linear, True),
    Case("linear", "plain", partial(linear, kind="plain", activation="silu", extras=_GATED)),
    *(
        Case("linear", name, partial(linear, activation=name, extras=["bias"]))
        for name in ("relu", "silu", "gelu", "gelu_tanh", "quick_gelu")
    ),
    *(
        Case("linear", f"{quant}-gated", partial(linear, kind=quant, activation="silu", extras=_GATED), True)
        for quant in _ROUNDED
    ),
    *(
        Case("linear", f"{quant}-quantized-input", partial(linear, kind=quant, extras=["quantized", "accumulate"]))
        for quant in _ROUNDED
    ),
    *(Case("linear", name, partial(linear, kind=f), name in _CORE_FORMATS) for name, f in FORMATS.items()),
    *(
        Case("embedding", str(name), partial(embedding, kind=FORMATS.get(name, name)), name in ("plain", None, "q4_0"))
        for name in ("plain", None, *_ROUNDED, *FORMATS)
    ),
    Case("embedding", "shard", sharded_embedding),
    Case("pack_weight", "int4-32", partial(repack_weight, kind="int4", group=32)),
    Case("pack_weight", "fp8", partial(repack_weight, kind="fp8", group=None)),
    Case("pack_experts", "int4-32", repack_experts, True),
    Case("linear", "loose", loose_linear, True),
    Case("linear", "transposed", partial(loose_linear, transposed=True)),
    Case("linear", "smoothquant", partial(loose_linear, kind="int8", smooth=True)),
    Case("linear", "int8-inputs", partial(loose_linear, kind="int8", inputs="int8"), True),
    Case("linear", "w4a8", partial(loose_linear, kind="int4", group=128, inputs="int8"), True),
    Case("linear", "w4afp8", partial(loose_linear, kind="int4", inputs="fp8")),
    Case("linear", "weight-only-int8", partial(loose_linear, kind="int8", weight_only=True)),
    Case("linear", "weight-only-int4", partial(loose_linear, kind="int4", group=16, weight_only=True), True),
    Case("linear", "weight-only-packed", partial(loose_linear, kind="int4", group=64, packed=True, weight_only=True)),
    Case("linear", "weight-only-5bit-min", lambda g, t: linear(g, t, FORMATS["5bit-32-min"]) | {"weight_only": True}),
    Case("linear", "weight-only-blocks", lambda g, t: linear(g, t, FORMATS["6bit-16-blocks"]) | {"weight_only": True}),
    Case("linear", "weight-only-table", lambda g, t: linear(g, t, NVFP4) | {"weight_only": True}),
    Case("linear", "fp8-blocks", blocked_linear),
    Case("matmul", "batched", matmul, True),
    Case("matmul", "single", partial(matmul, batched=False, rows_are_inputs=False)),
    Case("matmul", "int8", partial(matmul, integers=True)),
    Case("project", "three", project),
    Case("feed_forward", "gated", feed_forward),
    Case("preload", "bare", preload, True),
]
