"""The recurrent kernels' views of sequences of tokens, and of the states that they carry."""

from typing import Any, NamedTuple

import torch

from .rows import WIDTH, convert_row
from .simd import F32, Buffer, Ptr, full, inline, load, store


class Tokens(NamedTuple):
    """A tensor [sequences, length, heads, ...]. Packed sequences share one row. Without heads, it has one."""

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
    """Recurrent states, float32 [slots, heads, rows, columns] with any strides. Without heads, they have one."""

    data: Buffer
    slot_stride: int
    head_stride: int
    row_stride: int
    column_stride: int


def _states_of(x: torch.Tensor | None) -> Any:
    if x is None:
        return None
    strides = x.stride()
    return States(
        data=x, slot_stride=strides[0], head_stride=strides[-3], row_stride=strides[-2], column_stride=strides[-1]
    )


class Sequences(NamedTuple):
    total: int
    length: int  # of each, if there are no `starts`
    starts: Buffer | None
    slots: Buffer | None
    fresh: Buffer | None
    state_in: States | None
    state_out: States | None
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
        return cls(
            total=total,
            length=length,
            starts=starts,
            slots=slots,
            fresh=flags,
            state_in=before,
            state_out=after,
            in_place=int(in_place),
        )


@inline
def span_of(s: Sequences, sequence: int) -> tuple[int, int]:
    """Returns the sequence's first token, and the one after its last."""
    if s.starts is None:
        return 0, s.length
    return s.starts[sequence], s.starts[sequence + 1]


@inline
def state_at(s: Sequences, states: States, sequence: int, head: int) -> Ptr:
    slot = sequence if s.slots is None else s.slots[sequence]
    return states.data + slot * states.slot_stride + head * states.head_stride  # type: ignore[no-any-return]


@inline
def has_initial_state(s: Sequences, sequence: int) -> bool:
    """Whether the sequence starts from what its slot holds."""
    if s.fresh is None:
        return s.state_in is not None
    return s.state_in is not None and s.fresh[sequence] == 0


@inline
def is_idle(s: Sequences, sequence: int) -> bool:
    """Whether the sequence has nothing to write, like those that pad a recorded step."""
    start, stop = span_of(s, sequence)
    return start == stop and (s.state_out is None or (s.in_place != 0 and has_initial_state(s, sequence)))


@inline
def read_state(
    s: Sequences, sequence: int, head: int, row: int, column: int, count: int, to: Ptr, capacity: int
) -> None:
    """Fills `capacity` floats, a multiple of WIDTH, with `count` of a row of the starting state and then zeros."""
    for i in range(0, capacity, WIDTH):
        store(to + i, full(0, F32, WIDTH))
    if s.state_in is not None and has_initial_state(s, sequence):
        source = state_at(s, s.state_in, sequence, head) + row * s.state_in.row_stride
        copy_strided(to, 1, source + column * s.state_in.column_stride, s.state_in.column_stride, count)


@inline
def write_state(s: Sequences, sequence: int, head: int, row: int, column: int, count: int, source: Ptr) -> None:
    if s.state_out is not None:
        to = state_at(s, s.state_out, sequence, head) + row * s.state_out.row_stride
        copy_strided(to + column * s.state_out.column_stride, s.state_out.column_stride, source, 1, count)


@inline
def copy_strided(to: Ptr, to_stride: int, source: Ptr, source_stride: int, count: int) -> None:
    if to_stride == 1 and source_stride == 1:
        convert_row(to, source, count)
    else:
        for i in range(count):
            store(to + i * to_stride, load(source + i * source_stride, 1))
