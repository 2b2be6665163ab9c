"""What the recurrent kernels share: a sequence's tokens, and the state that it carries."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from .runtime import View, address, load, store, view


class Carry(NamedTuple):
    """The sequences of a recurrent kernel, and their states.

    Tokens are addressed as [sequences, length, ...]. Packed ones have a stride of 0 for the sequences.
    """

    starts: View | None
    slots: View | None
    fresh: View | None
    state: View | None
    state_out: View | None
    length: int  # of each sequence, if there are no starts


def carry_of(out: torch.Tensor, starts: torch.Tensor | None, *others: torch.Tensor | None) -> tuple[int, Carry]:
    """Returns the number of sequences and their `Carry`, from the operator's `starts`, `slots`, `fresh` and states."""
    sequences, length = out.shape[:2] if starts is None else (starts.shape[0] - 1, 0)
    slots, fresh, state, state_out = map(view, others)
    return sequences, Carry(
        starts=view(starts), slots=slots, fresh=fresh, state=state, state_out=state_out, length=length
    )


@triton.jit
def span_of(carry: Carry, sequence: tl.tensor) -> tl.tuple:
    """Returns the sequence's first token and its length."""
    if carry.starts is None:
        first = tl.cast(0, tl.int64)
        length = tl.cast(carry.length, tl.int32)
    else:
        first = tl.load(address(carry.starts, (sequence,))).to(tl.int64)
        length = (tl.load(address(carry.starts, (sequence + 1,))) - first).to(tl.int32)
    return first, length


@triton.jit
def _slot(carry: Carry, sequence: tl.tensor) -> tl.tensor:
    return sequence if carry.slots is None else tl.load(address(carry.slots, (sequence,)))


@triton.jit
def load_state(carry: Carry, sequence: tl.tensor, index: tl.tuple, mask: tl.tensor) -> tl.tensor:
    if carry.fresh is not None:
        mask &= tl.load(address(carry.fresh, (sequence,))) == 0
    if carry.state is None:
        state = tl.zeros(mask.shape, tl.float32)
    else:
        state = load(carry.state, (_slot(carry, sequence),) + index, mask)  # noqa: RUF005 (Triton has no unpacking)
    return state


@triton.jit
def store_state(carry: Carry, sequence: tl.tensor, index: tl.tuple, state: tl.tensor, mask: tl.tensor) -> None:
    if carry.state_out is not None:
        store(carry.state_out, (_slot(carry, sequence),) + index, state, mask)  # noqa: RUF005
