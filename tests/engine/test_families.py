"""Each family against transformers."""

import dataclasses
import json
import math
import shutil
import warnings
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

from tokenmill import LLM, SamplingParams, Speculation, ops
from tokenmill.checkpoints import Checkpoint, Config
from tokenmill.models import Llama, model_for

from ..tiers import mostly_exhaustive
from .cheating import Cheat
from .families import FAMILIES, WRAPPERS, has_experts, rotates, write_family, write_wrapper
from .tiny import (
    SETTINGS,
    edit_json,
    edit_tensors,
    oracle,
    oracle_scores,
    random_ids,
    scores,
    write_tokenizer,
)

IDS = random_ids(150)
SAMPLED = SamplingParams(max_tokens=30, seed=1, ignore_eos=True, logprobs=True, prompt_logprobs=True)
TOLERANCE = 2e-3


def load(folder, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("error")  # every tensor is accounted for
        return LLM(folder, **{"kv_cache": "f32"} | options)


def error_of(out, reference):
    """The largest error in a log-probability, over prefill and decode."""
    found = torch.tensor((out.prompt_logprobs or [])[1:] + out.logprobs)
    return (found - oracle_scores(reference, out.prompt_token_ids + out.token_ids)[-len(found) :]).abs().max()


def distance(folder, reference=None):
    [out] = load(folder).generate([IDS], SAMPLED)
    return error_of(out, reference or oracle(folder))


class Case(NamedTuple):
    folder: Path
    llm: LLM
    reference: torch.nn.Module
    out: object  # for IDS and SAMPLED


@pytest.fixture(scope="module", params=FAMILIES)
def case(checkpoints, request):
    """A family's model, loaded once for all the tests that only run it."""
    folder = checkpoints(request.param)
    llm = load(folder, max_sequences=1)
    return Case(folder=folder, llm=llm, reference=oracle(folder), out=llm.generate([IDS], SAMPLED)[0])


@pytest.fixture
def copy_of(checkpoints, tmp_path):
    return lambda family: shutil.copytree(checkpoints(family), tmp_path / family)


def test_matches_transformers(case):
    assert error_of(case.out, case.reference) < TOLERANCE


def test_matches_transformers_after_a_prefix_hit(case):
    params = dataclasses.replace(SAMPLED, max_tokens=8, prompt_logprobs=False)
    case.llm.generate([IDS[::-1]], params)
    [out] = case.llm.generate([IDS[::-1] + random_ids(9, seed=1)], params)
    assert out.cached_tokens == 144
    assert error_of(out, case.reference) < TOLERANCE


def test_drafts_change_no_bit(case):
    llm = load(case.folder, speculate=Speculation("ngram", adaptive=False))
    llm._loaded.engine._speculator._drafters = [Cheat([case.out], faults=0.2)]
    [out] = llm.generate([IDS], SAMPLED)
    assert out == case.out
    assert 0 < out.accepted_tokens < out.drafted_tokens


@pytest.mark.parametrize("family", mostly_exhaustive(list(filter(rotates, FAMILIES)), "gemma3_text", "deepseek_v3"))
def test_a_wrong_rotation_would_show(checkpoints, family, monkeypatch):
    right = ops.rope_frequencies
    monkeypatch.setattr(ops, "rope_frequencies", lambda width, base, **rest: right(width, 1.5 * base, **rest))
    assert distance(checkpoints(family)) > 10 * TOLERANCE


@pytest.mark.parametrize("family", mostly_exhaustive(list(filter(has_experts, FAMILIES)), "mixtral", "deepseek_v3"))
def test_wrong_routing_would_show(checkpoints, family, monkeypatch):
    right = ops.route
    monkeypatch.setattr(ops, "route", lambda logits, top_k, **rest: right(logits, top_k - 1, **rest))
    assert distance(checkpoints(family)) > 10 * TOLERANCE


def test_results_do_not_depend_on_how_work_is_arranged(case):
    prompts, params = [IDS, IDS[:70], IDS[:1], IDS[::-1]], SamplingParams(max_tokens=20, seed=3, n=2, logprobs=True)
    alone = load(case.folder, prefix_cache=False, max_sequences=1).generate(prompts, params)
    crowded = load(case.folder, step_tokens=23, cache_tokens=208)
    assert crowded.generate(prompts, params) == alone
    assert crowded._loaded.engine.status().preemptions


@pytest.mark.parametrize(
    "family", ["llama4_text", "deepseek_v3", "gemma3_text", "qwen3_next", "muse_glimmer_text", "olmo3"]
)
@pytest.mark.exhaustive
def test_quantised_caches_stay_close(checkpoints, family):
    ids = random_ids(220)
    exact = scores(load(checkpoints(family)), ids)
    error = {
        kind: (scores(load(checkpoints(family), kv_cache=kind, step_tokens=16), ids) - exact).abs()
        for kind in ("int8", "int4", "mixed")
    }
    assert error["int8"].median() < 0.03
    assert error["mixed"][:128].median() < 0.003
    assert error["mixed"][160:].mean() < error["int4"][160:].mean() < 0.7


@pytest.mark.parametrize("family", WRAPPERS)
@pytest.mark.parametrize("original", mostly_exhaustive([True, False], "True"))
def test_text_model_of_a_multimodal_checkpoint(tmp_path, family, original):
    assert distance(tmp_path, write_wrapper(tmp_path, family, original=original)) < TOLERANCE


@pytest.mark.parametrize("tied", [True, False])
def test_a_wrapper_decides_whether_embeddings_are_tied(tied):
    text = SETTINGS | {"tie_word_embeddings": not tied}
    assert Llama(Config({"tie_word_embeddings": tied, "text_config": text}, "config.json")).tied == tied
    assert Llama(Config({"text_config": text}, "config.json")).tied != tied


@pytest.mark.parametrize("family", ["mixtral", "granitemoe", "qwen3_moe", "ernie4_5_moe"])
def test_experts_stacked_or_one_by_one(checkpoints, tmp_path, family):
    oracle(checkpoints(family)).save_pretrained(tmp_path, save_original_format=False)
    write_tokenizer(tmp_path)
    assert torch.equal(scores(load(tmp_path), IDS), scores(load(checkpoints(family)), IDS))


def test_qwen_ignores_a_window_that_is_switched_off(copy_of):
    folder = copy_of("qwen2")
    windowed = scores(load(folder), IDS)
    edit_json(folder / "config.json", use_sliding_window=False, layer_types=None)
    assert distance(folder) < TOLERANCE
    assert not torch.allclose(scores(load(folder), IDS), windowed, atol=0.1)


def test_older_spellings_of_settings(copy_of):
    gemma = {"rope_theta": 9000, "rope_local_base_freq": 300, "rope_scaling": {"rope_type": "linear", "factor": 8}}
    for family, changes in {
        "gemma3_text": gemma | {"rope_parameters": None, "layer_types": None, "sliding_window_pattern": 2},
        "ernie4_5": {"architectures": ["Ernie4_5_ForCausalLM"]},
        "qwen2_moe": {"layer_types": None},
        "qwen3_next": {"layer_types": None, "full_attention_interval": 2},
        "llama4_text": {"layer_types": None, "no_rope_layers": [], "moe_layers": None, "attn_temperature_tuning": 4},
    }.items():
        folder = copy_of(family)
        expected = scores(load(folder), IDS)
        edit_json(folder / "config.json", **changes)
        assert torch.equal(scores(load(folder), IDS), expected), family


def test_a_null_switches_a_feature_off_but_a_missing_key_does_not(copy_of):
    file = copy_of("mistral") / "config.json"
    edit_json(file, sliding_window=None)
    assert model_for(Checkpoint(file.parent)).specs[0][0].window is None
    file.write_text(
        json.dumps({key: value for key, value in json.loads(file.read_text()).items() if value is not None})
    )
    assert model_for(Checkpoint(file.parent)).specs[0][0].window == 4096


def test_gemma_residual_may_pass_the_range_of_float16(tmp_path):
    folder = write_family(tmp_path, "gemma3_text", dtype=torch.float16)
    edit_tensors(folder, lambda tensors: tensors["model.layers.0.post_feedforward_layernorm.weight"][:3].fill_(60000))
    assert distance(folder) < TOLERANCE


def test_deepseek_yarn_scales_the_scores_and_not_the_tables(checkpoints):
    model = model_for(Checkpoint(checkpoints("deepseek_v3")))
    model.prepare(9)
    assert model.specs[0][0].scale * math.sqrt(18 + 12) == pytest.approx(1.87, abs=0.005)
    torch.testing.assert_close(model.rotary.cos[8] ** 2 + model.rotary.sin[8] ** 2, torch.ones(12))


def test_deepseek_routing_with_negative_biases(copy_of):
    folder = copy_of("deepseek_v3")
    edit_tensors(folder, lambda tensors: tensors["model.layers.1.mlp.gate.e_score_correction_bias"].sub_(5))
    assert distance(folder) < TOLERANCE


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("mixtral", {"num_experts_per_tok": 6}, "num_experts_per_tok in .* is more than num_local_experts"),
        ("qwen3_next", {"layer_types": ["mamba"] * 3}, "layer_types in .*config.json"),
        ("deepseek_v3", {"n_group": 5}, "config.json: n_group, .* do not fit 12 experts"),
        ("deepseek_v2", {"topk_method": "noaux_tc"}, "topk_method in .* must be one of"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "cannot generate"),
    ],
)
def test_impossible_settings_are_refused_before_any_weight_is_read(copy_of, family, changes, message):
    folder = copy_of(family)
    edit_json(folder / "config.json", **changes)
    (folder / "model.safetensors").unlink()
    with pytest.raises(ValueError, match=message):
        LLM(folder)


@pytest.mark.exhaustive
def test_trained_granite_has_the_greedy_text_of_transformers():
    name = "ibm-granite/granite-3.1-1b-a400m-instruct"
    [out] = LLM(name, kv_cache="f32").generate(
        "The three longest rivers of Europe are", SamplingParams(max_tokens=48, temperature=0)
    )
    prompt = torch.tensor([out.prompt_token_ids])
    assert (
        out.token_ids
        == oracle(name).generate(prompt, max_new_tokens=48, do_sample=False)[0, prompt.shape[1] :].tolist()
    )
