"""The table of calls on which kernels must agree with their references.

A builder takes a `Draw` and a dtype, and returns keyword arguments. Only sizes, strides and values are random, so a
case compiles once.
"""

import itertools
import random
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

from tokenmill import ops
from tokenmill.formats import QUANTIZATIONS, PackedWeight, WeightFormat
from tokenmill.formats.activations import grouping

F32, F16, BF16 = DTYPES = torch.float32, torch.float16, torch.bfloat16
GUARD = 96  # exact in every dtype


class Draw(random.Random):
    """Seeded sizes and tensors. Seed 0 has no rows, 1 has one, and 2 many. Odd seeds give strided views."""

    def __init__(self, seed):
        super().__init__(seed)
        self.index, self.generator, self.guarded = seed, torch.Generator().manual_seed(seed), []

    def rows(self, many=301):
        return (0, 1, many)[self.index] if self.index < 3 else self.randint(2, 29)

    def width(self):
        return self.choice([1, 3, 15, 16, 33, 64, self.randint(17, 99), self.randint(100, 300), 257])

    def normal(self, *shape):
        return torch.randn(shape, generator=self.generator)

    def integers(self, low, high, *shape):
        return torch.randint(low, high, shape, generator=self.generator)

    def embed(self, values, fill):
        """(the values as a view, the memory around them)"""
        margin = 3 * (self.index % 2)
        shape = (*values.shape[:-1], values.shape[-1] + margin)
        memory = torch.full((torch.Size(shape).numel() + 130,), fill).to(values.dtype)
        return memory[65:-65].view(shape)[..., margin:].copy_(values), memory

    def floats(self, dtype, *shape, scale=1.0):
        """An input amid NaN, which a stray read would spread."""
        return self.embed((self.normal(*shape) * scale).to(dtype), torch.nan)[0]

    def out(self, dtype, *shape):
        """A tensor to be written, amid guard values."""
        view, memory = self.embed(self.normal(*shape).to(dtype), GUARD)
        self.guarded.append((view, memory))
        return view

    def guards_are_intact(self):
        for view, memory in self.guarded:
            rest = memory.float().clone()
            rest.as_strided(view.shape, view.stride(), view.storage_offset()).fill_(GUARD)
            if not (rest == GUARD).all():
                return False
        return True


def coded_weight(g, format, rows, width):
    """A weight of random codes, and the float64 matrix that they stand for."""
    size = grouping(width, format.group)[1]
    low = -128 if format.bits == 8 else 0
    codes = g.integers(low, low + 2**format.bits, rows, width)
    scales, minimums = (
        (g.normal(rows, -(-width // size)) * width**-0.5 * unit).to(format.dtype) for unit in (2.0**-format.bits, 1)
    )
    weight = PackedWeight.zeros(format, (rows, width))
    weight.set_codes(codes, scales, minimums if format.minimum else None)
    group = torch.arange(width) // size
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


def activate(g, dtype, activation, gated=False, slope=None):
    rows, width = g.rows(), g.width()
    x, times = g.floats(dtype, rows, 2 * width, scale=3).chunk(2, -1)
    return {
        "x": x,
        "activation": activation,
        "times": times if gated else None,
        "slope": slope,
        "out": g.out(dtype, rows, width),
    }


def hadamard(g, dtype, order, runs):
    block = order * g.choice(runs)
    x = g.out(dtype, g.rows(40), block * g.randint(1, 3))
    return {"x": x, "block": block, "out": x}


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
    return ops.pack_experts((g.normal(*shape) * shape[2] ** -0.5).to(dtype), quant)


def grouped_linear(g, dtype, quant):
    count, rows, columns, width = g.randint(1, 6), g.rows(700), g.width(), g.width()
    call = {name: _experts(g, dtype, quant, count, columns, width) for name in ("weight", "gate")}
    call |= {name: g.floats(dtype, count, columns) for name in ("bias", "gate_bias")}
    call["offsets"] = g.integers(0, rows + 1, count + 1).sort().values
    return call | {"x": g.floats(dtype, rows, width), "activation": "silu", "out": g.out(dtype, rows, columns)}


def combine_experts(g, dtype):
    tokens, top_k, width = g.rows(), g.randint(1, 6), g.width()
    rows = torch.randperm(tokens * top_k, generator=g.generator).view(tokens, top_k)
    results, offsets = g.floats(dtype, tokens * top_k, width), g.integers(0, tokens * top_k + 1, 3).sort().values
    results[: offsets[0]] = results[offsets[-1] :] = torch.nan
    stream = g.out(dtype, tokens, width)
    call = {"results": results, "weights": g.floats(F32, tokens, top_k), "rows": rows, "offsets": offsets}
    return call | {"residual": stream, "out": stream}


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


def quantize(g, dtype, to):
    rows, width = g.rows(), g.width()
    x, scale = g.floats(dtype, rows, width), g.floats(dtype, width, scale=150)
    return {"x": x, "scale": scale, "dtype": to, "out": g.out(to, rows, width)}


def quantize_rows(g, dtype, group, smooth=False):
    x = g.floats(dtype, g.rows(), g.width())
    return {"x": x, "group": group, "smooth": g.floats(dtype, x.shape[1]) if smooth else None}


def _rotation(g, dtype, tokens, interleaved):
    """(head size, arguments). The tables are arbitrary, so that a wrong column shows."""
    width = 2 * g.randint(1, 50)
    tables = {"cos": g.floats(F32, 9, width), "sin": g.floats(F32, 9, width)}
    return width + g.choice([0, 5]), tables | {"positions": g.integers(0, 9, tokens), "interleaved": interleaved}


def rope(g, dtype, interleaved):
    tokens = g.rows()
    size, rotation = _rotation(g, dtype, tokens, interleaved)
    return {"x": g.out(dtype, tokens, g.randint(1, 5), size)} | rotation


def write_kv(g, dtype, tokens=None, size=None, values=True):
    tokens, size, value_size = g.rows() if tokens is None else tokens, size or g.width(), g.width()
    heads, page_size = g.randint(1, 3), g.choice([1, 3, 16])
    pages = tokens // page_size + 2
    slots = torch.tensor(g.sample(range(-2, pages * page_size), tokens), dtype=torch.int32)
    shapes = (pages, heads, page_size, size), (pages, heads, size, page_size)
    return {
        "k": g.floats(dtype, tokens, heads, size),
        "v": g.floats(dtype, tokens, heads, value_size) if values else None,
        "k_cache": g.out(dtype, *shapes[0]) if g.index % 4 < 2 else g.out(dtype, *shapes[1]).mT,
        "v_cache": g.out(dtype, pages, heads, page_size, value_size) if values else None,
        "slots": slots,
    }


def rope_write_kv(g, dtype, interleaved):
    tokens = g.rows()
    size, rotation = _rotation(g, dtype, tokens, interleaved)
    return {"q": g.out(dtype, tokens, g.randint(1, 5), size)} | rotation | write_kv(g, dtype, tokens, size)


def paged(keys, values, queries, page_size, in_place=False, unused=torch.nan):
    """The cache arguments for each sequence's keys and values [length, heads, size], in pages of falling number."""
    counts = [-(-len(k) // page_size) for k in keys]
    table, free = torch.full((len(keys), max(counts) + 1), 2**30, dtype=torch.int32), sum(counts) + 1
    caches = [x[0].new_full((free, x[0].shape[1], page_size, x[0].shape[2]), unused) for x in (keys, values)]
    if in_place:
        caches[0] = caches[0].mT.contiguous().mT
    for row, count, *pair in zip(table, counts, keys, values, strict=True):
        row[:count], free = torch.arange(free - 1, free - 1 - count, -1), free - count
        at = torch.arange(len(pair[0]))
        for cache, x in zip(caches, pair, strict=True):
            cache[row[at // page_size], :, at % page_size] = x
    return {
        "k_cache": caches[0],
        "v_cache": caches[1],
        "page_table": table,
        "query_starts": torch.tensor([0, *itertools.accumulate(queries)], dtype=torch.int32),
        "kv_lengths": torch.tensor([len(k) for k in keys], dtype=torch.int32),
    }


def attention(g, dtype, in_place=False, long=False, windowed=False, causal=True, biased=False):
    kv_heads, size = g.randint(1, 3), g.choice([1, 7, 24, 64, 72])
    if in_place:  # the group sets the height of a tile, which is a constant
        group, page_size, value_size = 3, g.choice([16, 48]), g.choice([16, 80])
    else:
        group, page_size, value_size = g.randint(1, 7), g.choice([1, 3, 16]), g.choice([5, 24, 65])
    queries = [g.rows(many=3 if long else 150)] + [g.choice([0, 1, 1, 2, 4]) for _ in range(g.index % 5)]
    lengths = [max(n + g.choice([900, 2049] if long else [-1, 0, 5, 127, 128, 300]), 0) for n in queries]
    keys, values = ([g.normal(n, kv_heads, s).to(dtype) for n in lengths] for s in (size, value_size))
    shape = sum(queries), kv_heads * group
    return paged(keys, values, queries, page_size, in_place) | {
        "q": g.floats(dtype, *shape, size),
        "causal": causal,
        "scale": g.choice([None, 0.2]),
        "window": g.choice([1, 17, 130, 700]) if windowed else None,
        "softcap": 2.5 if biased else None,
        "alibi_slopes": g.normal(shape[1]).abs() / 20 if biased else None,
        "out": g.out(dtype, *shape, value_size),
        "lse_out": g.out(F32, *shape),
    }


def merge_attention(g, dtype):
    shape, call = (g.rows(), g.randint(1, 5), g.width()), {}
    for side in ("first", "second"):
        lse, empty = g.floats(F32, *shape[:2], scale=4), g.normal(*shape[:2]) > 0.7
        call[side] = g.floats(dtype, *shape).masked_fill_(empty[..., None], torch.nan)
        call[f"{side}_lse"] = lse.masked_fill_(empty, -torch.inf)
    return call | {"out": g.out(dtype, *shape), "lse_out": g.out(F32, *shape[:2])}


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


class Case(NamedTuple):
    operator: str
    label: str
    build: Callable
    core: bool = False  # the core cases reach every kernel, and every tile of the product

    def __str__(self):
        return f"{self.operator}-{self.label}"


FORMATS = {
    "4bit-128-min": WeightFormat(F16, 4, 128, True),
    "5bit-32-min": WeightFormat(F32, 5, 32, True),
    "5bit-64": WeightFormat(F16, 5, 64),
    "6bit-16": WeightFormat(F32, 6, 16),
    "8bit-16-min": WeightFormat(BF16, 8, 16, True),
}
_GATED = "bias", "gate", "gate_bias", "residual"

CASES = [
    *(Case("pack_weight", quant, partial(pack_weight, quant=quant), True) for quant in QUANTIZATIONS),
    Case("linear", "packed", linear, True),
    Case("linear", "plain", partial(linear, kind="plain", activation="silu", extras=_GATED)),
    *(
        Case("linear", name, partial(linear, activation=name, extras=["bias"]))
        for name in ("relu", "silu", "gelu", "gelu_tanh", "quick_gelu")
    ),
    *(
        Case("linear", f"{quant}-gated", partial(linear, kind=quant, activation="silu", extras=_GATED), True)
        for quant in QUANTIZATIONS
    ),
    *(
        Case("linear", f"{quant}-quantized-input", partial(linear, kind=quant, extras=["quantized", "accumulate"]))
        for quant in QUANTIZATIONS
    ),
    *(Case("linear", name, partial(linear, kind=f), f.bits in (5, 6) and f.group < 64) for name, f in FORMATS.items()),
    *(
        Case("embedding", str(name), partial(embedding, kind=FORMATS.get(name, name)), name in ("plain", None, "q4_0"))
        for name in ("plain", None, *QUANTIZATIONS, *FORMATS)
    ),
    Case("rms_norm", "bare", norm),
    Case("rms_norm", "fused", partial(norm, fused=True), True),
    *(Case("rms_norm", f"group-{n}", partial(norm, fused=True, quantize=n), n == 16) for n in (16, 64, "row")),
    Case("layer_norm", "bare", norm),
    Case("layer_norm", "static", partial(norm, quantize="static")),
    Case("layer_norm", "row", partial(norm, fused=True, quantize="row")),
    Case("layer_norm", "fused", partial(norm, fused=True), True),
    *(Case("activate", name, partial(activate, activation=name)) for name in ("relu", "gelu_tanh", "quick_gelu")),
    Case("activate", "swish", partial(activate, activation="silu", slope=0.6)),
    Case("activate", "gated-gelu", partial(activate, activation="gelu", gated=True), True),
    Case("hadamard", "short", partial(hadamard, order=1, runs=[1, 2, 8])),
    Case("hadamard", "long", partial(hadamard, order=1, runs=[16, 32, 1024]), True),
    Case("hadamard", "28", partial(hadamard, order=28, runs=[16, 128]), True),
    Case("hadamard", "36", partial(hadamard, order=36, runs=[1, 4, 64])),
    Case("route", "softmax", route),
    Case("route", "masked", partial(route, masked=True, normalize="all")),
    Case("route", "sigmoid", partial(route, scoring="sigmoid", biased=True, normalize="chosen"), True),
    Case("sort_by_expert", "bare", sort_by_expert, True),
    *(
        Case("grouped_linear", str(quant), partial(grouped_linear, quant=quant), quant == "q4_0")
        for quant in (None, *QUANTIZATIONS)
    ),
    Case("combine_experts", "range", combine_experts, True),
    Case("fused_moe", "range", fused_moe),
    Case("quantize", "int8", partial(quantize, to=torch.int8), True),
    Case("quantize", "fp8", partial(quantize, to=torch.float8_e4m3fn), True),
    *(Case("quantize_rows", f"group-{n}", partial(quantize_rows, group=n)) for n in (16, 32, 128)),
    Case("quantize_rows", "smoothed", partial(quantize_rows, group="row", smooth=True), True),
    Case("rope", "halves", partial(rope, interleaved=False)),
    Case("rope", "pairs", partial(rope, interleaved=True), True),
    Case("write_kv", "both", write_kv),
    Case("write_kv", "keys", partial(write_kv, values=False)),
    Case("rope_write_kv", "halves", partial(rope_write_kv, interleaved=False), True),
    Case("rope_write_kv", "pairs", partial(rope_write_kv, interleaved=True)),
    *(
        Case("paged_attention", f"{layout}-{name}", partial(attention, in_place=in_place, **options), in_place and core)
        for layout, in_place in (("standard", False), ("in-place", True))
        for name, core, options in (
            ("causal", True, {}),
            ("long", True, {"long": True}),
            ("window", True, {"windowed": True}),
            ("long-window", True, {"long": True, "windowed": True}),
            ("non-causal", True, {"causal": False}),
            ("non-causal-window", True, {"causal": False, "windowed": True}),
            ("softcap-alibi", False, {"biased": True}),
            ("non-causal-softcap-alibi", False, {"biased": True, "causal": False, "windowed": True}),
        )
    ),
    Case("merge_attention", "some-empty", merge_attention, True),
    Case("sample", "bare", sample),
    Case("sample", "filtered", partial(sample, filtered=True), True),
    Case("token_logprobs", "bare", token_logprobs, True),
]
