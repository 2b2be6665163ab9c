"""Llama 4. Its templates ask for one of two forms, and both are read, with or without the markers around them.

<|python_start|>{"name": "f", "parameters": {...}}<|python_end|>
<|python_start|>[f(x=1, y="a"), g()]<|python_end|>
"""

from typing import ClassVar

from ..call_rules import CallRules
from ..python_calls import python_list, read_python_calls
from ..scanner import Reading, Scanner
from .base import BARE, ChatFormat, PythonFormat

START = "<|python_start|>"
END = "<|python_end|>"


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
        yield from read_python_calls(scanner, END, marked=marked, needs_brackets=True)

    def call_rules(self, rules: CallRules) -> dict[str, str]:
        calls = self._calls(rules)
        return {BARE: calls, START: f"{calls} {rules.marker(END)}?", END: calls}

    def _calls(self, rules: CallRules) -> str:
        return rules.several(rules.json_call("parameters"), "SPACE?")


class Llama4Pythonic(PythonFormat, Llama4):
    signature = ("ipython", "[func_name1(")
    calls_form = "[{}]"
    call_separator = ", "

    def _calls(self, rules: CallRules) -> str:
        return python_list(rules)
