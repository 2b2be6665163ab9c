"""Sequences that begin with the same pages attend to them together, and each gets the bits that it would alone."""

import itertools
import random
from typing import NamedTuple

import pytest
import torch

from tokenmill import ops, runtime
from tokenmill.kernels.cpu.attention import cascade, schedule
from tokenmill.kernels.cpu.attention.problem import AttentionArgs
from tokenmill.kernels.cpu.jit import Kernel
from tokenmill.kernels.cpu.simd import Buffer, Ptr

from ..tiers import mostly_exhaustive
from .cases import paged

KV_HEADS = 2
HEADS = 6
PAGES = 64


def caches(layout):
    page_size, size = {"staged": (3, 32), "long-pages": (160, 32), "narrow": (16, 16)}.get(layout, (16, 32))
    k, v = torch.randn(2, PAGES * 16 // page_size + 9, KV_HEADS, page_size, size)
    k = k if layout == "staged" else k.mT.contiguous().mT
    if layout == "int8":
        return [ops.QuantizedTensor((x * 20).to(torch.int8), torch.rand(*x.shape[:3], 1) / 10) for x in (k, v)]
    return k, v


def branching_batch(draw, cache, count):
    """Most sequences take a run of first pages from an earlier one. Some end inside it, and some are prompts."""
    pages, _, page_size, _ = cache.shape
    width = -(-700 // page_size)
    table = torch.randint(pages, (count, width), dtype=torch.int32)
    for sequence in range(1, count):
        common = -(-draw.choice([0, 100, 128, 250, 256, 500, 500, 700]) // page_size)
        table[sequence, :common] = table[draw.randrange(min(sequence, 3)), :common]
    queries = [draw.choice([0, 1, 1, 1, 1, 1, 2, 5, 9]) for _ in range(count)]
    lengths = [draw.choice([20, 128, 256, 257, 513, 600, 700]) for _ in range(count)]
    for row, length in zip(table, lengths, strict=True):
        row[-(-length // page_size) :] = 2**30
    starts = torch.tensor([0, *itertools.accumulate(queries)], dtype=torch.int32)
    return table, starts, torch.tensor(lengths, dtype=torch.int32)


def attend(q, *arguments, **options):
    lse = torch.empty(q.shape[:2])
    return torch.cat([ops.paged_attention(q, *arguments, **options, lse_out=lse), lse[..., None]], 2)


@pytest.mark.parametrize(
    "variant", mostly_exhaustive(["in-place", "staged", "long-pages", "narrow", "int8", "biased"], "in-place")
)
def test_sharing_changes_no_bit(lowering, variant):
    draw, (k, v) = random.Random(0), caches(variant)
    for threads, count, window in itertools.product([1, 3], [2, 9, 45], [None, 520]):
        table, starts, lengths = branching_batch(draw, k, count)
        q = torch.randn(int(starts[-1]), HEADS, k.shape[3])
        options, own = {"window": window, "causal": draw.random() < 0.7}, {}
        if variant == "biased":
            options |= {"sinks": torch.randn(HEADS), "softcap": 4.0, "chunk": 512, "causal": True}
            own = {"bias": torch.randn(count, HEADS, 9, 700), "alibi_slopes": torch.rand(count, HEADS) / 50}
        with runtime.configured(fixed_threads=threads):
            together = attend(q, k, v, table, starts, lengths, **options, **own)
        for i, (start, stop) in enumerate(itertools.pairwise(starts.tolist())):
            batch = table[i : i + 1], starts[i : i + 2] - start, lengths[i : i + 1]
            alone = attend(q[start:stop], k, v, *batch, **options, **{name: x[i : i + 1] for name, x in own.items()})
            assert torch.equal(together[start:stop], alone)


class _Search(NamedTuple):
    attention: AttentionArgs
    cascades: Buffer


@Kernel
def _search(a: _Search, task: int, scratch: Ptr) -> None:
    cascade.find_cascades(a.attention, a.cascades, 1000)


def test_the_page_table_shows_who_shares_how_much(monkeypatch):
    keys = [torch.zeros(520, KV_HEADS, 32)] * 6
    call = paged(keys, keys, [1] * 6, 16, in_place=True)
    table = call["page_table"]
    for follower, leader, tokens in [(2, 0, 512), (3, 1, 256), (4, 0, 400), (5, 0, 112)]:
        table[follower, : tokens // 16] = table[leader, : tokens // 16]
    found = torch.zeros(6, cascade.ENTRY, dtype=torch.int64)
    monkeypatch.setattr(schedule.attend, "launch", lambda _, a, size: _search.launch(1, _Search(a, found)))
    with runtime.configured(fixed_threads=1):
        ops.paged_attention(torch.zeros(6, HEADS, 32), **call)
    follows = cascade.FOLLOWS
    assert found[:, cascade.SHARED_BLOCKS].tolist() == [3, 2, follows, follows, follows, 0]
    assert found[:, cascade.NEXT_MEMBER].tolist() == [2, 3, 4, 0, 0, 0]
