"""Reads the tokenizer and the chat templates of a transformers folder."""

from pathlib import Path

from ...files import read_text
from ..config import Config
from .added import add_listed_tokens
from .backends import frame_as_configured, read_backend
from .definition import Definition
from .remote_code import BY_CLASS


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
    listed = Config(named, settings.origin)
    found = {name: _find_template(folder, settings, name) for name in ("default", "tool_use")}
    templates = {name: source for name, source in found.items() if source is not None}
    has_json = (folder / "tokenizer.json").is_file()
    if not has_json and (read := BY_CLASS.get(str(settings.values.get("tokenizer_class")))):
        own = read(folder, settings)
        flagged = list(own.backend.get_added_tokens_decoder().values())
        add_listed_tokens(own.backend, folder, listed, special.values())
        own.backend.add_tokens(flagged)  # the list may call them plain text
        return own._replace(special={**special, **own.special}, templates={**own.templates, **templates})
    backend = read_backend(folder, settings)
    add_listed_tokens(backend, folder, listed, special.values())
    if not has_json:
        frame_as_configured(backend, settings, special)
    return Definition(backend=backend, special=special, templates=templates)
