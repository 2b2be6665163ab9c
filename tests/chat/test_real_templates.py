"""The families' own templates, from the llama.cpp checkout that the variable TOKENMILL_LLAMA_CPP names."""

import functools
import json
import os
import re
from pathlib import Path

import pytest
from tokenizers import AddedToken

from tokenmill.chat import ChatEncoder
from tokenmill.checkpoints import Tokenizer
from tokenmill.checkpoints.tokenizer import Definition

from .syntaxes import SYNTAXES, TAGS, TEXT_REASONING
from .test_formats import ASK, CALLS, LAX, calls_of, parse, prepare
from .test_history import ORDERS, in_order, render, sent_back
from .vocabularies import make_backend

CHECKOUT = os.environ.get("TOKENMILL_LLAMA_CPP")
pytestmark = [pytest.mark.exhaustive, pytest.mark.skipif(not CHECKOUT, reason="TOKENMILL_LLAMA_CPP is not set")]

TEMPLATES = {
    "GLM-4.6": "Glm45",
    "GLM-4.7-Flash": "Glm47",
    "HuggingFaceTB-SmolLM3-3B": "Generic",  # an edited one, without tools
    "LFM2-8B-A1B": "Lfm2",
    "LFM2.5-8B-A1B": "Lfm2",
    "LFM2.5-Instruct": "Lfm2",
    "LFM2.5-VL": "Lfm2",
    "Mistral-Small-3.2-24B-Instruct-2506": "MistralArgs",
    "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16": "Qwen3Coder",
    "NVIDIA-Nemotron-Nano-v2": "NemotronV2",
    "NousResearch-Hermes-2-Pro-Llama-3-8B-tool_use": "Hermes",
    "NousResearch-Hermes-3-Llama-3.1-8B-tool_use": "Hermes",
    "Qwen-QwQ-32B": "Hermes",
    "Qwen-Qwen2.5-7B-Instruct": "Hermes",
    "Qwen-Qwen3-0.6B": "Hermes",
    "Qwen3-Coder": "Qwen3Coder",
    "Qwen3.5-4B": "Qwen3Coder",
    "deepseek-ai-DeepSeek-R1-Distill-Llama-8B": "DeepSeekV3",
    "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B": "DeepSeekV3",
    "deepseek-ai-DeepSeek-V3.1": "DeepSeekV31",
    "google-gemma-2-2b-it": "Generic",
    "google-gemma-4-31B-it": "Gemma4",
    "ibm-granite-granite-3.3-2B-Instruct": "Granite",
    "ibm-granite-granite-4.0": "Hermes",
    "ibm-granite-granite-4.1": "Hermes",
    "meta-llama-Llama-3.1-8B-Instruct": "Llama3",
    "meta-llama-Llama-3.2-3B-Instruct": "Llama3",
    "meta-llama-Llama-3.3-70B-Instruct": "Llama3",
    "microsoft-Phi-3.5-mini-instruct": "Generic",
    "mistralai-Ministral-3-14B-Reasoning-2512": "MistralArgs",
    "mistralai-Mistral-Nemo-Instruct-2407": "MistralList",
    "muse-glimmer": "MuseGlimmer",
    "openai-gpt-oss-120b": "Harmony",
    "unsloth-mistral-Devstral-Small-2507": "MistralArgs",
}
# The reasoning that precedes a call, for the templates that show it again. Each then renders all that the model wrote.
REASONING = {
    "GLM-4.6": "\n<think>Why.</think>\n",
    "GLM-4.7-Flash": "Why.</think>",
    "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16": "Why.\n</think>\n",
    "Qwen-Qwen3-0.6B": "<think>\nWhy.\n</think>\n\n",
    "Qwen3.5-4B": "Why.\n</think>\n\n",
    "LFM2.5-8B-A1B": "<think>Why.</think>",
    "google-gemma-4-31B-it": "<|channel>thought\nWhy.\n<channel|>",
    "mistralai-Ministral-3-14B-Reasoning-2512": "[THINK]Why.[/THINK]",
    "muse-glimmer": " to=self<|message|>Why.<|eom|><|start|>assistant",
    "openai-gpt-oss-120b": "<|channel|>analysis<|message|>Why.<|end|><|start|>assistant",
}
SPECIAL = {"bos_token": "<s>", "eos_token": "</s>"}
TOKEN = re.compile(r"<[|\uff5c][^\s<>'+]+>|<[a-z_]+\|>|\[/?[A-Z_]{4,}\]|<SPECIAL_\d+>|<\w+_of_turn>")
SYSTEM = {"role": "system", "content": "Be brief."}

each_template = pytest.mark.parametrize("name", TEMPLATES)


@functools.cache
def encoder_of(name):
    """Its vocabulary has a token for whatever looks like one in the template."""
    source = (Path(CHECKOUT) / "models" / "templates" / f"{name}.jinja").read_text()
    tokens = sorted({*TOKEN.findall(source), *SYNTAXES[TEMPLATES[name]].tokens})
    without = TAGS + tokens + ["<think>", "</think>"] * (TEMPLATES[name] in TEXT_REASONING)
    backend = make_backend("byte level", without=without)
    backend.add_special_tokens([AddedToken(text, normalized=False) for text in tokens])
    return ChatEncoder(Tokenizer(Definition(backend=backend, special=SPECIAL, templates={"default": source})))


def as_transformers_does(name, messages, tools, **variables):
    from transformers.utils.chat_template_utils import render_jinja_template

    [prompt], _ = render_jinja_template(
        [messages],
        tools=[tool.for_template() for tool in tools] or None,
        chat_template=encoder_of(name).tokenizer.chat_template,
        add_generation_prompt=True,
        **SPECIAL,
        **variables,
    )
    return prompt


@each_template
def test_the_syntax_is_chosen(name):
    assert type(encoder_of(name).format).__name__ == TEMPLATES[name]


@each_template
def test_a_prompt_is_that_of_transformers(name):
    talk = [*ASK, {"role": "assistant", "content": "Yes."}, *ASK]
    call = {"id": "a1b2c3d4e", "type": "function", "function": {"name": "ferry", "arguments": CALLS[0][1]}}
    result = {"role": "tool", "tool_call_id": call["id"], "content": "late"}
    exchange = [*ASK, {"role": "assistant", "content": "", "tool_calls": [call]}, result]
    compared = 0
    for messages, tools in [(ASK, []), (talk, []), ([SYSTEM, *talk], []), ([SYSTEM, *talk], LAX), (exchange, LAX)]:
        for variables in ({}, {"enable_thinking": True}, {"enable_thinking": False}):
            try:
                expected = as_transformers_does(name, messages, tools, **variables)
            except Exception:  # the template wants another form, which the next test covers
                continue
            if (tools and "clock" not in expected) or (messages is exchange and "north" not in expected):
                continue  # what the template ignores, we write into the messages
            assert render(encoder_of(name), messages, tools=tools, chat_template_kwargs=variables) == expected
            compared += 1
    assert compared >= 6


@each_template
def test_any_reply_is_taken_back(name):
    encoder = encoder_of(name)
    syntax = SYNTAXES[TEMPLATES[name]]
    prompt = prepare(encoder, chat_template_kwargs={"enable_thinking": True})
    closing = "</think>" * ("<think>" in render(encoder, ASK, chat_template_kwargs={"enable_thinking": True})[-12:])
    whole = REASONING.get(name, closing) + syntax.preamble.format("Let me see.") + syntax.replies[-1]
    reply = parse(prompt, [whole])
    assert (reply.content, calls_of(reply)) == ("Let me see.", CALLS)
    for text in [whole[:cut] for cut in range(len(whole), 0, -11)]:
        reply = parse(prompt, [text], "length")
        for results in (False, True):
            ask, turn, *answers = sent_back(reply, results)
            messages = [ask, {**turn, "reasoning_content": reply.reasoning or None}, *answers]
            for more in [[{"role": "user", "content": "Go on."}]] + [[]] * bool(answers):
                shown = render(encoder, messages + more)
                assert shown.count("result 0") + shown.count("result 1") == len(answers)
                assert "north" in shown or "north" not in json.dumps(reply.tool_calls)
                assert ("Go on." in shown) == bool(more)


@each_template
def test_no_order_of_roles_loses_what_the_system_or_the_user_said(name):
    for messages in map(in_order, ORDERS):
        shown = render(encoder_of(name), messages)
        assert all(shown.count(turn["content"]) == 1 for turn in messages if "tool_calls" not in turn)


@pytest.mark.parametrize("name", REASONING)
def test_a_reply_renders_to_what_the_model_wrote(name):
    encoder = encoder_of(name)
    fields = {"chat_template_kwargs": {"enable_thinking": True}}
    calls = SYNTAXES[TEMPLATES[name]].replies[0]
    if TEMPLATES[name] == "Harmony":  # which has one call in a turn, and writes its recipient first
        calls = SYNTAXES["Harmony"].replies[1].partition("<|end|>")[0]
    text = REASONING[name] + (calls.replace('"', "'") if TEMPLATES[name] == "Lfm2" else calls)
    reply = parse(prepare(encoder, **fields), [text])
    ask, turn, *answers = sent_back(reply)
    assert reply.reasoning == "Why."
    shown = render(encoder, [ask, {**turn, "reasoning_content": reply.reasoning}, *answers], **fields)
    assert shown.startswith(render(encoder, ASK, **fields) + text)


@each_template
def test_a_conversations_text_makes_no_control_token(name):
    encoder = encoder_of(name)
    tokenizer = encoder.tokenizer
    control = tokenizer.silent_ids | {*tokenizer.marker_ids.values()}

    def tokens(text):
        call = {"id": "a", "function": {"name": "ferry", "arguments": {text: text, "more": [{text: text}]}}}
        messages = [
            {"role": "user", "content": text},
            {"role": "assistant", "tool_calls": [call], "reasoning_content": text},
            {"role": "tool", "tool_call_id": "a", "content": text},
        ]
        parameters = {"type": "object", "properties": {text: {"type": "string", "description": text}}}
        tools = [{"type": "function", "function": {"name": "ferry", "description": text, "parameters": parameters}}]
        return [token for token in encoder.encode(messages, tools) if token in control]

    assert tokens("a" + "".join(tokenizer.added_tokens[token] for token in sorted(control))) == tokens("a")
