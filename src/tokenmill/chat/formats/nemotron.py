"""Nemotron Nano v2. Nemotron 3 writes calls as Qwen3-Coder does.

<TOOLCALL>[{"name": "f", "arguments": {...}}]</TOOLCALL>
"""

from .base import JsonListFormat

OPEN = "<TOOLCALL>"
CLOSE = "</TOOLCALL>"


class NemotronV2(JsonListFormat):
    signature = (OPEN,)
    call_markers = (OPEN, CLOSE)
    openers = (OPEN,)
    calls_form = OPEN + "[{}]" + CLOSE
