"""Qwen3.5, Qwen3-VL, GLM and Mistral 3 and 4, in the forms in which their makers publish them."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file

from tokenmill import LLM, ops
from tokenmill.checkpoints import Checkpoint
from tokenmill.engine.drafting import head_of
from tokenmill.models import model_for

from ..quantized.makers import fp8, save, write_as
from ..tiers import mostly_exhaustive
from .families import FAMILIES, write_family, write_wrapper
from .families.qwen_glm_mistral import store_inputs_first
from .test_families import IDS, TOLERANCE, distance, load
from .test_mtp import write_with_head
from .tiny import SETTINGS, edit_json, edit_tensors, scores


@pytest.mark.parametrize("inputs_first", mostly_exhaustive([True, False], "True"))
def test_the_experts_of_qwen3_vl_in_either_layout(tmp_path, inputs_first):
    reference = write_wrapper(tmp_path, "qwen3_vl_moe_text", original=False)
    if inputs_first:
        store_inputs_first(tmp_path)
    assert distance(tmp_path, reference) < TOLERANCE


_YARN = {"type": "yarn", "factor": 40, "original_max_position_embeddings": 64, "mscale": 1.0, "mscale_all_dim": 1.0}
_PUBLISHED = {
    "qwen3_5_moe_text": {"attn_output_gate": True, "output_gate_type": "swish", "mlp_only_layers": []},
    "glm4_moe": {"rope_parameters": None, "rope_scaling": None, "rope_theta": 10000, "partial_rotary_factor": 0.5},
    "glm4_moe_lite": {"mlp_layer_types": None, "partial_rotary_factor": 1.0, "topk_method": "noaux_tc"},
    "mistral4": {"rope_parameters": _YARN | {"rope_theta": 1e4, "llama_4_scaling_beta": 0.4}},
}


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", _PUBLISHED)
def test_settings_as_they_are_published(checkpoints, tmp_path, family):
    folder = shutil.copytree(checkpoints(family), tmp_path / family)
    edit_json(folder / "config.json", **_PUBLISHED[family])
    assert torch.equal(scores(load(folder), IDS), scores(load(checkpoints(family)), IDS))


_UNSCALED = FAMILIES["ministral3"]["rope_parameters"] | {"llama_4_scaling_beta": 0.0, "mscale_all_dim": 0.0}
_OPTIONS = {
    "qwen3_5_text": {"linear_num_value_heads": 4, "attention_bias": True, "tie_word_embeddings": False},
    "glm4_moe": {"use_qk_norm": False, "attention_bias": False, "n_group": 1, "topk_group": 1, "n_shared_experts": 2},
    "glm4_moe_lite": {"mlp_layer_types": ["sparse", "dense"], "rope_interleave": False, "q_lora_rank": None},
    "ministral3": {"rope_parameters": _UNSCALED, "sliding_window": None},  # as in the larger Devstral 2
    "mistral4": {"norm_topk_prob": False, "first_k_dense_replace": 0, "q_lora_rank": None},
}


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", _OPTIONS)
def test_other_options(tmp_path, family):
    assert distance(write_family(tmp_path, family, **_OPTIONS[family])) < TOLERANCE


def test_yarn_scales_neither_the_scores_nor_the_tables_of_mistral_4(tmp_path):
    transformers.Mistral4Config().save_pretrained(tmp_path)
    model = model_for(Checkpoint(tmp_path))
    model.set_context(9)
    model.prepare(9)
    assert model.specs[0][0].scale == pytest.approx(128**-0.5)
    torch.testing.assert_close(model.rotary.cos[8] ** 2 + model.rotary.sin[8] ** 2, torch.ones(64))


# These have no default here, since a wrong size would only fail later.
_SIZES = ("_size", "_layers", "_heads", "_head_dim", "kv_lora_rank", "n_routed_experts", "num_experts", "_per_tok")


@pytest.mark.parametrize("family", ["qwen3_5_text", "qwen3_5_moe_text", *list(_OPTIONS)[1:]])
def test_defaults_are_those_of_the_config_class(tmp_path, family):
    def described(values):
        (tmp_path / "config.json").write_text(json.dumps(values | {"model_type": family}))
        model = model_for(Checkpoint(tmp_path))
        tables = [row.tolist() for table in model.tables.values() for row in table._rows(torch.tensor([5, 20000]))]
        specs = [
            {k: v for k, v in vars(spec).items() if v not in model.tables.values()} for spec in sum(model.specs, ())
        ]
        return model.context, model.norms, model.tied, tables, specs

    whole = transformers.AutoConfig.for_model(family).to_dict()
    whole["head_dim"] = whole.get("head_dim") or 128
    sizes = {key: value for key, value in whole.items() if key.endswith(_SIZES)}
    assert described(sizes | {"head_dim": 128} if family == "glm4_moe" else sizes) == described(whole)


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("qwen3_5_text", {"attn_output_gate": False}, "attn_output_gate in .* is not supported"),
        ("qwen3_5_text", {"output_gate_type": "sigmoid"}, "output_gate_type in .* must be one of"),
        ("qwen3_5_text", {"mtp_use_dedicated_embeddings": True}, "mtp_use_dedicated_embeddings in .* not supported"),
        ("glm4_moe_lite", {"mlp_layer_types": ["dense"]}, "mlp_layer_types in .* for each layer"),
        ("glm4_moe_lite", {"rope_parameters": {"partial_rotary_factor": 0.5}}, "does not fit qk_rope_head_dim"),
        ("mistral4", {"n_group": 4, "topk_group": 2}, "topk_group other than n_group"),
    ],
)
def test_unsupported_settings_are_refused_by_name(checkpoints, tmp_path, family, changes, message):
    folder = shutil.copytree(checkpoints(family), tmp_path / family)
    edit_json(folder / "config.json", **changes)
    with pytest.raises(ValueError, match=message):
        LLM(folder, speculate="mtp")


def assert_runs_as(folder, twin, **options):
    with ops.use_reference():
        ours, theirs = (scores(load(one, **options), IDS[:70]) for one in (folder, twin))
    torch.testing.assert_close(ours, theirs, atol=TOLERANCE, rtol=0)


@pytest.mark.parametrize("family", mostly_exhaustive(["qwen3_5_text", "qwen3_5_moe_text", "glm4_moe"], "qwen3_5_text"))
def test_block_fp8_with_an_mtp_head(tmp_path, family):
    source = write_with_head(tmp_path / "source", family, trained=False)
    assert_runs_as(*write_as(fp8((16, 32)), source, tmp_path), speculate="mtp")


@pytest.mark.parametrize("family", mostly_exhaustive(["ministral3", "mistral4"], "mistral4"))
def test_mistral_fp8_has_one_scale_for_a_matrix_and_one_for_its_inputs(tmp_path, family):
    write_wrapper(source := tmp_path / "source", family)
    maker = fp8(None)
    stored = load_file(source / "model.safetensors")
    twin = dict(stored)
    for name in [name for name in twin if "language_model" in name and "_proj" in name]:
        is_stack = twin[name].ndim == 3
        parts, values = zip(*map(maker.write, twin[name] if is_stack else [twin[name]]), strict=True)
        codes, scales = (torch.stack([part[key] for part in parts]) for key in ("weight", "weight_scale"))
        twin[name] = torch.stack(values).view_as(twin[name])
        stored[name] = codes.view_as(twin[name])
        stored[f"{name}_scale_inv"] = scales.view(-1, 1, 1) if is_stack else scales[0]
        stored[f"{name}_activation_scale".replace("weight_", "")] = torch.ones(len(scales)).squeeze()
    assert any(name.endswith("experts.down_proj_activation_scale") for name in stored) == (family == "mistral4")
    settings = {"quant_method": "fp8", "activation_scheme": "static", "dequantize": False, "weight_block_size": None}
    coded = save(source, tmp_path / "coded", stored, quantization_config=settings)
    assert_runs_as(coded, save(source, tmp_path / "twin", twin))


def test_the_memory_estimate_counts_an_mtp_head_only_if_it_drafts(tmp_path):
    folder = write_with_head(tmp_path, "qwen3_5_text", trained=False)
    edit_tensors(folder, lambda tensors: tensors.update({"model.visual.pos_embed.weight": torch.ones(9, 9)}))
    checkpoint = Checkpoint(folder)
    model = model_for(checkpoint)
    held = {tensor.name for tensor in model.held(checkpoint.inventory())}
    assert not any("mtp" in name or "visual" in name for name in held)
    drafting = {tensor.name for tensor in head_of(model, checkpoint, 1).held(checkpoint.inventory())}
    assert drafting == {t.name for t in checkpoint.inventory() if t.name.startswith(("mtp.layers.", "mtp.fc."))}


def test_an_unknown_text_model_is_not_run_as_mistral(tmp_path):
    config = {"model_type": "mistral3", "text_config": SETTINGS | {"model_type": "mistral9"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match="mistral9"):
        LLM(tmp_path)
