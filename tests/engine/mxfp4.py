"""Tiny gpt-oss checkpoints with MXFP4 experts, laid out as the published ones are."""

import numpy as np
import torch

from .tiny import edit_json, edit_tensors, write_model

SIZES = {"hidden_size": 96, "intermediate_size": 160}  # like 2880, multiples of 32 but not of 128
_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
_KEPT = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]


def write_mxfp4(folder, **settings):
    """Writes a model as `write_model` does. Its blocks are drawn from 16, so that files of it compress well."""
    random = np.random.RandomState(0)  # its sequence is the same in every version
    blocks = random.randint(256, size=(16, 16))

    def replace_experts(tensors):
        for name in sorted(name for name in tensors if name.endswith("_proj")):
            experts, inputs, outputs = tensors.pop(name).shape
            choices = random.randint(16, size=(experts, outputs, inputs // 32))
            tensors[f"{name}_blocks"] = torch.tensor(blocks[choices], dtype=torch.uint8)
            tensors[f"{name}_scales"] = torch.tensor(120 + choices % 4, dtype=torch.uint8)

    edit_tensors(write_model(folder, **settings), replace_experts)
    edit_json(folder / "config.json", quantization_config={"quant_method": "mxfp4", "modules_to_not_convert": _KEPT})
    return folder


def dequantize(folder):
    """Replaces the experts of such a checkpoint by the floats that they stand for."""

    def replace_experts(tensors):
        for name in [name.removesuffix("_blocks") for name in tensors if name.endswith("_blocks")]:
            blocks = tensors.pop(f"{name}_blocks").long()
            values = _E2M1[torch.stack([blocks % 16, blocks // 16], -1)].flatten(-2)
            scales = 2.0 ** (tensors.pop(f"{name}_scales").float() - 127)
            tensors[name] = (values * scales[..., None]).flatten(-2).mT.contiguous()

    edit_tensors(folder, replace_experts)
    edit_json(folder / "config.json", quantization_config=None)
    return folder
