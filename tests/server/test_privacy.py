"""Web pages stay out, and one client learns nothing of another's prompts."""

import httpx
import pytest
from starlette.datastructures import Headers

from tokenmill.server import Settings
from tokenmill.server.guards import Guard

from ..engine.tiny import random_ids
from .process import CHAT, COMPLETIONS

pytestmark = pytest.mark.xdist_group("server")

USUAL = {"max_sequences": 1, "max_queue": 0}


@pytest.mark.parametrize(
    "route", [f"POST {CHAT}", f"POST {COMPLETIONS}", "POST /tokenize", "GET /v1/models", "GET /metrics"]
)
@pytest.mark.parametrize(
    ("headers", "option"),
    [
        ({"Origin": "https://example.com"}, "--allow-origin"),
        ({"Origin": "null"}, "--allow-origin"),
        ({"Origin": "http://127.0.0.1:1"}, "--allow-origin"),
        ({"Host": "example.com:8000"}, "--allow-host"),
        ({"Host": "localhost.example.com", "Origin": "http://localhost.example.com"}, "--allow-host"),
    ],
)
def test_a_page_of_another_site_is_refused_by_naming_the_option(server, route, headers, option):
    response = server.http.request(*route.split(), content="{}", headers=headers | {"Content-Type": "text/plain"})
    assert response.status_code == 403
    assert option in response.json()["error"]["message"]


@pytest.mark.parametrize(
    ("settings", "loopback", "headers", "status"),
    [
        ({}, True, {"host": "localhost:8000", "origin": "http://localhost:8000"}, None),
        ({}, True, {"host": "host.docker.internal:8000"}, None),
        ({}, True, {"host": "[::1]:8000"}, None),
        ({}, False, {"host": "llm.example"}, None),
        ({}, False, {"host": "example.com", "origin": "http://example.com"}, 403),  # DNS rebinding
        ({"allowed_hosts": ["LLM.example"]}, True, {"host": "llm.example", "origin": "https://llm.example"}, None),
        ({"allowed_hosts": ["*"]}, True, {"host": "llm.example"}, None),
        ({"allowed_origins": ["*"]}, True, {"origin": "app://obsidian.md"}, None),
        (
            {"api_keys": ["a", "b"]},
            True,
            {"host": "x.com", "origin": "http://y.com", "authorization": "bearer b"},
            None,
        ),
        ({"api_keys": ["a", "b"]}, True, {"authorization": "Bearer c"}, 401),
    ],
)
def test_who_passes(settings, loopback, headers, status):
    refusal = Guard(None, Settings(**USUAL | settings), loopback, None)._refusal(CHAT, Headers(headers))
    assert (refusal and refusal.status) == status


@pytest.mark.parametrize("setting", [{"allowed_origins": ["example.com"]}, {"allowed_hosts": ["http://a.b:80"]}])
def test_an_option_that_could_match_nothing_is_refused(setting):
    with pytest.raises(ValueError, match="--allow-"):
        Settings(**USUAL | setting)


def test_pages_are_shared_only_under_one_token_address_and_salt(server):
    def cached(token="mine", address="127.0.0.1", **fields):
        with httpx.Client(transport=httpx.HTTPTransport(local_address=address), trust_env=False, timeout=120) as client:
            body = {"prompt": random_ids(40, 901), "max_tokens": 1} | fields
            response = client.post(server.url + COMPLETIONS, json=body, headers={"Authorization": f"Bearer {token}"})
        return response.json()["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert [cached(), cached()] == [0, 32]
    assert [cached(token="theirs"), cached(address="127.0.0.2"), cached(cache_salt="s")] == [0, 0, 0]
    assert cached(cache_salt="s") == 32
