"""Packing straight from a file gives the bytes and the errors of the plain path."""

import os

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from tokenmill import ops, runtime
from tokenmill.checkpoints.config import Config
from tokenmill.checkpoints.file_matrix import Extent, FileMatrix
from tokenmill.checkpoints.gguf.blocks import TYPES
from tokenmill.checkpoints.quantized.fp4 import MXFP4Experts
from tokenmill.checkpoints.quantized.scheme import QuantizedTensors
from tokenmill.checkpoints.safetensors import SafeTensors
from tokenmill.checkpoints.storage import WeightFile
from tokenmill.formats import CodedMatrix
from tokenmill.layers import Loader
from tokenmill.layers.loader import ALL, Part
from tokenmill.parallel import WHOLE, Shard
from tokenmill.runtime.isa import TARGETS, runnable_targets

from ..engine.families import FAMILIES, write_family
from ..engine.mxfp4 import SIZES, write_mxfp4
from ..gguf.twins import TWINS, unpack
from ..quantized.checks import load
from ..tiers import mostly_exhaustive

KINDS = {kind.name: kind for kind in TYPES.values() if kind.encoding}
QUANTS = ["q8_0", "q4_0", "w8a8"]


def packed_plainly(matrix, quant=None):
    return matrix.packed() if isinstance(matrix, CodedMatrix) else ops.pack_weight(matrix, quant)


def assert_same_bytes(found, expected):
    assert (found.shape, len(found.parts())) == (expected.shape, len(expected.parts()))
    for ours, theirs in zip(found.parts(), expected.parts(), strict=True):
        assert torch.equal(ours.view(torch.uint8), theirs.view(torch.uint8))


def random_blocks(kind, count):
    """Blocks of random bytes, and whether the plain decoder finds each one finite."""
    data = np.random.default_rng(0).integers(0, 256, (count, kind.encoding.block_bytes), np.uint8)
    decoded = kind.decode(data.ravel(), count)
    floats = decoded.parts[1:] if isinstance(decoded, CodedMatrix) else [decoded]
    return data, torch.stack([part.flatten(1).isfinite().all(1) for part in floats]).all(0).numpy()


def located(path, kind, blocks, rows):
    """A matrix of these blocks, at an odd offset and with nothing after it."""
    path.write_bytes(b"odd" + blocks.tobytes())
    width = len(blocks) // rows * kind.encoding.block
    extent = Extent.of(WeightFile.at(path), kind.encoding, 3, (rows, width))
    return FileMatrix(extents=(extent,), width=width, read=lambda: kind.decode(blocks.ravel(), rows))


def check_type(path, kind):
    data, finite = random_blocks(kind, 2000)
    matrix = located(path, kind, data[finite][: 37 * 5], 37)
    block = kind.encoding.block
    for index in [(ALL, ALL), (torch.randperm(37), ALL), (slice(1, None, 2), slice(block, 4 * block))]:
        assert_same_bytes(matrix[index].packed(None), packed_plainly(matrix.read()[index]))


@pytest.mark.parametrize("name", KINDS)
def test_random_blocks_pack_as_on_the_plain_path(tmp_path, name):
    check_type(tmp_path / "blocks", KINDS[name])


def check_quantisation(quant):
    """Compares the kernel with the torch packer, on ragged edges, zeros, and ties for the largest magnitude."""
    values = torch.randn(37, 75).bfloat16()
    values[3] = 0
    values[4, :4] = torch.tensor([-9, 9, 9, -9])
    values[5, :4] = torch.tensor([9, -9, -9, 9])
    with ops.use_reference():
        expected = ops.pack_weight(values, quant)
    assert_same_bytes(ops.pack_weight(values, quant), expected)


@pytest.mark.parametrize("quant", QUANTS)
def test_floats_are_quantised_as_torch_does_it(quant):
    check_quantisation(quant)


@pytest.mark.exhaustive
@pytest.mark.parametrize("target", runnable_targets())
def test_every_instruction_set_packs_the_same(tmp_path, target):
    with runtime.configured(target=TARGETS[target]):
        for kind in KINDS.values():
            check_type(tmp_path / "blocks", kind)
        for quant in QUANTS:
            check_quantisation(quant)


@pytest.mark.parametrize("name", KINDS)
def test_any_block_that_is_not_finite_is_noticed(tmp_path, name):
    data, finite = random_blocks(KINDS[name], 4000)
    assert (~finite).sum() >= 8
    for place, bad in enumerate(data[~finite][:24]):
        blocks = data[finite][: 17 * 2]
        blocks[-1 - place] = bad
        assert located(tmp_path / "blocks", KINDS[name], blocks, 17).packed(None) is None


def test_a_cut_within_a_block_is_read_plainly(tmp_path):
    data, finite = random_blocks(KINDS["Q4_K"], 20)
    matrix = located(tmp_path / "blocks", KINDS["Q4_K"], data[finite][:8], 4)
    for columns in slice(0, 128), slice(128, 512):
        assert_same_bytes(matrix[ALL, columns].packed(), matrix.read()[ALL, columns].packed())


def saved(path, **tensors):
    save_file({name.replace("__", "."): tensor for name, tensor in tensors.items()}, path)
    return SafeTensors([path], "the model")


def loader_of(tensors, quant=None):
    return Loader(tensors, quant, lambda name: None)


@pytest.mark.parametrize("quant", [None, *QUANTS])
@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.bfloat16, pytest.param(torch.half, marks=pytest.mark.exhaustive)]
)
def test_floats_are_stacked_and_quantised(tmp_path, monkeypatch, quant, dtype):
    gate, up = torch.randn(2, 41, 96).to(dtype)
    tensors = saved(tmp_path / "file", gate__weight=gate.clone(), up__weight=up.clone())
    monkeypatch.setattr(tensors, "read", None)
    merged = loader_of(tensors, quant).merged_column_parallel(
        96, [Part("up", 41), Part("gate", 41, slice(3, 40))], False
    )
    assert_same_bytes(merged.weight, ops.pack_weight([up, gate[3:40]], quant))
    assert not tensors.unread()


@pytest.mark.parametrize("quant", [None, *QUANTS])
@pytest.mark.parametrize("bad", [torch.nan, -torch.inf])
def test_the_tensor_that_is_not_finite_is_named(tmp_path, quant, bad):
    gate, up = torch.randn(2, 20, 64)
    up[-1, 37] = bad
    loader = loader_of(saved(tmp_path / "file", gate__weight=gate.clone(), up__weight=up.clone()), quant)
    with pytest.raises(ValueError, match=r"file: up\.weight holds NaN or infinity"):
        loader.merged_column_parallel(64, [Part("gate", 20), Part("up", 20)], False)


def test_the_expert_that_is_too_large_is_named(tmp_path):
    stack = torch.randn(3, 16, 32)
    stack[2, 5, 5] = 1e30
    loader = loader_of(saved(tmp_path / "file", stack=stack), "q8_0")
    matrices = (loader.matrix_in_stack("stack", (3, 16, 32), index) for index in range(3))
    with pytest.raises(ValueError, match=r"^third: .* too large for q8_0"):
        loader.expert_linear(["first", "second", "third"], matrices, 1)


@pytest.mark.parametrize("quant", [None, "q8_0"])
@pytest.mark.parametrize("change", [lambda path: os.truncate(path, 4000), lambda path: os.utime(path, (1, 1))])
def test_a_file_that_changes_is_refused(tmp_path, quant, change):
    loader = loader_of(saved(tmp_path / "file", up__weight=torch.randn(40, 64)), quant)
    change(tmp_path / "file")
    with pytest.raises(ValueError, match="truncated or changed"):
        loader.column_parallel("up", (40, 64))


@pytest.mark.parametrize("rows", [32, 20])
def test_mxfp4_experts_whose_scales_are_stored_apart(tmp_path, rows):
    blocks = torch.randint(256, (3, rows, 5, 16), dtype=torch.uint8)
    scales = torch.randint(255, (3, rows, 5), dtype=torch.uint8)

    def experts(read):
        files = saved(tmp_path / "file", x_blocks=blocks, x_scales=scales)
        tensors = QuantizedTensors(files, MXFP4Experts(), Config({}, "config.json"))
        matrices = [getattr(tensors, read)("x_blocks", (3, rows, 160), index)[1::2, 32:] for index in range(3)]
        assert not tensors.unread()
        return loader_of(tensors).expert_linear("abc", matrices, 1).weight

    assert_same_bytes(experts("locate_in_stack"), experts("matrix_in_stack"))
    scales[2, -1, -1] = 255
    with pytest.raises(ValueError, match="x_scales holds NaN"):
        experts("locate_in_stack")


def assert_loads_as_on_the_plain_path(monkeypatch, source, quant=None, shard=WHOLE):
    """Returns the share of the weights' bytes that were packed straight from the file."""

    def note(owner, method, pick, results):
        original = getattr(owner, method)

        def noting(*arguments, **options):
            result = original(*arguments, **options)
            results.append(pick(result))
            return result

        monkeypatch.setattr(owner, method, noting)

    weights = []
    sizes = []
    note(Loader, "pack", lambda weight: weight, weights)
    note(Loader, "linear", lambda layer: layer.weight, weights)
    note(Loader, "expert_linear", lambda layer: layer.weight, weights)
    note(FileMatrix, "packed", lambda weight: weight.nbytes, sizes)
    _, direct = load(source, quant, shard)
    count = len(weights)
    monkeypatch.setattr(Loader, "_if_packable", lambda *arguments: None)
    _, plain = load(source, quant, shard)
    for found, expected in zip(weights[:count], weights[count:], strict=True):
        assert_same_bytes(found, expected)
    assert direct.weight_bytes == plain.weight_bytes
    assert direct.streamed_bytes == pytest.approx(plain.streamed_bytes, abs=100)  # each count is rounded down
    assert direct.quantised_products == pytest.approx(plain.quantised_products)
    assert direct.float_products == pytest.approx(plain.float_products)
    assert direct.tensors.unread() == plain.tensors.unread()
    return sum(sizes) / direct.weight_bytes


@pytest.mark.parametrize("shard", [WHOLE, Shard(1, 2)], ids=["whole", "rank"])
@pytest.mark.parametrize("quant", [None, "q4_0"])
@pytest.mark.parametrize("family", mostly_exhaustive(["qwen3_moe", "phi3", "granitemoe"], "qwen3_moe"))
def test_a_model_in_safetensors(tmp_path, monkeypatch, family, quant, shard):
    sizes = {"hidden_size": 128, "intermediate_size": 128, "moe_intermediate_size": 64, "head_dim": 32}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2}
    folder = write_family(tmp_path / "model", family, dtype=torch.bfloat16, **sizes)
    assert assert_loads_as_on_the_plain_path(monkeypatch, folder, quant, shard) > 0.9


def test_a_model_with_mxfp4_experts(tmp_path, monkeypatch):
    folder = write_mxfp4(tmp_path / "model", family="gpt_oss", **FAMILIES["gpt_oss"] | SIZES)
    assert assert_loads_as_on_the_plain_path(monkeypatch, folder) > 0.7


@pytest.mark.parametrize("name", mostly_exhaustive([name for name in TWINS if "q8_0" in name], "mixtral-q8_0"))
def test_a_model_in_gguf(tmp_path, monkeypatch, name):
    assert assert_loads_as_on_the_plain_path(monkeypatch, unpack(name, tmp_path)) > 0.5
