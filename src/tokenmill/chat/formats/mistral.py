"""Mistral's two syntaxes: a JSON list up to Nemo and Small 3.1, and a marker for each call from Small 3.2 on.

Ministral 3, Devstral 2 and Small 4 have the second.

[TOOL_CALLS][{"name": "f", "arguments": {...}, "id": "a1b2c3d4e"}]
[TOOL_CALLS]f[CALL_ID]a1b2c3d4e[ARGS]{...}

The ids are optional, and a model's own are dropped.
"""

from ...structured_output import lark_string
from ..call_rules import CallRules
from ..scanner import Reading, Scanner
from .base import ChatFormat, JsonListFormat

TOOL_CALLS = "[TOOL_CALLS]"
CALL_ID = "[CALL_ID]"
ARGS = "[ARGS]"

_ID = "/[A-Za-z0-9]{9}/"


class MistralList(JsonListFormat):
    signature = (TOOL_CALLS,)
    call_markers = (TOOL_CALLS,)
    openers = (TOOL_CALLS,)
    reasoning = "[THINK]", "[/THINK]"
    calls_form = TOOL_CALLS + "[{}]"
    call_ending = rf'(", \"id\": \"" {_ID} "\"")? "}}"'


class MistralArgs(ChatFormat):
    signature = (TOOL_CALLS, ARGS)
    call_markers = (TOOL_CALLS, CALL_ID, ARGS)
    openers = (TOOL_CALLS,)
    reasoning = MistralList.reasoning
    call_form = TOOL_CALLS + "{name}" + ARGS + "{arguments}"

    def read_calls(self, scanner: Scanner) -> Reading[None]:
        scanner.take()
        name = yield from scanner.read_name()
        if (yield from scanner.accept(CALL_ID)):
            yield from scanner.read_name()
        yield from scanner.accept(ARGS)
        yield from scanner.read_arguments(name)

    def call_rules(self, rules: CallRules) -> dict[str, str]:
        call_id = f"({rules.marker(CALL_ID)} {_ID})?" if CALL_ID in rules.marker_ids else ""
        call = rules.any_call(lambda name, arguments: f"{lark_string(name)} {call_id} {rules.marker(ARGS)} {arguments}")
        return {TOOL_CALLS: rules.several(call, rules.marker(TOOL_CALLS))}
