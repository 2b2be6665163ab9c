"""Models from the Hub: what is fetched, when, and what happens if the Hub does not answer."""

import json
import shutil
import struct
import threading

import huggingface_hub
import pytest
import torch
from huggingface_hub import constants

from tokenmill import LLM, Speculation
from tokenmill.checkpoints import Checkpoint, hub
from tokenmill.engine import placement
from tokenmill.quantize import Recipe, quantize

from ..engine.tiny import edit_json, edit_tensors, write_model
from .mock_hub import NAME, MockHub
from .sparse import enlarge

NORM = "model.norm.weight"


@pytest.fixture
def server(folder, tmp_path, monkeypatch):
    with MockHub(folder) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(hub, "CACHED_WAIT_SECONDS", 60)  # so that a busy machine is not taken for a silent Hub
        yield server
        server.resume.set()
        for thread in threading.enumerate():
            if thread.name == "tokenmill-background":
                thread.join()
        server.shutdown()


def norm_of(name):
    return Checkpoint(name).tensors().read(NORM, [72])


def go_offline(monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)


def weights_in(server):
    return [name for name in server.downloads if name.endswith((".safetensors", ".gguf", ".bin"))]


def test_only_what_is_needed_is_fetched_and_only_once(server, folder):
    for name in ("README.md", "consolidated.safetensors", "pytorch_model.bin", "tokenizer.model", "added_tokens.json"):
        (folder / name).write_text("{}")
    for _ in range(2):
        assert torch.equal(norm_of(NAME), norm_of(folder))
    settings = ["added_tokens.json", "config.json", "generation_config.json"]
    assert sorted(server.downloads) == [*settings, "model.safetensors", "tokenizer.json", "tokenizer_config.json"]


def test_the_parts_of_a_tokenizer_are_fetched_if_it_has_no_json_file(server, folder):
    (folder / "tokenizer.json").unlink()
    parts = {"tokenizer.model", "vocab.json", "merges.txt"}
    for name in parts:
        (folder / name).write_text("{}")
    assert parts < {file.name for file in Checkpoint(NAME).folder.iterdir()}


@pytest.mark.parametrize("stalls_on", ["/", "/tree/", "/resolve/"])
def test_a_cached_model_starts_while_the_hub_is_silent(server, folder, monkeypatch, capsys, stalls_on):
    (folder / "special_tokens_map.json").write_text("{}")
    expected = norm_of(NAME)
    optional = Checkpoint(NAME).folder / "special_tokens_map.json"
    optional.resolve().unlink()
    optional.unlink(missing_ok=True)
    server.stalls_on = stalls_on
    monkeypatch.setattr(hub, "CACHED_WAIT_SECONDS", 0.2)
    assert torch.equal(Checkpoint(NAME, progress=True).tensors().read(NORM, [72]), expected)
    assert f"Using the cached {NAME}" in capsys.readouterr().err


@pytest.mark.parametrize("settings_are_cached", [False, True])
def test_a_model_that_is_not_cached_waits_for_a_slow_hub(server, folder, monkeypatch, settings_are_cached):
    if settings_are_cached:
        Checkpoint(NAME)
    server.stalls_on = "/"
    monkeypatch.setattr(hub, "CACHED_WAIT_SECONDS", 0.01)
    threading.Timer(0.3, server.resume.set).start()
    assert torch.equal(norm_of(NAME), norm_of(folder))


def test_the_wait_for_a_model_that_is_not_cached_has_an_end(server, monkeypatch):
    server.stalls_on = "/tree/"
    monkeypatch.setattr(hub, "CACHED_WAIT_SECONDS", 0.01)
    monkeypatch.setattr(hub, "_wait_seconds", lambda: 0.3)
    with pytest.raises(OSError, match=r"could not be fetched.*(did not answer|timed out)"):
        Checkpoint(NAME)


def test_a_new_commit_replaces_the_cached_one_only_when_it_is_whole(server, folder, monkeypatch):
    old = norm_of(NAME)
    edit_tensors(folder, lambda tensors: tensors[NORM].add_(1))
    server.commit = "b" * 40
    unfinished = Checkpoint(NAME)
    with monkeypatch.context() as offline:
        go_offline(offline)
        assert torch.equal(norm_of(NAME), old)
    unfinished.tensors()
    go_offline(monkeypatch)
    assert torch.equal(norm_of(NAME), old + 1)


def test_offline_with_a_cache_that_another_library_filled(server, folder, monkeypatch):
    (folder / "chat_template.json").write_text("{}")
    huggingface_hub.snapshot_download(NAME, ignore_patterns=["chat_template.json"])
    go_offline(monkeypatch)
    assert LLM(NAME).max_context == 1024


def test_a_cache_without_the_models_defaults_is_completed_or_refused(server, monkeypatch):
    huggingface_hub.snapshot_download(NAME, ignore_patterns=["generation_config.json"])
    if hasattr(huggingface_hub, "get_cached_repo_tree"):  # older clients keep no listing
        with monkeypatch.context() as offline:
            go_offline(offline)
            with pytest.raises(OSError, match=r"could not be fetched.*generation_config\.json"):
                Checkpoint(NAME)
    assert Checkpoint(NAME).generation.items("eos_token_id", int) == [2]


def test_a_gated_or_private_repository_gets_the_advice_to_log_in(server):
    server.gated = True
    with pytest.raises(OSError, match=f"it is gated. Ask for access at {server.url}/{NAME}, and log in .*HF_TOKEN"):
        LLM(NAME)
    with pytest.raises(OSError, match=r"does not exist, or it is private\. If it is private, log in with `hf auth"):
        LLM("owner/other")


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("hf_quant_config.json", {"quantization": {"quant_algo": "W4A8_AWQ"}}, "quant_algo .* is .w4a8_awq."),
        ("quantize_config.json", {"bits": 3}, r"bits in .*quantize_config\.json is 3"),
        ("adapter_config.json", {}, "holds a LoRA or other adapter"),
    ],
)
@pytest.mark.parametrize("as_draft", [False, True])
def test_what_cannot_run_is_refused_before_the_weights_are_fetched(server, tiny, name, values, message, as_draft):
    (server.folder / name).write_text(json.dumps(values))
    with pytest.raises(ValueError, match=message):
        LLM(tiny, speculate=Speculation("model", model=NAME)) if as_draft else LLM(NAME)
    assert not weights_in(server)


_V3 = {"architectures": ["DeepseekV3ForCausalLM"], "model_type": "deepseek_v3"}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"architectures": ["DeepseekV32ForCausalLM"]}, "DeepseekV32ForCausalLM is not supported: .* indexer"),
        (_V3 | {"model_type": "deepseek_v32"}, "deepseek_v32 is not supported"),
        (_V3 | {"index_topk": 2048}, "DeepseekV3ForCausalLM is not supported with index_topk"),
        ({"architectures": None, "model_type": "glm_moe_dsa"}, "glm_moe_dsa is not supported: its attention"),
        ({"architectures": None, "model_type": "deepseek_v4"}, "deepseek_v4 is not supported: its attention"),
        ({"text_config": {"model_type": "qwen4_exp_text"}}, "qwen4_exp_text is not supported"),
        ({"architectures": ["Gemma4AssistantForCausalLM"]}, "Gemma4AssistantForCausalLM is not supported: .* drafter"),
        ({"architectures": ["NewForCausalLM"], "model_type": "new"}, "NewForCausalLM is not supported"),
        ({"architectures": ["MambaForCausalLM"], "model_type": "mamba"}, "MambaForCausalLM is not supported"),
    ],
    ids=lambda value: value.split()[0] if isinstance(value, str) else "",
)
def test_an_architecture_is_refused_by_name_before_the_weights_are_fetched(server, folder, tmp_path, changes, message):
    edit_json(folder / "config.json", **changes)
    with pytest.raises(ValueError, match=message):
        LLM(NAME, trust_remote_code=True)
    with pytest.raises(ValueError, match=message.split()[0]):
        quantize(NAME, tmp_path / "out", Recipe("q8_0"), "some text")
    assert not weights_in(server)


@pytest.mark.parametrize(
    ("spelt", "message"),
    [(b'"F8_E4M3"', "is torch.float8_e4m3fn, but config.json has no quantization"), (b'"F6_E3M2"', "type F6_E3M2")],
)
def test_a_type_of_tensor_is_refused_by_name_before_the_weights_are_fetched(server, folder, spelt, message):
    name = "model.layers.1.mlp.up_proj.weight"
    edit_tensors(folder, lambda tensors: tensors.update({name: tensors[name].to(torch.float8_e4m3fn)}))
    file = folder / "model.safetensors"
    file.write_bytes(file.read_bytes().replace(b'"F8_E4M3"', spelt, 1))
    with pytest.raises(ValueError, match=f"{name} .*{message}"):
        LLM(NAME)
    assert not weights_in(server)


def test_a_missing_head_is_refused_before_the_weights_are_fetched(server, folder):
    edit_json(folder / "config.json", architectures=["Ernie4_5_MoeForCausalLM"], moe_layer_start_index=2)
    with pytest.raises(ValueError, match="has no head for multi-token prediction: it lacks"):
        LLM(NAME, speculate="mtp")
    assert not weights_in(server)


def test_a_model_that_does_not_fit_is_refused_before_its_weights_are_fetched(server, folder, tmp_path, monkeypatch):
    enlarge(folder)
    monkeypatch.setattr(placement, "attainable_memory", lambda: 24e9)
    with pytest.raises(MemoryError, match=r'needs 40\.9 GB .* but 24\.0 GB is available. With quant="q6_k"'):
        LLM(NAME)
    monkeypatch.setattr("tokenmill.quantize.convert.attainable_memory", lambda: 5e8)
    with pytest.raises(MemoryError, match=r"needs at least 973\.1 MB .* but 500\.0 MB is available"):
        quantize(NAME, tmp_path / "out", Recipe("q4_0"), "some text")
    assert not weights_in(server)


@pytest.mark.parametrize("knows_ranges", [True, False])
def test_headers_on_the_hub_say_what_the_files_do(server, folder, monkeypatch, knows_ranges):
    shutil.rmtree(folder)
    write_model(folder, shard_size="300KB")
    server.knows_ranges = knows_ranges
    monkeypatch.setattr(hub, "_FIRST_RANGE_BYTES", 300)
    assert Checkpoint(NAME).inventory() == Checkpoint(folder).inventory()
    assert not weights_in(server)


def test_a_gguf_file_is_fetched_with_its_parts_and_nothing_else(server, folder, contents, monkeypatch):
    (folder / "config.json").unlink()
    (folder / "F32").mkdir()
    contents.write(folder / "F32" / "m[1].gguf", split_max_tensors=12)
    parts = ["F32/m[1]-00001-of-00002.gguf", "F32/m[1]-00002-of-00002.gguf"]
    assert "lm_head.weight" in Checkpoint(f"{NAME}/{parts[0]}").tensors()
    assert sorted(server.downloads) == parts
    with pytest.raises(FileNotFoundError, match=rf"{NAME} on the Hugging Face Hub has no other\.gguf"):
        Checkpoint(f"{NAME}/other.gguf")
    with pytest.raises(FileNotFoundError, match=rf"named in full, as {NAME}/FILE\.gguf"):
        Checkpoint(NAME)
    server.stalls_on = "/"
    monkeypatch.setattr(hub, "CACHED_WAIT_SECONDS", 0.05)
    assert "lm_head.weight" in Checkpoint(f"{NAME}/{parts[1]}").tensors()


def test_a_gguf_file_that_cannot_run_is_refused_before_it_is_fetched(server, folder, contents, monkeypatch):
    content = contents.write(folder / "whole.gguf").read_bytes()
    at = content.index(name := b"blk.1.ffn_down.weight") + len(name) + 20
    (folder / "type.gguf").write_bytes(content[:at] + struct.pack("<I", 15) + content[at + 4 :])
    contents.metadata["llama.attention.head_count_kv"] = 2  # which only the family's own checks refuse
    contents.write(folder / "heads.gguf")
    with pytest.raises(ValueError, match="is no multiple of num_key_value_heads"):
        LLM(f"{NAME}/heads.gguf")
    for architecture in ("mamba", "qwen4exp", "deepseek32", "glm-dsa", "deepseek4"):
        contents.rename(architecture)
        contents.write(folder / f"{architecture}.gguf")
        with pytest.raises(ValueError, match=f"has the architecture {architecture};"):
            LLM(f"{NAME}/{architecture}.gguf")
    with pytest.raises(ValueError, match="has the type Q8_K"):
        LLM(f"{NAME}/type.gguf")
    monkeypatch.setattr(placement, "attainable_memory", lambda: 5e5)
    with pytest.raises(MemoryError, match='With quant="q8_0"'):
        LLM(f"{NAME}/whole.gguf")
    assert not weights_in(server)
