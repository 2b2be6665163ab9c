"""Finds a checkpoint's files, in a folder or on the Hugging Face Hub."""

import glob
import os
import re
import sys
from pathlib import Path

from .config import Config
from .gguf import Gguf, part_names
from .quantized import reader_for
from .tensors import SafeTensors, Tensors
from .tokenizer import Tokenizer

_INDEX, _SINGLE = "model.safetensors.index.json", "model.safetensors"
_SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.*",
    "additional_chat_templates/*",
    _INDEX,
]
_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_HUB_FILE = re.compile(r"(\w[\w.-]*/\w[\w.-]*)/((?:\w[^/]*/)*\w[^/]*\.gguf)")


def _download(name: str, patterns: list[str], revision: str | None, progress: bool) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import tqdm

    class Bar(tqdm):
        def __init__(self, *args: object, **options: object) -> None:
            super().__init__(*args, **{**options, "disable": not progress})  # type: ignore[no-untyped-call]

    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=patterns, tqdm_class=Bar))
    except Exception as error:  # the client lets its HTTP library's errors through
        reason = " ".join(line for line in str(error).splitlines()[:3] if line) or type(error).__name__
        raise OSError(
            f"{name} is not a folder, and could not be fetched from the Hugging Face Hub: {reason}"
        ) from error


def _find_gguf(model: str | os.PathLike[str], progress: bool) -> Path | None:
    """A local file, or one that is named as owner/repository/file.gguf. None if `model` is no file."""
    file = Path(model).expanduser()
    if file.is_file():
        return file
    if file.suffix != ".gguf" or file.is_dir():
        return None
    if not isinstance(model, str) or not (named := _HUB_FILE.fullmatch(model)):
        raise FileNotFoundError(f"there is no file {os.fspath(model)!r}")
    repository, path = named.groups()
    file = _download(repository, [glob.escape(name) for name in part_names(path)], None, progress) / path
    if not file.is_file():
        raise FileNotFoundError(f"there is no file {model!r}, and {repository} on the Hugging Face Hub has no {path}")
    return file


class Checkpoint:
    """Safetensors are fetched only by `tensors`, so a model that cannot run is refused before their download."""

    def __init__(self, model: str | os.PathLike[str], progress: bool = False) -> None:
        if not isinstance(model, str | os.PathLike):
            raise TypeError(f"model must be a hub name, a folder or a GGUF file, not {type(model).__name__}")
        self.name, self._progress = os.fspath(model), progress
        self.gguf_file = _find_gguf(model, progress)
        self._gguf = Gguf(self.gguf_file) if self.gguf_file else None
        self.folder = self.gguf_file.parent if self.gguf_file else Path(model).expanduser()
        self._remote = not (self.name and self.folder.is_dir())
        if self._remote:
            if not isinstance(model, str) or not _HUB_NAME.fullmatch(model):
                raise FileNotFoundError(f"there is no folder {self.name!r}")
            self.folder = _download(model, _SMALL_FILES, None, progress=False)
        self.config, self.generation = (self._gguf.config, self._gguf.generation) if self._gguf else self._settings()

    def _settings(self) -> tuple[Config, Config]:
        file = self.folder / "config.json"
        if not file.is_file() and (self._remote or any(self.folder.glob("*.gguf"))):
            raise FileNotFoundError(f"{file} is missing; a GGUF file is named in full, as {self.name}/FILE.gguf")
        return Config.read(file), Config.read(self.folder / "generation_config.json", optional=True)

    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self._gguf.vocabulary.definition() if self._gguf else self.folder)

    def _shard_names(self) -> list[str]:
        if not (self.folder / _INDEX).is_file():
            return [_SINGLE]
        shards = Config.read(self.folder / _INDEX).section("weight_map")
        names = sorted({shards.text(tensor) for tensor in shards.values})
        if strays := [name for name in names if Path(name).name != name]:
            raise ValueError(f"{self.folder / _INDEX} names {strays[0]}, which is outside its folder")
        return names

    def tensors(self) -> Tensors:
        if self._gguf:
            return self._gguf.tensors()
        reader, names = reader_for(self.config), self._shard_names()
        if self._remote and not all((self.folder / name).is_file() for name in names):
            if self._progress:
                print(f"Downloading {self.name}", file=sys.stderr, flush=True)
            _download(self.name, names, self.folder.name, self._progress)  # a snapshot's folder is named by its commit
        for name in names:
            if not (self.folder / name).is_file():
                pickled = any(self.folder.glob("pytorch_model*.bin"))
                hint = "; pytorch_model.bin is a pickle, which is never loaded: convert it to safetensors" * pickled
                raise FileNotFoundError(f"{self.folder / name} is missing{hint}")
        return reader(SafeTensors([self.folder / name for name in names], self.name))
