"""Inputs on which inference kernels are known to go wrong."""

import itertools

import pytest
import torch

from tokenmill import ops, runtime
from tokenmill.formats import QUANTIZATIONS, PackedWeight

from ..tiers import mostly_exhaustive
from .cases import BF16, F16, paged


def attend(q, pages, **options):
    lse = torch.empty(q.shape[:2])
    return ops.paged_attention(q, **pages, **options, lse_out=lse), lse


def untouched(*shape):
    """Address space, which takes memory only where it is written."""
    return torch.empty(shape, dtype=BF16)


@pytest.mark.parametrize("in_place", [False, True])
def test_last_page_of_a_cache_beyond_32_bit_offsets(in_place):
    q, (k, v) = torch.randn(1, 3, 64).to(BF16), torch.randn(2, 16, 1, 64).to(BF16)
    small, pages = paged([k], [v], [1], 16), 2**21 + 2
    caches = untouched(pages, 2, 16, 64)
    k_cache, v_cache = caches[:, :1].view(pages, 1, 64, 16).mT if in_place else caches[:, :1], caches[:, 1:]
    ops.write_kv(k, v, k_cache, v_cache, torch.arange(16, dtype=torch.int32) + 16 * (pages - 1))
    large = small | {"k_cache": k_cache, "v_cache": v_cache, "page_table": torch.tensor([[pages - 1]]).int()}
    assert torch.equal(k_cache[-1, 0], k[:, 0])
    assert torch.equal(attend(q, large)[0], attend(q, small)[0])


def test_rows_beyond_32_bit_offsets():
    memory = untouched(3, 2**30 + 64)
    x, out = memory[:, :32].normal_(), memory[:, 32:64]
    weight, near = ops.pack_weight(torch.randn(32, 32).to(BF16)), x.contiguous()
    assert torch.equal(ops.linear(x, weight, out=out), ops.linear(near, weight))
    assert torch.equal(ops.rms_norm(x, out=out), ops.rms_norm(near))
    assert torch.equal(ops.embedding(torch.tensor([2], dtype=torch.int32), x), near[2:])
    assert torch.equal(ops.token_logprobs(x, torch.arange(3)), ops.token_logprobs(near, torch.arange(3)))


@pytest.mark.parametrize("layout", [(4, False), (16, True)])
@pytest.mark.parametrize("queries", [1, 13])
def test_unused_slots_may_hold_nan(backend, layout, queries):
    q, (k, v) = torch.randn(queries, 3, 16), torch.randn(2, 13, 1, 16)
    dirty, clean = (attend(q, paged([k], [v], [queries], *layout, unused))[0] for unused in (torch.nan, 0))
    assert torch.equal(dirty, clean)


def test_sequence_without_keys_gives_zero_and_merges_as_nothing(backend):
    keys = [torch.randn(n, 1, 8) for n in (5, 0, 3)]
    out, lse = attend(torch.randn(3, 2, 8), paged(keys, keys, [1, 1, 1], 4))
    assert (out[1] == 0).all()
    assert (lse[1] == -torch.inf).all()
    nothing = out[[1, 1, 1]], lse[[1, 1, 1]]
    for merged in (ops.merge_attention(out, lse, *nothing), ops.merge_attention(*nothing, out, lse)):
        torch.testing.assert_close(merged, (out, lse), rtol=0, atol=0)


def test_merged_halves_equal_the_whole(backend):
    q, (k, v) = torch.randn(3, 2, 8), torch.randn(2, 20, 1, 8)
    whole, *halves = (
        attend(q, paged([k[part]], [v[part]], [3], 4), causal=False) for part in (slice(20), slice(7), slice(7, 20))
    )
    torch.testing.assert_close(ops.merge_attention(*halves[0], *halves[1], out=halves[0][0]), whole)


@pytest.mark.parametrize(
    ("window", "seen"), [(None, ["11110", "11111"]), (2, ["00110", "00011"]), (1, ["00010", "00001"])]
)
def test_queries_are_the_last_positions(backend, window, seen):
    out, _ = attend(torch.zeros(2, 1, 5), paged([torch.ones(5, 1, 5)], [torch.eye(5)[:, None]], [2], 4), window=window)
    assert ["".join(str(int(weight > 0)) for weight in row) for row in out[:, 0]] == seen


@pytest.mark.parametrize("group", mostly_exhaustive([5, 6, 7, 16], "7"))
def test_unusual_head_and_page_sizes(group):
    for size, layout in itertools.product([72, 80, 96, 256], [(1, False), (3, False), (16, False), (16, True)]):
        keys, values = ([torch.randn(n, 2, size) for n in (141, 19)] for _ in range(2))
        q, pages = torch.randn(6, 2 * group, size), paged(keys, values, [1, 5], *layout)
        with ops.use_reference():
            expected = attend(q, pages)
        torch.testing.assert_close(attend(q, pages), expected)


def test_sliced_and_transposed_inputs_equal_their_copies():
    q, k, v = torch.randn(7, 8, 16).split([4, 2, 2], 1)
    pages = paged([k], [v], [7], 4)
    for view in (q, q.mT.contiguous().mT, q.transpose(0, 1).contiguous().transpose(0, 1), q[:1].expand(7, 4, 16)):
        copy = view.contiguous()
        assert torch.equal(attend(view, pages)[0], attend(copy, pages)[0])
        assert torch.equal(ops.rms_norm(view), ops.rms_norm(copy))
        assert torch.equal(ops.linear(view, k[:, 0]), ops.linear(copy, k[:, 0].contiguous()))


@pytest.mark.parametrize("operator", [ops.rms_norm, ops.hadamard, lambda x, out: ops.activate(x, "silu", out=out)])
def test_heads_of_a_fused_projection_are_changed_in_place(operator):
    fused = torch.randn(7, 8, 16)
    expected = torch.cat([fused[:, :2], operator(fused[:, 2:5], out=None), fused[:, 5:]], 1)
    operator(fused[:, 2:5], out=fused[:, 2:5])
    assert torch.equal(fused, expected)


def test_rope_angles_stay_precise_at_far_positions(backend):
    frequencies, x = 10000 ** -(torch.arange(32) / 32), torch.randn(1, 2, 64).to(BF16)
    turned = torch.complex(*x.double().chunk(2, -1)) * (15962j * frequencies.double()).exp()
    result = ops.rope(x, *ops.rope_tables(torch.arange(16000), frequencies), torch.tensor([15962]))
    # Half a bfloat16 step, and half a float32 step of an angle near 2^14 on values below 4.
    torch.testing.assert_close(result.double(), torch.cat([turned.real, turned.imag], -1), rtol=2**-8, atol=2**-9)


@pytest.mark.parametrize("size", [0, 1e-23, 1e-38, 1e-44])
@pytest.mark.parametrize("quant", QUANTIZATIONS)
def test_zero_and_tiny_blocks_stay_finite(backend, quant, size):
    x = torch.randn(3, 64) * size
    weight = ops.pack_weight(x, quant)
    rows = ops.quantize_rows(x, weight.group)
    assert (weight.dequantize().abs() <= 1.01 * x.abs().max()).all()
    assert (rows.dequantize().abs() <= 1.01 * x.abs().max()).all()
    assert (ops.linear(rows, weight).abs() <= 64 * x.double().abs().max() ** 2).all()
    if size == 1e-23:
        assert (rows.codes.abs().amax(1) == 127).all()


def test_quantize_saturates_and_rounds_to_even(backend):
    x, one = torch.tensor([1000, -1000, torch.inf, 0.5, 1.5, -2.5]), torch.ones(6)
    assert ops.quantize(x, one).tolist() == [127, -128, 127, 0, 2, -2]
    assert ops.quantize(x, one, dtype=torch.float8_e4m3fn).float().tolist() == [448, -448, 448, 0.5, 1.5, -2.5]


@pytest.mark.parametrize("quant", [None, "q8_0", "w8a8"])
def test_nan_input_spoils_its_own_row_only(backend, quant):
    x = torch.randn(3, 64)
    x[1, 40] = torch.nan
    result = ops.linear(x, ops.pack_weight(torch.randn(5, 64), quant))
    assert result.isnan().sum(1).tolist() == [0, 5, 0]


@pytest.mark.parametrize("quant", ["q8_0", "w8a8"])
def test_extreme_codes_multiply_exactly(lowering, quant):
    extremes = torch.tensor([127, -127, -128])
    codes = torch.cat([extremes[:, None].expand(3, 256), extremes[torch.randint(3, (20, 256))]])
    x = torch.cat([extremes[:2, None].expand(2, 256), extremes[torch.randint(2, (25, 256))]])
    weight = PackedWeight.zeros(QUANTIZATIONS[quant], (23, 256))
    weight.set_codes(codes, torch.ones(23, weight.scales.shape[1]))
    for rows in (11, 27):
        assert torch.equal(ops.linear(x[:rows].float(), weight), (x[:rows] @ codes.T).float())


@pytest.mark.parametrize("quant", [None, "q8_0"])
@pytest.mark.parametrize("dtype", [torch.float32, F16])
def test_deep_product_spans_several_blocks_of_rows(quant, dtype):
    x, weight = torch.randn(75, 4099).to(dtype), ops.pack_weight(torch.randn(35, 4099).to(dtype) / 256, quant)
    with runtime.configured(fixed_threads=2):
        result = ops.linear(x, weight, out=torch.empty(75, 35))
    with ops.use_reference():
        torch.testing.assert_close(result, ops.linear(x, weight, out=torch.empty(75, 35)))
