"""What the streaming parsers of tool calls are written with.

A parser is a generator that waits for one symbol at a time: a whole marker, or else a character. So it reads like
recursive descent, its result cannot depend on where the stream was split, and no symbol is read twice.
"""

import itertools
import json
import re
from collections.abc import Collection, Generator, Mapping
from typing import TypeAlias, TypeVar

from .events import CallDelta, ReasoningDelta, TextDelta, new_call_id
from .literals import Nesting
from .tools import NAME_CHARACTER, NAME_LENGTH, Tool

T = TypeVar("T")
Reading: TypeAlias = Generator[None, str, T]
TextKind: TypeAlias = type[TextDelta] | type[ReasoningDelta]
Delta: TypeAlias = TextDelta | ReasoningDelta | CallDelta
_Piece: TypeAlias = tuple[int | TextKind, str | None, str]  # a call's index or a kind of text, a call's name, text

END = ""  # the symbol after the last

_FIRST_KEY = re.compile(r'\{\s*"(?:name|type|arguments|parameters)"\s*:')
_UP_TO_ARGUMENTS = re.compile(
    r'\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*"([^"\\]+)"\s*,\s*"(?:arguments|parameters)"\s*:\s*\{'
)


def _whole_call(text: str) -> tuple[str, str] | None:
    """Returns the name and the arguments of a call with no arguments, or with its keys in another order."""
    try:
        call = json.loads(text)
        name = call.get("name")
        if call.keys().isdisjoint(("arguments", "parameters")) and call.keys() - {"name", "type", "id"}:
            return None  # data that has a name, or arguments under a key that would be lost
        arguments = call.get("arguments") or call.get("parameters") or {}
        if isinstance(arguments, dict):
            arguments = json.dumps(arguments, allow_nan=False)
        if not name or not isinstance(name, str) or not isinstance(arguments, str):
            return None
        (name + arguments).encode()  # JSON can spell a lone surrogate, which no reply can carry
    except (ValueError, RecursionError):
        return None
    return name, arguments


class Scanner:
    """Hands symbols to a parser, and collects what that makes of them.

    A symbol that has been taken is held until the parser either drops it, as part of a call, or passes it on as text.
    So what turns out not to be a call comes out unchanged.
    """

    def __init__(self, tools: Mapping[str, Tool], tentative: bool, enforced: bool = False) -> None:
        """If calls are `tentative`, they go out only at `commit`, and any text after them makes them text too."""
        self.tools = tools
        self.enforced = enforced  # whether a grammar holds the calls, so that no slip needs mending
        self.stopped = False  # whether the model ended the reply itself
        self.num_calls = 0
        self.in_text = False  # whether text, and not a call, came last
        self._tentative = tentative
        self._next: str | None = None
        self._held: list[str] = []
        self._dropped: list[str] = []  # the text of tentative calls
        self._pieces: list[_Piece] = []
        self._tentative_pieces: list[_Piece] = []

    def peek(self) -> Reading[str]:
        if self._next is None:
            self._next = yield
        return self._next

    def take(self) -> str:
        """Moves past the symbol that `peek` has returned."""
        symbol = self._next
        assert symbol
        self._held.append(symbol)
        self._next = None
        return symbol

    def skip_spaces(self) -> Reading[str]:
        """Returns the next symbol that is not white space, without taking it."""
        while (symbol := (yield from self.peek())).isspace():
            self.take()
        return symbol

    def accept(self, *symbols: str) -> Reading[bool]:
        """Takes the next symbol that is not white space, if it is one of these."""
        found = (yield from self.skip_spaces()) in symbols
        if found:
            self.take()
        return found

    def drop_any(self, *symbols: str) -> Reading[None]:
        """Drops these symbols for as long as they follow a call."""
        while (yield from self.accept(*symbols)):
            self.drop()

    def read_name(self) -> Reading[str]:
        yield from self.skip_spaces()
        name = ""
        while len(name) < NAME_LENGTH and NAME_CHARACTER.fullmatch((yield from self.peek())):
            name += self.take()
        return name

    def read_arguments(self, name: str) -> Reading[bool]:
        """Streams the JSON object that comes next as a call of `name`. Returns whether there was one."""
        if not name or not (yield from self.accept("{")):
            return False
        self.begin_call(name)
        yield from self._stream_object()
        return True

    def read_json_call(self, marked: bool) -> Reading[bool]:
        """Reads {"name": ..., "arguments": {...}}, and returns whether it was a call.

        Unless a marker has announced it, it is a call only if it names one of the tools.
        """
        if (yield from self.skip_spaces()) != "{":
            return False
        start = len(self._held)
        nesting = Nesting()
        num_objects = 0
        num_keys = 0
        while not nesting.is_cut_by((yield from self.peek())):
            nesting.add(symbol := self.take())
            if nesting.quote:
                continue
            num_objects += symbol == "{"
            num_keys += symbol == ":"
            if symbol == "{" and num_objects == 2:
                head = _UP_TO_ARGUMENTS.fullmatch(self._text_from(start))
                if head and (marked or head[1] in self.tools):
                    self.begin_call(head[1])
                    yield from self._stream_object()
                    yield from self._drop_other_keys()
                    return True
            elif nesting.depth == 0:
                call = _whole_call(self._text_from(start))
                if call is None or not (marked or call[0] in self.tools):
                    return False
                self.begin_call(*call)
                return True
            elif symbol == ":" and num_keys == 1 and not marked and not _FIRST_KEY.match(self._text_from(start)):
                return False  # an answer in JSON, which should stream like any other
        return False

    def read_json_list(self, marked: bool) -> Reading[bool]:
        """Reads a list of such calls, or one without the brackets. Returns whether there was any."""
        yield from self.accept("[")
        if not (yield from self.read_json_call(marked)):
            return False
        yield from self.drop_any(",")
        while (yield from self.read_json_call(marked)):
            yield from self.drop_any(",")
        if not self.holds_text:
            yield from self.drop_any("]")
        return True

    def _text_from(self, start: int) -> str:
        return "".join(self._held[start:])

    def _stream_object(self) -> Reading[None]:
        """Streams the rest of an object whose first brace has been taken."""
        nesting = Nesting()
        nesting.add("{")
        self.add_arguments("{")
        while nesting.depth and not nesting.is_cut_by((yield from self.peek())):
            nesting.add(symbol := self.take())
            self.add_arguments(symbol)

    def _drop_other_keys(self) -> Reading[None]:
        """Drops what follows the arguments in a call's object, whose last brace the model may have left out."""
        has_comma = yield from self.accept(",")
        if has_comma:
            self.drop()
        if (yield from self.skip_spaces()) in (("}", '"') if has_comma else ("}",)):
            nesting = Nesting()
            nesting.add("{")
            while nesting.depth and not nesting.is_cut_by((yield from self.peek())):
                nesting.add(self.take())
            self.drop()

    @property
    def holds_any(self) -> bool:
        return bool(self._held)

    @property
    def holds_text(self) -> bool:
        return not all(symbol.isspace() for symbol in self._held)

    def begin_call(self, name: str, arguments: str = "") -> None:
        self.num_calls += 1
        self.in_text = False
        self._add_piece(name, arguments)

    def add_arguments(self, text: str) -> None:
        """Adds JSON to the call in progress, in the place of all that is held."""
        self._add_piece(None, text)

    def _add_piece(self, name: str | None, text: str) -> None:
        (self._tentative_pieces if self._tentative else self._pieces).append((self.num_calls - 1, name, text))
        self.drop()

    def drop(self) -> None:
        if self._tentative:
            self._dropped += self._held
        self._held.clear()

    def pass_on(self, kind: TextKind = TextDelta, lead: str = "") -> None:
        """Lets all that is held go out as text, after `lead`."""
        self._pieces.append((kind, None, "".join([lead, *self._dropped, *self._held])))
        self._held.clear()
        self.in_text = True
        if self._tentative:
            self._dropped.clear()
            self._tentative_pieces.clear()
            self.num_calls = 0

    def commit(self) -> None:
        self._pieces += self._tentative_pieces

    def take_events(self) -> list[Delta]:
        events: list[Delta] = []
        for index, group in itertools.groupby(self._pieces, lambda piece: piece[0]):
            _, names, texts = zip(*group, strict=True)
            text = "".join(texts)
            if isinstance(index, int):
                events.append(CallDelta(index=index, name=names[0], id=names[0] and new_call_id(), arguments=text))
            elif text:
                events.append(index(text))
        self._pieces.clear()
        return events


class Lexer:
    """Cuts text into symbols. It holds back what may be the start of a marker; no marker starts with another."""

    def __init__(self, markers: Collection[str]) -> None:
        self._starts = {marker[:size] for marker in markers for size in range(1, len(marker))}
        self._markers = frozenset(markers)
        self._partial = ""

    def feed(self, text: str, last: bool) -> list[str]:
        symbols = []
        word = self._partial
        for character in text:
            word += character
            while word and word not in self._starts:
                symbols.append(word if word in self._markers else word[0])
                word = word[len(symbols[-1]) :]
        self._partial = word
        return [*symbols, *word, END] if last else symbols
