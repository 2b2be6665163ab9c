"""What the two generating routes share: the life of a request, and the envelope of its answer."""

import abc
import asyncio
import json
import secrets
import time
from collections.abc import Callable, Sequence
from typing import ClassVar

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ..decoding import SamplingParams
from ..engine import Chunk
from ..engine.admission import make_requests
from ..engine.request import Request
from ..engine.setup import Loaded
from .engine_thread import EngineThread, Generation
from .errors import ApiError, blaming_the_request, hung_up, invalid
from .schemas import GenerationBody, Object

_to_json = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds events back
]


class Format(abc.ABC):
    """How one route reads a request and words its choices. Making one tokenises, so it is done off the event loop."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    event_object: ClassVar[str]
    prompt_field: ClassVar[str]

    prompts: list[list[int]]
    params: SamplingParams

    @abc.abstractmethod
    def events(self, index: int, chunk: Chunk) -> list[Object]:
        """The choice in each event that this chunk causes."""

    @abc.abstractmethod
    def whole(self, index: int, chunks: Sequence[Chunk]) -> Object:
        """The choice that all of a sequence's chunks make."""


class Reply(Response):
    """Sends nothing until the request has passed every check, so a refusal has its own status even in a stream."""

    def __init__(
        self, body: GenerationBody, read: Callable[[], Format], loaded: Loaded, engine: EngineThread, model_name: str
    ) -> None:
        super().__init__()
        self._body, self._read, self._loaded, self._engine, self._model_name = body, read, loaded, engine, model_name
        self._generated = self._cached = self._reasoned = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._engine.reserve(self._body.sequences) as generation:
            watcher = asyncio.create_task(_fail_on_hangup(receive, generation))
            try:
                form, requests = await asyncio.to_thread(self._admit, generation)
                self._engine.submit(generation, requests)
                if self._body.stream:
                    await self._stream(form, generation, send)
                else:
                    chunks = [chunk async for batch in generation.batches() for chunk in batch]
                    whole = await asyncio.to_thread(self._whole, form, chunks)
                    await Response(whole, media_type="application/json")(scope, receive, send)
            finally:
                watcher.cancel()

    def _admit(self, generation: Generation) -> tuple[Format, list[Request]]:
        with blaming_the_request():
            form, context = self._read(), self._loaded.context
            longest = max(map(len, form.prompts))
            if longest + (form.params.max_tokens != 0) > context:
                message = f"the model's maximum context length is {context} tokens, and the prompt has {longest}"
                raise invalid(form.prompt_field, message, "context_length_exceeded")
            each = [form.params] * len(form.prompts)
            return form, make_requests(self._loaded, form.prompts, each, self._engine.delivery_to(generation))

    def _whole(self, form: Format, chunks: list[Chunk]) -> str:
        sequences: list[list[Chunk]] = [[] for _ in range(self._body.sequences)]
        for chunk in chunks:
            self._count(chunk)
            sequences[self._index(chunk)].append(chunk)
        choices = [form.whole(index, own) for index, own in enumerate(sequences)]
        return _to_json(self._envelope(form, form.whole_object) | {"choices": choices, "usage": self._usage(form)})

    async def _stream(self, form: Format, generation: Generation, send: Send) -> None:
        async def write(events: list[Object], *, last: bool = False) -> None:
            text = "".join(f"data: {_to_json(event)}\n\n" for event in events) + ("data: [DONE]\n\n" if last else "")
            if text:
                await send({"type": "http.response.body", "body": text.encode(), "more_body": not last})

        envelope, options = self._envelope(form, form.event_object), self._body.stream_options
        if options.include_usage:
            envelope["usage"] = None
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        try:
            async for batch in generation.batches():
                events = []
                for chunk in batch:
                    self._count(chunk)
                    if options.continuous_usage_stats:
                        envelope["usage"] = self._usage(form)
                    events += [envelope | {"choices": [choice]} for choice in form.events(self._index(chunk), chunk)]
                await write(events)
        except ApiError as error:
            self._engine.metrics.errors.labels(error.status).inc()
            await write([error.body()], last=True)
        else:
            totals = envelope | {"choices": [], "usage": self._usage(form)}
            await write([totals] if options.include_usage else [], last=True)

    def _index(self, chunk: Chunk) -> int:
        return chunk.prompt_index * self._body.n + chunk.sample_index

    def _count(self, chunk: Chunk) -> None:
        self._generated += len(chunk.token_ids)
        if done := chunk.completion:
            self._cached += done.cached_tokens if chunk.sample_index == 0 else 0
            self._reasoned += done.reasoning_tokens

    def _envelope(self, form: Format, kind: str) -> Object:
        identity = f"{form.id_prefix}-{secrets.token_hex(12)}"
        return {"id": identity, "object": kind, "created": int(time.time()), "model": self._model_name}

    def _usage(self, form: Format) -> Object:
        """A prompt counts once, however many samples share it."""
        prompt_tokens = sum(map(len, form.prompts))
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": self._generated,
            "total_tokens": prompt_tokens + self._generated,
            "prompt_tokens_details": {"cached_tokens": self._cached},
            "completion_tokens_details": {"reasoning_tokens": self._reasoned},
        }


async def _fail_on_hangup(receive: Receive, generation: Generation) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    generation.fail(hung_up())
