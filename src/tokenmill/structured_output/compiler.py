"""From a grammar and a vocabulary to llguidance's matcher. This runs only in a constraint's own process."""

import itertools
import json
from typing import Any

import tokenizers
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from llguidance.gbnf_to_lark import any_to_lark

from .fork_server import Vocabulary
from .grammar import Grammar
from .members import lark_string, member_rules
from .quoted import quoted_rules
from .schema import enforceable

_LONGEST_MESSAGE = 300
# Well above llguidance's defaults, which guard a shared process. Here time and memory have limits of their own.
_PARSER_LIMITS = LLParserLimits(
    max_items_in_row=50_000,
    initial_lexer_fuel=1_000_000_000,
    step_lexer_fuel=20_000_000,
    step_max_items=2_000_000,
    max_grammar_size=5_000_000,
    verbose_errors=False,
)


class _Tokenizer:
    """llguidance calls this to encode the text that a grammar forces, as the model would write it."""

    bos_token_id = None

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.tokens = vocabulary.tokens
        self.special_token_ids = vocabulary.special_ids
        self.eos_token_id = vocabulary.eos_ids[0]
        self._backend = tokenizers.Tokenizer.from_str(vocabulary.tokenizer)
        special = set(vocabulary.special_ids)
        self._text_of = {index: text for index, text in enumerate(self.tokens) if text and index not in special}
        self._byte_ids = {text[0]: index for index, text in self._text_of.items() if len(text) == 1}

    def __call__(self, text: bytes) -> list[int]:
        """Returns ids that spell exactly this text, with no special token and no space put in front."""
        for lead in ("", "\n"):  # SentencePiece then puts its space before the lead, which is cut off
            ids = self._backend.encode(lead + text.decode(), add_special_tokens=False).ids
            tail = list(itertools.takewhile(self._text_of.__contains__, reversed(ids)))
            lengths = itertools.accumulate(len(self._text_of[token]) for token in tail)
            kept = tail[: sum(length <= len(text) for length in lengths)][::-1]
            if b"".join(self._text_of[token] for token in kept) == text:
                return kept
        return [self._byte_ids[byte] for byte in text if byte in self._byte_ids]


def index_vocabulary(vocabulary: Vocabulary) -> LLTokenizer:
    return LLTokenizer(TokenizerWrapper(_Tokenizer(vocabulary)), eos_token=vocabulary.eos_ids)


def first_line(message: str) -> str:
    """Returns the first line of one of llguidance's messages. The others quote the grammar."""
    return message.strip().partition("\n")[0][:_LONGEST_MESSAGE]


def _schema_problem(schema: dict[str, Any]) -> str:
    grammar = json.dumps({"grammars": [{"json_schema": schema}]})
    _, messages = LLMatcher.validate_grammar_with_warnings(grammar, limits=_PARSER_LIMITS)
    if not messages:
        return ""
    lines = [line.strip() for line in messages[0].splitlines()]
    return first_line(next((line.removeprefix("error: ") for line in lines if line.startswith("error: ")), lines[0]))


def _source(grammar: Grammar) -> str:
    if grammar.regex is not None:
        return LLMatcher.grammar_from_regex(grammar.regex)
    if grammar.choice is not None:  # as one terminal, which the lexer matches at a cost that does not grow
        options = " | ".join(map(lark_string, grammar.choice))
        return LLMatcher.grammar_from_lark(f"start: CHOICE\nCHOICE: {options}")
    try:
        rules = [any_to_lark(grammar.rules or "")]
    except Exception as error:  # the converter raises no narrower class
        raise ValueError(f"it is neither Lark nor GBNF: {first_line(str(error))}") from None
    for name, schema in grammar.schemas.items():
        try:
            root = enforceable(schema, _schema_problem)
            if schema.members:
                rules += (quoted_rules if schema.members.quote else member_rules)(
                    name, root, schema.members, schema.strict
                )
            else:
                rules.append(f"{name}: %json {json.dumps(root)}")
        except ValueError as error:
            raise ValueError(error if schema.label == grammar.label else f"in {schema.label}, {error}") from None
    return LLMatcher.grammar_from_lark("\n".join(rules))


def _after_lead(lead: str, source: str) -> str:
    """Puts a Lark expression before a grammar, which keeps its own names and its own rules for white space."""
    first, *others = json.loads(source)["grammars"] if source.startswith("{") else [{"lark_grammar": source}]
    return json.dumps({"grammars": [{"lark_grammar": f"start: {lead} @body"}, first | {"name": "body"}, *others]})


def compile_grammar(grammar: Grammar, tokenizer: LLTokenizer) -> tuple[LLMatcher, bytes]:
    """Returns a matcher at the start of the grammar, and its first mask. Raises ValueError with the cause."""
    source = _after_lead(grammar.lead, _source(grammar)) if grammar.lead else _source(grammar)
    matcher = LLMatcher(tokenizer, source, log_level=0, limits=_PARSER_LIMITS)
    mask = matcher.compute_bitmask()
    if problem := matcher.get_error() or next(iter(matcher.get_grammar_warnings()), ""):
        raise ValueError(first_line(problem) if grammar.schemas else problem.strip()[:_LONGEST_MESSAGE])
    return matcher, mask
