"""Tiny models through the Triton kernels and captured steps, against transformers and the CPU."""

from dataclasses import replace

import pytest
import torch

from tokenmill import LLM, SamplingParams, Speculation

from ..engine.families import FAMILIES, write_family
from ..engine.tiny import oracle, oracle_scores, random_ids, write_model
from ..tiers import mostly_exhaustive
from .stand_in import REAL, on_gpu

GREEDY = SamplingParams(max_tokens=4, temperature=0, ignore_eos=True, logprobs=True, prompt_logprobs=True)
SMALL = {"max_context": 96, "cache_tokens": 256, "max_sequences": 4, "step_tokens": 80}
PROMPTS = [random_ids(30), random_ids(5, seed=1)]
_USUAL = ("llama", "deepseek_v3")


def checkpoint(folder, family, **changes):
    return write_model(folder, **changes) if family == "llama" else write_family(folder, family, **changes)


def generate(folder, prompts, params, **options):
    """(outputs, the engine)"""
    with on_gpu():
        llm = LLM(folder, device="cuda", **SMALL | options)
        return llm.generate(prompts, params), llm._loaded.engine


def all_scores(out):
    return torch.tensor(out.prompt_logprobs[1:] + out.logprobs)


def some(values, usual):
    """A GPU is fast enough for them all."""
    return values if REAL else mostly_exhaustive(values, *map(str, usual))


@pytest.mark.parametrize("family", some(["llama", *FAMILIES], _USUAL))
def test_tokens_and_scores_are_those_of_transformers(tmp_path, family):
    reference = oracle(folder := checkpoint(tmp_path, family))
    outputs, engine = generate(folder, PROMPTS, GREEDY, kv_cache="f32")
    assert engine.runner.worker.replayer.replayed
    assert engine._sampler.replayer.replayed
    for out in outputs:
        ids = out.prompt_token_ids + out.token_ids
        torch.testing.assert_close(all_scores(out), oracle_scores(reference, ids), atol=2e-3, rtol=0)
        assert out.token_ids == reference(torch.tensor([ids[:-1]])).logits[0, -4:].argmax(1).tolist()


def _options(family, dtype, **options):
    return family, dtype, options


_FORMATS = [
    _options("llama", torch.bfloat16),
    _options("llama", torch.bfloat16, quant="q4_0", kv_cache="mixed"),
    _options("mixtral", torch.float16, quant="w8a8", kv_cache="int8"),
    _options("llama", torch.float16),
    _options("llama", torch.bfloat16, kv_cache="fp8"),
    _options("mixtral", torch.bfloat16, quant="q4_k"),
    _options("llama", torch.float32, quant="q8_0", kv_cache="int4"),
    _options("deepseek_v3", torch.bfloat16, kv_cache="mixed"),
    *(_options(family, torch.bfloat16) for family in ("gemma3_text", "llama4_text", "qwen3_next")),
]


@pytest.mark.parametrize("format", some(_FORMATS, _FORMATS[:2]), ids=str)
def test_narrow_formats_lose_about_what_they_do_elsewhere(tmp_path, format):
    """The yardsticks are the CPU in the same formats, and transformers in 16 bits."""
    family, dtype, options = format
    reference = oracle(folder := checkpoint(tmp_path, family, dtype=dtype))
    [out], _ = generate(folder, PROMPTS[:1], replace(GREEDY, max_tokens=3), **options)
    ids = out.prompt_token_ids + out.token_ids
    [on_cpu] = LLM(folder, **options).generate([ids], replace(GREEDY, max_tokens=0))
    exact = oracle_scores(reference, ids)
    rounded = oracle_scores(reference.to(dtype if dtype.itemsize == 2 else torch.bfloat16), ids)
    ours, cpu, theirs = ((scores - exact).abs().mean() for scores in (all_scores(out), all_scores(on_cpu), rounded))
    assert ours < 1.5 * (cpu + theirs)


def test_sampling_settings_reach_the_device(tmp_path):
    folder = write_model(tmp_path, num_hidden_layers=1)
    sampled = SamplingParams(max_tokens=5, seed=3, ignore_eos=True, logprobs=True, top_logprobs=2)
    params = [
        replace(sampled, top_k=20, top_p=0.8, repetition_penalty=1.5, frequency_penalty=-3.0),
        replace(sampled, logit_bias={7: 6.0}, min_p=0.1, max_tokens=3),
    ]
    outputs, _ = generate(folder, PROMPTS, params, kv_cache="f32")
    for out, expected in zip(outputs, LLM(folder, kv_cache="f32").generate(PROMPTS, params), strict=True):
        assert out.token_ids == expected.token_ids
        assert [list(top) for top in out.top_logprobs] == [list(top) for top in expected.top_logprobs]


def test_a_draft_model_changes_no_token(tmp_path):
    folder, params = write_model(tmp_path, num_hidden_layers=1), SamplingParams(max_tokens=7, temperature=0)
    itself = Speculation("model", model=folder, max_tokens=2, adaptive=False)
    [out], _ = generate(folder, PROMPTS[1:], params, kv_cache="f32", speculate=itself)
    assert out.token_ids == LLM(folder, kv_cache="f32").generate(PROMPTS[1:], params)[0].token_ids
    assert out.accepted_tokens == out.drafted_tokens == 4


@pytest.mark.parametrize("family", some(["llama", "qwen3_next"], ["llama"]))
def test_a_rehearsal_leaves_no_trace(tmp_path, family):
    folder = checkpoint(tmp_path, family, **{"num_hidden_layers": 1} if family == "llama" else {})
    with on_gpu():
        llm = LLM(folder, device="cuda", kv_cache="f32", **SMALL | {"max_sequences": 2 if REAL else 1})
        llm._loaded.engine.compile_all()
        [out] = llm.generate(PROMPTS[1:], GREEDY)
    expected = oracle_scores(oracle(folder), out.prompt_token_ids + out.token_ids)
    torch.testing.assert_close(all_scores(out), expected, atol=2e-3, rtol=0)


def test_refusals(tmp_path):
    with pytest.raises(ValueError, match="threads is for the CPU"):
        LLM(tmp_path, device="cuda", threads=2)
    with pytest.raises(ValueError, match="GPUs are numbered" if REAL else "device is 'cuda:99', but"):
        LLM(tmp_path, device="cuda:99")
    with on_gpu(), pytest.raises(ValueError, match="only on the CPU"):
        LLM(write_model(tmp_path, family="cohere"), device="cuda")
