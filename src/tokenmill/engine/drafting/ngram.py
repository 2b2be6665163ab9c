"""Prompt lookup: proposes that a sequence goes on as it did after the same tokens before."""

import weakref
from collections.abc import Sequence

from ...decoding.lookup import LONGEST_MATCH, Lookup
from ..request import Request
from .draft import Draft, DraftBudget, Drafter, DraftKind


def _kind(matched: int) -> DraftKind:
    least = max(size for size in (0, 1, 2, 3, 4, 6, 10, 18, LONGEST_MATCH) if size <= matched)
    return DraftKind(f"{least} matched", least / (least + 3))


_KINDS = [_kind(matched) for matched in range(LONGEST_MATCH + 1)]


class NgramDrafter(Drafter):
    def __init__(self, min_ngram: int) -> None:
        self._min_ngram = min_ngram
        self._lookups: weakref.WeakKeyDictionary[Request, Lookup] = weakref.WeakKeyDictionary()

    def extend(self, drafts: Sequence[Draft], budget: DraftBudget) -> None:
        for draft in drafts:
            if (lookup := self._lookups.get(draft.request)) is None:
                lookup = self._lookups[draft.request] = Lookup(self._min_ngram)
            lookup.extend(draft.request.tokens[len(lookup) :])
            if draft.lookahead:
                matched, tokens = lookup.continuation(draft.tokens, draft.lookahead)
                for length, token in enumerate(tokens, matched):
                    kind = _KINDS[min(length, LONGEST_MATCH)]
                    if not budget.take(draft.chance_with(kind)):
                        draft.withhold(token, kind)
                        break
                    draft.add(token, kind)
