"""The operators that span ranks, against the same work on one."""

import pytest
import torch

import tokenmill.compat.torch_mlu_ops as tmo
from tokenmill import ops
from tokenmill.parallel import Communicator, Shard, shared_memory

from .threads import on_ranks


def own(group, x, dim=-1):
    return x.tensor_split(group.size(), dim)[group.rank()].contiguous()


def on_first(group, x):
    return x if group.rank() == 0 else None


def assert_all_close(results, expected, atol=2e-5):
    for result in results:
        torch.testing.assert_close(result, expected, atol=atol, rtol=0)


@pytest.mark.parametrize("ranks", [2, 3, 5])
@pytest.mark.parametrize("in_memory", [False, True])
def test_a_sum_is_taken_in_order_of_rank(ranks, in_memory, tmp_path, monkeypatch):
    monkeypatch.setattr(shared_memory, "BUFFER_BYTES", 1 << 16)
    batches = [torch.randn(ranks, size) for size in (0, 1, 7, 12_000, 50_000, *[3] * 30)]

    def summed(group):
        communicator = Communicator(group)
        communicator = (
            shared_memory.SharedMemoryCommunicator(group, communicator.finish, tuple, tmp_path)
            if in_memory
            else communicator
        )
        for x in (own := [terms[group.rank()].clone() for terms in batches]):
            communicator.sum(x)
        return own

    assert_all_close(on_ranks(ranks, summed), [sum(terms) for terms in batches], atol=0)


@pytest.mark.parametrize(("rows", "block"), [(0, None), (5, None), (11, 3)])
def test_linear_all_reduce(rows, block):
    x, weight, bias, residual = (
        torch.randn(2, rows, 96),
        torch.randn(7, 96) / 10,
        torch.randn(7),
        torch.randn(2, rows, 7),
    )

    def run(group):
        parts, packed = (on_first(group, bias),), ops.pack_weight(own(group, weight), "q8_0")
        options = {"residual": on_first(group, residual), "scale": 0.5, "block": block}
        plain = ops.linear_all_reduce(group, own(group, x), own(group, weight), *parts, **options)
        return plain, ops.linear_all_reduce(group, ops.quantize_rows(own(group, x), 32), packed, *parts, **options)

    plain, quantized = zip(*on_ranks(3, run), strict=True)
    assert_all_close(plain, 0.5 * (x @ weight.T + bias) + residual)
    assert_all_close(quantized, ops.linear(x, ops.pack_weight(weight, "q8_0"), bias, residual=residual, scale=0.5))


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("lengths", [[9], [40, 23], [5, 0, 130, 17]], ids=str)
def test_ring_attention(lengths, causal):
    q, k, v = (torch.randn(2, sum(lengths), *shape) for shape in ((6, 24), (2, 24), (2, 10)))
    lse = torch.empty(q.shape[:3])
    with ops.use_reference():
        expected = ops.attention(q, k, v, causal=causal, softcap=5.0, lse_out=lse)

    def run(group):
        runs, sums = [x.split(lengths, 1)[group.rank()] for x in (q, k, v)], torch.empty(2, lengths[group.rank()], 6)
        return ops.ring_attention(group, *runs, causal=causal, softcap=5.0, lse_out=sums), sums

    results = [torch.cat(parts, 1) for parts in zip(*on_ranks(len(lengths), run), strict=True)]
    torch.testing.assert_close(results, [expected, lse], atol=2e-5, rtol=0)


@pytest.mark.parametrize("quant", [None, "q4_0"])
def test_dispatched_experts_give_the_bits_of_one_process(quant):
    tokens, x, (up, gate), down = (
        [6, 0, 11],
        torch.randn(17, 40),
        torch.randn(2, 7, 50, 40) / 6,
        torch.randn(7, 40, 50) / 7,
    )
    weights, experts = ops.route(torch.randn(17, 7), 3)

    def run(group):
        first, second, third = (ops.pack_experts(own(group, w, 0), quant) for w in (up, down, gate))
        mine = [values.split(tokens)[group.rank()] for values in (x, weights, experts)]
        return ops.expert_parallel_moe(group, *mine, first, second, gate=third, residual=mine[0])

    first, second, third = (ops.pack_experts(w, quant) for w in (up, down, gate))
    assert torch.equal(
        torch.cat(on_ranks(3, run)), ops.fused_moe(x, weights, experts, first, second, gate=third, residual=x)
    )


def test_the_functions_of_torch_mlu_ops():
    a, b, c, bias = torch.randn(9, 64), torch.randn(5, 64) / 8, torch.randn(9, 5), torch.randn(5)
    codes, scales = (b * 300).round().clamp(-127, 127).char(), torch.rand(5) / 300
    (q, k, v), smooth, logits = torch.randn(3, 2, 6, 4, 16), torch.rand(64) + 0.5, torch.randn(9, 4)
    w1, w2 = torch.randn(4, 20, 64) / 8, torch.randn(4, 64, 10) / 3
    coded, moe = ops.quantize_rows(a), ([None] * 7, 2, True, True, "silu")

    def run(group):
        heads, weight = [own(group, x, 2) for x in (q, k, v)], (own(group, codes), scales)
        experts = a, logits, own(group, w1, 0), own(group, w2, 0), *moe[0], *moe[1:]
        return (
            tmo.matmul_allreduce(group, own(group, a), own(group, b), bias, c, 0.5, 2.0, 4),
            tmo.smooth_quant_matmul_allreduce(
                group, own(group, coded.codes), coded.scales[:, 0], *weight, torch.float32
            ),
            tmo.flash_attn_sq_mm_allreduce(
                group, *heads, *[None] * 4, own(group, smooth), *weight, None, 6, 6, 0.25, True
            ),
            tmo.fused_moe(*experts, 2 * group.rank(), 3, group),
        )

    products, quantized, attended, mixed = zip(*on_ranks(2, run), strict=True)
    assert_all_close(products, 0.5 * (a @ b.T + 2 * bias) + 4 * c)
    assert_all_close(quantized, coded.dequantize() @ (codes * scales[:, None]).T)
    halves = (ops.attention(q, k, v, scale=0.25).view(12, 64) * smooth).chunk(2, 1)
    rounded = torch.cat([ops.quantize_rows(half).dequantize() for half in halves], 1)
    assert_all_close(attended, rounded @ (codes * scales[:, None]).T)
    assert_all_close(mixed, tmo.fused_moe(a, logits, w1, w2, *moe[0], *moe[1:]))


def test_one_ranks_bad_expert_is_an_error_on_all():
    def run(group):
        one = torch.ones(1, 1)
        with pytest.raises(ValueError, match="experts must be between 0 and 1, but holds 7"):
            ops.expert_parallel_moe(group, one, one, torch.tensor([[7 * group.rank()]]), one[None], one[None])

    on_ranks(2, run)


def test_backward_does_not_pass_over_what_has_travelled():
    def run(group):
        x = torch.ones(1, 4, requires_grad=True)
        heads = x.view(1, 1, 1, 4)
        experts = torch.ones(1, 4, 4)
        for result in (
            ops.linear_all_reduce(group, x, experts[0]),
            ops.ring_attention(group, heads.detach(), heads, heads, causal=False),
            ops.expert_parallel_moe(group, x, torch.ones(1, 1), torch.tensor([[1]]), experts, experts),
        ):
            with pytest.raises(RuntimeError, match="has no gradient"):
                torch.autograd.grad((x + result).sum(), x)

    on_ranks(2, run)


def test_a_group_is_needed():
    x = torch.zeros(1, 2, 1, 4)
    with pytest.raises(TypeError, match=r"group must be a torch\.distributed"):
        ops.ring_attention(None, x, x, x)
    with pytest.raises(TypeError, match="cncl_comm must be"):
        tmo.matmul_allreduce(0, x[0, 0], x[0, 0])


@pytest.mark.parametrize(("heads", "kv_heads"), [(9, 3), (6, 2), (32, 8), (7, 1), (15, 5)])
def test_each_head_has_one_rank(heads, kv_heads):
    for ranks in range(1, heads + 1):
        parts = [Shard(rank, ranks).of_heads(heads, kv_heads) for rank in range(ranks)]
        assert [head for queries, _ in parts for head in queries] == list(range(heads))
        for queries, keys in parts:
            assert sorted({head // (heads // kv_heads) for head in queries}) == list(keys) != []


@pytest.mark.parametrize("count", [4, 37, 109, 1536, 11008, 14336])
def test_channels_are_cut_between_groups(count):
    for ranks in (2, 3, 4):
        parts = [range(count)[Shard(rank, ranks).of_channels(count)] for rank in range(ranks)]
        assert [channel for part in parts for channel in part] == list(range(count))
        assert all(part and (count < 32 * ranks or part.start % 32 == 0) for part in parts)
