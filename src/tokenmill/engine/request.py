"""One sample's progress."""

import secrets
import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

from .. import limits
from ..decoding import LogitBias, SamplingParams, Score, TextStream, Thinking
from ..structured_output import Matcher
from .outputs import Chunk, Completion, FinishReason
from .sequence import SequenceGroup, SequenceState

_ALTERNATIVES_PER_TOKEN = 4  # finding so many of the best tokens is charged as much as computing a position
_STALLED_SECONDS = 0.05  # of waiting for one mask
_SEED_STRIDE = 0xD1342543DE82EF95  # between the samples of one seed: far from any gap between seeds that people choose


class RequestGroup(SequenceGroup):
    """All samples of one call or HTTP request. Their reader counts the chunks that it has dealt with in `read`."""

    def __init__(self, deliver: Callable[[Chunk], None], client: Hashable = None) -> None:
        super().__init__(client)
        self.read = 0
        self._delivered = 0
        self._deliver = deliver

    @property
    def paused(self) -> bool:
        return self._delivered - self.read >= limits.UNREAD_CHUNKS

    def deliver(self, chunk: Chunk) -> None:
        self._delivered += 1
        self._deliver(chunk)


@dataclass(frozen=True, kw_only=True)
class ParentRequest:
    """What the samples of one prompt have in common."""

    index: int
    prompt: list[int]
    params: SamplingParams
    max_tokens: int
    stop_ids: frozenset[int]
    logit_bias: LogitBias | None
    cache_salt: Hashable
    group: RequestGroup
    prompt_scores: list[Score] = field(default_factory=list)  # from the second token on; the first sample finds them


class Request(SequenceState):
    def __init__(
        self, job: ParentRequest, sample: int, text: TextStream, matcher: Matcher | None, thinking: Thinking | None
    ) -> None:
        super().__init__(job.prompt, job.cache_salt, job.group, job.max_tokens)
        self.job = job
        self.params = job.params
        self.stop_ids = job.stop_ids
        self.matcher = matcher
        self.thinking = thinking
        self.logit_bias = job.logit_bias
        self.drafted = self.confirmed = 0  # guesses that were tried, and that were right
        seed = secrets.randbits(64) if self.params.seed is None else int(self.params.seed) + sample * _SEED_STRIDE
        self.seed = (seed + 2**63) % 2**64 - 2**63
        self.finished = False
        self.mask_asked: float | None = None  # when it gave its last token to its constraint, until that answers
        self._sample = sample
        self._text = text
        self._pieces: list[str] = []
        self._scores: list[Score] = []  # if it asks for them

    @property
    def blocked(self) -> bool:
        return self.mask_asked is not None or self.group.paused

    @property
    def stalled(self) -> bool:
        overdue = self.mask_asked is not None and time.monotonic() - self.mask_asked > _STALLED_SECONDS
        return overdue or self.group.paused

    @property
    def is_prepared(self) -> bool:
        return self.matcher is None or self.matcher.has_process

    @property
    def token_cost(self) -> int:
        is_scoring = bool(self.unscored(self.computed, self.prompt_length))
        return 1 + is_scoring * self.params.top_logprobs // _ALTERNATIVES_PER_TOKEN

    def unscored(self, start: int, stop: int) -> range:
        """The positions among these whose logits are still needed to score the prompt token after them."""
        if not self.params.prompt_logprobs or self._sample:
            return range(0)
        return range(max(start, len(self.job.prompt_scores)), min(stop, self.prompt_length - 1))

    def must_wait(self) -> bool:
        """The first sample scores the prompt for all."""
        unscored = self.params.prompt_logprobs and len(self.job.prompt_scores) < self.prompt_length - 1
        return (self._sample > 0 and unscored) or super().must_wait()

    def reusable(self) -> int:
        unscored = self.unscored(0, self.prompt_length)
        return unscored.start if unscored else super().reusable()

    @property
    def remaining(self) -> int:
        """Tokens that it may still generate."""
        return self.max_length - len(self.tokens)

    def accept(self, token: int, score: Score) -> None:
        """Under a constraint, the token is delivered only by `take_mask`, since it may turn out to be the last."""
        reasons = self.thinking is not None and self.thinking.advance(token)
        self.tokens.append(token)
        if self.params.logprobs:
            self._scores.append(score)
        if reasons or self.matcher is None:
            self._deliver_token(complete=False)
            return
        try:
            self.matcher.advance(token)
            self.mask_asked = time.monotonic()
        except (OSError, ValueError) as error:  # its process could not be started
            self.fail(error)

    def take_mask(self) -> None:
        """Goes on, once its matcher is ready."""
        assert self.matcher is not None
        self.mask_asked = None
        try:
            complete = self.matcher.take_answer()
        except ValueError as error:
            self.fail(error.with_traceback(None))  # whose frames would keep the constraint's process alive
        else:
            self._deliver_token(complete)

    def _deliver_token(self, complete: bool) -> None:
        token = self.tokens[-1]
        ends = token in self.stop_ids
        last = ends or complete or not self.remaining
        may_stop = len(self.tokens) - self.prompt_length > self.params.min_tokens
        text = self._text.add(None if ends else token, last=last, may_stop=may_stop)
        self._emit(text, [token], "stop" if ends or complete or self._text.stopped else "length" if last else None)

    def close(self) -> None:
        """Marks it as finished. A constraint's process ends with the last of its matchers."""
        if self.matcher:
            self.matcher.close()
        self.finished = True
        self.matcher = self.mask_asked = None

    def end_without_output(self) -> None:
        self._emit("", [], "length")

    def fail(self, error: Exception) -> None:
        self._emit("", [], None, error)

    def _emit(self, text: str, tokens: list[int], reason: FinishReason | None, error: Exception | None = None) -> None:
        chunk = Chunk(text)
        chunk.prompt_index = self.job.index
        chunk.sample_index = self._sample
        chunk.token_ids = tokens
        chunk._error = error
        chunk.logprobs, chunk.top_logprobs = self._listed(self._scores[-1:] if tokens else [], self.params.logprobs)
        chunk.prompt_logprobs, chunk.prompt_top_logprobs = (None, None) if self._pieces else self._prompt_scores()
        self._pieces.append(text)
        chunk.completion = self._completion(reason) if reason else None
        if reason or error:
            self.close()
        self.job.group.deliver(chunk)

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
            cached_tokens=self.cached_tokens or 0,
            reasoning_tokens=self.thinking.tokens if self.thinking else 0,
            drafted_tokens=self.drafted,
            accepted_tokens=self.confirmed,
        )
