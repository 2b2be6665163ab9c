"""A row's result depends on that row alone: not on its batch, the threads, or how its sequence was cut up."""

import itertools

import pytest
import torch

from tokenmill import ops, runtime

from ..tiers import mostly_exhaustive
from .cases import paged


def same_bits(a, b):
    return torch.equal(a.view(torch.int32), b.view(torch.int32))


@pytest.mark.parametrize("quant", [None, "q8_0", "q4_0", "w8a8"])
def test_linear(lowering, quant):
    weight, gate = (ops.pack_weight(w, quant) for w in torch.randn(2, 83, 333))
    x = torch.randn(271, 333)

    def run(rows):
        return ops.linear(rows, weight, gate=gate, activation="silu")

    alone = torch.cat([run(row) for row in x.split(1)])
    for threads, rows in itertools.product([1, 2, 3], [2, 7, 13, 271]):
        with runtime.configured(fixed_threads=threads):
            assert same_bits(torch.cat([run(part) for part in x.split(rows)]), alone)


@pytest.mark.parametrize("sunk", mostly_exhaustive([False, True], "False"))
@pytest.mark.parametrize("window", mostly_exhaustive([None, 150], "150"))
def test_attention(lowering, window, sunk):
    sinks = 3 + torch.randn(6) if sunk else None
    q, (k, v) = torch.randn(420, 6, 32), torch.randn(2, 420, 2, 32)
    other_q, other = torch.randn(9, 6, 32), torch.randn(200, 2, 32)

    def run(start, stop, layout, batched=False):
        keys, values = ([other] * batched + [x[:stop]] for x in (k, v))
        queries = [other_q] * batched + [q[start:stop]]
        pages, queries = paged(keys, values, list(map(len, queries)), *layout), torch.cat(queries)
        lse = torch.empty(queries.shape[:2])
        out = ops.paged_attention(queries, **pages, window=window, sinks=sinks, lse_out=lse)
        return torch.cat([out, lse[..., None]], 2)[start - stop :]

    whole = run(0, 420, (16, False))
    cuts = [0, 1, 2, 17, 127, 128, 129, 133, 300, 301, 383, 386, 419, 420]
    for threads, layout, batched in itertools.product([1, 2, 3], [(16, True), (32, True), (3, False)], [False, True]):
        with runtime.configured(fixed_threads=threads):
            assert same_bits(run(0, 420, layout, batched), whole)
            assert same_bits(torch.cat([run(*cut, layout, batched) for cut in itertools.pairwise(cuts)]), whole)
