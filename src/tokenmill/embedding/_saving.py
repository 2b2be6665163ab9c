"""Checkpoints and exports of all the tables in a model."""

import contextlib
import os
import secrets
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ..parallel import Link
from . import _contents, _files
from ._contents import Extent, Table
from ._mapped import MappedEmbedding
from ._table import HashEmbedding


class _Tables(NamedTuple):
    by_name: dict[str, Table]
    link: Link | None

    @property
    def rank(self) -> int:
        return self.link.rank if self.link else 0

    @property
    def hashed(self) -> dict[str, HashEmbedding]:
        return {name: table for name, table in self.by_name.items() if isinstance(table, HashEmbedding)}

    def all_succeeding(self) -> contextlib.AbstractContextManager[None]:
        return self.link.all_succeeding() if self.link else contextlib.nullcontext()


@contextlib.contextmanager
def _tables_in(model: torch.nn.Module) -> Iterator[_Tables]:
    """Other threads' lookups wait meanwhile."""
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    model = model.module if isinstance(model, torch.nn.parallel.DistributedDataParallel) else model
    found = {name: part for name, part in model.named_modules() if isinstance(part, HashEmbedding | MappedEmbedding)}
    if not found:
        raise ValueError("the model holds no HashEmbedding or MappedEmbedding")
    links = {table._group: table._link for table in found.values() if table._link}
    if len(links) > 1:
        raise ValueError("the model's tables have different process groups; give each part of it a folder of its own")
    tables = _Tables(found, next(iter(links.values()), None))
    with contextlib.ExitStack() as locks:
        for table in tables.hashed.values():
            locks.enter_context(table._lock)
        yield tables


def _is_sharded(table: Table) -> bool:
    return isinstance(table, HashEmbedding) and table._link is not None


def _check_names(folder: Path, tables: _Tables, part: Mapping[str, Any]) -> None:
    if set(part) != set(tables.by_name):
        raise ValueError(f"{folder} holds the tables {sorted(part)}, but the model has {sorted(tables.by_name)}")


def _continued(folder: Path, tables: _Tables, extent: Extent) -> dict[str, Any]:
    """The manifest that a new part is added to."""
    kind = "checkpoint" if extent == "checkpoint" else "export"
    if extent == "increment":
        manifest = _files.read_manifest(folder)
        _check_names(folder, tables, manifest["parts"][0])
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
        identities, everyones = zip(*(tables.link.compare(own) if tables.link else [own]), strict=True)
        part = {
            name: _contents.describe(table, extent)
            | {"files": [file for one in everyones for file in one.get(name, [])]}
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
    """As `save`, but writes only the admitted keys and their rows.

    incremental: adds to the tables' last export, which `path` must hold, the rows changed and the keys deleted since.
    """
    _write(model, path, "increment" if incremental else "export")


def _opened(folder: Path, name: str, table: Table, facts: Mapping[str, Any]) -> list[Any]:
    """The checked files that may hold this rank's keys, those of deletions first."""
    _contents.check_facts(name, table, facts)
    link = table._link if _is_sharded(table) else None
    handles = []
    for entry in facts["files"]:
        if link is None or facts["ranks"] != link.ranks or entry["rank"] == link.rank:
            handles.append(_files.open_tensors(folder, entry))
            _contents.check_file(str(folder / entry["name"]), handles[-1], facts)
    return sorted(handles, key=lambda handle: handle.keys() != ["deleted"])


def _parts_held(table: Table, manifest: Mapping[str, Any], clear: bool) -> int:
    """Of an export that the table is an unchanged copy of."""
    if isinstance(table, MappedEmbedding):
        return len(manifest["parts"]) - 1  # each part holds it whole
    identity, parts = table._store.last_export or (None, 0)
    known = identity == manifest["identity"] and parts <= len(manifest["parts"])
    return parts if known and not (table._store.modified or (clear and table._store.has_others)) else 0


def load(model: torch.nn.Module, path: str | os.PathLike[str], *, clear: bool = False) -> None:
    """Reads a checkpoint, or an export with its increments, that any number of ranks has written.

    Stored keys overwrite those in the tables, and the others stay unless `clear`. Of an export that was loaded before,
    only the new increments are read. Everything is checked first, so an error leaves the tables as they were.
    """
    folder = Path(path).expanduser()
    with _tables_in(model) as tables:
        with tables.all_succeeding():
            manifest, plans = _files.read_manifest(folder), []
            try:
                parts = manifest["parts"]
                for part in parts:
                    _check_names(folder, tables, part)
                for name, table in tables.by_name.items():
                    held = _parts_held(table, manifest, clear)
                    files = [handle for part in parts[held:] for handle in _opened(folder, name, table, part[name])]
                    plans.append((table, files, parts[-1][name], held == 0))
            except (KeyError, IndexError, TypeError, AttributeError) as error:
                raise ValueError(f"{folder / _files.MANIFEST} is malformed: {error!r}") from None
        for table, files, facts, anew in plans:
            _contents.restore(table, map(_files.read_tensors, files), manifest, facts, anew, clear)
