"""Shares a step's spare rows among the sequences that are decoding, and has the drafters fill them."""

import weakref
from collections.abc import Sequence

import torch

from ...decoding import Speculation
from ..request import Request
from ..runner import ModelRunner
from ..scheduler import ScheduledTokens
from .draft import AcceptanceRate, Draft, DraftBudget, Drafter

_LONGEST_BACKLOG = 4  # a sequence with more tokens to compute catches up before it drafts again
_OWN_MEMORY = 0.97
_COMMON_MEMORY = 0.995


def _is_decoding(part: ScheduledTokens[Request]) -> bool:
    request, start, stop = part
    return stop == len(request.tokens) and start >= max(request.prompt_length, stop - _LONGEST_BACKLOG)


def _round_off(drafts: Sequence[Draft], rows: int) -> None:
    """Shortens drafts until the step, with its other `rows`, has 1, 2, 3, 4, 6, 8, 12, 16, 24... if it can.

    Each size of step has to be recorded once, and these also fill the matmul's tiles.
    """
    total = rows + sum(len(draft.tokens) for draft in drafts)
    excess = total % (1 << max(total.bit_length() - 2, 0))
    for _ in range(excess if total - excess > rows else 0):
        max(drafts, key=lambda draft: len(draft.tokens)).tokens.pop()


class Speculator:
    def __init__(self, settings: Speculation, drafters: Sequence[Drafter], runner: ModelRunner) -> None:
        self._settings = settings
        self._drafters = drafters
        self._runner = runner
        runner.timed = settings.adaptive
        self.wants_hidden = any(drafter.wants_hidden for drafter in drafters)
        self._common = AcceptanceRate(_COMMON_MEMORY)
        self._acceptance: weakref.WeakKeyDictionary[Request, AcceptanceRate] = weakref.WeakKeyDictionary()

    def draft(self, scheduled: Sequence[ScheduledTokens[Request]]) -> dict[Request, Draft]:
        decoding = [part.sequence for part in scheduled if _is_decoding(part)]
        rows = sum(stop - start for _, start, stop in scheduled)
        spare = self._runner.config.step_tokens - rows
        drafts = []
        for index, request in enumerate(decoding):
            share = min(self._settings.max_tokens, (spare + index) // len(decoding))
            lookahead = min(share, request.remaining - 1, self._runner.config.context - len(request.tokens))
            acceptance = self._acceptance.setdefault(request, AcceptanceRate(_OWN_MEMORY, self._common))
            drafts.append(Draft(request, self._runner.cache.reserve_lookahead(request, lookahead), acceptance))
        cost = self._runner.cost
        budget = DraftBudget(len(drafts), cost.line() if self._settings.adaptive else None, cost.steps > 0)
        for drafter in self._drafters:
            drafter.extend(drafts, budget)
        if self._settings.adaptive:
            _round_off(drafts, rows)
        return {draft.request: draft for draft in drafts}

    def follow(
        self,
        drafts: dict[Request, Draft],
        scheduled: Sequence[ScheduledTokens[Request]],
        hidden: Sequence[torch.Tensor],
    ) -> None:
        for draft in drafts.values():
            draft.judge()
        for drafter in self._drafters:
            drafter.follow(scheduled, hidden)
