"""DeepSeek. Its markers have wide bars and low blocks, and are shortened here.

V3 and R1   <calls begin><call begin>function<sep>f
            ```json
            {...}
            ```<call end><calls end>
V3.1        <calls begin><call begin>f<sep>{...}<call end><calls end>
"""

import abc

from ...structured_output import lark_string
from ..call_rules import CallRules
from ..scanner import Reading, Scanner
from .base import ChatFormat


def _marker(words: str) -> str:
    return "<\uff5c" + words.replace(" ", "\u2581") + "\uff5c>"


CALLS_BEGIN = _marker("tool calls begin")
CALLS_END = _marker("tool calls end")
CALL_BEGIN = _marker("tool call begin")
CALL_END = _marker("tool call end")
SEPARATOR = _marker("tool sep")


class _DeepSeek(ChatFormat):
    call_markers = (CALLS_BEGIN, CALLS_END, CALL_BEGIN, CALL_END, SEPARATOR)
    openers = (CALLS_BEGIN, CALL_BEGIN)
    calls_form = CALLS_BEGIN + "{}" + CALLS_END

    @abc.abstractmethod
    def _read_call(self, scanner: Scanner) -> Reading[bool]:
        """Reads what lies between a call's markers, and returns whether it was a call."""

    @abc.abstractmethod
    def _call_rule(self, rules: CallRules, name: str, arguments: str) -> str:
        """Returns the expression of what lies between a call's markers."""

    def read_calls(self, scanner: Scanner) -> Reading[None]:
        yield from scanner.accept(CALLS_BEGIN)
        if (yield from scanner.accept(CALL_BEGIN)) and (yield from self._read_call(scanner)):
            yield from scanner.drop_any("`")
            yield from scanner.drop_any(CALL_END, CALLS_END)

    def call_rules(self, rules: CallRules) -> dict[str, str]:
        call = rules.any_call(
            lambda name, arguments: f"{self._call_rule(rules, name, arguments)} {rules.marker(CALL_END)}"
        )
        calls = f"{rules.several(call, f'SPACE? {rules.marker(CALL_BEGIN)}')} {rules.marker(CALLS_END)}"
        return {CALLS_BEGIN: f"{rules.marker(CALL_BEGIN)} {calls}", CALL_BEGIN: calls}


class DeepSeekV3(_DeepSeek):
    signature = (CALL_BEGIN, "```json")
    call_form = CALL_BEGIN + "function" + SEPARATOR + "{name}\n```json\n{arguments}\n```" + CALL_END
    call_separator = "\n"

    def _read_call(self, scanner: Scanner) -> Reading[bool]:
        yield from scanner.read_name()  # the type of the tool
        if not (yield from scanner.accept(SEPARATOR)):
            return False
        name = yield from scanner.read_name()
        while (yield from scanner.accept("`")):
            yield from scanner.read_name()  # the language of the code block
        return (yield from scanner.read_arguments(name))

    def _call_rule(self, rules: CallRules, name: str, arguments: str) -> str:
        head = lark_string(f"{name}\n```json\n")
        return rf'"function" {rules.marker(SEPARATOR)} {head} {arguments} "\n```"'


class DeepSeekV31(_DeepSeek):
    signature = (CALL_BEGIN,)
    call_form = CALL_BEGIN + "{name}" + SEPARATOR + "{arguments}" + CALL_END

    def _read_call(self, scanner: Scanner) -> Reading[bool]:
        name = yield from scanner.read_name()
        return (yield from scanner.accept(SEPARATOR)) and (yield from scanner.read_arguments(name))

    def _call_rule(self, rules: CallRules, name: str, arguments: str) -> str:
        return f"{lark_string(name)} {rules.marker(SEPARATOR)} {arguments}"
