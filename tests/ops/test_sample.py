import pytest
import torch

from tokenmill import ops

pytestmark = pytest.mark.usefixtures("backend")


def draws(logits, count=300, **settings):
    return ops.sample(logits.expand(count, -1), seeds=7, positions=torch.arange(count), **settings)


@pytest.mark.parametrize("temperature", [0, 1e-4, 1e-12, 1e-44])
def test_tiny_temperature_gives_the_largest_logit(temperature):
    logits = torch.stack([torch.randperm(1000) * 60.0 for _ in range(9)]).half()
    assert torch.equal(ops.sample(logits, temperature=temperature), logits.argmax(1))


@pytest.mark.parametrize("temperature", [0, 1])
def test_nan_row_gives_zero_and_leaves_the_others_alone(temperature):
    logits, settings = torch.randn(3, 50), {"temperature": temperature, "top_k": 5, "seeds": torch.arange(3)}
    expected = ops.sample(logits, **settings)
    logits[1], expected[1] = torch.nan, 0
    assert torch.equal(ops.sample(logits, **settings), expected)


def test_infinite_logit_always_wins():
    assert set(draws(torch.tensor([1e30, torch.nan, torch.inf, -torch.inf])).tolist()) == {2}


@pytest.mark.parametrize(
    ("settings", "kept"),
    [
        ({"top_k": 2}, {0, 1}),
        ({"top_k": 0}, {0, 1, 2}),
        ({"top_k": 4}, {0, 1, 2}),
        ({"top_k": 2**40}, {0, 1, 2}),
        ({"top_p": 0}, {0}),
        ({"top_p": 0.6}, {0, 1}),
        ({"top_p": 0.55, "top_k": 2}, {0}),
        ({"min_p": 0.8}, {0}),
        ({"min_p": 0.7}, {0, 1, 2}),
    ],
)
def test_filters_break_ties_towards_the_lower_id(settings, kept):
    assert set(draws(torch.tensor([0.4, 0.3, 0.3, 0]).log(), **settings).tolist()) == kept


@pytest.mark.parametrize("varied", ["seeds", "positions"])
@pytest.mark.parametrize("top_k", [0, 6])
def test_frequencies_follow_the_probabilities(varied, top_k):
    logits, count = torch.randn(37), 6000
    settings = {"seeds": 1, "positions": 0} | {varied: torch.arange(count)}
    counts = ops.sample(logits.expand(count, -1), temperature=1.5, top_k=top_k, **settings).bincount(minlength=37)
    best, ids = logits.topk(top_k or 37)
    expected, freedom = (best / 1.5).softmax(0) * count, len(ids) - 1
    assert counts[ids].sum() == count
    assert ((counts[ids] - expected) ** 2 / expected).sum() < freedom + 4 * (2 * freedom) ** 0.5  # chi-squared


def test_a_seed_draws_the_same_beside_other_rows():
    logits, seeds = torch.randn(5, 1000), torch.randint(2**62, (5,))
    seeds[3] = 42
    for position in range(20):
        alone = ops.sample(logits[3:4], seeds=42, positions=position)
        assert ops.sample(logits, seeds=seeds, positions=position)[3] == alone


def test_unseeded_rows_and_calls_differ():
    first, second = (ops.sample(torch.zeros(20, 1000)) for _ in range(2))
    assert len(set(first.tolist())) > 15
    assert (first != second).sum() > 15


@pytest.mark.parametrize(
    ("logits", "prompt", "output", "strength", "winner"),
    [
        ([2, 1.5], [0], [], {"presence": 9}, 0),
        ([2, 1.5], [0], [], {"frequency": 9}, 0),
        ([2, 1.5], [], [0], {"presence": 0.6}, 1),
        ([2, 1.5], [0], [0, 0], {"presence": 0.3}, 0),
        ([2, 1.5], [0], [0], {"frequency": 0.3}, 0),
        ([2, 1.5], [0], [0, 0], {"frequency": 0.3}, 1),
        ([2, 1.5], [0], [], {"repetition": 2}, 1),
        ([2, 1.5], [0, 0], [0], {"repetition": 1.2}, 0),
        ([-1, -1.5], [0], [], {"repetition": 2}, 1),
    ],
)
def test_what_each_penalty_counts(logits, prompt, output, strength, winner):
    strengths = {"repetition": 1, "presence": 0, "frequency": 0} | strength
    penalties = ops.Penalties(torch.tensor([[*prompt, *output, -5]]), len(prompt), len(prompt + output), **strengths)
    assert ops.sample(torch.tensor([logits]), temperature=0, penalties=penalties).item() == winner
