"""Loading needs the packed weights, room for the largest tensor in float32, and a fixed allowance."""

import json
import sys

import pytest
import torch
from safetensors.torch import load_file

from ..engine.test_cli import python
from .makers import awq, fp8, gptq, save

WIDTH, INNER, LAYERS = 4096, 14336, 2
_PEAK = """
import re, sys, tokenmill
llm = tokenmill.LLM(sys.argv[1])
print(llm._loaded.weight_bytes, re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1])
"""


def _any_codes(settings, rows, width):
    def words(*shape):
        return torch.randint(2**31, shape, dtype=torch.int32)

    if settings["quant_method"] == "fp8":
        codes = torch.randint(100, (rows, width), dtype=torch.uint8).view(torch.float8_e4m3fn)
        return {"weight": codes, "weight_scale_inv": torch.ones(rows // 128, width // 128)}
    parts = {"qzeros": words(width // 128, rows // 8), "scales": torch.full((width // 128, rows), 1e-3).half()}
    if settings["quant_method"] == "awq":
        return parts | {"qweight": words(width, rows // 8)}
    return parts | {"qweight": words(width // 8, rows), "g_idx": torch.randperm(width).int() // 128}


@pytest.mark.exhaustive
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("maker", [fp8(), awq(128), gptq(4, 128, False, True)], ids=["fp8", "awq", "gptq"])
def test_peak_memory_with_the_layers_of_an_8b_model(dense, tmp_path, maker):
    config, tensors = json.loads((dense / "config.json").read_text()), {}
    sizes = {config["hidden_size"]: WIDTH, config["intermediate_size"]: INNER, 4 * 32: WIDTH, 2 * 32: 1024}
    for name, small in load_file(dense / "model.safetensors").items():
        shape = [sizes.get(size, size) for size in small.shape]
        if name.endswith("_proj.weight"):
            tensors |= {name.replace("weight", k): v for k, v in _any_codes(maker.settings, *shape).items()}
        else:
            tensors[name] = torch.ones(shape)
    heads = {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128}
    changes = {"hidden_size": WIDTH, "intermediate_size": INNER, "quantization_config": maker.settings, **heads}
    done = python("-c", _PEAK, save(dense, tmp_path / "model", tensors, **changes))
    assert done.returncode == 0, done.stderr
    packed, peak_kilobytes = map(int, done.stdout.split())
    assert packed < (maker.bits + 0.5) / 8 * LAYERS * WIDTH * (3 * INNER + 2 * WIDTH + 2048)
    assert 1024 * peak_kilobytes < packed + 4 * WIDTH * INNER + 600e6
