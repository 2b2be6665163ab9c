"""Tells a reply's reasoning from its answer, as its text arrives."""

from typing import Literal

from ..decoding.thinking import CLOSING, OPENING

Place = Literal["before", "inside", "after"]


class ReasoningParser:
    """A block counts only at the start of a reply. Its markers are dropped, with the whitespace on both their sides."""

    def __init__(self, place: Place) -> None:
        self._place, self._held, self._at_marker = place, "", place == "inside"

    def feed(self, text: str, *, last: bool) -> tuple[str, str]:
        """(reasoning, answer) that can go out now."""
        text, self._held, reasoning = self._held + text, "", ""
        if self._place == "before":
            if text.lstrip().startswith(OPENING):
                self._place, self._at_marker, text = "inside", True, text.lstrip().removeprefix(OPENING)
            elif OPENING.startswith(text.lstrip()) and not last:
                self._held, text = text, ""
            else:
                self._place = "after"
        if self._place == "inside":
            reasoning, closed, text = self._trimmed(text).partition(CLOSING)
            if closed:
                self._place, self._at_marker = "after", True
            elif not last:
                begun = next(size for size in reversed(range(len(CLOSING))) if reasoning.endswith(CLOSING[:size]))
                sure = len(reasoning[: len(reasoning) - begun].rstrip())
                reasoning, self._held = reasoning[:sure], reasoning[sure:]
        return reasoning.rstrip(), self._trimmed(text)

    def _trimmed(self, text: str) -> str:
        text = text.lstrip() if self._at_marker else text
        self._at_marker &= not text
        return text
