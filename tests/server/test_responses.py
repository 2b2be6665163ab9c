"""The Responses API, through OpenAI's own clients."""

import asyncio
import json

import agents
import openai
import pydantic
import pytest

from tokenmill.server.responses.store import ResponseStore, Stored

from .scripted import call

pytestmark = pytest.mark.xdist_group("many")

CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Lima"]}}, "required": ["city"]}
WEATHER = {"type": "function", "name": "weather", "parameters": CITY}
BUSY = f"<think>Hm.</think>Looking.{call('weather', city='Oslo')}{call('weather', city='Lima')}"


def test_a_default_call(many):
    many.script.say("Hello, wörld.")
    response = many.client.responses.create(model="chat", input="Hi", instructions="Be brief")
    assert (response.output_text, response.status) == ("Hello, wörld.", "completed")
    assert response.usage.output_tokens == len("Hello, wörld.".encode()) + 1
    assert "system: Be brief\nuser: Hi\n" in many.script.prompt


def test_a_stream_builds_the_whole_response_with_valid_events(many):
    many.script.say(BUSY, BUSY, BUSY)
    request = {"model": "chat", "input": "Weather?", "tools": [WEATHER]}
    with many.client.responses.stream(**request) as stream:
        events = list(stream)
        streamed = stream.get_final_response()
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert "".join(event.delta for event in events if event.type == "response.output_text.delta") == "Looking."
    for response in (streamed, many.client.responses.create(**request)):
        reasoning, _, *calls = response.output
        assert (reasoning.content[0].text, response.output_text) == ("Hm.", "Looking.")
        assert [json.loads(one.arguments) for one in calls] == [{"city": "Oslo"}, {"city": "Lima"}]
        assert response.usage.output_tokens_details.reasoning_tokens
    strict = pydantic.TypeAdapter(openai.types.responses.ResponseStreamEvent)
    for line in many.http.post("/v1/responses", json=request | {"stream": True}).text.splitlines():
        if line.startswith("data: "):
            strict.validate_json(line.removeprefix("data: "))


def test_three_ways_to_go_on_give_one_prompt(many):
    many.script.say(BUSY, "a", "b", "c")
    create = many.client.responses.create
    question = {"role": "user", "content": "Weather?"}
    first = create(model="chat", input=[question], tools=[WEATHER], instructions="Only once")
    results = [{"type": "function_call_output", "call_id": one.call_id, "output": "Rain"} for one in first.output[2:]]
    prompts = set()
    for request in (
        {"previous_response_id": first.id, "input": results},
        {"input": [question, *first.output, *results]},
        {"input": [question, *({"type": "item_reference", "id": item.id} for item in first.output), *results]},
    ):
        create(model="chat", tools=[WEATHER], **request)
        prompts.add(many.script.prompt)
    [prompt] = prompts
    assert (prompt.count("Rain"), prompt.count("Looking."), "Only once" in prompt) == (2, 1, False)


def test_a_stored_response_is_private_to_its_client(many):
    own, other = many.client.responses, many.client_with("other").responses
    response = own.create(model="chat", input="Hi", max_output_tokens=3)
    assert own.retrieve(response.id) == response
    for refused in (other.retrieve, other.delete):
        with pytest.raises(openai.NotFoundError):
            refused(response.id)
    unstored = own.create(model="chat", input="Hi", max_output_tokens=3, store=False)
    for client, identity in ((other, response.id), (own, unstored.id)):
        with pytest.raises(openai.BadRequestError, match="is not stored"):
            client.create(model="chat", input="More", previous_response_id=identity)
    own.delete(response.id)
    with pytest.raises(openai.NotFoundError):
        own.retrieve(response.id)


def test_a_full_store_takes_from_the_client_that_holds_the_most():
    entry = Stored(b"", b"x" * 1000)
    store = ResponseStore(4 * entry.size)
    store.put(b"quiet", "old", entry)
    for number in range(9):
        store.put(b"busy", str(number), entry)
        store.get(b"busy", "0")
    assert store.get(b"quiet", "old") == entry
    assert [number for number in range(9) if store.get(b"busy", str(number))] == [0, 7, 8]


def test_structured_output_and_forced_calls(many):
    class Verdict(pydantic.BaseModel):
        right: bool

    responses = many.client.responses
    options = {"model": "chat", "input": "So?", "reasoning": {"effort": "none"}, "temperature": 0}
    assert isinstance(responses.parse(text_format=Verdict, **options).output_parsed, Verdict)
    forced = responses.create(tools=[WEATHER], tool_choice={"type": "function", "name": "weather"}, **options)
    assert json.loads(forced.output[-1].arguments)["city"] in ("Oslo", "Lima")


def test_a_custom_tool_takes_free_text(many):
    many.script.say(call("patch", input="a\nb"), "Done")
    options = {"model": "chat", "tools": [{"type": "custom", "name": "patch"}]}
    [item] = many.client.responses.create(input="Go", **options).output
    assert (item.type, item.input) == ("custom_tool_call", "a\nb")
    result = {"type": "custom_tool_call_output", "call_id": item.call_id, "output": "applied"}
    many.client.responses.create(input=[{"role": "user", "content": "Go"}, item, result], **options)
    assert "applied" in many.script.prompt


def test_tools_in_namespaces_as_codex_sends_them(many):
    patch = {"type": "custom", "name": "patch"}
    space = {"type": "namespace", "name": "sky", "description": "What is above.", "tools": [WEATHER, patch]}
    options = {"model": "chat", "tools": [WEATHER, space, {"type": "web_search", "external_web_access": False}]}
    many.script.say(call("sky__weather", city="Oslo") + call("weather", city="Lima") + call("sky__patch", input="a"))
    with many.client.responses.stream(input="Go", **options) as stream:
        first = stream.get_final_response()
    assert [(item.type, item.namespace, item.name) for item in first.output] == [
        ("function_call", "sky", "weather"),
        ("function_call", None, "weather"),
        ("custom_tool_call", "sky", "patch"),
    ]
    assert (many.script.prompt.count("What is above."), "web_search" in many.script.prompt) == (1, False)
    choice = {"type": "function", "name": "weather", "namespace": "sky"}
    again = many.client.responses.create(input="More", previous_response_id=first.id, tool_choice=choice, **options)
    assert '{"name": "sky__weather", "arguments": {"city": "Oslo"}}' in many.script.prompt
    assert (again.output[-1].namespace, again.output[-1].name) == ("sky", "weather")


def test_a_reply_that_is_cut_is_incomplete(many):
    many.script.say("A long reply")
    response = many.client.responses.create(model="chat", input="Hi", max_output_tokens=6)
    assert (response.output_text, response.incomplete_details.reason) == ("A long", "max_output_tokens")
    assert response.status == response.output[0].status == "incomplete"


@pytest.mark.parametrize("streams", [False, True])
def test_a_whole_tool_loop_in_openai_agents(many, streams):
    asked = []

    @agents.function_tool
    def weather(city: str) -> str:
        """Says how the weather is."""
        asked.append(city)
        return f"Sleet in {city}"

    async def run():
        transport = openai.DefaultAsyncHttpxClient(trust_env=False)
        async with openai.AsyncOpenAI(base_url=f"{many.url}/v1", api_key="secret", http_client=transport) as client:
            agents.set_default_openai_client(client, use_for_tracing=False)
            agent = agents.Agent(name="Helper", instructions="Help.", model="chat", tools=[weather])
            if not streams:
                return await agents.Runner.run(agent, "Weather in Oslo?")
            result = agents.Runner.run_streamed(agent, "Weather in Oslo?")
            async for _ in result.stream_events():
                pass
            return result

    agents.set_tracing_disabled(True)
    many.script.say(f"<think>Ask.</think>{call('weather', city='Oslo')}", "Take a coat.")
    assert (asyncio.run(run()).final_output, asked) == ("Take a coat.", ["Oslo"])
    assert "Sleet in Oslo" in many.script.prompt
