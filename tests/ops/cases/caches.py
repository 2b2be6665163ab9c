"""Rotation, and writing, reading and copying caches."""

import math
from functools import partial

import torch

from tokenmill import ops

from .draw import F32, Case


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


def quantized_cache(g, shape, kind="int8", nibbles=None, spread="token", static=False, by_channel=False):
    """`spread` says what shares a scale: a "token", a "channel", a "position" of all pages, or so many channels."""
    stored = [n // 2 if dim - 4 == nibbles else n for dim, n in enumerate(shape)]
    codes, memory = g.codes(kind, *stored[:2], *(stored[:1:-1] if by_channel else stored[2:]))
    g.guarded.append((codes, memory))
    pages, heads, rows, size = shape
    named = {"token": (pages, heads, rows, 1), "channel": (1, heads, 1, size), "position": (1, heads, rows, 1)}
    scales = g.out(F32, *(named.get(spread) or (pages, heads, rows, size // spread)))
    scales.abs_().add_(0.5).div_(5 if nibbles else 70)
    return ops.QuantizedTensor(codes.mT if by_channel else codes, scales, nibbles=nibbles, static=static)


def _quantized_destination(g, tokens, heads, size, keys, values):
    page_size = g.choice([2, 6, 16])
    shape = tokens // page_size + 2, heads, page_size, size
    slots = torch.tensor(g.sample(range(-2, shape[0] * page_size), tokens), dtype=torch.int32)
    return quantized_cache(g, shape, by_channel=g.index % 4 > 1, **keys), quantized_cache(g, shape, **values), slots


def _size_for(g, *formats):
    groups = [format["spread"] for format in formats if isinstance(format.get("spread"), int)]
    return 2 * math.lcm(*groups) * g.randint(1, 3) if groups else 2 * g.width()


def write_quantized(g, dtype, keys, values):
    shape = g.rows(), g.randint(1, 3), _size_for(g, keys, values)
    destination = zip(("k_cache", "v_cache", "slots"), _quantized_destination(g, *shape, keys, values), strict=True)
    return {"k": g.floats(dtype, *shape), "v": g.floats(dtype, *shape)} | dict(destination)


def read_cache(g, dtype, **format):
    shape = g.randint(1, 5), g.randint(1, 3), g.choice([2, 6, 16]), _size_for(g, format)
    cache = quantized_cache(g, shape, by_channel=g.index % 4 > 1, **format) if format else g.floats(dtype, *shape)
    slots = g.integers(-2, shape[0] * shape[2], g.rows())
    return {"cache": cache, "slots": slots, "out": g.out(dtype, len(slots), shape[1], shape[3])}


def _tables(g, call):
    tables = {name: g.floats(F32, 3, *call[name].shape) for name in ("cos", "sin")}
    return call | tables | {"tables": g.integers(0, 3, len(call["positions"]))}


def normed_rope_write_kv(g, dtype, last):
    """The second destination is quantised, and sequences have tables of their own."""
    tokens = g.rows()
    size, rotation = _rotation(g, dtype, tokens, False)
    size += size % 2 + 2
    call = {"q": g.out(dtype, tokens, 2, size)} | _tables(g, rotation) | write_kv(g, dtype, tokens, size, values=False)
    call |= {name: ops.Norm(g.floats(dtype, size), eps=0.01, centered=last) for name in ("q_norm", "k_norm")}
    k_cache, _, slots = _quantized_destination(g, *call["k"].shape, {"nibbles": -1}, {})
    return call | {"norm_last": last, "also": (k_cache, None, slots)}


def normed_rope(g, dtype):
    call = rope(g, dtype, True)
    return call | {"norm": ops.Norm(g.floats(dtype, call["x"].shape[2])), "norm_last": True}


def copy_pages(g, dtype, between):
    pages, shape = g.rows(50) + 2, (g.randint(1, 3), g.choice([2, 16]), 2 * g.width())
    order, moved = torch.randperm(pages, generator=g.generator), g.rows(50) % pages

    def caches():
        return [g.out(dtype, pages, *shape).mT, quantized_cache(g, (pages, *shape), nibbles=-2)]

    sources = order[moved:][g.integers(0, pages - moved, moved)]
    return {"caches": caches(), "sources": sources, "targets": order[:moved], "into": caches() if between else None}


_STATIC = {"spread": "channel", "static": True}
FORMATS = {  # of keys and of values
    "int8": ({}, {}),
    "int8-static": (_STATIC, {"spread": "position", "static": True}),
    "int4": ({"nibbles": -1, "spread": 16}, {"nibbles": -2, "spread": 6}),
    "int4-static": (_STATIC | {"nibbles": -1}, _STATIC | {"nibbles": -2}),
    "fp8": ({"kind": "fp8"}, _STATIC | {"kind": "fp8"}),
}

CASES = [
    Case("rope", "halves", partial(rope, interleaved=False)),
    Case("rope", "pairs", partial(rope, interleaved=True), True),
    Case("rope", "normed", normed_rope),
    Case("write_kv", "both", write_kv),
    Case("write_kv", "keys", partial(write_kv, values=False)),
    Case("rope_write_kv", "halves", partial(rope_write_kv, interleaved=False), True),
    Case("rope_write_kv", "pairs", partial(rope_write_kv, interleaved=True)),
    Case("rope", "tables", lambda g, dtype: _tables(g, rope(g, dtype, True))),
    Case("rope_write_kv", "norm-first", partial(normed_rope_write_kv, last=False)),
    Case("rope_write_kv", "norm-last", partial(normed_rope_write_kv, last=True)),
    *(
        Case("write_kv", name, partial(write_quantized, keys=k, values=v), name == "int4")
        for name, (k, v) in FORMATS.items()
    ),
    Case("read_cache", "floats", read_cache),
    *(
        Case("read_cache", f"{name}-keys", partial(read_cache, **{"kind": "int8"} | k))
        for name, (k, _) in FORMATS.items()
    ),
    Case("read_cache", "int4-values", partial(read_cache, **FORMATS["int4"][1]), True),
    Case("copy_pages", "within", partial(copy_pages, between=False), True),
    Case("copy_pages", "between", partial(copy_pages, between=True)),
]
