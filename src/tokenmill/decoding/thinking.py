"""Where a sequence stands in its reasoning block, and the budget that closes it."""

import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Literal

from ..checkpoints import Tokenizer
from .params import SamplingParams

_TAIL_TOKENS = 64  # of a prompt, in which a marker is looked for
_TOKEN = b"\xff"  # precedes the text of a marker that is a token, so that its spelling in a message does not count


class Markers:
    """The texts that open and close a reasoning block, as the model's chat format names them.

    Each may be a token or several. Text is compared as bytes, so it does not matter how a model splits it.
    """

    def __init__(
        self, tokenizer: Tokenizer, opening: str, closing: str, eos_ids: frozenset[int], label: str = ""
    ) -> None:
        """`label` is a word that may follow the opening, and is no reasoning."""
        self.opening = self._pattern(tokenizer, opening)
        self.closing = self._pattern(tokenizer, closing)
        self.opening_id = tokenizer.marker_ids.get(opening)
        self.eos_ids = eos_ids
        self._label = label.encode()
        self._tokenizer = tokenizer
        self._marker_ids = frozenset(tokenizer.marker_ids.values())

    @staticmethod
    def _pattern(tokenizer: Tokenizer, text: str) -> bytes:
        pattern = text.encode()
        for marker in map(str.encode, tokenizer.marker_ids):
            pattern = pattern.replace(marker, _TOKEN + marker)
        return pattern

    def text_of(self, tokens: Iterable[int]) -> bytes:
        return b"".join(_TOKEN * (token in self._marker_ids) + self._tokenizer.token_bytes(token) for token in tokens)

    def tokens_of(self, pattern: bytes) -> list[int]:
        """Returns tokens that spell this part of a marker."""
        text = pattern.replace(_TOKEN, b"").decode(errors="ignore")
        if text in self._tokenizer.marker_ids:
            return [self._tokenizer.marker_ids[text]]
        # SentencePiece puts its space before the newline, which is cut off.
        ids = self._tokenizer.encode("\n" + text, add_special_tokens=False)
        exact = (ids[start:] for start in range(len(ids)) if self.text_of(ids[start:]) == pattern)
        return next(exact, ids)

    @functools.cached_property
    def closing_length(self) -> int:
        return len(self.tokens_of(self.closing))

    def tail_of(self, prompt: Sequence[int]) -> bytes:
        """Returns the text that ends the prompt, whitespace aside. An earlier marker may be a user's words."""
        backwards = itertools.dropwhile(lambda token: not self.text_of([token]).strip(), reversed(prompt))
        return self.text_of(reversed([*itertools.islice(backwards, _TAIL_TOKENS)])).rstrip()

    def place_after(self, tail: bytes) -> Literal["before", "inside", "after"]:
        """Returns where the output starts, relative to the block."""
        if tail.endswith((self.opening, self.opening + self._label)):
            return "inside"
        return "after" if tail.endswith(self.closing) else "before"

    def start(self, tail: bytes, params: SamplingParams, constrained: bool) -> "Thinking":
        """Returns the state of a sequence whose prompt has this `tail_of`."""
        return Thinking(self, tail, params, constrained)


class Thinking:
    """A sequence has one block at most, opened as its prompt ends or its output starts. A constraint waits for it."""

    def __init__(self, markers: Markers, tail: bytes, params: SamplingParams, constrained: bool) -> None:
        place = markers.place_after(tail)
        budget = params.thinking_budget
        self.markers = markers
        self.active = place == "inside"
        self.tokens = 0
        # The token that may come next although the constraint forbids it.
        self.exempt_id = markers.opening_id if place == "before" and budget is not None else None
        self._constrained = constrained
        self._budget = math.inf if budget is None else budget
        self._must_answer = (budget is not None or constrained) and not params.ignore_eos
        self._start = b"" if place == "before" and not constrained else None  # the output, while it may open the block
        self._recent = b""  # the end of the block so far
        self._forced: list[int] = []

    def revised(self, token: int) -> int:
        """Returns the token that was drawn, or the next of the closing marker where the block must end instead."""
        if self.active and not self._forced and self._must_close(token):
            closing = self.markers.closing
            begun = next(size for size in reversed(range(len(closing))) if self._recent.endswith(closing[:size]))
            self._forced = self.markers.tokens_of(closing[begun:])
        return self._forced[0] if self._forced else token

    def _must_close(self, token: int) -> bool:
        if self.tokens + self.markers.closing_length >= self._budget:
            return True
        if self._must_answer and token in self.markers.eos_ids:
            return True
        # A token that goes on past the marker would start the answer unseen by the constraint.
        overhang = (self._recent + self.markers.text_of([token])).partition(self.markers.closing)[2]
        return self._constrained and bool(overhang.strip())

    def advance(self, token: int) -> bool:
        """Returns whether the token belongs to the block, as its markers do, and so not to the constraint."""
        if self.active:
            self._advance_inside(token)
            return True
        self.active = token == self.exempt_id
        self.exempt_id = None
        if self._start is not None:
            start = (self._start + self.markers.text_of([token])).lstrip()
            self.active = start.startswith(self.markers.opening)
            self._start = start if self.markers.opening.startswith(start) and not self.active else None
        self.tokens += self.active
        return self.active

    def _advance_inside(self, token: int) -> None:
        text = self._recent + self.markers.text_of([token])
        self.active = len(self._forced) > 1 if self._forced else self.markers.closing not in text
        self.tokens += 1
        self._recent = text[-len(self.markers.closing) :] if self.active else b""
        del self._forced[:1]


class MessageMarkers(Markers):
    """For a model whose reply is a series of messages, as in Harmony. The opening is a reasoning message's header."""

    def __init__(
        self, tokenizer: Tokenizer, opening: str, closing: str, eos_ids: frozenset[int], answer_opening: str
    ) -> None:
        super().__init__(tokenizer, opening, closing, eos_ids)
        self._answer_opening = self._pattern(tokenizer, answer_opening)

    @functools.cached_property
    def fork(self) -> tuple[bytes, int, int]:
        """The text that the headers of reasoning and of the answer start with, and the next token of each."""
        reasoning = self.tokens_of(self.opening)
        answer = self.tokens_of(self._answer_opening)
        shared = next(index for index, token in enumerate(reasoning) if token != answer[index])
        return self.text_of(reasoning[:shared]), reasoning[shared], answer[shared]

    def start(self, tail: bytes, params: SamplingParams, constrained: bool) -> Thinking:
        return MessageThinking(self, tail, params, constrained)


class MessageThinking(Thinking):
    """Any message may be reasoning, and all share the budget.

    Headers start alike, so a constraint's grammar holds them all. It waits only for a reasoning message's text and end.
    """

    markers: MessageMarkers

    def __init__(self, markers: MessageMarkers, tail: bytes, params: SamplingParams, constrained: bool) -> None:
        super().__init__(markers, tail, params, constrained)
        self._outside = tail  # the last text outside reasoning

    def revised(self, token: int) -> int:
        """A model that would reason again when the budget is spent gets the answer's header instead."""
        if self.active or self._constrained or not self.tokens or self.tokens + 1 < self._budget:
            return super().revised(token)
        shared, to_reasoning, to_answer = self.markers.fork
        return to_answer if token == to_reasoning and self._outside.endswith(shared) else token

    def advance(self, token: int) -> bool:
        if self.active:
            self._outside = b""
            self._advance_inside(token)
            return True
        self._outside = (self._outside + self.markers.text_of([token]))[-len(self.markers.opening) :]
        self.active = self._outside == self.markers.opening
        self.tokens += self.active
        return False
