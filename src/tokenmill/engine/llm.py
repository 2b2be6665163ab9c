"""The Python interface: checks what the user gives, and drives the engine."""

import collections
import contextlib
import numbers
import os
import sys
from collections.abc import Generator, Mapping, Sequence
from typing import Any

from ..chat import Message
from ..decoding import SamplingParams
from . import admission
from .config import EngineConfig, takes_engine_options
from .outputs import Chunk, Completion
from .request import Request, RequestGroup
from .setup import Loaded, start

Prompt = str | Sequence[int]
Conversation = Sequence[Message]
Params = SamplingParams | Sequence[SamplingParams] | None

_DEFAULT_PARAMS = SamplingParams()


def _as_batch(prompts: Any) -> list[Any]:
    """A string, a list of ids or a list of messages is a batch of one."""
    prompts = prompts.tolist() if hasattr(prompts, "tolist") else prompts
    if isinstance(prompts, str):
        return [prompts]
    if not isinstance(prompts, Sequence) or isinstance(prompts, bytes):
        raise TypeError(f"expected a prompt or a list of prompts, not {type(prompts).__name__}")
    return [prompts] if prompts and isinstance(prompts[0], numbers.Number | Mapping) else list(prompts)


class LLM:
    """A model, loaded and ready to generate. Threads may share one; their requests are batched together.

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
            self._loaded = model
        else:
            progress = bool(sys.stderr and sys.stderr.isatty()) if progress is None else progress
            self._loaded = start(model, EngineConfig.from_keywords(options), progress)

    @property
    def max_context(self) -> int:
        """The most tokens in a sequence: the least of the model's limit, the option and the cache's capacity."""
        return self._loaded.context

    def generate(self, prompts: Prompt | Sequence[Prompt], params: Params = None) -> list[Completion]:
        """Continues each prompt: raw text, or token ids. `params` is one for all, or a list with one for each.

        Returns the `n` samples of the first prompt, then those of the second, and so on.
        """
        return self._complete([self._encode(prompt) for prompt in _as_batch(prompts)], params)

    def chat(self, messages: Conversation | Sequence[Conversation], params: Params = None) -> list[Completion]:
        """The assistant's reply to a conversation, a list of {"role": ..., "content": ...}, or to each of several."""
        return self._complete([self._encode_chat(one) for one in _as_batch(messages) or [[]]], params)

    def stream(
        self, prompts: Prompt | Conversation | Sequence[Prompt | Conversation], params: Params = None
    ) -> Generator[Chunk, None, None]:
        """Yields a `Chunk` for each token of each prompt or conversation. Closing the generator cancels the rest."""
        encoded = [
            self._encode_chat(one)
            if isinstance(one, Sequence) and one and isinstance(one[0], Mapping)
            else self._encode(one)
            for one in _as_batch(prompts)
        ]
        return self._run(encoded, params)

    def _encode_chat(self, messages: Any) -> admission.Prompt:
        token_ids = self._loaded.chat.encode(messages, max_tokens=self.max_context)
        return admission.Prompt(token_ids, _DEFAULT_PARAMS, asks_for_reply=True)

    def _encode(self, prompt: Any) -> admission.Prompt:
        if isinstance(prompt, str):
            return admission.Prompt(self._loaded.tokenizer.encode(prompt, max_tokens=self.max_context), _DEFAULT_PARAMS)
        ids = prompt.tolist() if hasattr(prompt, "tolist") else prompt
        if (
            not isinstance(ids, Sequence)
            or isinstance(ids, bytes)
            or not all(kind is not bool and issubclass(kind, numbers.Integral) for kind in set(map(type, ids)))
        ):
            raise TypeError("a prompt must be a string or a list of integer token ids; for messages, use `chat`")
        return admission.Prompt(list(map(int, ids)), _DEFAULT_PARAMS)

    def _complete(self, prompts: list[admission.Prompt], params: Params) -> list[Completion]:
        with contextlib.closing(self._run(prompts, params)) as chunks:
            done = [chunk.completion for chunk in chunks if chunk.completion]
        return sorted(done, key=lambda completion: (completion.prompt_index, completion.sample_index))

    def _run(self, prompts: list[admission.Prompt], params: Params) -> Generator[Chunk, None, None]:
        """Not itself a generator, so that bad input is refused at the call, and before any prompt starts."""
        each = (
            params if isinstance(params, Sequence) else [_DEFAULT_PARAMS if params is None else params] * len(prompts)
        )
        if not all(isinstance(one, SamplingParams) for one in each):
            raise TypeError("params must be SamplingParams, or a list with one for each prompt")
        if len(each) != len(prompts):
            raise ValueError(f"there are {len(prompts)} prompts but {len(each)} SamplingParams")
        outbox: collections.deque[Chunk] = collections.deque()
        group = RequestGroup(outbox.append)
        prompts = [prompt._replace(params=own) for prompt, own in zip(prompts, each, strict=True)]
        return self._chunks(admission.make_requests(self._loaded, prompts, group), group, outbox)

    def _chunks(
        self, requests: list[Request], group: RequestGroup, outbox: collections.deque[Chunk]
    ) -> Generator[Chunk, None, None]:
        engine = self._loaded.engine
        unfinished = len(requests)
        try:
            engine.add(requests)
            while unfinished:
                while not outbox:
                    engine.step()
                chunk = outbox.popleft()
                group.read += 1
                if chunk._error:
                    raise chunk._error
                unfinished -= chunk.completion is not None
                yield chunk
        finally:
            engine.abandon(requests)
