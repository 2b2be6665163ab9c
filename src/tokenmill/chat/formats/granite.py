"""Granite 3. Its markers of reasoning are plain text. Granite 4 writes calls as Hermes does.

<|tool_call|>[{"name": "f", "arguments": {...}}]
"""

from typing import ClassVar

from ..call_rules import CallRules
from ..scanner import Reading, Scanner
from .base import ChatFormat

TOOL_CALL = "<|tool_call|>"


class Granite(ChatFormat):
    signature: ClassVar[tuple[str, ...]] = (TOOL_CALL,)
    call_markers = (TOOL_CALL,)
    openers = (TOOL_CALL,)
    bare_openers = ("[",)
    answer: ClassVar[tuple[str, str] | None] = "<response>", "</response>"
    call_form = '{{"name": {quoted_name}, "arguments": {arguments}}}'
    calls_form = TOOL_CALL + "[{}]"
    call_separator = ", "

    def read_calls(self, scanner: Scanner) -> Reading[None]:
        marked = yield from scanner.accept(TOOL_CALL)
        yield from scanner.read_json_list(marked)

    def call_rules(self, rules: CallRules) -> dict[str, str]:
        calls = rules.several(rules.json_call("arguments"), '", "')
        return {TOOL_CALL: f'SPACE? "[" {calls} "]"'}


class Granite32(Granite):
    reasoning = "Here is my thought process:", "Here is my response:"
    signature = (TOOL_CALL, *reasoning)
    answer = None
