"""Shares a step's spare rows among the sequences that are decoding, and has the drafters fill them."""

import weakref
from collections.abc import Sequence

import torch

from ...decoding import Speculation
from ..cost import StepCost
from ..request import Request
from ..runner import ModelRunner
from ..scheduler import ScheduledTokens
from .budget import DraftBudget, StepSizes
from .draft import AcceptanceRate, Draft, Drafter

_OWN_MEMORY = 0.97
_COMMON_MEMORY = 0.995
_LONGEST_PAUSE = 16  # steps
_DRAFT_ROWS = 64  # beyond the largest batch. So many already share the cost of reading the weights


def _is_decoding(part: ScheduledTokens[Request]) -> bool:
    request, start, _ = part
    return request.prompt_length <= start == len(request.tokens) - 1


def rows_of_logits(settings: Speculation | None, step_tokens: int, sequences: int) -> int:
    """Returns the most rows of logits that a step may need."""
    if settings is None:
        return sequences
    most = sequences + max(settings.max_tokens, _DRAFT_ROWS) if settings.adaptive else step_tokens
    return max(min(most, step_tokens), sequences)


class Speculator:
    """Its decisions follow from counts of tokens, so the same requests in the same steps get the same drafts."""

    def __init__(self, settings: Speculation, drafters: Sequence[Drafter], runner: ModelRunner, cost: StepCost) -> None:
        self._settings = settings
        self._drafters = drafters
        self.runners = [drafter.runner for drafter in drafters if drafter.runner]  # of the networks that draft
        self._runner = runner
        self._cost = cost if settings.adaptive else None
        self._sizes = StepSizes()
        self._step = 0
        self._next_look = 0  # the first step that may have drafts again
        self._common = AcceptanceRate(_COMMON_MEMORY)
        self._acceptance: weakref.WeakKeyDictionary[Request, AcceptanceRate] = weakref.WeakKeyDictionary()
        self.wants_hidden = False  # of the step that it last drafted for

    def draft(self, scheduled: Sequence[ScheduledTokens[Request]]) -> dict[Request, Draft]:
        """Returns the drafts of this step. Some may be empty, and only have a guess to be judged."""
        decoding = [part.sequence for part in scheduled if _is_decoding(part)]
        has_prompts = len(decoding) < len(scheduled)
        drafts = []
        self._step += 1
        # A prompt's rows already share the reading of the weights.
        if self._step >= self._next_look and not (has_prompts and self._cost):
            drafts = self._draft(decoding, scheduled)
            if self._cost and not any(draft.tokens for draft in drafts):
                # A large batch looks less often, so that looking in vain costs it no more than a small one.
                self._next_look = self._step + min(len(decoding) // 2, _LONGEST_PAUSE)
        self.wants_hidden = any(one.wants_hidden and (has_prompts or not one.resting) for one in self._drafters)
        return {draft.request: draft for draft in drafts}

    def _draft(self, decoding: Sequence[Request], scheduled: Sequence[ScheduledTokens[Request]]) -> list[Draft]:
        hopeful = [request for request in decoding if any(one.may_draft(request) for one in self._drafters)]
        if not hopeful:
            return []
        runner = self._runner
        rows = sum(stop - start for _, start, stop in scheduled)
        spare = min(runner.config.step_tokens - rows, len(runner.logits) - len(scheduled))
        drafts = []
        for index, request in enumerate(hopeful):
            share = min(self._settings.max_tokens, (spare + index) // len(hopeful))
            lookahead = min(share, request.remaining - 1, runner.config.context - len(request.tokens))
            acceptance = self._acceptance.setdefault(request, AcceptanceRate(_OWN_MEMORY, self._common))
            drafts.append(Draft(request, runner.cache.reserve_lookahead(request, lookahead), acceptance))
        length = sum(len(request.tokens) for request in decoding) // len(decoding)
        budget = DraftBudget(self._cost, len(decoding), length)
        for drafter in self._drafters:
            drafter.extend(drafts, budget)
        if self._cost and budget.taken:
            budget.keep(self._sizes.choose(budget, len(decoding), rows, self._step))
        return drafts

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
