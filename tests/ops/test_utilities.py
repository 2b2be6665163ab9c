import itertools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close
from transformers.models.bloom.modeling_bloom import build_alibi_tensor

from tokenmill import ops


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def assert_same(actual, expected):
    assert_close(actual, expected, rtol=0, atol=0)


def test_eight_heads_halve_their_slopes():
    assert_same(ops.alibi_slopes(8), torch.tensor([1 / 2**n for n in range(1, 9)]))


@pytest.mark.parametrize("heads", [1, 2, 3, 12, 40, 112])
def test_slopes_are_blooms(heads):
    assert_close(ops.alibi_slopes(heads), build_alibi_tensor(torch.ones(1, 2), heads, torch.float32)[:, 0, 1])


@pytest.mark.parametrize("heads", [1, 6, 16, 21])
@pytest.mark.parametrize("max_bias", [0, 3.5, 8])
def test_slopes_are_ggmls(heads, max_bias):
    p = 2 ** math.floor(math.log2(heads))
    expected = [2 ** (-max_bias * (h + 1) / p) for h in range(p)]
    expected += [2 ** (-max_bias * (2 * (h - p) + 1) / (2 * p)) for h in range(p, heads)]
    assert_same(ops.alibi_slopes(heads, max_bias=max_bias), torch.tensor(expected))


@given(st.integers(1, 70), st.lists(st.integers(0, 5000), max_size=4), st.data())
def test_dynamic_slopes_of_a_range_of_heads(heads, lengths, data):
    first = data.draw(st.integers(0, heads - 1))
    count = data.draw(st.integers(1, heads - first))
    static = ops.alibi_slopes(heads)
    expected = static.double().repeat(len(lengths), 1)
    for (b, length), h in itertools.product(enumerate(lengths), range(1, 2 ** math.floor(math.log2(heads)))):
        expected[b, h] *= max(length / 512, 1) ** (-h / (heads - 1))
    actual = ops.alibi_slopes(heads, first=first, count=count, lengths=ints(lengths), original_length=512)
    assert_close(actual, expected[:, first : first + count].float(), rtol=1e-6, atol=0)
    assert_same(ops.alibi_slopes(heads, first=first), static[first:])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("options", [{}, {"fill": -3}, {"fill": -math.inf}], ids=str)
def test_causal_mask(dtype, options):
    lengths, fill = [3, 0, 5, 1], options.get("fill", -10000)
    expected = [[[0 if j <= i < length else fill for j in range(5)] for i in range(5)] for length in lengths]
    assert_same(ops.causal_mask(ints(lengths), 5, dtype=dtype, **options), torch.tensor(expected, dtype=dtype))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_mask_takes_the_lowest_value_of_its_dtype(dtype):
    lowest = torch.finfo(dtype).min
    assert ops.causal_mask(ints([2]), 2, dtype=dtype, fill=lowest).tolist() == [[[0, lowest], [0, 0]]]


def test_next_glm_positions():
    values = [[[0, 1, 2, 2, 2, 2, 2], [0, 0, 0, 1, 1, 1, 1]], [[0, 1, 2, 3, 4, 5, 5], [0, 0, 0, 0, 0, 0, 1]]]
    prompt = ints(values)
    assert_same(ops.next_glm_positions(prompt), ints([[[2], [2]], [[5], [2]]]))
    assert_same(ops.next_glm_positions(prompt[:, :1]), ints([[[2]], [[5]]]))
    assert prompt.tolist() == values


def test_glm_positions_advance_in_place():
    storage = ints([[[2, 9], [1, 9]], [[5, 9], [1, 9]]])
    positions = storage[..., :1]
    assert ops.advance_glm_positions(positions) is positions
    assert storage.tolist() == [[[2, 9], [2, 9]], [[5, 9], [2, 9]]]


def test_split_starts():
    assert_same(
        ops.split_starts(ints([0, 2, 5, 10, 20, 33, 46, 51, 77]), 3), ints([0, 2, 5, 10, 0, 10, 23, 36, 0, 5, 31])
    )


@given(st.lists(st.integers(0, 9), max_size=12), st.integers(1, 14))
def test_split_starts_keeps_every_length(lengths, parts):
    expected, rest = [], lengths
    while rest:
        run = math.ceil(len(lengths) / parts)
        expected += itertools.accumulate(rest[:run], initial=0)
        rest = rest[run:]
    starts = torch.tensor([0, *lengths]).cumsum(0)
    assert_same(ops.split_starts(starts, parts), torch.tensor(expected, dtype=torch.int64))


def test_chunk_starts():
    queries = ints([0, 4, 0, 4, 0, 3])
    assert_same(ops.chunk_starts(11, 3), (queries, ints([0, 4, 0, 8, 0, 11])))
    assert_same(ops.chunk_starts(11, 3, causal=False), (queries, ints([0, 11, 0, 11, 0, 11])))


@given(st.integers(1, 60), st.integers(1, 70))
def test_chunks_are_those_of_torch(length, parts):
    chunks = torch.arange(length).chunk(parts)
    queries, keys = (starts.view(-1, 2).tolist() for starts in ops.chunk_starts(length, parts))
    assert queries == [[0, len(chunk)] for chunk in chunks]
    assert keys == [[0, int(chunk[-1]) + 1] for chunk in chunks]


def test_results_are_on_the_device_asked_for():
    results = [ops.alibi_slopes(4, device="meta"), *ops.chunk_starts(5, 2, device="meta")]
    results.append(ops.next_glm_positions(torch.zeros(1, 2, 3, dtype=torch.int32, device="meta")))
    assert {x.device.type for x in results} == {"meta"}


_TRACED = {
    "alibi_slopes": lambda x, n: ops.alibi_slopes(n + 3, first=1, max_bias=n / 2, lengths=x, original_length=n),
    "causal_mask": lambda x, n: ops.causal_mask(x, 2 * n, dtype=torch.float16, fill=-1.5 * n),
    "next_glm_positions": lambda x, n: ops.next_glm_positions(x.view(-1, 2, 1)),
    "advance_glm_positions": lambda x, n: ops.advance_glm_positions(x.view(-1, 2, 1)),
    "split_starts": lambda x, n: ops.split_starts(x, n - 1),
}


@pytest.mark.parametrize("name", _TRACED)
def test_compiles_into_one_graph(name):
    torch.compiler.reset()
    compiled = torch.compile(_TRACED[name], fullgraph=True, backend="aot_eager")
    for n in (3, 4, 5):  # new sizes make it compile again, for symbolic ones
        traced, eager = torch.arange(2 * n), torch.arange(2 * n)
        assert_close(compiled(traced, n), _TRACED[name](eager, n))
        assert_same(traced, eager)


@pytest.mark.parametrize(
    ("error", "message", "call"),
    [
        (ValueError, "^heads", lambda: ops.alibi_slopes(0)),
        (ValueError, "^first", lambda: ops.alibi_slopes(4, first=4)),
        (ValueError, "^first", lambda: ops.alibi_slopes(4, first=-1)),
        (ValueError, "^count", lambda: ops.alibi_slopes(4, first=2, count=3)),
        (ValueError, "^max_bias", lambda: ops.alibi_slopes(4, max_bias=-1)),
        (ValueError, "both lengths and original_length", lambda: ops.alibi_slopes(4, lengths=ints([1]))),
        (ValueError, "both lengths and original_length", lambda: ops.alibi_slopes(4, original_length=8)),
        (ValueError, "^original_length", lambda: ops.alibi_slopes(4, lengths=ints([1]), original_length=0)),
        (ValueError, "^lengths", lambda: ops.alibi_slopes(4, lengths=ints([-1]), original_length=8)),
        (TypeError, "^lengths", lambda: ops.alibi_slopes(4, lengths=torch.ones(1), original_length=8)),
        (ValueError, "^device", lambda: ops.alibi_slopes(4, lengths=ints([1]), original_length=8, device="meta")),
        (TypeError, "^lengths", lambda: ops.causal_mask([1], 4)),
        (ValueError, "^lengths", lambda: ops.causal_mask(ints([[1]]), 4)),
        (ValueError, "^lengths", lambda: ops.causal_mask(ints([5]), 4)),
        (ValueError, "^lengths", lambda: ops.causal_mask(ints([-1]), 4)),
        (ValueError, "^size", lambda: ops.causal_mask(ints([1]), 4.0)),
        (ValueError, "^dtype", lambda: ops.causal_mask(ints([1]), 4, dtype=torch.bool)),
        (ValueError, "^fill", lambda: ops.causal_mask(ints([1]), 4, fill=math.nan)),
        (ValueError, "^fill", lambda: ops.causal_mask(ints([1]), 4, dtype=torch.float16, fill=-1e9)),
        (TypeError, "^fill", lambda: ops.causal_mask(ints([1]), 4, fill=None)),
        (ValueError, "^positions", lambda: ops.next_glm_positions(ints([[[1], [1], [1]]]))),
        (ValueError, "^positions", lambda: ops.next_glm_positions(ints([[[], []]]))),
        (TypeError, "^positions", lambda: ops.next_glm_positions(torch.ones(1, 2, 3))),
        (ValueError, "^positions", lambda: ops.advance_glm_positions(ints([[[1]]]))),
        (ValueError, "^positions", lambda: ops.advance_glm_positions(ints([[[1], [1]]]).expand(3, 2, 1))),
        (ValueError, "^starts", lambda: ops.split_starts(ints([]), 2)),
        (ValueError, "^starts", lambda: ops.split_starts(ints([1, 2]), 2)),
        (ValueError, "^starts", lambda: ops.split_starts(ints([0, 3, 2]), 2)),
        (TypeError, "^starts", lambda: ops.split_starts(torch.zeros(2), 2)),
        (ValueError, "^parts", lambda: ops.split_starts(ints([0, 3]), 0)),
        (ValueError, "^length", lambda: ops.chunk_starts(0, 2)),
        (ValueError, "^parts", lambda: ops.chunk_starts(4, -1)),
    ],
)
def test_bad_argument_is_named(error, message, call):
    with pytest.raises(error, match=message):
        call()
