"""Drafters that run a network, a token at a time.

Its layers belong to the cache's group with full attention, and it fills every page that a step completes. So prefix
hits and preemption work for it too, without the scheduler's knowing.
"""

import abc
import itertools
import weakref
from array import array
from collections.abc import Sequence
from typing import cast

import torch

from ...cache import PAGE_SIZE
from ...models import MTPHead
from ..request import Request
from ..runner import ModelInput, ModelRunner
from ..scheduler import ScheduledTokens
from .budget import DraftBudget
from .draft import Draft, Drafter, DraftKind

_KINDS = [DraftKind(f"pass {depth}", 0.7) for depth in range(3)]


def _last_rows(inputs: Sequence[ModelInput]) -> list[int]:
    return [total - 1 for total in itertools.accumulate(len(given.tokens) for given in inputs)]


class _Stepwise(Drafter):
    def __init__(self, runner: ModelRunner, steps: int, vocabulary: int, size: float) -> None:
        """`vocabulary` is the main model's, which may be padded otherwise. A pass costs `size` times one of that."""
        self._size = size
        self.runner = self._runner = runner
        self._steps = steps
        self._vocabulary = vocabulary

    @abc.abstractmethod
    def _can_draft(self, draft: Draft) -> bool: ...

    @abc.abstractmethod
    def _predict(self, drafts: Sequence[Draft]) -> None:
        """Leaves the logits after each draft in the runner."""

    def _worthwhile(self, drafts: Sequence[Draft], kind: DraftKind, budget: DraftBudget) -> list[Draft]:
        """Returns the drafts for which a pass pays. For the others, the record of this kind of token fades."""
        chances = {draft: chance for draft in drafts if budget.pays(draft, chance := draft.chance_with(kind))}
        chosen = list(chances) if budget.pass_pays(chances, self._size) else []
        for draft in drafts:
            if draft not in chosen:
                draft.acceptance.learn(kind, None)
        return chosen

    def extend(self, drafts: Sequence[Draft], budget: DraftBudget) -> None:
        for depth in range(self._steps):
            kind = _KINDS[min(depth, len(_KINDS) - 1)]
            able = [draft for draft in drafts if draft.lookahead and self._can_draft(draft)]
            if not (drafts := self._worthwhile(able, kind, budget)):
                return
            budget.take_pass(len(drafts), self._size)
            self._predict(drafts)
            best = self._runner.logits[: len(drafts), : self._vocabulary].numpy(force=True).argmax(1)
            for draft, token in zip(drafts, best.tolist(), strict=True):
                budget.take(draft, draft.chance_with(kind))
                draft.add(token, kind)


class ModelDrafter(_Stepwise):
    """Asks a smaller model, which catches up with a sequence only when it is asked or a page is complete."""

    def __init__(self, runner: ModelRunner, steps: int, vocabulary: int, size: float) -> None:
        super().__init__(runner, steps, vocabulary, size)
        self._known: weakref.WeakKeyDictionary[Request, int] = weakref.WeakKeyDictionary()  # tokens in its cache
        self._settled: weakref.WeakKeyDictionary[Request, int] = weakref.WeakKeyDictionary()  # and in the main one

    def _can_draft(self, draft: Draft) -> bool:
        return len(draft.request.tokens) + len(draft.tokens) <= self._runner.config.context

    def _input(self, request: Request, stop: int, drafted: Sequence[int] = ()) -> ModelInput:
        """Pages that were complete before this step are filled, if need be by the sequence that they came from."""
        known = self._known.get(request, 0)
        whole_pages = request.computed // PAGE_SIZE * PAGE_SIZE
        start = min(max(known, whole_pages), stop + len(drafted) - 1)
        tokens = [*request.tokens[start:stop], *drafted[max(start - stop, 0) :]]
        self._known[request] = stop + len(drafted)
        return ModelInput(
            request, start, array("i", [min(token, self._runner.model.vocab_size - 1) for token in tokens])
        )

    def _predict(self, drafts: Sequence[Draft]) -> None:
        inputs = [self._input(draft.request, len(draft.request.tokens), draft.tokens) for draft in drafts]
        self._runner.run(inputs, _last_rows(inputs))

    def follow(self, scheduled: Sequence[ScheduledTokens[Request]], hidden: Sequence[torch.Tensor]) -> None:
        inputs = []
        for request, start, stop in scheduled:
            resumed = self._settled.get(request) != start
            self._settled[request] = stop
            self._known[request] = known = min(self._known.get(request, 0), start if resumed else stop)
            end = min(stop, self._runner.config.context)
            if max(known, start // PAGE_SIZE * PAGE_SIZE) < end // PAGE_SIZE * PAGE_SIZE:
                inputs.append(self._input(request, end))
        if inputs:
            self._runner.run(inputs, [])


class MTPDrafter(_Stepwise):
    """Asks the checkpoint's own head. Its position p joins the main model's hidden state there with token p + 1.

    So the last position of a prefix hit may have seen another sequence's next token, which can only cost a few drafts.
    """

    wants_hidden = True

    def __init__(self, runner: ModelRunner, head: MTPHead, steps: int, size: float, *, may_rest: bool) -> None:
        """If it `may_rest`, it skips decoded tokens while it does not pay. The gaps in its cache cost only drafts."""
        super().__init__(runner, steps, head.vocab_size, size)
        self._may_rest = may_rest
        self._head = head
        # (tokens that it has seen, the head's hidden state after them)
        self._last: weakref.WeakKeyDictionary[Request, tuple[int, torch.Tensor]] = weakref.WeakKeyDictionary()

    def _can_draft(self, draft: Draft) -> bool:
        return bool(draft.tokens) or self._last.get(draft.request, (0,))[0] == len(draft.request.tokens)

    def extend(self, drafts: Sequence[Draft], budget: DraftBudget) -> None:
        if self._may_rest:
            self.resting = not self._worthwhile([draft for draft in drafts if draft.lookahead], _KINDS[0], budget)
        if not self.resting:
            super().extend(drafts, budget)

    def _predict(self, drafts: Sequence[Draft]) -> None:
        states = self._head.inputs[: len(drafts)]
        torch.stack([self._last[draft.request][1] for draft in drafts], out=states)
        if not drafts[0].tokens:
            self._runner.executor.compute_logits(states, self._runner.logits[: len(drafts)])
            return
        inputs = [ModelInput(d.request, len(d.request.tokens) + len(d.tokens) - 2, d.tokens[-1:]) for d in drafts]
        self._run(inputs, _last_rows(inputs))

    def follow(self, scheduled: Sequence[ScheduledTokens[Request]], hidden: Sequence[torch.Tensor]) -> None:
        if not hidden:
            return
        inputs = []
        row = 0
        for (request, start, stop), states in zip(scheduled, hidden, strict=True):
            if tokens := request.tokens[start + 1 : stop + 1]:
                inputs.append(ModelInput(request, start, tokens))
                self._head.receive(states[: len(tokens)], row)
                row += len(tokens)
        if inputs:
            self._run(inputs, [])

    def _run(self, inputs: Sequence[ModelInput], sampled: list[int]) -> None:
        for given, state in zip(inputs, self._runner.run(inputs, sampled, _last_rows(inputs)).clone(), strict=True):
            self._last[cast(Request, given.sequence)] = given.stop + 1, state
