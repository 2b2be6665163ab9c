"""Checkpoints and exports of all the tables in a model."""

import contextlib
import os
import secrets
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ..parallel import Communicator
from . import _contents, _files
from ._contents import Extent, Table
from ._mapped import MappedEmbedding
from ._table import HashEmbedding

_ATTEMPTS = 100  # to open a folder's files before a writer replaces them


class _Tables(NamedTuple):
    by_name: dict[str, Table]
    paths: dict[str, str]  # by name: the name with the `module` of each DistributedDataParallel in it
    communicator: Communicator | None

    @property
    def rank(self) -> int:
        return self.communicator.rank if self.communicator else 0

    @property
    def hashed(self) -> dict[str, HashEmbedding]:
        return {name: table for name, table in self.by_name.items() if isinstance(table, HashEmbedding)}

    def all_succeeding(self) -> contextlib.AbstractContextManager[None]:
        return self.communicator.all_succeeding() if self.communicator else contextlib.nullcontext()


def _plain_name(path: str) -> str:
    """Returns a module's name without the parts that `torch.compile` and activation checkpointing add."""
    return ".".join(part for part in path.split(".") if part not in ("", "_orig_mod", "_checkpoint_wrapped_module"))


def _find_tables(module: torch.nn.Module, path: str = "") -> Iterator[tuple[str, Table]]:
    if isinstance(module, HashEmbedding | MappedEmbedding):
        yield _plain_name(path), module
    is_wrapper = isinstance(module, torch.nn.parallel.DistributedDataParallel | torch.nn.DataParallel)
    for name, child in module.named_children():
        yield from _find_tables(child, path if is_wrapper else f"{path}.{name}")


@contextlib.contextmanager
def _tables_in(model: torch.nn.Module, prefix: str = "") -> Iterator[_Tables]:
    """Finds the model's tables and holds their locks, so that other threads' lookups wait."""
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    names: dict[Table, str] = {}
    for name, table in _find_tables(model, prefix):
        names.setdefault(table, name)  # a table that is shared goes by its first name
    if not names:
        raise ValueError("the model holds no HashEmbedding or MappedEmbedding")
    communicators = {table._communicator._group: table._communicator for table in names if table._communicator}
    if len(communicators) > 1:
        raise ValueError("the model's tables have different process groups; give each part of it a folder of its own")
    paths = {module: path for path, module in model.named_modules()}
    tables = _Tables(
        by_name={name: table for table, name in names.items()},
        paths={name: _plain_name(f"{prefix}.{paths[table]}") for table, name in names.items()},
        communicator=next(iter(communicators.values()), None),
    )
    with contextlib.ExitStack() as locks:
        for table in tables.hashed.values():
            locks.enter_context(table._store.lock)
        yield tables


def _is_sharded(table: Table) -> bool:
    return isinstance(table, HashEmbedding) and table._communicator is not None


def _stored_metadata(folder: Path, tables: _Tables, part: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the metadata of each of the model's tables. Version 1 has names with the parts that wrappers add."""
    stored = {_plain_name(name): metadata for name, metadata in part.items()}
    found = {name: stored.get(name, stored.get(path)) for name, path in tables.paths.items()}
    if None in found.values():
        raise ValueError(f"{folder} holds the tables {sorted(stored)}, but the model has {sorted(tables.by_name)}")
    return found


def _continued(folder: Path, tables: _Tables, extent: Extent) -> dict[str, Any]:
    """Returns the manifest that a new part is added to, after checking that the folder may take that part."""
    kind = "checkpoint" if extent == "checkpoint" else "export"
    if extent == "increment":
        manifest = _files.read_manifest(folder)
        if len(_stored_metadata(folder, tables, manifest["parts"][0])) < len(manifest["parts"][0]):
            raise ValueError(f"{folder} holds the tables {sorted(manifest['parts'][0])}, and an increment needs all")
        for name, table in tables.hashed.items():
            if table._store.last_export != (manifest["identity"], len(manifest["parts"])):
                raise ValueError(f"{folder} does not end with the last export of the table {name!r}; export it in full")
    else:
        folder.mkdir(parents=True, exist_ok=True)
        try:
            manifest = _files.read_manifest(folder)
        except FileNotFoundError:
            manifest = {"kind": kind, "parts": []}
        except ValueError as error:
            raise ValueError(f"{error}; delete that file to write here anew") from None
    if manifest["kind"] != kind:
        found, ours = ("an export", "a checkpoint") if kind == "checkpoint" else ("a checkpoint", "an export")
        raise ValueError(f"{folder} holds {found}, which {ours} does not replace")
    if tables.rank == 0:  # what failed writers left may be what fills the disk
        _files.remove_strays(folder, manifest)
    if extent == "increment":
        return {name: manifest[name] for name in ("kind", "identity", "parts")}
    return {"kind": kind, "identity": secrets.token_hex(8), "parts": []}


def _write(model: torch.nn.Module, path: str | os.PathLike[str], extent: Extent) -> None:
    folder = Path(path).expanduser()
    with _tables_in(model) as tables:
        for table in tables.hashed.values():
            table._check_contents()
            if extent == "checkpoint":
                table._trainer.follower.apply_loaded()
        with tables.all_succeeding():
            manifest = _continued(folder, tables, extent)
        with tables.all_succeeding():
            written = {
                name: [
                    _files.write_tensors(folder, tensors) | {"rank": tables.rank}
                    for tensors in _contents.files_of(table, extent)
                ]
                for name, table in tables.by_name.items()
                if tables.rank == 0 or _is_sharded(table)
            }
        own = manifest["identity"], written
        identities, written_by_rank = zip(
            *(tables.communicator.all_gather_object(own) if tables.communicator else [own]), strict=True
        )
        part = {
            name: _contents.describe(table, extent)
            | {"files": [file for one in written_by_rank for file in one.get(name, [])]}
            for name, table in tables.by_name.items()
        }
        with tables.all_succeeding():
            if tables.rank == 0:
                if not all((folder / file["name"]).is_file() for table in part.values() for file in table["files"]):
                    raise FileNotFoundError(f"the ranks do not all write to the same {folder}")
                _files.commit(folder, manifest | {"parts": [*manifest["parts"], part]})
        for table in tables.hashed.values() if extent != "checkpoint" else ():
            _contents.mark_exported(table._store, identities[0], len(manifest["parts"]) + 1)


def save(model: torch.nn.Module, path: str | os.PathLike[str]) -> None:
    """Writes all that training needs to go on, of every table in `model`, to the folder `path`.

    That is rows, optimiser state, counts and steps. An earlier checkpoint there is replaced, once the new one is whole.
    With a process group, all ranks call this, and all must see the same folder.
    """
    _write(model, path, "checkpoint")


def export(model: torch.nn.Module, path: str | os.PathLike[str], *, incremental: bool = False) -> None:
    """As `save`, but writes only what lookups need: the admitted keys, their rows, the fillers and the default.

    incremental: adds to the tables' last export, which `path` must hold, the rows changed and the keys deleted since.
    """
    _write(model, path, "increment" if incremental else "export")


def _opened(folder: Path, name: str, table: Table, metadata: Mapping[str, Any]) -> list[_files.DataFile]:
    """Returns the files that may hold this rank's keys, those of deletions first."""
    _contents.check_metadata(name, table, metadata)
    communicator = table._communicator if _is_sharded(table) else None
    files = [
        _files.DataFile(folder, entry)
        for entry in metadata["files"]
        if communicator is None or metadata["ranks"] != communicator.ranks or entry["rank"] == communicator.rank
    ]
    return sorted(files, key=lambda file: file.handle.keys() != ["deleted"])


def _parts_held(table: Table, manifest: Mapping[str, Any], clear: bool) -> int:
    """Returns how many parts of the export need no reading, because the table is an unchanged copy of them."""
    if isinstance(table, MappedEmbedding):
        return len(manifest["parts"]) - 1  # each part holds it whole
    identity, parts = table._store.last_export or (None, 0)
    known = identity == manifest["identity"] and parts <= len(manifest["parts"])
    return parts if known and not (table._store.modified or (clear and table._store.has_others)) else 0


class _Plan(NamedTuple):
    """What one table is to read."""

    table: Table
    files: list[tuple[_files.DataFile, Mapping[str, Any]]]  # each with the metadata of its part
    metadata: Mapping[str, Any]  # of the last part
    anew: bool


def _planned(folder: Path, tables: _Tables, manifest: Mapping[str, Any], clear: bool) -> list[_Plan] | None:
    """Opens all files, or returns None if a writer has replaced them since the manifest was read."""
    parts = [_stored_metadata(folder, tables, part) for part in manifest["parts"]]
    plans = []
    try:
        for name, table in tables.by_name.items():
            held = _parts_held(table, manifest, clear)
            files = [(file, part[name]) for part in parts[held:] for file in _opened(folder, name, table, part[name])]
            plans.append(_Plan(table=table, files=files, metadata=parts[-1][name], anew=held == 0))
    except FileNotFoundError:
        if _files.read_manifest(folder) == manifest:
            raise
        return None
    return plans


def load(model: torch.nn.Module, path: str | os.PathLike[str], *, clear: bool | None = None, prefix: str = "") -> None:
    """Reads a checkpoint, or an export with its increments, that any number of ranks has written.

    The folder must hold the model's tables, and may hold others. Of an export that was loaded before, only the new
    increments are read. Everything is checked first, so an error leaves the tables as they were.

    clear: whether keys that are not stored go. By default they do for a checkpoint, and stay for an export.
    prefix: the name that `model` had inside the module that was saved, if it was only a part of it.
    """
    if not isinstance(prefix, str):
        raise TypeError(f"prefix must be a string, not {type(prefix).__name__}")
    folder = Path(path).expanduser()
    with _tables_in(model, prefix) as tables:
        for _ in range(_ATTEMPTS):
            with tables.all_succeeding():
                manifest = _files.read_manifest(folder)
                clears = manifest["kind"] == "checkpoint" if clear is None else clear
                plans = _planned(folder, tables, manifest, clears)
            opened = None if plans is None else manifest["sha256"]
            alike = tables.communicator is None or len(set(tables.communicator.all_gather_object(opened))) == 1
            if plans is not None and alike:
                break
        else:
            raise ValueError(f"{folder} changed during each of {_ATTEMPTS} attempts to open it, or differs by rank")
        with tables.all_succeeding():
            for plan in plans:
                for file, metadata in plan.files:
                    file.verify()
                    _contents.check_file(str(file.path), file.handle, metadata)
        for plan in plans:
            contents = (_files.read_tensors(file.handle) for file, _ in plan.files)
            _contents.restore(plan.table, contents, manifest, plan.metadata, plan.anew, clears)
