"""Chat templates."""

import json

import pytest

from tokenmill.chat import ChatEncoder

from ..engine.tiny import TEMPLATE
from .vocabularies import make_tokenizer

TOOLS = [{"type": "function", "function": {"name": "clock"}}]
EXCHANGE = [
    {"role": "user", "content": "when?"},
    {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "clock", "arguments": {}}}]},
    {"role": "tool", "content": "noon"},
    {"role": "tool", "content": "dusk"},
]


def render(template, messages, tools=TOOLS):
    tokenizer = make_tokenizer("byte level", template)
    return tokenizer.decode(ChatEncoder(tokenizer).encode(messages, tools))


def test_a_template_that_knows_tools_gets_them_as_they_are():
    prompt = render("{{ [tools, messages] | tojson }}", EXCHANGE)
    assert json.loads(prompt) == [TOOLS, [turn | {"content": turn["content"] or ""} for turn in EXCHANGE]]


@pytest.mark.parametrize(
    ("guard", "start"),
    [("", "system: You may call"), ("{{ raise_exception('no') if messages[0].role == 'system' }}", "user: when?")],
)
def test_a_template_that_ignores_tools_loses_nothing(guard, start):
    prompt = render(guard + TEMPLATE, EXCHANGE)
    assert prompt.startswith(start)
    assert json.dumps(TOOLS[0]) in prompt
    assert prompt.endswith(
        'assistant: <tool_call>\n{"name": "clock", "arguments": {}}\n</tool_call>\n'
        "user: <tool_response>\nnoon\n</tool_response>\n<tool_response>\ndusk\n</tool_response>\nassistant:"
    )


def test_null_calls_beside_real_ones_are_no_calls():
    """A message of OpenAI's client has the key even when there are none."""
    answer = {"role": "assistant", "content": "late"}
    with_null = render(TEMPLATE, [*EXCHANGE, answer | {"tool_calls": None}])
    assert with_null == render(TEMPLATE, [*EXCHANGE, answer])


@pytest.mark.parametrize("key", ["reasoning_content", "thinking", "reasoning"])
def test_reasoning_reaches_the_template_under_either_name(key):
    template = "{{ messages[0].reasoning_content }} {{ messages[0].thinking }}"
    assert render(template, [{"role": "assistant", "content": "", key: "why"}], None) == "why why"
