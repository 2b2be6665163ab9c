"""Chat templates."""

import json

import pytest

from tokenmill.chat.template import ChatTemplate

from ..engine.tiny import TEMPLATE

TOOLS = [{"type": "function", "function": {"name": "clock"}}]
EXCHANGE = [
    {"role": "user", "content": "when?"},
    {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "clock", "arguments": {}}}]},
    {"role": "tool", "content": "noon"},
    {"role": "tool", "content": "dusk"},
]


def test_a_template_that_knows_tools_gets_them_as_they_are():
    prompt = ChatTemplate("{{ [tools, messages] | tojson }}", {}).render(EXCHANGE, TOOLS, {})
    assert json.loads(prompt) == [TOOLS, [turn | {"content": turn["content"] or ""} for turn in EXCHANGE]]


@pytest.mark.parametrize(
    ("guard", "start"),
    [("", "system: You may call"), ("{{ raise_exception('no') if messages[0].role == 'system' }}", "user: when?")],
)
def test_a_template_that_ignores_tools_loses_nothing(guard, start):
    prompt = ChatTemplate(guard + TEMPLATE, {}).render(EXCHANGE, TOOLS, {})
    assert prompt.startswith(start)
    assert json.dumps(TOOLS[0]) in prompt
    assert prompt.endswith(
        'assistant: <tool_call>\n{"name": "clock", "arguments": {}}\n</tool_call>\n'
        "user: <tool_response>\nnoon\n</tool_response>\n<tool_response>\ndusk\n</tool_response>\nassistant:"
    )


def test_null_calls_beside_real_ones_are_no_calls():
    """A message of OpenAI's client has the key even when there are none."""
    template, answer = ChatTemplate(TEMPLATE, {}), {"role": "assistant", "content": "late"}
    with_null = template.render([*EXCHANGE, answer | {"tool_calls": None}], TOOLS, {})
    assert with_null == template.render([*EXCHANGE, answer], TOOLS, {})
