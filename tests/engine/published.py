"""Tiny hybrid checkpoints, with the settings and tensors that published ones have and transformers does not write."""

import json

import torch

from .tiny import edit_tensors, write_model

_LETTERS = {"linear_attention": "M", "full_attention": "*", "mlp": "-", "moe": "E"}


def edit_config(folder, edit):
    file = folder / "config.json"
    config = json.loads(file.read_text())
    edit(config)
    file.write_text(json.dumps(config))


def write_granite_4(folder, **settings):
    def respell(config):
        older = {"linear_attention": "mamba", "full_attention": "attention"}
        config["layer_types"] = [older[kind] for kind in config["layer_types"]]
        del config["time_step_limit"]

    edit_config(write_model(folder, **settings), respell)
    return folder


def _add_mtp_head(tensors, pattern):
    """Its layers have the shapes of the model's own attention and experts."""
    generator = torch.Generator().manual_seed(1)
    size = len(tensors["backbone.norm_f.weight"])
    shapes = {f"{name}.weight": (size,) for name in ("0.enorm", "0.hnorm", "1.final_layernorm")}
    shapes["0.eh_proj.weight"] = (size, 2 * size)
    for index, letter in enumerate("*E"):
        like = f"backbone.layers.{pattern.index(letter)}."
        shapes |= {name.replace(like, f"{index}."): one.shape for name, one in tensors.items() if name.startswith(like)}
    for name, shape in sorted(shapes.items()):
        is_norm = name.endswith("norm.weight")
        tensors[f"mtp.layers.{name}"] = 0.15 * torch.randn(shape, generator=generator) + is_norm


def write_nemotron(folder, **settings):
    """Without a `model_type`, llama.cpp's converter reads config.json as it is, and adds no defaults for experts."""
    pattern = settings["hybrid_override_pattern"]

    def respell(config):
        assert "".join(map(_LETTERS.get, config.pop("layers_block_type"))) == pattern
        config |= {"hybrid_override_pattern": pattern, "num_hidden_layers": len(pattern)}
        config |= {"time_step_limit": [0.0, float("inf")], "mtp_hybrid_override_pattern": "*E"}
        del config["model_type"], config["mtp_layers_block_type"]
        if "E" not in pattern:
            del config["n_routed_experts"], config["num_experts_per_tok"]

    edit_config(write_model(folder, **settings), respell)
    if settings.get("num_nextn_predict_layers"):
        edit_tensors(folder, lambda tensors: _add_mtp_head(tensors, pattern))
    return folder
