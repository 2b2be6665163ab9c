"""The Messages API, through Anthropic's own client."""

import anthropic
import pydantic
import pytest

from .process import HELLO
from .scripted import call
from .test_responses import BUSY, CITY

pytestmark = pytest.mark.xdist_group("many")

WEATHER = {"name": "weather", "input_schema": CITY}
USUAL = {"model": "chat", "max_tokens": 1024, "messages": HELLO}
THINKING = {"type": "enabled", "budget_tokens": 500}


def client_of(server, **key):
    transport = anthropic.DefaultHttpxClient(trust_env=False)
    return anthropic.Anthropic(
        base_url=server.url, max_retries=0, http_client=transport, **key or {"api_key": "secret"}
    )


@pytest.fixture
def messages(many):
    with client_of(many) as client:
        yield client.messages


def test_a_default_call_and_its_count(many, messages):
    many.script.say("Hello.", "Hello.")
    system = [{"type": "text", "text": text} for text in ("x-anthropic-billing-header: cch=1;", "Be brief, " * 5)]
    first, second = (messages.create(system=system, **USUAL) for _ in range(2))
    assert (first.content[0].text, first.stop_reason, first.usage.output_tokens) == ("Hello.", "end_turn", 7)
    assert "system: Be brief" in many.script.prompt
    count = messages.count_tokens(model="chat", system=system, messages=HELLO).input_tokens
    assert count == second.usage.input_tokens + second.usage.cache_read_input_tokens > second.usage.input_tokens


def test_a_tool_loop_with_thinking_streamed_and_whole(many, messages):
    many.script.say(BUSY, BUSY, "Rain.")
    request = USUAL | {"tools": [WEATHER], "thinking": THINKING}
    with messages.stream(**request) as stream:
        assert "".join(stream.text_stream) == "Looking."
        streamed = stream.get_final_message()
    for message in (streamed, messages.create(**request)):
        thought, said, *calls = message.content
        assert (thought.thinking, said.text, message.stop_reason) == ("Hm.", "Looking.", "tool_use")
        assert [one.input for one in calls] == [{"city": "Oslo"}, {"city": "Lima"}]
    results = [
        {"type": "tool_result", "tool_use_id": calls[0].id, "content": [{"type": "text", "text": "Wet"}]},
        {"type": "tool_result", "tool_use_id": calls[1].id, "content": "No station", "is_error": True},
        {"type": "text", "text": "So?", "cache_control": {"type": "ephemeral"}},
    ]
    history = [*HELLO, {"role": "assistant", "content": message.content}, {"role": "user", "content": results}]
    assert messages.create(**request | {"messages": history}).content[0].text == "Rain."
    prompt = many.script.prompt
    assert prompt.index("Looking.") < prompt.index("Wet") < prompt.index("Error:\nNo station") < prompt.index("So?")


def test_what_claude_code_sends_around_a_search_for_tools(many, messages):
    many.script.say(call("weather", city="Oslo"))
    found = {
        "type": "tool_result",
        "tool_use_id": "a",
        "content": [{"type": "tool_reference", "tool_name": "weather"}] * 2,
    }
    history = [
        *HELLO,
        {"role": "system", "content": "Today is Monday."},
        {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "search", "input": {}}]},
        {"role": "user", "content": [found]},
    ]
    tools = [{"name": "search", "input_schema": {"type": "object"}}, WEATHER | {"defer_loading": True}]
    [use] = messages.create(**USUAL | {"messages": history, "tools": tools}).content
    assert (use.name, use.input) == ("weather", {"city": "Oslo"})
    before, _, after = many.script.prompt.partition("Monday")
    assert (before.count("Lima"), after.count("Lima")) == (0, 1)
    with pytest.raises(anthropic.BadRequestError, match="every tool has defer_loading"):
        messages.create(tools=tools[1:], **USUAL)


def test_why_a_message_ends(many, messages):
    many.script.say("one two three", "one two three", call("weather", city="Oslo"))
    stopped = messages.create(stop_sequences=["four", " t", "two"], **USUAL)
    assert (stopped.content[0].text, stopped.stop_reason, stopped.stop_sequence) == ("one", "stop_sequence", " t")
    assert messages.create(**USUAL | {"max_tokens": 2}).stop_reason == "max_tokens"
    cut = messages.create(tools=[WEATHER], **USUAL | {"max_tokens": 55})
    assert (cut.stop_reason, cut.content[-1].input) == ("max_tokens", {})


def test_a_final_message_of_the_assistant_is_continued(many, messages):
    many.script.say("ue")
    history = [*HELLO, {"role": "assistant", "content": "It is bl"}]
    assert messages.create(**USUAL | {"messages": history}).content[0].text == "ue"
    assert many.script.prompt.endswith("assistant: It is bl")


def test_structured_output_and_forced_calls(messages):
    class Verdict(pydantic.BaseModel):
        right: bool

    assert isinstance(messages.parse(output_format=Verdict, **USUAL).parsed_output, Verdict)
    forced = messages.create(tools=[WEATHER], tool_choice={"type": "tool", "name": "weather"}, **USUAL)
    assert forced.content[-1].input["city"] in ("Oslo", "Lima")


def test_keys_models_and_errors(many, messages):
    assert [model.id for model in client_of(many, auth_token="other").models.list()][:2] == ["chat", "embedder"]
    with pytest.raises(anthropic.AuthenticationError) as raised:
        client_of(many, api_key="wrong").messages.create(**USUAL)
    assert raised.value.body["error"]["type"] == "authentication_error"
    with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
        messages.create(**USUAL | {"model": "claude"})
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        messages.create(system="1," * 5000, stream=True, **USUAL)
