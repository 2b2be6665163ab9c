"""Turns one sample's tokens into chunks of text, decides where it stops, and gathers its completion."""

from collections.abc import Sequence
from typing import NamedTuple, TypeVar

from ..decoding import Score, TextStream
from .outputs import Chunk, Completion, FinishReason
from .parent_request import ParentRequest

T = TypeVar("T")


class Usage(NamedTuple):
    """The counts of a `Completion` that only the engine knows."""

    cached_tokens: int
    reasoning_tokens: int
    drafted_tokens: int
    accepted_tokens: int


class OutputProcessor:
    """It holds all that a sample has put out so far."""

    def __init__(self, parent: ParentRequest, sample_index: int, text: TextStream) -> None:
        self._parent = parent
        self._params = parent.params
        self._sample_index = sample_index
        self._text = text
        self._token_ids: list[int] = []
        self._pieces: list[str] = []
        self._scores: list[Score] = []  # if the request asks for them

    def add(self, token: int, score: Score, *, ends_grammar: bool) -> tuple[Chunk, FinishReason | None]:
        """Returns the token's chunk, and why the output ends with it, if it does."""
        self._token_ids.append(token)
        if self._params.logprobs:
            self._scores.append(score)
        count = len(self._token_ids)
        is_stop_token = token in self._parent.stop_ids
        is_last = is_stop_token or ends_grammar or count == self._parent.max_tokens
        text = self._text.add(None if is_stop_token else token, last=is_last, may_stop=count > self._params.min_tokens)
        chunk = self.chunk(text, [token])
        if is_stop_token or ends_grammar or self._text.stopped:
            return chunk, "stop"
        return chunk, "length" if is_last else None

    def chunk(self, text: str = "", token_ids: Sequence[int] = (), error: Exception | None = None) -> Chunk:
        chunk = Chunk(text)
        chunk.prompt_index = self._parent.index
        chunk.sample_index = self._sample_index
        chunk.token_ids = list(token_ids)
        chunk.logprobs, chunk.top_logprobs = self._listed(self._scores[-1:] if token_ids else [], self._params.logprobs)
        chunk.prompt_logprobs, chunk.prompt_top_logprobs = (None, None) if self._pieces else self._prompt_scores()
        chunk.completion = None
        chunk._error = error
        self._pieces.append(text)
        return chunk

    def completion(self, reason: FinishReason, usage: Usage) -> Completion:
        logprobs, top_logprobs = self._listed(self._scores, self._params.logprobs)
        prompt_logprobs, prompt_top_logprobs = self._prompt_scores()
        return Completion(
            text="".join(self._pieces),
            token_ids=self._token_ids,
            finish_reason=reason,
            stop_reason=self._text.stop_string,
            prompt_token_ids=list(self._parent.prompt),
            logprobs=logprobs,
            top_logprobs=top_logprobs,
            prompt_logprobs=prompt_logprobs,
            prompt_top_logprobs=prompt_top_logprobs,
            prompt_index=self._parent.index,
            sample_index=self._sample_index,
            **usage._asdict(),
        )

    def _listed(self, scores: list[Score], asked: bool) -> tuple[list[float] | None, list[dict[int, float]] | None]:
        if not asked:
            return None, None
        alternatives = [score.top for score in scores] if self._params.top_logprobs else None
        return [score.logprob for score in scores], alternatives

    def _prompt_scores(self) -> tuple[list[float | None] | None, list[dict[int, float] | None] | None]:
        """A prompt's first token has no score, and nor have the slots of images."""
        logprobs, alternatives = self._listed(self._parent.prompt_scores, self._params.prompt_logprobs)
        return self._by_prompt_token(logprobs), self._by_prompt_token(alternatives)

    def _by_prompt_token(self, scores: Sequence[T] | None) -> list[T | None] | None:
        if scores is None:
            return None
        listed = [None, *scores]
        for start, stop, _, _ in self._parent.spans.spans if self._parent.spans else ():
            listed[start:stop] = [None] * len(listed[start:stop])
        return listed
