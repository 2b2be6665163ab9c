"""Turns tokens into text as they arrive."""

from collections.abc import Sequence

from ..checkpoints import Tokenizer

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"
_CONTEXT = 8  # the most prompt tokens that the first piece of text is decoded after


def _last_piece(tokenizer: Tokenizer, prompt: Sequence[int]) -> list[int]:
    """The fewest last tokens that have text and start with a character. One stray byte can spoil all that follow it."""
    piece: list[int] = []
    for token in reversed(prompt[-_CONTEXT:]):
        piece.insert(0, token)
        continues = b"\x80" <= tokenizer.token_bytes(token)[:1] < b"\xc0"
        if not continues and tokenizer.decode(piece):
            break
    return piece


class TextStream:
    """Holds text back while it may be half a character or the start of a stop string.

    A token's text depends on the tokens before it (a decoder may strip the first space), so new tokens are decoded
    together with the previous piece, whose own text is then cut off.
    """

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], stops: Sequence[str]) -> None:
        self._decode, self._stops = tokenizer.decode, stops
        self._previous = _last_piece(tokenizer, prompt)
        self._known = self._decode(self._previous)
        self._waiting: list[int] = []
        self._held = ""
        self.stopped = False

    def add(self, token: int | None, *, last: bool, may_stop: bool = True) -> str:
        """The text that can go out now. Unless it `may_stop`, a stop string that ends here is only text."""
        self._waiting += [] if token is None else [token]
        new = self._new_text() if self._waiting else ""
        if new and (last or not new.endswith(_INCOMPLETE)):
            self._previous, self._waiting = self._waiting, []
            self._known = self._decode(self._previous)
            self._held += new
        return self._release(last, may_stop)

    def _new_text(self) -> str:
        """A character that the prompt began belongs to the output only if that completes it."""
        text = self._decode(self._previous + self._waiting)
        return text[len(self._known if text.startswith(self._known) else self._known.rstrip(_INCOMPLETE)) :]

    def _release(self, last: bool, may_stop: bool) -> str:
        text = self._held
        if may_stop and (found := [text.index(stop) for stop in self._stops if stop in text]):
            self.stopped = True
            return text[: min(found)]
        starts = range(len(text)) if self._stops and not last else ()
        end = next((i for i in starts if any(stop[:-1].startswith(text[i:]) for stop in self._stops)), len(text))
        self._held = text[end:]
        return text[:end]
