"""Prompt lookup: proposes that a sequence goes on as it did after the same tokens before."""

import itertools
import weakref
from collections.abc import Sequence

from ...decoding.lookup import LONGEST_MATCH, Lookup
from ..request import Request
from .budget import DraftBudget
from .draft import Draft, Drafter, DraftKind

# How often the next token follows a match of at least so many tokens, until the engine has its own record.
_PRIORS = {0: 0.0, 1: 0.1, 2: 0.2, 3: 0.4, 4: 0.6, 6: 0.75, 10: 0.88, 18: 0.95, 32: 0.975, LONGEST_MATCH: 0.985}


def _kind(matched: int) -> DraftKind:
    least = max(size for size in _PRIORS if size <= matched)
    return DraftKind(f"{least} matched", _PRIORS[least])


_KINDS = [_kind(matched) for matched in range(LONGEST_MATCH + 1)]


class NgramDrafter(Drafter):
    def __init__(self, min_ngram: int) -> None:
        self._min_ngram = min_ngram
        self._lookups: weakref.WeakKeyDictionary[Request, Lookup] = weakref.WeakKeyDictionary()

    def may_draft(self, request: Request) -> bool:
        if (lookup := self._lookups.get(request)) is None:
            lookup = self._lookups[request] = Lookup(self._min_ngram, request.tokens)
        return lookup.catch_up(request.tokens)

    def extend(self, drafts: Sequence[Draft], budget: DraftBudget) -> None:
        """The drafts grow in turns, a token at a time, so that those that come first do not use up the budget."""
        growing = []
        for draft in drafts:
            if draft.lookahead and (self.may_draft(draft.request) or draft.tokens):
                matched, tokens = self._lookups[draft.request].continuation(draft.tokens, draft.lookahead)
                if images := draft.request.parent.images:  # a quotation ends at an image
                    slot = draft.request.tokens[images[0].spans[0].start]
                    tokens = list(itertools.takewhile(slot.__ne__, tokens))
                growing.append((draft, matched, tokens))
        depth = 0
        while growing := [
            (draft, size, tokens) for draft, size, tokens in growing if draft.lookahead and depth < len(tokens)
        ]:
            for draft, matched, tokens in growing:
                kind = _KINDS[min(matched + depth, LONGEST_MATCH)]
                if budget.pays(draft, chance := draft.chance_with(kind)):
                    budget.take(draft, chance)
                    draft.add(tokens[depth], kind)
                else:
                    draft.withhold(tokens[depth], kind)
            depth += 1
