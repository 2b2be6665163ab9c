"""Tells a block between two markers, such as a reply's reasoning, from the text after it, as that arrives."""

from typing import Literal

Place = Literal["before", "inside", "midway", "after"]  # "midway" is inside, after text that the prompt holds


class BlockParser:
    """A block counts only at the start of a reply. Its markers are dropped, with the whitespace on both their sides."""

    def __init__(self, markers: tuple[str, str], place: Place, label: str = "") -> None:
        """A `label` is dropped if it follows the opening marker, which a model then sometimes writes twice."""
        self._opening, self._closing = markers
        self._labels = [self._opening, label] if label and place == "before" else []
        self.place: Place = "inside" if place == "midway" else place
        self.has_opened = self.place == "inside"
        self._at_marker = place == "inside"
        self._spaces: list[str] = []  # held back, because a marker may follow
        self._partial = ""  # perhaps the start of a marker, after those spaces

    def feed(self, text: str, *, last: bool) -> tuple[str, str]:
        """Returns the text (inside, outside) the block that can go out now. What is held back is not read again."""
        text = self._partial + text
        self._partial = ""
        inside = ""
        if self.place == "before":
            text = self._before(text, last)
        if self.place == "inside" and self._labels:
            text = self._after_labels(text, last)
        if self.place == "inside" and not self._labels:
            inside, text = self._inside(text, last)
        return inside, self._trimmed(text)

    def _before(self, text: str, last: bool) -> str:
        """Returns the text that is known to be inside the block or after it."""
        start = text.lstrip()
        if start.startswith(self._opening):
            self._pass_marker("inside")
            self.has_opened = True
            return start.removeprefix(self._opening)
        if self._opening.startswith(start) and not last:
            self._spaces.append(text.removesuffix(start))
            self._partial = start
            return ""
        self.place = "after"
        return self._take_spaces() + text

    def _after_labels(self, text: str, last: bool) -> str:
        while self._labels:
            if len(text) < len(self._labels[0]) and self._labels[0].startswith(text) and not last:
                self._partial = text
                return ""
            text = text.removeprefix(self._labels.pop(0))
        return text

    def _inside(self, text: str, last: bool) -> tuple[str, str]:
        body, closed, answer = self._trimmed(text).partition(self._closing)
        if not closed and not last:
            sizes = reversed(range(len(self._closing)))
            begun = next(size for size in sizes if body.endswith(self._closing[:size]))
            self._partial = self._closing[:begun]
            body = body.removesuffix(self._partial)
        words = body.rstrip()
        inside = self._take_spaces() + words if words else ""
        if spaces := body[len(words) :]:
            self._spaces.append(spaces)
        if closed:
            self._pass_marker("after")
        return inside, answer

    def _pass_marker(self, place: Place) -> None:
        self.place = place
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
