"""Choosing tokens, and scoring them. A program takes one row, and passes over it a block at a time.

Nothing is sorted. A filter bisects for the logit at which the best tokens reach their count or their share.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from .runtime import View, address, fetch, launch, load, power_of_two, store, view

_NEVER = tl.constexpr(float("-inf"))
_HIGHEST = tl.constexpr(torch.finfo(torch.float32).max)
_IN_PROMPT = tl.constexpr(1 << 30)  # marks a token's count
_HISTORY_AT_ONCE = tl.constexpr(1024)
_BLOCK = 8192
_WARPS = 16


class _Settings(NamedTuple):
    """Each has a value for every row."""

    temperature: View
    top_k: View | None
    top_p: View | None
    min_p: View | None
    seeds: View
    positions: View


class _Penalties(NamedTuple):
    counts: View  # [rows, vocabulary]
    repetition: View | None
    presence: View | None
    frequency: View | None


@triton.jit
def _own(values: View) -> tl.tensor:
    return tl.load(address(values, (tl.program_id(0),)))


@triton.jit
def _count_history(history: View, prompt_lengths: View, lengths: View, counts: View) -> None:
    row = tl.program_id(0)
    at = tl.program_id(1) * _HISTORY_AT_ONCE + tl.arange(0, _HISTORY_AT_ONCE)
    seen = at < _own(lengths)
    generated = at >= _own(prompt_lengths)
    places = address(counts, (row, fetch(history, (row, at), seen)))
    tl.atomic_or(places, _IN_PROMPT, seen & ~generated, sem="relaxed")
    tl.atomic_add(places, 1, seen & generated, sem="relaxed")


@triton.jit
def _tamed(z: tl.tensor) -> tl.tensor:
    return tl.where(z > _NEVER, tl.minimum(z, _HIGHEST), _NEVER)


@triton.jit
def _penalized(z: tl.tensor, penalties: _Penalties, ids: tl.tensor, inside: tl.tensor) -> tl.tensor:
    counts = fetch(penalties.counts, (tl.program_id(0), ids), inside)
    generated = (counts & _IN_PROMPT - 1).to(tl.float32)
    if penalties.repetition is not None:
        strength = _own(penalties.repetition)
        z = tl.where(counts == 0, z, tl.where(z > 0, tl.div_rn(z, strength), z * strength))
    if penalties.frequency is not None:
        z -= _own(penalties.frequency) * generated
    if penalties.presence is not None:
        z -= tl.where(generated > 0, _own(penalties.presence), 0.0)
    return _tamed(z)


@triton.jit
def _block(work: View, first: tl.tensor, vocabulary: tl.tensor, BLOCK: tl.constexpr) -> tl.tuple:
    ids = first + tl.arange(0, BLOCK)
    return ids, tl.load(address(work, (tl.program_id(0), ids)), ids < vocabulary, _NEVER)


@triton.jit
def _weight(z: tl.tensor, peak: tl.tensor, temperature: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """1 for the best token or, to COUNT them, for any that is left."""
    return (z > _NEVER).to(tl.float32) if COUNT else tl.exp((z - peak) / temperature)


@triton.jit
def _total(
    work: View, vocabulary: tl.tensor, peak: tl.tensor, temperature: tl.tensor, least: tl.tensor, BLOCK: tl.constexpr
) -> tl.tensor:
    """Of the weights from `least` up."""
    total = tl.cast(0, tl.float64)
    for first in range(0, vocabulary, BLOCK):
        weights = _weight(_block(work, first, vocabulary, BLOCK)[1], peak, temperature, False)
        total += tl.sum(tl.where(weights >= least, weights, 0.0).to(tl.float64))
    return total


@triton.jit
def _keep_best(
    work: View,
    vocabulary: tl.tensor,
    floor: tl.tensor,
    peak: tl.tensor,
    temperature: tl.tensor,
    goal: tl.tensor,
    COUNT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Drops all but the fewest best tokens whose weights reach `goal`. Among equal logits the lower id ranks first."""
    low, high, above = floor, peak, tl.cast(0, tl.float64)  # the last logit kept is in this range; `above` lies past it
    while low < high:
        middle = 0.5 * low + 0.5 * high
        middle = tl.where((low <= middle) & (middle < high), middle, low)
        mass = tl.cast(0, tl.float64)
        next_up = high
        next_down = low
        for first in range(0, vocabulary, BLOCK):
            z = _block(work, first, vocabulary, BLOCK)[1]
            mass += tl.sum(tl.where(z > middle, _weight(z, peak, temperature, COUNT), 0.0).to(tl.float64))
            next_up = tl.minimum(next_up, tl.min(tl.where(z > middle, z, high)))
            next_down = tl.maximum(next_down, tl.max(tl.where(z > middle, low, z)))
        if mass >= goal:
            low = next_up
        else:
            high = next_down
            above = mass
    each = _weight(low, peak, temperature, COUNT).to(tl.float64)
    ties = 0
    for first in range(0, vocabulary, BLOCK):
        ids, z = _block(work, first, vocabulary, BLOCK)
        tied = (z == low).to(tl.int32)
        before = ties + tl.cumsum(tied, 0) - tied
        kept = (z > low) | ((z == low) & ((before == 0) | (above + before * each < goal)))
        store(work, (tl.program_id(0), ids), tl.where(kept, z, _NEVER), ids < vocabulary)
        ties += tl.sum(tied)
    tl.debug_barrier()


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ x >> 30) * tl.full((), 0xBF58476D1CE4E5B9, tl.uint64)
    x = (x ^ x >> 27) * tl.full((), 0x94D049BB133111EB, tl.uint64)
    return x ^ x >> 31


@triton.jit
def _uniform(seed: tl.tensor, position: tl.tensor) -> tl.tensor:
    """As the reference's."""
    seed = seed.to(tl.int64).to(tl.uint64)
    steps = (position.to(tl.int64) + 1).to(tl.uint64)
    bits = _mix(_mix(seed) + steps * tl.full((), 0x9E3779B97F4A7C15, tl.uint64)) >> 11
    return bits.to(tl.float64) * tl.full((), 2.0**-53, tl.float64)


@triton.jit
def _draw(
    work: View, vocabulary: tl.tensor, floor: tl.tensor, peak: tl.tensor, settings: _Settings, BLOCK: tl.constexpr
) -> tl.tensor:
    temperature = _own(settings.temperature)
    if settings.top_k is not None:
        top_k = _own(settings.top_k)
        if (top_k > 0) & (top_k < vocabulary):
            _keep_best(work, vocabulary, floor, peak, temperature, top_k.to(tl.float64), True, BLOCK)
    if settings.top_p is not None:
        top_p = _own(settings.top_p)
        if top_p < 1:
            goal = top_p.to(tl.float64) * _total(work, vocabulary, peak, temperature, 0.0, BLOCK)
            _keep_best(work, vocabulary, floor, peak, temperature, goal, False, BLOCK)
    least = tl.cast(0, tl.float32) if settings.min_p is None else _own(settings.min_p)
    left = _uniform(_own(settings.seeds), _own(settings.positions))
    left *= _total(work, vocabulary, peak, temperature, least, BLOCK)
    token = 0
    for first in range(0, vocabulary, BLOCK):  # the last token with any weight that starts at or before the draw
        if left >= 0:
            ids, z = _block(work, first, vocabulary, BLOCK)
            weights = _weight(z, peak, temperature, False)
            wide = tl.where(weights >= least, weights, 0.0).to(tl.float64)
            reached = (wide > 0) & (tl.cumsum(wide, 0) - wide <= left)
            token = tl.maximum(token, tl.max(tl.where(reached, ids, 0)))
            left -= tl.sum(wide)
    return token


@triton.jit
def _sample(
    logits: View,
    vocabulary: tl.tensor,
    settings: _Settings,
    penalties: _Penalties | None,
    work: View,
    out: View,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    peak = tl.cast(_NEVER, tl.float32)
    floor = tl.cast(_HIGHEST, tl.float32)
    token = 0
    for first in range(0, vocabulary, BLOCK):
        ids = first + tl.arange(0, BLOCK)
        z = tl.where(ids < vocabulary, _tamed(load(logits, (row, ids), ids < vocabulary)), _NEVER)
        if penalties is not None:
            z = _penalized(z, penalties, ids, ids < vocabulary)
        store(work, (row, ids), z, ids < vocabulary)
        best = tl.max(z)
        if best > peak:
            peak = best
            token = tl.min(tl.where(z == best, ids, vocabulary))
        floor = tl.minimum(floor, tl.min(tl.where(z > _NEVER, z, _HIGHEST)))
    tl.debug_barrier()
    if (_own(settings.temperature) > 0) & (peak > _NEVER):
        token = _draw(work, vocabulary, floor, peak, settings, BLOCK)
    tl.store(address(out, (row,)), token)


def _block_for(vocabulary: int) -> int:
    return min(power_of_two(vocabulary, 512), _BLOCK)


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
    rows, vocabulary = logits.shape
    penalties = None
    if history is not None:
        counts = view(logits.new_zeros(logits.shape, dtype=torch.int32))
        grid = rows, -(-history.shape[1] // _HISTORY_AT_ONCE.value)
        launch(_count_history, grid, view(history), view(prompt_lengths), view(lengths), counts)
        penalties = _Penalties(counts, view(repetition), view(presence), view(frequency))
    settings = _Settings(*map(view, (temperature, top_k, top_p, min_p, seeds, positions)))
    work = view(logits.new_empty(logits.shape, dtype=torch.float32))
    arguments = view(logits), vocabulary, settings, penalties, work, view(out), _block_for(vocabulary)
    launch(_sample, (rows,), *arguments, warps=_WARPS, stages=1)


@triton.jit
def _token_logprobs(logits: View, vocabulary: tl.tensor, tokens: View, out: View, BLOCK: tl.constexpr) -> None:
    row = tl.program_id(0)
    peak = tl.cast(_NEVER, tl.float32)
    total = tl.cast(0, tl.float32)
    for first in range(0, vocabulary, BLOCK):
        z = _block(logits, first, vocabulary, BLOCK)[1].to(tl.float32)
        higher = tl.maximum(peak, tl.max(z))
        base = tl.where(higher == _NEVER, 0.0, higher)
        peak, total = higher, total * tl.exp(peak - base) + tl.sum(tl.exp(z - base))
    chosen = tl.load(address(logits, (row, _own(tokens)))).to(tl.float32)
    tl.store(address(out, (row,)), chosen - peak - tl.log(total))


def token_logprobs(logits: torch.Tensor, tokens: torch.Tensor, out: torch.Tensor) -> None:
    rows, vocabulary = logits.shape
    arguments = view(logits), vocabulary, view(tokens), view(out), _block_for(vocabulary)
    launch(_token_logprobs, (rows,), *arguments, warps=_WARPS)
