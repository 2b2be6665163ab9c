"""Tokenises text in which only some spellings of control tokens are control tokens, and the rest are plain text."""

import secrets
from collections.abc import Callable, Collection
from typing import NamedTuple

import tokenizers

from .bounded import BoundedEncoder, check_length

# Takes a control token's text and the range of characters that gave the token. Returns where in that range an allowed
# spelling of it starts, or -1.
Locate = Callable[[str, int, int], int]


class _Renamed(NamedTuple):
    """A tokenizer with the same model and rules, whose control tokens have names that no text can hold."""

    encoder: BoundedEncoder
    original_ids: dict[int, int]  # of its added tokens


class GuardedEncoder:
    """The tokenizer runs once as it is, and its ids stand if each control token in them is allowed.

    Otherwise the allowed ones are renamed, and the whole text goes through a tokenizer that knows only the new names.
    Tokenising the text between them in parts would not do: SentencePiece's first space, and the white space that a
    token strips, depend on a part's neighbours.
    """

    def __init__(self, encoder: BoundedEncoder, control_ids: Collection[int]) -> None:
        self._encoder = encoder
        self._added = encoder.backend.get_added_tokens_decoder()
        self._control: dict[int, str] = {index: self._added[index].content for index in control_ids}
        self._secret = secrets.token_hex(12)
        self._renamed: dict[bool, _Renamed] = {}

    def encode(self, text: str, locate: Locate, max_tokens: int | None) -> list[int]:
        """Returns the text's ids, with no BOS or EOS added. Raises `PromptTooLong` for more than `max_tokens`."""
        encoding = self._encoder.encode(text, max_tokens)
        ids: list[int] = encoding.ids
        found = [
            (locate(self._control[token], *encoding.token_to_chars(index)), token)
            for index, token in enumerate(ids)
            if token in self._control
        ]
        del encoding
        allowed = [(start, token) for start, token in found if start >= 0]
        if len(allowed) < len(found):
            ids = self._encode_renamed(self._with_names(text, allowed), len(allowed), max_tokens)
        return check_length(ids, max_tokens)

    def _name(self, token: int) -> str:
        return f"<{self._secret}{token}>"

    def _with_names(self, text: str, allowed: list[tuple[int, int]]) -> str:
        parts = []
        done = 0
        for start, token in allowed:
            parts += [text[done:start], self._name(token)]
            done = start + len(self._control[token])
        return "".join([*parts, text[done:]])

    def _encode_renamed(self, text: str, names: int, max_tokens: int | None) -> list[int]:
        # A token that is matched after normalising, or only as a word, may have owed its match to a neighbour that is
        # plain text here. Its name must not be left in the prompt, so the second try matches names anywhere.
        for anywhere in (False, True):
            if anywhere not in self._renamed:
                self._renamed[anywhere] = self._rename(anywhere)
            encoder, original_ids = self._renamed[anywhere]
            encoding = encoder.encode(text, max_tokens)
            if sum(original_ids.get(token) in self._control for token in encoding.ids) == names:
                break
        ids = []
        for index, token in enumerate(encoding.ids):
            if token in original_ids:
                ids.append(original_ids[token])
            elif token in self._control:
                ids += self._spell_out(token, text[slice(*encoding.token_to_chars(index))])
            else:
                ids.append(token)
        return ids

    def _rename(self, anywhere: bool) -> _Renamed:
        original = self._encoder.backend
        backend = tokenizers.Tokenizer(original.model)  # shared, not copied
        backend.normalizer = original.normalizer
        backend.pre_tokenizer = original.pre_tokenizer
        added = {}
        for index, token in self._added.items():
            exact = anywhere and index in self._control
            added[index] = tokenizers.AddedToken(
                self._name(index) if index in self._control else token.content,
                lstrip=token.lstrip,
                rstrip=token.rstrip,
                normalized=token.normalized and not exact,
                single_word=token.single_word and not exact,
            )
        backend.add_tokens(list(added.values()))
        original_ids = {backend.token_to_id(token.content): index for index, token in added.items()}
        return _Renamed(encoder=BoundedEncoder(backend), original_ids=original_ids)

    def _spell_out(self, token: int, source: str) -> list[int]:
        """A model whose own vocabulary has a control token can reach it from plain text, by merges or as a word."""
        backend = self._encoder.backend
        text = self._control[token]
        if backend.normalizer is not None:
            source += backend.normalizer.normalize_str(source)
        if text not in source:  # the unknown token, in place of characters that the model lacks
            return [token]
        return [piece.id for character in text for piece in backend.model.tokenize(character)]
