"""Layers with a sliding window or chunks free the pages that they can no longer see, and no bit changes."""

import dataclasses

import pytest

from tokenmill import LLM, SamplingParams, Speculation
from tokenmill.cache import PAGE_SIZE, Visibility
from tokenmill.models import Decoder

from .cheating import cheated
from .families import write_family
from .tiny import random_ids

PARAMS = SamplingParams(max_tokens=70, seed=0, ignore_eos=True, logprobs=True)


def keeping_every_page(folder, monkeypatch, **options):
    specs = Decoder.cache_specs
    with monkeypatch.context() as patch:
        patch.setattr(
            Decoder, "cache_specs", lambda m: [dataclasses.replace(s, visibility=Visibility()) for s in specs(m)]
        )
        return LLM(folder, **options)


def resident_bytes(llm):
    """The pages that were ever written, which on the CPU is what the cache takes."""
    engine = llm._loaded.engine
    touched = {
        one.visibility: group.pool.touched
        for one, group in zip(engine.cache.config.groups, engine.cache.paged, strict=True)
    }
    precision = engine.cache.config.precision
    specs = engine._runner.model.cache_specs()
    return sum(PAGE_SIZE * touched[spec.visibility] * spec.bytes_per_token(precision) for spec in specs)


def test_five_windowed_layers_to_a_full_one_take_under_two_fifths_of_the_memory(tmp_path):
    layers = {"num_hidden_layers": 6, "layer_types": ["sliding_attention"] * 5 + ["full_attention"]}
    llm = LLM(write_family(tmp_path, "gemma3_text", **layers, sliding_window=1024, max_position_embeddings=8192))
    llm.generate(random_ids(8000), SamplingParams(max_tokens=1))
    assert resident_bytes(llm) < 0.4 * 8000 * llm._loaded.cache_bytes_per_token


@pytest.mark.parametrize("family", ["gemma3_text", "mistral", "llama4_text"])
def test_prefix_hits_and_preemption_give_the_bits_of_a_cache_that_keeps_every_page(checkpoints, monkeypatch, family):
    system = random_ids(150)
    prompts = [system + random_ids(20 + seed, seed) for seed in range(5)]
    expected = keeping_every_page(checkpoints(family), monkeypatch).generate(prompts, PARAMS)
    llm = LLM(checkpoints(family), cache_tokens=272, step_tokens=40)
    assert llm.generate(prompts, PARAMS) == expected
    assert llm._loaded.engine.status().preemptions

    roomy = LLM(checkpoints(family), step_tokens=40)
    first, second = (roomy.generate(prompt, PARAMS)[0] for prompt in prompts[:2])
    [next_turn] = roomy.generate(prompts[1] + second.token_ids, PARAMS)
    assert ([first, second], second.cached_tokens, next_turn.cached_tokens) == (expected[:2], 144, 240)
    assert [next_turn] == LLM(checkpoints(family), prefix_cache=False).generate(next_turn.prompt_token_ids, PARAMS)


def test_drafts_that_fail_leave_the_window_whole(checkpoints):
    expected, outputs = cheated(checkpoints("gemma3_text"), [random_ids(90), random_ids(30, 1)], PARAMS, faults=0.2)
    assert outputs == expected
    assert all(out.accepted_tokens for out in outputs)


def test_a_draft_model_with_a_window_guesses_its_twin(checkpoints):
    folder, greedy = checkpoints("mistral"), dataclasses.replace(PARAMS, temperature=0)
    llm = LLM(folder, speculate=Speculation("model", model=folder, adaptive=False, max_tokens=5), step_tokens=40)
    for _ in range(2):  # the second time after a prefix hit
        [out] = llm.generate(random_ids(130), greedy)
        assert [out] == LLM(folder).generate(random_ids(130), greedy)
        assert out.accepted_tokens == out.drafted_tokens > 50
