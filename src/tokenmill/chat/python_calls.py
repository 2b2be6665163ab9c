"""Calls in Python's syntax, f(x=1, y="a"), which several families write between markers of their own."""

from collections.abc import Mapping
from typing import Any

from ..structured_output import MemberSyntax, lark_string
from .call_rules import CallRules
from .history import to_json
from .literals import Nesting, parse_literal
from .scanner import Reading, Scanner

_KEYWORDS = MemberSyntax(before_key="", after_key="=", after_value="", separator=", ", python_constants=True)


def read_literal(scanner: Scanner, ends: tuple[str, ...]) -> Reading[str | None]:
    """Returns a value as JSON, or None if it is cut short before one of `ends`. What is no literal is a string."""
    nesting = Nesting(python=True)
    symbols: list[str] = []
    while not nesting.is_cut_by(symbol := (yield from scanner.peek())):
        if symbol in ends and nesting.depth <= 0 and not nesting.quote:
            try:
                return to_json(parse_literal("".join(symbols)))
            except ValueError:
                return to_json("".join(symbols).strip())
        # Models break lines in any string, and Python allows that only between triple quotes.
        symbols.append("\\n" if symbol == "\n" and len(nesting.quote) == 1 and not nesting.escaped else symbol)
        nesting.add(scanner.take())
    return None


def _read_key(scanner: Scanner) -> Reading[str | None]:
    symbols = []
    while len(symbol := (yield from scanner.peek())) == 1 and symbol not in "=(),":
        symbols.append(scanner.take())
    return "".join(symbols).strip() if (yield from scanner.accept("=")) else None


def _read_call(scanner: Scanner, marked: bool) -> Reading[bool]:
    """Streams f(x=1) an argument at a time, and returns whether it was a whole call."""
    name = yield from scanner.read_name()
    if not name or not (marked or name in scanner.tools) or not (yield from scanner.accept("(")):
        return False
    separator = "{"
    while not (yield from scanner.accept(")")):
        key = yield from _read_key(scanner)
        value = (yield from read_literal(scanner, (",", ")"))) if key else None
        if value is None:
            return False
        if separator == "{":
            scanner.begin_call(name)
        scanner.add_arguments(f"{separator}{to_json(key)}: {value}")
        separator = ", "
        yield from scanner.drop_any(",")
    if separator == "{":
        scanner.begin_call(name, "{")
    scanner.add_arguments("}")
    return True


def read_python_calls(scanner: Scanner, closing: str, *, marked: bool, needs_brackets: bool) -> Reading[None]:
    """Reads calls up to their `closing` marker. Any of them may be JSON instead, as some prompts ask."""
    is_list = yield from scanner.accept("[")
    found = False
    while True:
        if (yield from scanner.skip_spaces()) == "{":
            is_call = yield from scanner.read_json_call(marked)
        else:
            is_call = (is_list or not needs_brackets) and (yield from _read_call(scanner, marked))
        if not is_call:
            break
        found = True
        yield from scanner.drop_any(",", ";")
    if found and not scanner.holds_text:
        yield from scanner.drop_any("]", closing)


def python_call(rules: CallRules) -> str:
    """Matches a call of any tool."""
    return rules.any_call(lambda name, arguments: f'{lark_string(name + "(")} {arguments} ")"', _KEYWORDS)


def python_list(rules: CallRules) -> str:
    calls = rules.several(python_call(rules), '", "')
    return f'"[" {calls} "]"'


def write_keywords(arguments: Any) -> str:
    if not isinstance(arguments, Mapping):
        return str(arguments)
    return ", ".join(f"{key}={to_json(value)}" for key, value in arguments.items())
