"""Ways of storing a model that today's converter does not write for our tiny ones: older files, and Ollama's."""

import gguf
import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type

from tokenmill import LLM
from tokenmill.checkpoints import Checkpoint, Config
from tokenmill.checkpoints.gguf.transforms import Added, Columns, NegatedExp, Rows, as_floats
from tokenmill.formats import CodedMatrix

from ..engine.tiny import VOCABULARY, edit_json, random_ids, scores
from .convert import Contents
from .ggml_blocks import QUANTIZED
from .test_twins import as_exact_floats
from .test_types import decoded
from .twins import TWINS, unpack

IDS = random_ids(70)
NO_CONFIG = Config({}, "")


@pytest.fixture
def converted(tmp_path):
    return lambda name: Contents.read(unpack(name, tmp_path))


def scores_of(model):
    return scores(LLM(model, kv_cache="f32"), IDS)


def without(values, *parts):
    return {key: value for key, value in values.items() if not any(part in key for part in parts)}


def in_runs_of(run):
    return lambda config, size: torch.arange(size).view(2, -1, run).transpose(0, 1).flatten()


@pytest.mark.parametrize("kind", QUANTIZED)
def test_reordering_keeps_the_codes_and_values_of_any_type(kind):
    matrix, _ = decoded(kind, 8, 1024)
    for transform in (Rows(in_runs_of(2)), *(Columns(in_runs_of(run)) for run in (256, 128, 8))):
        moved = transform.undo(matrix, NO_CONFIG)
        assert isinstance(moved, CodedMatrix)
        assert torch.equal(as_exact_floats(moved), transform.undo(as_floats(matrix), NO_CONFIG))
        assert torch.equal(moved.packed().dequantize(), as_floats(moved))


@pytest.mark.parametrize(
    "transform",
    [Added(1), NegatedExp(), Rows(in_runs_of(2)), Columns(in_runs_of(2))],
    ids=lambda transform: type(transform).__name__,
)
def test_each_transform_has_its_inverse(transform):
    tensor = torch.randn(12, 16, generator=torch.Generator().manual_seed(0))
    stored = transform.apply(tensor, NO_CONFIG)
    assert stored.shape == transform.stored_shape((12, 16))
    assert not torch.equal(stored, tensor)
    torch.testing.assert_close(transform.undo(stored, NO_CONFIG), tensor)


def test_deepseek_with_its_up_projection_whole(converted, file):
    contents = converted("deepseek-v3")
    expected = scores_of(contents.write(file))
    tensors = contents.tensors
    for block in ("blk.0", "blk.1"):
        halves = tensors.pop(f"{block}.attn_k_b.weight").swapaxes(1, 2), tensors.pop(f"{block}.attn_v_b.weight")
        tensors[f"{block}.attn_kv_b.weight"] = np.concatenate(halves, 1).reshape(-1, 40)
    contents.metadata = without(contents.metadata, "_mla", "gating_func")
    contents.metadata |= {"deepseek2.attention.key_length": 18 + 12, "deepseek2.attention.value_length": 22}
    assert torch.equal(scores_of(contents.write(file)), expected)


def test_halves_that_do_not_fit_together(converted, file):
    contents = converted("deepseek-v3")
    contents.tensors["blk.1.attn_v_b.weight"] = contents.tensors["blk.1.attn_v_b.weight"][1:]
    with pytest.raises(ValueError, match=r"attn_v_b.weight \[5, 22, 40\] in .*model.gguf do not make a tensor"):
        LLM(contents.write(file))


def test_experts_with_gate_and_up_in_one_tensor_and_ollamas_keys(converted, file):
    contents = converted("qwen3moe")
    expected = scores_of(contents.write(file))
    for block in ("blk.0", "blk.1"):
        parts = [contents.tensors.pop(f"{block}.ffn_{part}_exps.weight") for part in ("gate", "up")]
        contents.tensors[f"{block}.ffn_gate_up_exps.weight"] = np.concatenate(parts, 1)
    contents.metadata = without(contents.metadata, "expert_feed_forward_length")
    assert torch.equal(scores_of(contents.write(file)), expected)


@pytest.mark.exhaustive
def test_gate_and_up_in_different_types(converted, file):
    for name in ("mixtral-q8_0", "deepseek-v3-q8_0"):
        contents = converted(name)
        expected = scores_of(contents.write(file))
        ups = {key: tensor for key, tensor in contents.tensors.items() if "ffn_up" in key}
        contents.tensors |= {key: gguf.dequantize(*tensor).astype("e") for key, tensor in ups.items()}
        assert (scores_of(contents.write(file)) - expected).abs().median() < 0.05 * expected.std()


@pytest.mark.parametrize("kind", [Type.F32, Type.Q8_0], ids=lambda kind: kind.name)
def test_a_factor_for_a_matrix_or_for_each_expert(converted, file, kind):
    contents = converted("mixtral-q8_0")
    if kind == Type.F32:
        coded = {name: tensor for name, tensor in contents.tensors.items() if isinstance(tensor, tuple)}
        contents.tensors |= {name: gguf.dequantize(*tensor) for name, tensor in coded.items()}
    plain = Checkpoint(contents.write(file)).tensors()
    factors = {"attn_qkv.scale": [0.25], "ffn_up_exps.scale": [2, 4, 8], "ffn_up_exps.input_scale": [3, 3, 3]}
    contents.tensors |= {f"blk.1.{name}": np.array(values, "f") for name, values in factors.items()}
    scaled = Checkpoint(contents.write(file.with_name("scaled"))).tensors()
    for name, shape, factor in [
        ("self_attn.k_proj", (64, 64), 0.25),
        *((f"block_sparse_moe.experts.{expert}.up_proj", (96, 64), 2 << expert) for expert in range(3)),
    ]:
        name = f"model.layers.1.{name}.weight"
        matrix = scaled.matrix(name, shape)
        assert isinstance(matrix, CodedMatrix) == (kind == Type.Q8_0)
        assert torch.equal(as_floats(matrix), factor * plain.read(name, shape))


@pytest.mark.filterwarnings("error:.*does not use")
def test_a_gemma3_blob_of_ollamas(converted, tmp_path):
    """It has the vision tower, a token beyond the embedding, no Jinja template, and few of the keys for RoPE."""
    contents = converted("gemma3")
    contents.metadata |= {"gemma3.context_length": 131072, "gemma3.rope.freq_base": 1e6}
    usual = Checkpoint(contents.write(tmp_path / "usual.gguf")).inventory()
    expected = scores(LLM(tmp_path / "usual.gguf", max_context=128), IDS)
    contents.metadata = without(contents.metadata, "rope.", "rms_epsilon", "chat_template")
    contents.metadata |= {"gemma3.rope.local.freq_base": 500.0, "gemma3.vision.block_count": 1}
    for key, value in {"tokens": "<image_soft_token>", "scores": 0.0, "token_type": 3}.items():
        contents.metadata[f"tokenizer.ggml.{key}"].append(value)
    contents.tensors |= {name: np.ones((8, 8), "e") for name in ("v.blk.0.attn_q.weight", "mm.projection.weight")}
    blob = contents.write(tmp_path / f"sha256-{'0a' * 32}")
    llm = LLM(blob, max_context=128)
    assert torch.equal(scores(llm, IDS), expected)
    assert Checkpoint(blob).inventory() == usual
    assert Checkpoint(blob).tokenizer().vocab_size <= VOCABULARY
    with pytest.raises(ValueError, match=r"no chat template.* Ollama"):
        llm.chat([{"role": "user", "content": "hello"}])


def test_ollamas_keys_for_llama4(converted, file, tmp_path):
    contents = converted("llama4")
    contents.metadata = without(contents.metadata, "rope_pattern")
    contents.metadata |= {"llama4.attention.chunk_size": 24, "llama4.use_qk_norm": False}
    folder = TWINS["llama4"].save(tmp_path / "twin")
    edit_json(folder / "config.json", attention_chunk_size=24, use_qk_norm=False)
    torch.testing.assert_close(scores_of(contents.write(file)), scores_of(folder), atol=2e-3, rtol=0)
