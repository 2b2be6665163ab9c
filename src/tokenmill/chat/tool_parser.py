"""Finds tool calls in a reply as it streams.

    Hermes and Qwen   <tool_call>{"name": "f", "arguments": {...}}</tool_call>, anywhere
    Llama 3           {"name": "f", "parameters": {...}}, at the start or after <|python_tag|>, several joined by ";"

It reads a character at a time, so the result cannot depend on where the stream was split.
"""

import json
import re
from collections.abc import Collection
from dataclasses import dataclass

from ..checkpoints.tokenizer import CALL_MARKERS

OPEN, CLOSE, PYTHON_TAG = CALL_MARKERS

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
        self.text = ""
        self.depth = 0
        self.keys = 0
        self.announced = self.in_arguments = False
        self._in_string = self._escaped = False

    def add(self, char: str) -> None:
        self.text += "" if self.announced else char
        if self._in_string:
            self._in_string = self._escaped or char != '"'
            self._escaped = not self._escaped and char == "\\"
        else:
            self._in_string = char == '"'
            self.depth += (char in "{[") - (char in "}]")
            self.keys += char == ":"


class CallParser:
    """What turns out not to be a call is passed on as text, unchanged."""

    def __init__(self, bare_names: Collection[str], parallel: bool = True) -> None:
        """With no marker before it, an object is a call only if it names one of `bare_names`."""
        self.calls = 0
        self._bare_names, self._parallel = bare_names, parallel
        self._gap = ""  # spaces and markers, which are dropped if a call follows
        self._partial = ""  # perhaps the start of a marker
        self._in_prose = False
        self._object: _JsonObject | None = None
        self._text = ""
        self._pieces: list[CallPiece] = []

    def feed(self, text: str, *, last: bool) -> tuple[str, list[CallPiece]]:
        """The prose and the pieces of calls that can go out now."""
        for char in text:
            if self._object:
                self._within(self._object, char)
            else:
                self._between(char)
        if last:
            rest = self._object.text if self._object and not self._object.announced else self._partial
            if rest or self._in_prose or not self.calls:
                self._say(rest)
        ready = self._text, [piece for piece in self._pieces if self._parallel or piece.index == 0]
        self._text, self._pieces = "", []
        return ready

    @property
    def _marked(self) -> bool:
        return self._gap.rstrip().endswith((OPEN, PYTHON_TAG))

    def _between(self, char: str) -> None:
        word, self._partial = self._partial + char, ""
        after_call = self.calls and not self._in_prose
        if after_call and word in (CLOSE, ";"):
            self._gap = ""
        elif word in CALL_MARKERS or word.isspace():
            self._gap += word
        elif any(marker.startswith(word) for marker in CALL_MARKERS):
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
        if current.in_arguments:
            self._extend_call(char)
            current.in_arguments = current.depth > 1
        elif not current.announced:
            self._recognise(current, char)
        if current.depth == 0:
            self._object = None

    def _recognise(self, current: _JsonObject, char: str) -> None:
        if char == "{" and (head := _UP_TO_ARGUMENTS.fullmatch(current.text)) and self._is_callable(head[1]):
            self._begin_call(head[1], char)
            current.announced = current.in_arguments = True
        elif current.depth == 0:
            self._take_whole(current.text)
        elif char == ":" and current.keys == 1 and not self._marked and not _FIRST_KEY.match(current.text):
            self._say(current.text)  # an answer in JSON, which should stream like any other
            self._object = None

    def _take_whole(self, text: str) -> None:
        """For a call with no arguments, or with its keys in another order."""
        try:
            call = json.loads(text)
        except (ValueError, RecursionError):
            call = {}
        name, arguments = call.get("name"), call.get("arguments") or call.get("parameters") or {}
        if isinstance(name, str) and self._is_callable(name) and isinstance(arguments, dict | str):
            self._begin_call(name, arguments if isinstance(arguments, str) else json.dumps(arguments))
        else:
            self._say(text)

    def _is_callable(self, name: str) -> bool:
        return self._marked or name in self._bare_names

    def _begin_call(self, name: str, arguments: str) -> None:
        self._pieces.append(CallPiece(self.calls, name, arguments))
        self.calls += 1
        self._gap, self._in_prose = "", False

    def _extend_call(self, char: str) -> None:
        if not self._pieces:
            self._pieces.append(CallPiece(self.calls - 1, None, ""))
        self._pieces[-1].arguments += char

    def _say(self, text: str) -> None:
        self._text += self._gap + text
        self._gap, self._in_prose = "", True
