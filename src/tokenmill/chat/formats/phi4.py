"""Phi-4-mini. Its template reads tools from the system message, and writes no calls.

<|tool_call|>[{"name": "f", "arguments": {...}}]<|/tool_call|>
"""

from collections.abc import Mapping, Sequence
from typing import Any

from ..history import to_json
from .base import JsonListFormat

OPEN = "<|tool_call|>"
CLOSE = "<|/tool_call|>"


class Phi4Mini(JsonListFormat):
    signature = ("<|tool|>", "<|/tool|>")
    call_markers = (OPEN, CLOSE)
    openers = (OPEN,)
    ends = ("<|end|>",)
    reasons_unasked = True  # Phi-4-mini-reasoning does
    tools_key = "tools"
    calls_form = OPEN + "[{}]" + CLOSE

    def write_tools(self, tools: Sequence[Mapping[str, Any]]) -> str:
        return to_json([tool.get("function", tool) for tool in tools])
