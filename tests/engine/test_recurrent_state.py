"""Recurrent state through prefix hits, shared prompts, reused slots and rejected drafts."""

import pytest

from tokenmill import LLM, SamplingParams
from tokenmill.engine.runner import ModelRunner

from .cheating import cheated
from .tiny import random_ids

PARAMS = SamplingParams(max_tokens=6, seed=0, logprobs=True, ignore_eos=True)
SYSTEM = random_ids(70)


@pytest.fixture(scope="module")
def alone(checkpoints):
    return lambda prompt, params=PARAMS: LLM(checkpoints("qwen3_next"), prefix_cache=False).generate([prompt], params)


def test_prompts_resume_from_snapshots(checkpoints, alone):
    llm = LLM(checkpoints("qwen3_next"))
    first, second, third = (SYSTEM + random_ids(30, seed) for seed in (1, 2, 3))
    # The second prompt shows where prompts part, and leaves a snapshot there for the third.
    for prompt, cached in [(first, 0), (first, 96), (first + SYSTEM, 96), (second, 0), (third, 64)]:
        outputs = llm.generate([prompt], PARAMS)
        assert outputs == alone(prompt)
        assert outputs[0].cached_tokens == cached


def test_samples_compute_their_prompt_once(checkpoints, alone):
    params = SamplingParams(max_tokens=6, seed=0, n=4, logprobs=True)
    outputs = LLM(checkpoints("qwen3_next"), step_tokens=50).generate([SYSTEM], params)
    assert outputs == alone(SYSTEM, params)
    assert [out.cached_tokens for out in outputs] == [0, 64, 64, 64]


@pytest.mark.parametrize("step_tokens", [1, 512])
def test_a_reused_slot_starts_from_zero(checkpoints, alone, step_tokens):
    llm = LLM(checkpoints("qwen3_next"), max_sequences=1, step_tokens=step_tokens)
    for prompt in (SYSTEM[:20], [7], [8, 9]):
        assert llm.generate([prompt], PARAMS) == alone(prompt)


def test_every_sample_has_all_prompt_scores_after_a_preemption(checkpoints):
    long, short = random_ids(140), random_ids(40, 1)
    params = [SamplingParams(max_tokens=count, seed=0, ignore_eos=True) for count in (60, 14)]
    params.append(SamplingParams(max_tokens=1, n=2, prompt_logprobs=True))
    outputs = LLM(checkpoints("qwen3_next"), cache_tokens=352, step_tokens=12).generate([long, short, long], params)
    assert [len(out.prompt_logprobs) for out in outputs[2:]] == [140, 140]


def test_snapshots_are_evicted_and_every_slot_comes_back(checkpoints, alone):
    llm = LLM(checkpoints("qwen3_next"), max_sequences=1, speculate="ngram")
    prompts = [random_ids(20, seed) for seed in range(1, 8)]
    llm.generate(prompts, PARAMS)
    stream = llm.stream([SYSTEM * 2], PARAMS)
    next(stream)
    stream.close()
    outputs = llm.generate([prompts[-1], prompts[0]], PARAMS)
    assert outputs == alone(prompts[-1]) + alone(prompts[0])
    assert [out.cached_tokens for out in outputs] == [16, 0]
    slots = llm._loaded.engine.cache._recurrent
    assert sorted([*slots._free, *slots._snapshots.values()]) == list(range(2 + 4))


@pytest.mark.parametrize("family", ["qwen3_next", "nemotron_h", "lfm2"])
def test_a_rejected_draft_sends_no_accepted_token_through_the_model_again(checkpoints, monkeypatch, family):
    steps = []
    run = ModelRunner.run

    def spy(self, inputs, *arguments, **options):
        steps.extend((given.start, len(given.sequence.tokens), given.sequence.prompt_length) for given in inputs)
        return run(self, inputs, *arguments, **options)

    monkeypatch.setattr(ModelRunner, "run", spy)
    params = SamplingParams(max_tokens=30, seed=0, logprobs=True, ignore_eos=True)
    expected, outputs = cheated(checkpoints(family), [SYSTEM, [5], SYSTEM[:9]], params, 0.3)
    assert outputs == expected
    assert all(out.drafted_tokens > out.accepted_tokens > 5 for out in outputs)
    assert all(start == length - 1 for start, length, prompt in steps if length > prompt)
