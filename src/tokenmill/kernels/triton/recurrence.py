"""Gated linear attention, the gated delta rule and Mamba2's scan in their recurrent form, a token at a time.

The columns of a head's state do not mix, so a program keeps a few of them in registers for the whole sequence.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from .activation import activated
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


class _Selection(NamedTuple):
    """What Mamba2 adds to linear attention: a time step that sets a token's decay and weight, a skip and a gate."""

    rates: View  # of each head's decay
    skip: View | None
    gate: View | None
    dt_bias: View | None
    dt_min: float
    dt_max: float


@triton.jit
def _load_scalar(x: View, index: tl.tuple) -> tl.tensor:
    return tl.load(address(x, index)).to(tl.float32)


@triton.jit
def _time_step(selection: _Selection, dt: tl.tensor, head: tl.tensor) -> tl.tensor:
    if selection.dt_bias is not None:
        dt += _load_scalar(selection.dt_bias, (head,))
    step = activated(dt, "softplus")
    return tl.where(
        step < selection.dt_min, selection.dt_min, tl.where(step > selection.dt_max, selection.dt_max, step)
    )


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
    selection: _Selection | None,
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
        value = load(v, (sequence, token, head, columns), col_mask)
        if selection is not None:
            time_step = _time_step(selection, _load_scalar(decay, (sequence, token, head, 0)), head)
            recurrent_state *= tl.exp(time_step * _load_scalar(selection.rates, (head,)))
            written = time_step * value
        elif beta is None:
            recurrent_state *= load(decay, (sequence, token, head, rows), row_mask)
            written = value
        else:
            recurrent_state *= tl.exp(load(decay, (sequence, token, head, rows), row_mask))
            strength = _load_scalar(beta, (sequence, token, head))
            written = strength * (value - tl.sum(key * recurrent_state, 0, keep_dims=True))
        recurrent_state += key * written
        y = scale * tl.sum(query * recurrent_state, 0, keep_dims=True)
        if selection is not None:
            if selection.skip is not None:
                y += _load_scalar(selection.skip, (head,)) * value
            if selection.gate is not None:
                y *= activated(load(selection.gate, (sequence, token, head, columns), col_mask), "silu")
        store(out, (sequence, token, head, columns), y, col_mask)
    store_state(carry, sequence, (head, rows, columns), recurrent_state, row_mask & col_mask)


def _plan(k: torch.Tensor, v: torch.Tensor, repeats: int, sequences: int) -> tuple[tuple[int, int, int], _Sizes]:
    """Returns the launch grid and the sizes."""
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
    return (sequences, heads, -(-values // width)), sizes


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
    sequences, carry = carry_of(out, starts, slots, fresh, state, state_out)
    grid, sizes = _plan(k, v, repeats, sequences)
    inputs = (view(x, 4) for x in (q, k, v, decay if decay.ndim == v.ndim else decay[..., None]))
    launch(_gated_recurrence, grid, *inputs, view(beta, 3), None, scale, eps, sizes, carry, view(out, 4))


def selective_scan(
    x: torch.Tensor,
    dt: torch.Tensor,
    a: torch.Tensor,
    b: torch.Tensor,
    c: torch.Tensor,
    skip: torch.Tensor | None,
    gate: torch.Tensor | None,
    dt_bias: torch.Tensor | None,
    dt_min: float,
    dt_max: float,
    starts: torch.Tensor | None,
    slots: torch.Tensor | None,
    fresh: torch.Tensor | None,
    state: torch.Tensor | None,
    state_out: torch.Tensor | None,
    out: torch.Tensor,
) -> None:
    sequences, carry = carry_of(out, starts, slots, fresh, state, state_out)
    grid, sizes = _plan(b, x, x.shape[-2] // b.shape[-2], sequences)
    selection = _Selection(
        rates=view(a), skip=view(skip), gate=view(gate, 4), dt_bias=view(dt_bias), dt_min=dt_min, dt_max=dt_max
    )
    inputs = (view(tokens, 4) for tokens in (c, b, x, dt[..., None]))
    launch(_gated_recurrence, grid, *inputs, None, selection, 1.0, None, sizes, carry, view(out, 4))
