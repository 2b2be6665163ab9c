"""Ollama's API, through its own client."""

import json

import numpy as np
import ollama
import pytest

from .process import HELLO
from .test_responses import BUSY, CITY

pytestmark = pytest.mark.xdist_group("many")


@pytest.fixture
def client(many):
    return ollama.Client(many.url, headers={"Authorization": "Bearer secret"}, trust_env=False)


def weather(city: str):
    """Says how the weather is."""


def test_a_default_chat_streamed_and_whole(many, client):
    many.script.say("Hello.", "Hello.", "Hello.")
    whole = client.chat("chat:latest", HELLO)
    *parts, last = client.chat("chat", HELLO, stream=True)
    assert whole.message.content == "".join(part.message.content for part in parts) == "Hello."
    assert (last.done, last.done_reason, last.eval_count) == (True, "stop", 7)
    assert last.total_duration > last.eval_duration > 0
    lines = many.http.post("/api/chat", json={"model": "chat", "messages": HELLO}).text.splitlines()
    assert [json.loads(line)["done"] for line in lines][-2:] == [False, True]  # it streams unless told not to


def test_a_tool_loop_with_thinking(many, client):
    many.script.say(BUSY, BUSY, "Rain.")
    message = client.chat("chat", HELLO, tools=[weather], think=True).message
    assert (message.thinking, message.content) == ("Hm.", "Looking.")
    parts = client.chat("chat", HELLO, tools=[weather], stream=True)
    for calls in (message.tool_calls, [call for part in parts for call in part.message.tool_calls or ()]):
        assert [call.function.arguments for call in calls] == [{"city": "Oslo"}, {"city": "Lima"}]
    results = [{"role": "tool", "tool_name": "weather", "content": text} for text in ("Wet", "Dry")]
    assert client.chat("chat", [*HELLO, message, *results], tools=[weather]).message.content == "Rain."
    assert many.script.prompt.index("Lima") < many.script.prompt.index("Wet") < many.script.prompt.index("Dry")


def test_generate(many, client):
    many.script.say("Blue.", "Yes.", "raw", "mid<fim_prefix>more")
    first = client.generate("chat", "Colour?", system="Be brief")
    assert (first.response, "system: Be brief\nuser: Colour?" in many.script.prompt) == ("Blue.", True)
    client.generate("chat", "Sure?", context=first.context)
    assert many.script.prompt.index("Blue.") < many.script.prompt.index("Sure?")
    assert client.generate("chat", "as it is", raw=True, options={"num_predict": 2}).done_reason == "length"
    assert "user" not in many.script.prompt
    assert client.generate("chat", "a(", suffix=")").response == "mid"
    assert client.generate("chat").done_reason == "load"


def test_options_mean_what_they_do_in_the_other_apis(many, client):
    options = {"seed": 3, "temperature": 0.7, "top_k": 9, "num_predict": 12, "repeat_penalty": 1.2, "num_ctx": 2048}
    fields = {"seed": 3, "temperature": 0.7, "max_tokens": 12, "extra_body": {"top_k": 9, "repeat_penalty": 1.2}}
    expected = many.client.chat.completions.create(model="chat", messages=HELLO, **fields).choices[0].message.content
    assert client.chat("chat", HELLO, options=options).message.content == expected
    answer = client.chat("chat", HELLO, format=CITY | {"additionalProperties": False}, think=False).message.content
    assert json.loads(answer)["city"] in ("Oslo", "Lima")


def test_embeddings_are_cut_unless_the_request_says_otherwise(many, client):
    expected = many.client.embeddings.create(model="embedder", input="a cat").data[0].embedding
    vectors = client.embed("embedder", ["a cat", "long " * 99]).embeddings
    np.testing.assert_allclose(
        [vectors[0], client.embeddings("embedder", "a cat").embedding], [expected] * 2, atol=1e-6
    )
    with pytest.raises(ollama.ResponseError, match="too long"):
        client.embed("embedder", "long " * 99, truncate=False)


def test_models(many, client):
    assert [model.model for model in client.list().models] == ["chat", "embedder", "reranker", "tuned"]
    assert {"chat", "tuned"} <= {model.model for model in client.ps().models}
    shown = client.show("chat")
    assert shown.capabilities == ["completion", "tools", "thinking", "insert"]
    assert shown.modelinfo["llama.context_length"] == 4096
    assert client.show("embedder").capabilities == ["embedding"]
    assert many.http.get("/api/version").json()["version"]
    with pytest.raises(ollama.ResponseError, match="'llama3' does not exist") as raised:
        client.show("llama3")
    assert raised.value.status_code == 404
