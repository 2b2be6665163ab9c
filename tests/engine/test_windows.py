"""Layers with a sliding window or chunks free the pages that they can no longer see, and no bit changes."""

import dataclasses

import pytest

from tokenmill import LLM, SamplingParams, Speculation
from tokenmill.cache import PAGE_SIZE, PRECISIONS, PagedCacheSpec, Visibility, plan_cache
from tokenmill.models import Decoder

from .cheating import cheated
from .families import write_family
from .tiny import random_ids

PARAMS = SamplingParams(max_tokens=70, seed=0, ignore_eos=True, logprobs=True)


def keeping_every_page(folder, monkeypatch, **options):
    specs = Decoder.cache_specs

    def unlimited(spec):
        return dataclasses.replace(spec, visibility=Visibility()) if isinstance(spec, PagedCacheSpec) else spec

    with monkeypatch.context() as patch:
        patch.setattr(Decoder, "cache_specs", lambda model: list(map(unlimited, specs(model))))
        return LLM(folder, **options)


def resident_bytes(llm):
    """The pages that were ever written, which on the CPU is what the cache takes."""
    engine = llm._loaded.engine
    touched = {
        one.visibility: group.pool.touched
        for one, group in zip(engine.cache.config.groups, engine.cache.paged, strict=True)
    }
    precision = engine.cache.config.precision
    specs = engine.runner.model.cache_specs()
    return sum(PAGE_SIZE * touched[spec.visibility] * spec.bytes_per_token(precision) for spec in specs)


def test_five_windowed_layers_to_a_full_one_take_under_two_fifths_of_the_memory(tmp_path):
    layers = {"num_hidden_layers": 6, "layer_types": ["sliding_attention"] * 5 + ["full_attention"]}
    llm = LLM(write_family(tmp_path, "gemma3_text", **layers, sliding_window=1024, max_position_embeddings=8192))
    llm.generate(random_ids(8000), SamplingParams(max_tokens=1))
    assert resident_bytes(llm) < 0.4 * 8000 * llm._loaded.cache_bytes_per_token


@pytest.mark.parametrize("family", ["gemma3_text", "gemma4_text", "mistral", "llama4_text"])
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


def test_one_sequence_at_a_time_still_leaves_many_prefixes(checkpoints):
    llm = LLM(checkpoints("gemma3_text"), max_sequences=1, cache_tokens=8000)
    prompts = [random_ids(900, seed) for seed in range(4)]
    rounds = [[out.cached_tokens for out in llm.generate(prompts, SamplingParams(max_tokens=1))] for _ in range(2)]
    assert rounds == [[0] * 4, [896] * 4]


@pytest.mark.parametrize(
    ("layers", "gibibytes", "context"),
    [({None: 10, 1024: 52}, 40, 131_072), ({4096: 16}, 4, 131_072), ({None: 62}, 40, 42_272), ({4096: 62}, 2, 2112)],
    ids=["gemma", "mistral", "full", "less than a window"],
)
def test_windows_lengthen_the_context_that_the_memory_holds(layers, gibibytes, context):
    sizes = {Visibility(window): count * 8192 for window, count in layers.items()}
    config = plan_cache(
        bytes_per_token=sizes,
        bytes_per_slot=0,
        free_bytes=gibibytes << 30,
        precision=PRECISIONS["auto"],
        context=131_072,
        cache_tokens=None,
        step_tokens=512,
        max_sequences=64,
        prefix_cache=True,
        speculates=False,
    )
    assert config.context == context
    assert sum(PAGE_SIZE * group.pages * sizes[group.visibility] for group in config.groups) <= gibibytes << 29
