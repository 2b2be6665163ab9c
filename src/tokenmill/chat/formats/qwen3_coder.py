"""Qwen3-Coder and Qwen3.5. Strings have no quotes, so the tool's schema says what a value is.

<tool_call>
<function=f>
<parameter=x>
a value
</parameter>
</function>
</tool_call>
"""

import contextlib
from collections.abc import Mapping
from typing import Any

from ...structured_output import MemberSyntax, ValueKind, lark_string, member_kind
from ..call_rules import CallRules
from ..history import to_json
from ..scanner import END, Nesting, Reading, Scanner, parse_literal
from .base import ChatFormat
from .hermes import CLOSE, OPEN, tagged

FUNCTION = "<function="
FUNCTION_END = "</function>"
PARAMETER = "<parameter="
PARAMETER_END = "</parameter>"

_PARAMETERS = MemberSyntax(
    before_key=PARAMETER, after_key=">\n", after_value=f"\n{PARAMETER_END}\n", separator="", text_end=PARAMETER_END
)


def _ends_value(scanner: Scanner, symbol: str, starts_line: bool) -> bool:
    """The model sometimes leaves out a value's closing tag, and goes on with the next tag."""
    return symbol == PARAMETER_END or (starts_line and not scanner.enforced and symbol in (PARAMETER, FUNCTION_END))


def _stream_string(scanner: Scanner) -> Reading[None]:
    """Streams a value as a JSON string, without the newline before its closing tag."""
    scanner.add_arguments('"')
    newline = ""
    while (symbol := (yield from scanner.peek())) and not _ends_value(scanner, symbol, bool(newline)):
        scanner.take()
        scanner.add_arguments(to_json(newline + symbol.removesuffix("\n"))[1:-1])
        newline = "\n" if symbol == "\n" else ""
    if symbol or scanner.stopped:
        scanner.add_arguments('"')


def _read_value(scanner: Scanner, kind: ValueKind) -> Reading[None]:
    """Reads a value whole. It is a string unless it is a literal of a type that the schema allows."""
    nesting = Nesting()
    symbols: list[str] = []
    while symbol := (yield from scanner.peek()):
        in_json_string = nesting.quote and not kind.is_text and symbols[0] in ("{", "[", '"')
        if _ends_value(scanner, symbol, symbols[-1:] == ["\n"]) and not in_json_string:
            break
        nesting = Nesting() if symbol == "\n" else nesting  # which no JSON string holds
        nesting.add(symbol)
        symbols.append(scanner.take())
    value: Any = "".join(symbols).removesuffix("\n")
    with contextlib.suppress(ValueError):
        literal = parse_literal(value)
        if kind.allows(literal) and not (kind.is_text and literal is not None):
            value = literal
    scanner.add_arguments(to_json(value))


def _read_parameters(scanner: Scanner, schema: dict[str, Any]) -> Reading[None]:
    separator = ""
    while (yield from scanner.accept(PARAMETER)):
        symbols = []
        while (yield from scanner.peek()) not in (">", END):
            symbols.append(scanner.take())
        key = "".join(symbols)
        scanner.add_arguments(f"{separator}{to_json(key)}: ")
        separator = ", "
        yield from scanner.accept(">")
        if (yield from scanner.peek()) == "\n":
            scanner.take()
        kind = member_kind(schema, key)
        yield from _stream_string(scanner) if kind.is_text and "null" not in kind.types else _read_value(scanner, kind)
        yield from scanner.drop_any(PARAMETER_END)


class Qwen3Coder(ChatFormat):
    signature = (OPEN, FUNCTION, PARAMETER)
    call_markers = (OPEN, CLOSE)
    keywords = (FUNCTION, FUNCTION_END, PARAMETER, PARAMETER_END)
    openers = (OPEN, FUNCTION)  # the model often leaves out the first
    call_form = f"{OPEN}\n{FUNCTION}{{name}}>\n{{arguments}}{FUNCTION_END}\n{CLOSE}"
    call_separator = "\n"

    def read_calls(self, scanner: Scanner) -> Reading[None]:
        marked = yield from scanner.accept(OPEN)
        if (yield from scanner.accept(FUNCTION)):
            name = yield from scanner.read_name()
            if not name or not (marked or name in scanner.tools) or not (yield from scanner.accept(">")):
                return
            scanner.begin_call(name, "{")
            yield from _read_parameters(scanner, scanner.tools[name].parameters if name in scanner.tools else {})
            is_closed = yield from scanner.accept(FUNCTION_END, CLOSE)
            if is_closed or ((yield from scanner.peek()) == END and scanner.stopped):
                scanner.add_arguments("}")
                yield from scanner.drop_any(CLOSE)
        elif (yield from scanner.read_json_call(marked)):
            yield from scanner.drop_any(CLOSE)

    def call_rules(self, rules: CallRules) -> dict[str, str]:
        def write(name: str, arguments: str) -> str:
            head = lark_string(f"{name}>\n")
            return f"{head} {arguments} {lark_string(FUNCTION_END)}"

        function = rules.any_call(write, _PARAMETERS)
        return {
            OPEN: tagged(rules, f"{lark_string(FUNCTION)} {function}"),
            FUNCTION: f"{function} (SPACE? {rules.marker(CLOSE)})?",
        }

    def write_arguments(self, arguments: Any) -> str:
        pairs = arguments.items() if isinstance(arguments, Mapping) else [("arguments", arguments)]
        return "".join(
            f"{PARAMETER}{key}>\n{value if isinstance(value, str) else to_json(value)}\n{PARAMETER_END}\n"
            for key, value in pairs
        )

    def write_example(self) -> str:
        return self.write_calls([{"name": "function_name", "arguments": {"parameter_name": "value"}}], str)
