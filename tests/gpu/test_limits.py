"""Paths that the table of cases is too small to reach, and what the backend refuses."""

import random
from unittest import mock

import pytest
import torch

from tokenmill import ops
from tokenmill.bench.operators import BENCHMARKS, gpu, measure
from tokenmill.formats import Scoring, Sequences
from tokenmill.kernels.triton.attention.schedule import schedule_of
from tokenmill.kernels.triton.runtime import Hardware, views
from tokenmill.ops._reorder import reorder
from tokenmill.runtime.graphs import GraphCapturer

from ..ops.cases import F32, Draw
from ..ops.cases.products import FORMATS, make_weight
from ..ops.test_against_reference import assert_agree
from .stand_in import DEVICE, REAL, on_gpu
from .test_kernels import run_on_gpu


def assert_as_reference(operator, **call):
    actual = run_on_gpu(operator, call)
    with ops.use_reference():
        assert_agree(actual, operator(**call))


@pytest.mark.parametrize("kind", ["plain", "q4_0", "w8a8", FORMATS["4bit-32-min-blocks"]], ids=str)
def test_a_deep_product_of_few_rows_is_split(kind):
    g = Draw(3)
    weight, gate = (make_weight(g, F32, kind, 20, 1100) for _ in range(2))
    call = {"weight": weight, "gate": gate, "activation": "silu", "residual": g.floats(F32, 2, 20)}
    assert_as_reference(ops.linear, x=g.floats(F32, 2, 1100), **call)


def test_split_experts_keep_their_own_biases():
    call = {"weight": torch.randn(3, 9, 1024) / 32, "bias": torch.randn(3, 9), "scale": torch.randn(3)}
    assert_as_reference(ops.grouped_linear, x=torch.randn(4, 1024), offsets=torch.tensor([0, 1, 1, 4]), **call)


@pytest.mark.parametrize("group", [3, 32])
def test_inputs_with_groups_of_their_own(group):
    g = Draw(4)
    x = g.quantized("int8", 5, 192, groups=192 // group)
    assert_as_reference(ops.linear, x=x, weight=g.quantized("int4", 7, 192, groups=3, scale=0.1))


def test_more_segments_than_are_searched_at_once():
    offsets = torch.tensor([0] * 100 + [2] * 190 + [19] * 11)
    assert_as_reference(ops.grouped_linear, x=torch.randn(19, 8), weight=torch.randn(300, 5, 8), offsets=offsets)


def test_a_vocabulary_of_several_blocks():
    logits, settings = torch.randn(4, 20000).round(decimals=1), {"seeds": torch.arange(4), "temperature": 2.0}
    assert_as_reference(ops.sample, logits=logits, top_k=torch.tensor([0, 9000, 3, 0]), top_p=0.9, **settings)
    assert_as_reference(ops.token_logprobs, logits=logits, tokens=torch.tensor([0, 9000, 19999, 5]))


def test_reorder():
    call = {
        "order": torch.randn(2, 37).argsort(),
        "offsets": torch.tensor([0, 1, 4]),
        "tokens": torch.tensor([2, 0, 0, 1]),
    }
    assert_as_reference(reorder, x=torch.randn(3, 37), **call)


def test_offsets_past_32_bits():
    """Only the pages that are touched take memory on the CPU."""
    with on_gpu():
        cache = torch.empty(2**21 + 1, 1, 16, 64, dtype=torch.float16, device=DEVICE)
        k, last = torch.randn(1, 1, 64, device=DEVICE).half(), torch.tensor([[2**21]], dtype=torch.int32, device=DEVICE)
        ops.write_kv(k, None, cache, None, last[0] * 16)
        starts = torch.tensor([0, 1], device=DEVICE)
        assert torch.equal(ops.paged_attention(k, cache, cache, last, starts, starts[1:]), k)
        assert torch.equal(cache[-1, :, 0], k[0])


def test_refusals():
    with on_gpu():
        x = torch.zeros(1, 70000, device=DEVICE)
        with pytest.raises(ValueError, match="up to 65536 values"):
            ops.rms_norm(x)
        with pytest.raises(ValueError, match="ids must be between"):
            ops.embedding(torch.tensor([1], device=DEVICE), x)
        older = mock.patch.object(views, "hardware", return_value=Hardware(80, 1, 1))
        with older, pytest.raises(ValueError, match="FP8 needs"):
            ops.quantize(x, x[0], dtype=torch.float8_e4m3fn)


@pytest.mark.skipif(not REAL, reason="needs a GPU")
def test_a_capture_skips_the_checks_that_would_wait():
    table, ids = torch.randn(5, 8, device=DEVICE), torch.tensor([1], device=DEVICE)
    ops.embedding(ids, table)
    graph, rows = GraphCapturer(DEVICE)(lambda: ops.embedding(ids, table))
    ids += 2
    graph.replay()
    assert torch.equal(rows[0], table[3])


@pytest.mark.parametrize("name", gpu.SHAPES)
def test_a_benchmarks_forms_agree(name):
    benchmark, grown = BENCHMARKS[name], {"rows": 32}
    assert {len(shape) for shape in gpu.SHAPES[name]} == {len(benchmark.dimensions.split())}
    shape = [grown.get(*pair) for pair in zip(benchmark.dimensions.split(), benchmark.shapes[0], strict=True)]
    with on_gpu(), DEVICE:
        assert measure.difference(benchmark.build(torch.bfloat16, *shape)) < 0.03


def test_benchmarks_time_replays_and_go_on_after_a_row_that_fails():
    failures = []
    with (
        on_gpu(),
        mock.patch.dict(gpu.SHAPES, rms_norm=[(4, -1), (4, 64)]),
        mock.patch.object(measure, "copy_bandwidth", return_value=1),
    ):
        [row] = measure.measure("rms_norm", torch.bfloat16, 1, False, DEVICE, failures.append)
    assert [failure.partition(":")[0] for failure in failures] == ["rms_norm [4, -1] failed"]
    assert row["shape"] == "tokens=4 width=64"
    assert row["difference"] < 0.01


def test_a_missing_c_compiler_is_named(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: mock.Mock(major=9, minor=0))
    with pytest.raises(ValueError, match="C compiler"):
        views.hardware(torch.device("cuda", 99))


def latent_call(lengths, heads, tokens=1):
    pages = -(-max(lengths) // 16)
    cache = torch.randn(pages, 1, 16, 32)
    table = torch.stack([torch.randperm(pages) for _ in lengths]).int()
    starts = torch.arange(len(lengths) + 1) * tokens
    call = {"q": torch.randn(len(lengths) * tokens, heads, 32), "k_cache": cache, "v_cache": cache}
    return call | {"page_table": table, "query_starts": starts, "kv_lengths": torch.tensor(lengths)}


@pytest.mark.parametrize("options", [{}, {"window": 600}, {"sinks": torch.tensor([0.0, 3.0, 9.0])}], ids=str)
def test_sequences_that_are_split_beside_some_that_are_not(options):
    call = latent_call([3, 4500, 256, 700], heads=3, tokens=2) | {"lse_out": torch.empty(8, 3)}
    with mock.patch("tokenmill.kernels.triton.attention.launch.hardware", return_value=Hardware(90, 6, 227 << 10)):
        assert_as_reference(ops.paged_attention, **call | options)


@pytest.mark.parametrize("seed", range(6))
def test_attention_is_shared_evenly_however_lengths_differ(seed):
    """DeepSeek's 128 heads make four tiles. The launch must cover the work, and its buffer the partial results."""
    draw, shares = random.Random(seed), 528
    count = draw.choice([1, 64, 300])
    lengths = torch.tensor(
        [128_000] + [draw.choice([1, 200, 257, 3000, 128_000][: seed + 1]) for _ in range(count - 1)]
    )
    tables = torch.zeros(count, 1), torch.arange(count + 1), lengths
    scoring = Scoring(
        scale=1.0, softcap=None, slopes=None, bias=None, before=2**31 - 1, after=0, chunk=None, sinks=None
    )
    with on_gpu():
        sequences = Sequences(*(x.to(DEVICE) for x in tables))
        schedule, bounds = schedule_of(sequences, scoring, 128 * count, 128, 32, shares, 128_000)
    splits, *starts = (one.pointer[: count + 1].cpu() for one in schedule)
    assert (lengths / splits[:count]).max() <= max(4 * lengths.sum() / shares + 1, 256)
    assert starts[0][-1] == 4 * splits[:count].sum()
    assert all(total[-1] <= bound for total, bound in zip(starts, bounds, strict=True))
