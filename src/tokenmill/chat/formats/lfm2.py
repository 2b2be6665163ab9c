"""LFM2 and LFM2.5.

<|tool_call_start|>[f(x=1, y="a"), g()]<|tool_call_end|>
"""

from ..call_rules import CallRules
from ..python_calls import python_list, read_python_calls
from ..scanner import Reading, Scanner
from .base import PythonFormat

START = "<|tool_call_start|>"
END = "<|tool_call_end|>"


class Lfm2(PythonFormat):
    signature = ("List of tools: ", "<|im_start|>")  # some of its templates never write a call
    call_markers = (START, END)
    openers = (START,)
    bare_openers = ("[",)
    calls_form = START + "[{}]" + END
    call_separator = ", "

    def read_calls(self, scanner: Scanner) -> Reading[None]:
        marked = yield from scanner.accept(START)
        yield from read_python_calls(scanner, END, marked=marked, needs_brackets=False)

    def call_rules(self, rules: CallRules) -> dict[str, str]:
        return {START: f"{python_list(rules)} {rules.marker(END)}"}
