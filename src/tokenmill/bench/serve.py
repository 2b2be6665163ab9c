"""`tokenmill bench serve`: streaming clients against any server with OpenAI's /completions.

The clients often share their cores with the server. So they are blocking threads over `http.client`, which does little
for each event, and they parse a stream only after it has ended.
"""

import contextlib
import http.client
import json
import math
import multiprocessing
import random
import time
from collections.abc import Iterator, Sequence
from multiprocessing.pool import ThreadPool
from statistics import fmean, median
from typing import Any, NamedTuple
from urllib.parse import urlsplit

# After a space, each is one token in the common vocabularies.
_WORDS = (
    "time year way day man world life hand part child eye place work week case point group number water room "
    "house book word side head line game name city car door night"
)
_SILENCE_SECONDS = 600  # a request may wait long in a queue


class Load(NamedTuple):
    clients: int
    requests: int
    prompt_tokens: int
    shared_prefix: int  # of the prompt's tokens
    max_tokens: int
    ignore_eos: bool


class Stream(NamedTuple):
    first_token: float  # seconds from sending the request
    last_token: float
    prompt_tokens: int
    cached_tokens: int | None  # None if the server does not say
    output_tokens: int


class Endpoint:
    def __init__(self, url: str, api_key: str | None) -> None:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.query or parts.username:
            raise ValueError(f"--url must have the form http[s]://HOST[:PORT][/PATH], not {url!r}")
        if api_key is not None and not (api_key and api_key.isascii() and api_key.isprintable()):
            raise ValueError("--api-key must be printable ASCII, and not empty")
        self._kind = http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
        self._address = parts.netloc
        self._path = parts.path.rstrip("/") or "/v1"
        self._headers = {"Content-Type": "application/json"} | (
            {"Authorization": f"Bearer {api_key}"} if api_key else {}
        )
        self.url = f"{parts.scheme}://{self._address}{self._path}"

    def first_model(self) -> str:
        lines = self.exchange("/models")
        with _reading(f"{self.url}/models", "a list of models, so give --model"):
            return str(json.loads(b"".join(line for _, line in lines))["data"][0]["id"])

    def exchange(self, route: str, body: dict[str, Any] | None = None) -> list[tuple[float, bytes]]:
        """Sends a request, and returns the answer's lines, each with its seconds since connecting ended."""
        method = "GET" if body is None else "POST"
        content = None if body is None else json.dumps(body).encode()
        try:
            with contextlib.closing(self._kind(self._address, timeout=_SILENCE_SECONDS)) as connection:
                connection.connect()
                start = time.perf_counter()
                connection.request(method, self._path + route, content, self._headers)
                with connection.getresponse() as response:
                    lines = [(time.perf_counter() - start, line) for line in response]
        except (OSError, http.client.HTTPException) as error:
            raise OSError(f"no complete answer from {self.url}{route}: {error}") from None
        if response.status != 200:
            text = b"".join(line for _, line in lines).decode(errors="replace").strip()
            raise ValueError(f"{self.url}{route} answered with status {response.status}: {text[:500]}")
        return lines


@contextlib.contextmanager
def _reading(source: str, expected: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, LookupError, TypeError, AttributeError):
        raise ValueError(f"{source} did not send {expected}") from None


def read_stream(lines: Sequence[tuple[float, bytes]]) -> Stream:
    """Parses the server-sent events of one request. An event may hold several tokens, so its usage counts them."""
    data = [(seconds, line[5:].strip()) for seconds, line in lines if line.startswith(b"data:")]
    with _reading("the server", "events that are JSON objects"):
        events = [(seconds, json.loads(text)) for seconds, text in data if text != b"[DONE]"]
        errors = [event["error"] for _, event in events if event.get("error")]
    if errors:
        raise ValueError(f"a request failed in mid-stream: {json.dumps(errors[0])[:500]}")
    with _reading("the server", "a whole stream, with a finish reason and usage"):
        choices = [(seconds, event["choices"][0]) for seconds, event in events if event.get("choices")]
        ends = [seconds for seconds, choice in choices if choice.get("finish_reason")]
        first = next((seconds for seconds, choice in choices if choice.get("text")), ends[0])
        usage = [event["usage"] for _, event in events if event.get("usage")][-1]
        cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
        return Stream(
            first_token=first,
            last_token=ends[0],
            prompt_tokens=int(usage["prompt_tokens"]),
            cached_tokens=cached,
            output_tokens=int(usage["completion_tokens"]),
        )


def draw_prompts(count: int, tokens: int, shared: int) -> list[str]:
    """Returns random prompts. They are unseeded, so that no run finds an earlier one's in the prefix cache."""
    draw = random.Random()
    words = [f" {word}" for word in _WORDS.split()]
    prefix = draw.choices(words, k=shared)
    return ["".join(prefix + draw.choices(words, k=tokens - shared)) for _ in range(count)]


def _percentiles(seconds: list[float]) -> dict[str, float] | None:
    """Returns the median and the 99th percentile by nearest rank, or None if there are no times."""
    return {"median": median(seconds), "p99": sorted(seconds)[math.ceil(0.99 * len(seconds)) - 1]} if seconds else None


def summarize(streams: Sequence[Stream], seconds: float) -> dict[str, Any]:
    """Returns throughput, time to first token (TTFT) and time per output token (TPOT)."""
    output = sum(one.output_tokens for one in streams)
    cached = [one.cached_tokens for one in streams if one.cached_tokens is not None]
    tpots = [(one.last_token - one.first_token) / (one.output_tokens - 1) for one in streams if one.output_tokens > 1]
    return {
        "seconds": seconds,
        "mean_prompt_tokens": fmean(one.prompt_tokens for one in streams),
        "mean_cached_tokens": fmean(cached) if cached else None,
        "mean_output_tokens": output / len(streams),
        "requests_per_second": len(streams) / seconds,
        "output_tokens_per_second": output / seconds,
        "seconds_to_first_token": _percentiles([one.first_token for one in streams]),
        "seconds_per_token": _percentiles(tpots),
    }


def measure(url: str, model: str | None, api_key: str | None, load: Load) -> dict[str, Any]:
    """Runs the load, after one untimed request that shows a refusal early and caches the shared prefix."""
    if load.shared_prefix > load.prompt_tokens:
        raise ValueError(f"--shared-prefix is {load.shared_prefix}, but --prompt-tokens is only {load.prompt_tokens}")
    if load.requests < load.clients:
        raise ValueError(f"{load.requests} --requests cannot keep {load.clients} --clients busy")
    endpoint = Endpoint(url, api_key)
    model = model or endpoint.first_model()
    fields = {"model": model, "max_tokens": load.max_tokens, "temperature": 0, "stream": True}
    fields |= {"stream_options": {"include_usage": True}} | ({"ignore_eos": True} if load.ignore_eos else {})

    def complete(prompt: str) -> Stream:
        return read_stream(endpoint.exchange("/completions", fields | {"prompt": prompt}))

    warm_up, *prompts = draw_prompts(1 + load.requests, load.prompt_tokens, load.shared_prefix)
    complete(warm_up)
    with ThreadPool(load.clients) as clients:  # unlike an executor, it does not wait for its requests after Ctrl-C
        start = time.perf_counter()
        results = clients.imap(complete, prompts)
        streams: list[Stream] = []
        while len(streams) < len(prompts):
            # A wait without a timeout never sees a Ctrl-C that arrives just as it begins.
            with contextlib.suppress(multiprocessing.TimeoutError):
                streams.append(results.next(timeout=0.5))
        seconds = time.perf_counter() - start
    return {"url": endpoint.url, "model": model} | load._asdict() | summarize(streams, seconds)
