"""Benchmarks of RoPE, and of writing, reading and copying KV caches."""

from functools import partial

import torch
from torch.nn import functional

from ... import ops
from .problem import Benchmark, Problem, by_row, codes, normal, positive, size_of, to_int8


def _rotated(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, interleaved: bool) -> torch.Tensor:
    if interleaved:
        other = torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)
    else:
        low, high = x.chunk(2, -1)
        other = torch.cat([-high, low], -1)
    return torch.addcmul(x * cos[:, None], other, sin[:, None])


def _tables(dtype: torch.dtype, rotary_dim: int, interleaved: bool = False) -> list[torch.Tensor]:
    cos_sin = ops.rope_tables(
        torch.arange(2048),
        ops.rope_frequencies(rotary_dim, device=torch.get_default_device())[0],
        interleaved=interleaved,
    )
    return [table.to(dtype) for table in cos_sin]


def rope(dtype: torch.dtype, tokens: int, heads: int, head_dim: int, rotary_dim: int) -> Problem:
    one = normal(dtype, tokens, heads, head_dim)
    interleaved = rotary_dim < head_dim
    positions = torch.arange(tokens) % 2048
    other = one.clone()
    cos, sin = _tables(dtype, rotary_dim, interleaved)

    def plain() -> torch.Tensor:
        other[..., :rotary_dim] = _rotated(other[..., :rotary_dim], cos[positions], sin[positions], interleaved)
        return other

    moved = 2 * one[..., :rotary_dim].nbytes
    return Problem(ours=lambda _: ops.rope(one, cos, sin, positions, interleaved=interleaved), plain=plain, moved=moved)


def _slots(tokens: int, page_size: int) -> tuple[int, torch.Tensor]:
    """Returns the number of pages and the slot mapping, for tokens that fill pages in random order."""
    pages = -(-tokens // page_size)
    return pages, (torch.randperm(pages)[:, None] * page_size + torch.arange(page_size)).flatten()[:tokens]


def rope_write_kv(dtype: torch.dtype, tokens: int, heads: int, head_dim: int) -> Problem:
    """Builds a decode step with a layer norm of the keys, which writes into an int8 cache with static scales."""
    q = normal(dtype, tokens, heads, head_dim)
    k, v = normal(dtype, 2, tokens, 1, head_dim)
    cos, sin = _tables(dtype, head_dim)
    weight, shift = normal(dtype, 2, head_dim)
    other_q = q.clone()
    scales = positive(1, 1, 1, head_dim, scale=0.05)
    positions = torch.arange(tokens)
    pages, slots = _slots(tokens, 16)
    *caches, plain_k, plain_v = torch.zeros(4, pages, 1, 16, head_dim, dtype=torch.int8)
    k_cache, v_cache = (ops.QuantizedTensor(cache, scales, static=True) for cache in caches)
    norm = ops.Norm(weight, shift, 1e-5, centered=True)

    def ours(_: object) -> torch.Tensor:
        ops.rope_write_kv(q, k, v, cos, sin, positions, k_cache, v_cache, slots, k_norm=norm, norm_last=True)
        return k_cache.codes

    def plain() -> object:
        cos_sin = cos[positions], sin[positions]
        other_q.copy_(_rotated(other_q, *cos_sin, False))
        keys = functional.layer_norm(_rotated(k, *cos_sin, False), (head_dim,), weight, shift)
        for cache, x in ((plain_k, keys), (plain_v, v)):
            cache.view(-1, head_dim).index_copy_(0, slots, to_int8(x[:, 0] / scales[0, 0]))
        return plain_k

    return Problem(ours=ours, plain=plain, moved=2 * q.nbytes + size_of(k, v) + 2 * k.numel())


def write_kv(dtype: torch.dtype, tokens: int, heads: int, head_dim: int, page_size: int, kind: str) -> Problem:
    k, v = normal(dtype, 2, tokens, heads, head_dim)
    pages, slots = _slots(tokens, page_size)
    place = slots // page_size, slice(None), slots % page_size

    def cache(nibbles: int) -> torch.Tensor | ops.QuantizedTensor:
        shape = [pages, heads, page_size, head_dim]
        if kind == "float":
            return torch.zeros(shape, dtype=dtype)
        if kind == "static":
            return ops.QuantizedTensor(
                torch.zeros(shape, dtype=torch.int8), torch.full((1, heads, 1, head_dim), 0.04), static=True
            )
        scales = torch.zeros(*shape[:3], 1)
        shape[nibbles] //= 2 if kind == "int4" else 1
        return ops.QuantizedTensor(
            torch.zeros(shape, dtype=torch.int8), scales, nibbles=nibbles if kind == "int4" else None
        )

    # The plain form pairs all nibbles along the channels, which is the easier way.
    k_cache = cache(-1)
    v_cache = cache(-2)
    plain_k = cache(-1)
    plain_v = cache(-1)

    def ours(_: object) -> object:
        ops.write_kv(k, v, k_cache, v_cache, slots)
        return k_cache

    def plain() -> object:
        for to, x in ((plain_k, k), (plain_v, v)):
            if isinstance(to, torch.Tensor):
                to[place] = x
            elif to.static:
                to.codes[place] = to_int8(x / to.scales[0, :, 0])
            else:
                rows = by_row(x, 7.0 if to.nibbles else 127.0)
                to.codes[place] = rows.codes[..., ::2] & 15 | rows.codes[..., 1::2] << 4 if to.nibbles else rows.codes
                to.scales[place] = rows.scales
        return plain_k

    written = {"float": k.nbytes, "int4": k.numel() // 2}.get(kind, k.numel())
    return Problem(ours=ours, plain=plain, moved=2 * (k.nbytes + written))


def read_cache(dtype: torch.dtype, tokens: int, head_dim: int, page_size: int) -> Problem:
    pages, slots = _slots(tokens, page_size)
    cache = ops.QuantizedTensor(codes(pages, 1, page_size, head_dim), positive(pages, 1, page_size, 1))

    def plain() -> torch.Tensor:
        values, scales = (
            part.view(-1, 1, part.shape[3]).index_select(0, slots) for part in (cache.codes, cache.scales)
        )
        return values.to(dtype).mul_(scales.to(dtype))

    moved = tokens * head_dim * (1 + dtype.itemsize)
    return Problem(ours=lambda out: ops.read_cache(cache, slots, dtype=dtype, out=out), plain=plain, moved=moved)


def copy_pages(dtype: torch.dtype, pages: int, heads: int, head_dim: int) -> Problem:
    one = normal(dtype, 2 * pages, heads, 16, head_dim)
    sources, targets = torch.randperm(2 * pages).view(2, -1)
    other = one.clone()

    def ours(_: object) -> torch.Tensor:
        ops.copy_pages(one, sources, targets)
        return one

    return Problem(
        ours=ours, plain=lambda: other.index_copy_(0, targets, other.index_select(0, sources)), moved=one.nbytes
    )


_ROTATIONS = [(1, 8, 64, 64), (4, 80, 128, 128), (1024, 40, 128, 64), (1024, 64, 96, 96), (16384, 32, 128, 128)]
_WRITE = "tokens heads size page"
_QUANTIZED = [(1, 1, 128, 16), (512, 1, 128, 16), (1024, 32, 128, 6), (262144, 1, 128, 16)]
TABLE = [
    Benchmark("rope", rope, "tokens heads size rotated", _ROTATIONS, fusion=True),
    Benchmark(
        "rope_write_kv", rope_write_kv, "tokens heads size", [(1, 8, 128), (40, 8, 128), (512, 8, 128)], fusion=True
    ),
    Benchmark(
        "write_kv",
        partial(write_kv, kind="float"),
        _WRITE,
        [(1, 8, 128, 16), (1024, 32, 128, 6), (8192, 32, 128, 1024)],
    ),
    *(
        Benchmark(f"write_kv_{kind}", partial(write_kv, kind=kind), _WRITE, _QUANTIZED)
        for kind in ("static", "int8", "int4")
    ),
    Benchmark("read_cache", read_cache, "tokens size page", [(1, 128, 16), (4096, 128, 6144), (1 << 20, 128, 16)]),
    Benchmark("copy_pages", copy_pages, "pages heads size", [(1, 1, 64), (4096, 8, 128)]),
]
