"""The envelope and the usage of an answer, which the two generating routes share."""

import abc
import secrets
import time
from collections.abc import Iterator, Mapping
from typing import ClassVar, TypeAlias

from ...engine import Chunk, Completion
from ...engine.admission import Prompt
from ...engine.engine_thread import Generation
from ...engine.setup import Loaded
from ..exchange import Exchange
from ..schemas import Object
from ..served_model import Lease
from .schemas import GenerationBody

Output: TypeAlias = Chunk | Completion


class Endpoint(abc.ABC):
    """An endpoint reads one route's request and words its choices. It tokenises, so it is made off the event loop.

    The long lists in a choice are iterators, which `json_pieces` draws on only as fast as the client reads.
    """

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    event_object: ClassVar[str]

    prompts: list[Prompt]

    @abc.abstractmethod
    def __init__(self, body: GenerationBody, loaded: Loaded) -> None: ...

    @abc.abstractmethod
    def events(self, index: int, chunk: Chunk) -> list[Object]:
        """Returns the choice in each event that this chunk causes."""

    def parse(self, completions: Mapping[int, Completion]) -> None:  # noqa: B027
        """Does the slow work that `whole` needs, if there is any. It is called off the event loop."""

    @abc.abstractmethod
    def whole(self, index: int, completion: Completion) -> Object:
        """Returns the choice of an answer that is not streamed."""


class ChoicesWriter:
    """It sends nothing until the request has passed every check, so a refusal has its own status even in a stream."""

    def __init__(self, exchange: Exchange, body: GenerationBody, model: Lease) -> None:
        self._exchange = exchange
        self._body = body
        self._model = model
        self._prompt_tokens = 0
        self._completion_tokens = 0
        self._cached_tokens = 0
        self._reasoning_tokens = 0

    async def send(self, kind: type[Endpoint]) -> None:
        self._exchange.take_places(self._body.sequences)
        endpoint = await self._exchange.compute(lambda: kind(self._body, self._model.loaded))
        self._prompt_tokens = sum(len(prompt.token_ids) for prompt in endpoint.prompts)
        async with self._model.generate(self._exchange, endpoint.prompts, self._body.cache_salt) as generation:
            await (self._stream if self._body.stream else self._whole)(endpoint, generation)

    async def _whole(self, endpoint: Endpoint, generation: Generation) -> None:
        completions = {}
        async for batch in generation.batches():
            for chunk in batch:
                self._count(chunk)
                if chunk.completion:
                    completions[self._index(chunk)] = chunk.completion
        await self._exchange.compute(lambda: endpoint.parse(completions), waits=True)
        choices = (endpoint.whole(index, completions.pop(index)) for index in sorted(completions))
        answer = self._envelope(endpoint, endpoint.whole_object) | {"choices": choices, "usage": self._usage()}
        await self._exchange.send_json(answer)

    async def _stream(self, endpoint: Endpoint, generation: Generation) -> None:
        envelope = self._envelope(endpoint, endpoint.event_object)
        options = self._body.stream_options
        if options.include_usage:
            envelope["usage"] = None

        def events(batch: list[Chunk]) -> Iterator[Object]:
            for chunk in batch:
                self._count(chunk)
                if options.continuous_usage_stats:
                    envelope["usage"] = self._usage()
                yield from (envelope | {"choices": [choice]} for choice in endpoint.events(self._index(chunk), chunk))

        await self._exchange.start_stream()
        async for batch in generation.batches():
            await self._exchange.send_events(events(batch))
        totals = envelope | {"choices": [], "usage": self._usage()}
        await self._exchange.send_events([totals] if options.include_usage else [], last=True)

    def _index(self, chunk: Chunk) -> int:
        return chunk.prompt_index * self._body.n + chunk.sample_index

    def _count(self, chunk: Chunk) -> None:
        self._completion_tokens += len(chunk.token_ids)
        if done := chunk.completion:
            self._cached_tokens += done.cached_tokens if chunk.sample_index == 0 else 0
            self._reasoning_tokens += done.reasoning_tokens

    def _envelope(self, endpoint: Endpoint, kind: str) -> Object:
        identity = f"{endpoint.id_prefix}-{secrets.token_hex(12)}"
        return {"id": identity, "object": kind, "created": int(time.time()), "model": self._model.name}

    def _usage(self) -> Object:
        """A prompt counts once, however many samples share it."""
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": self._prompt_tokens + self._completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self._cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": self._reasoning_tokens},
        }
