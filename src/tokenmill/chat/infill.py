"""Fill-in-the-middle (FIM): the prompt that asks a model for the text between a prefix and a suffix."""

import functools
from typing import NamedTuple, Self

from ..checkpoints import Tokenizer
from ..checkpoints.tokenizer.guarded import GuardedEncoder


class _Markers(NamedTuple):
    prefix: str
    suffix: str
    middle: str | None  # without one, the suffix comes first, and the model continues the prefix


_KNOWN = [
    _Markers("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen, CodeGemma, Granite 4, OLMo
    _Markers("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder, Granite 3
    _Markers("<\uff5cfim\u2581begin\uff5c>", "<\uff5cfim\u2581hole\uff5c>", "<\uff5cfim\u2581end\uff5c>"),  # DeepSeek
    _Markers("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),  # GLM
    _Markers("[PREFIX]", "[SUFFIX]", None),  # Codestral
]
# What may follow the middle in a model's training, though a chat model's settings do not list it as an end.
_ENDS = {
    "<|endoftext|>",
    "<|fim_pad|>",
    "<fim_pad>",
    "<|file_sep|>",
    "<file_sep>",
    "<|file_separator|>",
    "<|repo_name|>",
}


class Infill:
    def __init__(self, tokenizer: Tokenizer, markers: _Markers) -> None:
        self._tokenizer = tokenizer
        self._markers = markers
        self.stop_ids = [index for index, text in tokenizer.added_tokens.items() if text in {*_ENDS, *markers}]

    @classmethod
    def of(cls, tokenizer: Tokenizer) -> Self | None:
        """Returns None for a vocabulary that has no known set of markers."""
        added = {None, *tokenizer.added_tokens.values()}
        return next((cls(tokenizer, markers) for markers in _KNOWN if {*markers} <= added), None)

    @functools.cached_property
    def _encoder(self) -> GuardedEncoder:
        return self._tokenizer.guarded({*self._tokenizer.silent_ids, *self.stop_ids})

    def encode(self, prefix: str, suffix: str, max_tokens: int) -> list[int]:
        """Returns the prompt's ids. Control tokens in the two texts, as source code may hold, stay text."""
        markers = self._markers
        parts = [(markers.prefix, prefix), (markers.suffix, suffix)]
        text = ""
        starts = {}
        for marker, part in [*parts, (markers.middle, "")] if markers.middle else reversed(parts):
            starts[marker] = len(text)
            text += marker + part

        def locate(token: str, start: int, end: int) -> int:
            return at if start <= (at := starts.get(token, -1)) < end else -1

        opening = [token for token, _ in self._tokenizer.frame(1)[:1] if token is not None]
        return opening + self._encoder.encode(text, locate, max_tokens)
