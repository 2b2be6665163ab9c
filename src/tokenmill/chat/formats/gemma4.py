"""Gemma 4. Keys are bare and sorted, and a string stands unescaped between two tokens, at any depth.

<|channel>thought
...<channel|><|tool_call>call:f{x:1,y:[<|"|>a<|"|>]}<tool_call|>
"""

from collections.abc import Callable, Mapping
from typing import Any

from ...structured_output import MemberSyntax
from .. import history
from ..call_rules import CallRules
from ..events import ReasoningDelta
from ..messages import Message
from ..python_calls import read_literal
from ..scanner import END, Reading, Scanner
from .base import ChatFormat

OPEN = "<|tool_call>"
CLOSE = "<tool_call|>"
QUOTE = '<|"|>'
CHANNEL = "<|channel>"
CHANNEL_END = "<channel|>"

_SYNTAX = MemberSyntax(before_key="", after_key=":", after_value="", separator=",", quote=QUOTE)
_CLOSERS = {"{": "}", "[": "]"}


def _read_key(scanner: Scanner) -> Reading[str | None]:
    """Returns a key as JSON. Models put one that is no identifier between quotes of any kind."""
    if (yield from scanner.peek()) in ('"', "'"):
        key = yield from read_literal(scanner, (":",))
    else:
        ends = (QUOTE,) if (yield from scanner.accept(QUOTE)) else (":", ",", "}", CLOSE)
        symbols = []
        while (yield from scanner.peek()) not in (*ends, END):
            symbols.append(scanner.take())
        is_quoted = yield from scanner.accept(QUOTE)
        key = history.to_json("".join(symbols) if is_quoted else "".join(symbols).strip())
    return key if key and key.startswith('"') and (yield from scanner.accept(":")) else None


def _stream_string(scanner: Scanner) -> Reading[None]:
    while (yield from scanner.peek()) not in (QUOTE, END):
        scanner.add_arguments(history.to_json(scanner.take())[1:-1])
    if (yield from scanner.accept(QUOTE)):
        scanner.add_arguments('"')


def _stream_arguments(scanner: Scanner) -> Reading[bool]:
    """Streams the rest of an object as JSON, and returns whether it was whole. It does not recurse."""
    closers = ["}"]
    separator = ""
    while closers:
        yield from scanner.drop_any(",")
        if (yield from scanner.accept("}", "]")) or (yield from scanner.peek()) == CLOSE:
            scanner.add_arguments(closers.pop())
            separator = ", "
            continue
        if closers[-1] == "}":
            if (key := (yield from _read_key(scanner))) is None:
                return False
            separator += f"{key}: "
        if (symbol := (yield from scanner.skip_spaces())) in _CLOSERS:
            scanner.add_arguments(separator + scanner.take())
            closers.append(_CLOSERS[symbol])
        elif (yield from scanner.accept(QUOTE)):
            scanner.add_arguments(separator + '"')
            yield from _stream_string(scanner)
        elif (value := (yield from read_literal(scanner, (",", "}", "]")))) is not None:
            scanner.add_arguments(separator + value)
        else:
            return False
        separator = "" if symbol in _CLOSERS else ", "
    return True


def _write_value(value: Any, quote: str) -> str:
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{key}:{_write_value(item, quote)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ",".join(_write_value(item, quote) for item in value) + "]"
    return quote + value + quote if isinstance(value, str) else history.to_json(value)


class Gemma4(ChatFormat):
    signature = (OPEN, QUOTE)
    call_markers = (OPEN, CLOSE, QUOTE)
    openers = (OPEN,)
    result_marker = "<|tool_response>"
    ends = ("<turn|>", result_marker)
    reasoning = CHANNEL, CHANNEL_END
    reasoning_label = "thought"
    asides = reasoning
    call_form = OPEN + "call:{name}{arguments}" + CLOSE

    def read_calls(self, scanner: Scanner) -> Reading[None]:
        scanner.take()
        name = (yield from scanner.read_name()).removeprefix("call:") or (yield from scanner.read_name())
        if name and (yield from scanner.accept("{")):
            scanner.begin_call(name, "{")
            if (yield from _stream_arguments(scanner)):
                yield from scanner.drop_any(CLOSE)

    def read_aside(self, scanner: Scanner) -> Reading[None]:
        """The model sometimes adds a block, mostly an empty one, or only its end, to an answer."""
        if scanner.in_text:
            scanner.pass_on()  # the white space before it
        if scanner.take() == CHANNEL:
            scanner.drop()
            if (yield from scanner.read_name()) == self.reasoning_label:
                yield from scanner.skip_spaces()
                scanner.drop()
            while (yield from scanner.peek()) not in (CHANNEL_END, OPEN, END):
                scanner.take()
            scanner.pass_on(ReasoningDelta)
        scanner.drop()

    def call_rules(self, rules: CallRules) -> dict[str, str]:
        def write(name: str, arguments: str) -> str:
            return f"{rules.text(f'call:{name}{{')} {arguments} {rules.text('}' + CLOSE)}"

        return {OPEN: rules.several(rules.any_call(write, _SYNTAX), rules.marker(OPEN))}

    def write_arguments(self, arguments: Any, mark: Callable[[str], str]) -> str:
        return _write_value(arguments if isinstance(arguments, Mapping) else {"arguments": arguments}, mark(QUOTE))

    def write_example(self) -> str:
        return self.write_calls([{"name": "function_name", "arguments": {"parameter_name": "value"}}], str)

    def without_preambles(self, messages: list[Message]) -> list[Message]:
        """The template would put such text after the results, and end the turn that the model has to go on with."""
        return history.with_preambles_as_reasoning(messages)

    def with_own_results(self, messages: list[Message]) -> list[Message]:
        """One message then holds the calls, their results, and the answer that follows them."""
        turns: list[dict[str, Any]] = []
        names: dict[str, str] = {}
        caller: dict[str, Any] | None = None
        for turn in messages:
            if caller and turn["role"] == "tool":
                name = names.get(str(turn.get("tool_call_id")), turn.get("name", "unknown"))
                caller["tool_responses"] = [
                    *caller.get("tool_responses", ()),
                    {"name": name, "response": turn["content"]},
                ]
            elif caller and caller.get("tool_responses") and turn["role"] == "assistant" and "tool_calls" not in turn:
                caller["content"] += turn["content"]
                caller = None
            else:
                turns.append(dict(turn))
                caller = turns[-1] if "tool_calls" in turn else None
                names = {str(call.get("id")): call["function"]["name"] for call in turn.get("tool_calls", ())}
        return [*turns]
