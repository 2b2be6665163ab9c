"""Joins a model's vocabulary and a request's settings to `structured_output`."""

import functools
from collections.abc import Collection

import numpy as np

from ..checkpoints import Tokenizer
from ..structured_output import Grammar, GrammarCompiler, JsonSchema, Vocabulary
from .params import SamplingParams


def vocabulary_of(tokenizer: Tokenizer, vocab_size: int, eos_ids: Collection[int]) -> Vocabulary:
    """Returns the model's tokens as a grammar sees them. The tokenizer may know more than the model, or fewer."""
    ends = sorted(token for token in eos_ids if token < vocab_size)
    if not ends:
        raise ValueError("this model has no end-of-text token, which a constrained output needs")
    special = {*tokenizer.silent_ids, *tokenizer.marker_ids.values(), *ends}
    return Vocabulary(
        tokens=[tokenizer.token_bytes(token) for token in range(vocab_size)],
        special_ids=sorted(token for token in special if token < vocab_size),
        eos_ids=ends,
        tokenizer=tokenizer.to_json(),
    )


class Grammars(GrammarCompiler):
    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_ids: Collection[int]) -> None:
        super().__init__(functools.partial(vocabulary_of, tokenizer, vocab_size, eos_ids))


def grammar_of(params: SamplingParams) -> Grammar | None:
    """Returns the constraint among these settings, if there is one."""
    if params.json_schema is not None:
        return Grammar.of_schema(JsonSchema(params.json_schema))
    if params.regex is not None:
        return Grammar(label="regex", regex=params.regex)
    if params.choice is not None:
        return Grammar(label="choice", choice=params.choice)
    if params.grammar is not None:
        return Grammar(label="grammar", rules=params.grammar)
    return None


def forbidden_tokens(mask: bytes, vocab_size: int) -> np.ndarray:
    """Unpacks a matcher's mask into bool [vocab_size]."""
    return np.unpackbits(~np.frombuffer(mask, np.uint8), count=vocab_size, bitorder="little").view(bool)
