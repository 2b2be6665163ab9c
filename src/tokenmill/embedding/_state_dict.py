"""A hash table's entries in a `state_dict`: a checkpoint of this rank's keys, as plain tensors."""

import json
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from ..ops.internal import FLOATS, check
from . import _contents, _files, _manifest
from ._batch import unique_keys
from ._key_index import CHUNK_ENTRIES
from ._shards import rank_metadata

if TYPE_CHECKING:
    from ._table import HashEmbedding

NAMES = "keys", "rows", "slots", "notes", "waiting", "waiting_notes", "deleted", "facts"


def entries_of(table: "HashEmbedding") -> dict[str, torch.Tensor]:
    """Returns copies. The slots of a torch optimiser are left to that optimiser's `state_dict`."""
    store = table._store
    records = store.sorted_records()
    held = records[records["row"] >= 0]
    waiting = records[records["row"] < 0]
    metadata = (
        _contents.describe_hash(table, "checkpoint") | rank_metadata(table._communicator) | {"version": _files.VERSION}
    )
    if table.optimizer is None:
        metadata |= {"state": "none", "slots": 0, "followed": None}
    arrays = {
        "keys": held["key"].copy(),
        "rows": store.rows.array[held["row"], : store.dim],
        "slots": store.rows.array[held["row"], store.dim : store.dim * (1 + metadata["slots"])],
        "notes": _contents.notes_of(held),
        "waiting": waiting["key"].copy(),
        "waiting_notes": _contents.notes_of(waiting),
        "deleted": np.unique(np.concatenate([np.empty(0, np.int64), *store.deleted])),
        "facts": np.frombuffer(json.dumps(metadata).encode(), np.uint8).copy(),
    }
    return {name: torch.from_numpy(np.ascontiguousarray(array)) for name, array in arrays.items()}


def _checked_metadata(table: "HashEmbedding", entries: Mapping[str, Any]) -> dict[str, Any]:
    check("facts", entries["facts"], [torch.uint8], [None])
    metadata: dict[str, Any] = json.loads(entries["facts"].numpy(force=True).tobytes())
    _manifest.validate("facts", _manifest.StateDictMetadata, metadata)
    for keys, notes in (("keys", "notes"), ("waiting", "waiting_notes")):
        check(keys, entries[keys], [torch.int64], [None])
        check(notes, entries[notes], [torch.int64], [len(entries[keys]), 3])
    check("deleted", entries["deleted"], [torch.int64], [None])
    check("rows", entries["rows"], [*FLOATS, torch.float64], [len(entries["keys"]), table.dim])
    check("slots", entries["slots"], [*FLOATS, torch.float64], [len(entries["keys"]), table.dim * metadata["slots"]])
    known = np.concatenate([entries[name].numpy(force=True) for name in ("keys", "waiting")])
    if len(unique_keys(known).keys) < len(known):
        raise ValueError("it holds a key twice")
    return metadata


def _as_files(entries: Mapping[str, torch.Tensor], with_slots: bool) -> Iterator[_contents.Tensors]:
    yield {"deleted": entries["deleted"].numpy(force=True)}
    for first in range(0, max(len(entries["keys"]), len(entries["waiting"])), CHUNK_ENTRIES):
        part = {name: entries[name][first : first + CHUNK_ENTRIES] for name in NAMES}
        rows = torch.cat([part["rows"], part["slots"]], 1) if with_slots else part["rows"]
        tensors = {name: part[name] for name in ("keys", "notes", "waiting", "waiting_notes")} | {"rows": rows.float()}
        yield {name: tensor.numpy(force=True) for name, tensor in tensors.items()}


def restore(table: "HashEmbedding", entries: Mapping[str, Any]) -> None:
    """Replaces the table's contents, after checking everything. A torch optimiser keeps its state of the keys."""
    metadata = _checked_metadata(table, entries)
    store = table._store
    followed = store.read_slots() if table.optimizer is None and store.slots else None
    with_slots = table.optimizer is not None and (metadata["state"], metadata["slots"]) == store.layout[:2]
    store.clear()
    _contents.restore_checkpoint(table, _as_files(entries, with_slots), metadata)
    if followed:
        store.write_slots(*followed)
    is_whole = metadata["ranks"] == 1 or rank_metadata(table._communicator).items() <= metadata.items()
    table._only_shard = None if is_whole else (metadata["rank"], metadata["ranks"])
