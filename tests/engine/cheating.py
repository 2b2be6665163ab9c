"""A drafter whose hits and misses a test controls."""

import random

from tokenmill import LLM, Speculation
from tokenmill.engine.drafting.draft import Drafter, DraftKind


class Cheat(Drafter):
    """Knows the answers, and spoils some of its guesses."""

    def __init__(self, outputs, faults):
        self.texts = {
            (out.prompt_index, out.sample_index): out.prompt_token_ids + out.token_ids + [9] * 30 for out in outputs
        }
        self.faults, self.random = faults, random.Random(0)

    def extend(self, drafts, budget):
        for draft in drafts:
            request = draft.request
            for token in self.texts[request.parent.index, request.sample_index][len(request.tokens) :][
                : draft.lookahead
            ]:
                draft.add(3 if self.random.random() < self.faults else token, DraftKind("cheat", 1))


def cheated(folder, prompts, params, faults, known=None, **options):
    """(outputs without guesses, outputs with them)"""
    expected = LLM(folder, speculate=None, **options).generate(prompts, params)
    llm = LLM(folder, speculate=Speculation("ngram", adaptive=False), **options)
    llm._loaded.engine._speculator._drafters = [Cheat(known or expected, faults)]
    outputs = llm.generate(prompts, params)
    assert llm._loaded.engine.status().pages_used == 0
    return expected, outputs
