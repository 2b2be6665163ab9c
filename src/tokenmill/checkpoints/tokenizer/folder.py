"""Reads the tokenizer and the chat templates of a transformers folder."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import tokenizers

from ...files import read_text
from ..config import Config
from .added import add_listed_tokens
from .backends import frame_as_configured, read_backend


class Definition(NamedTuple):
    """What a checkpoint says of its tokenizer."""

    backend: tokenizers.Tokenizer
    special: Mapping[str, str]  # the texts of bos_token and its like
    templates: Mapping[str, str]  # the chat templates named "default" and "tool_use", where they exist
    template_advice: str = ""  # ends the message that says that there is none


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


def read_folder(folder: Path) -> Definition:
    settings = Config.read(folder / "tokenizer_config.json", optional=True)
    named = Config.read(folder / "special_tokens_map.json", optional=True).values | settings.values
    spelt = {key: value.get("content") if isinstance(value, dict) else value for key, value in named.items()}
    special = {key: text for key, text in spelt.items() if key.endswith("_token") and isinstance(text, str)}
    backend = read_backend(folder, settings)
    add_listed_tokens(backend, folder, Config(named, settings.origin), special.values())
    if not (folder / "tokenizer.json").is_file():
        frame_as_configured(backend, settings, special)
    found = {name: _find_template(folder, settings, name) for name in ("default", "tool_use")}
    templates = {name: source for name, source in found.items() if source is not None}
    return Definition(backend=backend, special=special, templates=templates)
