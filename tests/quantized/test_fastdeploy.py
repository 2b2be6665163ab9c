"""FastDeploy's W4A8 and W4AFP8 experts."""

from contextlib import nullcontext

import pytest
import torch
from safetensors.torch import load_file

from tokenmill import ops

from ..engine.tiny import edit_json, edit_tensors
from .checks import assert_runs_as, assert_same_values, load
from .makers import fastdeploy, hadamard, save

EXPERTS, BLOCK = "model.layers.1.mlp.experts", 64
KINDS = ["w4a8", "w4afp8"]


def settings(kind):
    return {"quantization": "mix_quant", "moe_quant_type": kind, "is_permuted": False, "hadamard_block_size": BLOCK}


def in_paddle(tensors):
    for fused, parts in {"qkv_proj": ["q_proj", "k_proj", "v_proj"], "up_gate_proj": ["gate_proj", "up_proj"]}.items():
        for name in [name for name in tensors if f".{parts[0]}." in name]:
            tensors[name.replace(parts[0], fused)] = torch.cat([tensors.pop(name.replace(parts[0], p)) for p in parts])
    return {
        name.replace("model.", "ernie."): x.T if x.ndim == 2 and name.endswith(".weight") and "embed" not in name else x
        for name, x in tensors.items()
    }


def write_pair(source, parent, kind, dialect=in_paddle):
    twin = load_file(source / "model.safetensors")
    stored = {name: tensor for name, tensor in twin.items() if not name.startswith(EXPERTS)}
    for expert in range(5):
        gate, up, down = (f"{EXPERTS}.{expert}.{name}_proj.weight" for name in ("gate", "up", "down"))
        first, values = fastdeploy(torch.cat([twin[gate], twin[up]]), 5 + expert / 4)
        twin[gate], twin[up] = values.chunk(2)
        second, twin[down] = fastdeploy(twin[down], 7 + expert / 4, BLOCK)
        for name, parts in {"up_gate_proj": first, "down_proj": second}.items():
            stored |= {f"{EXPERTS}.{expert}.{name}.{suffix}": part for suffix, part in parts.items()}
    coded = save(source, parent / "coded", dialect(stored), quantization_config=settings(kind))
    return coded, save(source, parent / "twin", twin)


@pytest.mark.parametrize("dialect", [in_paddle, dict])
@pytest.mark.parametrize("kind", KINDS)
def test_values_are_those_of_the_twin(mixture, tmp_path, kind, dialect):
    assert_same_values(*write_pair(mixture, tmp_path, kind, dialect))


@pytest.mark.parametrize("backend", [ops.use_reference, pytest.param(nullcontext, marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("kind", KINDS)
def test_log_probabilities_are_those_of_the_twin(mixture, tmp_path, kind, backend):
    with backend():
        assert_runs_as(*write_pair(mixture, tmp_path, kind), 0.01)


@pytest.mark.parametrize("kind", KINDS)
def test_an_expert_computes_as_fastdeploy_does(mixture, tmp_path, kind):
    """Inputs go through the Hadamard matrix, and are then clipped and rounded with the stored scale."""
    folder, _ = write_pair(mixture, tmp_path, kind, dict)
    down, stored = load(folder)[0].blocks[1].mlp.experts.down, load_file(folder / "model.safetensors")
    assert down.weight.nbytes == 5 * 96 * (128 // 2 + 4)
    pairs, peaks, peak = (
        stored[f"{EXPERTS}.3.down_proj.{s}"] for s in ("quant_weight", "weight_scale", "activation_scale")
    )
    codes = torch.stack([pairs << 4 >> 4, pairs >> 4], 1).flatten(0, 1).float()
    x = 0.4 * torch.randn(6, 128)
    turned = (x.view(6, 2, BLOCK) @ hadamard(BLOCK)).flatten(1) / peak
    assert turned.abs().max() > 1
    if kind == "w4a8":
        inputs = (127 * turned).round().clamp(-128, 127) / 127
    else:
        inputs = (448 * turned).clamp(-448, 448).to(torch.float8_e4m3fn).float() / 448
    with ops.use_reference():
        result = down(x, torch.tensor([0, 0, 0, 0, 6, 6]))
    torch.testing.assert_close(result, inputs @ codes * peaks * peak / 7)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"is_permuted": None}, "must set is_permuted to false"),
        ({"moe_quant_type": "wint2"}, "moe_quant_type .* is 'wint2', which is not supported"),
        ({"moe_dynamic_quant": True}, "moe_dynamic_quant .* not supported"),
        ({"hadamard_block_size": 48}, "power of two"),
        ({"hadamard_block_size": 256}, "safetensors: .*down_proj.quant_weight has 128 inputs"),
    ],
)
def test_settings_that_cannot_run_are_refused(mixture, tmp_path, changes, message):
    folder, _ = write_pair(mixture, tmp_path, "w4a8")
    edit_json(folder / "config.json", quantization_config=settings("w4a8") | changes)
    with pytest.raises(ValueError, match=message):
        load(folder)


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("1.mlp.experts.2.down_proj.activation_scale", torch.zeros(1), "is not positive"),
        ("1.mlp.experts.2.up_gate_proj.quant_weight", torch.zeros(96, 256).char(), r"has shape \[96, 256\]"),
        ("0.self_attn.qkv_proj.weight", torch.zeros(96, 336), r"has shape \[96, 336\]"),
        ("0.mlp.up_gate_proj.weight", torch.zeros(96, 109), r"has shape \[96, 109\]"),
        ("0.self_attn.qkv_proj.quant_weight", torch.zeros(320, 96).char(), "is quantised, but only routed experts"),
    ],
)
def test_a_faulty_tensor_is_named(mixture, tmp_path, name, tensor, message):
    folder, _ = write_pair(mixture, tmp_path, "w4a8")
    edit_tensors(folder, lambda tensors: tensors.update({f"ernie.layers.{name}": tensor}))
    with pytest.raises(ValueError, match=f"model.safetensors: ernie.layers.{name} {message}"):
        load(folder)
