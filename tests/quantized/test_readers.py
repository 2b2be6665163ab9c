"""Each maker's checkpoints against their dequantised twins."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from tokenmill import ops
from tokenmill.checkpoints import Checkpoint
from tokenmill.formats import CodedMatrix, WeightFormat
from tokenmill.layers import Loader
from tokenmill.layers.linear import Linear
from tokenmill.layers.loader import Part
from tokenmill.ops._reorder import reorder
from tokenmill.parallel import Shard

from ..engine.families import write_family
from ..engine.tiny import edit_json, edit_tensors
from .checks import assert_runs_as, assert_same_values, load
from .makers import awq, compressed, compressed_fp8, fp8, gptq, save, write_as, write_pair

MAKERS = {
    "fp8": fp8(),
    "fp8 in oblong blocks": fp8((48, 32)),
    "fp8 by tensor": fp8(None),
    "gptq": gptq(),
    "gptq act-order": gptq(group_size=64, sym=False, desc_act=True),
    "gptq v2": gptq(sym=False, checkpoint_format="gptq_v2"),
    "gptq by row": gptq(group_size=-1),
    "gptq long groups": gptq(group_size=256),
    "gptq int8": gptq(8, 128, desc_act=True),
    "gptq int8 with zeros": gptq(8, 16, sym=False),
    "awq": awq(64),
    "compressed int4": compressed(),
    "compressed int4 with zeros and act-order": compressed(symmetric=False, actorder="group"),
    "compressed int8": compressed(8, -1),
    "compressed w8a8": compressed(8, -1, packed=False),
    "compressed int4 in bytes": compressed(4, 32, symmetric=False, packed=False),
    "compressed fp8": compressed_fp8([128, 128]),
}
_COMPILED_BY_DEFAULT = ["fp8", "gptq act-order"]
# Inputs rounded to int8 move a log-probability by about 0.005 here, and weights rounded to 4 bits by about 0.1.
INT8_INPUTS, FLOAT_INPUTS = 0.02, 1e-4


@pytest.mark.parametrize("maker", MAKERS.values(), ids=MAKERS)
def test_values_are_those_of_the_twin_and_stay_packed(dense, tmp_path, maker):
    folder, twin = write_as(maker, dense, tmp_path)
    assert_same_values(folder, twin)
    down = load(folder)[0].blocks[1].mlp.down
    values = load_file(twin / "model.safetensors")["model.layers.1.mlp.down_proj.weight"]
    values = values if down.transform.order is None else values[:, down.transform.order]
    torch.testing.assert_close(down.weight.dequantize(), values, rtol=1e-6, atol=1e-8)
    assert 8 * down.weight.nbytes <= maker.bits * 160 * down.weight.padded_width


@pytest.mark.parametrize(
    "name",
    [name if name in _COMPILED_BY_DEFAULT else pytest.param(name, marks=pytest.mark.exhaustive) for name in MAKERS],
)
def test_log_probabilities_are_those_of_the_twin(dense, tmp_path, name):
    assert_runs_as(*write_as(MAKERS[name], dense, tmp_path), FLOAT_INPUTS if "fp8" in name else INT8_INPUTS)


def test_four_bit_rounding_is_far_outside_that_tolerance(dense, tmp_path):
    folder, _ = write_as(MAKERS["gptq act-order"], dense, tmp_path)
    with pytest.raises(AssertionError):
        assert_runs_as(folder, dense, 3 * INT8_INPUTS)


def test_partial_fp8_blocks_survive_fusing(dense, tmp_path):
    """576 rows have 5 rows of scales, so the next projection starts in the middle of a block."""
    folder, twin = write_as(fp8(), dense, tmp_path)
    names = [f"model.layers.0.mlp.{name}_proj" for name in ("gate", "up")]
    assert load_file(folder / "model.safetensors")[f"{names[0]}.weight_scale_inv"].shape == (5, 2)
    loader = Loader(Checkpoint(folder).tensors(), None, lambda name: None)
    picked = torch.randperm(576)[:100]
    fused = loader.merged_column_parallel(160, [Part(names[0], 576), Part(names[1], 576, picked)], bias=False)
    gate, up = (load_file(twin / "model.safetensors")[f"{name}.weight"] for name in names)
    assert torch.equal(fused.weight.dequantize(), torch.cat([gate, up[picked]]))


def test_the_block_size_comes_from_the_config(dense, tmp_path):
    """Blocks of 128 and of 120 rows give scales of the same shape."""
    folder, twin = write_as(fp8((120, 128)), dense, tmp_path)
    assert_same_values(folder, twin)
    edit_json(folder / "config.json", quantization_config=fp8().settings)
    with pytest.raises(AssertionError):
        assert_same_values(folder, twin)


def test_projections_with_one_order_are_fused(dense, tmp_path):
    """As in real checkpoints, where the order follows from the input alone."""
    maker = gptq(desc_act=True)

    def write(w):
        torch.manual_seed(0)
        return maker.write(w)

    block = load(write_pair(dense, tmp_path, maker.settings, lambda module: write)[0])[0].blocks[0]
    assert isinstance(block.mixer.qkv, Linear)
    assert block.mlp.up.fuses_with(block.mlp.gate)


@pytest.mark.parametrize("method", ["gptq", "compressed-tensors"])
def test_dense_layers_and_experts_in_different_formats(mixture, tmp_path, method):
    if method == "gptq":
        wide, narrow = gptq(8, 128), gptq(group_size=64, sym=False, desc_act=True)
        settings = wide.settings | {"dynamic": {"-:.*shared": {}, r"+:.*\.experts\.": narrow.settings}}
    else:
        wide, narrow = compressed(8, 128), compressed()
        [group] = narrow.settings["config_groups"].values()
        groups = wide.settings["config_groups"] | {"group_1": group | {"targets": [r"re:.*\.experts\."]}}
        settings = wide.settings | {"config_groups": groups, "format": "mixed-precision"}
    folder, twin = write_pair(
        mixture, tmp_path, settings, lambda name: "shared" not in name and (narrow if "experts" in name else wide).write
    )
    assert_same_values(folder, twin)
    block = load(folder)[0].blocks[1]
    weights = block.mixer.out.weight, block.mlp.experts.up.weight.stacked, block.mlp.shared.up.weight
    assert [weight.format.bits for weight in weights] == [8, 4, 0]
    with ops.use_reference():
        assert_runs_as(folder, twin, INT8_INPUTS)


def test_quant_applies_to_what_is_left_as_floats(dense, tmp_path):
    folder, _ = write_as(gptq(), dense, tmp_path)
    with pytest.warns(UserWarning, match="quant applies only to floats; model.layers.0.self_attn.q_proj"):
        model, _ = load(folder, quant="q8_0")
    assert (model.head.weight.format.bits, model.blocks[0].mlp.up.weight.format.bits) == (8, 4)


def test_fp8_experts_stacked_or_one_by_one(mixture, tmp_path):
    maker = fp8((64, 32))
    folder, _ = write_as(maker, mixture, tmp_path)
    tensors, prefix = load_file(folder / "model.safetensors"), "model.layers.1.mlp.experts"
    for stack, parts in {"gate_up_proj": ["gate_proj", "up_proj"], "down_proj": ["down_proj"]}.items():
        for suffix in ("", "_scale_inv"):
            experts = ([tensors.pop(f"{prefix}.{e}.{part}.weight{suffix}") for part in parts] for e in range(5))
            tensors[f"{prefix}.{stack}{suffix}"] = torch.stack([torch.cat(expert) for expert in experts])
    stacked = save(folder, tmp_path / "stacked", tensors)
    ours, theirs = (load(checkpoint)[0].blocks[1].mlp.experts for checkpoint in (stacked, folder))
    for name in ("gate", "up", "down"):
        assert torch.equal(getattr(ours, name).weight.dequantize(), getattr(theirs, name).weight.dequantize())


def test_deepseek_in_fp8(tmp_path):
    """Its latent attention needs one of the quantised matrices as floats."""
    pair = write_as(fp8((16, 32)), write_family(tmp_path / "source", "deepseek_v3"), tmp_path)
    with ops.use_reference():
        assert_runs_as(*pair, FLOAT_INPUTS)


def test_a_quantised_head_beside_tied_embeddings_is_used_with_a_warning(dense, tmp_path):
    maker = gptq(desc_act=True)
    folder, _ = write_as(maker, dense, tmp_path)
    parts, _ = maker.write(load_file(dense / "model.safetensors")["lm_head.weight"])
    edit_tensors(folder, lambda tensors: tensors.pop("lm_head.weight"))
    edit_json(folder / "config.json", tie_word_embeddings=True)
    model, _ = load(folder)
    assert model.head.weight is model.embedding
    edit_tensors(folder, lambda tensors: tensors.update({f"lm_head.{k}": v.contiguous() for k, v in parts.items()}))
    with pytest.warns(UserWarning, match="lm_head.weight differs"):
        assert load(folder)[0].head.weight.format.bits == 4


def test_the_zero_biases_of_autogptq_are_not_reported_as_unused(dense, tmp_path):
    folder, _ = write_as(gptq(), dense, tmp_path)
    biases = {f"model.layers.{layer}.mlp.up_proj.bias": torch.full((576,), float(layer)) for layer in (0, 1)}
    edit_tensors(folder, lambda tensors: tensors.update(biases))
    assert load(folder)[1].tensors.unread() == ["model.layers.1.mlp.up_proj.bias"]


def test_a_cut_within_a_group_divides_the_groups():
    format = WeightFormat(torch.float16, 4, 128, minimum=True)
    matrix = CodedMatrix(format, torch.randint(16, (5, 384)).byte(), *torch.randn(2, 5, 3).half())
    for start, group in ((192, 64), (48, 16)):
        part = matrix[slice(None), slice(start, 384)]
        assert part.format.group == group
        assert torch.equal(part.packed().dequantize(), matrix.packed().dequantize()[:, start:])


def test_shards_cut_between_groups_unless_inputs_are_reordered(dense, tmp_path):
    folder, twin = write_as(awq(), dense, tmp_path)
    down = load(folder, shard=Shard(1, 2))[0].blocks[0].mlp.down.weight.dequantize()
    assert torch.equal(down, load(twin, shard=Shard(1, 2))[0].blocks[0].mlp.down.weight.dequantize())
    with pytest.raises(ValueError, match="reordered or rotated inputs cannot be cut"):
        load(write_as(gptq(desc_act=True), dense, tmp_path / "reordered")[0], shard=Shard(1, 2))


def test_reordering_gives_each_expert_its_own_order():
    x, orders = torch.randn(5, 37), torch.stack([torch.randperm(37) for _ in range(3)]).int()
    offsets, tokens = torch.tensor([1, 3, 3, 6], dtype=torch.int32), torch.tensor([0, 4, 2, 2, 0, 1], dtype=torch.int32)
    expected = torch.cat([x[[4, 2]][:, orders[0]], x[[2, 0, 1]][:, orders[2]]])
    assert torch.equal(reorder(x, orders, offsets=offsets, tokens=tokens)[1:], expected)
    with pytest.raises(ValueError, match="order"):
        reorder(x, orders[0] + 1)


_AUTOGPTQ = {"bits": 4, "group_size": 32, "desc_act": False, "sym": True, "damp_percent": 0.01}
_AUTOAWQ = {"zero_point": True, "q_group_size": 32, "w_bit": 4, "version": "GEMM"}


@pytest.mark.parametrize(
    ("maker", "own_file", "settings", "weights"),
    [
        (gptq(), "quantize_config.json", _AUTOGPTQ, "model"),
        (gptq(), "quantize_config.json", _AUTOGPTQ | {"model_file_base_name": None}, "gptq_model-4bit-32g"),
        (gptq(), "quantize_config.json", _AUTOGPTQ | {"model_file_base_name": "tiny.no-act"}, "tiny.no-act"),
        (awq(), "quant_config.json", _AUTOAWQ, "model"),
        (awq(), "quantize_config.json", _AUTOAWQ, "awq_model_w4_g32"),
    ],
)
def test_the_makers_own_files(dense, tmp_path, maker, own_file, settings, weights):
    folder, twin = write_as(maker, dense, tmp_path)
    edit_json(folder / "config.json", quantization_config=None)
    (folder / own_file).write_text(json.dumps(settings))
    (folder / "model.safetensors").rename(folder / f"{weights}.safetensors")
    if weights.startswith(("gptq", "tiny")):  # AutoGPTQ may have saved beside the floats
        shutil.copy(dense / "model.safetensors", folder)
    assert_same_values(folder, twin)


def test_a_makers_file_adds_what_the_config_lacks(dense, tmp_path):
    maker = gptq(sym=False, checkpoint_format="gptq_v2")
    folder, twin = write_as(maker, dense, tmp_path)
    edit_json(folder / "config.json", quantization_config=maker.settings | {"checkpoint_format": None})
    (folder / "quantize_config.json").write_text(json.dumps(maker.settings))
    assert_same_values(folder, twin)
