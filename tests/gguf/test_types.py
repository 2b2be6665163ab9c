"""Each type of tensor, against ggml's floats and the `gguf` package's."""

import subprocess
import sys

import gguf
import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type

from tokenmill import LLM, SamplingParams, ops, runtime
from tokenmill.checkpoints import Checkpoint
from tokenmill.checkpoints.gguf.blocks import OTHER_TYPES, TYPES
from tokenmill.runtime.isa import TARGETS, runnable_targets

from ..engine.tiny import random_ids, scores
from .convert import convert, interleaved, quantized, tiny_model
from .ggml_blocks import FIXTURE, QUANTIZED, ROWS, WIDTH, digest

# What each type takes in memory, in bits for each weight.
BITS = {"F8_E4M3": 8 + 32 / WIDTH, "Q8_0": 8.5, "Q4_0": 4.5, "Q4_1": 5, "Q5_0": 5.5, "Q5_1": 6}
BITS |= {"Q2_K": 2.625, "Q3_K": 3.5625, "Q4_K": 4.625, "Q5_K": 5.625, "Q6_K": 6.5625}
BITS |= {"IQ4_NL": 4.5, "IQ4_XS": 4.3125, "IQ3_S": 4.3125, "IQ3_XXS": 4.3125, "MXFP4": 4.25, "NVFP4": 4.625}
BITS |= {"IQ2_S": 3.5625, "IQ2_XS": 3.5625, "IQ2_XXS": 3.3125, "IQ1_M": 3.5625, "IQ1_S": 2.3125}
BITS |= {"TQ1_0": 2.0625, "TQ2_0": 2.0625, "Q2_0": 2.25, "Q1_0": 1.125}


def by_name(kind):
    return kind.name


def stored(name):
    with np.load(FIXTURE) as fixture:
        return fixture[name], str(fixture[f"{name}.sha256"])


def decoded(name, rows, width):
    """A matrix of the fixture's blocks in random order, and its values."""
    kind = TYPES[QUANTIZED[name]]
    data, _ = stored(name)
    values = kind.decode(data, ROWS).dequantize().view(-1, kind.block)
    order = torch.randint(len(values), (rows * width // kind.block,)).numpy()
    return kind.decode(data.reshape(len(values), -1)[order].ravel(), rows), values[order].view(rows, width)


def test_types_have_their_makers_names_and_sizes():
    for kind in Type:
        if kind not in OTHER_TYPES:
            ours = TYPES[kind]
            assert (ours.name, ours.block, ours.layout.itemsize) == (kind.name, *gguf.GGML_QUANT_SIZES[kind])
    assert all(Type(number).name == name for number, name in OTHER_TYPES.items())


@pytest.mark.parametrize("name", QUANTIZED)
def test_what_ggml_writes_decodes_to_its_floats(name):
    data, expected = stored(name)
    matrix = TYPES[QUANTIZED[name]].decode(data, ROWS)
    assert digest(matrix.dequantize()) == digest(matrix.packed().dequantize()) == expected


@pytest.mark.parametrize("name", sorted(QUANTIZED.keys() & Type.__members__.keys() - {"Q1_0"}))
def test_random_bytes_decode_as_in_the_gguf_package(name):
    """They reach the entries of grids and the patterns of bits that a quantiser seldom writes."""
    kind = TYPES[QUANTIZED[name]]
    data = np.random.default_rng(0).integers(0, 256, (256, 512 // kind.block * kind.layout.itemsize), np.uint8)
    if name == "NVFP4":
        data.reshape(-1, kind.layout.itemsize)[:, :4] &= 0x7F  # the package and ggml differ on 0xFF
    with np.errstate(all="ignore"):
        expected = torch.from_numpy(gguf.dequantize(data, Type[name]))
    matrix = kind.decode(data.ravel(), len(data))
    finite = torch.stack([part.flatten(1).isfinite().all(1) for part in matrix.parts[1:]]).all(0)
    assert finite.sum() > 50
    assert torch.equal(matrix.packed().dequantize()[finite], expected[finite])


@pytest.mark.parametrize(("name", "byte"), [("MXFP4", 0xFF), ("NVFP4", 0xFF), ("F8_E4M3", 0x7F), ("F8_E4M3", 0xFF)])
def test_a_byte_that_means_nan_shows_in_the_scales(name, byte):
    data, _ = stored(name)
    data[0] = byte
    assert not TYPES[QUANTIZED[name]].decode(data, ROWS).scales.isfinite().all()


@pytest.mark.parametrize("name", QUANTIZED)
def test_packing_changes_no_value_and_takes_the_stated_bits(name):
    rows = 2096 if name in ("Q4_K", "Q3_K") else 48  # the first is more than is decoded or packed at once
    matrix, expected = decoded(name, rows, WIDTH)
    packed = matrix.packed()
    assert torch.equal(packed.dequantize(), expected)
    assert all(map(torch.equal, (part.float() for part in packed.codes()), (part.float() for part in matrix.parts)))
    assert 8 * packed.nbytes == BITS[name] * expected.numel()
    assert name == "F8_E4M3" or matrix.format.bits_per_weight == BITS[name]


def _check_kernels(name):
    matrix, expected = decoded(name, 37, 768)
    weight = matrix.packed()
    x = torch.randn(19, 768) / 30
    x = ops.quantize_rows(x, weight.group) if weight.group else x
    exact = x.dequantize(torch.float64) if weight.group else x.double()
    torch.testing.assert_close(ops.linear(x, weight), (exact @ expected.double().T).float())
    assert torch.equal(ops.embedding(torch.arange(37), weight), expected)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", QUANTIZED)
def test_kernels_multiply_and_gather_each_type(name):
    _check_kernels(name)


@pytest.mark.exhaustive
@pytest.mark.parametrize("target", sorted({"avx2", "avx512", "avx-vnni", "portable"} & runnable_targets().keys()))
@pytest.mark.parametrize("name", ["Q2_K", "Q3_K", "IQ4_XS", "IQ2_XS", "NVFP4"])
def test_other_instruction_sets_multiply_and_gather(name, target):
    with runtime.configured(target=TARGETS[target]):
        _check_kernels(name)


@pytest.mark.parametrize("name", QUANTIZED)
def test_a_shard_may_end_or_start_within_a_block(name):
    matrix, expected = decoded(name, 37, 768)
    for columns in (slice(256, 768), slice(0, 384), slice(384, 768), slice(96, 400), slice(48, 768)):
        assert torch.equal(matrix[slice(5, 30), columns].packed().dequantize(), expected[5:30, columns])


@pytest.mark.parametrize("name", ["NVFP4", "F8_E4M3", "MXFP4", "Q2_K", "Q4_1"])
def test_a_tensors_factor_joins_its_scales(name):
    matrix, expected = decoded(name, 5, 512)
    factors = torch.tensor([1, 0.25, 2, 8, 0.5])
    assert torch.equal(matrix.scaled(factors).packed().dequantize(), expected * factors[:, None])
    torch.testing.assert_close(matrix.scaled(0.3).packed().dequantize(), expected * 0.3)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("model_type", "changes"),
    [("llama", {}), ("qwen3_moe", {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 256})],
)
def test_a_model_with_a_type_for_each_projection_acts_as_its_dequantised_twin(model_type, changes, file, tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 8, "num_key_value_heads": 2}
    contents = convert(tiny_model(model_type, **sizes | changes, tie_word_embeddings=True))
    mix = {"token_embd": "IQ4_XS", "attn_q": "Q2_K", "attn_k": "Q3_K", "attn_v": "IQ2_XS", "attn_output": "IQ3_S"}
    mix |= {"ffn_gate": "Q2_K", "ffn_up": "IQ1_M", "ffn_down": "Q3_K"}
    coded = {}
    for name, values in contents.tensors.items():
        if kind := mix.get(name.split(".")[-2].removesuffix("_exps")):
            blocks = stored(kind)[0].reshape(ROWS, WIDTH // 256, -1)[1]  # the row whose values are about 0.02
            chosen = blocks[torch.randint(len(blocks), (values.size // 256,)).numpy()]
            coded[name] = chosen.reshape(*values.shape[:-1], -1), Type[kind]
    contents.tensors |= coded
    llm = LLM(contents.write(file))
    contents.tensors |= {name: gguf.dequantize(*tensor) for name, tensor in coded.items()}
    ids = random_ids(48)
    expected = scores(LLM(contents.write(tmp_path / "twin.gguf")), ids)
    assert (scores(llm, ids) - expected).std() < 0.04 * expected.std()  # activations are rounded to 8 bits
    [out] = llm.generate([ids], SamplingParams(max_tokens=8, seed=0, ignore_eos=True, logprobs=True))
    assert out.logprobs == scores(llm, ids + out.token_ids)[-8:].tolist()


@pytest.mark.parametrize("kind", [Type.F32, Type.F16, Type.BF16, Type.Q5_0, Type.Q4_K], ids=by_name)
def test_rows_of_queries_and_keys_are_put_back_each_by_its_own_number_of_heads(kind, file):
    contents = convert(tiny_model("llama", hidden_size=256, num_attention_heads=8, num_key_value_heads=2))
    written = {part: quantized(contents.tensors[f"blk.0.attn_{part}.weight"], kind) for part in "qk"}
    contents.tensors |= {f"blk.0.attn_{part}.weight": tensor for part, tensor in written.items()}
    tensors = Checkpoint(contents.write(file)).tensors()
    for part, heads in (("q", 8), ("k", 2)):
        name, shape = f"model.layers.0.self_attn.{part}_proj.weight", (32 * heads, 256)
        matrix = tensors.matrix(name, shape)
        for values in (matrix if torch.is_tensor(matrix) else matrix.packed().dequantize(), tensors.read(name, shape)):
            assert np.array_equal(interleaved(values.float().numpy(), heads), gguf.dequantize(*written[part]))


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
