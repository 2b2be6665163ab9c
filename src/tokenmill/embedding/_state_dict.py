"""A hash table's entries in a `state_dict`: a checkpoint of this rank's keys, as plain tensors."""

import json
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from ..ops._checks import FLOATS, check
from . import _contents, _files, _manifest
from ._batch import distinct
from ._directory import AT_ONCE
from ._shards import place_of

if TYPE_CHECKING:
    from ._table import HashEmbedding

NAMES = "keys", "rows", "slots", "notes", "waiting", "waiting_notes", "deleted", "facts"


def entries_of(table: "HashEmbedding") -> dict[str, torch.Tensor]:
    """Returns copies. The slots of a torch optimiser are left to that optimiser's `state_dict`."""
    store = table._store
    records = store.sorted_records()
    held = records[records["row"] >= 0]
    waiting = records[records["row"] < 0]
    facts = _contents.describe_hash(table, "checkpoint") | place_of(table._link) | {"version": _files.VERSION}
    if table.optimizer is None:
        facts |= {"state": "none", "slots": 0, "followed": None}
    arrays = {
        "keys": held["key"].copy(),
        "rows": store.rows.array[held["row"], : store.width],
        "slots": store.rows.array[held["row"], store.width : store.width * (1 + facts["slots"])],
        "notes": _contents.notes_of(held),
        "waiting": waiting["key"].copy(),
        "waiting_notes": _contents.notes_of(waiting),
        "deleted": np.unique(np.concatenate([np.empty(0, np.int64), *store.deleted])),
        "facts": np.frombuffer(json.dumps(facts).encode(), np.uint8).copy(),
    }
    return {name: torch.from_numpy(np.ascontiguousarray(array)) for name, array in arrays.items()}


def _checked_facts(table: "HashEmbedding", entries: Mapping[str, Any]) -> dict[str, Any]:
    check("facts", entries["facts"], [torch.uint8], [None])
    facts: dict[str, Any] = json.loads(entries["facts"].numpy(force=True).tobytes())
    _manifest.validate("facts", _manifest.StateDictFacts, facts)
    for keys, notes in (("keys", "notes"), ("waiting", "waiting_notes")):
        check(keys, entries[keys], [torch.int64], [None])
        check(notes, entries[notes], [torch.int64], [len(entries[keys]), 3])
    check("deleted", entries["deleted"], [torch.int64], [None])
    check("rows", entries["rows"], [*FLOATS, torch.float64], [len(entries["keys"]), table.dim])
    check("slots", entries["slots"], [*FLOATS, torch.float64], [len(entries["keys"]), table.dim * facts["slots"]])
    known = np.concatenate([entries[name].numpy(force=True) for name in ("keys", "waiting")])
    if len(distinct(known).keys) < len(known):
        raise ValueError("it holds a key twice")
    return facts


def _as_files(entries: Mapping[str, torch.Tensor], with_slots: bool) -> Iterator[_contents.Tensors]:
    yield {"deleted": entries["deleted"].numpy(force=True)}
    for first in range(0, max(len(entries["keys"]), len(entries["waiting"])), AT_ONCE):
        part = {name: entries[name][first : first + AT_ONCE] for name in NAMES}
        rows = torch.cat([part["rows"], part["slots"]], 1) if with_slots else part["rows"]
        tensors = {name: part[name] for name in ("keys", "notes", "waiting", "waiting_notes")} | {"rows": rows.float()}
        yield {name: tensor.numpy(force=True) for name, tensor in tensors.items()}


def restore(table: "HashEmbedding", entries: Mapping[str, Any]) -> None:
    """Replaces the table's contents, after checking everything. A torch optimiser keeps its state of the keys."""
    facts = _checked_facts(table, entries)
    store = table._store
    followed = store.read_slots() if table.optimizer is None and store.slots else None
    with_slots = table.optimizer is not None and (facts["state"], facts["slots"]) == store.layout[:2]
    store.clear()
    _contents.restore_checkpoint(table, _as_files(entries, with_slots), facts)
    if followed:
        store.write_slots(*followed)
    is_whole = facts["ranks"] == 1 or place_of(table._link).items() <= facts.items()
    table._only_shard = None if is_whole else (facts["rank"], facts["ranks"])
