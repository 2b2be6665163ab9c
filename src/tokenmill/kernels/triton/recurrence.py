"""Gated linear attention and the gated delta rule in their recurrent form, a token at a time.

The columns of a head's state do not mix, so a program keeps a few of them in registers for the whole sequence.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from .runtime import View, address, launch, load, next_power_of_two, store, view
from .sequences import Carry, carry_of, load_state, span_of, store_state

_STATE_VALUES = 4096  # in a program


class _Sizes(NamedTuple):
    key_dim: int
    value_dim: int
    key_heads: int
    repeats: int
    BLOCK_K: Any
    BLOCK_V: Any


@triton.jit
def _load_l2_normalized(x: View, index: tl.tuple, mask: tl.tensor, eps: tl.tensor | None) -> tl.tensor:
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
    rows = tl.arange(0, sizes.BLOCK_K)[:, None]
    columns = tl.program_id(2) * sizes.BLOCK_V + tl.arange(0, sizes.BLOCK_V)[None, :]
    row_mask = rows < sizes.key_dim
    col_mask = columns < sizes.value_dim
    key_head = head // sizes.repeats % sizes.key_heads
    first, length = span_of(carry, sequence)
    recurrent_state = load_state(carry, sequence, (head, rows, columns), row_mask & col_mask)
    for step in range(length):
        token = first + step
        query = _load_l2_normalized(q, (sequence, token, key_head, rows), row_mask, eps)
        key = _load_l2_normalized(k, (sequence, token, key_head, rows), row_mask, eps)
        kept = load(decay, (sequence, token, head, rows), row_mask)
        written = load(v, (sequence, token, head, columns), col_mask)
        if beta is None:
            recurrent_state *= kept
        else:
            recurrent_state *= tl.exp(kept)
            strength = tl.load(address(beta, (sequence, token, head))).to(tl.float32)
            written = strength * (written - tl.sum(key * recurrent_state, 0, keep_dims=True))
        recurrent_state += key * written
        store(
            out, (sequence, token, head, columns), scale * tl.sum(query * recurrent_state, 0, keep_dims=True), col_mask
        )
    store_state(carry, sequence, (head, rows, columns), recurrent_state, row_mask & col_mask)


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
    key_heads, key_dim = k.shape[-2:]
    heads, values = v.shape[-2:]
    height = next_power_of_two(key_dim)
    width = min(next_power_of_two(values), max(_STATE_VALUES // height, 1))
    sizes = _Sizes(
        key_dim=key_dim,
        value_dim=values,
        key_heads=key_heads,
        repeats=repeats,
        BLOCK_K=tl.constexpr(height),
        BLOCK_V=tl.constexpr(width),
    )
    sequences, carry = carry_of(out, starts, slots, fresh, state, state_out)
    inputs = (view(x, 4) for x in (q, k, v, decay if decay.ndim == v.ndim else decay[..., None]))
    grid = sequences, heads, -(-values // width)
    launch(_gated_recurrence, grid, *inputs, view(beta, 3), scale, eps, sizes, carry, view(out, 4))
