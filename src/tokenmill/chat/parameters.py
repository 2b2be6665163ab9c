"""Arguments that stand one by one between tags. Strings have no quotes, so the tool's schema says what a value is."""

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from ..structured_output import MemberSyntax, ValueKind, member_kind
from .history import to_json
from .literals import Nesting, parse_literal
from .scanner import END, Reading, Scanner


@dataclass(frozen=True, kw_only=True)
class ParameterTags:
    """The tags of an argument. Each of `key`, `value_end` and `call_end` is one symbol of the parser's."""

    key: str
    key_end: tuple[str, ...]  # the symbols between a key and its value
    value_end: str
    call_end: str
    between: str = ""  # the white space between two tags
    padding: str = ""  # a newline on each side of a value, or nothing

    @property
    def syntax(self) -> MemberSyntax:
        # Only markers stand apart. Characters belong to one tag.
        key_end = (self.between if len(self.key_end[0]) > 1 else "").join(self.key_end)
        return MemberSyntax(
            before_key=self.key,
            after_key=key_end + self.padding,
            after_value=self.padding + self.value_end + self.between,
            separator="",
            text_end=self.value_end,
        )

    def write(self, arguments: Any, mark: Callable[[str], str]) -> str:
        syntax = self.syntax
        form = mark(f"{syntax.before_key}{{}}{syntax.after_key}{{}}{syntax.after_value}")
        pairs = arguments.items() if isinstance(arguments, Mapping) else [("arguments", arguments)]
        return "".join(form.format(key, value if isinstance(value, str) else to_json(value)) for key, value in pairs)

    def read_call(self, scanner: Scanner, name: str, *other_ends: str) -> Reading[bool]:
        """Streams a call of `name`, from its first argument to `call_end`. Returns whether it was whole."""
        scanner.begin_call(name, "{")
        schema = scanner.tools[name].parameters if name in scanner.tools else {}
        separator = ""
        while (yield from scanner.accept(self.key)):
            key = yield from self._read_key(scanner)
            scanner.add_arguments(f"{separator}{to_json(key)}: ")
            separator = ", "
            kind = member_kind(schema, key)
            is_string = kind.is_text and "null" not in kind.types
            yield from self._stream_string(scanner) if is_string else self._read_value(scanner, kind)
            yield from scanner.drop_any(self.value_end)
        is_closed = yield from scanner.accept(self.call_end, *other_ends)
        if is_closed or ((yield from scanner.peek()) == END and scanner.stopped):
            scanner.add_arguments("}")
            return True
        return False

    def _read_key(self, scanner: Scanner) -> Reading[str]:
        symbols = []
        while (yield from scanner.peek()) not in (*self.key_end, END):
            symbols.append(scanner.take())
        for symbol in self.key_end:
            yield from scanner.accept(symbol)
        if self.padding and (yield from scanner.peek()) == self.padding:
            scanner.take()
        return "".join(symbols)

    def _ends_value(self, scanner: Scanner, symbol: str, starts_line: bool) -> bool:
        """The model sometimes leaves out a value's closing tag, and goes on with the next tag."""
        is_next_tag = symbol in (self.key, self.call_end) and (starts_line or not self.between)
        return symbol == self.value_end or (is_next_tag and not scanner.enforced)

    def _stream_string(self, scanner: Scanner) -> Reading[None]:
        """Streams a value as a JSON string, without its padding."""
        scanner.add_arguments('"')
        newline = ""
        while (symbol := (yield from scanner.peek())) and not self._ends_value(scanner, symbol, bool(newline)):
            scanner.take()
            scanner.add_arguments(to_json(newline + symbol.removesuffix("\n"))[1:-1])
            newline = "\n" if symbol == "\n" else ""
        if symbol or scanner.stopped:
            is_text = symbol == self.value_end and not self.padding
            scanner.add_arguments(to_json(newline * is_text)[1:])

    def _read_value(self, scanner: Scanner, kind: ValueKind) -> Reading[None]:
        """Reads a value whole. It is a string unless it is a literal of a type that the schema allows."""
        nesting = Nesting()
        symbols: list[str] = []
        while symbol := (yield from scanner.peek()):
            in_json_string = nesting.quote and not kind.is_text and symbols[0] in ("{", "[", '"')
            if self._ends_value(scanner, symbol, symbols[-1:] == ["\n"]) and not in_json_string:
                break
            nesting = Nesting() if symbol == "\n" else nesting  # which no JSON string holds
            nesting.add(symbol)
            symbols.append(scanner.take())
        value: Any = "".join(symbols).removesuffix(self.padding)
        with contextlib.suppress(ValueError):
            literal = parse_literal(value)
            if kind.allows(literal) and not (kind.is_text and literal is not None):
                value = literal
        scanner.add_arguments(to_json(value))
