"""What the engine offers a server: shared prefixes, several samples, steered and constrained output."""

import json
import re
from dataclasses import replace

import pytest
import torch

from tokenmill import LLM, SamplingParams
from tokenmill.engine.admission import Prompt, make_requests
from tokenmill.engine.parent_request import RequestGroup
from tokenmill.engine.runner import ModelRunner

from .tiny import EOS, SMOL, VOCABULARY, oracle, random_ids, scores

SAMPLED = SamplingParams(max_tokens=20, temperature=1, seed=7, ignore_eos=True, logprobs=True)


def pages_in_use(llm):
    return llm._loaded.engine.status().pages_used


@pytest.fixture
def computed(monkeypatch):
    """The number of tokens in each step."""
    counts, run = [], ModelRunner.run

    def counting(runner, feeds, *rest, **options):
        counts.append(sum(len(feed.tokens) for feed in feeds))
        return run(runner, feeds, *rest, **options)

    monkeypatch.setattr(ModelRunner, "run", counting)
    return counts


def test_a_prompt_of_whole_pages_sent_twice_still_computes_its_last_token(llm):
    first, second = (llm.generate(random_ids(32, 101), SAMPLED)[0] for _ in range(2))
    assert (first.cached_tokens, second.cached_tokens) == (0, 16)
    assert first == second


def test_equal_pages_after_different_prefixes_are_not_shared(tiny, llm):
    tail = random_ids(33, 102)
    prompts = [random_ids(16, seed) + tail for seed in (103, 104)]
    results = [llm.generate(prompt, SAMPLED)[0] for prompt in prompts]
    assert [result.cached_tokens for result in results] == [0, 0]
    assert results == LLM(tiny, prefix_cache=False).generate(prompts, SAMPLED)


def test_two_requests_that_generate_the_same_pages_free_them_and_leave_them_for_the_next_turn(llm):
    prompt, greedy = random_ids(5, 105), replace(SAMPLED, temperature=0, max_tokens=40)
    one, other = llm.generate([prompt, prompt], greedy)
    assert (one, pages_in_use(llm)) == (other, 0)
    assert llm.generate(prompt + one.token_ids, greedy)[0].cached_tokens == 32


def test_a_cached_prompt_has_every_prompt_logprob(llm):
    prompt = random_ids(50, 106)
    cold = scores(llm, prompt)
    assert len(cold) == 49
    assert torch.equal(scores(llm, prompt), cold)


def test_preemption_changes_no_token_and_repeats_none(tiny, llm):
    prompts = [random_ids(20 + seed, seed) for seed in range(6)]
    params, small = replace(SAMPLED, max_tokens=60, n=2, frequency_penalty=0.5), LLM(tiny, cache_tokens=128)
    streamed = [[] for _ in range(12)]
    for chunk in small.stream(prompts, params):
        streamed[2 * chunk.prompt_index + chunk.sample_index] += chunk.token_ids
    assert streamed == [result.token_ids for result in llm.generate(prompts, params)]
    assert small._loaded.engine.status().preemptions > 0
    assert pages_in_use(small) == 0


def test_a_prompt_larger_than_the_pool_is_refused_and_the_next_one_runs(tiny):
    small = LLM(tiny, cache_tokens=64)
    with pytest.raises(ValueError, match="maximum context length is 64 tokens"):
        small.generate(random_ids(100), SAMPLED)
    assert len(small.generate(random_ids(10), SAMPLED)[0].token_ids) == 20


@pytest.mark.parametrize("prefix_cache", [True, False])
def test_samples_differ_repeat_and_share_the_prompt(tiny, computed, prefix_cache):
    llm, prompt = LLM(tiny, prefix_cache=prefix_cache), random_ids(100)
    params = replace(SAMPLED, n=4, max_tokens=3, prompt_logprobs=True)
    llm.generate(prompt[::-1], replace(params, prompt_logprobs=False))
    assert computed == [100 + 3 * 4, 4, 4]
    samples = llm.generate(prompt, params)
    assert computed[3:] == [100, 1 + 3 * 4, 4, 3]  # the others wait for the first one's scores
    assert [sample.sample_index for sample in samples] == [0, 1, 2, 3]
    assert len({tuple(sample.token_ids) for sample in samples}) == 4
    assert all(sample.prompt_logprobs == samples[0].prompt_logprobs for sample in samples)
    assert llm.generate(prompt, replace(params, n=2)) == samples[:2]
    assert llm.generate(prompt, SAMPLED)[0].cached_tokens == 96 * prefix_cache


def test_a_prompt_that_is_scored_with_alternatives_goes_in_smaller_steps(llm, computed):
    llm.generate(random_ids(200, 108), SamplingParams(max_tokens=0, prompt_logprobs=True, top_logprobs=20))
    assert computed == [86, 86, 28]


def test_an_interrupted_step_leaves_no_empty_page_to_be_found(tiny, llm, monkeypatch):
    prompt, other = random_ids(70, 107), LLM(tiny)
    with monkeypatch.context() as patch:
        patch.setattr(ModelRunner, "run", lambda *arguments, **options: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            other.generate(prompt, SAMPLED)
    assert other.generate(prompt, SAMPLED) == llm.generate(prompt, SAMPLED)


def test_best_tokens_are_those_of_transformers(tiny):
    prompt, params = random_ids(9), replace(SAMPLED, max_tokens=3, top_logprobs=5, prompt_logprobs=True, top_k=1)
    [out] = LLM(tiny, kv_cache="f32").generate(prompt, params)
    expected = oracle(tiny)(torch.tensor([prompt + out.token_ids[:-1]])).logits[0].detach().log_softmax(-1).topk(5)
    tops = out.prompt_top_logprobs[1:] + out.top_logprobs
    assert [list(top) for top in tops] == expected.indices.tolist()
    torch.testing.assert_close(torch.tensor([list(top.values()) for top in tops]), expected.values, rtol=0, atol=2e-3)
    assert [top[token] for top, token in zip(out.top_logprobs, out.token_ids, strict=True)] == out.logprobs


def test_a_bias_steers_only_its_own_request_and_leaves_the_scores_alone(llm):
    prompt = random_ids(9)
    biased, beside = llm.generate([prompt, prompt], [replace(SAMPLED, logit_bias={77: 100}), SAMPLED])
    assert biased.token_ids == [77] * 20
    assert biased.logprobs == scores(llm, prompt + biased.token_ids)[-20:].tolist()
    assert [beside] == llm.generate(prompt, SAMPLED)


def test_nothing_stops_the_output_before_min_tokens(llm):
    [ended] = llm.generate("a", SamplingParams(logit_bias={EOS: 100}, min_tokens=4))
    assert (len(ended.token_ids), ended.token_ids[-1], ended.finish_reason) == (5, EOS, "stop")
    letter = llm._loaded.tokenizer.encode("1z")[-1]
    [stopped] = llm.generate("a", SamplingParams(logit_bias={letter: 100}, min_tokens=3, stop="z"))
    assert stopped.text == "zzz"


_SCHEMA = {
    "type": "object",
    "properties": {"size": {"type": "integer", "minimum": 3, "maximum": 9}, "kind": {"enum": ["é", "b"]}},
    "required": ["size", "kind"],
    "additionalProperties": False,
}


@pytest.mark.parametrize("model", ["tiny", SMOL])
def test_constraints_hold_side_by_side(llm, model):
    llm, free = (
        llm if model == "tiny" else LLM(model, quant="q4_0"),
        SamplingParams(temperature=1.5, seed=1, n=3, max_tokens=99),
    )
    constraints = [{"json_schema": _SCHEMA}, {"regex": r"\d{2}-[a-c]{1,3}"}, {"choice": ['ye"s', "ye", "no 🙂"]}]
    results = llm.generate(["say"] * 4, [replace(free, **c) for c in [*constraints, {"grammar": 'start: "a" "b"~2'}]])
    documents, codes, choices, words = ([result.text for result in results[i : i + 3]] for i in range(0, 12, 3))
    assert all(result.finish_reason == "stop" for result in results)
    assert all(3 <= (d := json.loads(text))["size"] <= 9 and d["kind"] in "éb" for text in documents)
    assert all(re.fullmatch(constraints[1]["regex"], text) for text in codes)
    assert set(choices) <= set(constraints[2]["choice"])
    assert words == ["abb"] * 3


@pytest.mark.parametrize(
    "setting",
    [
        {"n": 0},
        {"n": None},
        {"top_logprobs": 10**9},
        {"top_logprobs": 2},
        {"min_tokens": 5000},
        {"logit_bias": {VOCABULARY: 1}},
        {"logit_bias": {1: float("nan")}},
        {"logit_bias": {"1": 1}},
        {"logit_bias": [1]},
        {"json_schema": {"type": "banana"}},
        {"json_schema": {"type": "array", "uniqueItems": True}},
        {"json_schema": {"const": {1, 2}}},
        {"json_schema": "object"},
        {"regex": "("},
        {"regex": "a", "choice": ["a"]},
        {"choice": "yes"},
        {"choice": []},
        {"grammar": "start: missing"},
    ],
    ids=str,
)
def test_a_bad_setting_is_named_and_starts_nothing(llm, setting):
    with pytest.raises((TypeError, ValueError), match=next(iter(setting))):
        llm.stream("a", SamplingParams(**setting))
    assert llm._loaded.engine.idle


def test_a_constraint_that_fails_ends_only_its_own_request(llm):
    chunks, engine, prompt = [], llm._loaded.engine, random_ids(9)
    prompts = [Prompt(prompt, SamplingParams(regex="a+b")), Prompt(prompt, SAMPLED)]
    requests = make_requests(llm._loaded, prompts, RequestGroup(chunks.append))
    requests[0].matcher.mask = (1 << 5).to_bytes(VOCABULARY, "little")  # a token that it does not allow
    engine.add(requests)
    while not engine.idle:
        engine.step()
    [failed] = [chunk for chunk in chunks if chunk.prompt_index == 0]
    assert "constraint" in str(failed._error)
    assert [chunk.completion for chunk in chunks if chunk.completion] == llm.generate(prompt, SAMPLED)
    assert pages_in_use(llm) == 0


def test_quantised_caches_rank_as_their_precision(tiny):
    prompt = random_ids(300)
    exact, *others = (
        scores(LLM(tiny, kv_cache=kind, step_tokens=9), prompt) for kind in ("f32", "int8", "mixed", "int4")
    )
    int8, mixed, int4 = ((other - exact).abs() for other in others)
    assert int8.mean() < int4.mean() / 10 < 0.05
    assert mixed[:128].mean() < int8.mean()  # these tokens are all recent
    assert int8.mean() < mixed[200:].mean() < int4[200:].mean()


def test_a_mixed_cache_survives_load_prefix_hits_and_preemption(tiny):
    llm = LLM(tiny, kv_cache="mixed", cache_tokens=640, step_tokens=100, max_sequences=3)
    prompts = [random_ids(150) + random_ids(seed, seed) for seed in (1, 30, 77, 9, 150)]
    for prompt, result in zip(prompts, llm.generate(prompts, replace(SAMPLED, max_tokens=150)), strict=True):
        exact = scores(LLM(tiny, kv_cache="f32"), prompt + result.token_ids)[-150:]
        assert (torch.tensor(result.logprobs) - exact).abs().mean() < 0.3
    assert llm._loaded.engine.status().preemptions > 0
