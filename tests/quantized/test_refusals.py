"""Quantised checkpoints that are damaged, inconsistent or of a kind that is not supported."""

import json
import shutil

import pytest
import torch

from tokenmill.checkpoints import limits
from tokenmill.checkpoints.safetensors import SafeTensors

from ..engine.tiny import edit_json, edit_tensors
from .checks import load
from .makers import awq, compressed, fp8, gptq, write_as

DOWN = "model.layers.1.mlp.down_proj"


def _with_weights(**changes):
    settings = compressed().settings
    settings["config_groups"]["group_0"]["weights"] |= changes
    return settings


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quant_method": "bitsandbytes"}, "quant_method .* is 'bitsandbytes', which is not supported"),
        ({"bits": 4}, "lacks quant_method"),
        ({"quant_method": "tokenmill", "version": 99}, "has version 99, but this tokenmill reads up to"),
        (gptq().settings | {"bits": 3}, "bits .* is 3"),
        (gptq().settings | {"group_size": 24}, "group_size .* gives groups of 24"),
        (gptq().settings | {"checkpoint_format": "marlin"}, "checkpoint_format .* is 'marlin'"),
        (gptq().settings | {"dynamic": {"+:(": {}}}, "no regular expression"),
        (gptq().settings | {"dynamic": {"(a{9999}){9999}": {}}}, "stands for more than 100000 characters"),
        (gptq().settings | {"rotation": "hadamard"}, "rotation"),
        (awq().settings | {"version": "gemv"}, "version .* is 'gemv'"),
        (fp8().settings | {"fmt": "e5m2"}, "fmt .* is 'e5m2'"),
        (fp8([128]).settings, "weight_block_size"),
        (compressed().settings | {"format": "mxfp8-quantized"}, "format .* is 'mxfp8-quantized'"),
        (compressed().settings | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity_config"),
        (compressed().settings | {"transform_config": {"config_groups": {}}}, "transform_config"),
        (_with_weights(type="float", num_bits=6), "num_bits .* is 6"),
        (_with_weights(strategy="tensor_group"), "strategy .* is 'tensor_group'"),
    ],
)
def test_unsupported_settings_are_refused_before_the_weights_are_needed(dense, tmp_path, settings, message):
    shutil.copy(dense / "config.json", tmp_path)
    edit_json(tmp_path / "config.json", quantization_config=settings)
    with pytest.raises(ValueError, match=message) as refusal:
        load(tmp_path)
    assert "config.json" in str(refusal.value)


@pytest.mark.parametrize(
    ("maker", "suffix", "edit", "message"),
    [
        (fp8(), "weight_scale_inv", lambda x: x[:, :-1], r"has shape \[2, 4\], but config.json implies \[2, 5\]"),
        (fp8(), "weight_scale_inv", lambda x: x / 0, "holds NaN or infinity"),
        (fp8(), "weight", lambda x: x.bfloat16(), "is torch.bfloat16"),
        (fp8(), "weight", lambda x: x.view(torch.uint8).index_fill(0, torch.tensor(3), 255).view(x.dtype), "holds NaN"),
        (gptq(), "scales", lambda x: x * torch.nan, "holds NaN or infinity"),
        (compressed(), "weight_scale", lambda x: -x / 0, "holds NaN or infinity"),
        (gptq(), "qweight", lambda x: x[:-1], "has shape"),
        (gptq(), "qzeros", lambda x: x + 0x11111111, "is not symmetric"),
        (gptq(desc_act=True), "g_idx", lambda x: x + 1, "does not put the inputs into groups of 32"),
        (gptq(), "g_idx", torch.zeros_like, "does not put the inputs into groups of 32"),
        (awq(), "qweight", lambda x: x.T, "has shape"),
        (awq(), "scales", lambda x: x.int(), "is torch.int32"),
        (compressed(), "weight_shape", lambda x: x - 1, r"is \[159, 575\]"),
        (compressed(packed=False), "weight", lambda x: x * 2, "holds values that do not fit in 4 bits"),
    ],
)
def test_an_inconsistent_tensor_is_named_with_its_file(dense, tmp_path, maker, suffix, edit, message):
    (folder, _), name = write_as(maker, dense, tmp_path), f"{DOWN}.{suffix}"
    edit_tensors(folder, lambda tensors: tensors.update({name: edit(tensors[name]).contiguous()}))
    with pytest.raises(ValueError, match=f"model.safetensors: {name} {message}"):
        load(folder)


@pytest.mark.parametrize(
    ("maker", "suffix"),
    [
        (fp8(), "weight_scale_inv"),
        (gptq(desc_act=True), "g_idx"),
        (awq(), "qzeros"),
        (compressed(), "weight_scale"),
        (compressed(symmetric=False), "weight_zero_point"),
        (compressed(actorder="group"), "weight_g_idx"),
    ],
)
def test_a_missing_part_is_named(dense, tmp_path, maker, suffix):
    folder, _ = write_as(maker, dense, tmp_path)
    edit_tensors(folder, lambda tensors: tensors.pop(f"{DOWN}.{suffix}"))
    with pytest.raises(ValueError, match=f"coded lacks the tensor {DOWN}.{suffix}"):
        load(folder)


def test_an_expression_that_backtracks_without_end_is_stopped(dense, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "PATTERN_SECONDS", 0.05)
    folder, _ = write_as(gptq(), dense, tmp_path)
    edit_json(folder / "config.json", quantization_config=gptq().settings | {"dynamic": {r"(.|.|..)*(.)\2{5}": {}}})
    with pytest.raises(ValueError, match="takes too long to match"):
        load(folder)


def test_a_truncated_file_is_named(dense, tmp_path):
    file = write_as(awq(), dense, tmp_path)[0] / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-1])
    with pytest.raises(ValueError, match=r"model\.safetensors is truncated"):
        load(file.parent)


def test_codes_are_never_taken_for_floats(dense, tmp_path):
    folder, _ = write_as(fp8(), dense, tmp_path)
    edit_json(folder / "config.json", quantization_config=None)
    with pytest.raises(ValueError, match=r"q_proj\.weight is torch\.float8_e4m3fn"):
        load(folder)


def test_experts_of_one_layer_must_share_a_format(mixture, tmp_path):
    (folder, _), name = write_as(fp8(), mixture, tmp_path), "model.layers.1.mlp.experts.3.up_proj"
    edit_tensors(folder, lambda tensors: tensors.pop(f"{name}.weight_scale_inv"))
    edit_tensors(folder, lambda tensors: tensors.update({f"{name}.weight": torch.ones(128, 96)}))
    with pytest.raises(ValueError, match=f"{name} is not stored in the same format"):
        load(folder)


def test_tensors_at_odd_offsets_are_read(tmp_path):
    """Early writers did not pad the header."""
    values = torch.arange(6.0)
    header = json.dumps({"x": {"dtype": "F32", "shape": [6], "data_offsets": [0, 24]}}).encode().ljust(101)
    (file := tmp_path / "model.safetensors").write_bytes(
        (101).to_bytes(8, "little") + header + values.numpy().tobytes()
    )
    read = SafeTensors([file], "model").read("x", (6,))
    assert torch.equal(read, values)
    assert read.data_ptr() % 4 == 0
