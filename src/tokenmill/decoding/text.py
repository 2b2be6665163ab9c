"""Turns tokens into text as they arrive."""

import codecs
from collections.abc import Sequence

from ..checkpoints import Tokenizer
from .stops import StopSearch

_INVALID = "\N{REPLACEMENT CHARACTER}"
_CONTEXT = 16  # the last tokens of a prompt, which are searched for the start of a character
_STAND_INS = range(0xD800, 0xE000)  # surrogates, which decoded text never holds

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class _Detokenizer:
    """Incremental detokenisation gives in pieces what `Tokenizer.decode` gives. It holds back 3 bytes at most."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        self._utf8 = _Utf8Decoder(errors="replace")
        ending = b"".join(tokenizer.token_bytes(t) for t in prompt[-_CONTEXT:] if t not in tokenizer.silent_ids)
        self._started = bool(ending) or len(prompt) > _CONTEXT
        self._utf8.decode(ending)
        self._begun = self._utf8.getstate()[0]  # the part of a character that ends the prompt

    def add(self, token: int | None, last: bool) -> str:
        data = b"" if token is None or token in self._tokenizer.silent_ids else self._tokenizer.token_bytes(token)
        if token is not None and data and not self._started:
            data = self._tokenizer.first_bytes(token)
            self._started = True
        if not self._begun:
            return self._utf8.decode(data, last)
        # A character that the prompt began belongs to the output only if the output completes it.
        is_spelt = (self._utf8.getstate()[0] + data).startswith(_INVALID.encode())
        text = self._utf8.decode(data, last)
        if text:
            text = text if is_spelt else text.removeprefix(self._begun.decode(errors="replace"))
            self._begun = b""
        return text


class TextStream:
    """A sample's text is held back here while it may be half a character or the start of a stop string.

    A special token gives no text, but a stop string may spell one. So once such a token has come, a second search
    reads the text with a stand-in character for each of them.
    """

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], stops: Sequence[str]) -> None:
        """After an empty `prompt`, the output is decoded as a text of its own, without SentencePiece's first space."""
        self._tokenizer = tokenizer
        self._detokenizer = _Detokenizer(tokenizer, prompt)
        self._search = StopSearch(stops)
        self._special_search: StopSearch | None = None
        self._stand_ins: dict[int, str] = {}  # empty for a token that no stop string spells
        self._held = ""
        self.stopped = False

    def add(self, token: int | None, *, last: bool, may_stop: bool = True) -> str:
        """Returns the text that can go out now. Unless it `may_stop`, a stop string that ends here is only text."""
        new = self._detokenizer.add(token, last)
        if not self._search.stops:
            return new
        stand_in = self._stand_in(token) if token is not None and token in self._tokenizer.silent_ids else ""
        self._search.add(new, may_stop)
        tails = [(self._search.found, len(self._search.tail))]
        if special := self._special_search:
            special.add(new + stand_in, may_stop)
            tails.append((special.found, len(special.tail.encode(errors="ignore").decode())))
        self.stopped, withheld = max(tails)
        text = self._held + new
        end = len(text) if last and not self.stopped else len(text) - withheld
        self._held = text[end:]
        return text[:end]

    @property
    def stop_string(self) -> str | None:
        """The stop string that ended the text, if one did."""
        if not self.stopped:
            return None
        if self._search.found or self._special_search is None:
            return self._search.match
        spellings = {
            ord(c): self._tokenizer.token_bytes(t).decode(errors="replace") for t, c in self._stand_ins.items() if c
        }
        return self._special_search.match.translate(spellings)

    def _stand_in(self, token: int) -> str:
        if token not in self._stand_ins:
            spelling = self._tokenizer.token_bytes(token).decode(errors="replace")
            search = self._special_search or self._search
            stand_in = ""
            if spelling and any(spelling in stop for stop in search.stops):
                stand_in = chr(_STAND_INS[sum(map(bool, self._stand_ins.values())) % len(_STAND_INS)])
                stops = (stop.replace(spelling, stand_in) for stop in search.stops)
                self._special_search = StopSearch(stops, search.tail)
            self._stand_ins[token] = stand_in
        return self._stand_ins[token]
