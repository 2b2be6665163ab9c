"""GGUF models with their mmproj files."""

import json

import pytest
import torch

from tokenmill import LLM
from tokenmill.checkpoints.names import choose_projector

from ..gguf.convert import Contents
from .pictures import TWO_IMAGES
from .test_families import SCORED
from .twins import NAMES, unpack


def all_scores(llm):
    [out] = llm.chat(TWO_IMAGES, SCORED)
    return out.prompt_token_ids, torch.tensor([score or 0 for score in out.prompt_logprobs + out.logprobs])


@pytest.mark.parametrize("family", NAMES)
def test_a_converted_model_sees_what_its_checkpoint_sees(copy_of, tmp_path, family):
    """The file keeps only some of the image processor's settings, so the checkpoint gets those and its tokenizer."""
    options = {"kv_cache": "f32", "max_image_pixels": 9000}
    converted = LLM(unpack(family, tmp_path)[0], **options)
    assert converted._loaded.vision, converted._loaded.chat.image_refusal
    settings = converted._loaded.vision.processor.settings.values
    stored = (folder := copy_of(family)) / "preprocessor_config.json"
    for key in {"image_mean", "image_std", "resample"} & json.loads(stored.read_text()).keys():
        assert settings[key] == pytest.approx(json.loads(stored.read_text())[key])
    stored.write_text(json.dumps(settings))
    (folder / "tokenizer.json").write_text(converted._loaded.tokenizer.to_json())
    (ids, scores), (expected_ids, expected) = all_scores(converted), all_scores(LLM(folder, **options))
    assert ids == expected_ids
    torch.testing.assert_close(scores, expected, atol=2e-3, rtol=0)


def test_early_files_have_up_and_down_exchanged(tmp_path):
    model, projector = unpack("gemma3", tmp_path)
    expected = LLM(model).chat(TWO_IMAGES, SCORED)
    contents = Contents.read(projector)
    other = {"ffn_up": "ffn_down", "ffn_down": "ffn_up"}
    contents.tensors = {".".join(other.get(w, w) for w in name.split(".")): t for name, t in contents.tensors.items()}
    contents.write(projector)
    assert LLM(model).chat(TWO_IMAGES, SCORED) == expected


def test_without_its_own_projector_a_model_refuses_images(tmp_path):
    model, projector = unpack("gemma3", tmp_path)
    (elsewhere := tmp_path / "elsewhere").mkdir()
    moved = projector.rename(elsewhere / "tower.gguf")
    with pytest.raises(ValueError, match=r"content\[1\] is an image, but this model takes none: no mmproj file"):
        LLM(model).chat(TWO_IMAGES, SCORED)
    assert LLM(model, mmproj=moved).chat(TWO_IMAGES, SCORED)
    foreign = unpack("llama4", elsewhere)[1]
    with pytest.raises(ValueError, match="is the projector of another model"):
        LLM(model, mmproj=foreign)
    projector.write_bytes(moved.read_bytes()[:-100])
    llm = LLM(model)
    assert llm.generate("text still works", SCORED)
    with pytest.raises(ValueError, match="is truncated"):
        llm.chat(TWO_IMAGES, SCORED)


@pytest.mark.parametrize(
    ("others", "expected"),
    [
        ("mmproj-a-3B-Q8_0 mmproj-a-3B-f16 mmproj-a-7B-f16 a-7B-Q4_K_M", "mmproj-a-3B-f16"),
        ("a-3B-Q8_0 Q6_K/a-3B-Q6_K-00001-of-00002 mmproj-BF16 mmproj-F16 mmproj-F32", "mmproj-F16"),
        ("mmproj-model-f16", "mmproj-model-f16"),
        ("a-3B.mmproj-Q8_0 b-Q4_0", "a-3B.mmproj-Q8_0"),
        ("mmproj-F16 b-Q4_0", None),
        ("mmproj-b-f16 mmproj-c-f16", None),
        ("", None),
    ],
)
def test_the_projector_beside_a_model(others, expected):
    names = [f"{name}.gguf" for name in ["a-3B-Q4_K_M", *others.split()]]
    assert choose_projector(names[0], names) == (expected and f"{expected}.gguf")
