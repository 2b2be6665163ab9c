"""Llama 3.1 to 3.3. Calls start the reply or follow <|python_tag|>, and several are joined by semicolons.

{"name": "f", "parameters": {...}}
"""

from ..call_rules import CallRules
from ..scanner import Reading, Scanner
from .base import BARE, ChatFormat

PYTHON_TAG = "<|python_tag|>"


class Llama3(ChatFormat):
    signature = ("<|start_header_id|>ipython",)
    call_markers = (PYTHON_TAG,)
    openers = (PYTHON_TAG,)
    bare_openers = ("{",)
    writes_bare = True
    call_form = '{{"name": {quoted_name}, "parameters": {arguments}}}'
    call_separator = "; "

    def read_calls(self, scanner: Scanner) -> Reading[None]:
        marked = yield from scanner.accept(PYTHON_TAG)
        if (yield from scanner.read_json_call(marked)):
            yield from scanner.drop_any(";")
            while (yield from scanner.read_json_call(marked)):
                yield from scanner.drop_any(";")

    def call_rules(self, rules: CallRules) -> dict[str, str]:
        calls = rules.several(rules.json_call("parameters"), '"; "')
        return {BARE: calls, PYTHON_TAG: calls}
