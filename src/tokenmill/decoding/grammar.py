"""Constraints on the output, as masks over the vocabulary. llguidance does the parsing."""

import functools
import json
from collections.abc import Collection
from typing import Any

import numpy as np

from ..checkpoints import Tokenizer
from .params import SamplingParams, constraint_of

# With free whitespace, a small model can pad a document for ever.
_ONE_LINE: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class Matcher:
    """Where one output stands in its grammar."""

    def __init__(self, state: Any, vocabulary: int) -> None:
        self._state, self._vocabulary = state, vocabulary

    def copy(self) -> "Matcher":
        return Matcher(self._state.deep_copy(), self._vocabulary)

    def forbidden(self) -> np.ndarray:
        """Bool [vocabulary]."""
        allowed = np.frombuffer(self._state.compute_bitmask(), np.uint8)
        return np.unpackbits(~allowed, count=self._vocabulary, bitorder="little").view(bool)

    def advance(self, token: int) -> bool:
        """Returns whether the output is now complete, and nothing can follow."""
        self._state.consume_token(token)
        if self._state.is_error():
            raise ValueError(f"the output cannot go on within its constraint: {_first_line(self._state.get_error())}")
        return bool(self._state.is_stopped())


def _first_line(message: str) -> str:
    return message.strip().partition("\n")[0][:300]


class Grammars:
    """Compiles constraints for one tokenizer. Its vocabulary is indexed at the first of them."""

    def __init__(self, tokenizer: Tokenizer, vocabulary: int, eos_ids: Collection[int]) -> None:
        self._source, self._vocabulary = tokenizer, vocabulary
        self._eos_ids = sorted(token for token in eos_ids if token < vocabulary)

    @functools.cached_property
    def _tokenizer(self) -> Any:
        from llguidance import LLTokenizer

        if not self._eos_ids:
            raise ValueError("this model has no end-of-text token, which a constrained output needs")
        try:
            return LLTokenizer(self._source.to_json(), self._vocabulary, self._eos_ids)
        except ValueError as error:
            raise ValueError(f"the output of a model with this tokenizer cannot be constrained: {error}") from None

    def matcher(self, params: SamplingParams) -> Matcher | None:
        if (name := constraint_of(params)) is None:
            return None
        from llguidance import LLMatcher, LLParserLimits

        given = getattr(params, name)
        try:
            if name == "json_schema":
                grammar = LLMatcher.grammar_from_json_schema(json.dumps(given, allow_nan=False), defaults=_ONE_LINE)
            elif name == "regex":
                grammar = LLMatcher.grammar_from_regex(given)
            else:
                options = " | ".join(json.dumps(text, ensure_ascii=False) for text in params.choice or ())
                grammar = LLMatcher.grammar_from_lark(f"start: {options}" if name == "choice" else given)
        except (TypeError, ValueError, RecursionError) as error:
            raise ValueError(f"{name} cannot be enforced: {error}") from None
        state = LLMatcher(self._tokenizer, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
        state.compute_bitmask()  # a grammar that is too complex shows it here
        if problem := state.get_error() or next(iter(state.get_grammar_warnings()), ""):
            raise ValueError(f"{name} cannot be enforced: {problem.strip()[:500]}")
        return Matcher(state, self._vocabulary)
