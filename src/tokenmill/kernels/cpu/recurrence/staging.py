"""Stages tokens into float32 records, and outputs out of them. Only this module knows the tensors' dtypes."""

from typing import NamedTuple

from ..rows import WIDTH, convert_row
from ..sequences import Tokens, token_at
from ..simd import (
    F32,
    Ptr,
    Vec,
    exp,
    fma,
    full,
    inline,
    load,
    load_part,
    prefetch,
    routine,
    sqrt,
    store,
    sum_lanes,
)
from .layout import BETA, QUERY, Records

_PREFETCH_TOKENS = 4  # a head's rows are too far apart for the processor to foresee


class Inputs(NamedTuple):
    q: Tokens
    k: Tokens
    v: Tokens
    decay: Tokens  # its logarithm, in the delta rule
    beta: Tokens | None
    decays_per_head: int  # 1, or the key size
    key_heads: int
    repeats: int  # neighbouring heads that share a head of q and k
    scale: float
    eps: float | None  # of the L2 norm of q and k


@inline
def _inverse_norm(x: Inputs, row: Ptr, size: int) -> Vec:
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


@routine
def stage(
    x: Inputs, r: Records, records: Ptr, sequence: int, head: int, start: int, count: int, column: int, columns: int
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
        decay = full(_factor(r, load(decays, 1)), F32, WIDTH)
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
            store(record + r.values + i, load_part(v + i, r.lanes, columns - i))
        if x.beta is not None:
            store(record + BETA, load(token_at(x.beta, sequence, token, head), 1))


@inline
def unstage(r: Records, records: Ptr, count: int, columns: int, out: Ptr, token_stride: int) -> None:
    for t in range(count):
        convert_row(out + t * token_stride, records + t * r.stride + r.values, columns)
