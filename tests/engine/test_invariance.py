"""A token's log-probabilities have the same bits however the work is arranged."""

import dataclasses

import pytest

from tokenmill import LLM, SamplingParams

from .tiny import SMOL, random_ids

SAMPLED = SamplingParams(
    max_tokens=24,
    temperature=0.9,
    top_p=0.95,
    presence_penalty=0.3,
    seed=42,
    ignore_eos=True,
    logprobs=True,
    prompt_logprobs=True,
)


@pytest.mark.parametrize(
    ("model", "quant", "kv_cache"),
    [
        ("tiny", None, "f32"),
        ("tiny", "q8_0", "auto"),
        ("tiny", "q4_0", "auto"),
        pytest.param("tiny", "w8a8", "bf16", marks=pytest.mark.exhaustive),
        ("tiny", "q8_0", "int8"),
        pytest.param("tiny", "q8_0", "int4", marks=pytest.mark.exhaustive),
        (SMOL, "q4_0", "auto"),
        pytest.param(SMOL, None, "auto", marks=pytest.mark.exhaustive),
        pytest.param(SMOL, "q8_0", "auto", marks=pytest.mark.exhaustive),
    ],
)
def test_alone_batched_chunked_preempted_cached_decoded_or_prefilled(tiny, model, quant, kv_cache):
    def load(**options):
        return LLM(tiny if model == "tiny" else model, quant=quant, kv_cache=kv_cache, **options)

    prompt, others = random_ids(375), [random_ids(length, length) for length in (1, 40, 131)]
    llm = load(threads=2)
    [alone] = llm.generate([prompt], SAMPLED)
    unseeded = dataclasses.replace(SAMPLED, seed=None)
    batch, each = [*others[:2], prompt, others[2]], [unseeded, unseeded, SAMPLED, unseeded]
    assert llm.generate(batch, each)[2] == alone
    assert load(threads=1).generate([prompt], SAMPLED) == [alone]
    assert load(step_tokens=37).generate(batch, each)[2] == alone
    assert load(cache_tokens=28 * 16).generate(batch, each)[2] == alone  # room for three prompts, not for their output

    [cached] = llm.generate([prompt], dataclasses.replace(SAMPLED, prompt_logprobs=False))
    assert (cached.cached_tokens, cached.token_ids, cached.logprobs) == (368, alone.token_ids, alone.logprobs)

    [prefilled] = llm.generate([prompt + alone.token_ids], SamplingParams(max_tokens=0, prompt_logprobs=True))
    assert prefilled.prompt_logprobs == alone.prompt_logprobs + alone.logprobs
