"""Where a sequence stands in its reasoning block, and the budget that closes it."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple, Self

from .params import SamplingParams

OPENING, CLOSING = "<think>", "</think>"


class Markers(NamedTuple):
    opening: int
    closing: int
    eos_ids: frozenset[int]

    @classmethod
    def among(cls, ids: Mapping[str, int], eos_ids: Collection[int]) -> Self | None:
        return cls(ids[OPENING], ids[CLOSING], frozenset(eos_ids)) if OPENING in ids and CLOSING in ids else None

    def last_in(self, prompt: Sequence[int]) -> int | None:
        """The marker that the prompt's last turn leaves in force."""
        for token in reversed(prompt):
            if token in self.eos_ids:
                break
            if token in (self.opening, self.closing):
                return token
        return None


class Thinking:
    """A sequence has one block at most, which either its prompt or its output opens. A constraint waits for its end."""

    def __init__(self, markers: Markers, last: int | None, params: SamplingParams) -> None:
        """`last` is from `Markers.last_in`."""
        self.markers, self.active, self.tokens = markers, last == markers.opening, 0
        budget = params.thinking_budget
        self._constrained = params.constrained
        self.may_open = last is None and (budget is not None or not self._constrained)
        self._budget = math.inf if budget is None else budget
        self._must_answer = (budget is not None or self._constrained) and not params.ignore_eos

    def revised(self, token: int) -> int:
        """What takes the place of the token that was drawn."""
        gives_up = self._must_answer and token in self.markers.eos_ids
        return self.markers.closing if self.active and (self.tokens + 1 >= self._budget or gives_up) else token

    def advance(self, token: int) -> bool:
        """Returns whether the token belongs to the block, as its markers do."""
        inside = self.active or (self.may_open and token == self.markers.opening)
        self.may_open &= not (inside or self._constrained)
        self.active = inside and token != self.markers.closing
        self.tokens += inside
        return inside
