"""Text to token ids and back."""

import functools
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import tokenizers

from ..files import read_text
from ..limits import PromptTooLong
from .config import Config

SPACE_MARK = "\N{LOWER ONE EIGHTH BLOCK}"  # how SentencePiece spells a space

CALL_MARKERS = "<tool_call>", "</tool_call>", "<|python_tag|>"
THINKING_MARKERS = "<think>", "</think>"
# Some tokenizers count these as special, but without them tool calls and reasoning cannot be told from an answer.
_MARKERS = (*CALL_MARKERS, *THINKING_MARKERS)
_LONG_TEXT = 2048  # characters; about a millisecond of work

# Byte-level vocabularies spell printable bytes as themselves, and the others in order from U+0100.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + rank): byte for rank, byte in enumerate(sorted(set(range(256)).difference(_PRINTABLE)))
}


class Definition(NamedTuple):
    """What a checkpoint says of its tokenizer."""

    backend: tokenizers.Tokenizer
    special: Mapping[str, str]  # the texts of bos_token and its like
    template: Callable[[str], str | None]  # finds the chat template named "default" or "tool_use"


def _find_template(folder: Path, settings: Config, name: str) -> str | None:
    file = folder / ("chat_template.jinja" if name == "default" else f"additional_chat_templates/{name}.jinja")
    if file.is_file():
        return read_text(file)
    for config in (settings, Config.read(folder / "chat_template.json", optional=True)):
        source = config.values.get("chat_template")
        if isinstance(source, list):
            named = config.items("chat_template", dict)
            source = next((entry.get("template") for entry in named if entry.get("name") == name), None)
        elif name != "default":
            continue
        if isinstance(source, str):
            return source
    return None


def _read_folder(folder: Path) -> Definition:
    file = folder / "tokenizer.json"
    if not file.is_file():
        raise FileNotFoundError(f"{file} is missing")
    text = read_text(file)
    try:
        backend = tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # the library raises no narrower class
        raise ValueError(f"{file} is truncated or damaged: {error}") from None
    backend.no_truncation()
    backend.no_padding()
    settings = Config.read(folder / "tokenizer_config.json", optional=True)
    named = Config.read(folder / "special_tokens_map.json", optional=True).values | settings.values
    spelt = {key: value.get("content") if isinstance(value, dict) else value for key, value in named.items()}
    special = {key: text for key, text in spelt.items() if key.endswith("_token") and isinstance(text, str)}
    return Definition(backend, special, functools.partial(_find_template, folder, settings))


class Tokenizer:
    def __init__(self, source: Path | Definition) -> None:
        """A path is a folder that holds tokenizer.json."""
        self._backend, self.special, self._find_template = _read_folder(source) if isinstance(source, Path) else source
        added = self._backend.get_added_tokens_decoder()
        self._added: dict[int, str] = {index: token.content for index, token in added.items()}
        self.marker_ids = {text: index for index, text in self._added.items() if text in _MARKERS}
        self.silent_ids = frozenset(i for i, token in added.items() if token.special) - {*self.marker_ids.values()}
        self._byte_level = "ByteLevel" in repr(self._backend.decoder)

    def to_json(self) -> str:
        """As tokenizer.json."""
        return str(self._backend.to_str())

    def pieces(self) -> list[str | None]:
        """The spelling of each id."""
        return [self._backend.id_to_token(token) for token in range(self._backend.get_vocab_size())]

    def special_id(self, name: str) -> int | None:
        return self._backend.token_to_id(self.special[name]) if name in self.special else None

    def _encode(self, text: str, add_special_tokens: bool) -> tokenizers.Encoding:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ValueError(f"the prompt is not valid Unicode at character {error.start}") from None
        if len(text) < _LONG_TEXT:
            return self._backend.encode(text, add_special_tokens=add_special_tokens)
        # Only the batch form releases the GIL, but it also starts a pool of threads.
        return self._backend.encode_batch([text], add_special_tokens=add_special_tokens)[0]

    def encode(self, text: str, *, add_special_tokens: bool = True, max_tokens: int | None = None) -> list[int]:
        """With the tokens that the tokenizer adds, except a second BOS where the text starts with one."""
        encoding = self._encode(text, add_special_tokens)
        ids: list[int] = encoding.ids
        doubled = ids[:2] == [self.special_id("bos_token")] * 2 and encoding.sequence_ids[0] is None
        ids = ids[1:] if doubled else ids
        if max_tokens is not None and len(ids) > max_tokens:
            raise PromptTooLong(len(ids), max_tokens)
        return ids

    def decode(self, ids: Sequence[int], *, keep_special: bool = False) -> str:
        """Ids that the tokenizer does not know give no text. Nor do special tokens, except `marker_ids`."""
        kept = ids if keep_special else [token for token in ids if token not in self.silent_ids]
        return str(self._backend.decode(kept, skip_special_tokens=False))

    def token_bytes(self, token: int) -> bytes:
        """What the token stands for in the middle of a text. That may be part of a character."""
        if token in self._added:
            return self._added[token].encode()
        piece: str = self._backend.id_to_token(token) or ""
        if self._byte_level and all(char in _BYTE_OF for char in piece):
            return bytes(_BYTE_OF[char] for char in piece)
        if byte := re.fullmatch("<0x([0-9A-F]{2})>", piece):
            return bytes.fromhex(byte[1])
        return piece.replace(SPACE_MARK, " ").encode()

    @functools.cached_property
    def chat_template(self) -> str | None:
        return self._find_template("default")

    @functools.cached_property
    def tool_template(self) -> str | None:
        return self._find_template("tool_use")
