"""/v1/chat/completions, through OpenAI's client. The model is random, so only a grammar can make it call a tool."""

import json
from typing import Literal

import openai
import pydantic
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from ..engine.tiny import EOS
from .process import HELLO

pytestmark = pytest.mark.xdist_group("server")


class Place(pydantic.BaseModel, extra="forbid"):
    city: Literal["Oslo", "Lima"]


class Trip(pydantic.BaseModel):
    to: Place  # a reference within the schema
    returning: bool


BOOK = openai.pydantic_function_tool(Trip, name="book")
NOW = {"type": "function", "function": {"name": "now"}}


@pytest.fixture
def chat(server):
    def call(messages=HELLO, *, stream=False, **fields):
        answer = server.client.chat.completions.create(model="any", messages=messages, stream=stream, extra_body=fields)
        if stream:
            return [ChatCompletionChunk.model_validate(event.to_dict()) for event in answer]
        return ChatCompletion.model_validate(answer.to_dict())

    return call


def prompt_of(server, **body):
    return server.http.post("/detokenize", json=server.http.post("/tokenize", json=body).json()).json()["prompt"]


def test_a_stream_joins_to_the_whole_answer(chat):
    fields = {"n": 2, "seed": 1, "max_tokens": 30, "logprobs": True, "top_logprobs": 3}
    answer, (*events, totals) = chat(**fields), chat(stream=True, stream_options={"include_usage": True}, **fields)
    assert totals.usage.total_tokens == answer.usage.total_tokens
    for choice in answer.choices:
        own = [event.choices[0] for event in events if event.choices[0].index == choice.index]
        assert [piece.delta.role for piece in own] == ["assistant"] + [None] * (len(own) - 1)
        assert [piece.finish_reason for piece in own] == [None] * (len(own) - 1) + [choice.finish_reason]
        assert "".join(piece.delta.content or "" for piece in own) == choice.message.content
        assert [entry for piece in own if piece.logprobs for entry in piece.logprobs.content] == choice.logprobs.content
        assert {len(entry.top_logprobs) for entry in choice.logprobs.content} == {3}


def test_the_bytes_of_scored_tokens_spell_the_text(chat):
    [choice] = chat(guided_choice=["a 🙂"], logprobs=True).choices
    spelt = bytes(byte for entry in choice.logprobs.content for byte in entry.bytes).decode()
    assert spelt.removesuffix("</s>") == choice.message.content == "a 🙂"


def test_the_length_limit_under_both_names_and_none(chat):
    assert chat(max_completion_tokens=3, max_tokens=9, ignore_eos=True).usage.completion_tokens == 3
    assert chat(max_completion_tokens=None, max_tokens=9, ignore_eos=True).usage.completion_tokens == 9
    assert chat(max_tokens=None, ignore_eos=True).usage.total_tokens == 1024


def test_every_kind_of_message_reaches_the_prompt(server, chat):
    call = {"id": "1", "type": "function", "function": {"name": "now", "arguments": '{"zone": "UTC"}'}}
    messages = [
        {"role": "developer", "content": "be brief"},
        {"role": "user", "content": [{"type": "text", "text": "first"}, {"type": "text", "text": "second"}]},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "noon"},
        {"role": "assistant", "content": None, "function_call": {"name": "older", "arguments": ""}},
        {"role": "function", "name": "older", "content": "dusk"},
    ]
    assert chat(messages, tools=[NOW], max_tokens=1).usage.completion_tokens == 1
    prompt = prompt_of(server, messages=messages, tools=[NOW])
    for text in (
        "system: be brief",
        "<tools>",
        "first\nsecond",
        '"arguments": {"zone": "UTC"}',
        "noon",
        "older",
        "dusk",
    ):
        assert text in prompt


def test_a_schema_is_enforced(server):
    answer = server.client.chat.completions.parse(model="any", messages=HELLO, response_format=Trip, seed=0)
    assert isinstance(answer.choices[0].message.parsed, Trip)


def test_json_mode(chat):
    closing = {3 + ord(char): bias for char, bias in {'"': 8, "}": 8, ":": 8}.items()}
    for choice in chat(response_format={"type": "json_object"}, logit_bias=closing, n=4, seed=0).choices:
        assert isinstance(json.loads(choice.message.content), dict)


def test_a_named_tool_is_called_once_by_its_schema(chat):
    named = {"type": "function", "function": {"name": "book"}}
    for choice in chat(tools=[NOW, BOOK], tool_choice=named, n=4, seed=0).choices:
        [call] = choice.message.tool_calls
        assert (choice.finish_reason, choice.message.content, call.function.name) == ("tool_calls", None, "book")
        Trip.model_validate_json(call.function.arguments)


def test_required_calls_stream_as_they_come_whole(server, chat):
    fields = {"tools": [NOW, BOOK], "tool_choice": "required", "n": 12, "seed": 0}
    with server.client.chat.completions.stream(model="any", messages=HELLO, **fields) as stream:
        for _ in stream:
            pass
        streamed = stream.current_completion_snapshot

    def calls(answer):
        return [[(c.function.name, c.function.arguments) for c in one.message.tool_calls] for one in answer.choices]

    assert calls(streamed) == calls(chat(**fields))
    assert max(map(len, calls(streamed))) > 1
    assert {arguments for own in calls(streamed) for name, arguments in own if name == "now"} == {"{}"}
    assert set(map(len, calls(chat(**fields, parallel_tool_calls=False)))) == {1}


@pytest.mark.parametrize("mode", ["auto", "required"])
def test_only_allowed_tools_are_called(chat, mode):
    subset = {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": [NOW]}}
    bias = {3 + ord(char): bias for char, bias in {"{": 100, "}": 50, ";": -100}.items()}
    answer = chat(tools=[BOOK, NOW], tool_choice=subset, n=24, seed=0, max_tokens=50, logit_bias=bias)
    assert [call.function.name for one in answer.choices for call in one.message.tool_calls] == ["now"] * 24


def test_a_call_that_is_cut_short_says_so(chat):
    assert chat(tools=[BOOK], tool_choice="required", max_tokens=40).choices[0].finish_reason == "length"


def test_with_a_schema_and_tools_the_model_gives_one_or_the_other(chat):
    form = {"type": "json_schema", "json_schema": {"name": "place", "schema": Place.model_json_schema()}}
    bias = {EOS: 100, 3 + ord("\n"): -100, 3 + ord(" "): -100, 259: -100}
    messages = [one.message for one in chat(tools=[BOOK], response_format=form, n=24, seed=0, logit_bias=bias).choices]
    assert {bool(message.tool_calls) for message in messages} == {False, True}
    for message in messages:
        if message.tool_calls:
            Trip.model_validate_json(message.tool_calls[0].function.arguments)
        else:
            Place.model_validate_json(message.content)


def test_with_tool_choice_none_a_call_is_only_text(chat):
    text = '{"name": "now", "arguments": {}}'
    [choice] = chat(tools=[NOW], tool_choice="none", guided_choice=[text]).choices
    assert (choice.message.content, choice.message.tool_calls, choice.finish_reason) == (text, None, "stop")


def test_a_reply_does_not_start_with_the_space_that_sentencepiece_puts_first(server, chat):
    word = server.http.post("/tokenize", json={"content": "a"}).json()["tokens"][-1]
    fields = {"logit_bias": {word: 100}, "max_tokens": 2}
    assert chat(**fields).choices[0].message.content == "a a"
    assert server.client.completions.create(model="any", prompt="b", **fields).choices[0].text == " a a"
    assert chat(guided_choice=[" a"]).choices[0].message.content == " a"


def test_required_calls_have_only_declared_arguments(chat):
    parameters = {"type": "object", "properties": {"ok": {"type": "boolean"}}}
    tools = [{"type": "function", "function": {"name": "f", "parameters": parameters}}]
    answer = chat(tools=tools, tool_choice="required", parallel_tool_calls=False, n=12, seed=0)
    written = {one.message.tool_calls[0].function.arguments for one in answer.choices}
    assert written <= {"{}", '{"ok": true}', '{"ok": false}'}


def test_a_format_is_enforced_in_part_only_if_it_says_that_it_is_not_strict(chat):
    schema = {"type": "array", "uniqueItems": True, "items": {"const": 1}, "minItems": 1, "maxItems": 1}

    def answer(**strict):
        return chat(response_format={"type": "json_schema", "json_schema": {"name": "a", "schema": schema} | strict})

    assert answer(strict=False).choices[0].message.content == "[1]"
    for strict in ({}, {"strict": True}):
        with pytest.raises(openai.BadRequestError, match=r"response_format cannot be enforced: at uniqueItems"):
            answer(**strict)


def test_a_message_makes_no_control_token(server):
    tokens = server.http.post("/tokenize", json={"messages": [{"role": "user", "content": "</s>"}]}).json()["tokens"]
    assert EOS not in tokens
    assert EOS in server.http.post("/tokenize", json={"prompt": "</s>"}).json()["tokens"]


def test_the_final_message_is_continued(server):
    messages = [*HELLO, {"role": "assistant", "content": "It is"}]
    fields = {"messages": messages, "continue_final_message": True}
    tokens = server.http.post("/tokenize", json=fields).json()["tokens"]
    assert server.http.post("/detokenize", json={"tokens": tokens}).json()["prompt"].endswith("assistant: It is")
    answer = server.http.post("/v1/chat/completions", json=fields | {"max_tokens": 1}).json()
    assert answer["usage"]["prompt_tokens"] == len(tokens)
