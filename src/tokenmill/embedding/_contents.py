"""What a table puts into files, and how it takes that back. docs/embedding.md describes the tensors."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

import numpy as np
import torch

from ..kernels.cpu.tables.index import CHANGED, EXPORTED, PINNED, USED
from ._batch import unique_keys
from ._following import FOLLOWED
from ._mapped import MappedEmbedding
from ._options import LookupOptions
from ._store import SlotLayout, Store

if TYPE_CHECKING:
    from ._table import HashEmbedding

Table: TypeAlias = "HashEmbedding | MappedEmbedding"
Tensors: TypeAlias = Mapping[str, np.ndarray]
Extent: TypeAlias = Literal["checkpoint", "export", "increment"]

_VERSION_1_OPTIONS = LookupOptions(missing_value=1.0)  # that version stores none, and its keys without a row read as 1
FILE_BYTES = 64 << 20  # a file is held in memory while it is written or read
_DTYPE_NAMES = {
    "keys": "I64",
    "deleted": "I64",
    "waiting": "I64",
    "rows": "F32",
    "notes": "I64",
    "waiting_notes": "I64",
}
_NOTES = "count", "step", "flags"


def describe(table: Table, extent: Extent) -> dict[str, Any]:
    """Returns the table's metadata for a manifest. Only that of a checkpoint describes the optimiser state."""
    if isinstance(table, MappedEmbedding):
        return {"kind": "mapped", "dim": table.dim, "capacity": table.capacity}
    return describe_hash(table, extent)


def describe_hash(table: "HashEmbedding", extent: Extent) -> dict[str, Any]:
    store = table._store
    metadata = {
        "kind": "hash",
        "dim": table.dim,
        "step": table.step,
        "ranks": table._communicator.ranks if table._communicator else 1,
        "lookup": dataclasses.asdict(table._options),
    }
    if extent != "checkpoint":
        return metadata
    followed = {"steps": table._trainer.follower.steps, "first_slot": store.layout.first_slot}
    return metadata | {
        "state": store.layout.state,
        "slots": store.slots,
        "last_export": store.last_export,
        "followed": followed if store.layout.state.startswith(FOLLOWED) else None,
    }


def notes_of(records: np.ndarray) -> np.ndarray:
    """Returns int64 [records, 3], with the count, the last step and the export flags of each entry."""
    return np.stack([records["count"], records["step"], records["flags"] & (CHANGED | EXPORTED)], 1)


def files_of(table: Table, extent: Extent) -> Iterator[Tensors]:
    """Yields the tensors of each file that stores this rank's part of the table, about `FILE_BYTES` at a time."""
    if isinstance(table, MappedEmbedding):
        yield {"keys": table.get_extra_state().numpy(), "rows": table.weight.float().numpy(force=True)}
        return
    store = table._store
    whole = extent == "checkpoint"
    deleted = []
    for records in store.records(max(FILE_BYTES // (4 * store.dim * (1 + store.slots * whole) + 32), 1)):
        held = records[records["row"] >= 0]
        waiting = records[records["row"] < 0]
        if extent == "increment":
            held = held[held["flags"] & CHANGED != 0]
            deleted.append(waiting["key"][waiting["flags"] & EXPORTED != 0])  # they expired, and have not come back yet
        tensors = {"keys": held["key"], "rows": store.read(held["row"], with_slots=whole).numpy()}
        if whole and len(records):
            yield tensors | {"notes": notes_of(held), "waiting": waiting["key"], "waiting_notes": notes_of(waiting)}
        elif len(held):
            yield tensors
    deleted += store.deleted  # only now, since `records` may add to them
    if extent != "export" and any(map(len, deleted)):
        yield {"deleted": np.unique(np.concatenate(deleted))}


def mark_exported(store: Store, identity: str, parts: int) -> None:
    """Notes that the export `identity` holds the table as it is, so that the next increment starts from here."""
    store.set_flags(EXPORTED, CHANGED | EXPORTED, on_without_row=0)
    store.deleted = []
    store.last_export = (identity, parts)
    store.modified = False
    store.has_others = False


def check_metadata(name: str, table: Table, metadata: Mapping[str, Any]) -> None:
    """Refuses stored metadata that does not fit the table's kind, size or optimiser."""
    ours = describe(table, "checkpoint")
    trains = not isinstance(table, MappedEmbedding) and table.optimizer is not None
    for field in ("kind", "dim", "capacity", *["state", "slots"] * (trains and "state" in metadata)):
        if metadata.get(field) != ours.get(field):
            what = "optimiser state" if field == "state" else field
            raise ValueError(
                f"the table {name!r} is stored with the {what} {metadata.get(field)}, but here it has {ours.get(field)}"
            )


def check_file(origin: str, handle: Any, metadata: Mapping[str, Any]) -> None:
    """Checks all that `restore` relies on in a file: names, dtypes and shapes, and that its keys are unique."""
    names = set(handle.keys())
    shapes = {}
    whole = {
        "keys",
        "rows",
        *["notes", "waiting", "waiting_notes"] * ("state" in metadata and metadata["kind"] == "hash"),
    }
    if names != whole and (names != {"deleted"} or metadata["kind"] == "mapped"):
        raise ValueError(f"{origin} holds the tensors {sorted(names)}, not {sorted(whole)}")
    for name in names:
        part = handle.get_slice(name)
        if part.get_dtype() != _DTYPE_NAMES[name]:
            raise ValueError(f"{origin} holds {name} as {part.get_dtype()}, not as {_DTYPE_NAMES[name]}")
        shapes[name] = part.get_shape()
    counts = {name: shapes[name][0] if shapes[name] else -1 for name in names}
    rows = metadata["capacity"] + 1 if metadata["kind"] == "mapped" else counts.get("keys")
    wanted = {"rows": [rows, metadata["dim"] * (1 + metadata.get("slots", 0))], "notes": [rows, len(_NOTES)]}
    wanted["waiting_notes"] = [counts.get("waiting"), len(_NOTES)]
    for name, shape in shapes.items():
        if shape != (expected := wanted.get(name, [counts[name]])):
            raise ValueError(f"{origin} holds {name} in the shape {shape}, not {expected}")
    keys = np.concatenate([handle.get_tensor(name) for name in names & {"keys", "waiting", "deleted"}])
    if len(unique_keys(keys).keys) < len(keys) or len(keys) > metadata.get("capacity", len(keys)):
        raise ValueError(f"{origin} holds a key twice, or more keys than there is room for")


def _set_notes(store: Store, found: np.ndarray, notes: np.ndarray) -> None:
    entries = store.key_index.entries
    entries["count"][found] = notes[:, 0]
    entries["step"][found] = notes[:, 1]
    entries["flags"][found] = notes[:, 2] & (CHANGED | EXPORTED) | USED


def _restore_file(table: "HashEmbedding", tensors: Tensors, is_checkpoint: bool) -> None:
    store = table._store
    if "deleted" in tensors:
        keys = tensors["deleted"][table._owns(tensors["deleted"])]
        if is_checkpoint:  # these await the next increment
            store.deleted.append(keys)
        else:
            found = store.key_index.find(keys)
            store.remove(found[found >= 0])
        return
    own = table._owns(tensors["keys"])
    found = store.assign(tensors["keys"][own], tensors["rows"][own, : store.dim * (1 + store.slots)])
    if not is_checkpoint:
        store.key_index.entries["flags"][found] = USED | EXPORTED
        return
    _set_notes(store, found, tensors["notes"][own])
    own = table._owns(tensors["waiting"])
    found = store.key_index.find_or_add(tensors["waiting"][own])
    _set_notes(store, found, tensors["waiting_notes"][own])
    rows = store.key_index.entries["row"][found].astype(np.int64)
    store.key_index.entries["row"][found] = -1
    store.rows.free(rows[rows >= 0])


def _finish_restoring(table: "HashEmbedding", metadata: Mapping[str, Any]) -> None:
    table._set_options(LookupOptions(**metadata["lookup"]) if metadata.get("lookup") else _VERSION_1_OPTIONS)
    table._trainer.proxy.stamp(table.step)
    table._was_filled = True
    table._only_shard = None


def restore_checkpoint(table: "HashEmbedding", files: Iterable[Tensors], metadata: Mapping[str, Any]) -> None:
    """Adds a checkpoint's keys to the table, and takes its clock."""
    store = table._store
    store.move_clock(metadata["step"])
    for tensors in files:
        _restore_file(table, tensors, is_checkpoint=True)
        del tensors  # before the next is read
    store.last_export = metadata["last_export"] and tuple(metadata["last_export"])
    _finish_restoring(table, metadata)
    store.modified = True


def _follow_checkpoint(table: "HashEmbedding", metadata: Mapping[str, Any]) -> None:
    """Lays out a table without an optimiser for a torch optimiser's stored state, and for no other."""
    followed = metadata.get("followed")
    layout = (
        SlotLayout(state=metadata["state"], slots=metadata["slots"], first_slot=followed["first_slot"])
        if followed
        else SlotLayout()
    )
    table._store.restart_slots(layout)
    table._trainer.follower.restored(followed["steps"] if followed else 0)


def restore(
    table: Table,
    files: Iterable[Tensors],
    manifest: Mapping[str, Any],
    metadata: Mapping[str, Any],
    anew: bool,
    clear: bool,
) -> None:
    """Loads checked files into the table.

    With `anew`, they start with the manifest's first part, and not with an increment to what the table holds.
    """
    if isinstance(table, MappedEmbedding):
        for tensors in files:
            table.weight.detach().copy_(torch.from_numpy(tensors["rows"]))
            table.set_extra_state(torch.from_numpy(tensors["keys"]))
        return
    store = table._store
    if anew:
        if clear or table._only_shard:
            store.clear()
        store.set_flags(CHANGED, EXPORTED)  # the keys that stay belong to no export
        store.deleted = []
        store.last_export = None
        store.has_others = bool((store.key_index.entries["flags"] & (USED | PINNED) == USED).any())
    if manifest["kind"] == "checkpoint":
        if table.optimizer is None:
            _follow_checkpoint(table, metadata)
        restore_checkpoint(table, files, metadata)
        return
    for tensors in files:
        _restore_file(table, tensors, is_checkpoint=False)
        del tensors  # before the next is read
    store.deleted = []
    store.last_export = manifest["identity"], len(manifest["parts"])
    _finish_restoring(table, metadata)
    store.modified = False
