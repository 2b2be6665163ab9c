"""Keeps text from a model, a file or a client from commanding the user's terminal.

Control characters can rewrite the screen, set the title or fill the clipboard. On a terminal they are shown as escapes
such as `\\x1b`. Each is replaced by itself, so a sequence is as harmless in pieces as it is whole. A pipe or a file
gets the text unchanged.
"""

import re
import sys
from collections.abc import Iterable
from typing import Any, TextIO, cast

# All of C0 but tab and newline; DEL and C1; and the surrogates that stand for undecodable bytes, which may be C1.
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_COLOUR = re.compile("\x1b\\[[0-9;]*m")
_REDRAW = re.compile("\r|(\x1b\\[A)+\\Z")  # how tqdm begins a write that redraws its bars


def harmless(text: str) -> str:
    """Returns the text with its control characters, other than tabs and the ends of lines, written as escapes."""
    return _CONTROL.sub(lambda found: found[0].encode("unicode_escape").decode(), text.replace("\r\n", "\n"))


class _Filter:
    """A text stream that passes on what is written to it in harmless form."""

    def __init__(self, stream: TextIO) -> None:
        self.unfiltered = stream
        self._held = ""  # a carriage return, which the next write may show to be half of CRLF

    def _clean(self, text: str) -> str:
        text = self._held + text
        self._held = "\r" if text.endswith("\r") else ""
        return harmless(text.removesuffix("\r"))

    def write(self, text: str) -> int:
        if not isinstance(text, str):  # Click tells a text stream by this error
            raise TypeError(f"write() argument must be str, not {type(text).__name__}")
        self.unfiltered.write(self._clean(text))
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        for line in lines:
            self.write(line)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.unfiltered, name)


class _DiagnosticsFilter(_Filter):
    """A filter for stderr, on which libraries' progress bars still redraw, and their logs lose their colours.

    A message starts with its writer's own words, so foreign text is never where a redraw is allowed.
    """

    def _clean(self, text: str) -> str:
        start = redraw.end() if (redraw := _REDRAW.match(text)) else 0
        return text[:start] + harmless(_COLOUR.sub("", text[start:]))


def filtered_diagnostics(stream: TextIO) -> TextIO:
    """Returns a stream for errors, warnings and logs that writes them harmlessly to `stream`."""
    return cast(TextIO, _DiagnosticsFilter(stream))


def unfiltered(stream: TextIO) -> TextIO:
    """Returns the terminal behind a protected stream, for code that draws on it and makes its own text harmless."""
    return stream.unfiltered if isinstance(stream, _Filter) else stream


def protect_terminal() -> None:
    """Filters `sys.stdout` and `sys.stderr`, where they are terminals. A program calls this before it sets up logs."""
    if sys.stdout and sys.stdout.isatty():
        sys.stdout = _Filter(unfiltered(sys.stdout))
    if sys.stderr and sys.stderr.isatty():
        sys.stderr = filtered_diagnostics(unfiltered(sys.stderr))
