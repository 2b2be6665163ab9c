"""Quantised checkpoints of Phi, whose merged projections are cut apart by rows."""

import pytest
import torch
from safetensors.torch import load_file

from tokenmill.parallel import Shard

from ..engine.tiny import write_model
from .checks import load
from .makers import awq, fp8, gptq, write_as


@pytest.mark.parametrize("maker", [fp8(), gptq(group_size=32), awq(32)], ids=["fp8", "gptq", "awq"])
def test_a_rank_holds_its_rows_of_the_stored_codes(tmp_path, maker):
    """No part starts at one of FP8's blocks of 128 rows."""
    sizes = {"hidden_size": 128, "intermediate_size": 192, "num_attention_heads": 4, "head_dim": 32}
    source = write_model(tmp_path / "source", family="phi3", pad_token_id=None, **sizes)
    folder, twin = write_as(maker, source, tmp_path)
    floats = load_file(twin / "model.safetensors")
    qkv = floats["model.layers.1.self_attn.qkv_proj.weight"]
    gate, up = floats["model.layers.1.mlp.gate_up_proj.weight"].chunk(2)
    block = load(folder, shard=Shard(1, 2))[0].blocks[1]
    for linear, expected in (
        (block.mixer.qkv, torch.cat([qkv[64:128], qkv[160:192], qkv[224:]])),
        (block.mlp.gate, gate[96:]),
        (block.mlp.up, up[96:]),
    ):
        assert linear.weight.format.bits
        torch.testing.assert_close(linear.weight.dequantize(), expected, rtol=1e-6, atol=1e-8)
