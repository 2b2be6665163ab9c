"""The model against transformers."""

import math

import pytest
import torch
import transformers

from tokenmill import LLM, SamplingParams, ops, runtime
from tokenmill.bench.model import reference_text
from tokenmill.runtime.isa import runnable_targets

from .tiny import SMOL, edit_json, oracle, oracle_scores, random_ids, scores, write_model

IDS = random_ids(300)


def assert_matches_transformers(folder, **options):
    ours = scores(LLM(folder, kv_cache="f32", **options), IDS)
    torch.testing.assert_close(ours, oracle_scores(oracle(folder), IDS), atol=2e-4, rtol=0)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"dtype": torch.bfloat16, "tie_word_embeddings": True, "shard_size": "60KB"},
        {"dtype": torch.float16, "attention_bias": True, "mlp_bias": True, "hidden_act": "gelu"},
        {"head_dim": 22, "num_key_value_heads": 6},
    ],
    ids=str,
)
def test_tiny_model(tmp_path, changes):
    assert_matches_transformers(write_model(tmp_path, **changes))


@pytest.mark.exhaustive
def test_portable_lowering(tiny):
    with runtime.configured(target=runnable_targets()["portable"]):
        assert_matches_transformers(tiny)


def test_references_alone_run_the_model(tiny):
    with ops.use_reference():
        assert_matches_transformers(tiny)


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "default"},
        {"rope_type": "linear", "factor": 4.0},
        {"rope_type": "dynamic", "factor": 2.0},
        {
            "rope_type": "llama3",
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 128,
        },
        {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 128},
        {
            "rope_type": "yarn",
            "factor": 8.0,
            "original_max_position_embeddings": 128,
            "mscale": 1.0,
            "mscale_all_dim": 0.5,
            "truncate": False,
        },
    ],
    ids=lambda rope: rope["rope_type"],
)
def test_every_spelling_of_rope_settings(folder, rope):
    kind, rest = rope["rope_type"], {key: value for key, value in rope.items() if key != "rope_type"}
    edit_json(folder / "config.json", rope_parameters={**rope, "rope_theta": 777.0})
    assert_matches_transformers(folder)
    expected = scores(LLM(folder), IDS)
    for spelling in (
        {"rope_theta": 777, "rope_scaling": {"type": kind, **rest}},
        {"rope_theta": 777, "rope_scaling": rope},
        {"rope_theta": 777, "rope_scaling": {"type": kind, **rope}},
        {"rope_parameters": {"full_attention": {**rope, "rope_theta": 777}, "sliding_attention": {"rope_theta": 5}}},
    ):
        edit_json(
            folder / "config.json", **{"rope_parameters": None, "rope_scaling": None, "rope_theta": None} | spelling
        )
        assert torch.equal(scores(LLM(folder), IDS), expected)


def test_real_model_has_the_log_probabilities_and_greedy_text_of_transformers():
    llm, reference, tokenizer = (
        LLM(SMOL, kv_cache="f32"),
        oracle(SMOL),
        transformers.AutoTokenizer.from_pretrained(SMOL),
    )
    ids = tokenizer.encode(reference_text()[:5000])[:700]
    torch.testing.assert_close(scores(llm, ids), oracle_scores(reference, ids), atol=2e-3, rtol=0)

    messages = [{"role": "user", "content": "Name three rivers, and say where each is. 🌍"}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    expected = reference.generate(**prompt, max_new_tokens=48, do_sample=False)[0, prompt["input_ids"].shape[1] :]
    [out] = llm.chat(messages, SamplingParams(max_tokens=48, temperature=0))
    assert out.prompt_token_ids == prompt["input_ids"][0].tolist()
    assert out.token_ids == expected.tolist()
    assert out.text == tokenizer.decode(expected, skip_special_tokens=True)


@pytest.mark.parametrize(
    ("model", "length"), [(SMOL, 1024), pytest.param(SMOL.replace("135M", "360M"), 4096, marks=pytest.mark.exhaustive)]
)
def test_quantisation_keeps_perplexity(model, length):
    ids = transformers.AutoTokenizer.from_pretrained(model).encode(reference_text()[: 6 * length])[:length]
    assert len(ids) == length
    perplexity = {quant: math.exp(-scores(LLM(model, quant=quant), ids).mean()) for quant in (None, "q8_0", "w8a8")}
    assert perplexity["q8_0"] <= 1.01 * perplexity[None]
    if length == 4096:
        assert perplexity["w8a8"] <= 1.05 * perplexity[None]
