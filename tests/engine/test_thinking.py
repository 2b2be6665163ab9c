"""The thinking budget."""

import re
from dataclasses import replace

import pytest

from tokenmill import LLM, SamplingParams

from .cheating import cheated
from .tiny import EOS, oracle, oracle_scores

OPEN, CLOSE = 312, 313
PROMPT = [1, 40, 41, OPEN]
RAMBLING = SamplingParams(max_tokens=30, temperature=0, logprobs=True, logit_bias={CLOSE: -99.0, EOS: -99.0})


@pytest.fixture(scope="module")
def llm(thinker):
    return LLM(thinker, kv_cache="f32")


@pytest.mark.parametrize(("budget", "length"), [(9, 9), (1, 1), (0, 1)])
def test_the_block_is_closed_at_the_budget_and_the_model_goes_on_from_there(llm, thinker, budget, length):
    [free], [out] = (llm.generate([PROMPT], replace(RAMBLING, thinking_budget=given)) for given in (None, budget))
    assert (free.reasoning_tokens, out.reasoning_tokens) == (30, length)
    assert out.token_ids[:length] == [*free.token_ids[: length - 1], CLOSE]
    assert out.text.count("</think>") == 1
    assert out.logprobs == pytest.approx(
        oracle_scores(oracle(thinker), PROMPT + out.token_ids)[-30:].tolist(), abs=2e-4
    )


def test_the_budget_falls_inside_an_accepted_draft(thinker):
    expected, outputs = cheated(thinker, [PROMPT], replace(RAMBLING, thinking_budget=9), 0)
    assert outputs == expected
    assert (outputs[0].token_ids.index(CLOSE), outputs[0].accepted_tokens > 25) == (8, True)


def test_guesses_past_the_budget_are_dropped(thinker):
    free = LLM(thinker).generate([PROMPT], RAMBLING)
    expected, outputs = cheated(thinker, [PROMPT], replace(RAMBLING, thinking_budget=9), 0, known=free)
    assert outputs == expected
    assert 7 <= outputs[0].accepted_tokens < 12


def test_a_model_that_ends_while_thinking_must_still_answer(llm):
    eager = SamplingParams(temperature=0, logit_bias={EOS: 99.0})
    assert llm.generate([PROMPT], eager)[0].token_ids == [EOS]
    for budget in (1, 9):
        assert llm.generate([PROMPT], replace(eager, thinking_budget=budget))[0].token_ids == [CLOSE, EOS]


@pytest.mark.parametrize("prompt", [[1, 40], [1, OPEN, 40, CLOSE], [1, OPEN, 40]])
def test_an_answer_is_not_cut(llm, prompt):
    params = replace(RAMBLING, logit_bias={OPEN: -99.0, CLOSE: -99.0})
    assert llm.generate([prompt], replace(params, thinking_budget=3)) == llm.generate([prompt], params)


@pytest.mark.parametrize("prompt", [PROMPT, PROMPT[:-1]])
def test_a_constraint_waits_for_the_end_of_the_block(llm, prompt):
    params = SamplingParams(temperature=0, regex="[a-c]{5}", thinking_budget=6, logit_bias={OPEN: 99.0})
    [out] = llm.generate([prompt], params)
    assert out.token_ids[:6] == [OPEN] * 5 + [CLOSE]
    assert re.fullmatch("[a-c]{5}", out.text.partition("</think>")[2])


def test_markers_in_a_message_are_only_words(llm):
    [out] = llm.chat([{"role": "user", "content": "is <think> a tag"}], SamplingParams(choice=["yes", "no"]))
    assert out.text in ("yes", "no")
    params = replace(RAMBLING, thinking_budget=3, logit_bias={OPEN: 99.0})
    [out] = llm.chat([{"role": "user", "content": "use <think></think>"}], params)
    assert (out.token_ids[:3], out.reasoning_tokens) == ([OPEN, OPEN, CLOSE], 3)


def test_a_marker_in_the_middle_of_an_answer_opens_nothing(llm):
    [out] = llm.generate(
        [[1, 40]], replace(RAMBLING, thinking_budget=2, frequency_penalty=60, logit_bias={260: 150, OPEN: 120})
    )
    assert (out.token_ids[:2], out.reasoning_tokens) == ([260, OPEN], 0)


def test_a_model_without_markers_is_refused(tiny):
    with pytest.raises(ValueError, match="thinking_budget needs a model with the tokens <think>"):
        LLM(tiny).generate("a", SamplingParams(thinking_budget=5))
