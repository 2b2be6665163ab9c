"""The MTP heads in converted files, and the forms that older converters and Ollama give these families."""

import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type
from gguf import dequantize

from tokenmill import LLM, SamplingParams, Speculation
from tokenmill.checkpoints import Checkpoint
from tokenmill.formats.input_transform import PLAIN, transform_of
from tokenmill.layers.loader import cut

from ..engine.tiny import random_ids, scores
from ..tiers import mostly_exhaustive
from .convert import Contents, random_blocks
from .twins import TWINS, unpack

IDS = random_ids(70)


def drafted_logits(model):
    """Those of the third draft token after a prompt."""
    llm = LLM(model, kv_cache="f32", speculate=Speculation("mtp", adaptive=False))
    [drafter] = llm._loaded.engine._speculator._drafters
    [out] = llm.generate([IDS], SamplingParams(max_tokens=6, temperature=0, ignore_eos=True))
    assert out.drafted_tokens
    return drafter._runner.logits[0].log_softmax(-1)


@pytest.mark.parametrize("name", mostly_exhaustive(["qwen35moe", "qwen3next", "glm4moe", "glm-flash"], "qwen35moe"))
def test_an_mtp_head_drafts_as_that_of_the_twin(name, tmp_path):
    expected = drafted_logits(TWINS[name].save(tmp_path / "twin"))
    assert expected.std() > 0.1
    torch.testing.assert_close(drafted_logits(unpack(name, tmp_path)), expected, atol=2e-3, rtol=0)


def _drop_head(contents):
    """Leaves the model's two blocks."""
    prefix = contents.architecture
    contents.metadata |= {f"{prefix}.block_count": 2, f"{prefix}.nextn_predict_layers": None}
    contents.metadata |= {f"{prefix}.attention.recurrent_layers": None, f"{prefix}.full_attention_interval": 2}
    contents.tensors = {name: tensor for name, tensor in contents.tensors.items() if not name.startswith("blk.2.")}


def _split_projections(contents):
    """Older converters do not merge these."""
    tensors = contents.tensors
    qkvz, kind = tensors.pop("blk.0.attn_qkv_gate.weight")
    tensors |= {"blk.0.attn_qkv.weight": (qkvz[:-192], kind), "blk.0.attn_gate.weight": (qkvz[-192:], kind)}
    gates, kind = tensors.pop("blk.0.ssm_beta_alpha.weight")
    tensors |= {"blk.0.ssm_beta.weight": (gates[:6], kind), "blk.0.ssm_alpha.weight": (gates[6:], kind)}


def _qwen35_of_ollama(contents):
    _drop_head(contents)
    changes = {"attention.head_count_kv": [0, 2], "full_attention_interval": None, "ssm.v_head_reordered": True}
    contents.metadata |= {f"qwen35moe.{key}": value for key, value in changes.items()}
    contents.tensors["blk.0.ssm_dt"] = contents.tensors.pop("blk.0.ssm_dt.bias")
    contents.tensors |= dict.fromkeys(["mtp.fc.weight", "v.pos_embed.weight"], np.ones((4, 4), np.float32))


def _first_qwen3next(contents):
    """One matrix holds q, k, v and z, for one of the two key heads after the other."""
    _drop_head(contents)
    rows = np.concatenate([contents.tensors.pop(f"blk.0.{name}.weight") for name in ("attn_qkv", "attn_gate")])
    by_head = [part.reshape(2, -1, rows.shape[1]) for part in np.split(rows, [24, 48, 156])]
    contents.tensors["blk.0.ssm_in.weight"] = np.concatenate(by_head, 1).reshape(rows.shape)


def _flash_of_ollama(contents):
    _drop_head(contents)
    contents.metadata["deepseek2.expert_gating_func"] = None
    contents.rename("glm4moelite")


def _ministral_of_ollama(contents):
    spellings = {
        "attention.temperature_scale": "rope.scaling_beta",
        "rope.scaling.yarn_log_multiplier": "rope.scaling.mscale_all_dim",
    }
    for theirs, ollamas in spellings.items():
        contents.metadata[f"mistral3.{ollamas}"] = contents.metadata.pop(f"mistral3.{theirs}")


def _from_mistrals_format(contents):
    contents.rename("deepseek2")
    contents.metadata |= {"deepseek2.attention.temperature_scale": 0.1, "deepseek2.attention.temperature_length": 64}


_FORMS = {
    _split_projections: "qwen35-q8_0",
    _qwen35_of_ollama: "qwen35moe",
    _first_qwen3next: "qwen3next",
    _flash_of_ollama: "glm-flash",
    _ministral_of_ollama: "ministral3",
    _from_mistrals_format: "mistral4",
}


@pytest.mark.filterwarnings("error:.*does not use")
@pytest.mark.parametrize("edit", _FORMS)
def test_other_forms_of_a_file_give_the_same_bits(edit, tmp_path):
    contents = Contents.read(file := unpack(_FORMS[edit], tmp_path))
    edit(contents)
    assert torch.equal(scores(LLM(contents.write(tmp_path / "other.gguf")), IDS), scores(LLM(file), IDS))


def test_a_file_without_its_mtp_head_says_so(tmp_path):
    contents = Contents.read(unpack("qwen35moe", tmp_path))
    _qwen35_of_ollama(contents)
    with pytest.raises(ValueError, match="has no head for multi-token prediction: it lacks"):
        LLM(contents.write(tmp_path / "other.gguf"), speculate="mtp")


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("qwen35moe", "ssm.v_head_reordered", False),
        ("qwen35moe", "ssm.inner_size", 145),
        ("mistral4", "attention.temperature_length", 32),
        ("glm-flash", "attention.temperature_scale", 0.1),
    ],
)
def test_unsupported_settings_are_refused_by_name(name, key, value, tmp_path):
    contents = Contents.read(unpack(name, tmp_path))
    contents.metadata[f"{contents.architecture}.{key}"] = value
    with pytest.raises(ValueError, match=f"{key} in .* is not supported"):
        LLM(contents.write(tmp_path / "other.gguf"))


@pytest.mark.parametrize("kind", [Type.Q4_K, Type.Q6_K], ids=lambda kind: kind.name)
def test_value_heads_of_half_a_super_block_are_put_in_order_as_codes(kind, tmp_path):
    """Published models have heads of 128. Reordering the inputs instead would cost a launch, and forbid ranks."""
    contents = Contents.read(unpack("qwen35moe", tmp_path))
    blocks = random_blocks(kind, (72, 8 * 128))
    contents.tensors["blk.0.ssm_out.weight"] = blocks, kind
    tensors = Checkpoint(contents.write(tmp_path / "other.gguf")).tensors()
    matrix = tensors.matrix(name := "model.layers.0.linear_attn.out_proj.weight", (72, 1024))
    expected = torch.tensor(dequantize(blocks, kind)).view(72, 2, 4, 128).transpose(1, 2).flatten(1)
    assert transform_of(matrix) is PLAIN
    assert torch.equal(matrix.packed().dequantize(), expected)
    assert torch.equal(cut(name, matrix, slice(256, 512)).packed().dequantize(), expected[:, 256:512])
