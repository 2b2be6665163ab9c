"""Attention."""

import itertools
from functools import partial

import torch

from .caches import FORMATS, quantized_cache
from .draw import F32, Case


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


def _sinks(g, heads):
    """Most are about as large as a row's log-sum-exp. The others take all of the softmax, or none of it."""
    extremes = torch.tensor([g.choice([0, 0, 0, 100, -100, -torch.inf]) for _ in range(heads)])
    return 3 + 2 * g.normal(heads) + extremes


def attention(
    g, dtype, in_place=False, long=False, windowed=False, causal=True, biased=False, chunked=False, sinks=False
):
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
        "chunk": g.choice([1, 24, 128, 200]) if chunked else None,
        "softcap": 2.5 if biased else None,
        "alibi_slopes": g.normal(shape[1]).abs() / 20 if biased else None,
        "sinks": _sinks(g, shape[1]) if sinks else None,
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


def _plan(g, queries, page_size, lengths):
    """(pages, arguments), for pages in random order."""
    most = -(-max(lengths) // page_size) + 1
    table = torch.randperm(len(lengths) * most, generator=g.generator).view(-1, most)
    starts = torch.tensor([0, *itertools.accumulate(queries)])
    return table.numel(), {"page_table": table, "query_starts": starts, "kv_lengths": torch.tensor(lengths)}


def _batch(g, many=40):
    queries = [g.rows(many)] + [g.choice([0, 1, 1, 2, 4]) for _ in range(g.index % 4)]
    return queries, [n + g.choice([0, 5, 127, 128, 700]) for n in queries]


def quantized_attention(g, dtype, format, mixed=False, chunked=False, sinks=False):
    (queries, lengths), kv_heads, size = _batch(g), g.randint(1, 2), g.choice([48, 96])

    def part(format, lengths):
        page_size = g.choice([2, 6, 16])
        pages, plan = _plan(g, queries, page_size, lengths)
        shape, (keys, values) = (pages, kv_heads, page_size, size), FORMATS[format]
        k_cache = quantized_cache(g, shape, by_channel=g.index % 4 > 1, **keys)
        return {"k_cache": k_cache, "v_cache": quantized_cache(g, shape, **values)} | plan

    shape = sum(queries), kv_heads * g.randint(1, 4)
    call = {"q": g.floats(dtype, *shape, size), "out": g.out(dtype, *shape, size), "lse_out": g.out(F32, *shape)}
    if not mixed:
        return call | part(format, lengths)
    older = part("int4", lengths)
    call["older"] = tuple(older[name] for name in ("k_cache", "v_cache", "page_table", "kv_lengths"))
    call |= {
        "window": g.choice([None, 20]),
        "chunk": g.choice([24, 100]) if chunked else None,
        "alibi_slopes": g.normal(shape[1]).abs() / 50,
        "sinks": _sinks(g, shape[1]) if sinks else None,
    }
    return call | part(format, [g.randint(0, 9) for _ in queries])


def plain_attention(g, dtype, packed, biased):
    (queries, lengths), kv_heads, size, value_size = _batch(g), g.randint(1, 2), g.choice([7, 40]), g.choice([5, 48])
    count, heads = len(queries), kv_heads * g.randint(1, 4)
    if packed:
        rows, keys = (sum(queries),), (sum(lengths),)
        call = {
            name: torch.tensor([0, *itertools.accumulate(n)])
            for name, n in (("query_starts", queries), ("kv_starts", lengths))
        }
    else:
        rows, keys, call = (count, queries[0]), (count, max(lengths)), {"kv_lengths": torch.tensor(lengths)}
    call |= {"q": g.floats(dtype, *rows, heads, size), "k": g.floats(dtype, *keys, kv_heads, size)}
    call |= {"v": g.floats(dtype, *keys, kv_heads, value_size), "causal": g.random() < 0.5}
    if biased:
        bias = g.floats(dtype, g.choice([1, count]), g.choice([1, heads]), max(queries), max(lengths))
        call |= {"bias": bias.masked_fill_(bias > 1, -torch.inf), "alibi_slopes": g.normal(count, heads).abs() / 50}
        call["sinks"] = _sinks(g, heads)
        call["window"] = g.choice([(3, 9), (None, 0), (130, None)])
    return call | {"out": g.out(dtype, *rows, heads, value_size), "lse_out": g.out(F32, *rows, heads)}


def mla_attention(g, dtype):
    (queries, lengths), heads, size, rope = _batch(g, 4), g.choice([3, 16, 21]), g.choice([30, 64]), g.choice([6, 16])
    latents, ropes = ([g.normal(n, 1, width).to(dtype) for n in lengths] for width in (size, rope))
    call, shape = paged(latents, ropes, queries, g.choice([3, 16])), (sum(queries), heads)
    call["latent_cache"], call["rope_cache"], call["scale"] = call.pop("k_cache"), call.pop("v_cache"), 0.15
    call |= {"q": g.floats(dtype, *shape, size), "q_rope": g.floats(dtype, *shape, rope), "causal": g.index % 3 > 0}
    return call | {"out": g.out(dtype, *shape, size), "lse_out": g.out(F32, *shape)}


CASES = [
    *(
        Case("paged_attention", f"{layout}-{name}", partial(attention, in_place=in_place, **options), in_place and core)
        for layout, in_place in (("standard", False), ("in-place", True))
        for name, core, options in (
            ("causal", True, {}),
            ("long", True, {"long": True}),
            ("window", True, {"windowed": True}),
            ("long-window", True, {"long": True, "windowed": True}),
            ("chunk", True, {"chunked": True}),
            ("long-chunk", True, {"long": True, "chunked": True}),
            ("non-causal", True, {"causal": False}),
            ("non-causal-window", True, {"causal": False, "windowed": True}),
            ("softcap-alibi", False, {"biased": True}),
            ("non-causal-softcap-alibi", False, {"biased": True, "causal": False, "windowed": True}),
        )
    ),
    Case("paged_attention", "window-sinks", partial(attention, in_place=True, windowed=True, sinks=True)),
    Case("paged_attention", "long-sinks", partial(attention, in_place=True, long=True, sinks=True)),
    Case("merge_attention", "some-empty", merge_attention, True),
    *(
        Case("paged_attention", name, partial(quantized_attention, format=name), name == "int4")
        for name in ("int8", "int4", "fp8")
    ),
    Case("paged_attention", "mixed", partial(quantized_attention, format="int8-static", mixed=True)),
    Case(
        "paged_attention",
        "mixed-chunk",
        partial(quantized_attention, format="int8", mixed=True, chunked=True, sinks=True),
    ),
    Case("attention", "padded", partial(plain_attention, packed=False, biased=False)),
    Case("attention", "packed-biased", partial(plain_attention, packed=True, biased=True), True),
    Case("mla_attention", "uneven", mla_attention, True),
]
