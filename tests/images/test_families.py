"""Each family against transformers, and with the same bits however its work is arranged."""

import dataclasses
import json

import numpy as np
import pytest
import torch

from tokenmill import LLM, SamplingParams
from tokenmill.layers import vision

from ..engine.tiny import edit_json, random_ids
from .families import FAMILIES, FIRST_ADDED
from .pictures import TALL, TWO_IMAGES, WIDE, asking, noise

SCORED = SamplingParams(
    max_tokens=6, temperature=0, ignore_eos=True, logprobs=True, prompt_logprobs=True, logit_bias={FIRST_ADDED: -100}
)
GREEDY = dataclasses.replace(SCORED, prompt_logprobs=False)


def error_of(llm, family, folder):
    [out] = llm.chat(TWO_IMAGES, SCORED)
    prompt, expected = FAMILIES[family].oracle_scores(folder, TWO_IMAGES, out.token_ids)
    assert out.prompt_token_ids == prompt
    assert [score is None for score in out.prompt_logprobs[1:]] == [token == FIRST_ADDED for token in prompt[1:]]
    pairs = zip(out.prompt_logprobs[1:] + out.logprobs, expected.tolist(), strict=True)
    return max(abs(ours - theirs) for ours, theirs in pairs if ours is not None)


@pytest.mark.parametrize("family", FAMILIES)
def test_log_probabilities_match_transformers(seeing, family):
    assert error_of(LLM(seeing(family), kv_cache="f32"), family, seeing(family)) < 2e-3


@pytest.mark.parametrize("family", ["ernie", "qwen2_5_vl", "qwen3_vl", "qwen3_5"])
def test_the_comparison_notices_rows_and_columns_swapped(seeing, family):
    llm = LLM(seeing(family), kv_cache="f32")
    rotary = llm._loaded.vision.text.rotary
    rotary.axes = [[0, 2, 1][axis] for axis in rotary.axes]
    assert error_of(llm, family, seeing(family)) > 2e-2


@pytest.mark.parametrize("family", ["gemma3", "gemma4"])
def test_the_comparison_notices_a_causal_span(seeing, family):
    llm = LLM(seeing(family), kv_cache="f32")
    for block in llm._loaded.vision.text.blocks:
        getattr(block, "sandwich", block).mixer.scoring["whole_spans"] = False
    assert error_of(llm, family, seeing(family)) > 2e-2


@pytest.mark.parametrize("family", ["qwen2_5_vl", "ernie", "gemma4_small"])
def test_a_tower_in_many_stages_gives_the_same(seeing, family, monkeypatch):
    monkeypatch.setattr(vision, "_STAGE_OPERATIONS", 1)
    monkeypatch.setattr(vision, "_ROWS", 44)
    assert error_of(LLM(seeing(family), kv_cache="f32"), family, seeing(family)) < 2e-3


@pytest.mark.parametrize("family", FAMILIES)
def test_no_bit_depends_on_chunks_the_batch_or_the_cache(seeing, family):
    conversations = [TWO_IMAGES, asking("no image, only text " * 3), asking(TALL, "?"), asking("look at ", WIDE, "?")]
    plain = LLM(seeing(family), prefix_cache=False, speculate=None)
    alone = [out.logprobs for one in conversations for out in plain.chat(one, GREEDY)]
    for options in ({"step_tokens": 7, "max_sequences": 3}, {"step_tokens": 50, "threads": 1}):
        llm = LLM(seeing(family), **options)
        for _ in range(2):
            assert [out.logprobs for out in llm.chat(conversations, GREEDY)] == alone


@pytest.mark.parametrize("family", ["ernie", "gemma3", "qwen3_vl"])
def test_text_has_the_bits_and_the_launches_that_it_has_without_a_tower(seeing, family):
    """A slot's id in a list of ids is an ordinary token."""
    with_tower, without = LLM(seeing(family)), LLM(seeing(family), vision=False)
    prompt = [*random_ids(30), *[FIRST_ADDED] * 9, 7]
    assert with_tower.generate(prompt, SCORED) == without.generate(prompt, SCORED)
    assert with_tower._loaded.kernels == without._loaded.kernels


@pytest.mark.parametrize("family", [name for name, one in FAMILIES.items() if one.processor and "unified" not in name])
def test_pixels_match_the_processors_of_transformers(seeing, family):
    loaded = LLM(seeing(family))._loaded
    tower = loaded.vision
    draw = np.random.default_rng(0)
    sizes = [(300, 500), (70, 98), (1, 1), (4, 700), (33, 32), *draw.integers(2, 400, (12, 2)).tolist()]
    for seed, size in enumerate(sizes):
        if family == "ministral3" and size == (4, 700):
            continue  # transformers shrinks it to no row at all
        messages = asking(noise(*size, seed))
        ids, [(image, _)] = loaded.chat.encode_with_images(messages)
        expected_ids, inputs = FAMILIES[family].oracle_inputs(seeing(family), messages)
        assert ids == expected_ids
        ours = np.stack([tower.processor.normalized(tile) for tile in image.tiles()])
        theirs = inputs["pixel_values"]
        if "image_grid_thw" in inputs:
            ours = vision.Patches.of(ours[0], tower.patch_size, 2, torch.device("cpu")).values
            theirs = theirs.view(len(theirs), 3, -1, tower.patch_size**2)[:, :, -1].flatten(1)
        elif "image_position_ids" in inputs:
            ours = tower.pixel_by_pixel(vision.Patches.of(ours[0], tower.patch_size, 1, torch.device("cpu")))
            theirs = theirs[0, : len(ours)]
        else:
            theirs = theirs.flatten(0, -4).movedim(1, 3)
        torch.testing.assert_close(torch.as_tensor(ours), theirs, rtol=0, atol=1e-6)


def flattened(folder, **changes):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config.pop("text_config") | config | changes))


def test_qwen_may_keep_its_text_settings_at_the_top(seeing, copy_of):
    folder = copy_of("qwen2_5_vl")
    flattened(folder, rope_parameters=None, rope_theta=100, rope_scaling={"type": "mrope", "mrope_section": [2, 3, 3]})
    edit_json(folder / "preprocessor_config.json", size=None, min_pixels=3136, max_pixels=40000)
    assert LLM(folder).chat(TWO_IMAGES, SCORED) == LLM(seeing("qwen2_5_vl")).chat(TWO_IMAGES, SCORED)


def test_ernie_may_have_a_flat_config_with_pairs(seeing, copy_of):
    folder = copy_of("ernie")
    pairs = {"moe_num_experts": [4, 4], "moe_layer_start_index": [1, 1], "moe_layer_end_index": [3, 2]}
    flattened(folder, model_type="ernie4_5_moe_vl", mlp_layer_types=None, **pairs)
    settings = json.loads((folder / "preprocessor_config.json").read_text())
    (folder / "preprocessor_config.json").unlink()
    (folder / "processor_config.json").write_text(json.dumps({"image_processor": settings}))
    assert LLM(folder).chat(TWO_IMAGES, SCORED) == LLM(seeing("ernie")).chat(TWO_IMAGES, SCORED)
