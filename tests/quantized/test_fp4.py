"""MXFP4 and NVFP4 checkpoints, and ModelOpt's FP8, against their dequantised twins."""

import json

import pytest
import torch
from safetensors.torch import load_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tokenmill.checkpoints import Checkpoint
from tokenmill.formats import MXFP4, NVFP4
from tokenmill.parallel import Shard

from ..engine.tiny import edit_json, edit_tensors
from .checks import assert_runs_as, assert_same_values, load
from .makers import Maker, save, write_as, write_pair

DOWN = "model.layers.1.mlp.down_proj"
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def _rounded(w, scales):
    """(bytes of two codes, values)"""
    spread = scales.repeat_interleave(w.shape[1] // scales.shape[1], 1)
    ranks = ((w / spread).abs()[..., None] - E2M1).abs().argmin(-1)
    codes = ranks + 8 * (w < 0)
    return (codes[:, 0::2] + 16 * codes[:, 1::2]).byte(), E2M1[ranks] * w.sign() * spread


def _peaks(w, group):
    return w.abs().unflatten(1, (-1, group)).amax(2)


def _mxfp4(w):
    exponents = (_peaks(w, 32) / 6).log2().ceil()
    packed, values = _rounded(w, exponents.exp2())
    return {"weight_packed": packed, "weight_scale": (exponents + 127).byte()}, values


def _modelopt_nvfp4(w):
    factor = w.abs().max() / (6 * 448)
    scales = (_peaks(w, 16) / 6 / factor).to(torch.float8_e4m3fn)
    packed, values = _rounded(w, scales.float() * factor)
    return {
        "weight": packed,
        "weight_scale": scales,
        "weight_scale_2": factor,
        "input_scale": torch.tensor(1.0),
    }, values


def _compressed_nvfp4(w):
    parts, values = _modelopt_nvfp4(w)
    factors = {"weight_global_scale": 1 / parts["weight_scale_2"][None], "input_global_scale": torch.ones(1)}
    return {"weight_packed": parts["weight"], "weight_scale": parts["weight_scale"], **factors}, values


def _modelopt_fp8(w, by_row=False):
    scales = (w.abs().amax(1) if by_row else w.abs().max()) / 448
    codes = (w / scales[..., None]).to(torch.float8_e4m3fn)
    return {"weight": codes, "weight_scale": scales}, codes.float() * scales[..., None]


def _compressed(name, strategy, group, **changes):
    weights = {"num_bits": 4, "type": "float", "strategy": strategy, "group_size": group} | changes
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": f"{name}-pack-quantized", "config_groups": groups}


def _modelopt(algorithm, **others):
    return {"quant_method": "modelopt", "quant_algo": algorithm, **others}


MAKERS = {
    "compressed mxfp4": Maker(_compressed("mxfp4", "group", 32), _mxfp4, 4.25),
    "compressed nvfp4": Maker(_compressed("nvfp4", "tensor_group", 16), _compressed_nvfp4, 4.9),
    "modelopt nvfp4": Maker(_modelopt("NVFP4", group_size=16), _modelopt_nvfp4, 4.9),
    "modelopt fp8": Maker({"quant_algo": "FP8"}, _modelopt_fp8, 8.1),
    "modelopt fp8 by row": Maker(_modelopt("FP8_PER_CHANNEL_PER_TOKEN"), lambda w: _modelopt_fp8(w, True), 8.1),
}


@pytest.mark.parametrize("maker", MAKERS.values(), ids=MAKERS)
def test_values_are_those_of_the_twin_and_stay_packed(dense, tmp_path, maker):
    folder, twin = write_as(maker, dense, tmp_path)
    assert_same_values(folder, twin)
    values = load_file(twin / "model.safetensors")[f"{DOWN}.weight"]
    down = load(folder)[0].blocks[1].mlp.down.weight
    torch.testing.assert_close(down.dequantize(), values, rtol=1e-6, atol=0)
    assert 8 * down.nbytes <= maker.bits * values.numel()
    halves = [load(folder, shard=Shard(rank, 2))[0].blocks[1].mlp.down.weight for rank in range(2)]
    assert torch.equal(torch.cat([half.dequantize() for half in halves], 1), down.dequantize())


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["compressed mxfp4", "modelopt nvfp4"])
def test_log_probabilities_are_those_of_the_twin(dense, tmp_path, name):
    assert_runs_as(*write_as(MAKERS[name], dense, tmp_path), 0.02)


@pytest.mark.parametrize("runs", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
def test_modelopts_own_file_mixes_nvfp4_experts_with_fp8(mixture, tmp_path, runs):
    """Each expert has a factor of its own."""
    folder, twin = write_pair(
        mixture, tmp_path, None, lambda name: _modelopt_nvfp4 if ".experts" in name else _modelopt_fp8
    )
    layers = {"model.layers.0.mlp.experts": {"quant_algo": "NVFP4", "group_size": 16}, "lm_head": {"quant_algo": "FP8"}}
    settings = {"quantization": {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}}
    (folder / "hf_quant_config.json").write_text(json.dumps(settings))
    assert_same_values(folder, twin)
    up = load(folder)[0].blocks[1].mlp.experts.up.weight
    assert up.stacked.format == NVFP4
    values = load_file(twin / "model.safetensors")
    expected = [values[f"model.layers.1.mlp.experts.{index}.up_proj.weight"] for index in range(up.shape[0])]
    torch.testing.assert_close(up.dequantize(), torch.stack(expected), rtol=1e-6, atol=0)
    if runs:
        assert_runs_as(folder, twin, 0.02)


def test_stacked_mxfp4_experts_are_those_of_transformers(dense, tmp_path):
    name = "model.layers.0.mlp.experts.down_proj"
    blocks = torch.randint(256, (3, 20, 2, 16), dtype=torch.uint8)
    scales = torch.randint(100, 140, (3, 20, 2), dtype=torch.uint8)
    stored = {f"{name}_blocks": blocks, f"{name}_scales": scales}
    tensors = Checkpoint(save(dense, tmp_path / "oss", stored, quantization_config={"quant_method": "mxfp4"})).tensors()
    for index, expected in enumerate(convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)):
        matrix = tensors.matrix_in_stack(f"{name}_blocks", (3, 20, 64), index)
        assert matrix.format == MXFP4
        assert torch.equal(matrix.packed().dequantize(), expected.T)
    assert not tensors.unread()
    with pytest.raises(ValueError, match="cannot hold 70 inputs, since mxfp4 has whole groups of 32"):
        tensors.matrix_in_stack(f"{name}_blocks", (3, 20, 70), 0)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (_modelopt("NVFP4_AWQ"), "quant_algo .* is 'nvfp4_awq'"),
        (_modelopt("NVFP4", group_size=32), "group_size .* is 32"),
        (_modelopt("MIXED_PRECISION", quantized_layers={"a": {"quant_algo": "W4A8_AWQ"}}), "is 'w4a8_awq'"),
        (_compressed("nvfp4", "tensor_group", 32), "group_size .* is 32"),
        (_compressed("mxfp4", "channel", 32), "strategy .* is 'channel'"),
        (_compressed("mxfp4", "group", 32, actorder="group"), "reorders float codes"),
    ],
)
def test_other_settings_are_refused(dense, tmp_path, settings, message):
    folder = save(dense, tmp_path / "other", {})
    edit_json(folder / "config.json", quantization_config=settings)
    with pytest.raises(ValueError, match=message):
        load(folder)


@pytest.mark.parametrize(
    ("name", "suffix", "tensor", "message"),
    [
        ("compressed mxfp4", "weight_scale", torch.full((160, 18), 255, dtype=torch.uint8), "holds NaN"),
        ("compressed nvfp4", "weight_global_scale", torch.zeros(1), "is zero"),
        ("modelopt nvfp4", "weight_scale", torch.full((160, 36), torch.nan).to(torch.float8_e4m3fn), "holds NaN"),
        ("modelopt nvfp4", "weight_scale_2", torch.ones(2), r"has shape \[2\]"),
        ("modelopt nvfp4", "pre_quant_scale", torch.ones(576), "scales the inputs"),
    ],
)
def test_bad_tensors_are_named(dense, tmp_path, name, suffix, tensor, message):
    folder, _ = write_as(MAKERS[name], dense, tmp_path)
    edit_tensors(folder, lambda tensors: tensors.update({f"{DOWN}.{suffix}": tensor}))
    with pytest.raises(ValueError, match=f"{DOWN}.{suffix} {message}"):
        load(folder)
