"""Stages tokens into float32 records, and outputs out of them. Only this module knows the tensors' dtypes."""

from typing import NamedTuple

from ..activation import activated
from ..rows import WIDTH
from ..sequences import Tokens, token_at
from ..simd import (
    F32,
    Buffer,
    Ptr,
    Vec,
    exp,
    fma,
    full,
    inline,
    load,
    load_part,
    maximum,
    minimum,
    prefetch,
    routine,
    sqrt,
    store,
    store_part,
    sum_lanes,
)
from .layout import BETA, QUERY, Records

_PREFETCH_TOKENS = 4  # a head's rows are too far apart for the processor to foresee


class Selection(NamedTuple):
    """What Mamba2 adds to linear attention: a time step that sets a token's decay and weight, a skip and a gate."""

    rates: Buffer  # of each head's decay
    skip: Buffer | None
    gate: Tokens | None
    dt_bias: Buffer | None
    dt_min: float
    dt_max: float


class Operands(NamedTuple):
    q: Tokens
    k: Tokens
    v: Tokens
    decay: Tokens  # its logarithm, in the delta rule; with a `selection`, dt
    beta: Tokens | None
    decays_per_head: int  # 1, or the key size
    key_heads: int
    repeats: int  # neighbouring heads that share a head of q and k
    scale: float
    eps: float | None  # of the L2 norm of q and k
    selection: Selection | None
    out: Tokens


@inline
def _inverse_norm(x: Operands, row: Ptr, size: int) -> Vec:
    if x.eps is None:
        return full(1, F32, 1)
    squares = full(0, F32, WIDTH)
    for i in range(0, size, WIDTH):
        part = load_part(row + i, WIDTH, size - i)
        squares = fma(part, part, squares)
    return 1.0 / sqrt(sum_lanes(squares) + x.eps)


@inline
def _factor(r: Records, decay: Vec) -> Vec:
    return exp(decay) if r.delta else decay


@inline
def _time_step(s: Selection, dt: Vec, head: int) -> Vec:
    biased = dt if s.dt_bias is None else dt + load(s.dt_bias + head, 1)
    return minimum(s.dt_max, maximum(s.dt_min, activated(biased, "softplus")))


@routine
def stage(
    x: Operands, r: Records, records: Ptr, sequence: int, head: int, start: int, count: int, column: int, columns: int
) -> None:
    """Fills the records of `count` tokens from `start`, with `columns` of their values from `column`."""
    key_head = head // x.repeats % x.key_heads
    for t in range(count):
        record = records + t * r.stride
        token = start + t
        ahead = min(_PREFETCH_TOKENS, count - 1 - t)
        q = token_at(x.q, sequence, token, key_head)
        k = token_at(x.k, sequence, token, key_head)
        v = token_at(x.v, sequence, token, head) + column
        decays = token_at(x.decay, sequence, token, head)
        q_scale = _inverse_norm(x, q, r.key_dim) * x.scale
        k_scale = _inverse_norm(x, k, r.key_dim)
        if x.selection is None:
            step = full(1, F32, 1)
            decay = full(_factor(r, load(decays, 1)), F32, WIDTH)
        else:
            step = _time_step(x.selection, load(decays, 1), head)
            decay = full(exp(step * load(x.selection.rates + head, 1)), F32, WIDTH)
        for i in range(0, r.key_dim, WIDTH):
            prefetch(q + ahead * x.q.token_stride + i)
            prefetch(k + ahead * x.k.token_stride + i)
            if x.decays_per_head > 1:
                prefetch(decays + ahead * x.decay.token_stride + i)
                decay = _factor(r, load_part(decays + i, WIDTH, r.key_dim - i))
            key = load_part(k + i, WIDTH, r.key_dim - i) * k_scale
            store(record + QUERY + i, load_part(q + i, WIDTH, r.key_dim - i) * q_scale)
            store(record + r.key + i, key)
            store(record + r.decay + i, decay)
            if r.delta:
                store(record + r.probe + i, key * decay)
        for i in range(0, columns, r.lanes):
            prefetch(v + ahead * x.v.token_stride + i, r.lanes)
            store(record + r.values + i, load_part(v + i, r.lanes, columns - i) * step)
        if x.beta is not None:
            store(record + BETA, load(token_at(x.beta, sequence, token, head), 1))


@routine
def unstage(
    x: Operands, r: Records, records: Ptr, sequence: int, head: int, start: int, count: int, column: int, columns: int
) -> None:
    """Writes the outputs of the tokens that `stage` was given."""
    s = x.selection
    for t in range(count):
        token = start + t
        ahead = min(_PREFETCH_TOKENS, count - 1 - t)
        for i in range(0, columns, WIDTH):
            at = column + i
            y = load(records + t * r.stride + r.values + i, WIDTH)
            if s is not None and s.skip is not None:
                value = load_part(token_at(x.v, sequence, token, head) + at, WIDTH, columns - i)
                y = fma(load(s.skip + head, 1), value, y)
            if s is not None and s.gate is not None:
                gate = token_at(s.gate, sequence, token, head) + at
                prefetch(gate + ahead * s.gate.token_stride)
                y *= activated(load_part(gate, WIDTH, columns - i), "silu")
            store_part(token_at(x.out, sequence, token, head) + at, y, columns - i)
