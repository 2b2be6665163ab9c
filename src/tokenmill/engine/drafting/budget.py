"""Decides which draft tokens are worth their rows, from counts alone."""

import collections
from typing import TYPE_CHECKING, NamedTuple

from ..cost import StepCost

if TYPE_CHECKING:
    from .draft import Draft

_MARGIN = 0.08  # drafts must be expected to speed a step up by so much, since the cost model is rough
_RECORDING = 5.0  # plain steps: about what a new size costs, to be run through Python once and then recorded
_LEAST_SAVING = 0.02  # of all steps. A size that saves less is never recorded
_MOST_SIZES = 32  # half of the recordings that a worker keeps


class _Taken(NamedTuple):
    """A draft token, with the totals of the step that ends with it."""

    draft: "Draft"
    tokens: float
    cost: float


class DraftBudget:
    """The tokens and the cost to expect of the step being planned. It takes only what raises their ratio.

    A token must also speed up its own sequence by a larger factor than it slows down all of them together. That is
    proportional fairness: one sequence's long drafts cannot hold up the rest of a batch.
    """

    def __init__(self, cost: StepCost | None, sequences: int, length: int) -> None:
        """The step decodes so many `sequences`, of mean `length`. Without a `cost`, everything pays."""
        self._model = cost
        self._sequences = sequences
        self._length = length
        self._plain = cost.of_decoding(sequences, length) if cost else 1.0
        self._tokens = float(sequences)
        self._cost = self._plain
        self._drafting = 0.0  # the part of the cost that networks have already spent
        self.taken: list[_Taken] = []

    def _price(self, draft: "Draft") -> float:
        """Returns the cost of one more row for this draft."""
        if (model := self._model) is None:
            return 0
        rows = self._sequences + len(self.taken)
        price = model.of_weights(rows + 1) - model.of_weights(rows) + model.of_attending(len(draft.request.tokens))
        # Recurrent state is copied before a draft, and after a rejection it is updated once more.
        return price + 3 * model.state * (not draft.tokens)

    def pays(self, draft: "Draft", chance: float) -> bool:
        """Whether to add a token to the draft, after which all of it is right with this `chance`."""
        return chance * self._cost >= max(self._tokens, self._sequences * draft.expected) * self._price(draft)

    def take(self, draft: "Draft", chance: float) -> None:
        """Counts a token that is about to be added to the draft."""
        self._tokens += chance
        self._cost += self._price(draft)
        self.taken.append(_Taken(draft=draft, tokens=self._tokens, cost=self._cost - self._drafting))

    def _price_of_pass(self, rows: int, size: float) -> float:
        return size * self._model.of_decoding(rows, self._length) if self._model else 0

    def pass_pays(self, chances: "dict[Draft, float]", size: float) -> bool:
        """Whether to run a network of `size` times the model's for one more token in each of these drafts."""
        price = sum(map(self._price, chances)) + self._price_of_pass(len(chances), size)
        if self._model and not self.taken:
            price += _MARGIN * self._plain
        return bool(chances) and sum(chances.values()) * self._cost >= self._tokens * price

    def take_pass(self, rows: int, size: float) -> None:
        price = self._price_of_pass(rows, size)
        self._cost += price
        self._drafting += price

    def gain(self, count: int) -> float:
        """Returns the plain steps that the first `count` tokens are expected to save, less a margin."""
        _, tokens, cost = self.taken[count - 1]
        return tokens / self._sequences - (1 + _MARGIN) * cost / self._plain

    def keep(self, count: int) -> None:
        """Takes all but the first `count` tokens out of their drafts again."""
        while len(self.taken) > count:
            self.taken.pop().draft.tokens.pop()


class _Size(NamedTuple):
    sequences: int
    rows: int  # without drafts
    draft_rows: int


class _Saving(NamedTuple):
    steps: float  # that a size would have saved
    when: int  # the number of the step that last wanted it


class StepSizes:
    """Each size of step has to be recorded, so there are few, and one is used only once it would have repaid that."""

    def __init__(self) -> None:
        self._savings: collections.OrderedDict[_Size, _Saving] = collections.OrderedDict()  # the oldest use first

    def choose(self, budget: DraftBudget, sequences: int, rows: int, step: int) -> int:
        """Returns how many of the budget's tokens to verify in step number `step`, which has `rows` without them."""
        most = len(budget.taken)
        powers = (2**exponent - rows for exponent in range((rows + most).bit_length()))
        counts = sorted(count for count in {sequences, 2 * sequences, 3 * sequences, *powers} if 0 < count <= most)
        gains = {_Size(sequences, rows, count): gain for count in counts if (gain := budget.gain(count)) > 0}
        if not gains:
            return 0
        best = max(gains, key=gains.__getitem__)
        ready = max(filter(self._is_ready, gains), key=gains.__getitem__, default=None)
        self._credit(best, gains[best] - (gains[ready] if ready else 0), step)
        if (chosen := best if self._is_ready(best) else ready) is None:
            return 0
        self._credit(chosen, 0, step)
        return chosen.draft_rows

    def _is_ready(self, size: _Size) -> bool:
        return size in self._savings and self._savings[size].steps >= _RECORDING

    def _credit(self, size: _Size, steps: float, now: int) -> None:
        saved, when = self._savings.pop(size, (0, now))
        if saved < _RECORDING:
            saved = max(saved - _LEAST_SAVING * (now - when), 0) + steps
        self._savings[size] = _Saving(steps=saved, when=now)
        if len(self._savings) > _MOST_SIZES:
            self._savings.popitem(last=False)
