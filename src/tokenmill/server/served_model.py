"""A model as every API sees it: its health, and the generation of one request within the limits."""

import contextlib
import logging
import time
from collections.abc import AsyncIterator, Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from .. import limits
from ..decoding import SamplingParams
from ..engine import Chunk
from ..engine.admission import Prompt, make_requests
from ..engine.engine_thread import EngineThread, Generation
from ..engine.pooling_inputs import gather_vectors
from ..engine.setup import Loaded
from ..parallel import RanksLost
from .errors import ApiError, invalid
from .exchange import Exchange
from .metrics import Metrics

_log = logging.getLogger(__name__)


def _dead(cause: BaseException) -> ApiError:
    return ApiError(503, str(cause) if isinstance(cause, RanksLost) else "the engine has stopped", code="engine_dead")


def within_reply_limit(params: SamplingParams, prompts: Sequence[list[int]], context: int) -> SamplingParams:
    """Refuses settings that ask for too large a reply. Output that has no limit of its own gets that one."""
    if sum(map(len, prompts)) * params.n > limits.PROMPT_TOKENS:  # each sequence has a copy of its prompt
        raise invalid(None, f"the request's sequences have more than {limits.PROMPT_TOKENS} prompt tokens in all")
    echoed = sum(map(len, prompts)) * params.prompt_logprobs
    most = (limits.REPLY_VALUES // (params.n * (1 + params.top_logprobs)) - echoed) // len(prompts)
    room = context - min(map(len, prompts))
    if min(room, room if params.max_tokens is None else params.max_tokens) <= most:
        return params
    if params.max_tokens is None and most > 0:
        return replace(params, max_tokens=most)
    message = f"the reply could hold more than {limits.REPLY_VALUES} tokens and alternatives; ask for fewer of either"
    raise invalid("n" if params.n > 1 else "max_tokens", message, "reply_too_large")


class _MeasuredGeneration(Generation):
    """This generation feeds the metrics, and fails with an `ApiError`."""

    def __init__(self, thread: EngineThread, exchange: Exchange, metrics: Metrics) -> None:
        super().__init__(thread, exchange.client)
        self._metrics = metrics
        self._arrival = exchange.arrival
        self._tally = exchange.tally
        self._first_token: dict[tuple[int, int], float] = {}

    def receive(self, chunk: Chunk) -> None:
        super().receive(chunk)
        if self._error:
            return
        now = time.monotonic()
        self._metrics.generated_tokens.inc(len(chunk.token_ids))
        self._tally.output_tokens += len(chunk.token_ids)
        if not self._first_token:
            self._tally.first_token = now
            self._metrics.first_token.observe(now - self._arrival)
        first = self._first_token.setdefault((chunk.prompt_index, chunk.sample_index), now)
        if chunk.completion:
            self._tally.cached_tokens += chunk.completion.cached_tokens if chunk.sample_index == 0 else 0
            self._metrics.finished(chunk.completion, now - self._arrival, now - first)

    def fail(self, error: BaseException) -> None:
        if error is self._thread.failure:
            super().fail(_dead(error))
        elif isinstance(error, ValueError):  # such as a grammar that has run into its limits
            super().fail(invalid(None, str(error)))
        else:
            _log.error("A request failed", exc_info=error)
            super().fail(ApiError(500, "generation failed; the server's log says why"))

    def close(self) -> None:
        if self.num_unfinished:
            self._metrics.ended.labels("cancelled").inc(self.num_unfinished)
        super().close()


class ServedModel:
    """A loaded model and the thread that steps it. Its methods are for the event loop."""

    def __init__(self, loaded: Loaded, metrics: Metrics, stuck_seconds: float) -> None:
        self.loaded = loaded
        self.metrics = metrics
        self._stuck_seconds = stuck_seconds
        self.thread = EngineThread(loaded.engine, lambda error: _log.error("The engine has stopped", exc_info=error))

    def stop(self) -> None:
        self.thread.stop(self._stuck_seconds)

    def check_health(self) -> None:
        """Raises 503 if the engine or a rank has died, or if a step takes too long."""
        try:
            self.loaded.engine.check_ranks()
        except RanksLost as error:
            raise _dead(error) from None
        if self.thread.failure:
            raise _dead(self.thread.failure)
        began = self.thread.step_began
        if began is not None and (seconds := time.monotonic() - began) > self._stuck_seconds:
            raise ApiError(503, f"the engine has been in one step for {seconds:.0f} s", code="engine_stuck")


class Lease(NamedTuple):
    """One request's use of a model, under the name by which it chose that model or one of its adapters."""

    served: ServedModel
    name: str
    lora: str | None

    @property
    def loaded(self) -> Loaded:
        return self.served.loaded

    @contextlib.asynccontextmanager
    async def generate(
        self, exchange: Exchange, prompts: Sequence[Prompt], cache_salt: Hashable
    ) -> AsyncIterator[Generation]:
        """Starts prompts that share their `params`, or refuses them all. The block's end cancels what is unfinished.

        Cached pages are shared only between requests of one client that have the same `cache_salt`.
        """
        params = within_reply_limit(prompts[0].params, [prompt.token_ids for prompt in prompts], self.loaded.context)
        limited = [prompt._replace(params=params, lora=self.lora) for prompt in prompts]
        salt = exchange.client, cache_salt
        exchange.count_as_body(sum(image.fetched_bytes for prompt in prompts for image, _ in prompt.images))
        with contextlib.closing(_MeasuredGeneration(self.served.thread, exchange, self.served.metrics)) as generation:
            requests = await exchange.compute(
                lambda: make_requests(self.loaded, limited, generation.group, salt, lambda: generation.closed),
                waits=True,
            )
            self.served.check_health()
            exchange.tally.prompt_tokens = sum(len(prompt.token_ids) for prompt in prompts)
            generation.submit(requests)
            yield generation

    async def pool(
        self,
        exchange: Exchange,
        prompts: Sequence[Prompt],
        cache_salt: Hashable,
        dimensions: int | None = None,
        *,
        normalize: bool = False,
    ) -> tuple[np.ndarray, int]:
        """Returns the prompts' embeddings or scores, as `gather_vectors` does, and the number of their tokens."""
        chunks: list[Chunk] = []
        if prompts:
            exchange.take_places(min(len(prompts), self.loaded.engine.cache.config.max_sequences))
            async with self.generate(exchange, prompts, cache_salt) as generation:
                async for batch in generation.batches():
                    chunks += batch
        vectors = await exchange.compute(
            lambda: gather_vectors(self.loaded, chunks, len(prompts), dimensions, normalize=normalize), waits=True
        )
        return vectors, exchange.tally.prompt_tokens
