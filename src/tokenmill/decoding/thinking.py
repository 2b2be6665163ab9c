"""Where a sequence stands in its reasoning block, and the budget that closes it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ..checkpoints import Tokenizer
from .params import SamplingParams


class Markers(NamedTuple):
    """The ids of the tokens that open and close a reasoning block, as the model's chat format names them."""

    opening: int
    closing: int
    eos_ids: frozenset[int]
    tokenizer: Tokenizer

    def is_blank(self, token: int) -> bool:
        return not self.tokenizer.token_bytes(token).strip()

    def last_in(self, prompt: Sequence[int]) -> int | None:
        """Returns the marker that ends the prompt, if one does. An earlier one may be no more than a user's words."""
        last = next((token for token in reversed(prompt) if not self.is_blank(token)), None)
        return last if last in (self.opening, self.closing) else None


class Thinking:
    """A sequence has one block at most, opened as its prompt ends or its output starts. A constraint waits for it."""

    def __init__(self, markers: Markers, last: int | None, params: SamplingParams, constrained: bool) -> None:
        """`last` is the marker that ends the prompt, as `Markers.last_in` finds it."""
        self.markers = markers
        self.active = last == markers.opening
        self.tokens = 0
        budget = params.thinking_budget
        self._constrained = constrained
        self.may_open = last is None and (budget is not None or not self._constrained)
        self._budget = math.inf if budget is None else budget
        self._must_answer = (budget is not None or self._constrained) and not params.ignore_eos

    def revised(self, token: int) -> int:
        """Returns the token that was drawn, or the closing marker where the block must end instead."""
        gives_up = self._must_answer and token in self.markers.eos_ids
        return self.markers.closing if self.active and (self.tokens + 1 >= self._budget or gives_up) else token

    def advance(self, token: int) -> bool:
        """Returns whether the token belongs to the block, as its markers do."""
        inside = self.active or (self.may_open and token == self.markers.opening)
        self.may_open = self.may_open and not self._constrained and self.markers.is_blank(token)
        self.active = inside and token != self.markers.closing
        self.tokens += inside
        return inside
