"""One sample's progress."""

import secrets
import time

import numpy as np
import torch

from ..decoding import Score, TextStream, Thinking
from ..images import PreparedImage
from ..layers.vision import Stages
from ..structured_output import Matcher
from .output_processor import OutputProcessor, Usage
from .outputs import Chunk, FinishReason
from .parent_request import ParentRequest
from .sequence import SequenceState

_ALTERNATIVES_PER_TOKEN = 4  # finding so many of the best tokens is charged as much as computing a position
_STALLED_SECONDS = 0.05  # of waiting for one mask
_SEED_STRIDE = 0xD1342543DE82EF95  # between the samples of one seed: far from any gap between seeds that people choose


class Request(SequenceState):
    """One sample of one prompt: what the scheduler, the sampler and the drafters know of it."""

    def __init__(
        self,
        parent: ParentRequest,
        sample_index: int,
        text: TextStream,
        matcher: Matcher | None,
        thinking: Thinking | None,
    ) -> None:
        super().__init__(parent.prompt, parent.cache_salt, parent.group, parent.max_tokens)
        self.parent = parent
        self.params = parent.params
        self.adapter = parent.adapter
        self.token_types = parent.token_types
        self.indivisible = parent.indivisible
        self.images = parent.spans
        self.image_rows: dict[bytes, torch.Tensor] = {}  # from the tower, by the image's digest
        self.encoding: tuple[PreparedImage, Stages[torch.Tensor]] | None = None  # an image that is in the tower
        self.stop_ids = parent.stop_ids
        self.matcher = matcher
        self.thinking = thinking
        self.logit_bias = parent.logit_bias
        self.drafted_tokens = 0
        self.accepted_tokens = 0
        seed = secrets.randbits(64) if self.params.seed is None else int(self.params.seed) + sample_index * _SEED_STRIDE
        self.seed = (seed + 2**63) % 2**64 - 2**63
        self.finished = False
        self.mask_asked: float | None = None  # when it gave its last token to its constraint, until that answers
        self.sample_index = sample_index
        self._output = OutputProcessor(parent, sample_index, text)
        self._last_score = Score(logprob=0.0, top={})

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
        """Returns the positions among these whose logits are still needed to score the prompt token after them."""
        if not self.params.prompt_logprobs or self.sample_index:
            return range(0)
        return range(max(start, len(self.parent.prompt_scores)), min(stop, self.prompt_length - 1))

    def must_wait(self) -> bool:
        """The first sample scores the prompt for all."""
        unscored = self.params.prompt_logprobs and len(self.parent.prompt_scores) < self.prompt_length - 1
        return (self.sample_index > 0 and unscored) or super().must_wait()

    def reusable(self) -> int:
        unscored = self.unscored(0, self.prompt_length)
        needed = unscored or self.parent.pooled
        return needed.start if needed else super().reusable()

    @property
    def remaining(self) -> int:
        """The number of tokens that it may still generate."""
        return self.max_length - len(self.tokens)

    def accept(self, token: int, score: Score) -> None:
        """Under a constraint, the token is delivered only by `take_mask`, since it may turn out to be the last."""
        is_reasoning = self.thinking is not None and self.thinking.advance(token)
        self.tokens.append(token)
        self._last_score = score
        if is_reasoning or self.matcher is None:
            self._deliver_last_token(ends_grammar=False)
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
            ends_grammar = self.matcher.take_answer()
        except ValueError as error:
            self.fail(error.with_traceback(None))  # whose frames would keep the constraint's process alive
        else:
            self._deliver_last_token(ends_grammar=ends_grammar)

    def end_without_output(self, pooled: np.ndarray | None = None) -> None:
        chunk = self._output.chunk()
        chunk._pooled = pooled
        self._deliver(chunk, "length")

    def close(self) -> None:
        """Marks it as finished. A constraint's process ends with the last of its matchers."""
        if self.matcher:
            self.matcher.close()
        self.finished = True
        self.matcher = self.mask_asked = self.encoding = None
        self.image_rows.clear()

    def _deliver_last_token(self, *, ends_grammar: bool) -> None:
        self._deliver(*self._output.add(self.tokens[-1], self._last_score, ends_grammar=ends_grammar))

    def fail(self, error: Exception) -> None:
        self.close()
        self.parent.group.deliver(self._output.chunk(error=error))

    def _deliver(self, chunk: Chunk, reason: FinishReason | None) -> None:
        if reason:
            usage = Usage(
                cached_tokens=self.cached_tokens or 0,
                reasoning_tokens=self.thinking.tokens if self.thinking else 0,
                drafted_tokens=self.drafted_tokens,
                accepted_tokens=self.accepted_tokens,
            )
            chunk.completion = self._output.completion(reason, usage)
            self.close()
        self.parent.group.deliver(chunk)
