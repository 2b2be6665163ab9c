"""Checkpoints, sound and broken."""

import json

import pytest
import torch

from tokenmill import LLM, SamplingParams

from .tiny import edit_json, edit_tensors, random_ids, scores, write_model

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
        (lambda tensors: tensors[DOWN][3].fill_(torch.nan), "down_proj: weight holds NaN"),
    ],
)
def test_a_faulty_tensor_is_named(folder, edit, message):
    edit_tensors(folder, edit)
    with pytest.raises(ValueError, match=message):
        LLM(folder, quant="q8_0")


def test_tensors_that_the_model_would_not_use_are_reported(folder):
    edit_json(folder / "config.json", num_hidden_layers=1)
    with pytest.warns(UserWarning, match="does not use 9 tensors.*model.layers.1"):
        LLM(folder)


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
