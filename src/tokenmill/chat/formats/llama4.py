"""Llama 4. Its templates ask for one of two forms, and both are read, with or without the markers around them.

<|python_start|>{"name": "f", "parameters": {...}}<|python_end|>
<|python_start|>[f(x=1, y="a"), g()]<|python_end|>
"""

from collections.abc import Mapping
from typing import Any, ClassVar

from ...structured_output import MemberSyntax, lark_string
from ..call_rules import CallRules
from ..history import to_json
from ..scanner import Nesting, Reading, Scanner, parse_literal
from .base import BARE, ChatFormat

START = "<|python_start|>"
END = "<|python_end|>"

_KEYWORDS = MemberSyntax(before_key="", after_key="=", after_value="", separator=", ", python_constants=True)


def _read_value(scanner: Scanner) -> Reading[str | None]:
    """Returns an argument's value as JSON, or None if it is cut short. What is no literal counts as a string."""
    nesting = Nesting(quotes="\"'")
    symbols: list[str] = []
    while not nesting.is_cut_by(symbol := (yield from scanner.peek())):
        if symbol in (",", ")") and not nesting.depth and not nesting.quote:
            text = "".join(symbols)
            try:
                return to_json(parse_literal(text))
            except ValueError:
                return to_json(text.strip())
        nesting.add(symbol)
        symbols.append(scanner.take())
    return None


def _read_key(scanner: Scanner) -> Reading[str | None]:
    symbols = []
    while len(symbol := (yield from scanner.peek())) == 1 and symbol not in "=(),":
        symbols.append(scanner.take())
    return "".join(symbols).strip() if (yield from scanner.accept("=")) else None


def _read_python_call(scanner: Scanner, marked: bool) -> Reading[bool]:
    """Streams f(x=1) an argument at a time, and returns whether it was a whole call."""
    name = yield from scanner.read_name()
    if not name or not (marked or name in scanner.tools) or not (yield from scanner.accept("(")):
        return False
    separator = "{"
    while not (yield from scanner.accept(")")):
        key = yield from _read_key(scanner)
        value = (yield from _read_value(scanner)) if key else None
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


class Llama4(ChatFormat):
    signature: ClassVar[tuple[str, ...]] = ("<|header_start|>ipython",)
    call_markers = (START, END)
    openers = (START, END)  # the template writes a turn's text between the two, and its calls after them
    bare_openers = ("{", "[")
    writes_bare = True
    call_form = '{{"name": {quoted_name}, "parameters": {arguments}}}'

    def read_calls(self, scanner: Scanner) -> Reading[None]:
        marked = yield from scanner.accept(START)
        marked |= yield from scanner.accept(END)
        if marked and (yield from scanner.skip_spaces()) not in ("{", "["):
            scanner.drop()  # the markers of a turn's text
            return
        is_list = yield from scanner.accept("[")
        found = False
        while True:
            if (yield from scanner.skip_spaces()) == "{":
                is_call = yield from scanner.read_json_call(marked)
            else:
                is_call = is_list and (yield from _read_python_call(scanner, marked))
            if not is_call:
                break
            found = True
            yield from scanner.drop_any(",", ";")
        if found and not scanner.holds_text:
            yield from scanner.drop_any("]", END)

    def call_rules(self, rules: CallRules) -> dict[str, str]:
        calls = self._calls(rules)
        return {BARE: calls, START: f"{calls} {rules.marker(END)}?", END: calls}

    def _calls(self, rules: CallRules) -> str:
        return rules.several(rules.json_call("parameters"), "SPACE?")


class Llama4Pythonic(Llama4):
    signature = ("ipython", "[func_name1(")
    call_form = "{name}({arguments})"
    calls_form = "[{}]"
    call_separator = ", "

    def _calls(self, rules: CallRules) -> str:
        call = rules.any_call(lambda name, arguments: f'{lark_string(name + "(")} {arguments} ")"', _KEYWORDS)
        calls = rules.several(call, '", "')
        return f'"[" {calls} "]"'

    def write_arguments(self, arguments: Any) -> str:
        if not isinstance(arguments, Mapping):
            return str(arguments)
        return ", ".join(f"{key}={to_json(value)}" for key, value in arguments.items())

    def write_example(self) -> str:
        return "[<function name>(<parameter>=<value>, ...)]"
