"""Known answers for the operators of speculative decoding."""

import pytest
import torch

from tokenmill import ops

pytestmark = pytest.mark.usefixtures("backend")
END, EOS = 50, 2


def propose(prompt, output, draft, rows=1, **options):
    drafts, counts = torch.tensor([draft + [-1] * (6 - len(draft))] * rows), torch.tensor([len(draft)] * rows)
    texts = [torch.tensor([part] * rows) for text in (prompt, output) for part in (text, len(text))]
    ops.propose_ngrams(drafts, counts, *texts, **options)
    assert (drafts >= 0).sum(1).tolist() == counts.tolist()
    return [row[:count] for row, count in zip(drafts.tolist(), counts, strict=True)]


def test_ngrams_extend_the_guesses_of_a_head():
    call = list(range(10)), [10, 9, 8, 7, 6, 10, 9, 8, 7], [8, 7], 2
    assert propose(*call, max_lengths=torch.tensor([512, 512])) == [[8, 7, 6, 10, 9, 8]] * 2
    assert propose(*call, max_lengths=torch.tensor([10, 9])) == [[8, 7, 6], [8, 7]]
    assert propose(*call, step_tokens=6) == [[8, 7, 6, 10, 9], [8, 7]]


def test_the_longest_match_wins_and_then_the_prompt_and_then_the_leftmost():
    assert propose([2, 3, 40], [1, 2, 3, 41, 1, 2, 3], [3]) == [[3, 41, 1, 2]]
    assert propose([2, 3, 40, 2, 3, 42], [2, 3, 41, 2, 3], [3]) == [[3, 40, 2, 3, 42]]
    assert propose([1, 2, 3], [0, 2, 3], [3]) == [[3]]


def test_verification_ends_at_a_wrong_guess_a_stop_or_the_length_limit():
    drafts, counts = torch.tensor([[9, 5, 6, 7]] * 3 + [[9, EOS, 6, 7]] * 2), torch.tensor([4, 4, 4, 0, 4])
    targets = torch.tensor([5, 6, 7, 8, 5, 1, 7, 8, 5, 6, 7, 8, EOS, 6, 7, 8])
    verdict = ops.verify_drafts(
        drafts, counts, targets, stop_ids=torch.tensor([EOS]), remaining=torch.tensor([9, 9, 3, 9, 9])
    )
    assert verdict.tokens.tolist() == [[5, 6, 7, 8], [5, 1, -1, -1], [5, 6, EOS, -1], [-1] * 4, [EOS, -1, -1, -1]]
    assert verdict.counts.tolist() == [4, 2, 3, 0, 1]
    assert verdict.stopped.tolist() == [0, 0, 1, 0, 1]


@pytest.mark.parametrize(
    ("tokens", "thinking", "budget", "expected"),
    [
        ([11, 12, 13], 1, 9, ([11, END, -1], 2, 9, 0, 0)),
        ([11, 12, EOS], 1, 10, ([11, 12, END], 3, 10, 0, 0)),
        ([11, 12, EOS], 1, 0, ([11, 12, END], 3, 10, 0, 0)),
        ([END, 12, EOS], 1, 9, ([END, 12, EOS], 3, 10, 0, 1)),
        ([11, 12, 13], 1, 11, ([11, 12, 13], 3, 10, 1, 0)),
        ([11, 12, EOS], 0, 9, ([11, 12, EOS], 3, 10, 0, 1)),
    ],
)
def test_thinking_limit(tokens, thinking, budget, expected):
    *state, stopped = (torch.tensor([value]) for value in (tokens, 3, 10, thinking, int(EOS in tokens)))
    ops.limit_thinking(*state, torch.tensor([budget]), END, stop_ids=torch.tensor([EOS]), stopped=stopped)
    assert tuple(part.tolist()[0] for part in (*state, stopped)) == expected


def test_bad_arguments_are_refused():
    drafts, one = torch.zeros(1, 3, dtype=torch.int64), torch.ones(1, dtype=torch.int64)
    with pytest.raises(ValueError, match="counts sum to 2, but targets has only 1"):
        ops.verify_drafts(drafts, 2 * one, one)
    with pytest.raises((ValueError, IndexError), match="prompt_lengths"):
        ops.propose_ngrams(drafts, one, drafts.clone(), 4 * one, drafts.clone(), one.clone())
    with pytest.raises(ValueError, match="overlap"):
        ops.limit_thinking(drafts, one, one, one.clone(), one.clone(), END)
