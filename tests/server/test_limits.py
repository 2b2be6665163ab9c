"""Past a limit comes a refusal that names it. Below it, a reply is written only as fast as it is read."""

import contextlib
import http.client
import json
import re
import socket
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tokenmill import SamplingParams, limits
from tokenmill.chat import check_json_size
from tokenmill.server.errors import ApiError
from tokenmill.server.json_text import json_pieces
from tokenmill.server.served_model import within_reply_limit
from tokenmill.server.waiting_room import WaitingRoom

from ..docs import text_of
from .process import CHAT, COMPLETIONS, HELLO, serving, wait_until

pytestmark = pytest.mark.xdist_group("server")


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


def call_with(arguments):
    return {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}


def completing(**fields):
    return {"prompt": "a"} | fields


TOO_LONG = "prompt is too long: .* this model's maximum context length is"
# Bodies are made only when they are needed.
PAST_A_LIMIT = {
    "text": (COMPLETIONS, lambda: {"prompt": "1,2,3," * 1_300_000}, TOO_LONG),
    "message": (CHAT, lambda: {"messages": [{"role": "user", "content": "1,2,3," * 1_300_000}]}, TOO_LONG),
    "ids": (COMPLETIONS, lambda: {"prompt": [5] * 100_000, "echo": True}, TOO_LONG),
    "items": (COMPLETIONS, lambda: {"prompt": [5] * 2_000_000}, "1500000 items"),
    "nodes": (CHAT, lambda: {"messages": [{"role": "user", "content": ""}] * 240_000}, "262144 objects"),
    "bad biases": (COMPLETIONS, lambda: completing(logit_bias={f"x{n}": 1 for n in range(500_000)}), "262144 objects"),
    "biases": (COMPLETIONS, lambda: completing(logit_bias=dict.fromkeys(range(70_000), 1)), "logit_bias"),
    "depth": (COMPLETIONS, lambda: completing(label=nested(limits.JSON_DEPTH)), "128 deep"),
    "schema as text": (COMPLETIONS, lambda: completing(guided_json=json.dumps({"a": [[]] * 300_000})), "262144"),
    "arguments": (CHAT, lambda: {"messages": [*HELLO, call_with(json.dumps([[]] * 300_000))]}, "262144"),
    "argument items": (CHAT, lambda: {"messages": [*HELLO, call_with(json.dumps([1] * 1_900_000))]}, "1500000"),
    "messages": (CHAT, lambda: {"messages": HELLO * (limits.MESSAGES + 1)}, "16384"),
    "tools": (CHAT, lambda: {"messages": HELLO, "tools": [{"function": {"name": "f"}}] * 1025}, "1024"),
    "choices": (COMPLETIONS, lambda: completing(guided_choice=list(map(str, range(100_000)))), "65536"),
    "constraint": (COMPLETIONS, lambda: completing(grammar="a" * (limits.CONSTRAINT_BYTES + 1)), "4194304"),
    "salt": (COMPLETIONS, lambda: completing(cache_salt="a" * 1025), "cache_salt"),
    "reply": (COMPLETIONS, lambda: {"prompt": [[5] * 900] * 4, "n": 128, "echo": True, "logprobs": 20}, "4194304"),
    "tokenize": ("/tokenize", lambda: {"prompt": "1,2,3," * 1_300_000}, "262144"),
    "detokenize": ("/detokenize", lambda: {"tokens": [5] * 300_000}, "262144"),
}


def peak_memory(server):
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{server.process.pid}/status").read_text())[1])


def reset_peak_memory(server):
    Path(f"/proc/{server.process.pid}/clear_refs").write_text("5")
    return peak_memory(server)


@pytest.mark.parametrize("kind", PAST_A_LIMIT)
def test_a_request_past_a_limit_is_refused_at_little_cost(server, kind):
    path, make, pattern = PAST_A_LIMIT[kind]
    before = reset_peak_memory(server)
    response = server.http.post(path, json=make())
    assert response.status_code == 400
    assert re.search(pattern, response.json()["error"]["message"])
    assert peak_memory(server) - before < 100e6


def test_a_large_reply_is_not_held_in_memory(server):
    before = reset_peak_memory(server)
    body = {"prompt": [5] * 1000, "n": 24, "echo": True, "logprobs": 20, "max_tokens": 1}
    choices = server.http.post(COMPLETIONS, json=body).json()["choices"]
    assert [len(choice["logprobs"]["top_logprobs"]) for choice in choices] == [1001] * 24
    assert peak_memory(server) - before < 25e6


def test_a_stream_that_is_not_read_pauses_while_others_run_and_then_goes_on(server):
    def generated():
        return server.metric("tokenmill_generated_tokens_total")

    def is_at_rest():
        seen = generated()
        assert server.http.post(COMPLETIONS, json=completing(max_tokens=5, ignore_eos=True)).status_code == 200
        return generated() == seen + 5

    body = completing(n=64, max_tokens=300, logprobs=20, ignore_eos=True, stream=True)
    before = generated()
    with contextlib.closing(http.client.HTTPConnection(server.url.removeprefix("http://"), timeout=120)) as connection:
        connection.connect()
        connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)
        connection.request("POST", COMPLETIONS, json.dumps(body))
        response = connection.getresponse()
        wait_until(is_at_rest)
        assert generated() - before < 64 * 300 / 2
        assert response.read().count(b'"finish_reason":"length"') == 64


SHORT_TIMES = """
from tokenmill import cli, limits
limits.HEADER_SECONDS = limits.BODY_SECONDS = limits.UNREAD_SECONDS = 1
limits.CONNECTIONS, limits.REPLY_VALUES, limits.PROMPT_TOKENS = 8, 1 << 21, 5000
cli.main()
"""


def test_connections_are_bounded_in_time_and_number(checkpoint):
    with serving(checkpoint, program=["-c", SHORT_TIMES]) as server, contextlib.ExitStack() as stack:

        def sending(data):
            address = "127.0.0.1", int(server.url.rpartition(":")[2])
            connection = stack.enter_context(socket.create_connection(address, timeout=120))
            connection.sendall(data)
            return connection

        def post(body, size=None):
            return b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n%s" % (
                size or len(body),
                body,
            )

        unread = completing(n=64, max_tokens=1000, logprobs=20, ignore_eos=True, stream=True)
        silent, half_header, half_body = sending(b""), sending(b"POST /"), sending(post(b"{", 2))
        sending(post(json.dumps(unread).encode()))
        assert (silent.recv(1), half_header.recv(1), half_body.recv(12)) == (b"", b"", b"HTTP/1.1 408")
        wait_until(lambda: server.metric("tokenmill_sequences_ended_total", reason="cancelled") == 64)
        server.wait_until_idle()
        assert "5000 prompt tokens" in server.http.post(COMPLETIONS, json={"prompt": [5] * 100, "n": 51}).text

        held = [sending(post(b"{", 2)) for _ in range(9)]
        with contextlib.suppress(ConnectionResetError):
            assert held[-1].recv(1) == b""
        assert "Traceback" not in server.log


def test_output_without_a_limit_ends_where_the_reply_would_be_too_large(monkeypatch):
    monkeypatch.setattr(limits, "REPLY_VALUES", 1000)
    params = SamplingParams(n=5, logprobs=True, top_logprobs=3)
    assert within_reply_limit(params, [[5] * 10], 4096).max_tokens == 50
    assert within_reply_limit(params, [[5] * 10], 60).max_tokens is None


def test_no_request_or_client_fills_the_queue_for_others():
    room = WaitingRoom(max_sequences=4, max_queue=6)
    assert [room.grow(b"greedy", 0, wanted) for wanted in (10, 10, 2)] == [4, 4, 2]
    with pytest.raises(ApiError, match="queue is full"):
        room.grow(b"greedy", 0, 1)
    assert [room.grow(client, 0, 4) for client in (b"a", b"b")] == [4, 4]
    with pytest.raises(ApiError, match="queue is full"):
        room.grow(b"c", 0, 4)
    room.release(b"a", 4)
    assert room.grow(b"c", 0, 4) == 4


_TEXT = st.text('"\\[]{},a', max_size=4)
_JSON = st.recursive(
    st.integers() | _TEXT, lambda inner: st.lists(inner) | st.dictionaries(_TEXT, inner), max_leaves=20
)


def nodes_and_depth(value):
    if not isinstance(value, list | dict):
        return isinstance(value, str), 0
    inner = [nodes_and_depth(item) for item in ([*value, *value.values()] if isinstance(value, dict) else value)]
    return 1 + sum(nodes for nodes, _ in inner), 1 + max((depth for _, depth in inner), default=0)


@given(_JSON)
def test_json_is_measured_exactly_whatever_its_strings_hold(value):
    text = json.dumps(value).encode()
    for name, size in zip(("JSON_NODES", "JSON_DEPTH"), nodes_and_depth(value), strict=True):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(limits, name, size)
            check_json_size(text)
            patch.setattr(limits, name, size - 1)
            with pytest.raises(ValueError, match="more than"):
                check_json_size(text)


@given(_JSON)
def test_json_in_pieces_is_the_same_json(value):
    def lazy(part):
        if isinstance(part, dict):
            return {key: lazy(item) for key, item in part.items()}
        return map(lazy, part) if isinstance(part, list) else part

    assert json.loads("".join(json_pieces([lazy(value)]))) == [value]


def test_the_manual_lists_every_limit_with_its_value():
    listed = {}
    for number, unit, name in re.findall(r"\| ([\d,]+) ?(\w*) \|[^\n]*\| `([A-Z_]+)` \|\n", text_of("docs/limits.md")):
        listed[name] = int(number.replace(",", "")) << {"KiB": 10, "MiB": 20, "GiB": 30}.get(unit, 0)
    assert listed == {name: value for name, value in vars(limits).items() if name.isupper()}
