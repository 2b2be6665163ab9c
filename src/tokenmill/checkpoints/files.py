"""A checkpoint, in a folder, in a GGUF file or on the Hugging Face Hub."""

import concurrent.futures
import functools
import os
from collections.abc import Callable, Collection
from pathlib import Path
from typing import TYPE_CHECKING

from . import layout
from .config import Config
from .gguf import Gguf, Preview, part_names, preview
from .names import HubName, choose_gguf, choose_projector, gguf_models, parse_name
from .quantized import reader_for, settings_of
from .safetensors import Entry, SafeTensors, by_name, inventory_of, read_header, refuse_types
from .storage import RemoteFile, TensorInfo, WeightFile
from .tensors import Tensors
from .tokenizer import Tokenizer

if TYPE_CHECKING:
    from .hub import Repository

_HEADERS_AT_ONCE = 8


def _files_in(folder: Path) -> list[str]:
    return [file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file()]


def _gguf_among(named: HubName, names: Collection[str]) -> str | None:
    """Returns the GGUF file that is meant, or None if the model is in safetensors."""
    has_only_gguf = gguf_models(names) and not any(name.endswith(layout.SUFFIX) for name in names)
    return named.file or (choose_gguf(named.repository, names, named.tag) if named.tag or has_only_gguf else None)


def _is_runnable(named: HubName, folder: Path) -> bool:
    names = _files_in(folder)
    try:
        if file := _gguf_among(named, names):
            return {*part_names(file)} <= {*names}
        config = Config.read(folder / "config.json")
        layout.weight_sets(folder, names, config, settings_of(config, folder))
    except (OSError, ValueError):
        return False
    return layout.has_tokenizer(names)


def hub_repository(
    named: HubName, small_files: Callable[[Collection[str]], list[str]], needed: list[str] | None, progress: bool
) -> "Repository":
    """Opens a repository. A cached snapshot will do if it has the `needed` files or, by default, a model that runs."""
    from .hub import Repository  # the Hub's client takes a while to import

    def is_runnable(folder: Path) -> bool:
        return _is_runnable(named, folder) if needed is None else all((folder / name).is_file() for name in needed)

    return Repository(
        named.repository,
        revision=named.revision or "main",
        small_files=small_files,
        is_runnable=is_runnable,
        essential=[] if needed or named.is_gguf else layout.ESSENTIAL,
        progress=progress,
    )


class Checkpoint:
    """A model's files. Weights are downloaded as late as possible, so that a model that cannot run is refused first.

    That happens in `tensors` or, for a GGUF file, as soon as its settings or its tokenizer are asked for.
    """

    def __init__(self, model: str | os.PathLike[str], progress: bool = False, revision: str | None = None) -> None:
        if not isinstance(model, str | os.PathLike):
            raise TypeError(f"model must be a hub name, a folder or a GGUF file, not {type(model).__name__}")
        self.name = os.fspath(model)
        self.gguf_file: Path | None = None
        self._progress = progress
        self._repository: Repository | None = None
        self._gguf_parts: list[str] = []
        path = Path(model).expanduser()
        if path.is_file():
            self.gguf_file = path
            self.folder = path.parent
            self._gguf_parts = part_names(path.name)
        elif self.name and path.is_dir():
            self.folder = path
        elif isinstance(model, str) and (named := parse_name(model)):
            if revision and named.revision not in (None, revision):
                raise ValueError(f"revision is {revision}, but {model} names the revision {named.revision}")
            self._open_repository(named._replace(revision=revision or named.revision))
        else:
            raise FileNotFoundError(f"there is no {'file' if path.suffix == '.gguf' else 'folder'} {self.name!r}")
        if revision and not self._repository:
            raise ValueError(f"revision is for a model on the Hugging Face Hub, but {self.name} is on this machine")
        if not self.gguf_file:
            layout.refuse_adapter(self.name, self._names)
            if "config.json" not in self._names and any(name.endswith(".gguf") for name in self._names):
                raise FileNotFoundError(
                    f"{self.folder / 'config.json'} is missing; a GGUF file is named in full, as {self.name}/FILE.gguf"
                )

    def _open_repository(self, named: HubName) -> None:
        small_files = (lambda names: []) if named.is_gguf else layout.small_files
        self._repository = hub_repository(named, small_files, None, self._progress)
        self.folder = self._repository.folder
        if (file := _gguf_among(named, self._repository.sizes)) is None:
            return
        self.gguf_file = self.folder / file
        self._gguf_parts = part_names(file)
        if missing := [part for part in self._gguf_parts if part not in self._repository.sizes]:
            name = named.repository
            raise FileNotFoundError(
                f"there is no file '{name}/{missing[0]}', and {name} on the Hugging Face Hub has no {missing[0]}"
            )

    @property
    def local_name(self) -> str:
        """The name under which another process on this machine finds the same files, once they are downloaded."""
        return str(self.gguf_file or self.folder) if self._repository else self.name

    @functools.cached_property
    def _names(self) -> Collection[str]:
        return self._repository.sizes if self._repository else layout.names_in(self.folder)

    @functools.cached_property
    def _gguf(self) -> Gguf:
        assert self.gguf_file
        if not self.is_downloaded:
            self.inventory()  # which refuses what the header alone shows
        self.download()
        return Gguf(self.gguf_file)

    @functools.cached_property
    def config(self) -> Config:
        return self._gguf.config if self.gguf_file else Config.read(self.folder / "config.json")

    def config_before_download(self) -> Config | None:
        """Returns what the header of a GGUF file on the Hub shows of its `config`, or None for any other model."""
        return self._preview.config if self.gguf_file and not self.is_downloaded else None

    @functools.cached_property
    def generation(self) -> Config:
        if self.gguf_file:
            return self._gguf.generation
        return Config.read(self.folder / "generation_config.json", optional=True)

    @functools.cached_property
    def quantization(self) -> Config | None:
        """The settings of a quantised safetensors checkpoint."""
        return None if self.gguf_file else settings_of(self.config, self.folder)

    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self._gguf.vocabulary.definition() if self.gguf_file else self.folder)

    def image_settings(self) -> Config:
        """Returns the settings of the image processor."""
        combined, own = (self.folder / name for name in layout.PROCESSOR_FILES)
        nested = Config.read(combined, optional=True).section("image_processor")
        return nested if nested.values else Config.read(own)

    @functools.cached_property
    def projector_name(self) -> str | None:
        """The mmproj file beside a GGUF model, if it has one."""
        return choose_projector(self._gguf_parts[0], self._names) if self.gguf_file else None

    def projector_file(self) -> Path | None:
        """Returns the place of that file, which is downloaded if need be."""
        if (name := self.projector_name) is None:
            return None
        if self._repository:
            self._repository.download([name], progress=self._progress)
        return self.folder / name

    @functools.cached_property
    def _shards(self) -> layout.Shards:
        reader_for(self.quantization, self.config)  # its refusal says more than that of a missing file
        first, *others = layout.weight_sets(self.folder, self._names, self.config, self.quantization)
        if others and self._repository:  # it publishes the model in both forms, so one that is cached will do
            return others[0] if self._has(others[0].names) else first
        if others and not self._open(first).equals(self._open(others[0])):
            raise ValueError(
                f"{self.name} holds two different sets of weights, {first.names[0]} and the shards that its index "
                "lists: remove the one that an earlier save left behind"
            )
        return first

    def _open(self, shards: layout.Shards) -> SafeTensors:
        return SafeTensors([self.folder / name for name in shards.names], self.name, shards.weight_map)

    @functools.cached_property
    def _files(self) -> SafeTensors:
        if not self.is_downloaded:
            refuse_types(self._remote_entries, quantized=self.quantization is not None)
        self.download()
        return self._open(self._shards)

    def _has(self, names: list[str]) -> bool:
        return all((self.folder / name).is_file() for name in names)

    @property
    def _weight_names(self) -> list[str]:
        return self._gguf_parts or self._shards.names

    @property
    def is_downloaded(self) -> bool:
        return not self._repository or self._has(self._weight_names)

    @property
    def stored_bytes(self) -> int:
        """The size of the files of weights. This refuses missing files and unsupported quantisation."""
        if self._repository:
            return sum(self._repository.sizes[name] for name in self._weight_names)
        return sum(WeightFile.at(self.folder / name).size for name in self._weight_names)

    def files(self) -> list[Path]:
        """Returns the files of its weights and of its settings, once they are downloaded."""
        settings = (
            [] if self.gguf_file else sorted(file for kind in ("*.json", "*.py") for file in self.folder.glob(kind))
        )
        return [*(self.folder / name for name in self._weight_names), *settings]

    def download(self) -> None:
        """Fetches the weights, unless they are on this machine."""
        if self._repository:
            self._repository.download(self._weight_names, progress=self._progress)
            self._repository.adopt()

    def _remote(self, name: str) -> RemoteFile:
        assert self._repository
        file = WeightFile(path=Path(self._repository.name, name), size=self._repository.sizes[name])
        return file, self._repository.open(name)

    @functools.cached_property
    def _preview(self) -> Preview:
        return preview([self._remote(name) for name in self._gguf_parts])

    @functools.cached_property
    def _remote_entries(self) -> dict[str, Entry]:
        def header(name: str) -> list[Entry]:
            file, opening = self._remote(name)
            with opening as stream:
                return read_header(file, stream)

        with concurrent.futures.ThreadPoolExecutor(_HEADERS_AT_ONCE) as pool:
            return by_name(pool.map(header, self._shards.names), self._shards.weight_map)

    def inventory(self) -> list[TensorInfo]:
        """Lists the stored tensors from the files' headers alone, and downloads no weights."""
        if not self.is_downloaded:
            return self._preview.inventory if self.gguf_file else inventory_of(self._remote_entries)
        return self._gguf.inventory() if self.gguf_file else inventory_of(self._files.entries)

    def tensors(self) -> Tensors:
        """Downloads the weights if need be, and returns a reader of them."""
        return self._gguf.tensors() if self.gguf_file else reader_for(self.quantization, self.config)(self._files)
