"""The Python interface: checks what the user gives, and drives the engine."""

import collections
import contextlib
import numbers
import os
import sys
from collections.abc import Generator, Mapping, Sequence
from typing import Any, cast

from ..chat.encoder import Message
from ..decoding import SamplingParams, Speculation
from . import admission
from .config import REBALANCE_TOKENS, EngineConfig
from .outputs import Chunk, Completion
from .request import Request, RequestGroup
from .setup import start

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

    model: a Hugging Face Hub name, a folder or a GGUF file.
    quant: "q8_0", "q4_0" or "w8a8". None keeps the checkpoint's precision.
    kv_cache: "auto" (16-bit), "f16", "bf16", "f32", "int8", "int4" or "mixed" (int4, and 16-bit for recent tokens).
        On the CPU, with all but "mixed", a request's results are the same however the work is arranged.
    speculate: "ngram", "mtp", "hybrid" or a `Speculation`. It is one more way to arrange the work.
    threads: of each rank; by default, the physical cores that this process may use, divided among a machine's ranks.
    device: "cpu", "cuda" or "cuda:N". "auto" is the CPU.
    max_context: the most tokens in a sequence, prompt and output together; by default the model's limit.
    cache_tokens: the cache's capacity; by default what half of the free memory holds. On the CPU, only the part in use
        is resident.
    step_tokens: the most tokens in one step. Longer prompts are computed in chunks.
    max_sequences: the most sequences in one step. Others wait their turn.
    prefix_cache: whether a prompt reuses the cache of earlier ones that began alike. It changes no result.
    trust_remote_code: whether a checkpoint of an unknown architecture may run the Python code that comes with it.
    tensor_parallel: over how many processes, called ranks, each layer is cut. They are started here, and end with this
        object. Under `torchrun` they are its processes, and on all but the first this call never returns.
    expert_parallel: over how many ranks whole experts are spread. They are the same ranks.
    redundant_experts: further slots in each layer, for copies of the busiest experts.
    rebalance_tokens: after so many tokens, experts move if that evens out the ranks' load. None keeps them in place.
    progress: whether to report downloading, loading and compiling on stderr; by default, if that is a terminal.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        quant: str | None = None,
        kv_cache: str = "auto",
        speculate: str | Speculation | None = None,
        threads: int | None = None,
        device: str = "auto",
        max_context: int | None = None,
        cache_tokens: int | None = None,
        step_tokens: int = 512,
        max_sequences: int = 64,
        prefix_cache: bool = True,
        trust_remote_code: bool = False,
        tensor_parallel: int = 1,
        expert_parallel: int = 1,
        redundant_experts: int = 0,
        rebalance_tokens: int | None = REBALANCE_TOKENS,
        progress: bool | None = None,
    ) -> None:
        options = EngineConfig(
            quant,
            kv_cache,
            threads,
            str(device),
            max_context,
            cache_tokens,
            step_tokens,
            max_sequences,
            prefix_cache,
            trust_remote_code,
            Speculation(cast(Any, speculate)) if isinstance(speculate, str) else speculate,
            tensor_parallel,
            expert_parallel,
            redundant_experts,
            rebalance_tokens,
        )
        self._loaded = start(model, options, bool(sys.stderr and sys.stderr.isatty()) if progress is None else progress)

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
