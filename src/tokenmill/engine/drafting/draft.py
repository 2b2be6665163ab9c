"""What a drafter is, what it makes, and how it learns whether that pays."""

import abc
from array import array
from collections.abc import Sequence
from typing import NamedTuple

import torch

from ..cost import Line
from ..request import Request
from ..scheduler import ScheduledTokens

_PRIOR_TRIALS = 4


class Kind(NamedTuple):
    """Guesses that are likely to fare alike."""

    name: str
    prior: float


class AcceptanceRate:
    """How often each kind of guess has been right of late. A request's own odds start from those of all requests."""

    def __init__(self, memory: float, common: "AcceptanceRate | None" = None) -> None:
        self._memory = memory
        self._common = common
        self._records: dict[Kind, tuple[float, float]] = {}  # (hits, trials)

    def of(self, kind: Kind) -> float:
        hits, trials = self._records.get(kind, (0, 0))
        return (hits + _PRIOR_TRIALS * (self._common.of(kind) if self._common else kind.prior)) / (
            trials + _PRIOR_TRIALS
        )

    def learn(self, kind: Kind, hit: bool | None) -> None:
        """None is a guess that was not made. The record fades, so that its kind gets another try some time."""
        hits, trials = self._records.get(kind, (0, 0))
        self._records[kind] = hits * self._memory + bool(hit), trials * self._memory + (hit is not None)
        if self._common:
            self._common.learn(kind, hit)


class Draft:
    """The guesses that follow a request's tokens in one step."""

    def __init__(self, request: Request, room: int, odds: AcceptanceRate) -> None:
        self.request = request
        self.room = room
        self.odds = odds
        self.tokens = array("i")
        self.chance = 1.0  # that all of them are right
        self._known = len(request.tokens)
        self._claims: list[tuple[int, Kind]] = []

    def chance_with(self, kind: Kind) -> float:
        return self.chance * self.odds.of(kind)

    def add(self, token: int, kind: Kind) -> None:
        self.tokens.append(token)
        self.chance, self.room = self.chance_with(kind), self.room - 1
        self._claims.append((token, kind))

    def withhold(self, token: int, kind: Kind) -> None:
        """Ends the draft with a guess that is not worth a row, but can be judged for free."""
        self._claims.append((token, kind))
        self.room = 0

    def judge(self) -> None:
        for (guess, kind), token in zip(self._claims, self.request.tokens[self._known :], strict=False):
            self.odds.learn(kind, guess == token)


class DraftBudget:
    """The tokens and the seconds to expect of the step being planned. It takes only what raises their ratio."""

    def __init__(self, sequences: int, cost: Line | None, measured: bool) -> None:
        """Without a `cost`, everything pays."""
        self._cost = cost or Line(1, 0)
        self._measured = measured and cost is not None
        self._tokens, self._seconds = float(sequences), self._cost.at(sequences)

    def pays(self, tokens: float, rows: int = 1, seconds: float = 0) -> bool:
        return tokens * self._seconds >= self._tokens * self._price(rows, seconds)

    def take(self, tokens: float, rows: int = 1, seconds: float = 0) -> bool:
        """`tokens` are expected for so many `rows` in the step, and `seconds` of drafting."""
        if pays := self.pays(tokens, rows, seconds):
            self._tokens, self._seconds = self._tokens + tokens, self._seconds + self._price(rows, seconds)
        return pays

    def _price(self, rows: int, seconds: float) -> float:
        return rows * self._cost.per_row + seconds * self._measured


class Drafter(abc.ABC):
    wants_hidden = False

    @abc.abstractmethod
    def extend(self, drafts: Sequence[Draft], pace: DraftBudget) -> None:
        """Adds to each draft, within its room. Another drafter may have begun it."""

    def follow(self, spans: Sequence[ScheduledTokens[Request]], hidden: Sequence[torch.Tensor]) -> None:  # noqa: B027
        """Learns the positions that a step has settled and, if it `wants_hidden`, each span's final hidden states."""
