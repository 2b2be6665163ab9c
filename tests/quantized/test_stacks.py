"""FP8 experts that their makers leave in stacks."""

import pytest
import torch
from safetensors.torch import load_file

from ..engine.families import write_family, write_wrapper
from .checks import load
from .makers import compressed_fp8, fp8, save


def stacked_pair(source, maker, scale_suffix, inputs_first=False):
    """Returns a checkpoint whose stacks of experts are quantised, and its float twin."""
    twin = load_file(source / "model.safetensors")
    stored = dict(twin)
    for name in [name for name in twin if twin[name].ndim == 3 and ("experts" in name or "put_linear" in name)]:
        parts, values = zip(*map(maker.write, twin[name]), strict=True)
        twin[name] = torch.stack(values)
        for key, suffix in (("weight", ""), (f"weight{scale_suffix}", scale_suffix)):
            stack = torch.stack([part[key] for part in parts])
            stored[name + suffix] = stack.mT if inputs_first else stack
    coded = save(source, source.parent / "coded", stored, quantization_config=maker.settings)
    return coded, save(source, source.parent / "twin", twin)


def assert_same_experts(coded, twin):
    (ours, loader), (theirs, _) = load(coded), load(twin)
    assert all(map(ours.ignores, loader.tensors.unread()))
    for name in ("gate", "up", "down"):
        found, expected = (getattr(model.blocks[-1].mlp.experts, name).weight for model in (ours, theirs))
        assert found.stacked.format.bits == 8
        torch.testing.assert_close(found.dequantize(), expected.dequantize(), rtol=1e-6, atol=0)


@pytest.mark.parametrize("inputs_first", [True, False])
def test_qwen3_vl_in_square_blocks(tmp_path, inputs_first):
    write_wrapper(source := tmp_path / "source", "qwen3_vl_moe_text", original=False)
    assert_same_experts(*stacked_pair(source, fp8((32, 32)), "_scale_inv", inputs_first))


def test_other_blocks_cannot_have_their_inputs_first(tmp_path):
    write_wrapper(source := tmp_path / "source", "qwen3_vl_moe_text", original=False)
    with pytest.raises(ValueError, match="gate_up_proj is a quantised stack with its inputs first"):
        load(stacked_pair(source, fp8((16, 32)), "_scale_inv", inputs_first=True)[0])


def test_granite_4_with_a_scale_for_each_row(tmp_path):
    source = write_family(tmp_path / "source", "granitemoehybrid")
    maker = compressed_fp8([1, 128])  # whole rows of these matrices
    maker.settings["config_groups"]["group_0"]["weights"] = {"num_bits": 8, "type": "float", "strategy": "channel"}
    assert_same_experts(*stacked_pair(source, maker, "_scale"))
