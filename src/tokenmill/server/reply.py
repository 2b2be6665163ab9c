"""What the two generating routes share: the checks of a request, and the envelope of its answer."""

import abc
import secrets
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import ClassVar, TypeAlias

from .. import limits
from ..decoding import SamplingParams
from ..engine import Chunk, Completion
from ..engine.admission import Prompt, make_requests
from ..engine.setup import Loaded
from ..structured_output import Grammar
from .engine_thread import EngineThread, Generation
from .errors import invalid
from .exchange import Exchange
from .schemas import GenerationBody, Object

Output: TypeAlias = Chunk | Completion


class Format(abc.ABC):
    """How one route reads a request and words its choices. Making one tokenises, so it is done off the event loop.

    The long lists in a choice are iterators, which `json_pieces` draws on only as fast as the client reads.
    """

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    event_object: ClassVar[str]
    prompt_field: ClassVar[str]

    prompts: list[list[int]]
    params: SamplingParams
    grammar: Grammar | None
    asks_for_reply = False

    @abc.abstractmethod
    def __init__(self, body: GenerationBody, loaded: Loaded) -> None: ...

    @abc.abstractmethod
    def events(self, index: int, chunk: Chunk) -> list[Object]:
        """Returns the choice in each event that this chunk causes."""

    @abc.abstractmethod
    def whole(self, index: int, completion: Completion) -> Object:
        """Returns the choice of an answer that is not streamed."""


def _within_reply_limit(params: SamplingParams, prompts: Sequence[list[int]], context: int) -> SamplingParams:
    """Refuses settings that ask for too large a reply. Output that has no limit of its own gets that one."""
    echoed = sum(map(len, prompts)) * params.prompt_logprobs
    most = (limits.REPLY_VALUES // (params.n * (1 + params.top_logprobs)) - echoed) // len(prompts)
    room = context - min(map(len, prompts))
    if min(room, room if params.max_tokens is None else params.max_tokens) <= most:
        return params
    if params.max_tokens is None and most > 0:
        return replace(params, max_tokens=most)
    message = f"the reply could hold more than {limits.REPLY_VALUES} tokens and alternatives; ask for fewer of either"
    raise invalid("n" if params.n > 1 else "max_tokens", message, "reply_too_large")


class Reply:
    """Sends nothing until the request has passed every check, so a refusal has its own status even in a stream."""

    def __init__(self, exchange: Exchange, body: GenerationBody, loaded: Loaded, model_name: str) -> None:
        self._exchange = exchange
        self._body = body
        self._loaded = loaded
        self._model_name = model_name
        self._prompt_tokens = self._generated = self._cached = self._reasoned = 0

    async def send(self, kind: type[Format], engine: EngineThread) -> None:
        exchange = self._exchange
        engine.check_health()
        exchange.take_places(self._body.sequences)
        with engine.generation(exchange.client) as generation:
            try:
                form, prompts = await exchange.compute(lambda: self._read(kind))
                salt = exchange.client, self._body.cache_salt
                requests = await exchange.compute(
                    lambda: make_requests(self._loaded, prompts, generation.group, salt, lambda: exchange.ended),
                    waits=True,
                )
            except limits.PromptTooLong as error:
                raise invalid(kind.prompt_field, str(error), "context_length_exceeded") from None
            engine.submit(generation, requests)
            await (self._stream if self._body.stream else self._whole)(form, generation)

    def _read(self, kind: type[Format]) -> tuple[Format, list[Prompt]]:
        form = kind(self._body, self._loaded)
        self._prompt_tokens = sum(map(len, form.prompts))
        if self._prompt_tokens * form.params.n > limits.PROMPT_TOKENS:  # each sequence has a copy of its prompt
            raise ValueError(f"the request's sequences have more than {limits.PROMPT_TOKENS} prompt tokens in all")
        params = _within_reply_limit(form.params, form.prompts, self._loaded.context)
        return form, [Prompt(ids, params, form.grammar, form.asks_for_reply) for ids in form.prompts]

    async def _whole(self, form: Format, generation: Generation) -> None:
        completions = {}
        async for batch in generation.batches():
            for chunk in batch:
                self._count(chunk)
                if chunk.completion:
                    completions[self._index(chunk)] = chunk.completion
        choices = (form.whole(index, completions.pop(index)) for index in sorted(completions))
        answer = self._envelope(form, form.whole_object) | {"choices": choices, "usage": self._usage()}
        await self._exchange.send_json(answer)

    async def _stream(self, form: Format, generation: Generation) -> None:
        envelope = self._envelope(form, form.event_object)
        options = self._body.stream_options
        if options.include_usage:
            envelope["usage"] = None

        def events(batch: list[Chunk]) -> Iterator[Object]:
            for chunk in batch:
                self._count(chunk)
                if options.continuous_usage_stats:
                    envelope["usage"] = self._usage()
                yield from (envelope | {"choices": [choice]} for choice in form.events(self._index(chunk), chunk))

        await self._exchange.start_stream()
        async for batch in generation.batches():
            await self._exchange.send_events(events(batch))
        totals = envelope | {"choices": [], "usage": self._usage()}
        await self._exchange.send_events([totals] if options.include_usage else [], last=True)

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

    def _usage(self) -> Object:
        """A prompt counts once, however many samples share it."""
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._generated,
            "total_tokens": self._prompt_tokens + self._generated,
            "prompt_tokens_details": {"cached_tokens": self._cached},
            "completion_tokens_details": {"reasoning_tokens": self._reasoned},
        }
