"""SmolVLM-256M-Instruct, with its trained weights."""

import pytest
import torch
import transformers

from tokenmill import LLM, SamplingParams

from .pictures import asking, disc, sign

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
GREEDY = SamplingParams(max_tokens=12, temperature=0)
pytestmark = pytest.mark.xdist_group("smolvlm")


@torch.inference_mode()
def oracle_answer(messages, longest_edge):
    processor = transformers.AutoProcessor.from_pretrained(SMOLVLM, size={"longest_edge": longest_edge})
    model = transformers.AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32)
    inputs = processor.apply_chat_template(
        messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    )
    ids = model.generate(**inputs, max_new_tokens=GREEDY.max_tokens, do_sample=False)[0].tolist()
    return ids[: inputs["input_ids"].shape[1]], ids[inputs["input_ids"].shape[1] :]


@pytest.mark.parametrize(
    ("picture", "question", "longest_edge"),
    [
        (sign("STOP 42"), "What does the sign say?", 512),
        pytest.param(disc("green", (700, 300)), "Describe the picture.", 1024, marks=pytest.mark.exhaustive),
        pytest.param(sign("Exit 7"), "What does the sign say?", 2048, marks=pytest.mark.exhaustive),
    ],
)
def test_greedy_text_is_that_of_transformers(picture, question, longest_edge):
    tiles = {512: 1, 1024: 2, 2048: 16}[longest_edge]
    [out] = LLM(SMOLVLM, max_image_pixels=tiles * 512**2).chat(asking(picture, question), GREEDY)
    assert (out.prompt_token_ids, out.token_ids) == oracle_answer(asking(picture, question), longest_edge)


def test_two_pictures_of_one_size_get_their_own_answers():
    llm = LLM(SMOLVLM, max_image_pixels=512**2)
    for colour in ("red", "blue"):
        [out] = llm.chat(asking(disc(colour), "What colour is the circle?"), GREEDY)
        assert colour in out.text.lower()
        assert out.cached_tokens == 0
    [out] = llm.chat(asking(disc("red"), "What shape is it?"), GREEDY)
    assert out.cached_tokens >= 64
    assert llm._loaded.engine.image_encoder.encoded == 2
