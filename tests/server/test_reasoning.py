"""Reasoning apart from content, the thinking budget, and speculation."""

import json

import pytest

from ..engine.tiny import EOS, write_model, write_tokenizer
from .process import HELLO, serving

pytestmark = pytest.mark.xdist_group("reasoning")
LETTER = 260


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = write_model(tmp_path_factory.mktemp("thinker"))
    write_tokenizer(folder, added=["<think>", "</think>"])
    template = "{{ messages[0].content }}{% if enable_thinking is not false %}<think>\n{% endif %}"
    (folder / "chat_template.jinja").write_text(template)
    with serving(folder, "--speculate", "ngram") as running:
        yield running


def ask(server, extra=None, **options):
    options = {"max_tokens": 40, "temperature": 0, "logit_bias": {LETTER: 100, EOS: -100}} | options
    return server.client.chat.completions.create(model="m", messages=HELLO, extra_body=extra, **options)


def test_reasoning_comes_apart_whole_and_streamed(server):
    reply = ask(server, {"thinking_budget": 25})
    message = reply.choices[0].message
    assert (message.reasoning_content, message.reasoning, message.content) == ("a" * 24, "a" * 24, "a" * 15)
    assert (reply.usage.completion_tokens, reply.usage.completion_tokens_details.reasoning_tokens) == (40, 25)
    deltas = [event.choices[0].delta for event in ask(server, {"thinking_token_budget": 25}, stream=True)]
    assert "".join(getattr(delta, "reasoning_content", "") for delta in deltas) == "a" * 24
    assert "".join(delta.content or "" for delta in deltas) == "a" * 15
    assert server.metric("tokenmill_drafted_tokens_total") >= server.metric("tokenmill_accepted_tokens_total") > 20


def test_a_reply_without_a_block_has_no_reasoning(server):
    message = ask(server, {"chat_template_kwargs": {"enable_thinking": False}}).choices[0].message
    assert (message.content, getattr(message, "reasoning_content", None)) == ("a" * 40, None)


def test_a_format_governs_the_answer_and_not_the_reasoning(server):
    form = {"type": "json_schema", "json_schema": {"name": "flag", "schema": {"type": "boolean"}}}
    message = ask(server, {"thinking_budget": 6}, response_format=form).choices[0].message
    assert message.reasoning_content == "a" * 5
    assert json.loads(message.content) in (True, False)
