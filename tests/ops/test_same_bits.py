"""A row's result depends on that row alone: not on its batch, the threads, or how its sequence was cut up."""

import itertools

import pytest
import torch

from tokenmill import ops, runtime

from ..kernels.lowerings import NATIVE, PORTABLE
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


@pytest.mark.parametrize(
    "target", [NATIVE, pytest.param(PORTABLE, marks=pytest.mark.exhaustive)], ids=["native", "portable"]
)
@pytest.mark.parametrize("heads", mostly_exhaustive([2, 6], "6"))
@pytest.mark.parametrize("dtype", mostly_exhaustive([torch.int8, torch.float8_e4m3fn], "torch.int8"))
def test_attention_reads_codes_as_the_floats_that_they_stand_for(target, dtype, heads):
    q, codes = torch.randn(130, heads, 32), torch.randint(-128, 128, (2, 30, 2, 16, 32)).to(dtype)
    scales = torch.rand(2, 30, 2, 16, 1) / 70
    table = torch.randperm(30, dtype=torch.int32).repeat(3, 1)
    scales[:, table[0, 26], :, 4:] = torch.nan  # past the longest sequence
    starts, lengths = (torch.tensor(x, dtype=torch.int32) for x in ([0, 1, 10, 130], [420, 131, 300]))
    v = ops.QuantizedTensor(codes[1], scales[1])
    k = ops.QuantizedTensor(codes[0].mT.contiguous().mT, scales[0])
    floats = k.dequantize().contiguous(), v.dequantize()
    for window in (None, 150):
        with runtime.configured(target=target):
            results = [
                ops.paged_attention(q, *pair, table, starts, lengths, window=window) for pair in ((k, v), floats)
            ]
        assert results[0].isfinite().all()
        assert same_bits(*results)
