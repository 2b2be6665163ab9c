"""What gpt-oss has beyond the tests that all families share."""

import json
import math
import shutil

import pytest
import torch
import transformers

from tokenmill import LLM
from tokenmill.checkpoints import Checkpoint, Config
from tokenmill.layers import Loader
from tokenmill.models.gpt_oss import GptOss

from ..parallel.test_models import PARAMS, PROMPTS, assert_like_one_process
from ..parallel.threads import split_llm
from .families import FAMILIES
from .mxfp4 import SIZES, dequantize, write_mxfp4
from .test_families import IDS, TOLERANCE, distance, load
from .tiny import edit_json, edit_tensors, oracle, oracle_scores, scores


@pytest.fixture
def folder(checkpoints, tmp_path):
    return shutil.copytree(checkpoints("gpt_oss"), tmp_path / "model")


def experts_in(folder):
    checkpoint = Checkpoint(folder)
    return GptOss(checkpoint.config).load_block(Loader(checkpoint.tensors(), None, lambda name: None), 1).mlp.experts


def test_gate_and_up_are_clamped(folder):
    def enlarge(tensors):
        for name, tensor in tensors.items():
            tensor *= 30 if name.endswith("gate_up_proj_bias") else 0.1 if name.endswith("down_proj") else 1

    edit_tensors(folder, enlarge)
    assert distance(folder) < TOLERANCE
    unclamped = transformers.AutoModelForCausalLM.from_pretrained(
        folder, swiglu_limit=1e3, experts_implementation="eager"
    )
    assert distance(folder, unclamped) > 10 * TOLERANCE


def test_the_published_spelling_of_settings(folder):
    expected = scores(load(folder), IDS)
    scaling = json.loads((folder / "config.json").read_text())["rope_parameters"]
    published = {"rope_theta": scaling.pop("rope_theta"), "rope_scaling": scaling, "experts_per_token": 2}
    edit_json(folder / "config.json", rope_parameters=None, swiglu_alpha=None, **published)
    assert torch.equal(scores(load(folder), IDS), expected)


def test_defaults_are_those_of_transformers():
    whole = transformers.GptOssConfig(num_hidden_layers=3).to_dict()
    sizes = ["vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"]
    stated = GptOss(Config(whole, "config.json"))
    bare = GptOss(Config({key: whole[key] for key in [*sizes, "num_local_experts"]}, "config.json"))
    for model in (stated, bare):
        model.set_context(64)
        model.prepare(64)
    assert torch.equal(bare.rotary.cos, stated.rotary.cos)
    assert (bare.context, bare.norms, bare.tied) == (stated.context, stated.norms, stated.tied)
    for (mixer, experts), (stated_mixer, stated_experts) in zip(bare.specs, stated.specs, strict=True):
        assert vars(mixer) | {"rotary": None} == vars(stated_mixer) | {"rotary": None}
        assert experts == stated_experts


@pytest.mark.parametrize("key", ["swiglu_alpha", "swiglu_limit"])
def test_another_gate_is_refused_before_any_weight_is_read(folder, key):
    edit_json(folder / "config.json", **{key: 3.0})
    (folder / "model.safetensors").unlink()
    with pytest.raises(ValueError, match=f"{key} in .*config.json is supported only as"):
        LLM(folder)


@pytest.fixture(scope="module")
def mxfp4(tmp_path_factory):
    return write_mxfp4(tmp_path_factory.mktemp("mxfp4"), family="gpt_oss", **FAMILIES["gpt_oss"] | SIZES)


def test_mxfp4_experts_keep_their_values_and_their_size(mxfp4, tmp_path):
    floats = dequantize(shutil.copytree(mxfp4, tmp_path / "floats"))
    ours, theirs = (experts_in(folder) for folder in (mxfp4, floats))
    for name in ("gate", "up", "down"):
        coded, plain = (getattr(experts, name).weight for experts in (ours, theirs))
        assert torch.equal(coded.stacked.dequantize(), plain.stacked.dequantize())
        assert 8 * coded.nbytes == 4.25 * math.prod(coded.shape)
    # Only the experts' inputs are rounded, to 8 bits.
    assert (scores(load(mxfp4), IDS) - oracle_scores(oracle(floats), IDS)).abs().median() < 0.02


@pytest.mark.exhaustive
def test_mxfp4_experts_over_ranks(mxfp4):
    expected = load(mxfp4).generate(PROMPTS, PARAMS)
    with split_llm(mxfp4, kv_cache="f32", expert_parallel=3, redundant_experts=2, rebalance_tokens=4) as llm:
        assert llm.generate(PROMPTS, PARAMS) == expected
        assert llm._loaded.engine.status().expert_moves > 0
    with split_llm(mxfp4, kv_cache="f32", tensor_parallel=2) as llm:
        assert_like_one_process(llm.generate(PROMPTS[1:], PARAMS), expected[1:])


@pytest.mark.exhaustive
def test_sinks_over_quantised_and_mixed_caches(folder):
    def enlarge(tensors):
        for name, tensor in tensors.items():
            tensor += 6 * name.endswith("sinks")

    edit_tensors(folder, enlarge)
    ids = IDS + IDS[:70]
    exact = scores(load(folder), ids)
    error = {
        kind: (scores(load(folder, kv_cache=kind, step_tokens=16), ids) - exact).abs()
        for kind in ("int8", "int4", "mixed")
    }
    assert error["int8"].median() < 0.03
    assert error["mixed"][:128].median() < 0.003
    assert error["mixed"][160:].mean() < error["int4"][160:].mean() < 0.7
