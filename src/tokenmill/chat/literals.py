"""Values that a model writes as JSON or as Python literals: where one ends, and what it means."""

import ast
import contextlib
import functools
import json
from typing import Any

_JSON_CONSTANTS = {"true": True, "false": False, "null": None}


class Nesting:
    """Follows the brackets and the strings of JSON, or of a Python literal, as its symbols arrive."""

    def __init__(self, *, python: bool = False) -> None:
        self.depth = 0
        self.quote = ""  # that opened the string in progress
        self.escaped = False
        self._python = python
        self._run = ""  # the equal quotes that came last, unless they ended a string that holds something

    def add(self, symbol: str) -> None:
        is_quote = not self.escaped and (symbol == '"' or (self._python and symbol == "'"))
        self._run = (self._run[-2:] if self._run[:1] == symbol else "") + symbol if is_quote else ""
        self.escaped = bool(self.quote) and not self.escaped and symbol == "\\"
        if not self.quote and is_quote:
            self.quote = self._run if self._python and len(self._run) == 3 else symbol
            self._run = symbol * (len(self.quote) == 1)
        elif not self.quote:
            self.depth += (symbol in ("{", "[", "(")) - (symbol in ("}", "]", ")"))
        elif self._run.endswith(self.quote):
            self.quote = ""
            self._run *= len(self._run) == 2  # a third would open a string in triple quotes

    def is_cut_by(self, symbol: str) -> bool:
        """Whether the value ends unfinished before `symbol`: at the end, or at a marker outside a string."""
        return not symbol or (len(symbol) > 1 and not self.quote)


class _JsonConstants(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(_JSON_CONSTANTS[node.id]) if node.id in _JSON_CONSTANTS else node


def _parse_python(text: str) -> Any:
    """Models mix the two languages, as in {'a': true}."""
    return ast.literal_eval(_JsonConstants().visit(ast.parse(text, mode="eval")))


def parse_literal(text: str) -> Any:
    """Returns the value of JSON or of a Python literal. Raises ValueError if it is neither, or JSON cannot hold it."""
    for parse in (functools.partial(json.loads, strict=False), _parse_python):
        with contextlib.suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            value = parse(text.strip())
            json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
            return value
    raise ValueError("the text is no literal")
