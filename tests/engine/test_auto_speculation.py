"""What the default chooses, what it gains, and that it costs nothing where it cannot gain. All by counts."""

import sys
from dataclasses import replace

import pytest

from tokenmill import LLM, SamplingParams
from tokenmill.cache import PRECISIONS, CachedSequence, KVCacheManager, Visibility, plan_cache
from tokenmill.engine import setup

from .test_mtp import write_with_head
from .tiny import edit_tensors, random_ids

FREE = SamplingParams(max_tokens=100, temperature=100, seed=0, logprobs=True, ignore_eos=True)
LOOP = SamplingParams(max_tokens=200, temperature=0, logprobs=True, logit_bias={9: 100})


@pytest.fixture(scope="module")
def headed(tmp_path_factory):
    return write_with_head(tmp_path_factory.mktemp("headed"), "deepseek_v3", trained=False)


def steps_of(runner, monkeypatch):
    """Returns a list that gains the rows of each step."""
    steps, run = [], runner.run

    def counting(inputs, *rest, **options):
        steps.append(sum(len(given.tokens) for given in inputs))
        return run(inputs, *rest, **options)

    monkeypatch.setattr(runner, "run", counting)
    return steps


def test_the_choice(tiny, headed, checkpoints):
    def choice(folder, **options):
        return LLM(folder, **options)._loaded.speculation

    assert choice(tiny) == choice(checkpoints("deepseek_v3")) == "ngram"
    assert choice(headed) == "hybrid"
    assert choice(tiny, speculate=None) is choice(tiny, kv_cache="mixed") is None
    assert choice(tiny, kv_cache="mixed", speculate="ngram") == "ngram"


def test_a_head_that_does_not_fit_is_left_out(headed, monkeypatch):
    monkeypatch.setattr(setup, "room_for_weights", lambda *_: 1.1 * (headed / "model.safetensors").stat().st_size)
    assert LLM(headed)._loaded.speculation == "ngram"
    assert LLM(headed, speculate="mtp")._loaded.speculation == "mtp"


def test_a_head_that_does_not_load_is_left_out_with_a_warning(tmp_path):
    folder = write_with_head(tmp_path, "deepseek_v3", trained=False)
    edit_tensors(folder, lambda tensors: tensors.pop("model.layers.2.hnorm.weight"))
    with pytest.warns(UserWarning, match="n-grams, since the MTP head cannot be loaded.*hnorm"):
        llm = LLM(folder)
    assert llm._loaded.speculation == "ngram"
    assert llm.generate([[5]], LOOP) == LLM(folder, speculate=None).generate([[5]], LOOP)


def test_a_head_rests_under_load_and_wakes_after_it(headed, monkeypatch):
    llm = LLM(headed)
    head = llm._loaded.engine._speculator._drafters[0]
    head._size = 0.1  # as beside a model of many layers
    passes = steps_of(head._runner, monkeypatch)
    prompts = [random_ids(5, seed) for seed in range(32)]
    params = replace(FREE, max_tokens=20)
    assert llm.generate(prompts, params) == LLM(headed, speculate=None).generate(prompts, params)
    assert passes == [5 * 32]
    llm.generate([[5]], params)
    assert len(passes) > 5


@pytest.mark.parametrize("family", ["mistral", "qwen3_next"])
def test_drafts_grow_while_they_are_accepted_and_their_counts_repeat(checkpoints, family, monkeypatch):
    runs = []
    for llm in (LLM(checkpoints(family)) for _ in range(2)):
        runs.append(steps_of(llm._loaded.engine.runner, monkeypatch))
        outputs = llm.generate([[5]], LOOP)
    assert outputs == LLM(checkpoints(family), speculate=None).generate([[5]], LOOP)
    assert runs[0] == runs[1]
    assert len(runs[0]) < 200 / 4
    assert max(runs[0]) >= 16


def calls_in(function):
    calls = 0

    def count(frame, event, argument):
        nonlocal calls
        calls += event in ("call", "c_call")

    sys.setprofile(count)
    try:
        function()
    finally:
        sys.setprofile(None)
    return calls


@pytest.mark.parametrize(("sequences", "length"), [(1, 5), (1, 400), (16, 5)])
def test_free_text_takes_plain_steps_and_little_python(tiny, sequences, length):
    prompts = [random_ids(length, seed) for seed in range(sequences)]
    calls, shapes = [], []
    for llm in (LLM(tiny), LLM(tiny, speculate=None)):
        for _ in range(3):  # until the steps after a prefix hit are recorded too
            llm.generate(prompts, FREE)
        calls.append(calls_in(lambda llm=llm: llm.generate(prompts, FREE)))
        shapes.append(set(llm._loaded.engine.runner.worker.replayer._recordings))
    assert shapes[0] == shapes[1]
    assert calls[0] < 1.15 * calls[1]


def test_backups_of_recurrent_state_take_no_sequence_s_place():
    def plan(speculates):
        return plan_cache(
            bytes_per_token={Visibility(): 1},
            bytes_per_slot=1000,
            free_bytes=32_000,
            precision=PRECISIONS["auto"],
            context=256,
            cache_tokens=None,
            step_tokens=64,
            max_sequences=4,
            prefix_cache=True,
            speculates=speculates,
        )

    assert replace(plan(True), working_slots=4) == plan(False)
    cache = KVCacheManager(plan(True))
    sequences = [CachedSequence([token]) for token in range(4)]
    for sequence in sequences:
        cache.admit(sequence)
    assert [cache.reserve_lookahead(sequence, 3) for sequence in sequences] == [3, 3, 0, 0]
    cache.commit(sequences[0], 1)
    cache.free(sequences[1])
    assert [cache.reserve_lookahead(sequence, 3) for sequence in sequences[2:]] == [3, 3]
