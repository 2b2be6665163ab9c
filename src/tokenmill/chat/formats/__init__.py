"""The syntaxes in which models write tool calls and reasoning. Each module here that defines one is found by itself."""

import functools

from ...discovery import subclasses_in
from .base import BARE, THINK, ChatFormat
from .generic import Generic
from .series import SeriesFormat

__all__ = ["BARE", "THINK", "ChatFormat", "Generic", "SeriesFormat", "all_formats", "format_for"]


@functools.cache
def all_formats() -> list[ChatFormat]:
    return [syntax() for syntax in subclasses_in(__name__, ChatFormat, "signature")]  # type: ignore[type-abstract]


def format_for(template: str) -> ChatFormat:
    """Returns the format with the most words in its signature, of those whose words are all in the template."""
    matches = (one for one in all_formats() if all(word in template for word in one.signature))
    return max(matches, key=lambda one: len(one.signature))
