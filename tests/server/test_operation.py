"""Keys, limits, hang-ups, health and shutdown. The engine is held at a gate, so that nothing depends on timing."""

import contextlib
import http.client
import json
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest

from tokenmill.bench.serve import Load, measure
from tokenmill.checkpoints import Tokenizer
from tokenmill.server import Settings, bind

from .process import COMPLETIONS, serving, wait_until

pytestmark = pytest.mark.xdist_group("operation")

KEY = {"Authorization": "Bearer secret"}


def gated(checkpoint, gate, *options, **variables):
    return serving(checkpoint, *options, program=[Path(__file__).with_name("gated.py")], GATE=str(gate), **variables)


@contextlib.contextmanager
def holding(gate):
    """Yields a function that waits for the server to arrive at the gate."""
    gate.mkdir(exist_ok=True)
    (gate / "held").unlink(missing_ok=True)
    (gate / "hold").touch()
    try:
        yield lambda: wait_until((gate / "held").exists)
    finally:
        (gate / "hold").unlink()


def complete(server, model="tiny", **fields):
    return server.client.completions.create(model=model, prompt="a", extra_body={"ignore_eos": True}, **fields)


def connect(server):
    return http.client.HTTPConnection(server.url.removeprefix("http://"), timeout=120)


@pytest.fixture(scope="module")
def gate(tmp_path_factory):
    return tmp_path_factory.mktemp("gate")


@pytest.fixture(scope="module")
def guarded(checkpoint, gate):
    limits = ("--max-sequences", 2, "--max-queue", 1, "--max-body-bytes", 1000, "--no-prefix-cache")
    names = "--served-model-name", "tiny", "--allow-origin", "https://example.com/"
    with gated(checkpoint, gate, *names, *limits, TOKENMILL_API_KEY="secret") as running:
        yield running
        assert "Traceback" not in running.log


def test_the_key_guards_all_but_health_and_metrics(guarded):
    with guarded.client_with("wrong") as client, pytest.raises(openai.AuthenticationError) as caught:
        client.models.list()
    assert caught.value.code == "invalid_api_key"
    assert [guarded.http.post(path).status_code for path in (COMPLETIONS, "/tokenize")] == [401, 401]
    assert guarded.http.get("/v1/models", headers={"Authorization": b"Bearer \xff"}).status_code == 401
    assert [guarded.http.get(path).status_code for path in ("/health", "/metrics")] == [200, 200]


def test_an_allowed_page_gets_what_a_browser_needs(guarded):
    origin = {"Origin": "https://example.com"}
    asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
    preflight = guarded.http.options(COMPLETIONS, headers=origin | asking)
    answer = guarded.http.post(COMPLETIONS, json={"prompt": "a", "max_tokens": 1}, headers=origin | KEY)
    for response in (preflight, answer):
        assert (response.status_code, response.headers["access-control-allow-origin"]) == (200, origin["Origin"])


def test_a_served_name_must_match(guarded):
    assert complete(guarded).model == "tiny"
    with pytest.raises(openai.NotFoundError) as caught:
        complete(guarded, model="other")
    assert caught.value.code == "model_not_found"


@pytest.mark.parametrize("declared", [True, False])
def test_a_large_body_gets_413(guarded, declared):
    def post(size):
        body = b'{"prompt": "a"}'.ljust(size)
        return guarded.http.post(COMPLETIONS, content=body if declared else iter([body[:600], body[600:]]), headers=KEY)

    assert [post(size).status_code for size in (1001, 1000, 100_000)] == [413, 200, 413]


def test_a_full_queue_gets_429_and_health_still_answers(guarded, gate):
    with holding(gate) as reached:
        stream = complete(guarded, n=3, stream=True)  # of which two could run at once
        reached()
        queued = complete(guarded, stream=True)
        with pytest.raises(openai.RateLimitError) as caught:
            complete(guarded)
        assert caught.value.response.headers["retry-after"] == "1"
        assert guarded.http.get("/health").status_code == 200
    assert list(queued)[-1].choices[0].finish_reason == "length"
    assert sum(event.choices[0].finish_reason == "length" for event in stream) == 3
    assert len(complete(guarded, n=3).choices) == 3


@pytest.mark.parametrize("stream", [False, True])
def test_a_hangup_ends_generation_at_the_next_step(guarded, gate, stream):
    def cancelled():
        return guarded.metric("tokenmill_sequences_ended_total", reason="cancelled")

    tokens_before, cancelled_before = guarded.metric("tokenmill_generated_tokens_total"), cancelled()
    with holding(gate) as reached:
        with contextlib.closing(connect(guarded)) as connection:
            body = {"prompt": "a", "max_tokens": 900, "ignore_eos": True, "stream": stream}
            connection.request("POST", COMPLETIONS, json.dumps(body), KEY)
            reached()
        wait_until(lambda: cancelled() == cancelled_before + 1)
    complete(guarded, max_tokens=5)
    guarded.wait_until_idle()
    assert guarded.metric("tokenmill_generated_tokens_total") == tokens_before + 5


def test_health_and_other_requests_are_answered_during_tokenising(guarded, gate):
    with ThreadPoolExecutor(1) as pool:
        with holding(gate / "text") as reached:
            slow = pool.submit(complete, guarded)
            reached()
            assert guarded.http.get("/health").status_code == 200
            assert guarded.http.post(COMPLETIONS, json={"prompt": [5]}, headers=KEY).status_code == 200
            assert not slow.done()
        assert slow.result().usage.completion_tokens == 16


def test_tokenising_a_long_text_releases_the_gil(checkpoint):
    """With no forced switches, this thread gets its turn before the other has ended only if that one gives way."""
    tokenizer, results, usual = Tokenizer(checkpoint), [], sys.getswitchinterval()
    worker = threading.Thread(target=lambda: results.append(tokenizer.encode("a b c " * 100_000)))
    sys.setswitchinterval(600)
    try:
        worker.start()
        assert not results
    finally:
        sys.setswitchinterval(usual)
        worker.join()
    assert len(results[0]) > 300_000


def test_the_benchmark_sends_its_key_and_finds_the_name(guarded):
    load = Load(clients=1, requests=1, prompt_tokens=4, shared_prefix=0, max_tokens=2, ignore_eos=True)
    assert measure(guarded.url, None, "secret", load)["model"] == "tiny"
    with pytest.raises(ValueError, match="status 401"):
        measure(guarded.url, None, None, load)


def test_health_fails_while_the_engine_is_stuck_and_once_it_is_dead(checkpoint, tmp_path):
    with gated(checkpoint, tmp_path, STUCK_SECONDS="0.2") as server:
        with holding(tmp_path):
            stream = complete(server, stream=True)
            wait_until(lambda: server.http.get("/health").status_code == 503)
        assert list(stream)[-1].choices[0].finish_reason == "length"
        assert server.http.get("/health").status_code == 200

        (tmp_path / "break").touch()
        with pytest.raises(openai.APIError, match="the engine has stopped"):
            list(complete(server, stream=True))
        assert server.http.get("/health").status_code == 503
        with pytest.raises(openai.InternalServerError):
            complete(server)
        assert "broken on purpose" in server.log


def refuses_connections(server):
    try:
        with contextlib.closing(connect(server)) as connection:
            connection.connect()
    except ConnectionError:
        return True
    return False


def test_sigterm_lets_requests_finish(checkpoint, tmp_path):
    with gated(checkpoint, tmp_path, "--drain-seconds", 600, "--api-key", "secret", "--api-key", "other") as server:
        with holding(tmp_path):
            stream = complete(server, stream=True)
            server.process.terminate()
            wait_until(lambda: refuses_connections(server))
        assert list(stream)[-1].choices[0].finish_reason == "length"
        assert server.process.wait(120) == 0


def test_a_request_that_outlasts_the_drain_is_told(checkpoint, tmp_path):
    with gated(checkpoint, tmp_path, "--drain-seconds", 0) as server:
        with holding(tmp_path):
            stream = complete(server, stream=True)
            server.process.terminate()
            with pytest.raises(openai.APIError, match="shutting down"):
                list(stream)
        assert server.process.wait(120) == 0


def test_constraints_that_are_slow_to_compile_hold_up_nobody_and_end_with_the_drain(checkpoint):
    slow = {"properties": {f"p{number}": {"pattern": f"^a{{{number}}}$"} for number in range(20_000)}}
    with serving(checkpoint, "--drain-seconds", 0) as server, contextlib.ExitStack() as stack:
        connections = [stack.enter_context(contextlib.closing(connect(server))) for _ in range(8)]
        for connection in connections:
            connection.request("POST", COMPLETIONS, json.dumps({"prompt": "a", "guided_json": slow}))
        answer = server.http.post(COMPLETIONS, json={"prompt": "a", "guided_choice": ["yes"]})
        assert answer.json()["choices"][0]["text"] == "yes"
        server.process.terminate()
        assert connections[-1].getresponse().status == 503
        assert server.process.wait(120) == 0


def test_a_port_in_use_is_a_clear_error():
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(OSError, match="cannot listen on"):
        bind(*taken.getsockname())


@pytest.mark.parametrize(
    ("fault", "message"),
    [({"api_keys": [""]}, "API key is empty"), ({"drain_seconds": float("inf")}, "--drain-seconds")],
)
def test_bad_settings_are_refused(fault, message):
    with pytest.raises(ValueError, match=message):
        Settings(max_sequences=1, max_queue=0, **fault)
