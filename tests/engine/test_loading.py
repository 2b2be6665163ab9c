"""Checkpoints, sound and broken."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from tokenmill import LLM, SamplingParams, Speculation
from tokenmill.quantize import Recipe, quantize

from .tiny import edit_json, edit_tensors, oracle, oracle_scores, random_ids, scores, write_model

IDS = random_ids(20)
DOWN = "model.layers.1.mlp.down_proj.weight"


def test_tied_embeddings_serve_as_the_head_and_are_held_once(folder):
    edit_tensors(folder, lambda tensors: tensors["lm_head.weight"].copy_(tensors["model.embed_tokens.weight"]))
    untied = LLM(folder)
    edit_json(folder / "config.json", tie_word_embeddings=True)
    stored_twice = LLM(folder)
    edit_tensors(folder, lambda tensors: tensors.pop("lm_head.weight"))
    for tied in (stored_twice, LLM(folder)):
        assert torch.equal(scores(tied, IDS), scores(untied, IDS))
        assert tied._loaded.weight_bytes == untied._loaded.streamed_bytes < untied._loaded.weight_bytes


def test_a_stored_head_that_differs_from_tied_embeddings_is_used_with_a_warning(folder, llm):
    edit_json(folder / "config.json", tie_word_embeddings=True)
    with pytest.warns(UserWarning, match="lm_head.weight differs"):
        assert torch.equal(scores(LLM(folder), IDS), scores(llm, IDS))


def test_a_missing_shard_is_named(tmp_path):
    shard = sorted(write_model(tmp_path, shard_size="100KB").glob("model-*.safetensors"))[1]
    shard.unlink()
    with pytest.raises(FileNotFoundError, match=shard.name):
        LLM(tmp_path)


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model.safetensors"])
def test_a_missing_file_is_named(folder, name):
    (folder / name).unlink()
    with pytest.raises(FileNotFoundError, match=f"{name} is missing"):
        LLM(folder)


@pytest.mark.parametrize("kept", [0, 0.01, 0.9])
@pytest.mark.parametrize(
    "name", ["config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"]
)
def test_a_truncated_file_is_named(folder, name, kept):
    content = (folder / name).read_bytes()
    (folder / name).write_bytes(content[: int(len(content) * kept)])
    with pytest.raises(ValueError, match=f"{name} is (not valid JSON|truncated)"):
        LLM(folder)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda tensors: tensors.pop(DOWN), f"lacks the tensor {DOWN}"),
        (lambda tensors: tensors.pop("lm_head.weight"), "lacks the tensor lm_head.weight"),
        (lambda tensors: tensors.update({DOWN: torch.zeros(72, 5)}), r"down_proj.weight has shape \[72, 5\]"),
        (lambda tensors: tensors.update({DOWN: tensors[DOWN].to(torch.int8)}), "down_proj.weight is torch.int8"),
        (lambda tensors: tensors[DOWN][3].fill_(torch.nan), "down_proj.weight holds NaN"),
    ],
)
def test_a_faulty_tensor_is_named(folder, edit, message):
    edit_tensors(folder, edit)
    with pytest.raises(ValueError, match=message):
        LLM(folder, quant="q8_0")


def test_layers_that_the_config_leaves_out_are_refused(folder):
    edit_json(folder / "config.json", num_hidden_layers=1)
    with pytest.raises(ValueError, match=r"does not use 9 tensors.*model\.layers\.1"):
        LLM(folder)


@pytest.mark.parametrize(
    "name",
    [
        "model.layers.0.self_attn.q_proj.bias",
        "model.layers.1.self_attn.q_norm.weight",
        "model.layers.1.mlp.up_proj.lora_A.weight",
        "model.norm.bias",
        "lm_head.bias",
    ],
)
def test_an_unused_tensor_that_would_change_the_answers_is_refused(folder, name):
    edit_tensors(folder, lambda tensors: tensors.update({name: torch.ones(192)}))
    with pytest.raises(ValueError, match=f"does not use 1 tensors, such as {name}"):
        LLM(folder)


def test_unused_tensors_that_change_no_answer(folder, llm):
    extra = {
        "model.layers.0.self_attn.q_proj.bias": torch.zeros(192),
        "model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(16),
        "model.layers.0.self_attn.k_scale": torch.ones(()),
        "v_head.summary.weight": torch.full((1, 72), torch.nan),
    }
    edit_tensors(folder, lambda tensors: tensors.update(extra))
    with pytest.warns(UserWarning, match=r"does not use 1 tensors, such as v_head\.summary\.weight"):
        assert torch.equal(scores(LLM(folder), IDS), scores(llm, IDS))


@pytest.mark.parametrize("name", [DOWN, "model.embed_tokens.weight", "model.norm.weight", "lm_head.weight"])
@pytest.mark.parametrize(
    ("dtype", "value"), [(torch.float32, torch.nan), (torch.float16, -torch.inf), (torch.bfloat16, torch.inf)]
)
def test_one_value_that_is_not_finite_is_named(folder, name, dtype, value):
    def spoil(tensors):
        tensors[name] = tensors[name].to(dtype)
        tensors[name].view(-1)[-1] = value

    edit_tensors(folder, spoil)
    with pytest.raises(ValueError, match=f"model.safetensors: {name} holds NaN or infinity"):
        LLM(folder)


@pytest.mark.parametrize("name", ["adapter_config.json", "adapter_model.safetensors", "adapter_model.bin"])
def test_an_adapter_is_never_ignored(folder, tiny, tmp_path, name):
    (folder / name).write_text("{}")
    refusal = pytest.raises(ValueError, match=rf"holds a LoRA or other adapter \({name}\)")
    with refusal:
        LLM(folder)
    with refusal:
        LLM(tiny, speculate=Speculation("model", model=folder))
    with refusal:
        quantize(folder, tmp_path / "out", Recipe("q8_0"), "some text")
    (folder / "config.json").unlink()  # as PEFT saves an adapter
    with refusal:
        LLM(folder)


def test_what_an_earlier_save_left_behind(tmp_path, tiny, llm):
    folder = write_model(tmp_path, shard_size="100KB")
    shutil.copy(tiny / "model.safetensors", folder)
    assert torch.equal(scores(LLM(folder), IDS), scores(llm, IDS))
    edit_tensors(folder, lambda tensors: tensors[DOWN][5, 5].add_(1))
    with pytest.raises(ValueError, match="holds two different sets of weights"):
        LLM(folder)
    for shard in folder.glob("model-*"):
        shard.unlink()
    torch.testing.assert_close(
        scores(LLM(folder, kv_cache="f32"), IDS), oracle_scores(oracle(folder), IDS), atol=2e-3, rtol=0
    )


def test_the_index_decides_between_shards_that_hold_the_same_name(tmp_path, llm):
    folder = write_model(tmp_path, shard_size="100KB")
    homes = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    for shard in set(homes.values()) - {homes[DOWN]}:
        tensors = {name: tensor.clone() for name, tensor in load_file(folder / shard).items()}
        save_file(tensors | {DOWN: torch.zeros(72, 109)}, folder / shard)
    assert torch.equal(scores(LLM(folder), IDS), scores(llm, IDS))


def test_the_config_may_name_the_file_of_weights(folder, llm):
    shutil.copy(folder / "model.safetensors", folder / "tuned.safetensors")
    edit_tensors(folder, lambda tensors: tensors[DOWN].zero_())
    edit_json(folder / "config.json", transformers_weights="tuned.safetensors")
    assert torch.equal(scores(LLM(folder), IDS), scores(llm, IDS))


def test_names_without_the_prefix_of_the_body(folder, llm):
    def strip(tensors):
        for name in list(tensors):
            tensors[name.removeprefix("model.")] = tensors.pop(name)

    edit_tensors(folder, strip)
    assert torch.equal(scores(LLM(folder), IDS), scores(llm, IDS))


@pytest.mark.parametrize(
    ("scaling", "default"),
    [
        ({"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}, 128),
        ({"type": "yarn", "factor": 4.0}, 32),
        ({"type": "linear", "factor": 4.0}, 32),
    ],
)
def test_scaling_that_a_user_adds_lengthens_the_context(folder, scaling, default):
    saved = {"rope_type": "default", "rope_theta": 700.0}
    edit_json(
        folder / "config.json", max_position_embeddings=32, rope_parameters=None, rope_theta=700, rope_scaling=scaling
    )
    ids = random_ids(120)
    expected = oracle_scores(oracle(folder), ids)
    edit_json(folder / "config.json", rope_parameters=saved, rope_theta=None)  # as transformers 5 saves the base
    torch.testing.assert_close(scores(LLM(folder, max_context=128, kv_cache="f32"), ids), expected, atol=2e-3, rtol=0)
    assert LLM(folder).max_context == default
    with pytest.raises(ValueError, match="max_context is 129, but the model's context is 128"):
        LLM(folder, max_context=129)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"architectures": ["MambaForCausalLM"]}, "architecture MambaForCausalLM is not supported"),
        ({"architectures": None, "model_type": "mamba"}, "architecture mamba is not supported"),
        ({"rope_parameters": {"rope_type": "spiral"}}, "RoPE type 'spiral'"),
        ({"rope_parameters": None, "rope_scaling": {"type": "spiral"}}, "RoPE type 'spiral'"),
        ({"rope_parameters": {"rope_type": "linear"}}, "lacks factor"),
        ({"hidden_act": "mish"}, "activation 'mish'"),
        ({"hidden_size": None}, "lacks hidden_size"),
        ({"hidden_size": "72"}, "hidden_size .* must be a positive integer"),
        ({"num_hidden_layers": 1e9}, "num_hidden_layers .* must be at most 1024"),
        ({"head_dim": 2**30}, "head_dim .* must be at most 4096"),
        ({"max_position_embeddings": 10**30}, "max_position_embeddings .* must be at most 2147483647"),
        ({"rms_norm_eps": 10**400}, "rms_norm_eps .* within the range of float32"),
        ({"quantization": {"group_size": 64, "bits": 4}}, "MLX's quantised weights"),
        ({"num_key_value_heads": 4}, "no multiple of num_key_value_heads"),
        ({"quantization_config": {"quant_method": "gptq"}}, "lacks bits"),
    ],
)
def test_a_config_that_cannot_run_is_refused(folder, changes, message):
    edit_json(folder / "config.json", **changes)
    with pytest.raises(ValueError, match=message):
        LLM(folder)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows(folder, llm, encoding):
    text = json.dumps(json.loads((folder / "config.json").read_text()), indent=2).replace("\n", "\r\n")
    (folder / "config.json").write_bytes(text.encode(encoding))
    assert torch.equal(scores(LLM(folder), IDS), scores(llm, IDS))


def test_a_pickled_checkpoint_is_not_loaded(folder):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(FileNotFoundError, match="pickle"):
        LLM(folder)


@pytest.mark.parametrize("source", ["config.json", "generation_config.json", "tokenizer_config.json"])
def test_an_end_token_from_any_file_stops_generation(folder, llm, source):
    [free] = llm.generate([IDS], SamplingParams(max_tokens=40, temperature=0, ignore_eos=True))
    end = next(token for token in free.token_ids[2:] if 3 <= token < 259)
    edit_json(
        folder / source, **{"eos_token": f"<0x{end - 3:02X}>"} if "token" in source else {"eos_token_id": [0, end]}
    )
    [out] = LLM(folder).generate([IDS], SamplingParams(max_tokens=40, temperature=0))
    assert (out.token_ids, out.finish_reason) == (free.token_ids[: free.token_ids.index(end) + 1], "stop")


def test_the_generation_config_gives_defaults_that_params_override(folder, llm):
    def tokens(model, **settings):
        return model.generate([IDS], SamplingParams(max_tokens=30, seed=1, **settings))[0].token_ids

    edit_json(folder / "generation_config.json", do_sample=True, temperature=0.3, top_k=3, repetition_penalty=1.5)
    tuned = LLM(folder)
    assert tokens(tuned) == tokens(llm, temperature=0.3, top_k=3, repetition_penalty=1.5) != tokens(llm)
    assert tokens(tuned, temperature=1, top_k=0, repetition_penalty=1) == tokens(llm)


def test_suppressed_tokens_are_never_drawn_unless_a_bias_names_them(folder, llm):
    def tokens(model, **settings):
        return model.generate([IDS], SamplingParams(max_tokens=30, temperature=0, **settings))[0].token_ids

    free = tokens(llm)
    edit_json(folder / "generation_config.json", suppress_tokens=[*free[:3], 10**6])
    tuned = LLM(folder)
    assert not {*tokens(tuned)} & {*free[:3]}
    assert tokens(tuned, logit_bias=dict.fromkeys(free[:3], 0)) == free
    edit_json(folder / "generation_config.json", suppress_tokens="all")
    with pytest.raises(ValueError, match=r"generation_config\.json: suppress_tokens"):
        LLM(folder)
