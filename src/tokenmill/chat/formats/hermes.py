"""Hermes, Qwen 2.5 and 3, Granite 4, SmolLM3 and many others.

<tool_call>
{"name": "f", "arguments": {...}}
</tool_call>
"""

from typing import ClassVar

from ..call_rules import CallRules
from ..scanner import Reading, Scanner
from .base import ChatFormat

OPEN = "<tool_call>"
CLOSE = "</tool_call>"


def tagged(rules: CallRules, call: str) -> str:
    """Returns the expression of what follows the first opening tag."""
    return rules.several(rules.rule(f"SPACE? {call} SPACE? {rules.marker(CLOSE)}"), f"SPACE? {rules.marker(OPEN)}")


class Hermes(ChatFormat):
    signature: ClassVar[tuple[str, ...]] = (OPEN,)
    call_markers: ClassVar[tuple[str, ...]] = (OPEN, CLOSE)
    openers: ClassVar[tuple[str, ...]] = (OPEN,)
    call_form = OPEN + '\n{{"name": {quoted_name}, "arguments": {arguments}}}\n' + CLOSE
    call_separator = "\n"

    def read_calls(self, scanner: Scanner) -> Reading[None]:
        marked = yield from scanner.accept(*self.openers)
        while (yield from scanner.read_json_call(marked)):
            yield from scanner.drop_any(CLOSE, ";")
            marked = False

    def call_rules(self, rules: CallRules) -> dict[str, str]:
        return {OPEN: tagged(rules, rules.json_call("arguments"))}
