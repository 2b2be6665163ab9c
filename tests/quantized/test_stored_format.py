"""The stored format. The folders `version1` to `version3` must never change: users have such files.

The first is a tiny random model whose three layers come from three runs of `tokenmill quantize`, so it has every
format. The second is a smaller one, in shards. The third has the three K-quants, and rows of two super-blocks.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tokenmill import LLM, ops
from tokenmill.checkpoints import Checkpoint
from tokenmill.checkpoints.quantized.native import encoded

from ..engine.tiny import edit_tensors, oracle, scores, write_tokenizer
from .checks import load
from .makers import hadamard

FIXTURE = Path(__file__).parent / "version1"
KINDS = {"q8_0", "q4_0", "w8a8", "w4a8", "w4afp8"}
WIDTHS = {"o_proj": 16, "0.mlp.down_proj": 37, "down_proj": 24, "": 40}


@pytest.fixture
def folder(tmp_path):
    write_tokenizer(tmp_path)
    return shutil.copytree(FIXTURE, tmp_path, dirs_exist_ok=True)


def as_documented(stored, name, kind, width):
    codes, scales = stored[f"{name}.{kind}"], stored[f"{name}.scales"].float()
    columns = torch.arange(width)
    codes = (codes[:, columns // 2].long() >> 4 * (columns % 2)) % 16 - 8 if "4" in kind else codes
    values = codes * scales[:, columns // 32 if kind.startswith("q") else 0 * columns] * stored.get(f"{name}.smooth", 1)
    block = int(stored.get(f"{name}.rotation", 1))
    return (values.unflatten(1, (-1, block)) @ hadamard(block)).flatten(1) / block**0.5


def test_it_means_what_the_docs_say_and_would_be_written_alike():
    stored, tensors = load_file(FIXTURE / "model.safetensors"), Checkpoint(FIXTURE).tensors()
    matrices = dict(key.rsplit(".", 1) for key in stored if key.rsplit(".", 1)[1] in KINDS)
    assert set(matrices.values()) == KINDS
    assert {"smooth", "rotation"} < {key.rsplit(".", 1)[1] for key in stored}
    for name, kind in matrices.items():
        values = as_documented(stored, name, kind, next(n for end, n in WIDTHS.items() if f"{end}.weight" in name))
        torch.testing.assert_close(tensors.read(name, values.shape), values)
        parts = {key: tensor for key, tensor in stored.items() if key.startswith(f"{name}.")}
        torch.testing.assert_close(encoded(name, tensors.matrix(name, values.shape)), parts, rtol=0, atol=0)


@pytest.mark.parametrize("version", ["version1", "version2", "version3"])
def test_it_gives_the_log_probabilities_that_it_always_gave(tmp_path, version):
    write_tokenizer(tmp_path)
    folder = shutil.copytree(FIXTURE.with_name(version), tmp_path, dirs_exist_ok=True)
    expected = json.loads((folder / "expected.json").read_text())
    with ops.use_reference():
        assert scores(LLM(folder), expected["ids"]).tolist() == pytest.approx(expected["logprobs"], abs=0.01)


def test_renaming_its_file_keeps_version_1_from_transformers(folder):
    with ops.use_reference():
        expected = scores(LLM(folder), [5, 6, 7])
        (folder / "model.safetensors").rename(folder / "tokenmill.safetensors")
        assert torch.equal(scores(LLM(folder), [5, 6, 7]), expected)
    with pytest.raises(OSError, match="no file named"):
        oracle(folder)


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("0.self_attn.o_proj.weight.q4_0", torch.zeros(40, 16).byte(), r"has shape \[40, 16\]"),
        ("0.self_attn.o_proj.weight.scales", torch.zeros(40, 1), "is torch.float32"),
        ("0.self_attn.o_proj.weight.w8a8", torch.zeros(40, 16).char(), "needs codes in exactly one of"),
        ("1.self_attn.o_proj.weight.smooth", torch.full((16,), torch.nan), "holds NaN"),
        ("1.mlp.experts.0.down_proj.weight.rotation", torch.tensor(16).int(), "must be a power of two that divides 24"),
        ("2.mlp.experts.0.down_proj.weight.smooth", torch.ones(24), "cannot go with w4afp8"),
    ],
)
def test_a_faulty_tensor_is_named(folder, name, tensor, message):
    edit_tensors(folder, lambda tensors: tensors.update({f"model.layers.{name}": tensor}))
    with pytest.raises(ValueError, match=f"model.safetensors: model.layers.{name} {message}"):
        load(folder)
