"""The syntaxes in which models write tool calls and reasoning. Each module here that defines one is found by itself."""

import functools
import importlib
import pkgutil

from .base import BARE, THINK, ChatFormat
from .generic import Generic

__all__ = ["BARE", "THINK", "ChatFormat", "Generic", "all_formats", "format_for"]


@functools.cache
def all_formats() -> list[ChatFormat]:
    modules = [importlib.import_module(f".{module.name}", __name__) for module in pkgutil.iter_modules(__path__)]
    return [
        value()
        for module in modules
        for value in vars(module).values()
        if isinstance(value, type) and issubclass(value, ChatFormat)
        if value.__module__ == module.__name__ and "signature" in vars(value)
    ]


def format_for(template: str) -> ChatFormat:
    """Returns the format with the most words in its signature, of those whose words are all in the template."""
    matches = (one for one in all_formats() if all(word in template for word in one.signature))
    return max(matches, key=lambda one: len(one.signature))
