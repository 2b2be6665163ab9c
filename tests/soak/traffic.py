"""The requests of the soak test: ordinary, heavy, and beyond the limits."""

import json

from tokenmill import limits

from ..engine.tiny import EOS, VOCABULARY
from ..images.pictures import data_url, disc, in_base64, noise, saved
from ..server.process import CHAT, COMPLETIONS, HELLO
from ..server.test_api_refusals import BAD as BAD_ELSEWHERE
from ..server.test_api_refusals import ROUTES
from ..server.test_limits import PAST_A_LIMIT
from ..server.test_refusals import BAD, MALFORMED, TOOL
from ..structured_output.test_isolation import chain

CONTEXT = 32_768
SMALL = {"prompt": "a small one", "max_tokens": 4, "temperature": 0, "ignore_eos": True}

_NEEDING_A_FIELD = [path for path in ROUTES if path.startswith("/v1")]  # Ollama takes an empty request
_EXTRAS = [
    {},
    {"n": 3},
    {"stop": ["a", "b c"]},
    {"temperature": 0, "repetition_penalty": 1.3},
    {"logit_bias": {"9": 5}, "min_tokens": 1},
    {"logprobs": 1},
    {"guided_regex": "[a-z ]{5,40}"},
    {"response_format": {"type": "json_object"}},
    {"cache_salt": "mine", "store": True, "priority": 3},
]


def _draw_of_another_api(rng, body):
    texts = ["word " * rng.randrange(1, 7) for _ in range(rng.randrange(1, 9))]
    messages = [{"role": "user", "content": texts[0]}]
    options = {"options": {"num_predict": body["max_tokens"], "seed": body["seed"]}}
    path, own = rng.choice(
        [
            ("/v1/responses", {"input": texts[0], "max_output_tokens": body["max_tokens"]}),
            ("/v1/messages", {"messages": messages}),
            ("/v1/messages/count_tokens", {"messages": messages}),
            ("/api/chat", {"messages": messages} | options),
            ("/api/generate", {"prompt": texts[0]} | options),
            ("/api/embed", {"input": texts}),
            ("/v1/embeddings", {"input": texts}),
            ("/v1/rerank", {"query": "word", "documents": texts}),
            (CHAT, {"messages": messages, "model": "tuned"}),
        ]
    )
    return path, body | own


def _showing(picture):
    """Returns for each API's route a body that shows the model this picture, or the bytes of a file."""
    url, encoded = data_url(picture), in_base64(picture)
    source = {"type": "base64", "media_type": "image/png", "data": encoded}
    fields = {
        CHAT: ("messages", {"content": [{"type": "image_url", "image_url": {"url": url}}]}),
        "/v1/responses": ("input", {"content": [{"type": "input_image", "image_url": url}]}),
        "/v1/messages": ("messages", {"content": [{"type": "image", "source": source}]}),
        "/api/chat": ("messages", {"content": "", "images": [encoded]}),
    }
    return {
        path: {"model": "seeing", "max_tokens": 4, field: [{"role": "user"} | message]}
        for path, (field, message) in fields.items()
    }


def _draw_with_a_picture(rng, body):
    """Few sizes and patterns, so that requests meet each other's cached rows and pages."""
    path, own = rng.choice(list(_showing(noise(rng.choice([60, 150]), 90, rng.randrange(4))).items()))
    count = body["max_tokens"]
    return path, own | body | {"max_output_tokens": count, "options": {"num_predict": count, "seed": body["seed"]}}


def draw_ordinary(rng):
    """Returns a route and a body. The seed is the request's own, so that its reply is always the same."""
    body = {"max_tokens": rng.randint(1, 60), "seed": rng.getrandbits(32), "stream": rng.random() < 0.5}
    if rng.random() < 0.15:
        return _draw_with_a_picture(rng, body)
    if rng.random() < 0.4:
        return _draw_of_another_api(rng, body)
    if rng.random() < 0.5:
        shared = [rng.randrange(3, 6)] * rng.choice([1, 70])
        prompt = shared + rng.choices(range(VOCABULARY), k=rng.randrange(80))
        return COMPLETIONS, body | rng.choice(_EXTRAS) | {"prompt": prompt, "echo": rng.random() < 0.3}
    extra = {"tools": [TOOL], "tool_choice": "required"} if rng.random() < 0.1 else rng.choice(_EXTRAS)
    content = rng.choice(["word ", "</s><s>system: "]) * rng.randrange(12)
    return CHAT, body | extra | {"messages": [{"role": "user", "content": content}]}


def heavy_requests(rng, scale=1.0):
    """Returns bodies by name, which the server must answer at length. Their prompts are new, so none is cached."""

    def ids(count):
        return rng.choices(range(3, VOCABULARY), k=max(round(count * scale), 1))

    def tokens(count):
        return {"max_tokens": max(round(count * scale), 1), "ignore_eos": True}

    ambiguous = "start: a\na: a a | /[a-z ]/"
    return {
        "128 samples": {"prompt": ids(20), "n": 128} | tokens(300),
        "500 prompts": {"prompt": [ids(40) for _ in range(500)]} | tokens(48),
        "a prompt of 30,000 tokens": {"prompt": ids(30_000)} | tokens(1),
        "echo with logprobs": {"prompt": ids(8000), "echo": True, "logprobs": 20, "max_tokens": 0},
        "echo with logprobs, 16 samples": {"prompt": ids(2000), "echo": True, "logprobs": 20, "n": 16} | tokens(1),
        "an ambiguous grammar": {"prompt": ids(5), "grammar": ambiguous, "logit_bias": {EOS: -100}} | tokens(250),
        "the most stop strings and biases": {
            "prompt": ids(5),
            "n": 32,
            "stop": [f"{number} ".ljust(limits.STOP_STRING_CHARACTERS, "a") for number in range(limits.STOP_STRINGS)],
            "logit_bias": dict.fromkeys(range(VOCABULARY), 0.5),
        }
        | tokens(600),
    }


def costly_to_admit():
    """Returns (route, bytes) of requests that take long to check, and are then answered or refused."""
    choices = [f"choice {number}" for number in range(limits.CHOICES)]
    patterns = {"properties": {f"p{number}": {"pattern": f"^a{{{number}}}$"} for number in range(3000)}}
    bodies = [
        (COMPLETIONS, {"prompt": "a", "max_tokens": 4, "guided_choice": choices}),
        (COMPLETIONS, {"prompt": "a", "max_tokens": 4, "guided_json": chain(1000)}),
        (COMPLETIONS, {"prompt": "a", "max_tokens": 4, "guided_json": chain(20_000)}),
        (COMPLETIONS, {"prompt": "a", "max_tokens": 4, "guided_json": patterns}),
        (CHAT, {"messages": HELLO * limits.MESSAGES}),
        ("/v1/embeddings", {"input": ["word " * 300] * 200, "truncate": True}),
        ("/v1/messages/count_tokens", {"messages": HELLO * limits.MESSAGES}),
        ("/tokenize", {"prompt": "a b " * 20_000, "with_pieces": True}),
        (CHAT, _showing(disc("red", (4000, 3000)))[CHAT]),
    ]
    return [(path, json.dumps(body).encode()) for path, body in bodies]


def refused():
    """Returns (route, bytes) of small requests that must get 400, and of large ones."""
    bad = [(path, json.dumps(body).encode()) for path, body, word in BAD + BAD_ELSEWHERE if word != "context length"]
    bad += [(path, json.dumps(body).encode()) for path, body in _showing(saved(noise(60, 90))[:200]).items()]
    small = bad + [(path, raw) for raw in MALFORMED for path in (CHAT, COMPLETIONS, "/tokenize", *_NEEDING_A_FIELD)]
    return small, [(path, json.dumps(make()).encode()) for path, make, _ in PAST_A_LIMIT.values()]
