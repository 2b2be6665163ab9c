"""The added tokens that a folder lists beside its vocabulary, which may lack them."""

from collections.abc import Collection
from pathlib import Path

import tokenizers

from ..config import Config
from .errors import library_errors

_MAX_GAP = 65_536  # ids that a list may skip


def add_listed_tokens(backend: tokenizers.Tokenizer, folder: Path, settings: Config, named: Collection[str]) -> None:
    """Adds the tokens that the folder lists to `backend`. `named` holds the texts of bos_token and its like.

    A token gets the id that is listed for it. Where the vocabulary has given that id or that text to another token,
    the vocabulary stands, as a new id would have no row in the model.
    """
    special = [*named, *_extra_special(settings)]
    with library_errors(f"{settings.origin} has a token that cannot be added"):
        listed = (
            _from_settings(settings) if "added_tokens_decoder" in settings else _from_file(folder, backend, special)
        )
        size = backend.get_vocab_size()
        highest = size + len(listed) + _MAX_GAP
        texts = set()
        tokens = []
        for index, token in sorted(listed.items()):
            known = backend.token_to_id(token.content)
            if known == index:
                tokens.append(token)
            elif known is None and index >= size and token.content and token.content not in texts:
                if index > highest:
                    raise ValueError(f"the added token {token.content!r} in {folder} has the id {index}, far too high")
                tokens += [tokenizers.AddedToken(f"<|unlisted_{gap}|>", special=True) for gap in range(size, index)]
                tokens.append(token)
                texts.add(token.content)
                size = index + 1
        backend.add_tokens(tokens)
        added = {token.content for token in backend.get_added_tokens_decoder().values()}
        backend.add_special_tokens([t for t in special if t not in added and backend.token_to_id(t) is not None])


def _extra_special(settings: Config) -> list[str]:
    entries: list[object] = []
    for key in ("additional_special_tokens", "extra_special_tokens"):
        if isinstance(listed := settings.values.get(key), list | dict):
            entries += listed.values() if isinstance(listed, dict) else listed
    texts = (entry.get("content") if isinstance(entry, dict) else entry for entry in entries)
    return [text for text in texts if isinstance(text, str)]


def _from_settings(settings: Config) -> dict[int, tokenizers.AddedToken]:
    entries = settings.section("added_tokens_decoder")
    tokens = {}
    for key in entries.values:
        if not key.isdecimal() or len(key) > 10:
            raise ValueError(f"{entries.origin} has the key {key!r}, which is not a token id")
        entry = entries.section(key)
        special = entry.flag("special", False)
        tokens[int(key)] = tokenizers.AddedToken(
            entry.text("content"),
            special=special,
            normalized=entry.flag("normalized", not special),
            lstrip=entry.flag("lstrip", False),
            rstrip=entry.flag("rstrip", False),
            single_word=entry.flag("single_word", False),
        )
    return tokens


def _from_file(folder: Path, backend: tokenizers.Tokenizer, special: list[str]) -> dict[int, tokenizers.AddedToken]:
    """added_tokens.json has no flags, so it does not replace a token that has some."""
    entries = Config.read(folder / "added_tokens.json", optional=True)
    flagged = {token.content for token in backend.get_added_tokens_decoder().values()}
    return {
        entries.integer(text): tokenizers.AddedToken(text, special=text in special, normalized=text not in special)
        for text in entries.values
        if text not in flagged
    }
