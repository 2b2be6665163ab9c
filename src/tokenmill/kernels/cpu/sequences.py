"""Sequences of tokens and the states that they carry, as the recurrent kernels see them."""

from typing import Any, NamedTuple

import torch

from .rows import WIDTH, convert_row
from .simd import F32, Buffer, Ptr, full, inline, load, store


class Tokens(NamedTuple):
    """[sequences, length, heads, ...]. Packed sequences share one row, and a tensor without heads has one head."""

    data: Buffer
    sequence_stride: int
    token_stride: int
    head_stride: int


def tokens_of(x: torch.Tensor | None, packed: bool) -> Any:
    return None if x is None else Tokens(x, 0, *x.stride()[:2]) if packed else Tokens(x, *x.stride()[:3])


@inline
def token_at(x: Tokens, sequence: int, token: int, head: int) -> Ptr:
    return x.data + sequence * x.sequence_stride + token * x.token_stride + head * x.head_stride  # type: ignore[no-any-return]


class States(NamedTuple):
    """Float32 [slots, heads, rows, columns], with any strides. A tensor without heads has one head."""

    data: Buffer
    slot_stride: int
    head_stride: int
    row_stride: int
    column_stride: int


def _states_of(x: torch.Tensor | None) -> Any:
    if x is None:
        return None
    strides = x.stride()
    return States(x, strides[0], strides[-3], strides[-2], strides[-1])


class Sequences(NamedTuple):
    total: int
    length: int  # of each, if there are no `starts`
    starts: Buffer | None
    slots: Buffer | None
    fresh: Buffer | None
    before: States | None
    after: States | None
    in_place: int  # not a bool, which would compile the kernels twice

    @classmethod
    def of(
        cls,
        shape: torch.Size,
        starts: torch.Tensor | None,
        slots: torch.Tensor | None,
        fresh: torch.Tensor | None,
        state: torch.Tensor | None,
        state_out: torch.Tensor | None,
    ) -> "Sequences":
        total, length = (shape[0], shape[1]) if starts is None else (starts.shape[0] - 1, 0)
        flags = fresh.view(torch.uint8) if fresh is not None and fresh.dtype == torch.bool else fresh
        in_place = state is not None and state_out is not None and state.data_ptr() == state_out.data_ptr()
        before = _states_of(state)
        after = before if state_out is state else _states_of(state_out)
        return cls(total, length, starts, slots, flags, before, after, int(in_place))


@inline
def span_of(s: Sequences, sequence: int) -> tuple[int, int]:
    """The sequence's first token, and the one after its last."""
    if s.starts is None:
        return 0, s.length
    return s.starts[sequence], s.starts[sequence + 1]


@inline
def state_at(s: Sequences, states: States, sequence: int, head: int) -> Ptr:
    slot = sequence if s.slots is None else s.slots[sequence]
    return states.data + slot * states.slot_stride + head * states.head_stride  # type: ignore[no-any-return]


@inline
def continues(s: Sequences, sequence: int) -> bool:
    """Whether the sequence starts from what its slot holds."""
    if s.fresh is None:
        return s.before is not None
    return s.before is not None and s.fresh[sequence] == 0


@inline
def is_idle(s: Sequences, sequence: int) -> bool:
    """Whether the sequence has nothing to write, like those that pad a recorded step."""
    start, stop = span_of(s, sequence)
    return start == stop and (s.after is None or (s.in_place != 0 and continues(s, sequence)))


@inline
def read_state(s: Sequences, sequence: int, head: int, row: int, column: int, count: int, to: Ptr, room: int) -> None:
    """Fills `room` floats, a multiple of WIDTH, with `count` of a row of the starting state and then zeros."""
    for i in range(0, room, WIDTH):
        store(to + i, full(0, F32, WIDTH))
    if s.before is not None and continues(s, sequence):
        source = state_at(s, s.before, sequence, head) + row * s.before.row_stride + column * s.before.column_stride
        copy_strided(to, 1, source, s.before.column_stride, count)


@inline
def write_state(s: Sequences, sequence: int, head: int, row: int, column: int, count: int, source: Ptr) -> None:
    if s.after is not None:
        to = state_at(s, s.after, sequence, head) + row * s.after.row_stride + column * s.after.column_stride
        copy_strided(to, s.after.column_stride, source, 1, count)


@inline
def copy_strided(to: Ptr, to_stride: int, source: Ptr, source_stride: int, count: int) -> None:
    if to_stride == 1 and source_stride == 1:
        convert_row(to, source, count)
    else:
        for i in range(count):
            store(to + i * to_stride, load(source + i * source_stride, 1))
