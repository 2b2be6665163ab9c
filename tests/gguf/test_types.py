"""Each type of tensor, against the `gguf` package's dequantiser."""

import subprocess
import sys

import gguf
import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type

from tokenmill import ops
from tokenmill.checkpoints import Checkpoint
from tokenmill.checkpoints.gguf.blocks import OTHER_TYPES, TYPES

from .convert import convert, interleaved, quantized, tiny_model

QUANTIZED = [Type(number) for number, kind in TYPES.items() if kind.format.bits]


def by_name(kind):
    return kind.name


def decoded(kind, rows, width):
    data, _ = quantized(torch.randn(rows, width).numpy(), kind)
    return TYPES[kind].decode(data.ravel(), rows), torch.from_numpy(gguf.dequantize(data, kind)), data.nbytes


def test_types_have_their_makers_names_and_sizes():
    for number, kind in TYPES.items():
        assert (kind.name, kind.block, kind.layout.itemsize) == (Type(number).name, *gguf.GGML_QUANT_SIZES[number])
    assert all(OTHER_TYPES.get(kind, kind.name) == kind.name for kind in Type)


@pytest.mark.parametrize("kind", QUANTIZED, ids=by_name)
def test_packing_changes_no_value_and_adds_at_most_an_eighth_of_a_bit(kind):
    matrix, expected, size = decoded(kind, 2096, 512)  # more than is decoded or packed at once
    packed = matrix.packed()
    assert torch.equal(packed.dequantize(), expected)
    assert packed.nbytes == size + expected.numel() // 64 * (kind in (Type.Q4_K, Type.Q5_K))


@pytest.mark.parametrize("kind", [pytest.param(kind, marks=pytest.mark.exhaustive) for kind in QUANTIZED], ids=by_name)
def test_kernels_multiply_and_gather_each_type(kind, lowering):
    matrix, expected, _ = decoded(kind, 37, 768)
    x = ops.quantize_rows(torch.randn(19, 768) / 30, matrix.format.group)
    torch.testing.assert_close(
        ops.linear(x, matrix.packed()), (x.dequantize(torch.float64) @ expected.double().T).float()
    )
    torch.testing.assert_close(ops.embedding(torch.arange(37), matrix.packed()), expected)


@pytest.mark.parametrize("columns", [slice(256, 768), slice(0, 384), slice(384, 768)], ids=str)
@pytest.mark.parametrize("kind", [Type.Q4_K, Type.Q6_K], ids=by_name)
def test_a_shard_may_end_or_start_within_a_block(kind, columns):
    matrix, expected, _ = decoded(kind, 37, 768)
    assert torch.equal(matrix[slice(5, 30), columns].packed().dequantize(), expected[5:30, columns])


@pytest.mark.parametrize("kind", [Type.F32, Type.F16, Type.BF16, Type.Q5_0, Type.Q4_K], ids=by_name)
def test_rows_of_queries_and_keys_are_put_back_each_by_its_own_number_of_heads(kind, file):
    contents = convert(tiny_model("llama", hidden_size=256, num_attention_heads=8, num_key_value_heads=2))
    stored = {part: quantized(contents.tensors[f"blk.0.attn_{part}.weight"], kind) for part in "qk"}
    contents.tensors |= {f"blk.0.attn_{part}.weight": tensor for part, tensor in stored.items()}
    tensors = Checkpoint(contents.write(file)).tensors()
    for part, heads in (("q", 8), ("k", 2)):
        name, shape = f"model.layers.0.self_attn.{part}_proj.weight", (32 * heads, 256)
        matrix = tensors.matrix(name, shape)
        for values in (matrix if torch.is_tensor(matrix) else matrix.packed().dequantize(), tensors.read(name, shape)):
            assert np.array_equal(interleaved(values.float().numpy(), heads), gguf.dequantize(*stored[part]))


@pytest.mark.exhaustive
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_loading_peaks_below_the_packed_size_and_the_largest_tensor_in_float32(file):
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 16, "num_key_value_heads": 4}
    contents = convert(tiny_model("llama", num_hidden_layers=1, **sizes))
    layer = {name: quantized(x, Type.Q5_K) if x.ndim == 2 else x for name, x in contents.tensors.items()}
    contents.tensors = {name.replace("blk.0", f"blk.{i}"): x for i in range(16) for name, x in layer.items()}
    contents.metadata["llama.block_count"] = 16
    script = f"""
import re
from tokenmill import LLM
llm = LLM({str(contents.write(file))!r})
print(llm._loaded.weight_bytes, re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""
    packed, peak = map(
        int, subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout.split()
    )
    assert packed > 600e6  # so a second copy would not fit
    assert 1024 * peak < packed + 4 * 2048 * 8192 + 600e6
