"""A file that cannot run is refused, by its name and that of the tensor or key."""

import struct

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from tokenmill import LLM
from tokenmill.checkpoints import Checkpoint

from .convert import TOKENIZER, convert, quantized, tiny_model

DOWN = "blk.1.ffn_down.weight"
TOKENS = TOKENIZER["tokenizer.ggml.tokens"]
APART = dict.fromkeys(f"blk.0.attn_{part}.weight" for part in "qkv")
BYTE_LEVEL = {"tokenizer.ggml.model": "gpt2", "tokenizer.ggml.pre": "qwen2"}


def assert_refused(file, message, error=ValueError):
    with pytest.raises(error, match=message) as raised:
        LLM(file)
    assert file.name in str(raised.value)


def test_a_file_that_is_cut_anywhere(contents, file):
    whole = contents.write(file).read_bytes()
    header = gguf.GGUFReader(file).data_offset
    for size in [*range(60), *range(60, header, 37)]:
        file.write_bytes(whole[:size])
        assert_refused(file, "is truncated" if size >= 4 else "is not a GGUF file")
    file.write_bytes(whole[:-40])
    assert_refused(file, "ends before the tensor output.weight does")


def test_a_file_that_is_cut_while_it_is_loaded(contents, file):
    tensors = Checkpoint(contents.write(file)).tensors()
    file.write_bytes(file.read_bytes()[:-40])
    with pytest.raises(ValueError, match=r"model\.gguf is truncated: it ends before the tensor output\.weight"):
        tensors.read("lm_head.weight", (331, 72))


@pytest.mark.parametrize(
    ("after", "skip", "patch", "message"),
    [
        (b"", 0, b"PK\3\4", "is not a GGUF file"),
        (b"GGUF", 0, struct.pack("<I", 1), "has version 1"),
        (b"GGUF", 0, struct.pack(">I", 3), "is big-endian"),
        (b"GGUF", 4, struct.pack("<Q", 2**60), "the header runs past the end"),
        (b"tokenizer.ggml.tokens", 8, struct.pack("<Q", 2**63), "the key tokenizer.ggml.tokens runs past the end"),
        (b"tokenizer.ggml.scores", 8, struct.pack("<Q", 2**63), "the key tokenizer.ggml.scores runs past the end"),
        (b"llama.block_count", 0, struct.pack("<I", 77), "the key llama.block_count has the unknown type 77"),
        (b"tokenizer.ggml.bos", -3, b"eos", "the key tokenizer.ggml.eos_token_id occurs twice"),
        (b"blk.1.ffn_down", -10, b"0", "the tensor blk.0.ffn_down.weight in .* occurs twice"),
        (DOWN.encode(), 0, struct.pack("<I", 9), f"the tensor {DOWN} has 9 dimensions"),
        (DOWN.encode(), 4, struct.pack("<Q", 2**62), f"ends before the tensor {DOWN} does"),
        (DOWN.encode(), 20, struct.pack("<I", Type.Q4_K), rf"{DOWN} has shape \[72, 109\], which Q4_K cannot hold"),
        (DOWN.encode(), 20, struct.pack("<I", Type.Q8_K), f"{DOWN} in .* has the type Q8_K; supported are F32"),
        (DOWN.encode(), 20, struct.pack("<I", 4), "Ollama's first gpt-oss files; pull it again"),
        (DOWN.encode(), 20, struct.pack("<I", 999), f"{DOWN} in .* has the type 999"),
        (DOWN.encode(), 24, struct.pack("<Q", 32), f"{DOWN} in .* does not start where the one before it ends"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_header(contents, file, after, skip, patch, message):
    content = contents.write(file).read_bytes()
    at = content.index(after) + len(after) + skip
    file.write_bytes(content[:at] + patch + content[at + len(patch) :])
    assert_refused(file, message)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({DOWN: None}, f"lacks the tensor {DOWN}"),
        ({"output_norm.weight": None}, "lacks the tensor output_norm.weight"),
        ({"token_embd.weight": None}, "lacks the tensor token_embd.weight"),
        (
            {DOWN: np.zeros((109, 72), "f")},
            rf"{DOWN} in .* has shape \[109, 72\], but the metadata implies \[72, 109\]",
        ),
        ({DOWN: np.full((72, 109), np.nan, "f")}, f"{DOWN} in .* holds NaN"),
        ({"token_embd.weight": np.zeros((300, 72), "f")}, "has 300 rows, too few for 331 tokens"),
        ({"blk.0.attn_sinks.weight": np.zeros(9, "f")}, "blk.0.attn_sinks.weight in .* has no place in a llama model"),
        ({"rope_freqs.weight": np.full(16, np.inf, "f")}, "rope_freqs.weight in .* must hold 16 positive floats"),
        ({"blk.0.attn_q.scale": np.ones(2, "f")}, "attn_q.scale in .* must hold one float for each matrix of blk.0"),
        (
            {"blk.0.attn_qkv.weight": np.zeros((480, 72), "f")},
            "attn_qkv.weight in .* holds what blk.0.attn_q.weight holds",
        ),
        (APART | {"blk.0.attn_qkv.weight": np.zeros((481, 72), "f")}, r"has 481 rows, .* parts of \[288, 96, 96\]"),
        (APART | {"blk.0.attn_qkv.weight": np.zeros((200, 72), "f")}, r"has 200 rows, .* parts of \[288\]"),
        ({"rope_freqs.weight": np.zeros(16, "f")}, "rope_freqs.weight in .* must hold 16 positive floats"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_faulty_tensor(contents, file, changes, message):
    contents.tensors = {name: tensor for name, tensor in (contents.tensors | changes).items() if tensor is not None}
    assert_refused(contents.write(file), message)


def test_a_scale_that_is_infinite(file):
    contents = convert(tiny_model("llama", intermediate_size=256))
    contents.tensors[DOWN] = data, _ = quantized(contents.tensors[DOWN], Type.Q4_K)
    data[70, 2:4] = np.array([np.inf], "e").view("B")
    assert_refused(contents.write(file), f"{DOWN} in .* holds NaN or infinity")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"general.type": "adapter"}, "holds no language model: its type is adapter"),
        ({"llama.block_count": None}, "lacks llama.block_count"),
        ({"llama.block_count": 1}, "blk.1.* has no place in a llama model of 1 layers"),
        ({"llama.block_count": 3}, "lacks the tensors blk.2."),
        ({"llama.nextn_predict_layers": 2}, "nextn_predict_layers in .* is 2"),
        ({"prism.hadamard.version": 1}, "has weights that are rotated"),
        ({"llama.block_count": 1000}, "21 tensors, too few for 1000 layers"),
        ({"llama.block_count": 2**31 - 1}, "block_count in .* must be at most 1024"),
        ({"llama.attention.key_length": 2**30}, "key_length in .* must be at most 4096"),
        ({"llama.attention.head_count_kv": [3, 1]}, r"head_count_kv in .* is \[3, 1\], which is not supported"),
        ({"llama.attention.head_count_kv": [3]}, "head_count_kv in .* has 1 values for 2 layers"),
        ({"llama.attention.head_count_kv": 1}, r"blk.0.attn_k.weight in .* has shape \[96, 72\]"),
        ({"llama.attention.value_length": 16}, "value_length in .* is 16, which is not supported"),
        ({"llama.attention.causal": False}, "holds an encoder"),
        ({"llama.expert_count": 4, "llama.expert_used_count": 2}, "lacks the tensor blk.0.ffn_gate_inp.weight"),
        ({"llama.rope.scaling.type": "longrope"}, "rope.scaling.type in .* is 'longrope'"),
        ({"llama.rope.dimension_count": 16}, "rope.dimension_count in .* is 16"),
        ({"general.sampling.top_p": 7.0}, "top_p must be"),
        ({"tokenizer.ggml.model": "bert"}, "has the tokenizer bert"),
        ({"tokenizer.ggml.tokens": None}, "lacks tokenizer.ggml.tokens"),
        ({"tokenizer.ggml.tokens": ["a", *TOKENS[1:]]}, "has the token 'a' twice"),
        ({"tokenizer.ggml.scores": [0.0]}, "has 1 values for 331 tokens"),
        ({"tokenizer.ggml.eos_token_id": 331}, "eos_token_id in .* is 331, but there are 331 tokens"),
        ({"tokenizer.ggml.eos_token_ids": [2, 331]}, "eos_token_ids in .* has 331, but there are 331 tokens"),
        (BYTE_LEVEL | {"tokenizer.ggml.pre": None}, "has the pre-tokenizer default"),
        (BYTE_LEVEL | {"tokenizer.ggml.pre": "falcon"}, "has the pre-tokenizer falcon; supported are llama-bpe"),
        (BYTE_LEVEL, "lacks tokenizer.ggml.merges"),
        (BYTE_LEVEL | {"tokenizer.ggml.merges": ["a b"]}, "has the merge 'a b', but not its tokens"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_faulty_metadata(contents, file, changes, message):
    contents.metadata |= changes
    assert_refused(contents.write(file), message)


def test_another_architecture(contents, file):
    contents.architecture = "mamba"
    assert_refused(contents.write(file), "has the architecture mamba; supported are .*llama, ")


def test_fewer_experts_than_promised(file):
    contents = convert(tiny_model("mixtral", num_local_experts=3))
    contents.metadata["llama.expert_count"] = 4
    assert_refused(contents.write(file), r"_exps.weight in .* has shape \[3, .*promises 4 experts")


def test_parts_that_are_missing_or_mixed_up(contents, file):
    contents.write(file, split_max_tensors=8)
    first, second, third = sorted(file.parent.iterdir())
    second.unlink()
    with pytest.raises(FileNotFoundError, match=f"{second.name} is missing"):
        LLM(first)
    second.write_bytes(third.read_bytes())
    assert_refused(second, "is part 3 of 3, but its name does not say so")
    assert_refused(first.rename(file), "is part 1 of 3, but its name does not say so")


def test_a_path_that_names_no_file(contents, file):
    assert_refused(file, "there is no file", FileNotFoundError)
    assert_refused(contents.write(file).parent, "a GGUF file is named in full", FileNotFoundError)
