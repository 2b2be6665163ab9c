"""`tokenmill bench serve`. Its arithmetic is checked on made-up times, and a real server gives only the counts."""

import json
import socket
import subprocess
import sys

import pytest

from tokenmill.bench.serve import Load, Stream, measure, read_stream, summarize

pytestmark = pytest.mark.xdist_group("server")

SMALL = Load(clients=1, requests=1, prompt_tokens=4, shared_prefix=0, max_tokens=1, ignore_eos=True)


def bench(url, options):
    command = [sys.executable, "-m", "tokenmill", "bench", "serve", "--url", url, *options.split()]
    return subprocess.run(command, capture_output=True, text=True, timeout=300)


def events(*bodies):
    return [(float(second), f"data: {json.dumps(body)}\n".encode()) for second, body in enumerate(bodies, 1)]


def piece(text, reason=None):
    return {"choices": [{"text": text, "finish_reason": reason}]}


def test_the_report_agrees_with_the_server(server, checkpoint):
    server.wait_until_idle()
    before = server.metric("tokenmill_generated_tokens_total")
    done = bench(server.url, "--clients 3 --requests 7 --prompt-tokens 20 --max-tokens 5 --json")
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert server.metric("tokenmill_generated_tokens_total") - before == (1 + 7) * 5
    assert (report["model"], report["url"]) == (str(checkpoint), f"{server.url}/v1")
    assert report["output_tokens_per_second"] * report["seconds"] == pytest.approx(7 * 5)
    assert report["seconds_to_first_token"].keys() == report["seconds_per_token"].keys() == {"median", "p99"}


def test_the_table(server):
    done = bench(f"{server.url}/v1/", "--model mine --clients 2 --prompt-tokens 4 --max-tokens 3")
    assert done.stdout.startswith(f"mine at {server.url}/v1: 8 requests, 2 at a time"), done.stderr
    assert [line[:20].strip() for line in done.stdout.splitlines()[-2:]] == ["to the first token", "per later token"]


def test_only_a_shared_prefix_is_found_in_the_cache(server):
    def share(prefix):
        report = measure(server.url, None, None, SMALL._replace(requests=3, prompt_tokens=100, shared_prefix=prefix))
        return report["mean_cached_tokens"] / report["mean_prompt_tokens"]

    assert share(0) < 0.1
    assert 0.6 < share(80) < 0.95


def test_a_stream_is_timed_from_its_first_text_to_its_end():
    usage = {"choices": [], "usage": {"prompt_tokens": 9, "completion_tokens": 5}}
    lines = [(0.0, b": keep-alive\n"), *events(piece(""), piece("a"), piece("b c"), piece("", "length"), usage)]
    assert read_stream([*lines, (9.0, b"data: [DONE]\n")]) == Stream(2, 4, 9, None, 5)


def test_the_summary():
    report = summarize([Stream(i, 3 * i, 10, 4, 3) for i in range(1, 201)], seconds=50)
    assert (report["output_tokens_per_second"], report["requests_per_second"]) == (12, 4)
    assert report["seconds_to_first_token"] == report["seconds_per_token"] == {"median": 100.5, "p99": 198}
    single = summarize([Stream(1, 1, 10, None, 1)], seconds=1)
    assert (single["seconds_per_token"], single["mean_cached_tokens"]) == (None, None)


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (events(piece("a"), {"error": {"message": "shutting down"}}), "mid-stream.*shutting down"),
        (events(piece("a")), "finish reason"),
        (events(piece("a", "stop")), "usage"),
        (events([1]), "JSON objects"),
        ([(1.0, b"<html>")], "a whole stream"),
    ],
)
def test_a_broken_stream_is_an_error(lines, message):
    with pytest.raises(ValueError, match=message):
        read_stream(lines)


def test_refusals_are_clear(server):
    for url, load, message in [
        (server.url.removeprefix("http://"), SMALL, "--url must have the form"),
        (f"{server.url}/v2", SMALL, "/v2/models answered with status 404"),
        (server.url, SMALL._replace(prompt_tokens=2000), "status 400.*context length"),
        (server.url, SMALL._replace(shared_prefix=5), "--shared-prefix"),
        (server.url, SMALL._replace(clients=2), "--requests"),
    ]:
        with pytest.raises(ValueError, match=message):
            measure(url, None, None, load)


def test_a_server_that_is_not_listening_is_one_line_of_error():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        done = bench(f"http://127.0.0.1:{closed.getsockname()[1]}", "")
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1)
    assert done.stderr.startswith("Error: no complete answer from http://127.0.0.1:")
