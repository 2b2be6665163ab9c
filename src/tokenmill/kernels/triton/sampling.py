"""Sampling with penalties, temperature, top-k, top-p and min-p, and log-probabilities. A program takes one row.

Nothing is sorted. A filter bisects for the logit at which the best tokens reach their count or their share.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from .runtime import View, address, launch, load, load_raw, next_power_of_two, store, view

_NEG_INF = tl.constexpr(float("-inf"))
_HIGHEST = tl.constexpr(torch.finfo(torch.float32).max)
_IN_PROMPT = tl.constexpr(1 << 30)  # marks a token's count
_HISTORY_AT_ONCE = tl.constexpr(1024)
_BLOCK = 8192
_WARPS = 16


class _Settings(NamedTuple):
    """The sampling parameters, each with a value for every row."""

    temperature: View
    top_k: View | None
    top_p: View | None
    min_p: View | None
    seeds: View
    positions: View


class _Penalties(NamedTuple):
    counts: View  # [rows, vocab_size]
    repetition: View | None
    presence: View | None
    frequency: View | None


@triton.jit
def _of_row(values: View) -> tl.tensor:
    return tl.load(address(values, (tl.program_id(0),)))


@triton.jit
def _count_history(history: View, prompt_lengths: View, lengths: View, counts: View) -> None:
    row = tl.program_id(0)
    at = tl.program_id(1) * _HISTORY_AT_ONCE + tl.arange(0, _HISTORY_AT_ONCE)
    seen = at < _of_row(lengths)
    generated = at >= _of_row(prompt_lengths)
    places = address(counts, (row, load_raw(history, (row, at), seen)))
    tl.atomic_or(places, _IN_PROMPT, seen & ~generated, sem="relaxed")
    tl.atomic_add(places, 1, seen & generated, sem="relaxed")


@triton.jit
def _sanitized(z: tl.tensor) -> tl.tensor:
    return tl.where(z > _NEG_INF, tl.minimum(z, _HIGHEST), _NEG_INF)


@triton.jit
def _penalized(z: tl.tensor, penalties: _Penalties, ids: tl.tensor, col_mask: tl.tensor) -> tl.tensor:
    counts = load_raw(penalties.counts, (tl.program_id(0), ids), col_mask)
    generated = (counts & _IN_PROMPT - 1).to(tl.float32)
    if penalties.repetition is not None:
        strength = _of_row(penalties.repetition)
        z = tl.where(counts == 0, z, tl.where(z > 0, tl.div_rn(z, strength), z * strength))
    if penalties.frequency is not None:
        z -= _of_row(penalties.frequency) * generated
    if penalties.presence is not None:
        z -= tl.where(generated > 0, _of_row(penalties.presence), 0.0)
    return _sanitized(z)


@triton.jit
def _block(work: View, first: tl.tensor, vocab_size: tl.tensor, BLOCK: tl.constexpr) -> tl.tuple:
    ids = first + tl.arange(0, BLOCK)
    return ids, tl.load(address(work, (tl.program_id(0), ids)), ids < vocab_size, _NEG_INF)


@triton.jit
def _weight(z: tl.tensor, max_logit: tl.tensor, temperature: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """Returns unnormalised probabilities: 1 for the best token or, to COUNT tokens, for any that is left."""
    return (z > _NEG_INF).to(tl.float32) if COUNT else tl.exp((z - max_logit) / temperature)


@triton.jit
def _total(
    work: View,
    vocab_size: tl.tensor,
    max_logit: tl.tensor,
    temperature: tl.tensor,
    min_weight: tl.tensor,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Returns the sum of the weights that are at least `min_weight`."""
    total = tl.cast(0, tl.float64)
    for first in range(0, vocab_size, BLOCK):
        weights = _weight(_block(work, first, vocab_size, BLOCK)[1], max_logit, temperature, False)
        total += tl.sum(tl.where(weights >= min_weight, weights, 0.0).to(tl.float64))
    return total


@triton.jit
def _keep_top(
    work: View,
    vocab_size: tl.tensor,
    min_logit: tl.tensor,
    max_logit: tl.tensor,
    temperature: tl.tensor,
    goal: tl.tensor,
    COUNT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Drops all but the fewest best tokens whose weight (top-p) or COUNT (top-k) reaches `goal`.

    Among equal logits the lower id ranks first.
    """
    low = min_logit  # the last logit kept is between `low` and `high`
    high = max_logit
    above = tl.cast(0, tl.float64)  # the weight of the logits past `high`
    while low < high:
        middle = 0.5 * low + 0.5 * high
        middle = tl.where((low <= middle) & (middle < high), middle, low)
        mass = tl.cast(0, tl.float64)
        next_up = high
        next_down = low
        for first in range(0, vocab_size, BLOCK):
            z = _block(work, first, vocab_size, BLOCK)[1]
            mass += tl.sum(tl.where(z > middle, _weight(z, max_logit, temperature, COUNT), 0.0).to(tl.float64))
            next_up = tl.minimum(next_up, tl.min(tl.where(z > middle, z, high)))
            next_down = tl.maximum(next_down, tl.max(tl.where(z > middle, low, z)))
        if mass >= goal:
            low = next_up
        else:
            high = next_down
            above = mass
    each = _weight(low, max_logit, temperature, COUNT).to(tl.float64)
    ties = 0
    for first in range(0, vocab_size, BLOCK):
        ids, z = _block(work, first, vocab_size, BLOCK)
        tied = (z == low).to(tl.int32)
        before = ties + tl.cumsum(tied, 0) - tied
        kept = (z > low) | ((z == low) & ((before == 0) | (above + before * each < goal)))
        store(work, (tl.program_id(0), ids), tl.where(kept, z, _NEG_INF), ids < vocab_size)
        ties += tl.sum(tied)
    tl.debug_barrier()


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ x >> 30) * tl.full((), 0xBF58476D1CE4E5B9, tl.uint64)
    x = (x ^ x >> 27) * tl.full((), 0x94D049BB133111EB, tl.uint64)
    return x ^ x >> 31


@triton.jit
def _uniform(seed: tl.tensor, position: tl.tensor) -> tl.tensor:
    """Returns the same draw in [0, 1) as `reference.sampling.uniform`."""
    seed = seed.to(tl.int64).to(tl.uint64)
    steps = (position.to(tl.int64) + 1).to(tl.uint64)
    bits = _mix(_mix(seed) + steps * tl.full((), 0x9E3779B97F4A7C15, tl.uint64)) >> 11
    return bits.to(tl.float64) * tl.full((), 2.0**-53, tl.float64)


@triton.jit
def _draw(
    work: View,
    vocab_size: tl.tensor,
    min_logit: tl.tensor,
    max_logit: tl.tensor,
    settings: _Settings,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    temperature = _of_row(settings.temperature)
    if settings.top_k is not None:
        top_k = _of_row(settings.top_k)
        if (top_k > 0) & (top_k < vocab_size):
            _keep_top(work, vocab_size, min_logit, max_logit, temperature, top_k.to(tl.float64), True, BLOCK)
    if settings.top_p is not None:
        top_p = _of_row(settings.top_p)
        if top_p < 1:
            goal = top_p.to(tl.float64) * _total(work, vocab_size, max_logit, temperature, 0.0, BLOCK)
            _keep_top(work, vocab_size, min_logit, max_logit, temperature, goal, False, BLOCK)
    min_weight = tl.cast(0, tl.float32) if settings.min_p is None else _of_row(settings.min_p)
    left = _uniform(_of_row(settings.seeds), _of_row(settings.positions))
    left *= _total(work, vocab_size, max_logit, temperature, min_weight, BLOCK)
    token = 0
    for first in range(0, vocab_size, BLOCK):  # the last token with any weight that starts at or before the draw
        if left >= 0:
            ids, z = _block(work, first, vocab_size, BLOCK)
            weights = _weight(z, max_logit, temperature, False)
            wide = tl.where(weights >= min_weight, weights, 0.0).to(tl.float64)
            reached = (wide > 0) & (tl.cumsum(wide, 0) - wide <= left)
            token = tl.maximum(token, tl.max(tl.where(reached, ids, 0)))
            left -= tl.sum(wide)
    return token


@triton.jit
def _sample(
    logits: View,
    vocab_size: tl.tensor,
    settings: _Settings,
    penalties: _Penalties | None,
    work: View,
    out: View,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    max_logit = tl.cast(_NEG_INF, tl.float32)
    min_logit = tl.cast(_HIGHEST, tl.float32)
    token = 0
    for first in range(0, vocab_size, BLOCK):
        ids = first + tl.arange(0, BLOCK)
        z = tl.where(ids < vocab_size, _sanitized(load(logits, (row, ids), ids < vocab_size)), _NEG_INF)
        if penalties is not None:
            z = _penalized(z, penalties, ids, ids < vocab_size)
        store(work, (row, ids), z, ids < vocab_size)
        best = tl.max(z)
        if best > max_logit:
            max_logit = best
            token = tl.min(tl.where(z == best, ids, vocab_size))
        min_logit = tl.minimum(min_logit, tl.min(tl.where(z > _NEG_INF, z, _HIGHEST)))
    tl.debug_barrier()
    if (_of_row(settings.temperature) > 0) & (max_logit > _NEG_INF):
        token = _draw(work, vocab_size, min_logit, max_logit, settings, BLOCK)
    tl.store(address(out, (row,)), token)


def _block_for(vocab_size: int) -> int:
    return min(next_power_of_two(vocab_size, 512), _BLOCK)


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
    penalties = None
    if history is not None:
        counts = view(logits.new_zeros(logits.shape, dtype=torch.int32))
        grid = rows, -(-history.shape[1] // _HISTORY_AT_ONCE.value)
        launch(_count_history, grid, view(history), view(prompt_lengths), view(lengths), counts)
        penalties = _Penalties(
            counts=counts, repetition=view(repetition), presence=view(presence), frequency=view(frequency)
        )
    settings = _Settings(
        temperature=view(temperature),
        top_k=view(top_k),
        top_p=view(top_p),
        min_p=view(min_p),
        seeds=view(seeds),
        positions=view(positions),
    )
    work = view(logits.new_empty(logits.shape, dtype=torch.float32))
    arguments = view(logits), vocab_size, settings, penalties, work, view(out), _block_for(vocab_size)
    launch(_sample, (rows,), *arguments, warps=_WARPS, stages=1)


@triton.jit
def _token_logprobs(logits: View, vocab_size: tl.tensor, tokens: View, out: View, BLOCK: tl.constexpr) -> None:
    """Stores the log-softmax of each row at its token, by an online softmax over blocks of the vocabulary."""
    row = tl.program_id(0)
    max_logit = tl.cast(_NEG_INF, tl.float32)
    total = tl.cast(0, tl.float32)
    for first in range(0, vocab_size, BLOCK):
        z = _block(logits, first, vocab_size, BLOCK)[1].to(tl.float32)
        new_max = tl.maximum(max_logit, tl.max(z))
        shift = tl.where(new_max == _NEG_INF, 0.0, new_max)
        total = total * tl.exp(max_logit - shift) + tl.sum(tl.exp(z - shift))
        max_logit = new_max
    chosen = tl.load(address(logits, (row, _of_row(tokens)))).to(tl.float32)
    tl.store(address(out, (row,)), chosen - max_logit - tl.log(total))


def token_logprobs(logits: torch.Tensor, tokens: torch.Tensor, out: torch.Tensor) -> None:
    rows, vocab_size = logits.shape
    arguments = view(logits), vocab_size, view(tokens), view(out), _block_for(vocab_size)
    launch(_token_logprobs, (rows,), *arguments, warps=_WARPS)
