"""What a drafter is, what it makes, and how it learns whether that pays."""

import abc
from array import array
from collections.abc import Sequence
from typing import NamedTuple

import torch

from ..request import Request
from ..runner import ModelRunner
from ..scheduler import ScheduledTokens
from .budget import DraftBudget

_PRIOR_TRIALS = 4


class DraftKind(NamedTuple):
    """A class of draft tokens that are likely to be accepted equally often."""

    name: str
    prior: float


class AcceptanceRate:
    """The recent acceptance rate of each kind of draft token. A request's own starts from that of all requests."""

    def __init__(self, memory: float, common: "AcceptanceRate | None" = None) -> None:
        self._memory = memory
        self._common = common
        self._records: dict[DraftKind, tuple[float, float]] = {}  # (hits, trials)

    def of(self, kind: DraftKind) -> float:
        hits, trials = self._records.get(kind, (0, 0))
        return (hits + _PRIOR_TRIALS * (self._common.of(kind) if self._common else kind.prior)) / (
            trials + _PRIOR_TRIALS
        )

    def learn(self, kind: DraftKind, hit: bool | None) -> None:
        """None is a token that was not proposed. The record fades, so that its kind gets another try some time."""
        hits, trials = self._records.get(kind, (0, 0))
        self._records[kind] = hits * self._memory + bool(hit), trials * self._memory + (hit is not None)
        if self._common:
            self._common.learn(kind, hit)


class Draft:
    """The draft tokens that follow a request's tokens in one step."""

    def __init__(self, request: Request, lookahead: int, acceptance: AcceptanceRate) -> None:
        self.request = request
        self.lookahead = lookahead
        self.acceptance = acceptance
        self.tokens = array("i")
        self.chance = 1.0  # that all of them are right
        self.expected = 1.0  # tokens that the sequence gains in this step
        self._known = len(request.tokens)
        self._claims: list[tuple[int, DraftKind]] = []

    def chance_with(self, kind: DraftKind) -> float:
        return self.chance * self.acceptance.of(kind)

    def add(self, token: int, kind: DraftKind) -> None:
        self.tokens.append(token)
        self.chance = self.chance_with(kind)
        self.expected += self.chance
        self.lookahead -= 1
        self._claims.append((token, kind))

    def withhold(self, token: int, kind: DraftKind) -> None:
        """Ends the draft with a token that is not worth a row, but can be judged for free."""
        self._claims.append((token, kind))
        self.lookahead = 0

    def judge(self) -> None:
        for (proposed, kind), token in zip(self._claims, self.request.tokens[self._known :], strict=False):
            self.acceptance.learn(kind, proposed == token)


class Drafter(abc.ABC):
    runner: ModelRunner | None = None  # of its network, if it has one
    wants_hidden = False
    resting = False  # it does without the hidden states of steps that only decode

    def may_draft(self, request: Request) -> bool:
        """Returns False if it has nothing for this request. That must be quick, since it is asked at every step."""
        return True

    @abc.abstractmethod
    def extend(self, drafts: Sequence[Draft], budget: DraftBudget) -> None:
        """Adds to each draft, within its lookahead. Another drafter may have begun it."""

    def follow(self, scheduled: Sequence[ScheduledTokens[Request]], hidden: Sequence[torch.Tensor]) -> None:  # noqa: B027
        """Learns the positions that a step has committed and, if they were kept, their final hidden states."""
