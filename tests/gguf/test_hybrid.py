"""Other ways in which files hold Granite, LFM2 and Nemotron-H, and what is refused of them."""

import numpy as np
import pytest
import torch

from tokenmill import LLM

from ..engine.tiny import random_ids, scores
from ..tiers import mostly_exhaustive
from .convert import Contents
from .twins import unpack

IDS = random_ids(40)


def rename_tensors(contents, old, new):
    assert any(old in name for name in contents.tensors)
    contents.tensors = {name.replace(old, new): tensor for name, tensor in contents.tensors.items()}


def as_ollama_stores_lfm2(contents):
    rename_tensors(contents, "token_embd_norm", "output_norm")
    contents.metadata["lfm2.feed_forward_length"] = 109


def as_ollama_stores_nemotron(contents):
    rename_tensors(contents, "ffn_latent_down", "ffn_latent_in")
    rename_tensors(contents, "ffn_latent_up", "ffn_latent_out")
    rename_tensors(contents, "blk.3.", "mtp.layers.0.")
    contents.tensors["v.patch_embd.weight"] = np.ones(4, np.float32)
    contents.rename("nemotron_h_omni")
    for key in ("moe_latent_size", "nextn_predict_layers"):
        del contents.metadata[f"nemotron_h_omni.{key}"]
    for key in ("feed_forward_length", "attention.head_count_kv"):
        contents.metadata[f"nemotron_h_omni.{key}"].pop()
    contents.metadata["nemotron_h_omni.block_count"] = 3


def as_older_converters_store_granite_4(contents):
    """They called it a hybrid even if it has only attention."""
    contents.rename("granitehybrid")


_VARIANTS = {
    "lfm2": as_ollama_stores_lfm2,
    "nemotron_h_moe": as_ollama_stores_nemotron,
    "granite4-attention": as_older_converters_store_granite_4,
}


@pytest.mark.parametrize("name", mostly_exhaustive(_VARIANTS, "lfm2", "nemotron_h_moe"))
def test_another_spelling_gives_the_same_bits(name, tmp_path):
    contents = Contents.read(file := unpack(name, tmp_path))
    _VARIANTS[name](contents)
    assert torch.equal(scores(LLM(contents.write(tmp_path / "other.gguf")), IDS), scores(LLM(file), IDS))


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("granite", "rope.scaling.finetuned", False),
        ("granitehybrid", "ssm.inner_size", 130),
        ("granitehybrid", "ssm.inner_size", 132),
        ("granitehybrid", "rope.dimension_count", 8),
        ("lfm2", "attention.sliding_window", 30),
        ("lfm2moe", "expert_gating_func", 1),
        ("nemotron_h_moe", "expert_used_count", [0, 2, 3, 2]),
    ],
)
def test_what_the_model_cannot_follow_is_refused(name, key, value, tmp_path):
    contents = Contents.read(unpack(name, tmp_path))
    contents.metadata[f"{name}.{key}"] = value
    with pytest.raises(ValueError, match=f"{name}.{key} in .* not supported"):
        LLM(contents.write(tmp_path / "other.gguf"))
