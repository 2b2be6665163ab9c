"""One prompt's progress."""

import collections
import secrets
from collections.abc import Collection

from ..decoding import SamplingParams, TextStream
from .outputs import Chunk, Completion, FinishReason
from .scheduler import Sequence


class Request(Sequence):
    def __init__(
        self,
        index: int,
        prompt: list[int],
        params: SamplingParams,
        max_tokens: int,
        stop_ids: Collection[int],
        text: TextStream,
        outbox: collections.deque[Chunk],
    ) -> None:
        super().__init__(prompt)
        self.params, self.prompt_length, self.max_tokens = params, len(prompt), max_tokens
        seed = secrets.randbits(64) if params.seed is None else int(params.seed)
        self.seed = (seed + 2**63) % 2**64 - 2**63
        self.prompt_logprobs: list[float | None] = [None]
        self.finished = False
        self._index, self._stop_ids, self._text, self._outbox = index, stop_ids, text, outbox
        self._pieces: list[str] = []
        self._logprobs: list[float] = []

    def unscored(self, start: int, stop: int) -> range:
        """The positions among these whose logits are still needed to score the prompt token after them."""
        if not self.params.prompt_logprobs:
            return range(0)
        return range(max(start, len(self.prompt_logprobs) - 1), min(stop, self.prompt_length - 1))

    def accept(self, token: int, logprob: float) -> None:
        self.tokens.append(token)
        self._logprobs.append(logprob)
        stops, full = token in self._stop_ids, len(self._logprobs) == self.max_tokens
        text = self._text.add(None if stops else token, last=stops or full)
        self._emit(text, [token], [logprob], "stop" if stops or self._text.stopped else "length" if full else None)

    def end_without_output(self) -> None:
        self._emit("", [], [], "length")

    def _emit(self, text: str, tokens: list[int], logprobs: list[float], reason: FinishReason | None) -> None:
        self._pieces.append(text)
        chunk = Chunk(text)
        chunk.prompt_index, chunk.token_ids = self._index, tokens
        chunk.logprobs = logprobs if self.params.logprobs else None
        chunk.completion = self._completion(reason) if reason else None
        self.finished = reason is not None
        self._outbox.append(chunk)

    def _completion(self, reason: FinishReason) -> Completion:
        return Completion(
            text="".join(self._pieces),
            token_ids=self.tokens[self.prompt_length :].tolist(),
            finish_reason=reason,
            prompt_token_ids=self.tokens[: self.prompt_length].tolist(),
            logprobs=self._logprobs if self.params.logprobs else None,
            prompt_logprobs=self.prompt_logprobs if self.params.prompt_logprobs else None,
        )
