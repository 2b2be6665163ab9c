"""Tells a reply's reasoning from its answer, as its text arrives."""

from typing import Literal

from ..decoding.thinking import CLOSING, OPENING

Place = Literal["before", "inside", "after"]


class ReasoningParser:
    """A block counts only at the start of a reply. Its markers are dropped, with the whitespace on both their sides."""

    def __init__(self, place: Place) -> None:
        self._place = place
        self._at_marker = place == "inside"
        self._spaces: list[str] = []  # held back, because a marker may follow
        self._partial = ""  # perhaps the start of a marker, after those spaces

    def feed(self, text: str, *, last: bool) -> tuple[str, str]:
        """Returns the (reasoning, answer) that can go out now. Text that is held back is not read again."""
        text = self._partial + text
        self._partial = reasoning = ""
        if self._place == "before":
            text = self._before(text, last)
        if self._place == "inside":
            reasoning, text = self._inside(text, last)
        return reasoning, self._trimmed(text)

    def _before(self, text: str, last: bool) -> str:
        """Returns the text that is known to be inside the block or after it."""
        start = text.lstrip()
        if start.startswith(OPENING):
            self._pass_marker("inside")
            return start.removeprefix(OPENING)
        if OPENING.startswith(start) and not last:
            self._spaces.append(text.removesuffix(start))
            self._partial = start
            return ""
        self._place = "after"
        return self._take_spaces() + text

    def _inside(self, text: str, last: bool) -> tuple[str, str]:
        body, closed, answer = self._trimmed(text).partition(CLOSING)
        if not closed and not last:
            begun = next(size for size in reversed(range(len(CLOSING))) if body.endswith(CLOSING[:size]))
            self._partial = CLOSING[:begun]
            body = body.removesuffix(self._partial)
        words = body.rstrip()
        reasoning = self._take_spaces() + words if words else ""
        if spaces := body[len(words) :]:
            self._spaces.append(spaces)
        if closed:
            self._pass_marker("after")
        return reasoning, answer

    def _pass_marker(self, place: Place) -> None:
        self._place = place
        self._at_marker = True
        self._spaces.clear()

    def _take_spaces(self) -> str:
        spaces = "".join(self._spaces)
        self._spaces.clear()
        return spaces

    def _trimmed(self, text: str) -> str:
        text = text.lstrip() if self._at_marker else text
        self._at_marker &= not text
        return text
