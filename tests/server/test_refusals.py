"""Bad requests get a 4xx in OpenAI's form, before any event."""

import openai
import pytest

from ..engine.tiny import VOCABULARY
from .process import CHAT, COMPLETIONS, HELLO

pytestmark = pytest.mark.xdist_group("server")

TOOL = {"type": "function", "function": {"name": "f"}}
BAD_ANYWHERE = [
    ({"logit_bias": {VOCABULARY: 1}}, "logit_bias"),
    ({"logit_bias": {"x": 1}}, "logit_bias"),
    ({"stop_token_ids": [10**30]}, "stop_token_ids"),
    ({"repetition_penalty": 0}, "repetition_penalty"),
    ({"temperature": -1}, "temperature"),
    ({"temperature": "hot"}, "temperature"),
    ({"max_tokens": -2}, "max_tokens"),
    ({"n": 0}, "n"),
    ({"seed": 2**70}, "seed"),
    ({"stop": [""]}, "stop"),
    ({"best_of": 3}, "best_of"),
    ({"use_beam_search": True}, "use_beam_search"),
    ({"guided_regex": "("}, "regex"),
    ({"guided_choice": []}, "choice"),
    ({"grammar": "root ::= ("}, "grammar"),
    ({"guided_regex": "a", "guided_choice": ["a"]}, "only one"),
    ({"structured_outputs": {"structural_tag": "x"}}, "structural_tag"),
    ({"response_format": {"type": "json_schema"}}, "schema"),
    ({"guided_json": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
]
BAD_COMPLETIONS = [
    ({"prompt": []}, "empty"),
    ({"prompt": "", "add_special_tokens": False}, "empty"),
    ({"prompt": None}, "prompt"),
    ({"prompt": [1.5]}, "prompt"),
    ({"prompt": [[5], [-1]], "echo": True}, "-1"),
    ({"prompt": [VOCABULARY]}, str(VOCABULARY)),
    ({"prompt": [5] * 1024}, "context length"),
    ({"prompt": ["a"] * 100, "n": 100}, "sequences"),
    ({"logprobs": 10**9}, "logprobs"),
    ({"suffix": "end"}, "suffix"),
    ({"tool_choice": "required"}, "tool_choice"),
]
BAD_CHATS = [
    ({"messages": []}, "messages"),
    ({"messages": [{"role": "user"}]}, "content"),
    ({"messages": [{"role": "wizard", "content": "a"}]}, "messages.0.role"),
    ({"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]}, "image_url.url"),
    ({"messages": [{"role": "user", "content": "a " * 2000}]}, "context length"),
    ({"logprobs": True, "top_logprobs": 10**9}, "top_logprobs"),
    ({"top_logprobs": 2}, "logprobs"),
    ({"tool_choice": "required"}, "tool_choice"),
    ({"tools": [TOOL], "tool_choice": {"type": "function", "function": {"name": "g"}}}, "tool_choice"),
    ({"tool_choice": {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [TOOL]}}}, "not in tools"),
    ({"tools": [{"type": "custom", "custom": {"name": "f"}}]}, "tools.0.type"),
    ({"tools": [TOOL, TOOL]}, "same name"),
    ({"tools": [TOOL], "guided_regex": "a"}, "regex"),
    ({"functions": [{"name": "f"}]}, "functions"),
    ({"modalities": ["audio"]}, "modalities"),
]
BAD = [(COMPLETIONS, {"prompt": "a"} | fields, word) for fields, word in BAD_ANYWHERE + BAD_COMPLETIONS]
BAD += [(CHAT, {"messages": HELLO} | fields, word) for fields, word in BAD_ANYWHERE + BAD_CHATS]
MALFORMED = [b"", b"{", b"[]", b"null", b"\xff", b"[" * 9999, rb'{"prompt": "\ud800"}', b'{"prompt": [NaN]}']


@pytest.mark.parametrize(("path", "body", "word"), BAD)
def test_a_bad_field_is_named(server, path, body, word):
    for stream in (False, True):
        response = server.http.post(path, json=body | {"stream": stream})
        assert response.status_code == 400
        error = response.json()["error"]
        assert (error.keys(), error["type"]) == ({"message", "type", "param", "code"}, "invalid_request_error")
        assert word in error["message"]


@pytest.mark.parametrize("body", MALFORMED, ids=range(len(MALFORMED)))
def test_a_malformed_body(server, body):
    for path in (CHAT, COMPLETIONS, "/tokenize", "/detokenize"):
        response = server.http.post(path, content=body)
        assert (response.status_code, response.json()["error"]["type"]) == (400, "invalid_request_error")


@pytest.mark.parametrize("number", ["NaN", "Infinity", "1e999"])
def test_a_number_must_be_finite(server, number):
    response = server.http.post(COMPLETIONS, content=f'{{"prompt": "a", "top_p": {number}}}')
    assert (response.status_code, response.json()["error"]["param"]) == (400, "top_p")


def test_the_client_raises_its_own_classes(server):
    with pytest.raises(openai.BadRequestError) as caught:
        server.client.completions.create(model="any", prompt=[5] * 2000, stream=True)
    assert (caught.value.code, caught.value.param) == ("context_length_exceeded", "prompt")
    with pytest.raises(openai.NotFoundError, match="Not Found"):
        server.client.moderations.create(model="any", input="a")


def test_neutral_values_and_unknown_fields_pass(server):
    neutral = {"best_of": 1, "suffix": None, "use_beam_search": False, "length_penalty": 1.0, "stop": None, "n": None}
    assert server.http.post(COMPLETIONS, json={"prompt": "a", "user": "me", "novel": 1} | neutral).status_code == 200


@pytest.mark.parametrize(
    "hint",
    [
        {"verbosity": "low"},
        {"store": True},
        {"prediction": {"type": "content", "content": "a"}},
        {"priority": 5},
        {"service_tier": "flex"},
        {"reasoning_effort": "high"},
    ],
    ids=str,
)
def test_a_hint_is_accepted_and_changes_nothing(server, hint):
    body = {"messages": HELLO, "max_tokens": 5, "seed": 1}
    assert (
        server.http.post(CHAT, json=body | hint).json()["choices"]
        == server.http.post(CHAT, json=body).json()["choices"]
    )
