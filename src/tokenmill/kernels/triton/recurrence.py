"""Gated linear attention and the gated delta rule, a token at a time.

The columns of a head's state do not mix, so a program keeps a few of them in registers for the whole sequence.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from .runtime import View, address, launch, load, power_of_two, store, view
from .sequences import Carry, carry_of, load_state, span_of, store_state

_STATE_VALUES = 4096  # in a program


class _Sizes(NamedTuple):
    keys: int
    columns: int
    key_heads: int
    repeats: int
    KEYS: Any
    COLUMNS: Any


@triton.jit
def _direction(x: View, index: tl.tuple, mask: tl.tensor, eps: tl.tensor | None) -> tl.tensor:
    values = load(x, index, mask)
    if eps is not None:
        values *= tl.rsqrt(tl.sum(values * values) + eps)
    return values


@triton.jit
def _gated_recurrence(
    q: View,
    k: View,
    v: View,
    decay: View,
    beta: View | None,
    scale: tl.tensor,
    eps: tl.tensor | None,
    sizes: _Sizes,
    carry: Carry,
    out: View,
) -> None:
    sequence = tl.program_id(0)
    head = tl.program_id(1)
    rows = tl.arange(0, sizes.KEYS)[:, None]
    columns = tl.program_id(2) * sizes.COLUMNS + tl.arange(0, sizes.COLUMNS)[None, :]
    held = rows < sizes.keys
    inside = columns < sizes.columns
    key_head = head // sizes.repeats % sizes.key_heads
    first, length = span_of(carry, sequence)
    memory = load_state(carry, sequence, (head, rows, columns), held & inside)
    for step in range(length):
        token = first + step
        query = _direction(q, (sequence, token, key_head, rows), held, eps)
        key = _direction(k, (sequence, token, key_head, rows), held, eps)
        kept = load(decay, (sequence, token, head, rows), held)
        written = load(v, (sequence, token, head, columns), inside)
        if beta is None:
            memory *= kept
        else:
            memory *= tl.exp(kept)
            strength = tl.load(address(beta, (sequence, token, head))).to(tl.float32)
            written = strength * (written - tl.sum(key * memory, 0, keep_dims=True))
        memory += key * written
        store(out, (sequence, token, head, columns), scale * tl.sum(query * memory, 0, keep_dims=True), inside)
    store_state(carry, sequence, (head, rows, columns), memory, held & inside)


def gated_recurrence(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    decay: torch.Tensor,
    beta: torch.Tensor | None,
    scale: float,
    eps: float | None,
    repeats: int,
    stepwise: bool,
    starts: torch.Tensor | None,
    slots: torch.Tensor | None,
    fresh: torch.Tensor | None,
    state: torch.Tensor | None,
    state_out: torch.Tensor | None,
    out: torch.Tensor,
) -> None:
    key_heads, keys = k.shape[-2:]
    heads, values = v.shape[-2:]
    height = power_of_two(keys)
    width = min(power_of_two(values), max(_STATE_VALUES // height, 1))
    sizes = _Sizes(keys, values, key_heads, repeats, tl.constexpr(height), tl.constexpr(width))
    sequences, carry = carry_of(out, starts, slots, fresh, state, state_out)
    inputs = (view(x, 4) for x in (q, k, v, decay if decay.ndim == v.ndim else decay[..., None]))
    grid = sequences, heads, -(-values // width)
    launch(_gated_recurrence, grid, *inputs, view(beta, 3), scale, eps, sizes, carry, view(out, 4))
