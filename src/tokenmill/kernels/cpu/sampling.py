"""Sampling with penalties, temperature, top-k, top-p and min-p, and log-probabilities. A task takes a row of logits.

Nothing is sorted. A filter finds its cut-off by bisection and then drops the tokens below it, so the candidates stay
in order of id and each later pass is shorter.
"""

import math
from typing import Any, NamedTuple

import torch

from ...runtime.memory import round_up
from .jit import Kernel
from .rows import WIDTH, Rows, first_index, row_at, row_max, rows_of
from .simd import (
    F32,
    F64,
    I32,
    I64,
    U64,
    Buffer,
    Ptr,
    Vec,
    any_lane,
    bitcast,
    cast,
    exp,
    full,
    inline,
    iota,
    item,
    load,
    load_part,
    log,
    maximum,
    minimum,
    primitive,
    routine,
    split_mix,
    store,
    sum_lanes,
    view,
    where,
)

_LARGEST = torch.finfo(torch.float32).max
_IN_PROMPT = 1  # in a token's count; each appearance in the output adds 2


class _Penalties(NamedTuple):
    history: Rows
    prompt_lengths: Buffer
    lengths: Buffer
    repetition: Buffer | None
    presence: Buffer | None
    frequency: Buffer | None


class _Sample(NamedTuple):
    logits: Rows
    vocab_size: int
    padded: int  # room for the vocabulary, and a vector of filler after it
    temperature: Buffer
    top_k: Buffer | None
    top_p: Buffer | None
    min_p: Buffer | None
    seeds: Buffer
    positions: Buffer
    penalties: _Penalties | None
    out: Buffer


@primitive
def _sanitized(logits: Vec) -> Vec:
    """Replaces NaN by -inf, +inf by the largest float, and -0 by 0."""
    return minimum(maximum(logits, -math.inf), _LARGEST) + 0.0


@inline
def _apply_penalties(p: _Penalties, row: int, logits: Ptr, counts: Ptr) -> None:
    """Applies the repetition, frequency and presence penalties to `logits` in place. `counts` is scratch."""
    history = row_at(p.history, row)
    length = p.lengths[row]
    for i in range(length):
        counts[history[i]] = 0
    for i in range(length):
        token = history[i]
        counts[token] = counts[token] | _IN_PROMPT if i < p.prompt_lengths[row] else counts[token] + 2
    for i in range(length):
        token = history[i]
        if counts[token]:
            logit = load(logits + token, 1)
            generated = counts[token] >> 1
            if p.repetition is not None:
                logit = where(logit > 0.0, logit / p.repetition[row], logit * p.repetition[row])
            if p.frequency is not None:
                logit -= load(p.frequency + row, 1) * generated
            if p.presence is not None and generated:
                logit -= p.presence[row]
            store(logits + token, _sanitized(logit))
            counts[token] = 0


@primitive
def _flip(bits: Vec) -> Vec:
    """Maps the bits of floats to integers in the same order, and back."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@primitive
def _float_at(rank: Any) -> Vec:
    return bitcast(_flip(cast(rank, I32)), F32)


@inline
def _mass(logits: Ptr, weights: Ptr | None, count: int, threshold: Vec) -> float:
    """Returns the total weight, or without `weights` the number, of the candidates whose logit is above `threshold`."""
    total = 0.0
    for start in range(0, count, 64 * WIDTH):  # float32 sums of a bounded length, so as to stay accurate
        sums = full(0, F32, WIDTH)
        for i in range(start, min(start + 64 * WIDTH, count), WIDTH):
            sums += where(
                load(logits + i, WIDTH) > threshold, 1.0 if weights is None else load(weights + i, WIDTH), 0.0
            )
        total += item(sum_lanes(sums))
    return total


@inline
def _keep_above(logits: Ptr, weights: Ptr, ids: Ptr, count: int, threshold: Vec, ties: int) -> int:
    """Keeps the candidates above `threshold` and the first `ties` that equal it. Returns their number."""
    kept = 0
    for start in range(0, count, WIDTH):
        if any_lane(load(logits + start, WIDTH) >= threshold):
            for i in range(start, min(start + WIDTH, count)):
                tied = logits[i] == item(threshold)
                if logits[i] > item(threshold) or (tied and ties > 0):
                    logits[kept], weights[kept], ids[kept] = logits[i], weights[i], ids[i]
                    kept = kept + 1
                    ties = ties - 1 if tied else ties
    store(logits + kept, full(-math.inf, F32, WIDTH))
    store(weights + kept, full(0, F32, WIDTH))
    return kept


@routine
def _keep_top(logits: Ptr, weights: Ptr, ids: Ptr, count: int, need: float, by_weight: bool) -> int:
    """Keeps the fewest best candidates whose weight (top-p) or number (top-k) reaches `need`, and counts them.

    Ties go to the lower id.
    """
    measure = weights if by_weight else None
    # Above `low` there is enough mass and above `high` there is not, so the last one kept is in (low, high].
    low = item(cast(_flip(bitcast(full(-math.inf, F32, 1), I32)), I64))
    high = item(cast(_flip(bitcast(row_max(logits, count), I32)), I64))
    if _mass(logits, measure, count, _float_at(low)) <= need:
        return count
    above = 0.0
    while high - low > 1:
        middle = (low + high) >> 1
        mass = _mass(logits, measure, count, _float_at(middle))
        if mass < need:
            high = middle
            above = mass
            continue
        low = middle
        if count > 1024 and _mass(logits, None, count, _float_at(low)) < count // 8:
            count = _keep_above(logits, weights, ids, count, _float_at(low), 0)
    each = weights[first_index(logits, _float_at(high))] if by_weight else 1.0
    ties = 1
    while above + ties * each < need and ties < count:
        ties += 1
    return _keep_above(logits, weights, ids, count, _float_at(high), ties)


@primitive
def _uniform(seed: Any, position: Any) -> Any:
    """Returns a float64 in [0, 1) that depends only on the seed and the position, from a SplitMix64 stream."""
    bits = split_mix(split_mix(cast(seed, U64)) + (cast(position, U64) + 1) * 0x9E3779B97F4A7C15)
    return item(cast(bits >> 11, F64) * 2.0**-53)


@inline
def _draw(weights: Ptr, count: int, uniform: float) -> int:
    """Samples by the inverse CDF: returns the candidate at which the running sum passes `uniform` of the total."""
    total = 0.0
    for i in range(0, count, WIDTH):
        total += item(sum_lanes(load(weights + i, WIDTH)))
    target = uniform * total
    running = 0.0
    start = 0
    while start + WIDTH < count and running + item(sum_lanes(load(weights + start, WIDTH))) <= target:
        running += item(sum_lanes(load(weights + start, WIDTH)))
        start += WIDTH
    chosen = start
    for i in range(start, min(start + WIDTH, count)):
        if weights[i] > 0 and running <= target:
            chosen = i
            running = running + weights[i]
    return chosen


@Kernel
def choose(a: _Sample, row: int, scratch: Ptr) -> None:
    logits = view(scratch, F32)
    count = a.vocab_size
    weights = logits + a.padded
    ids = view(scratch, I32) + 2 * a.padded
    for i in range(0, a.padded, WIDTH):
        store(logits + i, _sanitized(load_part(row_at(a.logits, row) + i, WIDTH, count - i, -math.inf)))
    if a.penalties is not None:
        _apply_penalties(a.penalties, row, logits, ids)
    max_logit = row_max(logits, count)
    if not (a.temperature[row] > 0 and item(max_logit) > -math.inf):
        a.out[row] = first_index(logits, max_logit)
        return
    for i in range(0, a.padded, WIDTH):
        store(weights + i, exp((load(logits + i, WIDTH) - max_logit) / a.temperature[row]))
        store(ids + i, iota(WIDTH) + i)
    if a.top_k is not None and 0 < a.top_k[row] < count:
        count = _keep_top(logits, weights, ids, count, a.top_k[row] + 0.0, False)
    if a.top_p is not None and a.top_p[row] < 1:
        need = _mass(logits, weights, count, full(-math.inf, F32, 1)) * a.top_p[row]
        count = _keep_top(logits, weights, ids, count, max(need, 0.5), True)  # the best alone weighs 1
    if a.min_p is not None and a.min_p[row] > 0:
        for i in range(0, count, WIDTH):
            store(weights + i, where(load(weights + i, WIDTH) >= min(a.min_p[row], 1), load(weights + i, WIDTH), 0.0))
    a.out[row] = ids[_draw(weights, count, _uniform(a.seeds[row], a.positions[row]))]


def sample(
    logits: torch.Tensor,
    temperature: torch.Tensor,
    top_k: torch.Tensor | None,
    top_p: torch.Tensor | None,
    min_p: torch.Tensor | None,
    seeds: torch.Tensor,
    positions: torch.Tensor,
    history: torch.Tensor | None,
    prompt_lengths: torch.Tensor | None,
    lengths: torch.Tensor | None,
    repetition: torch.Tensor | None,
    presence: torch.Tensor | None,
    frequency: torch.Tensor | None,
    out: torch.Tensor,
) -> None:
    rows, vocab_size = logits.shape
    padded = round_up(vocab_size, WIDTH) + WIDTH
    penalties = None
    if history is not None:
        penalties = _Penalties(
            history=rows_of(history),
            prompt_lengths=prompt_lengths,
            lengths=lengths,
            repetition=repetition,
            presence=presence,
            frequency=frequency,
        )
    arguments = _Sample(
        logits=rows_of(logits),
        vocab_size=vocab_size,
        padded=padded,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
        seeds=seeds,
        positions=positions,
        penalties=penalties,
        out=out,
    )
    choose.launch(rows, arguments, 3 * 4 * padded)


class _Score(NamedTuple):
    logits: Rows
    vocab_size: int
    tokens: Buffer
    out: Buffer


@Kernel
def score_tokens(a: _Score, row: int, scratch: Ptr) -> None:
    logits = row_at(a.logits, row)
    max_logit = row_max(logits, a.vocab_size)
    total = full(0, F64, WIDTH)
    for i in range(0, a.vocab_size, WIDTH):
        total += cast(exp(load_part(logits + i, WIDTH, a.vocab_size - i, -math.inf) - max_logit), F64)
    store(a.out + row, load(logits + a.tokens[row], 1) - max_logit - log(cast(sum_lanes(total), F32)))


def token_logprobs(logits: torch.Tensor, tokens: torch.Tensor, out: torch.Tensor) -> None:
    arguments = _Score(logits=rows_of(logits), vocab_size=logits.shape[1], tokens=tokens, out=out)
    score_tokens.launch(len(logits), arguments)
