"""The Python interface: checks what the user gives, and drives the engine."""

import asyncio
import collections
import contextlib
import os
import sys
import weakref
from collections.abc import AsyncGenerator, Callable, Generator, Iterable, Sequence
from typing import Any, Self, Unpack

import torch

from ..chat import Message
from . import admission
from .admission import check_token_ids, make_requests
from .config import EngineConfig, takes_engine_options
from .engine_thread import EngineThread, Generation
from .inputs import ChatOptions, Inputs, Lora, Params, as_token_ids
from .outputs import Chunk, Completion
from .parent_request import RequestGroup
from .pooling_inputs import embedding_prompts, gather_vectors, reranking_prompts
from .request import Request
from .setup import Loaded, start

Prompt = str | Sequence[int]
Conversation = Sequence[Message]


def _in_order(completions: Iterable[Completion]) -> list[Completion]:
    return sorted(completions, key=lambda completion: (completion.prompt_index, completion.sample_index))


def _collect(chunks: Generator[Chunk, None, None]) -> list[Completion]:
    with contextlib.closing(chunks):
        return _in_order(chunk.completion for chunk in chunks if chunk.completion)


async def _acollect(chunks: AsyncGenerator[Chunk, None]) -> list[Completion]:
    async with contextlib.aclosing(chunks):
        return _in_order([chunk.completion async for chunk in chunks if chunk.completion])


class LLM:
    """A model, loaded and ready to generate, embed or rerank. Threads may share one; their calls are batched together.

    On the CPU, with any `kv_cache` but "mixed", a request's results are the same however the work is arranged.
    Ranks that this object starts end with it. Under `torchrun`, on all ranks but the first, the call never returns.
    """

    @takes_engine_options
    def __init__(self, model: str | os.PathLike[str] | Loaded, *, progress: bool | None = None, **options: Any) -> None:
        """Loads the model and compiles its kernels.

        model: A Hugging Face Hub name, a folder or a GGUF file. The commands pass an engine that they have started.
        progress: Report downloading, loading and compiling on stderr. By default, if that is a terminal.
        """
        if isinstance(model, Loaded):
            if options:
                raise TypeError("an engine that has started takes no options")
            loaded = model
        else:
            progress = bool(sys.stderr and sys.stderr.isatty()) if progress is None else progress
            loaded = start(model, EngineConfig.from_keywords(options), progress)
        self._thread: EngineThread | None = EngineThread(loaded.engine)  # it runs only once an async call is made
        self._stop_thread = weakref.finalize(self, self._thread.stop)
        self._model: Loaded | None = loaded

    @property
    def _loaded(self) -> Loaded:
        if (loaded := self._model) is None:
            raise RuntimeError("the model has been closed")
        return loaded

    def close(self) -> None:
        """Frees the model and ends its processes. Calls in progress and later ones raise RuntimeError."""
        loaded = self._model
        self._model = None
        self._thread = None
        self._stop_thread()
        if loaded and loaded.engine.ranks:
            loaded.engine.ranks.dismiss()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def max_context(self) -> int:
        """The most tokens in a sequence: the least of the model's limit, the option and the cache's capacity."""
        return self._loaded.context

    def tokenize(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """Returns the ids that `generate` makes of this text."""
        if not isinstance(text, str):
            raise TypeError(f"expected a string, not {type(text).__name__}")
        return self._loaded.tokenizer.encode(text, add_special_tokens=add_special_tokens)

    def detokenize(self, token_ids: Sequence[int], *, skip_special_tokens: bool = True) -> str:
        """Returns the text of these ids."""
        ids = as_token_ids(token_ids, "expected a list of integer token ids")
        check_token_ids("the list", ids, max(self._loaded.vocab_size, self._loaded.tokenizer.vocab_size))
        return self._loaded.tokenizer.decode(ids, keep_special=not skip_special_tokens)

    def generate(
        self, prompts: Prompt | Sequence[Prompt], params: Params = None, *, lora: Lora = None
    ) -> list[Completion]:
        """Continues each prompt: raw text, or token ids. `params` is one for all, or a list with one for each.

        `lora` likewise names one of the adapters, or is None for the model as it is.
        Returns the `n` samples of the first prompt, then those of the second, and so on.
        """
        return _collect(self._run(Inputs(self._loaded, prompts, params, "raw", {}, lora)))

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        params: Params = None,
        *,
        lora: Lora = None,
        **options: Unpack[ChatOptions],
    ) -> list[Completion]:
        """Returns the assistant's reply to a conversation, a list of {"role": ..., "content": ...}, or to several.

        The `options` are tools, tool_choice, parallel_tool_calls, continue_final_message and chat_template_kwargs.
        A completion's `content`, `reasoning` and `tool_calls` are its `text`, parsed in the model's own syntax.
        """
        return _collect(self._run(Inputs(self._loaded, messages, params, "chat", options, lora)))

    def stream(
        self,
        prompts: Prompt | Conversation | Sequence[Prompt | Conversation],
        params: Params = None,
        *,
        lora: Lora = None,
        **options: Unpack[ChatOptions],
    ) -> Generator[Chunk, None, None]:
        """Yields a `Chunk` for each token of each prompt or conversation. Closing the generator cancels the rest."""
        return self._run(Inputs(self._loaded, prompts, params, "either", options, lora))

    async def agenerate(
        self, prompts: Prompt | Sequence[Prompt], params: Params = None, *, lora: Lora = None
    ) -> list[Completion]:
        """Does what `generate` does, without blocking the event loop. Cancelling the task frees its pages."""
        return await _acollect(self._arun(lambda: Inputs(self._loaded, prompts, params, "raw", {}, lora)))

    async def achat(
        self,
        messages: Conversation | Sequence[Conversation],
        params: Params = None,
        *,
        lora: Lora = None,
        **options: Unpack[ChatOptions],
    ) -> list[Completion]:
        """Does what `chat` does, without blocking the event loop. Cancelling the task frees its pages."""
        return await _acollect(self._arun(lambda: Inputs(self._loaded, messages, params, "chat", options, lora)))

    def astream(
        self,
        prompts: Prompt | Conversation | Sequence[Prompt | Conversation],
        params: Params = None,
        *,
        lora: Lora = None,
        **options: Unpack[ChatOptions],
    ) -> AsyncGenerator[Chunk, None]:
        """Does what `stream` does, for `async for`. Bad input is refused when the first chunk is awaited."""
        return self._arun(lambda: Inputs(self._loaded, prompts, params, "either", options, lora))

    def embed(
        self,
        texts: str | Sequence[str],
        *,
        prompt_name: str | None = None,
        prompt: str | None = None,
        dimensions: int | None = None,
        truncate: bool = False,
    ) -> torch.Tensor:
        """Returns float32 [texts, size], pooled and normalised as the checkpoint says.

        prompt_name, prompt: one of the checkpoint's prompts, such as "query", or another to put before each text.
        dimensions: keeps only so many of the first values. A unit vector is then normalised again.
        truncate: cuts a text that is longer than `max_context`. Otherwise that is an error.
        """
        loaded = self._loaded
        prompts = embedding_prompts(
            loaded, texts, prompt_name=prompt_name, prompt=prompt, dimensions=dimensions, truncate=truncate
        )
        return self._pool(prompts, dimensions)

    def rerank(self, query: str, documents: Sequence[str], *, truncate: bool = False) -> torch.Tensor:
        """Returns float32 [documents]: a score for each, in their order. The more relevant have the higher."""
        return self._pool(reranking_prompts(self._loaded, query, documents, truncate=truncate), None)[:, 0]

    def _pool(self, prompts: Sequence[admission.Prompt], dimensions: int | None) -> torch.Tensor:
        with contextlib.closing(self._start(prompts, None)) as chunks:
            return torch.from_numpy(gather_vectors(self._loaded, chunks, len(prompts), dimensions))

    def _run(self, inputs: Inputs) -> Generator[Chunk, None, None]:
        return self._start(inputs.prompts, inputs)

    def _start(self, prompts: Sequence[admission.Prompt], inputs: Inputs | None) -> Generator[Chunk, None, None]:
        """This is not itself a generator, so that bad input is refused at the call, and before any prompt starts."""
        outbox: collections.deque[Chunk] = collections.deque()
        group = RequestGroup(outbox.append)
        return self._step_until_done(inputs, make_requests(self._loaded, prompts, group), group, outbox)

    def _step_until_done(
        self, inputs: Inputs | None, requests: list[Request], group: RequestGroup, outbox: collections.deque[Chunk]
    ) -> Generator[Chunk, None, None]:
        """Steps the engine on the caller's own thread, which spares each token a change of threads."""
        num_unfinished = len(requests)
        try:
            self._loaded.engine.add(requests)
            while num_unfinished:
                while not outbox:
                    self._loaded.engine.step()
                chunk = outbox.popleft()
                group.read += 1
                if chunk._error:
                    raise chunk._error
                num_unfinished -= chunk.completion is not None
                if inputs and inputs.ends_reply(chunk):
                    inputs.parse_reply(chunk)
                yield chunk
        finally:
            if loaded := self._model:
                loaded.engine.abandon(requests)

    async def _arun(self, read_inputs: Callable[[], Inputs]) -> AsyncGenerator[Chunk, None]:
        """The engine's thread takes the steps. Tokenising, compiling constraints and parsing run on other threads."""
        inputs = await asyncio.to_thread(read_inputs)
        if self._thread is None:
            raise RuntimeError("the model has been closed")
        with contextlib.closing(Generation(self._thread)) as generation:
            requests = await asyncio.to_thread(
                make_requests, self._loaded, inputs.prompts, generation.group, cancelled=lambda: generation.closed
            )
            generation.submit(requests)
            async for batch in generation.batches():
                for chunk in batch:
                    if inputs.ends_reply(chunk):
                        await asyncio.to_thread(inputs.parse_reply, chunk)
                    yield chunk
