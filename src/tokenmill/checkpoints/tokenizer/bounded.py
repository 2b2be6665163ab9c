"""Tokenises text, but first refuses what is far too long: tokenising takes hundreds of bytes for each token."""

import functools
import re

import tokenizers

from ...limits import PromptTooLong
from .errors import library_errors

_LONG_TEXT = 2048  # characters; about a millisecond of work
_WINDOW = 16_384  # characters that are counted at a time
_MARGIN = 512  # characters at a window's end, whose tokens may depend on what follows
_SLACK = 8  # tokens that a window may have in excess, because it is tokenised without the text before it
_LONG_SPACE = re.compile(rf"\s(?<!\s\s)\s{{{_MARGIN // 2},}}")


def check_length(ids: list[int], max_tokens: int | None) -> list[int]:
    """Returns `ids`, unless there are too many."""
    if max_tokens is not None and len(ids) > max_tokens:
        raise PromptTooLong(len(ids), max_tokens)
    return ids


class BoundedEncoder:
    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        self.backend = backend
        added = backend.get_added_tokens_decoder().values()
        self._strip_left = tuple(token.content for token in added if token.lstrip)
        self._strip_right = tuple(token.content for token in added if token.rstrip)

    def encode(self, text: str, max_tokens: int | None, *, add_special_tokens: bool = False) -> tokenizers.Encoding:
        """Raises `PromptTooLong` if the text is well over `max_tokens`. The exact check is left to `check_length`."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ValueError(f"the prompt is not valid Unicode at character {error.start}") from None
        if max_tokens is not None and len(text) > _WINDOW:
            self._refuse_early(text, max_tokens)
        return self._run(text, add_special_tokens)

    def encode_start(self, text: str, count: int) -> list[int]:
        """Returns the ids of at least the text's first `count` tokens, without reading much further than those."""
        size = _WINDOW
        while size < len(text):
            encoding = self.encode(text[:size], None)
            if len(encoding) > count and encoding.token_to_chars(count)[1] < size - _MARGIN:
                return encoding.ids  # type: ignore[no-any-return]
            size *= 2
        return self.encode(text, None).ids  # type: ignore[no-any-return]

    def _run(self, text: str, add_special_tokens: bool) -> tokenizers.Encoding:
        with library_errors("the model's tokenizer fails on this text"):
            if len(text) < _LONG_TEXT:
                return self.backend.encode(text, add_special_tokens=add_special_tokens)
            # Only the batch form releases the GIL, but it also starts a pool of threads.
            return self.backend.encode_batch([text], add_special_tokens=add_special_tokens)[0]

    def _refuse_early(self, text: str, max_tokens: int) -> None:
        """Counts a window at a time, and stops as soon as the count is surely too high."""
        if self._strip_left or self._strip_right:
            text = _LONG_SPACE.sub(self._unless_stripped, text)
        # The longest tokens are runs of one character. They take the most windows to count, and those repeat.
        count_window = functools.lru_cache(maxsize=16)(self._count)
        start = total = 0
        while len(text) - start > _WINDOW:
            tokens, characters = count_window(text[start : start + _WINDOW])
            total += max(tokens - _SLACK, 0)
            start += characters
            if total > max_tokens:
                raise PromptTooLong(total, max_tokens, exact=False)

    def _unless_stripped(self, space: re.Match[str]) -> str:
        """An added token can swallow the white space beside it, which a window may see without the token."""
        follows = space.string.endswith(self._strip_right, 0, space.start())
        precedes = space.string.startswith(self._strip_left, space.end())
        return "" if follows or precedes else space[0]

    def _count(self, window: str) -> tuple[int, int]:
        """Returns how many tokens come before a cut near the window's end, and how many characters.

        The cut is at the start of a word or else of a token, so that the next window is split as the whole text is.
        """
        encoding = self._run(window, add_special_tokens=False)
        end = _WINDOW - _MARGIN
        tokens = len(encoding)
        while tokens and encoding.token_to_chars(tokens - 1)[1] > end:
            tokens -= 1
        if tokens < len(encoding):
            word = encoding.word_to_tokens(encoding.token_to_word(tokens))[0]
            for first in (word, tokens):
                if (start := encoding.token_to_chars(first)[0]) > _WINDOW // 2:
                    return first, start
        # One span covers half the window, as a run of characters that the model lacks does.
        return len(self._run(window[:end], add_special_tokens=False)), end
