"""A step's inputs. Each is declared once, and its buffer, its filling and its way to other ranks follow from that."""

# ruff: noqa: RUF009  # `_input` returns a dataclass field

import dataclasses
import enum
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from .images import StepImages
from .spec import PAGE_SIZE, pages_for


class RecentPages(NamedTuple):
    """The pages in which a mixed-precision cache keeps a sequence's last tokens as floats."""

    first: int  # the position at the start of the first page
    pages: Sequence[int]


class BatchEntry(NamedTuple):
    """One sequence's part of a step: tokens that go into its cache from position `start` on."""

    token_ids: Sequence[int]
    start: int
    page_tables: Sequence[Sequence[int]]  # one for each group of layers
    recent: RecentPages | None = None
    state_slot: int = 0
    token_types: Sequence[int] = ()  # by default all 0
    adapter: int = 0  # counts from 1. A step's entries are in the order of this
    offset: int = 0  # from a token's index to its position, after images under M-RoPE

    @property
    def stop(self) -> int:
        return self.start + len(self.token_ids)


class ForwardMode(enum.IntEnum):
    PLAIN = 0
    VERIFY = 1  # some tokens are drafts, so recurrent layers write their journals
    ACCEPT = 2  # only recurrent layers run, on rows of their journals


class BatchDescriptor(NamedTuple):
    """The sizes of a step. Steps that agree in these share one recording."""

    tokens: int
    sequences: int
    sampled: int  # the first outputs, which also go through the head
    outputs: int
    mode: ForwardMode = ForwardMode.PLAIN

    def axes(self, *, groups: int, pages: int, recent_pages: int) -> dict[str, int]:
        """Returns the length of every axis that an input can have."""
        others = {"boundaries": self.sequences + 1, "groups": groups, "pages": pages, "recent_pages": recent_pages}
        return self._asdict() | others | {"journaled": 0 if self.mode == ForwardMode.PLAIN else self.tokens}


class Step(NamedTuple):
    """What a batch is built from. Rows count the tokens of all entries, end to end."""

    entries: Sequence[BatchEntry]
    sampled_rows: Sequence[int] = ()
    hidden_rows: Sequence[int] = ()  # of which only the final hidden states are wanted
    mode: ForwardMode = ForwardMode.PLAIN
    journal_rows: Sequence[int] = ()  # for each token, unless the mode is plain
    images: StepImages | None = None

    @property
    def descriptor(self) -> BatchDescriptor:
        return BatchDescriptor(
            tokens=sum(len(entry.token_ids) for entry in self.entries),
            sequences=len(self.entries),
            sampled=len(self.sampled_rows),
            outputs=len(self.sampled_rows) + len(self.hidden_rows),
            mode=self.mode,
        )

    @property
    def groups(self) -> range:
        return range(len(self.entries[0].page_tables))

    @property
    def recent(self) -> list[tuple[BatchEntry, RecentPages]]:
        return [(entry, entry.recent) for entry in self.entries if entry.recent]


class Input(NamedTuple):
    dtype: torch.dtype
    axes: tuple[str, ...]  # keys of `BatchDescriptor.axes`
    fill: Callable[[Step], Sequence[Any]]  # returns nested lists, of which the innermost may differ in length


def _input(dtype: torch.dtype, axes: str, fill: Callable[[Step], Sequence[Any]]) -> Any:
    """Declares a field of the batch. A caller that has its own tensors may leave out those that no layer reads."""
    declaration = Input(dtype=dtype, axes=tuple(axes.split()), fill=fill)
    return dataclasses.field(default=torch.empty(0, dtype=dtype, device="cpu"), metadata={"input": declaration})


def _slots(pages: Sequence[int], start: int, stop: int) -> list[int]:
    return [pages[position // PAGE_SIZE] * PAGE_SIZE + position % PAGE_SIZE for position in range(start, stop)]


def _slot_mappings(step: Step) -> list[list[int]]:
    return [[slot for e in step.entries for slot in _slots(e.page_tables[g], e.start, e.stop)] for g in step.groups]


def _page_tables(step: Step) -> list[list[Sequence[int]]]:
    return [[entry.page_tables[group][: pages_for(entry.stop)] for entry in step.entries] for group in step.groups]


def _positions(step: Step) -> list[int]:
    return [position for e in step.entries for position in range(e.start + e.offset, e.stop + e.offset)]


def _query_starts(step: Step) -> list[int]:
    return [0, *itertools.accumulate(len(entry.token_ids) for entry in step.entries)]


def _recent_slots(step: Step) -> list[int]:
    return [slot for e, (first, pages) in step.recent for slot in _slots(pages, e.start - first, e.stop - first)]


def _token_types(step: Step) -> list[int]:
    return [kind for entry in step.entries for kind in entry.token_types or [0] * len(entry.token_ids)]


_I32 = torch.int32


@dataclasses.dataclass(frozen=True, kw_only=True)
class ForwardBatch:
    """The new tokens of several sequences, packed end to end. Every layer reads the same batch."""

    input_ids: torch.Tensor = _input(_I32, "tokens", lambda step: [t for e in step.entries for t in e.token_ids])
    positions: torch.Tensor = _input(_I32, "tokens", _positions)
    query_starts: torch.Tensor = _input(_I32, "boundaries", _query_starts)
    kv_lengths: torch.Tensor = _input(_I32, "sequences", lambda step: [entry.stop for entry in step.entries])
    # Which of a pair of texts a token belongs to, and which LoRA adapter applies to it.
    token_types: torch.Tensor = _input(_I32, "tokens", _token_types)
    adapters: torch.Tensor = _input(_I32, "tokens", lambda step: [e.adapter for e in step.entries for _ in e.token_ids])
    # The tokens whose final hidden states are wanted.
    output_rows: torch.Tensor = _input(_I32, "outputs", lambda step: [*step.sampled_rows, *step.hidden_rows])

    # A token's key and value go to the slot page * page size + row. A page that a window has left behind reads as 0.
    slot_mappings: torch.Tensor = _input(_I32, "groups tokens", _slot_mappings)
    page_tables: torch.Tensor = _input(_I32, "groups sequences pages", _page_tables)

    # A mixed-precision cache reads each sequence's last tokens from other pages, and only the rest from those above.
    recent_slots: torch.Tensor = _input(_I32, "tokens", _recent_slots)
    recent_table: torch.Tensor = _input(_I32, "sequences recent_pages", lambda step: [r.pages for _, r in step.recent])
    recent_lengths: torch.Tensor = _input(_I32, "sequences", lambda step: [e.stop - r.first for e, r in step.recent])
    older_lengths: torch.Tensor = _input(_I32, "sequences", lambda step: [r.first for _, r in step.recent])

    # Where recurrent layers keep each sequence's state, and whether that starts from zero in this step.
    state_slots: torch.Tensor = _input(_I32, "sequences", lambda step: [entry.state_slot for entry in step.entries])
    fresh: torch.Tensor = _input(_I32, "sequences", lambda step: [entry.start == 0 for entry in step.entries])
    journal_rows: torch.Tensor = _input(_I32, "journaled", lambda step: step.journal_rows)

    # A step that has tokens of images is never recorded, so these have no fixed buffers.
    images: StepImages | None = None
    rotation: tuple[torch.Tensor, torch.Tensor, torch.Tensor] | None = None  # M-RoPE's cos, sin and their rows

    @classmethod
    def build(cls, step: Step) -> Self:
        """Returns a batch in new tensors on the CPU."""
        axes = step.descriptor.axes(
            groups=len(step.groups),
            pages=pages_for(max(entry.stop for entry in step.entries)),
            recent_pages=max((len(recent.pages) for _, recent in step.recent), default=0),
        )
        tensors: dict[str, Any] = {}
        for name, declared in INPUTS.items():
            tensors[name] = torch.zeros([axes[axis] for axis in declared.axes], dtype=declared.dtype, device="cpu")
            write_ragged(tensors[name].numpy(), declared.fill(step))
        return cls(**tensors, images=step.images)


INPUTS: dict[str, Input] = {
    field.name: field.metadata["input"] for field in dataclasses.fields(ForwardBatch) if field.metadata
}


def write_ragged(array: np.ndarray, values: Sequence[Any]) -> None:
    """Writes nested lists to the start of each of the array's axes, and leaves the rest as it is."""
    if array.ndim > 1:
        for index, part in enumerate(values):
            write_ragged(array[index], part)
    elif values:
        array[: len(values)] = values
