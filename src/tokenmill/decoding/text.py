"""Turns tokens into text as they arrive."""

from collections.abc import Callable, Sequence

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"
_CONTEXT = 8  # prompt tokens that the first piece of text is decoded after


class TextStream:
    """Holds text back while it may be half a character or the start of a stop string.

    A token's text depends on the tokens before it (a decoder may strip the first space), so new tokens are decoded
    together with the previous piece, whose own text is then cut off.
    """

    def __init__(self, decode: Callable[[Sequence[int]], str], prompt: Sequence[int], stops: Sequence[str]) -> None:
        self._decode, self._stops = decode, stops
        self._previous = list(prompt[-_CONTEXT:])
        self._known = len(decode(self._previous).rstrip(_INCOMPLETE))
        self._waiting: list[int] = []
        self._held = ""
        self.stopped = False

    def add(self, token: int | None, *, last: bool, may_stop: bool = True) -> str:
        """The text that can go out now. Unless it `may_stop`, a stop string that ends here is only text."""
        self._waiting += [] if token is None else [token]
        new = self._decode(self._previous + self._waiting)[self._known :] if self._waiting else ""
        if new and (last or not new.endswith(_INCOMPLETE)):
            self._previous, self._waiting = self._waiting, []
            self._known = len(self._decode(self._previous))
            self._held += new
        return self._release(last, may_stop)

    def _release(self, last: bool, may_stop: bool) -> str:
        text = self._held
        if may_stop and (found := [text.index(stop) for stop in self._stops if stop in text]):
            self.stopped = True
            return text[: min(found)]
        starts = range(len(text)) if self._stops and not last else ()
        end = next((i for i in starts if any(stop[:-1].startswith(text[i:]) for stop in self._stops)), len(text))
        self._held = text[end:]
        return text[:end]
