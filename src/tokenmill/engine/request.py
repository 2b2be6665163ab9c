"""One sample's progress."""

import secrets
from collections.abc import Callable
from dataclasses import dataclass, field

from ..decoding import Matcher, SamplingParams, Score, TextStream, Thinking
from .outputs import Chunk, Completion, FinishReason
from .scheduler import Sequence

_SEED_STRIDE = 0xD1342543DE82EF95  # between the samples of one seed: far from any gap between seeds that people choose


@dataclass(frozen=True)
class Job:
    """What the samples of one prompt have in common."""

    index: int
    prompt: list[int]
    params: SamplingParams
    max_tokens: int
    stop_ids: frozenset[int]
    root: int
    deliver: Callable[[Chunk], None]
    prompt_scores: list[Score] = field(default_factory=list)  # from the second token on; the first sample finds them


class Request(Sequence):
    def __init__(
        self, job: Job, sample: int, text: TextStream, matcher: Matcher | None, thinking: Thinking | None
    ) -> None:
        super().__init__(job.prompt, job.root)
        self.job, self.params, self.prompt_length = job, job.params, len(job.prompt)
        self.stop_ids, self.matcher, self.thinking = job.stop_ids, matcher, thinking
        self.drafted = self.confirmed = 0  # guesses that were tried, and that were right
        seed = secrets.randbits(64) if self.params.seed is None else int(self.params.seed) + sample * _SEED_STRIDE
        self.seed = (seed + 2**63) % 2**64 - 2**63
        self.finished = False
        self._sample, self._text = sample, text
        self._pieces: list[str] = []
        self._scores: list[Score] = []

    def unscored(self, start: int, stop: int) -> range:
        """The positions among these whose logits are still needed to score the prompt token after them."""
        if not self.params.prompt_logprobs or self._sample:
            return range(0)
        return range(max(start, len(self.job.prompt_scores)), min(stop, self.prompt_length - 1))

    def must_wait(self) -> bool:
        """The first sample scores the prompt for all."""
        return self._sample > 0 and self.params.prompt_logprobs and len(self.job.prompt_scores) < self.prompt_length - 1

    def reusable(self) -> int:
        unscored = self.unscored(0, self.prompt_length)
        return unscored.start if unscored else super().reusable()

    @property
    def remaining(self) -> int:
        """Tokens that it may still generate."""
        return self.job.max_tokens - len(self._scores)

    def accept(self, token: int, score: Score) -> None:
        reasons = self.thinking is not None and self.thinking.advance(token)
        try:
            complete = not reasons and self.matcher is not None and self.matcher.advance(token)
        except ValueError as error:
            self.fail(error)
            return
        self.tokens.append(token)
        self._scores.append(score)
        count, ends = len(self._scores), token in self.stop_ids
        last = ends or complete or count == self.job.max_tokens
        text = self._text.add(None if ends else token, last=last, may_stop=count > self.params.min_tokens)
        self._emit(text, [token], "stop" if ends or complete or self._text.stopped else "length" if last else None)

    def end_without_output(self) -> None:
        self._emit("", [], "length")

    def fail(self, error: Exception) -> None:
        self._emit("", [], None, error)

    def _emit(self, text: str, tokens: list[int], reason: FinishReason | None, error: Exception | None = None) -> None:
        chunk = Chunk(text)
        chunk.prompt_index, chunk.sample_index, chunk.token_ids = self.job.index, self._sample, tokens
        chunk._error = error
        chunk.logprobs, chunk.top_logprobs = self._listed(self._scores[-1:] if tokens else [], self.params.logprobs)
        chunk.prompt_logprobs, chunk.prompt_top_logprobs = (None, None) if self._pieces else self._prompt_scores()
        self._pieces.append(text)
        chunk.completion = self._completion(reason) if reason else None
        self.finished = reason is not None or error is not None
        self.job.deliver(chunk)

    def _listed(self, scores: list[Score], asked: bool) -> tuple[list[float] | None, list[dict[int, float]] | None]:
        if not asked:
            return None, None
        tops = [score.top for score in scores] if self.params.top_logprobs else None
        return [score.logprob for score in scores], tops

    def _prompt_scores(self) -> tuple[list[float | None] | None, list[dict[int, float] | None] | None]:
        logprobs, tops = self._listed(self.job.prompt_scores, self.params.prompt_logprobs)
        return None if logprobs is None else [None, *logprobs], None if tops is None else [None, *tops]

    def _completion(self, reason: FinishReason) -> Completion:
        logprobs, tops = self._listed(self._scores, self.params.logprobs)
        prompt_logprobs, prompt_tops = self._prompt_scores()
        return Completion(
            text="".join(self._pieces),
            token_ids=self.tokens[self.prompt_length :].tolist(),
            finish_reason=reason,
            prompt_token_ids=list(self.job.prompt),
            logprobs=logprobs,
            top_logprobs=tops,
            prompt_logprobs=prompt_logprobs,
            prompt_top_logprobs=prompt_tops,
            prompt_index=self.job.index,
            sample_index=self._sample,
            cached_tokens=self.found or 0,
            reasoning_tokens=self.thinking.tokens if self.thinking else 0,
            drafted_tokens=self.drafted,
            accepted_tokens=self.confirmed,
        )
