"""Making, reading and pooling rows of float32."""

from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np

from ..jit import Kernel
from ..rows import WIDTH, Rows, row_at
from ..simd import (
    F32,
    I32,
    U64,
    Buffer,
    Const,
    Ptr,
    Vec,
    cast,
    clamp,
    fma,
    full,
    iota,
    load_part,
    log,
    polynomial,
    prefetch,
    primitive,
    split_mix,
    store_part,
)
from .index import AHEAD, own_keys

_WITHIN_TWO_SIGMA = 2 * NormalDist().cdf(2) - 1


def lanes_for(width: int) -> int:
    """Whole vectors are much faster than parts of one."""
    return next((lanes for lanes in (64, 32, 16, 8, 4) if width % lanes == 0), 8)


@primitive
def _uniform(seed: Any, key: Any, first: Any) -> Vec:
    """Draws in (0, 1) for the columns from `first` on: a SplitMix64 stream that starts from the seed and the key."""
    start = split_mix(split_mix(cast(seed, U64) + 1) ^ cast(key, U64))
    steps = cast(iota(WIDTH), U64) + cast(first, U64) + 1
    return (cast(cast(split_mix(start + steps * 0x9E3779B97F4A7C15) >> 41, I32), F32) + 0.5) * 2.0**-23


@primitive
def _truncated_normal(uniform: Vec) -> Vec:
    """The inverse distribution function. With x = 2p - 1, it is x times a smooth function of log(1 - x^2)."""
    samples = np.linspace(0.01, _WITHIN_TWO_SIGMA, 200)
    fit = np.polyfit(np.log1p(-(samples**2)), [NormalDist().inv_cdf((1 + x) / 2) / x for x in samples], 5)
    x = (2.0 * uniform - 1.0) * _WITHIN_TWO_SIGMA
    return clamp(x * polynomial(log(1.0 - x * x), *fit.round(8).tolist()), -2.0, 2.0)


class Birth(NamedTuple):
    table: Rows  # a row is its values, and then each of the optimiser's slots
    width: int
    slots: int
    size: int
    keys: Buffer
    rows: Buffer
    seed: int
    normal: bool  # a value is offset + spread * (a truncated normal draw, or else a uniform one)
    offset: float
    spread: float
    first_slot: float  # the others start at 0


@Kernel
def initialize_rows(a: Birth, task: int, scratch: Ptr) -> None:
    for i in own_keys(task, a.size):
        row = row_at(a.table, a.rows[i])
        for j in range(0, a.width, WIDTH):
            draws = _uniform(a.seed, a.keys[i], j)
            store_part(row + j, (_truncated_normal(draws) if a.normal else draws) * a.spread + a.offset, a.width - j)
            for slot in range(a.slots):
                start = full(a.first_slot, F32, WIDTH) if slot == 0 else full(0, F32, WIDTH)
                store_part(row + (slot + 1) * a.width + j, start, a.width - j)


class Reading(NamedTuple):
    table: Rows
    width: int
    lanes: Const
    size: int
    rows: Buffer
    missing: float  # fills the result for a negative row
    out: Rows


@Kernel
def read_rows(a: Reading, task: int, scratch: Ptr) -> None:
    for i in own_keys(task, a.size):
        upcoming = row_at(a.table, a.rows[min(i + AHEAD, a.size - 1)])
        for j in range(0, a.width, a.lanes):
            prefetch(upcoming + j, a.lanes)
            values = full(a.missing, F32, a.lanes)
            if a.rows[i] >= 0:
                values = load_part(row_at(a.table, a.rows[i]) + j, a.lanes, a.width - j)
            store_part(row_at(a.out, i) + j, values, a.width - j)


class Pooling(NamedTuple):
    table: Rows
    width: int
    lanes: Const
    firsts: Buffer  # each task's first run
    starts: Buffer  # of the runs
    size: int
    rows: Buffer
    weights: Buffer | None
    out: Rows


@Kernel
def sum_runs(a: Pooling, task: int, scratch: Ptr) -> None:
    """Each in order, so that no sum depends on the threads. It pools bags, and gathers the gradients of a key."""
    for run in range(a.firsts[task], a.firsts[task + 1]):
        for j in range(0, a.width, a.lanes):
            total = full(0, F32, a.lanes)
            for i in range(a.starts[run], a.starts[run + 1]):
                prefetch(row_at(a.table, a.rows[min(i + AHEAD, a.size - 1)]) + j, a.lanes)
                values = load_part(row_at(a.table, a.rows[i]) + j, a.lanes, a.width - j)
                total = total + values if a.weights is None else fma(values, a.weights[i], total)
            store_part(row_at(a.out, run) + j, total, a.width - j)
