"""gpt-oss's files as Ollama stores them."""

import pytest
import torch

from tokenmill import LLM

from ..engine.tiny import random_ids, scores
from .convert import Contents
from .twins import unpack

IDS = random_ids(70)
_OLLAMA_NAMES = {"attn_output": "attn_out", "attn_sinks.weight": "attn_sinks", "post_attention_norm": "ffn_norm"}


@pytest.fixture
def file(tmp_path):
    return unpack("gpt-oss", tmp_path)


def as_ollama_has_it(file):
    contents = Contents.read(file)
    contents.rename("gptoss")
    for key in ("rope.scaling.type", "rope.scaling.yarn_truncate", "expert_feed_forward_length"):
        del contents.metadata[f"gptoss.{key}"]
    for usual, own in _OLLAMA_NAMES.items():
        contents.tensors = {name.replace(usual, own): data for name, data in contents.tensors.items()}
    return contents


def test_ollamas_file_gives_the_same_bits(file, tmp_path):
    as_ollama_has_it(file).write(ollama := tmp_path / "ollama.gguf")
    assert torch.equal(scores(LLM(ollama, kv_cache="f32"), IDS), scores(LLM(file, kv_cache="f32"), IDS))


def test_merged_experts_are_refused_and_not_taken_for_halves(file, tmp_path):
    contents = as_ollama_has_it(file)
    gate = contents.tensors.pop("blk.0.ffn_gate_exps.weight")
    del contents.tensors["blk.0.ffn_up_exps.weight"]
    contents.tensors["blk.0.ffn_gate_up_exps.weight"] = gate.repeat(2, 1)
    contents.write(merged := tmp_path / "merged.gguf")
    with pytest.raises(ValueError, match=r"merged\.gguf has blk\.0\.ffn_gate_up_exps\.weight"):
        LLM(merged)
