"""Text to token ids and back."""

import copy
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Self

from .bounded import BoundedEncoder, check_length
from .definition import Definition
from .folder import read_folder
from .guarded import GuardedEncoder
from .spelling import Spelling

_STAND_IN = 2**32 - 1  # an id that no vocabulary has


class Tokenizer:
    def __init__(self, source: Path | Definition) -> None:
        """Reads a folder as transformers saves it, or takes a definition that another reader has made."""
        definition = read_folder(source) if isinstance(source, Path) else source
        self._backend, self.special, templates, self.template_advice, ends, self._template_edits = definition
        edited = {name: self._edited(source) for name, source in templates.items()}
        self.chat_template = edited.get("default")
        self.tool_template = edited.get("tool_use")
        self._encoder = BoundedEncoder(self._backend)
        added = self._backend.get_added_tokens_decoder()
        self.added_tokens: dict[int, str] = {index: token.content for index, token in added.items()}
        self.added_ids = {text: index for index, text in self.added_tokens.items()}
        self.end_ids = [self.added_ids[text] for text in ends]
        self.marker_ids: dict[str, int] = {}
        self.silent_ids = frozenset(index for index, token in added.items() if token.special)
        self._spelling = Spelling(self._backend, self.added_tokens)

    def _edited(self, template: str) -> str:
        for old, new in self._template_edits:
            template = template.replace(old, new)
        return template

    def with_markers(self, markers: Collection[str]) -> Self:
        """Returns a tokenizer that decodes these added tokens as text, even where they are flagged as special.

        Without a chat format's markers, tool calls and reasoning could not be told from an answer.
        """
        marked = copy.copy(self)
        marked.marker_ids = self.marker_ids | {text: i for i, text in self.added_tokens.items() if text in markers}
        marked.silent_ids = self.silent_ids.difference(marked.marker_ids.values())
        return marked

    def with_template(self, source: str) -> Self:
        """Returns a tokenizer that has this chat template, with tools and without."""
        changed = copy.copy(self)
        changed.chat_template = self._edited(source)
        changed.tool_template = None
        return changed

    def to_json(self) -> str:
        """Returns the tokenizer in the format of tokenizer.json."""
        return str(self._backend.to_str())

    @property
    def vocab_size(self) -> int:
        return int(self._backend.get_vocab_size())

    def pieces(self) -> list[str | None]:
        """Returns the vocabulary's spelling of each id."""
        return [self._backend.id_to_token(token) for token in range(self.vocab_size)]

    def special_id(self, name: str) -> int | None:
        return self._backend.token_to_id(self.special[name]) if name in self.special else None

    def encode(self, text: str, *, add_special_tokens: bool = True, max_tokens: int | None = None) -> list[int]:
        """Returns the ids with those that the tokenizer adds, except a second BOS where the text starts with one.

        The text of a control token becomes that token. Raises `PromptTooLong` for more than `max_tokens`, at a cost
        that depends on `max_tokens` and not on how far the text exceeds it.
        """
        encoding = self._encoder.encode(text, max_tokens, add_special_tokens=add_special_tokens)
        ids: list[int] = encoding.ids
        doubled = ids[:2] == [self.special_id("bos_token")] * 2 and encoding.token_to_sequence(0) is None
        return check_length(ids[1:] if doubled else ids, max_tokens)

    def encode_start(self, text: str, count: int) -> list[int]:
        """Returns the ids of at least the text's first `count` tokens, with none added."""
        return self._encoder.encode_start(text, count)

    def frame(self, texts: int) -> list[tuple[int | None, int]]:
        """Returns what the tokenizer makes of one text or a pair, as ids and their token types. None is a text."""
        parts = [self._backend.encode("", add_special_tokens=False) for _ in range(texts)]
        for part in parts:
            part.pad(1, pad_id=_STAND_IN)
        framed = self._backend.post_process(*parts)
        return [(None if id == _STAND_IN else id, kind) for id, kind in zip(framed.ids, framed.type_ids, strict=True)]

    def guarded(self, control_ids: Collection[int]) -> GuardedEncoder:
        """Returns an encoder that makes these added tokens only where its caller allows them."""
        return GuardedEncoder(self._encoder, control_ids)

    def decode(self, ids: Sequence[int], *, keep_special: bool = False) -> str:
        """Returns the text of `ids`. Unknown ids give none, and nor do special tokens, except `marker_ids`.

        Bytes that are no character give U+FFFD, and spoil none of the characters around them.
        """
        kept = [token for token in ids if (keep_special or token not in self.silent_ids) and self.token_bytes(token)]
        spelt = [*map(self.first_bytes, kept[:1]), *map(self.token_bytes, kept[1:])]
        return b"".join(spelt).decode(errors="replace")

    def token_bytes(self, token: int) -> bytes:
        """Returns what the token stands for in the middle of a text, which may be part of a character.

        A token in `silent_ids` has its text here too. An id that the tokenizer does not know has no bytes.
        """
        return self._spelling.token_bytes(token)

    def first_bytes(self, token: int) -> bytes:
        """Returns what the token stands for at the start of a text, where SentencePiece drops a space."""
        return self._spelling.first_bytes(token)
