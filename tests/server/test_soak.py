"""A thousand mixed requests, on a cache small enough to preempt."""

import contextlib
import http.client
import json
import random
from concurrent.futures import ThreadPoolExecutor

from ..engine.tiny import VOCABULARY
from .process import CHAT, COMPLETIONS, serving
from .test_refusals import BAD, MALFORMED, TOOL

WITNESS = {"prompt": "the same every time", "max_tokens": 40, "seed": 1, "logprobs": 1, "ignore_eos": True}
EXTRAS = [
    {},
    {"n": 3},
    {"stop": ["a", "b c"]},
    {"temperature": 0, "repetition_penalty": 1.3},
    {"logit_bias": {"9": 5}, "min_tokens": 1},
    {"logprobs": 1},
    {"guided_regex": "[a-z ]{5,40}"},
    {"response_format": {"type": "json_object"}},
]


def draw_request(rng):
    body = {"max_tokens": rng.randint(1, 60), "seed": rng.getrandbits(32), "stream": rng.random() < 0.5}
    if rng.random() < 0.5:
        shared = [rng.randrange(3, 6)] * rng.choice([1, 70])
        prompt = shared + rng.choices(range(VOCABULARY), k=rng.randrange(80))
        return COMPLETIONS, body | rng.choice(EXTRAS) | {"prompt": prompt, "echo": rng.random() < 0.3}
    extra = {"tools": [TOOL], "tool_choice": "required"} if rng.random() < 0.1 else rng.choice(EXTRAS)
    return CHAT, body | extra | {"messages": [{"role": "user", "content": "word " * rng.randrange(12)}]}


def hang_up(server, rng):
    """In the middle of the body, right after it, or after the first of the answer."""
    path, body = draw_request(rng)
    raw, moment = json.dumps(body | {"max_tokens": 300}).encode(), rng.randrange(3)
    with contextlib.closing(http.client.HTTPConnection(server.url.removeprefix("http://"), timeout=120)) as connection:
        connection.request("POST", path, raw if moment else raw[:10], {"Content-Length": len(raw)})
        if moment == 2:
            with connection.getresponse() as response:
                assert (response.status, bool(response.read(1))) == (200, True)


def act(server, witnessed, seed):
    rng = random.Random(seed)
    match rng.choices(["good", "witness", "hang up", "bad", "malformed"], [55, 10, 15, 12, 8])[0]:
        case "good":
            path, body = draw_request(rng)
            response = server.http.post(path, json=body)
            assert response.status_code == 200, response.text
            assert '{"error":' not in response.text
            assert response.text.endswith("data: [DONE]\n\n" if body["stream"] else "}")
        case "witness":
            assert server.http.post(COMPLETIONS, json=WITNESS).json()["choices"] == witnessed
        case "hang up":
            hang_up(server, rng)
        case "bad":
            path, body, _ = rng.choice(BAD)
            assert server.http.post(path, json=body).status_code == 400
        case "malformed":
            assert server.http.post(CHAT, content=rng.choice(MALFORMED)).status_code == 400


def test_soak(checkpoint):
    with serving(checkpoint, "--cache-tokens", 640, "--step-tokens", 64) as server, ThreadPoolExecutor(16) as clients:
        witnessed, resident = server.http.post(COMPLETIONS, json=WITNESS).json()["choices"], []
        for seeds in (range(500), range(500, 1000)):
            list(clients.map(lambda seed: act(server, witnessed, seed), seeds))
            server.wait_until_idle()
            resident.append(server.metric("process_resident_memory_bytes"))

        assert resident[1] - resident[0] < 16 << 20
        assert server.metric("tokenmill_preemptions_total") > 0
        assert server.metric("tokenmill_sequences_ended_total", reason="cancelled") > 0
        assert server.metric("tokenmill_errors_total", status="500") == 0
        assert server.http.get("/health").status_code == 200
        assert "Traceback" not in server.log
