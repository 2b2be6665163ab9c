"""Each API refuses in its own form, and names what is wrong."""

import pytest

from tokenmill import limits

from .process import HELLO
from .test_refusals import MALFORMED

pytestmark = pytest.mark.xdist_group("many")

RESPONSES, MESSAGES, EMBEDDINGS = "/v1/responses", "/v1/messages", "/v1/embeddings"
ROUTES = {
    RESPONSES: {"input": "a"},
    MESSAGES: {"messages": HELLO, "max_tokens": 1},
    f"{MESSAGES}/count_tokens": {"messages": HELLO},
    EMBEDDINGS: {"input": "a"},
    "/v1/rerank": {"query": "a", "documents": ["b"]},
    "/api/chat": {"messages": HELLO},
    "/api/generate": {"prompt": "a"},
    "/api/embed": {"input": "a"},
}
_CUSTOM = {"type": "custom", "name": "a"}
_HUGE = "1,2,3," * 50_000
BAD = [
    (path, ROUTES[path] | fields, word)
    for path, fields, word in [
        (RESPONSES, {"background": True}, "background"),
        (RESPONSES, {"truncation": "auto"}, "truncation"),
        (RESPONSES, {"tools": [{"type": "web_search"}]}, "does not search the web"),
        (RESPONSES, {"tools": [{"type": "file_search"}]}, "file_search"),
        (RESPONSES, {"tools": [{"type": "namespace", "name": "a" * 128, "tools": [_CUSTOM]}]}, "its namespace"),
        (RESPONSES, {"include": ["message.output_text.logprobs"]}, "include"),
        (RESPONSES, {"input": [{"id": "msg_0_0"}]}, "not stored"),
        (RESPONSES, {"input": [{"role": "user", "content": [{"type": "input_file"}]}]}, "input_file"),
        (RESPONSES, {"input": []}, "at least one message"),
        (RESPONSES, {"input": _HUGE}, "too long"),
        (RESPONSES, {"text": {"format": {"type": "json_schema"}}}, "needs a schema"),
        (RESPONSES, {"temperature": -1}, "temperature"),
        (MESSAGES, {"max_tokens": None}, "max_tokens"),
        (
            MESSAGES,
            {"tools": [{"type": "web_search_20250305", "name": "web_search", "input_schema": {}}]},
            "tools.0.type",
        ),
        (MESSAGES, {"tool_choice": {"type": "any"}}, "tool_choice"),
        (MESSAGES, {"mcp_servers": [{}]}, "mcp_servers"),
        (MESSAGES, {"stop_sequences": ["a"] * (limits.STOP_STRINGS + 1)}, "stop_sequences"),
        (MESSAGES, {"messages": HELLO * (limits.MESSAGES + 1)}, "16384"),
        (f"{MESSAGES}/count_tokens", {"system": _HUGE}, "too long"),
        (EMBEDDINGS, {"input": [[1, 2]]}, "check_embedding_ctx_length"),
        (EMBEDDINGS, {"input": _HUGE}, "set truncate"),
        (EMBEDDINGS, {"input": ["a"] * (limits.POOLED_TEXTS + 1)}, "2048"),
        (EMBEDDINGS, {"input": []}, "input"),
        (EMBEDDINGS, {"dimensions": 0}, "dimensions"),
        ("/v1/rerank", {"documents": ["b", _HUGE]}, "document 1"),
        ("/v1/rerank", {"documents": [{"image": "x"}]}, "documents"),
        ("/v1/rerank", {"max_tokens_per_doc": 9}, "max_tokens_per_doc"),
        ("/api/chat", {"options": {"mirostat": 2}}, "mirostat"),
        ("/api/chat", {"options": {"repeat_last_n": 64, "repeat_penalty": 1.1}}, "repeat_last_n"),
        ("/api/chat", {"format": "yaml"}, "format"),
        ("/api/chat", {"tools": [{"function": {"name": "a b"}}]}, "name"),
        ("/api/chat", {"messages": [], "keep_alive": 0}, "unloaded only"),
        ("/api/generate", {"template": "{{ .Prompt }}"}, "template"),
        ("/api/generate", {"raw": True, "system": "a"}, "raw"),
        ("/api/generate", {"context": [10**6]}, "token id"),
        ("/api/generate", {"context": [5] * 100_000}, "too long"),
        ("/api/embed", {"input": [1]}, "input"),
    ]
]


def message_in(path, response):
    body = response.json()
    assert (body.get("type") == "error") == path.startswith((MESSAGES, RESPONSES)) or response.status_code == 401
    return body["error"] if path.startswith("/api") else body["error"]["message"]


@pytest.mark.parametrize(("path", "body", "word"), BAD, ids=[f"{path} {word}" for path, _, word in BAD])
def test_a_bad_request_is_refused_before_any_event(many, path, body, word):
    response = many.http.post(path, json=body | {"stream": True})
    assert response.status_code == 400
    assert word in message_in(path, response)


@pytest.mark.parametrize("path", ROUTES)
def test_every_route_is_guarded_and_bounded(many, path):
    for raw in MALFORMED:
        assert many.http.post(path, content=raw).status_code in (200, 400), raw[:80]
    response = many.http.post(path, json=ROUTES[path], headers={"Authorization": ""})
    assert (response.status_code, "API key" in message_in(path, response)) == (401, True)
    assert many.http.post(path, content=b" " * (limits.BODY_BYTES + 1)).status_code == 413


@pytest.mark.parametrize(
    ("path", "cached"),
    [
        (RESPONSES, lambda usage: usage["input_tokens_details"]["cached_tokens"]),
        (MESSAGES, lambda usage: usage["cache_read_input_tokens"]),
    ],
)
def test_a_client_does_not_find_another_s_prompt_in_the_cache(many, path, cached):
    body = ROUTES[path] | dict.fromkeys(("system", "instructions"), f"{path} private " * 5) | {"max_output_tokens": 1}
    keys = [{"x-api-key": key, "Authorization": ""} for key in ("secret", "other", "secret")]
    assert [cached(many.http.post(path, json=body, headers=key).json()["usage"]) > 0 for key in keys] == [
        False,
        False,
        True,
    ]
