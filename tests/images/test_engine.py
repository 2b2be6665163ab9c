"""Images in the engine: the prefix cache, preemption, drafts, ranks, memory and taking turns."""

import gc
import itertools
from dataclasses import replace

import pytest
import torch
from PIL import Image

from tokenmill import LLM, SamplingParams, Speculation, limits
from tokenmill.engine import image_encoder
from tokenmill.images.reader import allowance
from tokenmill.quantize import Recipe, quantize

from ..engine.tiny import edit_json, edit_tensors, write_model, write_tokenizer
from ..gpu.stand_in import on_gpu
from ..parallel.threads import split_llm
from ..tiers import mostly_exhaustive
from .families import FAMILIES, FIRST_ADDED
from .pictures import TALL, TWO_IMAGES, WIDE, asking, noise
from .test_families import GREEDY, SCORED

KINDS = ["ernie", "gemma3", "qwen3_vl", "qwen3_5"]  # two sets of experts; whole spans; a deep stack; recurrent state


def encoded(llm):
    return llm._loaded.engine.image_encoder.encoded


def logprobs(outputs):
    return [out.logprobs for out in outputs]


def assert_close(outputs, expected, atol=2e-3):
    for pair in zip(outputs, expected, strict=True):
        ours, theirs = (torch.tensor([score or 0 for score in out.prompt_logprobs]) for out in pair)
        torch.testing.assert_close(ours, theirs, atol=atol, rtol=0)


@pytest.mark.parametrize("family", KINDS)
def test_pictures_of_one_size_share_only_the_text_before_them(seeing, family):
    llm, alone = LLM(seeing(family)), LLM(seeing(family), prefix_cache=False)
    conversations = [asking("a long text that comes first, " * 3, noise(90, 170, seed), "?" * 40) for seed in range(3)]
    outputs = llm.chat(conversations[:2], GREEDY) + llm.chat(conversations[2], GREEDY)
    assert logprobs(outputs) == logprobs(alone.chat(conversations, GREEDY))
    assert 0 < outputs[2].cached_tokens <= outputs[2].prompt_token_ids.index(FIRST_ADDED)


def test_the_grid_is_part_of_an_images_name(seeing):
    llm = LLM(seeing("qwen2_5_vl"))
    wide, tall = (
        llm.chat(asking(Image.new("RGB", size, "white"), "?" * 40), GREEDY)[0] for size in ((168, 112), (112, 168))
    )
    assert wide.prompt_token_ids == tall.prompt_token_ids
    assert (tall.cached_tokens, encoded(llm)) == (0, 2)


def test_the_token_that_starts_an_image_does_not_share_a_page_with_its_plain_id(seeing):
    """In ERNIE it takes the image's experts."""
    llm, alone = LLM(seeing("ernie")), LLM(seeing("ernie"), prefix_cache=False, step_tokens=1)
    messages = next(
        one
        for one in (asking("?" * count, WIDE) for count in range(40))
        if llm._loaded.chat.encode(one).index(FIRST_ADDED) == 32
    )
    llm.generate(llm._loaded.chat.encode(messages), GREEDY)
    assert logprobs(llm.chat(messages, GREEDY)) == logprobs(alone.chat(messages, GREEDY))


@pytest.mark.parametrize("family", KINDS)
def test_a_second_question_and_further_samples_skip_the_tower(seeing, family, monkeypatch):
    monkeypatch.setattr(limits, "IMAGE_ROW_BYTES", 0)
    llm, padding = LLM(seeing(family)), "?" * 40
    samples = llm.chat(asking(WIDE, padding), replace(GREEDY, n=3))
    assert logprobs(samples) == logprobs(samples[:1]) * 3
    [again] = llm.chat(asking(WIDE, padding + " and what else?"), GREEDY)
    assert again.cached_tokens > len(samples[0].prompt_token_ids) - 40
    assert encoded(llm) == 1


def test_a_picture_after_another_text_comes_from_the_encoder_cache(seeing):
    llm = LLM(seeing("gemma3"))
    llm.chat([asking("first ", WIDE), asking("second ", WIDE, WIDE)], GREEDY)
    assert encoded(llm) == 1


@pytest.mark.parametrize("family", KINDS)
def test_preemption_with_no_room_for_rows_or_tiles_changes_no_bit(seeing, family, monkeypatch):
    conversations = [asking(noise(60, 90, seed), "?") for seed in range(4)]
    params = replace(GREEDY, max_tokens=70, logit_bias={FIRST_ADDED + 1: 3})  # which is text when it is generated
    expected = LLM(seeing(family)).chat(conversations, params)
    monkeypatch.setattr(limits, "IMAGE_ROW_BYTES", 0)
    monkeypatch.setattr(limits, "WAITING_IMAGE_BYTES", 0)
    llm = LLM(seeing(family), cache_tokens=256, step_tokens=13, prefix_cache=False)
    assert logprobs(llm.chat(conversations, params)) == logprobs(expected)
    assert llm._loaded.engine.status().preemptions
    assert encoded(llm) > len(conversations)


@pytest.mark.parametrize("family", KINDS)
def test_drafts_change_no_token(seeing, family, tmp_path):
    write_tokenizer(write_model(tmp_path, vocab_size=FIRST_ADDED))
    params = replace(GREEDY, max_tokens=40, logit_bias={FIRST_ADDED: 4, 40: 5})
    expected = logprobs(LLM(seeing(family), speculate=None).chat(TWO_IMAGES, params))
    for settings in (
        Speculation("ngram", min_ngram=1, adaptive=False),
        Speculation("model", model=tmp_path, adaptive=False),
    ):
        [out] = LLM(seeing(family), speculate=settings, step_tokens=48).chat(TWO_IMAGES, params)
        assert [out.logprobs] == expected
        assert out.drafted_tokens


@pytest.mark.parametrize("kv_cache", ["int8", "mixed"])
@pytest.mark.parametrize("family", ["gemma3", "qwen3_vl"])
def test_a_quantised_cache_costs_an_image_no_more_than_it_costs_text(seeing, family, kv_cache):
    """The text is so long that a mixed cache holds its start in 4 bits."""
    llms = LLM(seeing(family)), LLM(seeing(family), kv_cache=kv_cache, step_tokens=40)

    def error(*parts):
        plain, rounded = (llm.chat(asking("some text " * 40, *parts, "and more text " * 4), SCORED)[0] for llm in llms)
        return (torch.tensor(plain.prompt_logprobs[-50:]) - torch.tensor(rounded.prompt_logprobs[-50:])).abs().mean()

    assert error(WIDE) < 2 * error()


@pytest.mark.parametrize(
    ("family", "split"),
    [
        ("qwen3_vl", "tensor_parallel"),
        ("gemma3", "tensor_parallel"),
        ("ernie", "tensor_parallel"),
        ("ernie", "expert_parallel"),
    ],
)
def test_ranks(seeing, family, split):
    options = {"kv_cache": "f32", "step_tokens": 14, "max_sequences": 2}
    expected = LLM(seeing(family), **options).chat(TWO_IMAGES, SCORED)
    with split_llm(seeing(family), **options, **{split: 2}) as llm:
        outputs = llm.chat(TWO_IMAGES, SCORED)
    assert_close(outputs, expected)
    assert outputs[0].logprobs == pytest.approx(expected[0].logprobs, abs=2e-3)


@pytest.mark.parametrize("kv_cache", ["f32", pytest.param("f16", marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("family", mostly_exhaustive(FAMILIES, "gemma3"))
def test_on_a_gpu(seeing, family, kv_cache):
    options = {
        "kv_cache": kv_cache,
        "max_context": 96,
        "cache_tokens": 256,
        "max_sequences": 2,
        "max_image_pixels": 1600,
    }
    messages, params = asking(TALL, "?"), replace(SCORED, max_tokens=2)
    expected = LLM(seeing(family), **options).chat(messages, params)
    with on_gpu():
        outputs = LLM(seeing(family), device="cuda", **options).chat(messages, params)
    assert_close(outputs, expected, 2e-3 if kv_cache == "f32" else 0.2)


def test_other_streams_go_on_while_the_tower_runs(seeing, monkeypatch):
    monkeypatch.setattr(image_encoder, "_TURN_SECONDS", 0)
    llm = LLM(seeing("idefics3"), speculate=None)
    streams = [llm.stream(one, replace(GREEDY, max_tokens=500)) for one in (asking(WIDE, "?"), asking("text"))]
    next(streams[1])
    before = llm._loaded.engine.scheduler.running[0].computed
    next(streams[0])
    stages = 7 * 7  # seven tiles, each through three blocks of two stages and the projector
    assert llm._loaded.engine.scheduler.running[0].computed - before >= stages


def test_cancelling_frees_an_image_that_is_in_the_tower(seeing, monkeypatch):
    monkeypatch.setattr(image_encoder, "_TURN_SECONDS", 0)
    llm = LLM(seeing("idefics3"))
    llm.chat(asking("compiling the template leaves cycles"), GREEDY)
    gc.collect()
    before = allowance.used
    stream = llm.stream([asking("text"), asking(WIDE, "?")], GREEDY)
    next(stream)
    assert allowance.used > before
    stream.close()
    assert allowance.used == before
    assert (encoded(llm), llm._loaded.engine.idle) == (0, True)


def test_a_tower_that_fails_fails_only_its_request(seeing, monkeypatch):
    llm = LLM(seeing("gemma3"))
    other = llm.stream("text", GREEDY)
    first = next(other)
    with monkeypatch.context() as patch:
        patch.setattr(llm._loaded.vision, "pooled", lambda x: torch.empty(1 << 60))
        with pytest.raises(RuntimeError, match="alloc"):
            llm.chat(TWO_IMAGES, GREEDY)
    assert len([*itertools.chain([first], other)]) == GREEDY.max_tokens
    assert llm.chat(TWO_IMAGES, GREEDY)


def test_the_context_counts_slots_before_the_tower_runs(seeing):
    llm = LLM(seeing("qwen3_vl"), max_context=100)
    for messages in (asking(WIDE, WIDE), asking("?" * 40, WIDE)):
        with pytest.raises(limits.PromptTooLong):
            llm.chat(messages, GREEDY)
    assert encoded(llm) == 0


def test_a_slot_whose_id_lies_outside_the_vocabulary(seeing, copy_of):
    folder = copy_of("gemma3")
    write_tokenizer(folder, added=["<unused>", *FAMILIES["gemma3"].added_tokens[1:], "<image_soft_token>"])
    edit_json(folder / "tokenizer_config.json", chat_template=FAMILIES["gemma3"].template)
    assert logprobs(LLM(folder).chat(TWO_IMAGES, GREEDY)) == logprobs(LLM(seeing("gemma3")).chat(TWO_IMAGES, GREEDY))


@pytest.mark.parametrize("family", ["ernie", "idefics3"])
def test_towers_stay_floats_under_quant_and_in_a_quantised_copy(seeing, family, tmp_path):
    quantize(seeing(family), tmp_path / "out", Recipe("q8_0"), "some text to compare the two on")
    plain, rounded, stored = LLM(seeing(family)), LLM(seeing(family), quant="q8_0"), LLM(tmp_path / "out")
    assert len({llm._loaded.vision.weight_bytes for llm in (plain, rounded, stored)}) == 1
    assert logprobs(stored.chat(TWO_IMAGES, GREEDY)) == logprobs(rounded.chat(TWO_IMAGES, GREEDY))


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda folder: (folder / "preprocessor_config.json").unlink(), "preprocessor_config.json is missing"),
        (lambda folder: edit_json(folder / "preprocessor_config.json", do_pan_and_scan=True), "do_pan_and_scan"),
        (lambda folder: edit_json(folder / "preprocessor_config.json", image_std=[0, 1, 1]), "image_std"),
        (
            lambda folder: edit_tensors(folder, lambda t: t.pop("multi_modal_projector.mm_input_projection_weight")),
            "lacks",
        ),
    ],
)
def test_a_model_whose_tower_cannot_be_used_takes_text_and_says_why(copy_of, edit, cause):
    edit(folder := copy_of("gemma3"))
    llm = LLM(folder)
    assert llm.chat(asking("text"), GREEDY)
    with pytest.raises(ValueError, match=f"this model takes none: .*{cause}"):
        llm.chat(TWO_IMAGES, GREEDY)


def test_a_text_model_refuses_an_image(tmp_path):
    with pytest.raises(ValueError, match=r"messages\[0\].content\[1\] is an image, but .* it reads only text"):
        LLM(write_model(tmp_path)).chat(TWO_IMAGES, SamplingParams(max_tokens=1))
