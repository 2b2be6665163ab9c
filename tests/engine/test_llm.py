"""The Python interface."""

import dataclasses
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from tokenmill import LLM, Completion, SamplingParams, Speculation

from .tiny import VOCABULARY, oracle, random_ids

GREEDY = SamplingParams(max_tokens=12, temperature=0, ignore_eos=True, logprobs=True)
HELLO = [{"role": "user", "content": "hello"}]


def idle(llm):
    scheduler = llm._loaded.engine.scheduler
    return not scheduler.running and not scheduler.waiting and not scheduler.cache.pages_used


def test_no_helper_is_public(llm):
    def extras(value):
        fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
        return {name for name in dir(value) if not name.startswith("_")} - {field.name for field in fields}

    assert extras(llm) == {
        "max_context",
        "generate",
        "chat",
        "stream",
        "agenerate",
        "achat",
        "astream",
        "embed",
        "rerank",
        "tokenize",
        "detokenize",
        "close",
    }
    assert extras(SamplingParams) == extras(Completion) == extras(Speculation) == set()


def test_streamed_chunks_join_to_the_completions(llm):
    prompts = ["one", random_ids(30), HELLO]
    expected = llm.generate(prompts[:2], GREEDY) + llm.chat(HELLO, GREEDY)
    chunks = list(llm.stream(prompts, GREEDY))
    for index, out in enumerate(expected):
        own = [chunk for chunk in chunks if chunk.prompt_index == index]
        assert "".join(own) == out.text
        assert [token for chunk in own for token in chunk.token_ids] == out.token_ids
        assert [score for chunk in own for score in chunk.logprobs] == out.logprobs
        assert [chunk.finish_reason for chunk in own] == [None] * 11 + ["length"]
        assert own[-1].completion == out


def test_one_prompt_in_any_form_is_a_batch_of_one(llm):
    [out] = llm.generate(["one"], GREEDY)
    ids = out.prompt_token_ids
    for form in ("one", ids, [ids], np.array(ids), torch.tensor([ids]), [np.array(ids)]):
        assert llm.generate(form, GREEDY) == [out]
    assert llm.generate([]) == []


def test_more_prompts_than_fit_a_step_keep_their_order(tiny, llm):
    prompts = [random_ids(length, length) for length in range(1, 12)]
    assert LLM(tiny, max_sequences=3, step_tokens=2).generate(prompts, GREEDY) == llm.generate(prompts, GREEDY)


def test_a_closed_stream_frees_its_pages(llm):
    stream = llm.stream(["one", "two"], SamplingParams(ignore_eos=True))
    next(stream)
    assert not idle(llm)
    stream.close()
    assert idle(llm)


def test_threads_share_one_llm(llm):
    prompts = [random_ids(20 + seed, seed) for seed in range(8)]
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(lambda prompt: llm.generate([prompt], GREEDY)[0], prompts))
    assert together == llm.generate(prompts, GREEDY)
    assert idle(llm)


def test_a_dropped_llm_frees_its_memory_at_once(tiny):
    gc.disable()
    try:
        llm = LLM(tiny)
        llm.generate(["one"], GREEDY)
        model = weakref.ref(llm._loaded.engine.runner.model)
        del llm
        assert model() is None
    finally:
        gc.enable()


def test_seeds_repeat_and_their_absence_does_not(llm):
    def run(seed):
        return [
            tuple(out.token_ids)
            for out in llm.generate(["one"] * 2, SamplingParams(max_tokens=20, seed=seed, ignore_eos=True))
        ]

    assert len({*run(42), *run(42)}) == 1
    assert len({*run(42), *run(0), *run(2**64 - 1)}) == 3
    assert len({*run(None), *run(None)}) == 4


def test_penalties_count_what_they_should(tiny):
    prompt, reference = random_ids(60), oracle(tiny)
    params = SamplingParams(
        max_tokens=40,
        temperature=0,
        ignore_eos=True,
        repetition_penalty=1.3,
        presence_penalty=-1.5,
        frequency_penalty=0.7,
    )
    [out] = LLM(tiny, kv_cache="f32").generate([prompt], params)
    assert len(set(out.token_ids)) < 40
    with torch.inference_mode():
        logits = reference(torch.tensor([prompt + out.token_ids])).logits[0, len(prompt) - 1 : -1]
    for step, z in enumerate(logits):
        counts = torch.tensor(out.token_ids[:step], dtype=torch.long).bincount(minlength=VOCABULARY)
        seen = torch.tensor(prompt).bincount(minlength=VOCABULARY) + counts > 0
        z = torch.where(seen, torch.where(z > 0, z / 1.3, z * 1.3), z) + 1.5 * (counts > 0) - 0.7 * counts
        assert z.argmax() == out.token_ids[step]


def test_stop_tokens_and_strings(llm):
    [free] = llm.generate(["one"], SamplingParams(max_tokens=60, seed=3, ignore_eos=True))
    [out] = llm.generate(["one"], SamplingParams(seed=3, ignore_eos=True, stop_token_ids=[free.token_ids[5]]))
    assert (out.token_ids, out.finish_reason) == (free.token_ids[: free.token_ids.index(free.token_ids[5]) + 1], "stop")
    stop = free.text[20:23]
    [out] = llm.generate(["one"], SamplingParams(seed=3, ignore_eos=True, stop=stop))
    assert (out.text, out.finish_reason) == (free.text.partition(stop)[0], "stop")


def test_output_ends_with_the_context(tiny):
    for llm in (LLM(tiny, max_context=32), LLM(tiny, cache_tokens=32)):
        [out] = llm.generate([random_ids(29)], GREEDY)
        assert (llm.max_context, len(out.token_ids), out.finish_reason) == (32, 3, "length")
        [out] = llm.generate([random_ids(32)], SamplingParams(max_tokens=0, prompt_logprobs=True))
        assert (len(out.prompt_logprobs), out.token_ids, out.text) == (32, [], "")


def test_an_id_that_the_tokenizer_does_not_know_is_accepted(llm):
    assert len(llm.generate([[VOCABULARY - 1]], GREEDY)[0].token_ids) == 12


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ([VOCABULARY], f"prompt 1 holds the token id {VOCABULARY}"),
        ([5, -1], "prompt 1 holds the token id -1"),
        ([], "prompt 1 is empty"),
        ([5] * 1024, "prompt is too long: it has 1024 tokens, and this model's maximum context length is 1024"),
        ([1.5], "list of integer token ids"),
        (None, "list of integer token ids"),
        (HELLO, "use `chat`"),
        ("\ud800", "not valid Unicode"),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_a_bad_prompt_is_refused_before_any_starts(llm, prompt, message):
    with pytest.raises((TypeError, ValueError), match=message):
        llm.generate(["fine", prompt], GREEDY)
    assert idle(llm)


@pytest.mark.parametrize("messages", [[], "hello", [{"role": "user"}], [{"role": "user", "content": 3}]])
def test_bad_messages_are_refused(llm, messages):
    with pytest.raises(ValueError, match="message"):
        llm.chat(messages)


@pytest.mark.parametrize(
    "setting",
    [
        {"max_tokens": -1},
        {"max_tokens": 1.5},
        {"temperature": -1},
        {"temperature": float("nan")},
        {"top_k": -1},
        {"top_p": 1.1},
        {"min_p": "0"},
        {"repetition_penalty": 0},
        {"presence_penalty": float("inf")},
        {"seed": 2**64},
        {"stop": [""]},
        {"stop_token_ids": [VOCABULARY]},
        {"logprobs": 5},
    ],
    ids=str,
)
def test_a_bad_setting_is_named(llm, setting):
    with pytest.raises((TypeError, ValueError), match=next(iter(setting))):
        llm.stream("one", SamplingParams(**setting))


@pytest.mark.parametrize(
    "option",
    [
        {"quant": "q3"},
        {"kv_cache": "int2"},
        {"threads": 0},
        {"device": "tpu"},
        {"max_context": 1025},
        {"cache_tokens": 2**30},
        {"step_tokens": 0},
        {"max_sequences": None},
    ],
    ids=str,
)
def test_a_bad_option_is_named(tiny, option):
    with pytest.raises((TypeError, ValueError), match=next(iter(option))):
        LLM(tiny, **option)
