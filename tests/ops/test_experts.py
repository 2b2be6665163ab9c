"""Mixtures of experts, against worked examples and plain loops."""

import pytest
import torch

from tokenmill import ops, runtime


def layer(quant=None, count=6, width=40, inner=50):
    shapes = {"up": (inner, width), "gate": (inner, width), "down": (width, inner)}
    return {name: ops.pack_experts(torch.randn(count, *shape) / 7, quant) for name, shape in shapes.items()}


def test_sorting_example(backend):
    tokens, rows, offsets = ops.sort_by_expert(torch.tensor([[1, 0], [2, 1], [0, 1]]), 4)
    assert tokens.tolist() == [0, 2, 0, 1, 2, 1]
    assert rows.flatten().tolist() == [2, 0, 5, 3, 1, 4]
    assert offsets.tolist() == [0, 2, 5, 6, 6]


def test_combining_example(backend):
    results = torch.tensor([[1.0, 2, 1, 1], [1, 1, 1, 2], [2, 1, 1, 1], [1, 1, 1, 1]])
    weights, residual = torch.tensor([[0.0, 0], [1, 1]]), torch.tensor([[1.0] * 4, [0] * 4])
    out = ops.combine_experts(results, weights, torch.arange(4).view(2, 2), residual=residual)
    assert out.tolist() == [[1, 1, 1, 1], [3, 2, 2, 2]]


def test_groups_rank_by_two_biased_scores_and_no_dropped_expert_wins(backend):
    scores = torch.tensor([[0.9, 0.1, 0.1, 0.6, 0.7, 0.2]])
    weights, experts = ops.route(
        scores.logit(), 3, scoring="sigmoid", bias=torch.full((6,), -5.0), groups=2, best_groups=1
    )
    assert experts.tolist() == [[4, 3, 5]]
    torch.testing.assert_close(weights, torch.tensor([[0.7, 0.6, 0.2]]))
    assert ops.route(scores.logit(), 3, scoring="sigmoid", groups=2, best_groups=1)[1].tolist() == [[0, 1, 2]]


@pytest.mark.parametrize("value", [0.0, torch.nan, -torch.inf])
def test_equal_or_undefined_scores_choose_the_first_experts_once_each(backend, value):
    assert ops.route(torch.full((1, 40), value), 3, groups=4, best_groups=2)[1].tolist() == [[0, 1, 2]]


def test_fused_moe_is_a_loop_over_experts(backend):
    packed, x, logits = layer(), torch.randn(9, 40), torch.randn(9, 6)
    up, gate, down = (matrices.dequantize() for matrices in packed.values())
    top = logits.softmax(-1).topk(2)
    expected = torch.zeros(9, 40)
    for token, (shares, chosen) in enumerate(
        zip(top.values / top.values.sum(-1, keepdim=True), top.indices, strict=True)
    ):
        for share, e in zip(shares, chosen, strict=True):
            expected[token] += share * down[e] @ (torch.nn.functional.silu(gate[e] @ x[token]) * (up[e] @ x[token]))
    torch.testing.assert_close(ops.fused_moe(x, *ops.route(logits, 2, normalize="chosen"), **packed), expected)


@pytest.mark.parametrize("quant", [None, "q4_0", "w8a8"])
def test_a_token_has_the_same_bits_alone_in_a_batch_or_replayed(quant):
    packed, x, logits = layer(quant), torch.randn(70, 40), torch.randn(70, 6)
    together = ops.fused_moe(x, *ops.route(logits, 3), **packed)
    one, its_logits = torch.zeros(1, 40), torch.zeros(1, 6)
    with runtime.record() as recording:
        alone = ops.fused_moe(one, *ops.route(its_logits, 3), **packed)
    for token in range(0, 70, 7):
        one[0], its_logits[0] = x[token], logits[token]
        recording.replay()
        assert torch.equal(alone[0], together[token])


@pytest.mark.parametrize(
    ("call", "name"),
    [
        (lambda: ops.route(torch.zeros(2, 6), 7), "top_k"),
        (lambda: ops.route(torch.zeros(2, 6), 4, groups=2, best_groups=1), "top_k"),
        (lambda: ops.route(torch.zeros(2, 6), 1, groups=4, best_groups=1), "groups"),
        (lambda: ops.route(torch.zeros(2, 6), 1, groups=2), "best_groups"),
        (lambda: ops.route(torch.zeros(2, 6), 1, eps=1e-6), "eps"),
        (lambda: ops.route(torch.zeros(2, 6), 1, normalize="all", eps=-1), "eps"),
        (lambda: ops.sort_by_expert(torch.tensor([[4]]), 4), "experts"),
        (lambda: ops.sort_by_expert(torch.tensor([[-1]]), 4), "experts"),
        (lambda: ops.combine_experts(torch.zeros(2, 3), torch.ones(1, 1), torch.tensor([[2]])), "rows"),
        (lambda: ops.grouped_linear(torch.zeros(3, 40), layer(count=2)["up"], torch.tensor([0, 2, 4])), "offsets"),
        (lambda: ops.grouped_linear(torch.zeros(3, 40), layer(count=2)["up"], torch.tensor([0, 2, 1])), "offsets"),
        (lambda: ops.grouped_linear(torch.zeros(3, 40), torch.zeros(2, 5, 41), torch.tensor([0, 2, 3])), "weight"),
        (lambda: ops.fused_moe(torch.zeros(1, 40), torch.ones(1, 1), torch.tensor([[6]]), **layer()), "experts"),
    ],
)
def test_a_bad_argument_is_named(call, name):
    with pytest.raises((TypeError, ValueError), match=name):
        call()
