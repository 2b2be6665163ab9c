"""Granite 3. Its markers of reasoning are plain text. Granite 4 writes calls as Hermes does.

<|tool_call|>[{"name": "f", "arguments": {...}}]
"""

from typing import ClassVar

from .base import JsonListFormat

TOOL_CALL = "<|tool_call|>"


class Granite(JsonListFormat):
    signature: ClassVar[tuple[str, ...]] = (TOOL_CALL,)
    call_markers = (TOOL_CALL,)
    openers = (TOOL_CALL,)
    answer: ClassVar[tuple[str, str] | None] = "<response>", "</response>"
    calls_form = TOOL_CALL + "[{}]"


class Granite32(Granite):
    reasoning = "Here is my thought process:", "Here is my response:"
    signature = (TOOL_CALL, *reasoning)
    answer = None
