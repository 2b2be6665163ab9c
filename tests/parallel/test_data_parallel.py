"""Ranks with batches of their own, with experts spread over them, and with prompts that are handed over."""

import asyncio
import os
import signal
import time
from dataclasses import replace
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from tokenmill import LLM, SamplingParams, Speculation, limits
from tokenmill.engine.data_parallel.routing import Load, choose
from tokenmill.parallel.shared_memory import SharedMemoryCommunicator

from ..engine.adapters import write_adapter
from ..engine.encoders import write_embedder
from ..engine.families import write_family
from ..engine.test_mtp import write_with_head
from ..engine.tiny import random_ids, write_model
from ..images.families import FAMILIES as SEEING
from ..images.pictures import TALL, TWO_IMAGES, asking
from ..server.process import COMPLETIONS, serving, wait_until
from ..tiers import mostly_exhaustive
from .test_models import PARAMS, WITH_EXPERTS
from .test_processes import children_of, is_gone, ranks_of
from .threads import split_llm

PROMPTS = [random_ids(length, length) for length in (75, 9, 1, 200, 33)]
SAMPLED = SamplingParams(max_tokens=12, seed=3, n=2, ignore_eos=True, logprobs=True, top_logprobs=2)
ENDLESS = SamplingParams(max_tokens=700, ignore_eos=True)


def busy_ranks(llm):
    """Returns the ranks that have been sent a prompt of a page or more."""
    engine = llm._loaded.engine
    return [load.rank for load in (*engine._decoders, *engine._prefillers) if load._prefixes]


def test_every_kind_of_request_gives_what_one_process_gives(tmp_path):
    folder = write_model(tmp_path / "model")
    options = {"lora": {"one": write_adapter(folder, tmp_path / "adapter")}}
    params = [PARAMS, SAMPLED, replace(SAMPLED, regex="[a-z]{3,9}"), replace(SAMPLED, stop="a", logit_bias={9: 3})]
    params.append(replace(PARAMS, max_tokens=0, top_logprobs=3))
    lora = [None, "one", None, "one", None]
    expected = LLM(folder, **options).generate(PROMPTS, params, lora=lora)
    with split_llm(folder, data_parallel=3, **options) as llm:
        for _ in range(2):
            outputs = llm.generate(PROMPTS, params, lora=lora)
            assert outputs == expected
            assert [(out.prompt_index, out.sample_index) for out in outputs] == [
                (o.prompt_index, o.sample_index) for o in expected
            ]
        assert asyncio.run(llm.agenerate(PROMPTS, params, lora=lora)) == expected
        wait_until(lambda: llm._loaded.engine.status()[:3] == (0, 0, 0))


def test_images_and_embeddings(tmp_path):
    folder = SEEING["qwen3_vl"].save(tmp_path / "seeing")
    conversations = [TWO_IMAGES, asking(TALL, "?"), asking("text")]
    expected = LLM(folder).chat(conversations, SAMPLED)
    for options in ({}, {"prefill_ranks": 1}):
        with split_llm(folder, data_parallel=2, **options) as llm:
            assert llm.chat(conversations, SAMPLED) == expected
    write_embedder(folder := tmp_path / "embedder", "bert")
    texts = ["one", "two words", "a third text"]
    with split_llm(folder, data_parallel=2) as llm:
        assert torch.equal(llm.embed(texts), LLM(folder).embed(texts))


def test_a_prompt_goes_to_the_rank_that_holds_its_prefix(tmp_path):
    prompts = [random_ids(160, seed) for seed in range(3)]
    with split_llm(write_model(tmp_path), data_parallel=3) as llm:
        llm.generate(prompts, SAMPLED)
        assert busy_ranks(llm) == [0, 1, 2]
        for prompt in prompts[::-1]:
            assert llm.generate([*prompt, 5], SAMPLED)[0].cached_tokens == 160


@pytest.mark.parametrize("options", [{}, {"expert_parallel": 2}])
def test_ranks_may_be_idle_for_longer_than_any_timeout(tmp_path, monkeypatch, options):
    make_group = dist.ProcessGroupGloo.__init__

    def impatient(group, store, rank, ranks, settings):
        settings._timeout = timedelta(seconds=3)
        make_group(group, store, rank, ranks, settings)

    with split_llm(folder := write_family(tmp_path, "mixtral"), data_parallel=2, **options) as llm:
        expected = llm.generate(PROMPTS, PARAMS)  # compiling may take longer than the timeout
    monkeypatch.setattr(dist.ProcessGroupGloo, "__init__", impatient)
    with split_llm(folder, data_parallel=2, **options) as llm:
        assert llm.generate(PROMPTS, PARAMS) == expected
        time.sleep(3.5)
        assert llm.generate(PROMPTS, PARAMS) == expected


def test_a_common_prefix_does_not_leave_the_other_ranks_idle():
    loads = [Load(rank, 1000) for rank in range(4)]
    hashes = [bytes([page]) for page in range(32)]
    for _ in range(64):
        chosen = choose(loads, hashes, 520)
        chosen.remember(hashes)
        chosen.sequences += 1
    assert [load.sequences for load in loads] == [16] * 4


def test_a_reader_that_falls_behind_pauses_its_rank_and_cancelling_frees_it(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "UNREAD_CHUNKS", 8)
    with split_llm(write_model(tmp_path), data_parallel=2, speculate=None) as llm:
        engine = llm._loaded.engine
        stream = llm.stream([[5], [6]], ENDLESS)
        begun = set()
        while len(begun) < 2:  # a rank that is paused before its first step has nothing running
            begun.add(next(stream).prompt_index)
        while not engine.idle:
            engine.step()
        wait_until(lambda: engine.status().running == 2)
        assert len([chunk for chunk, _ in zip(stream, range(100), strict=False)]) == 100
        stream.close()
        wait_until(lambda: engine.status()[:3] == (0, 0, 0))


@pytest.mark.parametrize("family", mostly_exhaustive(WITH_EXPERTS, "mixtral", "deepseek_v3", "llama4_text"))
@pytest.mark.parametrize("quant", [None, "q4_0"])
def test_tokens_travel_to_their_experts_with_the_bits_of_one_process(tmp_path, family, quant):
    """Some ranks are idle, and chunks without an output skip their last layer."""
    expected = LLM(folder := write_family(tmp_path, family), quant=quant).generate(PROMPTS, PARAMS)
    options = {"redundant_experts": 2, "rebalance_tokens": 40, "step_tokens": 50}
    with split_llm(folder, quant=quant, data_parallel=3, expert_parallel=3, **options) as llm:
        assert llm.generate(PROMPTS, PARAMS) == expected
        assert llm.generate(PROMPTS[1], PARAMS) == expected[1:2]
        [out] = llm.generate(PROMPTS[3][::-1], plain := replace(PARAMS, prompt_logprobs=False))
        assert llm._loaded.engine.status().expert_moves > 0
    assert [out] == LLM(folder, quant=quant).generate(PROMPTS[3][::-1], plain)


def test_ranks_may_draft_and_take_other_sets_of_experts_at_different_times(tmp_path):
    folder = write_with_head(tmp_path / "head", "deepseek_v3", False)
    with split_llm(folder, data_parallel=2, expert_parallel=2, speculate=Speculation("mtp", adaptive=False)) as llm:
        assert llm.generate(PROMPTS, PARAMS) == LLM(folder, speculate=None).generate(PROMPTS, PARAMS)
    folder = SEEING["ernie"].save(tmp_path / "ernie")
    with split_llm(folder, data_parallel=2, expert_parallel=2) as llm:
        assert llm.chat([TWO_IMAGES, asking("text")], PARAMS) == LLM(folder).chat([TWO_IMAGES, asking("text")], PARAMS)


@pytest.mark.parametrize(("quant", "each_value"), [(None, 4), ("q8_0", 1 + 12 / 32)])
def test_the_bytes_that_a_token_sends(tmp_path, monkeypatch, quant, each_value):
    """docs/parallel.md builds its estimate on this count. It includes the rows that stay on their rank."""
    width, top_k, layers, tokens = 64, 2, 2, 40
    folder = write_family(tmp_path, "mixtral", hidden_size=width, num_experts_per_tok=top_k, num_hidden_layers=layers)
    exchange, sent = SharedMemoryCommunicator.exchange, []
    with split_llm(folder, quant=quant, data_parallel=2, expert_parallel=2, speculate=None) as llm:
        monkeypatch.setattr(
            SharedMemoryCommunicator, "exchange", lambda own, x, *sizes: sent.append(x) or exchange(own, x, *sizes)
        )
        llm.generate(random_ids(tokens), SamplingParams(max_tokens=0, prompt_logprobs=True))
    rows = sum(x.nbytes for x in sent if x.dtype != torch.int32)
    assert rows == pytest.approx((tokens * (layers - 1) + tokens - 1) * top_k * width * (each_value + 4))


@pytest.mark.parametrize("family", ["mistral", "gemma3_text", "deepseek_v3", "qwen3_next"])
def test_a_prompt_that_is_handed_over_has_the_bits_of_one_process(tmp_path, family):
    prompts = [random_ids(130 + 17 * seed, seed) for seed in range(7)] + PROMPTS[:2]
    expected = LLM(folder := write_family(tmp_path, family)).generate(prompts, SAMPLED)
    with split_llm(folder, data_parallel=3, prefill_ranks=1, step_tokens=64) as llm:
        engine = llm._loaded.engine
        computed, run = [], engine.runner.run
        engine.runner.run = lambda inputs, *rest, **options: (
            computed.extend(given.start for given in inputs if given.sequence.prompt_length > 128),
            run(inputs, *rest, **options),
        )[1]
        outputs = llm.generate(prompts, SAMPLED)
        assert outputs == expected
        assert min(computed) >= 128  # this rank computed none of a long prompt's whole pages
        assert {out.cached_tokens for out in outputs if not out.sample_index} == {0}
        wait_until(lambda: engine.status()[:3] == (0, 0, 0))
        assert not engine._replica._store.handed


def test_cancelling_a_prompt_at_any_point_of_its_way(tmp_path):
    with split_llm(write_model(tmp_path), data_parallel=3, prefill_ranks=1, step_tokens=64) as llm:
        engine = llm._loaded.engine
        for seed in range(12):
            stream = llm.stream([[5], *(random_ids(300, 9 * seed + other) for other in range(5))], ENDLESS)
            for _ in range(1 + 3 * seed):
                next(stream)
            stream.close()
        assert llm.generate(random_ids(300, 999), SAMPLED)
        wait_until(lambda: engine.step() or engine.status()[:3] == (0, 0, 0))
        assert not any([engine._routed, engine._held, +engine._handed, engine._replica._store.handed])


@pytest.mark.parametrize(
    "options",
    [{}, {"expert_parallel": 2}, pytest.param({"prefill_ranks": 1}, marks=pytest.mark.exhaustive)],
)
def test_a_real_rank_that_is_killed_is_an_error(tmp_path, options):
    folder = write_family(tmp_path, "mixtral")
    llm = LLM(folder, data_parallel=2, **options)
    assert llm.generate(PROMPTS, SAMPLED) == LLM(folder).generate(PROMPTS, SAMPLED)
    [child], stream = ranks_of(llm), llm.stream([[5], [6], random_ids(300)], ENDLESS)
    os.kill(child, signal.SIGKILL)
    with pytest.raises(ConnectionError, match="rank 1 was ended by signal 9"):
        list(stream)
    assert is_gone(child)


def test_a_server_on_two_ranks_answers_and_ends_cleanly(tmp_path):
    folder = write_model(tmp_path)
    expected = LLM(folder).generate(PROMPTS, replace(PARAMS, prompt_logprobs=False))
    with serving(folder, "--data-parallel", 2) as server:
        body = {"prompt": PROMPTS, "max_tokens": 6, "temperature": 0, "ignore_eos": True}
        assert [one["text"] for one in server.http.post(COMPLETIONS, json=body).json()["choices"]] == [
            out.text for out in expected
        ]
        server.wait_until_idle()
        children = children_of(server.process.pid)
        server.process.terminate()
        assert server.process.wait(60) == 0
        assert "Traceback" not in server.log
    wait_until(lambda: all(map(is_gone, children)))


@pytest.mark.parametrize(
    "options",
    [
        {"data_parallel": 2, "tensor_parallel": 2},
        {"data_parallel": 4, "expert_parallel": 2},
        {"prefill_ranks": 1},
        {"data_parallel": 2, "prefill_ranks": 1, "expert_parallel": 2},
    ],
)
def test_options_that_do_not_combine(options):
    with pytest.raises(ValueError, match="data_parallel"):
        LLM("no/matter", **options)
