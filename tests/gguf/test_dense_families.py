"""Ollama's files of OLMo 3 and Gemma 4, and files of these families that no model fits."""

import numpy as np
import pytest
import torch

from tokenmill import LLM

from ..engine.tiny import random_ids, scores
from .convert import Contents
from .twins import unpack

IDS = random_ids(70)


def olmo3_of_ollama(contents):
    contents.rename("olmo3")
    contents.metadata["olmo3.rope.scaling.attn_factor"] = contents.metadata.pop("olmo3.rope.scaling.yarn_attn_factor")
    del contents.metadata["olmo3.rope.freq_base_swa"]


def gemma4_of_ollama(contents):
    tensors = contents.tensors
    for block in ("blk.0", "blk.1"):
        tensors[f"{block}.ffn_gate_inp.per_expert_scale"] = tensors.pop(f"{block}.ffn_down_exps.scale")
        gate, up = np.split(tensors.pop(f"{block}.ffn_gate_up_exps.weight"), 2, 1)
        tensors |= {f"{block}.ffn_gate_exps.weight": gate, f"{block}.ffn_up_exps.weight": up}
    tensors["a.blk.0.conv_dw.weight"] = np.ones((2, 2), np.float32)


@pytest.mark.parametrize(("twin", "edit"), [("olmo3", olmo3_of_ollama), ("gemma4-experts", gemma4_of_ollama)])
def test_files_of_ollama(tmp_path, twin, edit):
    contents = Contents.read(file := unpack(twin, tmp_path))
    edit(contents)
    ours, theirs = (LLM(one, kv_cache="f32") for one in (contents.write(tmp_path / "ollama.gguf"), file))
    assert torch.equal(scores(ours, IDS), scores(theirs, IDS))


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("attention.sliding_window_pattern", [True] * 5),
        ("rope.dimension_count_swa", 16),
        ("attention.value_length_swa", 8),
    ],
)
def test_gemma4_settings_that_no_model_has_are_refused(tmp_path, key, value):
    contents = Contents.read(unpack("gemma4", tmp_path))
    contents.metadata[f"gemma4.{key}"] = value
    with pytest.raises(ValueError, match=f"{key} in .* is not supported"):
        LLM(contents.write(tmp_path / "edited.gguf"))


def test_muse_glimmer_refuses_head_norms_with_weights(tmp_path):
    contents = Contents.read(unpack("muse-glimmer", tmp_path))
    contents.tensors["blk.1.attn_k_norm.weight"][3] = 2
    with pytest.raises(ValueError, match=r"attn_k_norm in .* must hold one value"):
        LLM(contents.write(tmp_path / "edited.gguf"))
