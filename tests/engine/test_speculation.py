"""Whatever is guessed, the answer stays the same."""

import functools
import json
import shutil
from dataclasses import replace

import pytest

from tokenmill import LLM, SamplingParams, Speculation

from .cheating import cheated
from .tiny import EOS, edit_json, edit_tensors, random_ids, write_model

PROMPTS = [random_ids(9) * 4, random_ids(50, 1), [5], random_ids(9) * 5]
GREEDY = SamplingParams(max_tokens=60, temperature=0, logprobs=True, ignore_eos=True)
SETTINGS = {
    "greedy": GREEDY,
    "sampled": SamplingParams(
        max_tokens=40, temperature=0.3, top_k=5, seed=4, n=2, logprobs=True, top_logprobs=2, prompt_logprobs=True
    ),
    "penalised": replace(GREEDY, repetition_penalty=1.1, frequency_penalty=0.2, logit_bias={9: 2.0}),
    "constrained": SamplingParams(max_tokens=40, temperature=0, regex="(ab|c){12}", min_tokens=3),
}


@pytest.fixture(scope="module")
def llm(tiny):
    return LLM(tiny, speculate=None)


@pytest.fixture(scope="module")
def cousin(tiny, tmp_path_factory):
    """A model that agrees with the tiny one more often than not."""
    folder = shutil.copytree(tiny, tmp_path_factory.mktemp("cousin") / "model")
    edit_tensors(folder, lambda tensors: tensors["model.layers.1.mlp.down_proj.weight"].mul_(0.7))
    return folder


@pytest.mark.parametrize("name", SETTINGS)
@pytest.mark.parametrize("method", ["ngram", "model"])
@pytest.mark.parametrize("adaptive", [False, True])
def test_drafters_change_nothing(tiny, llm, cousin, method, name, adaptive):
    options = {"model": cousin, "max_tokens": 7} if method == "model" else {"min_ngram": 1}
    guessing = LLM(tiny, speculate=Speculation(method, adaptive=adaptive, **options))
    expected = llm.generate(PROMPTS, SETTINGS[name])
    for _ in range(2):  # the second time, from the prefix cache
        outputs = guessing.generate(PROMPTS, SETTINGS[name])
        assert outputs == expected
        assert adaptive or sum(out.drafted_tokens for out in outputs) > sum(out.accepted_tokens for out in outputs)


@pytest.mark.parametrize("name", SETTINGS)
@pytest.mark.parametrize("family", ["mistral", "deepseek_v3", "qwen3_next"])
def test_rejected_guesses_leave_no_trace_even_under_pressure(checkpoints, family, name):
    expected, outputs = cheated(checkpoints(family), PROMPTS, SETTINGS[name], 0.2, cache_tokens=208, step_tokens=40)
    assert outputs == expected
    assert sum(out.drafted_tokens for out in outputs) > sum(out.accepted_tokens for out in outputs) > 10


@pytest.mark.parametrize("kv_cache", ["int8", "int4", "mixed"])
def test_quantised_caches(tiny, kv_cache):
    expected, outputs = cheated(tiny, [random_ids(140)], GREEDY, 0.1, kv_cache=kv_cache)
    assert outputs == expected
    assert outputs[0].accepted_tokens > 30


def test_stops_inside_an_accepted_draft(tiny, llm):
    [free] = llm.generate([PROMPTS[1]], GREEDY)
    late = next(
        token for index, token in enumerate(free.token_ids) if index > 5 and token not in free.token_ids[:index]
    )
    words = next(free.text[i : i + 2] for i in range(8, 40) if free.text[i : i + 2].isascii())
    eos = {"ignore_eos": False, "min_tokens": 9, "logit_bias": {EOS: 50.0}}
    for changes in ({"stop_token_ids": [late]}, {"stop": words}, {"max_tokens": 11}, eos):
        expected, outputs = cheated(tiny, [PROMPTS[1]], replace(GREEDY, **changes), 0)
        assert outputs == expected
        assert 3 < outputs[0].accepted_tokens <= len(outputs[0].token_ids) < 60


def test_room_for_guesses_preempts_nobody(tiny):
    llm = LLM(tiny, speculate="ngram", cache_tokens=128)
    llm.generate([random_ids(10, seed) for seed in range(4)], [replace(GREEDY, max_tokens=n) for n in (36, 36, 10, 10)])
    assert llm._loaded.engine.status().preemptions == 0


def test_drafts_end_with_the_context(tiny):
    expected, outputs = cheated(tiny, [PROMPTS[1]], GREEDY, 0, max_context=64, cache_tokens=64)
    assert outputs == expected
    assert (len(outputs[0].token_ids), outputs[0].accepted_tokens) == (14, 12)


def test_a_draft_model_keeps_its_cache_right_through_prefix_hits_and_preemption(tiny):
    """A model that drafts for itself is always right, unless its cache is wrong."""
    llm = LLM(
        tiny, speculate=Speculation("model", model=tiny, max_tokens=7, adaptive=False), cache_tokens=208, step_tokens=30
    )
    outputs = llm.generate(PROMPTS, GREEDY)
    outputs += llm.generate([out.prompt_token_ids + out.token_ids for out in outputs[::-1]], GREEDY)
    assert llm._loaded.engine.status().preemptions
    assert any(out.cached_tokens for out in outputs)
    assert all(out.accepted_tokens == out.drafted_tokens > 20 for out in outputs)


def test_a_draft_model_may_have_fewer_rows_and_a_shorter_context(tiny, llm, tmp_path):
    small = write_model(tmp_path, vocab_size=312, max_position_embeddings=70)
    guessing = LLM(tiny, speculate=Speculation("model", model=small, adaptive=False))
    prompts = [[330] * 40, random_ids(100)]
    assert guessing.generate(prompts, GREEDY) == llm.generate(prompts, GREEDY)


def test_guesses_that_fail_become_rare(tiny, tmp_path):
    stranger = write_model(tmp_path, num_hidden_layers=1)
    [out] = LLM(tiny, speculate=Speculation("model", model=stranger)).generate([[5]], replace(GREEDY, max_tokens=300))
    assert out.drafted_tokens < 300  # of 7000 that there is room for


def test_what_cannot_draft_is_refused(tiny, folder, checkpoints):
    with pytest.raises(ValueError, match="no head for multi-token prediction: its family has none"):
        LLM(tiny, speculate="mtp")
    with pytest.raises(ValueError, match=r"no head for multi-token prediction: it lacks model\.layers\.2\.enorm"):
        LLM(checkpoints("deepseek_v3"), speculate="hybrid")
    with pytest.raises(ValueError, match="recurrent layers cannot be the draft model"):
        LLM(tiny, speculate=Speculation("model", model=checkpoints("qwen3_next")))
    model = json.loads((folder / "tokenizer.json").read_text())["model"]
    model["vocab"]["a"], model["vocab"]["b"] = model["vocab"]["b"], model["vocab"]["a"]
    edit_json(folder / "tokenizer.json", model=model)
    with pytest.raises(ValueError, match="another vocabulary: its token 260 is 'b', not 'a'"):
        LLM(tiny, speculate=Speculation("model", model=folder))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (functools.partial(LLM, "unread", speculate="medusa"), "speculate must be one of ngram"),
        (functools.partial(LLM, "unread", speculate=True), "speculate must be the name of a method"),
        (functools.partial(Speculation, "model"), "need each other"),
        (functools.partial(Speculation, "ngram", model="small"), "need each other"),
        (functools.partial(Speculation, "ngram", model_steps=2), "model_steps does not apply"),
        (functools.partial(Speculation, "mtp", max_tokens=0), "max_tokens must be between"),
    ],
)
def test_bad_settings(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()
