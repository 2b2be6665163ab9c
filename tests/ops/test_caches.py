"""Quantised caches and the forms of attention, against layouts and formulas written out by hand."""

import pytest
import torch
from torch.nn import functional

from tokenmill import ops, runtime
from tokenmill.kernels.cpu import jit

from ..tiers import mostly_exhaustive
from .cases import F8, paged


def sdpa(q, k, v, mask=None, scale=None):
    """For [tokens, heads, size]."""
    inputs = (x.double().transpose(0, 1) for x in (q, k, v))
    return functional.scaled_dot_product_attention(*inputs, mask, scale=scale, enable_gqa=True).transpose(0, 1).float()


def causal(queries, keys):
    return torch.ones(queries, keys, dtype=torch.bool).tril(keys - queries)


def empty_cache(pages, heads, page_size, size, nibbles=None):
    shape = [pages, heads, page_size, size]
    if nibbles:
        shape[nibbles] //= 2
    codes, scales = torch.zeros(shape, dtype=torch.int8), torch.full((pages, heads, page_size, 1), torch.nan)
    return ops.QuantizedTensor(codes, scales, nibbles=nibbles)


def test_the_even_index_takes_the_low_nibble(backend):
    one = torch.ones(1, 1, 1, 1)
    by_channel, by_token = (
        ops.QuantizedTensor(torch.zeros(shape, dtype=torch.int8), one, nibbles=nibbles, static=True)
        for nibbles, shape in ((-1, (1, 1, 2, 1)), (-2, (1, 1, 1, 2)))
    )
    for slot, values in ((1, [-2.0, 99]), (0, [1.0, -2])):  # the second write must keep the first one's nibbles
        ops.write_kv(*[torch.tensor([[values]])] * 2, by_channel, by_token, torch.tensor([slot]))
    assert by_channel.codes.view(torch.uint8).flatten().tolist() == [0xE1, 0x7E]
    assert by_token.codes.view(torch.uint8).flatten().tolist() == [0xE1, 0x7E]
    for cache in (by_channel, by_token):
        assert ops.read_cache(cache, torch.tensor([1, 0])).flatten().tolist() == [-2, 7, 1, -2]


def test_threads_do_not_lose_the_other_nibble_of_a_byte():
    x, slots = torch.randn(4096, 1, 32), torch.randperm(4096)
    caches = [empty_cache(256, 1, 16, 32, -2) for _ in range(2)]
    for threads, cache in zip((1, 3), caches, strict=True):
        with runtime.configured(fixed_threads=threads):
            ops.write_kv(x, None, cache, None, slots)
    assert torch.equal(caches[0].codes, caches[1].codes)
    assert ((ops.read_cache(caches[1], slots) - x).abs() <= x.abs().amax(-1, keepdim=True) / 14 + 1e-6).all()


@pytest.mark.parametrize(("codes", "top"), [("int8", 127), ("int4", 7), ("fp8", 448)])
def test_dynamic_scales_and_zero_groups(backend, codes, top):
    x = torch.tensor([[0.0, 0, 0, 0, 3, -1.5, 0, -3], [1e-23, 0, 0, 0, 1e-44, 0, 0, 0]])
    result = ops.quantize_groups(x, 4, codes=codes)
    torch.testing.assert_close(result.scales, x.view(2, 2, 4).abs().amax(-1) / top, rtol=1e-6, atol=0)
    torch.testing.assert_close(ops.dequantize(result)[:, [0, 1, 4, 7]], x[:, [0, 1, 4, 7]], rtol=1e-6, atol=1e-43)


@pytest.mark.parametrize("nibbles", [(None, None), (-1, -2)])
def test_attention_over_codes_has_the_bits_of_attention_over_their_values(nibbles):
    """The slots that are not written have NaN for their scales."""
    q, (k, v), slots = torch.randn(3, 4, 32), torch.randn(2, 149, 2, 32), torch.arange(149)
    caches = [empty_cache(25, 2, 6, 32, n) for n in nibbles]
    ops.write_kv(k, v, *caches, slots)
    plan = torch.arange(25)[None], torch.tensor([0, 3]), torch.tensor([149])
    lse, expected_lse = torch.empty(2, 3, 4)
    result = ops.paged_attention(q, *caches, *plan, lse_out=lse)
    keys, values = ([ops.read_cache(cache, slots)] for cache in caches)
    assert torch.equal(result, ops.paged_attention(q, **paged(keys, values, [3], 16), lse_out=expected_lse))
    assert torch.equal(lse, expected_lse)


@pytest.mark.parametrize("recent", mostly_exhaustive([0, 2, 9], "2"))
def test_older_keys_act_as_the_start_of_the_sequence(backend, recent):
    q, (k, v), cut = torch.randn(4, 2, 8), torch.randn(2, 20, 1, 8), 20 - recent
    old, options = paged([k[:cut]], [v[:cut]], [4], 3), {"window": 11, "alibi_slopes": torch.tensor([0.5, 0.1])}
    older = tuple(old[name] for name in ("k_cache", "v_cache", "page_table", "kv_lengths"))
    result = ops.paged_attention(q, **paged([k[cut:]], [v[cut:]], [4], 4), older=older, **options)
    with ops.use_reference():
        torch.testing.assert_close(result, ops.paged_attention(q, **paged([k], [v], [4], 4), **options))


@pytest.mark.parametrize("cache", ["k_cache", "v_cache"])
def test_the_result_may_not_overwrite_older_keys(cache):
    q, (k, v) = torch.randn(4, 1, 8), torch.randn(2, 4, 1, 8)
    old = paged([k], [v], [4], 4)
    older = tuple(old[name] for name in ("k_cache", "v_cache", "page_table", "kv_lengths"))
    with pytest.raises(ValueError, match=f"out overlaps older {cache}"):
        ops.paged_attention(q, **paged([k], [v], [4], 4), older=older, out=old[cache][-1].view(4, 1, 8))


def test_padded_and_packed_attention_are_sdpa(backend):
    q, (k, v), bias = torch.randn(2, 5, 6, 8), torch.randn(2, 2, 9, 2, 8), torch.randn(2, 6, 5, 9)
    expected = [
        sdpa(q[b], k[b, :n], v[b, :n], bias[b, ..., :n].double().masked_fill(~causal(5, n), -torch.inf))
        for b, n in enumerate((9, 6))
    ]
    padded = ops.attention(q, k, v, kv_lengths=torch.tensor([9, 6]), bias=bias)
    starts = {"query_starts": torch.tensor([0, 5, 10]), "kv_starts": torch.tensor([0, 9, 15])}
    packed = ops.attention(q.flatten(0, 1), k.flatten(0, 1)[:15], v.flatten(0, 1)[:15], bias=bias, **starts)
    torch.testing.assert_close(padded, torch.stack(expected))
    torch.testing.assert_close(packed, torch.cat(expected))


def test_window_on_both_sides(backend):
    inputs = torch.zeros(1, 5, 1, 5), torch.ones(1, 5, 1, 5), torch.eye(5)[None, :, None]
    lse = torch.empty(1, 5, 1)
    out = ops.attention(*inputs, kv_lengths=torch.tensor([5]), causal=False, window=(1, 2), lse_out=lse)
    torch.testing.assert_close(lse.flatten().exp(), torch.tensor([3.0, 4, 4, 3, 2]))
    assert ["".join(str(int(w > 0)) for w in row) for row in out[0, :, 0]] == [
        "11100",
        "11110",
        "01111",
        "00111",
        "00011",
    ]


def test_ggml_flash_attention_scales_its_mask_by_each_heads_slope():
    (q, k, v), mask = torch.randn(3, 1, 6, 7, 40).half(), -torch.rand(7, 7) * 9
    bias = ops.alibi_slopes(6)[:, None, None] * mask
    result = ops.attention(*(x.transpose(1, 2) for x in (q, k, v)), causal=False, bias=bias[None])
    expected = (q.double() @ k.double().mT / 40**0.5 + bias).softmax(-1) @ v.double()
    torch.testing.assert_close(result, expected.transpose(1, 2).half())


def test_no_keys_at_all(backend):
    nothing = torch.empty(2, 0, 1, 4)
    assert torch.equal(ops.attention(torch.ones(2, 3, 1, 4), nothing, nothing), torch.zeros(2, 3, 1, 4))


def test_mla_is_causal_attention_whose_value_is_its_key():
    """Splitting the longer context changes no bit."""
    queries, (q, q_rope) = [3, 1], (torch.randn(4, 16, size) / 4 for size in (512, 64))
    latents, ropes = ([torch.randn(n, 1, size) for n in (130, 700)] for size in (512, 64))
    plan, results = paged(latents, ropes, queries, 128).values(), []
    for threads in (1, 3):
        with runtime.configured(fixed_threads=threads):
            results.append(ops.mla_attention(q, q_rope, *plan, scale=0.1))
    parts = zip(torch.cat([q, q_rope], 2).split(queries), latents, ropes, strict=True)
    expected = [sdpa(rows, torch.cat([c, r], 2), c, causal(len(rows), len(c)), 0.1) for rows, c, r in parts]
    torch.testing.assert_close(results[0], torch.cat(expected))
    assert torch.equal(*results)


def test_attention_memory_grows_with_the_length_and_not_its_square(monkeypatch):
    def extra_bytes(length):
        sizes, x = [], torch.empty(1, length, 2, 64)

        def note(kernel, tasks, problem, scratch_bytes):
            sizes.append(scratch_bytes + problem.split_partials.nbytes)

        monkeypatch.setattr(jit.Kernel, "launch", note)
        with runtime.configured(fixed_threads=2):
            ops.attention(x, x, x)
        return max(sizes)

    assert extra_bytes(2**17) <= 8 * extra_bytes(2**14)
    assert extra_bytes(2**17) < 2**24


def test_each_sequence_turns_keys_by_its_own_table_into_an_int8_cache(backend):
    q, k, cache = torch.randn(2, 1, 8), torch.randn(2, 1, 8), empty_cache(1, 1, 2, 8)
    cos, sin = ops.rope_tables(torch.arange(4), torch.rand(2, 4), interleaved=True)
    positions, tables = torch.tensor([3, 3]), torch.tensor([1, 0])
    expected = [
        ops.rope(k[i, None].clone(), cos[t], sin[t], positions[:1], interleaved=True) for i, t in enumerate(tables)
    ]
    ops.rope_write_kv(q, k, None, cos, sin, positions, cache, None, torch.arange(2), interleaved=True, tables=tables)
    torch.testing.assert_close(ops.read_cache(cache, torch.arange(2)), torch.cat(expected), rtol=0, atol=4 / 254)


@pytest.mark.parametrize("last", [False, True])
def test_head_norms_come_before_or_after_the_rotation(backend, last):
    (q, k), weight, cache = torch.randn(2, 3, 2, 8), torch.randn(8), torch.zeros(1, 2, 3, 8)
    rotation, norm = (*ops.rope_tables(torch.arange(3), torch.rand(4)), torch.arange(3)), ops.Norm(weight, eps=0.1)
    steps = [lambda x: functional.rms_norm(x, (8,), weight, 0.1), lambda x: ops.rope(x.clone(), *rotation)]
    expected = [steps[not last](steps[last](x)) for x in (q, k)]
    ops.rope_write_kv(q, k, None, *rotation, cache, None, torch.arange(3), q_norm=norm, k_norm=norm, norm_last=last)
    torch.testing.assert_close([q, cache[0].transpose(0, 1)], expected)


@pytest.mark.parametrize("dtype", [torch.bool, torch.int16, F8, torch.float64])
def test_pages_of_any_dtype_and_layout_are_copied_exactly(dtype):
    cache = (torch.randn(6, 3, 4, 5, 7) * 9).to(dtype).permute(0, 3, 1, 4, 2)[:, :4, :2, ::2]
    expected = cache.double()[[0, 1, 1, 3, 1, 0]]
    ops.copy_pages(cache, torch.tensor([1, 1, 0]), torch.tensor([2, 4, 5]))
    assert torch.equal(cache.double(), expected)


def test_a_bad_page_of_a_later_cache_leaves_the_earlier_ones_alone():
    first = torch.arange(4.0)
    with pytest.raises(ValueError, match="targets"):
        ops.copy_pages([first, torch.zeros(3)], torch.tensor([0]), torch.tensor([3]))
    assert first.tolist() == [0, 1, 2, 3]
