"""Finds tool calls in a reply as it streams.

    Hermes and Qwen   <tool_call>{"name": "f", "arguments": {...}}</tool_call>, anywhere
    Llama 3           {"name": "f", "parameters": {...}}, at the start or after <|python_tag|>, several joined by ";"

It reads a character at a time, so the result cannot depend on where the stream was split. Text is collected in
lists and matched at most three times, so the cost is linear in the reply.
"""

import collections
import json
import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

from ..checkpoints.tokenizer import CALL_MARKERS

OPEN, CLOSE, PYTHON_TAG = CALL_MARKERS

_MARKER_STARTS = {marker[:size] for marker in CALL_MARKERS for size in range(1, len(marker))}
_FIRST_KEY = re.compile(r'\{\s*"(?:name|type|arguments|parameters)"\s*:')
_UP_TO_ARGUMENTS = re.compile(
    r'\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*"([^"\\]+)"\s*,\s*"(?:arguments|parameters)"\s*:\s*\{'
)


@dataclass
class CallPiece:
    index: int
    name: str | None  # on a call's first piece
    arguments: str


class _JsonObject:
    """Follows the nesting of an object as it arrives."""

    def __init__(self) -> None:
        self.characters: list[str] = []  # until it is announced as a call
        self.depth = 0
        self.keys = 0
        self.objects = 0
        self.stage: Literal["head", "arguments", "after arguments", "other keys"] = "head"
        self.in_string = False
        self._escaped = False

    @property
    def text(self) -> str:
        return "".join(self.characters)

    def add(self, char: str) -> None:
        if self.stage == "head":
            self.characters.append(char)
        if self.in_string:
            self.in_string = self._escaped or char != '"'
            self._escaped = not self._escaped and char == "\\"
        else:
            self.in_string = char == '"'
            self.depth += (char in "{[") - (char in "}]")
            self.keys += char == ":"
            self.objects += char == "{"

    def is_cut_by(self, char: str) -> bool:
        """Whether the model has left out the call's last brace, so that `char` belongs to what follows."""
        if self.stage == "after arguments":
            return char not in ",}" and not char.isspace()
        return self.stage == "other keys" and char == "<" and not self.in_string


def _whole_call(text: str) -> tuple[str, str] | None:
    """Returns the name and the arguments of a call with no arguments, or with its keys in another order."""
    try:
        call = json.loads(text)
        name = call.get("name")
        arguments = call.get("arguments") or call.get("parameters") or {}
        if isinstance(arguments, dict):
            arguments = json.dumps(arguments, allow_nan=False)
        if not name or not isinstance(name, str) or not isinstance(arguments, str):
            return None
        (name + arguments).encode()  # JSON can spell a lone surrogate, which no reply can carry
    except (ValueError, RecursionError):
        return None
    return name, arguments


class CallParser:
    """What turns out not to be a call is passed on as text, unchanged."""

    def __init__(self, bare_names: Collection[str], parallel: bool = True) -> None:
        """With no marker before it, an object is a call only if it names one of `bare_names`."""
        self.calls = 0
        self._bare_names = bare_names
        self._parallel = parallel
        self._gap: list[str] = []  # spaces and markers, which are dropped if a call follows
        self._marked = False  # the gap's last marker opens a call
        self._partial = ""  # perhaps the start of a marker
        self._in_prose = False
        self._object: _JsonObject | None = None
        self._prose: list[str] = []
        self._names: dict[int, str] = {}  # of the calls that began in this piece of text
        self._arguments: dict[int, list[str]] = collections.defaultdict(list)

    def feed(self, text: str, *, last: bool) -> tuple[str, list[CallPiece]]:
        """Returns the prose and the pieces of calls that can go out now."""
        for char in text:
            if self._object and not self._object.is_cut_by(char):
                self._within(self._object, char)
            else:
                self._object = None
                self._between(char)
        if last:
            rest = self._object.text if self._object and self._object.stage == "head" else self._partial
            if rest or self._in_prose or not self.calls:
                self._say(rest)
        prose = "".join(self._prose)
        pieces = [
            CallPiece(index=index, name=self._names.get(index), arguments="".join(parts))
            for index, parts in self._arguments.items()
            if self._parallel or index == 0
        ]
        self._prose.clear()
        self._names.clear()
        self._arguments.clear()
        return prose, pieces

    def _between(self, char: str) -> None:
        word = self._partial + char
        self._partial = ""
        after_call = self.calls and not self._in_prose
        if after_call and word in (CLOSE, ";"):
            self._drop_gap()
        elif word.isspace():
            self._gap.append(word)
        elif word in CALL_MARKERS:
            self._gap.append(word)
            self._marked = word != CLOSE
        elif word in _MARKER_STARTS:
            self._partial = word
        elif len(word) > 1:
            self._say(word[:-1])
            self._between(char)
        elif char == "{" and (self._marked or (self._bare_names and not self._in_prose)):
            self._object = _JsonObject()
            self._object.add(char)
        else:
            self._say(char)

    def _within(self, current: _JsonObject, char: str) -> None:
        current.add(char)
        if current.stage == "arguments":
            self._arguments[self.calls - 1].append(char)
            if current.depth == 1:
                current.stage = "after arguments"
        elif current.stage == "head":
            if not current.in_string:
                self._recognise(current, char)
        elif char == ",":
            current.stage = "other keys"
        if current.depth == 0:
            self._object = None

    def _recognise(self, current: _JsonObject, char: str) -> None:
        if char == "{" and current.objects == 2:
            if (head := _UP_TO_ARGUMENTS.fullmatch(current.text)) and self._is_callable(head[1]):
                self._begin_call(head[1], char)
                current.stage = "arguments"
        elif current.depth == 0:
            if (call := _whole_call(current.text)) and self._is_callable(call[0]):
                self._begin_call(*call)
            else:
                self._say(current.text)
        elif char == ":" and current.keys == 1 and not self._marked and not _FIRST_KEY.match(current.text):
            self._say(current.text)  # an answer in JSON, which should stream like any other
            self._object = None

    def _is_callable(self, name: str) -> bool:
        return self._marked or name in self._bare_names

    def _begin_call(self, name: str, arguments: str) -> None:
        self._names[self.calls] = name
        self._arguments[self.calls].append(arguments)
        self.calls += 1
        self._drop_gap()
        self._in_prose = False

    def _say(self, text: str) -> None:
        self._prose += [*self._gap, text]
        self._drop_gap()
        self._in_prose = True

    def _drop_gap(self) -> None:
        self._gap.clear()
        self._marked = False
