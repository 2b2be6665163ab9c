"""What Granite, LFM2 and Nemotron-H have beyond the tests of every family."""

import math

import pytest
import torch
import transformers
from safetensors.torch import load_file

from tokenmill import LLM, Speculation
from tokenmill.checkpoints import Config
from tokenmill.layers.mamba2 import time_step_limits

from ..gguf.twins import TWINS, unpack
from ..parallel.test_models import PARAMS, PROMPTS, assert_like_one_process
from ..parallel.threads import split_llm
from ..tiers import mostly_exhaustive
from .families import FAMILIES, write_family
from .published import edit_config, write_granite_4, write_nemotron
from .test_families import IDS, TOLERANCE, distance, load
from .test_mtp import head_steps
from .tiny import SETTINGS, edit_json, edit_tensors, oracle, perturbed, scores, write_model, write_tokenizer

_MTP = {"kv_cache": "f32", "step_tokens": 23, "speculate": Speculation("mtp", adaptive=False)}


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("lfm2", {"block_auto_adjust_ff_dim": False, "conv_L_cache": 2, "tie_word_embeddings": False}),
        ("lfm2_moe", {"use_expert_bias": False, "norm_topk_prob": False}),
        ("granitemoehybrid", {"layer_types": ["attention"] * 3, "position_embedding_type": "rope"}),
        ("granitemoehybrid", {"mamba_expand": 1, "mamba_n_groups": 6}),
        ("nemotron_h", {"norm_topk_prob": False, "mamba_hidden_act": "gelu", "mlp_hidden_act": "silu"}),
        ("nemotron_h", {"time_step_limit": [0.02, 0.5], "use_conv_bias": False}),
    ],
)
def test_other_settings_match_transformers(tmp_path, family, changes):
    assert distance(write_family(tmp_path, family, **changes)) < TOLERANCE


@pytest.mark.exhaustive
def test_granite_moe_with_a_shared_expert(tmp_path):
    folder = write_model(tmp_path, family="granitemoeshared", shared_intermediate_size=43, **FAMILIES["granitemoe"])
    assert distance(folder) < TOLERANCE


@pytest.mark.parametrize(("family", "write"), [("granitemoehybrid", write_granite_4), ("nemotron_h", write_nemotron)])
def test_settings_as_they_are_published(checkpoints, tmp_path, family, write):
    folder = write(tmp_path, family=family, **FAMILIES[family])
    assert torch.equal(scores(load(folder), IDS), scores(load(checkpoints(family)), IDS))


def test_lfm2_as_it_was_first_published(copy_of):
    def respell(config):
        config |= {"block_ff_dim": config.pop("intermediate_size"), "full_attn_idxs": [1], "tie_embedding": True}
        for key in ("layer_types", "rope_parameters", "tie_word_embeddings"):
            del config[key]

    expected = scores(load(folder := copy_of("lfm2")), IDS)
    edit_config(folder, respell)
    assert torch.equal(scores(load(folder), IDS), expected)


@pytest.mark.exhaustive
def test_nemotron_with_the_names_of_transformers(checkpoints, tmp_path):
    oracle(checkpoints("nemotron_h")).save_pretrained(tmp_path, save_original_format=False)
    write_tokenizer(tmp_path)
    assert "model.layers.3.mixer.experts.up_proj" in load_file(tmp_path / "model.safetensors")
    assert torch.equal(scores(load(tmp_path), IDS), scores(load(checkpoints("nemotron_h")), IDS))


def write_with_head(folder):
    return write_nemotron(folder, family="nemotron_h", num_nextn_predict_layers=1, **FAMILIES["nemotron_h:latent"])


def drafts_of(model, monkeypatch):
    return head_steps(load(model, **_MTP), 6, monkeypatch)


def assert_same_drafts(ours, theirs):
    assert [step[:2] for step in ours] == [step[:2] for step in theirs]
    torch.testing.assert_close([step[2] for step in ours], [step[2] for step in theirs], atol=TOLERANCE, rtol=0)


@torch.no_grad()
def test_the_mtp_head_of_nemotron_is_two_more_layers(checkpoints, tmp_path, monkeypatch):
    """transformers has no such head. This one is made of its layers, in the way that vLLM joins them."""
    folder = write_with_head(tmp_path)
    stored = {name.removeprefix("mtp.layers."): one for name, one in load_file(folder / "model.safetensors").items()}
    model, donor = oracle(checkpoints("nemotron_h:latent")), oracle(checkpoints("nemotron_h:latent"))
    layers = donor.model.layers[1:]
    for name, tensor in layers.state_dict().items():
        if ".experts." in name:
            layer, part = name.split(".experts.")
            tensor.copy_(torch.stack([stored[f"{layer}.experts.{e}.{part}.weight"] for e in range(len(tensor))]))
        else:
            tensor.copy_(stored[name])

    def norm(x, name):
        return torch.nn.functional.rms_norm(x, x.shape[-1:], stored[f"{name}.weight"], 1e-5)

    def head(hidden, following):
        both = norm(model.model.embeddings(torch.tensor([following])), "0.enorm"), norm(hidden, "0.hnorm")
        return norm(layers[1](layers[0](torch.cat(both, -1) @ stored["0.eh_proj.weight"].T)), "1.final_layernorm")

    for tokens, guesses, ours in drafts_of(folder, monkeypatch):
        hidden = model.model(torch.tensor([tokens[:-1]])).last_hidden_state
        for count in range(len(guesses) + 1):
            hidden = torch.cat([hidden, head(hidden, tokens[1:] + guesses[:count])[:, -1:]], 1)
        torch.testing.assert_close(ours, model.lm_head(hidden)[0, -1].log_softmax(-1), atol=TOLERANCE, rtol=0)


@pytest.mark.exhaustive
def test_the_mtp_head_of_nemotron_from_gguf(tmp_path, monkeypatch):
    expected = drafts_of(TWINS["nemotron_h_moe"].save(tmp_path / "twin"), monkeypatch)
    assert_same_drafts(drafts_of(unpack("nemotron_h_moe", tmp_path), monkeypatch), expected)


@pytest.mark.exhaustive
def test_nemotron_within_a_multimodal_checkpoint(tmp_path, monkeypatch):
    def wrap_tensors(tensors):
        for name in list(tensors):
            tensors[f"language_model.{name}"] = tensors.pop(name)
        for name in ("vision_model.radio_model.model.cls_token.token", "mlp1.0.weight", "sound_projection.norm.weight"):
            tensors[name] = torch.ones(4)

    def wrap_config(config):
        text = config.copy()
        config.clear()
        config |= {"architectures": ["NemotronH_Nano_Omni_Reasoning_V3"], "llm_config": text}

    expected = drafts_of(folder := write_with_head(tmp_path), monkeypatch)
    edit_tensors(folder, wrap_tensors)
    edit_config(folder, wrap_config)
    assert_same_drafts(drafts_of(folder, monkeypatch), expected)


@pytest.mark.exhaustive
def test_granite_within_a_speech_model(tmp_path):
    encoder = {"num_layers": 1, "hidden_dim": 16, "num_heads": 2, "dim_head": 8}
    projector = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    config = transformers.GraniteSpeechConfig(
        text_config={"model_type": "granite"} | SETTINGS | FAMILIES["granite"],
        encoder_config=encoder,
        projector_config=projector | {"model_type": "blip_2_qformer", "encoder_hidden_size": 16},
        audio_token_index=0,
        has_lora_adapter=False,
    )
    model = perturbed(transformers.GraniteSpeechForConditionalGeneration(config)).eval()
    model.save_pretrained(tmp_path)
    write_tokenizer(tmp_path)
    assert distance(tmp_path, model) < TOLERANCE


@pytest.mark.parametrize("ranks", mostly_exhaustive([2, 3, 5], "5"))
def test_ranks_hold_whole_groups_or_parts_of_one(checkpoints, ranks):
    """Of the 3 groups, a rank holds one or two, or exactly one, or one or half of one."""
    folder = checkpoints("nemotron_h")
    expected = LLM(folder, kv_cache="f32").generate(PROMPTS, PARAMS)
    with split_llm(folder, kv_cache="f32", tensor_parallel=ranks) as llm:
        together = llm.generate(PROMPTS, PARAMS)
        assert [llm.generate([prompt], PARAMS)[0] for prompt in PROMPTS] == together
    assert_like_one_process(together, expected)


@pytest.mark.parametrize(
    ("given", "limits"),
    [
        (None, (0, None)),
        ([0.0, math.inf], (0, None)),
        ([0.001, {"__float__": "Infinity"}], (0.001, None)),
        ([0.0, 1e308], (0, None)),
        ([0, 100], (0, 100)),
    ],
)
def test_time_step_limits(given, limits):
    assert time_step_limits(Config({"time_step_limit": given}, "config.json")) == limits


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("granitemoehybrid", {"layer_types": ["mamba", "conv", "mamba"]}, "layer_types in .* mamba or attention"),
        ("granitemoehybrid", {"layer_types": ["mamba"]}, "layer_types in .* for each layer"),
        ("granitemoehybrid", {"position_embedding_type": "alibi"}, "position_embedding_type in .* one of"),
        ("granitemoehybrid", {"mamba_d_head": 25}, "mamba_d_head is not"),
        ("granitemoehybrid", {"mamba_n_groups": 4}, "no multiple of mamba_n_groups"),
        ("lfm2", {"layer_types": ["conv", "sliding_attention", "conv"]}, "layer_types in .* conv or full_attention"),
        ("lfm2", {"block_ffn_dim_multiplier": 1e-9}, "leaves the MLP no channels"),
        ("nemotron_h", {"layers_block_type": None, "hybrid_override_pattern": "MX"}, "hybrid_override_pattern"),
        ("nemotron_h", {"num_hidden_layers": 4}, "num_hidden_layers in .* the 5 layers"),
        ("nemotron_h", {"n_groups": 4}, "no multiple of n_groups"),
        ("nemotron_h", {"n_shared_experts": 2}, "n_shared_experts"),
        ("nemotron_h", {"sliding_window": 9}, "sliding_window in .* not supported"),
        *(("nemotron_h", {"time_step_limit": bad}, "time_step_limit") for bad in (1, [2, 1], [-1, 1], [0, math.nan])),
    ],
)
def test_impossible_settings_are_refused_before_any_weight_is_read(copy_of, family, changes, message):
    folder = copy_of(family)
    edit_json(folder / "config.json", **changes)
    (folder / "model.safetensors").unlink()
    with pytest.raises(ValueError, match=message):
        LLM(folder)


@pytest.mark.parametrize("family", ["lfm2", "nemotron_h"])
def test_a_recurrent_model_cannot_draft(checkpoints, family):
    with pytest.raises(ValueError, match="recurrent layers cannot be the draft model"):
        LLM(checkpoints(family), speculate=Speculation("model", model=checkpoints(family)))
