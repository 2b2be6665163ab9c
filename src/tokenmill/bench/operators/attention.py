"""Benchmarks of attention: prefill, paged decode, MLA, and the merge of partial results."""

from contextlib import nullcontext
from functools import partial

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from ... import ops
from ...runtime.devices import is_gpu
from ..machine import fastest_matmul_dtype
from .problem import Benchmark, Problem, codes, normal, positive, size_of


def _on_gpu() -> bool:
    return is_gpu(torch.get_default_device())


def _precisions(dtype: torch.dtype) -> set[torch.dtype]:
    return {dtype} if _on_gpu() else {fastest_matmul_dtype(dtype), torch.float32}


def prefill(dtype: torch.dtype, queries: int, keys: int, heads: int, head_dim: int) -> Problem:
    q = normal(dtype, 1, queries, heads, head_dim)
    k, v = normal(dtype, 2, 1, keys, 1, head_dim)
    mask = None if queries == keys else torch.ones(queries, keys, dtype=torch.bool).tril(keys - queries)

    def plain(precision: torch.dtype) -> torch.Tensor:
        a, b, c = (x.transpose(1, 2).to(precision) for x in (q, k, v))
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION) if q.is_cuda and precision.itemsize == 2 else nullcontext():
            result = scaled_dot_product_attention(a, b, c, mask, is_causal=mask is None, enable_gqa=True)
        return result.transpose(1, 2).to(dtype)

    seen = queries * keys - queries * (queries - 1) // 2
    forms = [partial(plain, precision) for precision in _precisions(dtype)]
    return Problem(
        ours=lambda out: ops.attention(q, k, v, out=out),
        plain=forms,
        moved=size_of(q, q, k, v),
        operations=4 * seen * heads * head_dim,
    )


def _paged_batch(sequences: int, length: int, page_size: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    table = torch.randperm(sequences * -(-length // page_size), dtype=torch.int32).view(sequences, -1)
    return table, torch.arange(sequences + 1, dtype=torch.int32), torch.full((sequences,), length, dtype=torch.int32)


def _caches(dtype: torch.dtype, kind: str, pages: int, head_dim: int) -> list[ops.QuantizedTensor | torch.Tensor]:
    if kind == "float":
        keys = normal(dtype, pages, 1, 16, head_dim)
        return [keys if _on_gpu() else keys.view(pages, 1, head_dim, 16).mT, normal(dtype, pages, 1, 16, head_dim)]
    if kind == "int8":
        return [
            ops.QuantizedTensor(codes(pages, 1, 16, head_dim), positive(1, 1, 1, head_dim, scale=0.03)) for _ in "kv"
        ]
    shapes = {-1: (16, head_dim // 2), -2: (8, head_dim)}
    return [
        ops.QuantizedTensor(codes(pages, 1, *shape), positive(pages, 1, 16, 1, scale=0.2), nibbles=n)
        for n, shape in shapes.items()
    ]


def _gathered(
    cache: ops.QuantizedTensor | torch.Tensor, table: torch.Tensor, length: int, dtype: torch.dtype
) -> torch.Tensor:
    """Gathers and dequantises the pages of each sequence, and returns [sequences, 1, length, head_dim]."""
    pages = table.flatten()
    if isinstance(cache, torch.Tensor):
        values = cache.index_select(0, pages).to(dtype)
    else:
        stored = cache.codes.index_select(0, pages)
        stored = torch.stack([stored << 4 >> 4, stored >> 4], cache.nibbles) if cache.nibbles else stored
        scales = cache.scales if len(cache.scales) == 1 else cache.scales.index_select(0, pages)
        values = stored.view(-1, *cache.shape[1:]).to(dtype).mul_(scales.to(dtype))
    return values.reshape(len(table), 1, -1, cache.shape[3])[:, :, :length]


def decode(dtype: torch.dtype, sequences: int, length: int, heads: int, head_dim: int, kind: str) -> Problem:
    """Builds a decode step over a paged cache. A mixed one holds its last 32 tokens in int8 and the others in int4."""
    q = normal(dtype, sequences, heads, head_dim)
    parts = []
    for held, count in {"mixed": (("int4", length - 32), ("int8", 32))}.get(kind, ((kind, length),)):
        batch = _paged_batch(sequences, count, 16)
        parts.append((_caches(dtype, held, batch[0].numel(), head_dim), batch, count))
    old_caches, (old_table, _, old_lengths), _ = parts[0]
    (k_cache, v_cache), batch, _ = parts[-1]
    older = (old_caches[0], old_caches[1], old_table, old_lengths) if kind == "mixed" else None

    def plain(precision: torch.dtype) -> torch.Tensor:
        pieces = [
            [_gathered(caches[i], table, count, precision) for caches, (table, *_), count in parts] for i in (0, 1)
        ]
        k, v = (torch.cat(some, 2) if older else some[0] for some in pieces)
        # The query heads of a group stand in for a sequence's queries.
        return scaled_dot_product_attention(q[:, None].to(precision), k, v)[:, 0].to(dtype)

    stored = sum(size_of(c if isinstance(c, torch.Tensor) else c.codes) for caches, *_ in parts for c in caches)
    forms = [partial(plain, precision) for precision in _precisions(dtype)]
    operations = 4 * sequences * length * heads * head_dim
    return Problem(
        ours=lambda out: ops.paged_attention(q, k_cache, v_cache, *batch, older=older, out=out),
        plain=forms,
        moved=stored,
        operations=operations,
    )


def shared_prefix(dtype: torch.dtype, sequences: int, prefix: int, own: int, heads: int, head_dim: int) -> Problem:
    """Builds a decode step of sequences that begin with the same pages, which the plain form also reads only once."""
    q = normal(dtype, sequences, heads, head_dim)
    own_table, starts, own_lengths = _paged_batch(sequences, own, 16)
    prefix_table = _paged_batch(1, prefix, 16)[0] + own_table.numel()
    table = torch.cat([prefix_table.expand(sequences, -1), own_table], 1)
    lengths = own_lengths + prefix
    k_cache, v_cache = _caches(dtype, "float", own_table.numel() + prefix_table.numel(), head_dim)

    def plain(precision: torch.dtype) -> torch.Tensor:
        k, v = (_gathered(cache, prefix_table, prefix, precision)[0, 0] for cache in (k_cache, v_cache))
        own_k, own_v = (_gathered(cache, own_table, own, precision)[:, 0] for cache in (k_cache, v_cache))
        rows = q.to(precision) * head_dim**-0.5
        probs = torch.cat([rows @ k.T, rows @ own_k.mT], 2).softmax(-1)
        return (probs[..., :prefix] @ v + probs[..., prefix:] @ own_v).to(dtype)

    return Problem(
        ours=lambda out: ops.paged_attention(q, k_cache, v_cache, table, starts, lengths, out=out),
        plain=[partial(plain, precision) for precision in _precisions(dtype)],
        moved=2 * (prefix + sequences * own) * head_dim * dtype.itemsize,
        operations=4 * sequences * (prefix + own) * heads * head_dim,
    )


def mla(dtype: torch.dtype, sequences: int, queries: int, longest: int, heads: int, latent: int) -> Problem:
    """Builds a step of multi-head latent attention, over sequences whose lengths fall evenly from the longest."""
    table, starts, _ = _paged_batch(sequences, longest, 128)
    lengths = (longest - torch.arange(sequences) * (longest // sequences)).int()
    q, q_rope = (normal(dtype, sequences * queries, heads, head_dim) for head_dim in (latent, latent // 8))
    caches = [normal(dtype, table.numel(), 1, 128, head_dim) for head_dim in (latent, latent // 8)]
    scale = (latent * 9 / 8) ** -0.5
    batch = (table, starts * queries, lengths)

    def plain(precision: torch.dtype) -> torch.Tensor:
        results = []
        for rows, pages, length in zip(
            torch.cat([q, q_rope], 2).to(precision).split(queries), table, lengths.tolist(), strict=True
        ):
            keys = torch.cat(
                [_gathered(cache, pages[None, : -(-length // 128)], length, precision)[0, 0] for cache in caches], 1
            )
            scores = (rows * scale) @ keys.T
            for query in range(queries - 1):
                scores[query, :, length - queries + query + 1 :] = -torch.inf
            results.append(scores.softmax(-1) @ keys[:, :latent])
        return torch.cat(results).to(dtype)

    def ours(out: torch.Tensor | None) -> torch.Tensor:
        return ops.mla_attention(q, q_rope, caches[0], caches[1], *batch, scale=scale, out=out)

    keys = int(lengths.sum())
    forms = [partial(plain, precision) for precision in _precisions(dtype)]
    return Problem(
        ours=ours,
        plain=forms,
        moved=keys * latent * 9 // 8 * dtype.itemsize,
        operations=2 * keys * queries * heads * latent * 17 // 8,
    )


def merge(dtype: torch.dtype, tokens: int, heads: int, head_dim: int) -> Problem:
    first, second = normal(dtype, 2, tokens, heads, head_dim)
    first_lse, second_lse = torch.randn(2, tokens, heads)

    def ours(outs: tuple[torch.Tensor, torch.Tensor] | None) -> object:
        out, lse = outs or (None, None)
        return ops.merge_attention(first, first_lse, second, second_lse, out=out, lse_out=lse)

    def plain() -> object:
        weight = (second_lse - first_lse).sigmoid()[..., None].to(dtype)
        return first.lerp(second, weight), first_lse.logaddexp(second_lse)

    return Problem(ours=ours, plain=plain, moved=3 * size_of(first, first_lse))


_DECODES = [(1, 48, 2, 32), (16, 4096, 8, 128), (128, 4096, 8, 128), (16, 32768, 8, 128)]
_MLA = [
    (1, 1, 8, 2, 32),
    (1, 1, 4096, 128, 512),
    (16, 1, 4096, 128, 512),
    (8, 4, 2048, 128, 512),
    (16, 1, 4096, 16, 512),
]
TABLE = [
    Benchmark(
        "attention",
        prefill,
        "queries keys heads size",
        [(2, 2, 2, 32), (512, 512, 8, 128), (8192, 8192, 8, 128), (2048, 8192, 8, 128)],
        float_product=True,
    ),
    *(
        Benchmark(f"decode_{kind}", partial(decode, kind=kind), "sequences keys heads size", _DECODES)
        for kind in ("float", "int8", "int4", "mixed")
    ),
    Benchmark(
        "decode_shared",
        shared_prefix,
        "sequences prefix own heads size",
        [(2, 32, 16, 2, 32), (16, 4096, 32, 8, 128), (128, 4096, 256, 8, 128)],
        float_product=True,
    ),
    Benchmark("mla_attention", mla, "sequences queries keys heads latent", _MLA, float_product=True),
    Benchmark(
        "merge_attention", merge, "tokens heads size", [(1, 8, 128), (1024, 8, 128), (32768, 8, 128)], fusion=True
    ),
]
