"""What the readers of tokenizer files give."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import tokenizers


class Definition(NamedTuple):
    """What a checkpoint says of its tokenizer."""

    backend: tokenizers.Tokenizer
    special: Mapping[str, str]  # the texts of bos_token and its like
    templates: Mapping[str, str]  # the chat templates named "default" and "tool_use", where they exist
    template_advice: str = ""  # ends the message that says that there is none
    ends: Sequence[str] = ()  # tokens at which generation stops, besides eos_token
    template_edits: Sequence[tuple[str, str]] = ()  # replacements in the source of any template
