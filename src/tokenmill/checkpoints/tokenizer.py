"""Text to token ids and back."""

import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import tokenizers

from .config import Config

Message = Mapping[str, Any]


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        self._folder, file = folder, folder / "tokenizer.json"
        if not file.is_file():
            raise FileNotFoundError(f"{file} is missing")
        try:
            self._backend = tokenizers.Tokenizer.from_str(file.read_text("utf-8-sig"))
        except Exception as error:  # the library raises no narrower class
            raise ValueError(f"{file} is truncated or damaged: {error}") from None
        self._backend.no_truncation()
        self._backend.no_padding()
        self._config = Config.read(folder / "tokenizer_config.json", optional=True)
        named = Config.read(folder / "special_tokens_map.json", optional=True).values | self._config.values
        spelt = {key: value.get("content") if isinstance(value, dict) else value for key, value in named.items()}
        self._special = {key: text for key, text in spelt.items() if key.endswith("_token") and isinstance(text, str)}

    def special_id(self, name: str) -> int | None:
        return self._backend.token_to_id(self._special[name]) if name in self._special else None

    def _encode(self, text: str, add_special_tokens: bool) -> tokenizers.Encoding:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ValueError(f"the prompt is not valid Unicode at character {error.start}") from None
        return self._backend.encode(text, add_special_tokens=add_special_tokens)

    def encode(self, text: str) -> list[int]:
        """With the tokens that the tokenizer adds, except a second BOS where the text starts with one."""
        encoding = self._encode(text, add_special_tokens=True)
        ids: list[int] = encoding.ids
        doubled = ids[:2] == [self.special_id("bos_token")] * 2 and encoding.sequence_ids[0] is None
        return ids[1:] if doubled else ids

    def encode_chat(self, messages: Sequence[Message]) -> list[int]:
        """The template alone decides on special tokens."""
        if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
            raise ValueError("a conversation must be a list of at least one message")
        for index, message in enumerate(messages):
            if not isinstance(message, Mapping) or not all(
                isinstance(message.get(k), str) for k in ("role", "content")
            ):
                raise ValueError(f"message {index} must be a dict whose 'role' and 'content' are strings")
        return list(self._encode(self._render(messages), add_special_tokens=False).ids)

    def decode(self, ids: Sequence[int]) -> str:
        """Special tokens, and ids that the tokenizer does not know, give no text."""
        return str(self._backend.decode(ids, skip_special_tokens=True))

    @functools.cached_property
    def _render(self) -> Callable[[Sequence[Message]], str]:
        from .template import compile_template

        if self.chat_template is None:
            raise ValueError("this model has no chat template, so it takes only raw text")
        return compile_template(self.chat_template, self._special)

    @functools.cached_property
    def chat_template(self) -> str | None:
        if (file := self._folder / "chat_template.jinja").is_file():
            return file.read_text("utf-8-sig")
        for config in (self._config, Config.read(self._folder / "chat_template.json", optional=True)):
            source = config.values.get("chat_template")
            if isinstance(source, list):
                named = config.items("chat_template", dict)
                source = next((entry.get("template") for entry in named if entry.get("name") == "default"), None)
            if isinstance(source, str):
                return source
        return None
