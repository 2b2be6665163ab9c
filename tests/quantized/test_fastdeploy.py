"""FastDeploy's checkpoints."""

from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tokenmill import ops
from tokenmill.checkpoints import Checkpoint

from ..engine.families import write_family
from ..engine.tiny import edit_json, edit_tensors
from .checks import assert_runs_as, assert_same_values, load
from .makers import fastdeploy, fastdeploy_weight_only, hadamard, paddle_order, save

EXPERTS, BLOCK = "model.layers.1.mlp.experts", 64
KINDS = ["w4a8", "w4afp8"]
WEIGHT_ONLY = ["wint8", "wint4", "block_wise_fp8"]
FUSED = {"qkv_proj": ["q_proj", "k_proj", "v_proj"], "up_gate_proj": ["gate_proj", "up_proj"]}


@pytest.fixture(scope="module")
def tiled(tmp_path_factory):
    """A mixture whose inputs fill Paddle's tiles, and whose floats are all bfloat16 values."""
    sizes = {"hidden_size": 192, "intermediate_size": 64, "moe_intermediate_size": 128, "initializer_range": 0.04}
    folder = write_family(tmp_path_factory.mktemp("tiled"), "ernie4_5_moe", tie_word_embeddings=False, **sizes)
    edit_tensors(folder, lambda tensors: tensors.update({name: x.bfloat16().float() for name, x in tensors.items()}))
    return folder


def settings(kind):
    return {"quantization": "mix_quant", "moe_quant_type": kind, "is_permuted": False, "hadamard_block_size": BLOCK}


def in_paddle(tensors):
    for fused, parts in FUSED.items():
        for name in [name for name in tensors if f".{parts[0]}." in name]:
            tensors[name.replace(parts[0], fused)] = torch.cat([tensors.pop(name.replace(parts[0], p)) for p in parts])
    return {
        name.replace("model.", "ernie."): x.T if x.ndim == 2 and name.endswith(".weight") and "embed" not in name else x
        for name, x in tensors.items()
    }


def through_numpy(tensors):
    """As FastDeploy's scripts save: in Paddle's layout, with bfloat16 as uint16."""
    halved = {name: x.bfloat16() if name.endswith(".weight") else x for name, x in in_paddle(tensors).items()}
    return {name: x.view(torch.uint16) if x.dtype == torch.bfloat16 else x for name, x in halved.items()}


def write_pair(source, parent, kind, dialect=in_paddle, dense=None, permuted=False):
    twin = load_file(source / "model.safetensors")
    stored = dict(twin)
    for name in [
        name for name in twin if name.endswith(tuple(f".{p}_proj.weight" for p in ("q", "o", "gate", "down")))
    ]:
        module, first, _ = name.rsplit(".", 2)
        fused, parts = next(((f, parts) for f, parts in FUSED.items() if first in parts), (first, [first]))
        names = [f"{module}.{part}.weight" for part in parts]
        whole, routed = torch.cat([twin[name] for name in names]), module.startswith(EXPERTS)
        if routed and kind in KINDS:
            down, expert = first == "down_proj", int(module.rpartition(".")[2])
            coded, values = fastdeploy(whole, 5 + 2 * down + expert / 4, BLOCK * down, kind if permuted else None)
        elif routed or dense:
            coded, values = fastdeploy_weight_only(whole, kind if routed else dense)
        else:
            continue
        twin.update(zip(names, values.split([len(stored.pop(name)) for name in names]), strict=True))
        stored |= {f"{module}.{fused}.{suffix}": part for suffix, part in coded.items()}
    config = settings(kind) | {"dense_quant_type": dense}
    if permuted:
        del config["is_permuted"]
    return save(source, parent / "coded", dialect(stored), quantization_config=config), save(
        source, parent / "twin", twin
    )


@pytest.mark.parametrize("kind", [*KINDS, "wint8", "wint4"])
def test_the_tests_permute_as_paddle_does(kind):
    """The file has what Paddle 3.3.1's `weight_quantize` makes of `floats`, for arch 80.

    It computes `wint8` and `wint4` on a CPU too. For the others, its GPU kernels were run as plain loops,
    on the codes of `wint4`.
    """
    paddles = load_file(Path(__file__).with_name("paddle.safetensors"))
    w = paddles["floats"].float().T
    x = w / paddles["wint8.weight_scale" if kind == "wint8" else "wint4.weight_scale"][:, None]
    codes = (x + x.sign() / 2).trunc()
    assert torch.equal(paddle_order(kind, codes), paddles[f"{kind}.quant_weight"])


@pytest.mark.parametrize("dialect", [in_paddle, dict])
@pytest.mark.parametrize("kind", KINDS)
def test_values_are_those_of_the_twin(mixture, tmp_path, kind, dialect):
    assert_same_values(*write_pair(mixture, tmp_path, kind, dialect))


@pytest.mark.parametrize(
    ("kind", "dense"),
    list(zip([*KINDS, *WEIGHT_ONLY], ["wint8", "block_wise_fp8", "wint4", "wint8", "block_wise_fp8"], strict=True)),
)
def test_a_checkpoint_as_fastdeploy_writes_it_by_default(tiled, tmp_path, kind, dense):
    pair = write_pair(tiled, tmp_path, kind, through_numpy, dense, permuted=True)
    assert_same_values(*pair)
    with ops.use_reference():
        assert_runs_as(*pair, 0.02)


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", KINDS)
def test_the_kernels_run_permuted_experts(tiled, tmp_path, kind):
    assert_runs_as(*write_pair(tiled, tmp_path, kind, through_numpy, "wint8", permuted=True), 0.02)


def test_one_kind_for_all_layers(tiled, tmp_path):
    folder, twin = write_pair(tiled, tmp_path, "wint4", dense="wint4")
    edit_json(folder / "config.json", quantization_config={"quantization": "wint4"})
    assert_same_values(folder, twin)


def test_the_permuting_script_marks_only_the_top_of_the_config(tiled, tmp_path):
    folder, twin = write_pair(tiled, tmp_path, "w4a8", permuted=True)
    edit_json(folder / "config.json", quantization_config=settings("w4a8"), is_permuted=True)
    assert_same_values(folder, twin)


@pytest.mark.parametrize("channel_wise", [False, True])
def test_the_caches_peaks_become_its_scales(mixture, tmp_path, channel_wise):
    folder, _ = write_pair(mixture, tmp_path, "w4a8")
    peaks = torch.tensor([[2.0, 3.0], [4.0, 5.0]])
    stored = {
        f"ernie.layers.0.self_attn.cache{side}_matmul.activation_scale": peaks[i].clone() for i, side in enumerate("kv")
    }
    edit_tensors(folder, lambda tensors: tensors.update(stored))
    edit_json(folder / "config.json", quantization_config=settings("w4a8") | {"is_channel_wise": channel_wise})
    tensors = Checkpoint(folder).tensors()
    assert not [name for name in tensors.unread() if "cache" in name]
    scales = tensors.cache_scales("model.layers.0.self_attn", 2)
    assert scales is None if channel_wise else torch.equal(scales, peaks / 448)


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
        ({"is_permuted": None}, "96 inputs, but permuting needs multiples of 16 and 64"),
        ({"moe_quant_type": "wint2"}, "moe_quant_type .* is 'wint2', which is not supported"),
        ({"moe_quant_type": "tensor_wise_fp8"}, "is 'tensor_wise_fp8', which is not supported"),
        ({"modules_to_quant": {"wint8": ["layers.1"]}}, "modules_to_quant .* not supported"),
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
        (
            "0.self_attn.qkv_proj.quant_weight",
            torch.zeros(320, 96).char(),
            "is quantised, but .* lacks dense_quant_type",
        ),
    ],
)
def test_a_faulty_tensor_is_named(mixture, tmp_path, name, tensor, message):
    folder, _ = write_pair(mixture, tmp_path, "w4a8")
    edit_tensors(folder, lambda tensors: tensors.update({f"ernie.layers.{name}": tensor}))
    with pytest.raises(ValueError, match=f"model.safetensors: ernie.layers.{name} {message}"):
        load(folder)
