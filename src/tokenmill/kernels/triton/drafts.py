"""Speculative decoding."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from .runtime import Tiling, View, address, fetch, launch, power_of_two, store, tile_of, tiling, view

_BLOCK = tl.constexpr(1024)


class _Text(NamedTuple):
    tokens: View  # [sequences, any]
    lengths: View


class _Stops(NamedTuple):
    ids: View
    size: int


def _stops(ids: torch.Tensor | None) -> _Stops | None:
    return _Stops(view(ids), ids.shape[0]) if ids is not None and ids.shape[0] else None


@triton.jit
def _at(values: View, row: tl.tensor) -> tl.tensor:
    return tl.load(address(values, (row,))).to(tl.int64)


@triton.jit
def _longest_match(text: View, length: tl.tensor, outputs: _Text, most: tl.tensor) -> tl.tuple:
    """(how many of the output's last tokens `text` repeats, up to `most`; where the leftmost such run is followed)"""
    row = tl.program_id(0)
    size = 0
    follows = 0
    end = _at(outputs.lengths, row)
    for first in range(0, length.to(tl.int32), _BLOCK):
        places = first + tl.arange(0, _BLOCK)
        matching = places < length
        sizes = tl.zeros((_BLOCK,), tl.int32)
        back = 1
        while (back <= most) & (tl.max(matching.to(tl.int32)) > 0):
            matching &= places >= back
            matching &= fetch(text, (row, places - back), matching) == tl.load(
                address(outputs.tokens, (row, end - back))
            )
            sizes = sizes + matching.to(tl.int32)
            back = back + 1
        longest = tl.max(sizes)
        if longest > size:
            size = longest
            follows = tl.min(tl.where(sizes == longest, places, first + _BLOCK))
    return size, follows


@triton.jit
def _find_ngrams(prompts: _Text, outputs: _Text, least: tl.tensor, most: tl.tensor, found: View) -> None:
    """A row of `found` is (whether the source is the output, where the guesses start, how many there are)."""
    row = tl.program_id(0)
    prompt_length = _at(prompts.lengths, row)
    usable = _at(outputs.lengths, row) - 1
    most = tl.minimum(usable, most)
    size, follows = _longest_match(prompts.tokens, prompt_length, outputs, most)
    own_size, own_follows = _longest_match(outputs.tokens, usable, outputs, most)
    own = own_size > size
    available = tl.where(own, usable - own_follows, prompt_length - follows)
    tl.store(address(found, (row, 0)), own.to(tl.int64))
    tl.store(address(found, (row, 1)), tl.where(own, own_follows, follows))
    tl.store(address(found, (row, 2)), tl.where(tl.maximum(size, own_size) >= least, available, 0))


@triton.jit
def _allot_ngrams(
    drafts: _Text,
    rows: tl.tensor,
    width: tl.tensor,
    prompts: _Text,
    outputs: _Text,
    max_lengths: View | None,
    step_tokens: tl.tensor,
    found: View,
    WIDTH: tl.constexpr,
) -> None:
    """One program, since what each row may take depends on those before it."""
    spare = tl.cast(step_tokens, tl.int64)
    each = tl.arange(0, WIDTH)
    for first in range(0, rows, _BLOCK):
        some = first + tl.arange(0, _BLOCK)
        spare -= tl.sum((fetch(drafts.lengths, (some,), some < rows) != 0).to(tl.int64))
    for row in range(rows):
        count = _at(drafts.lengths, row)
        spare -= tl.maximum(count - 1, 0)
        room = tl.minimum(width - count, tl.where((spare > 1) & (count > 0), spare, 0))
        if max_lengths is not None:
            room = tl.minimum(room, _at(max_lengths, row) - _at(outputs.lengths, row))
        own = tl.load(address(found, (row, 0))) != 0
        start = tl.load(address(found, (row, 1)))
        taken = tl.maximum(tl.minimum(room, tl.load(address(found, (row, 2)))), 0)
        guesses = fetch(prompts.tokens, (row, start + each), (each < taken) & ~own).to(tl.int64)
        guesses += fetch(outputs.tokens, (row, start + each), (each < taken) & own)
        tl.debug_barrier()  # every thread has read the count
        store(drafts.tokens, (row, count + each), guesses, each < taken)
        store(drafts.lengths, (row,), count + taken, taken > 0)
        spare -= taken


def propose_ngrams(
    drafts: torch.Tensor,
    counts: torch.Tensor,
    prompts: torch.Tensor,
    prompt_lengths: torch.Tensor,
    outputs: torch.Tensor,
    output_lengths: torch.Tensor,
    max_lengths: torch.Tensor | None,
    min_ngram: int,
    max_ngram: int,
    step_tokens: int,
) -> None:
    rows, width = drafts.shape
    texts = _Text(view(prompts), view(prompt_lengths)), _Text(view(outputs), view(output_lengths))
    found = view(drafts.new_empty((rows, 3), dtype=torch.int64))
    launch(_find_ngrams, (rows,), *texts, min_ngram, max_ngram, found)
    limits = view(max_lengths), step_tokens, found, power_of_two(width)
    launch(_allot_ngrams, (min(rows, 1),), _Text(view(drafts), view(counts)), rows, width, *texts, *limits, stages=1)


@triton.jit
def _is_stop(tokens: tl.tensor, stops: _Stops | None) -> tl.tensor:
    found = tl.zeros(tokens.shape, tl.int1)
    if stops is not None:
        for index in range(stops.size):
            found |= tokens == _at(stops.ids, index)
    return found


@triton.jit
def _first(marked: tl.tensor, places: tl.tensor) -> tl.tensor:
    """In each row, the first place that is marked, or else the tile's width."""
    return tl.min(tl.where(marked, places, marked.shape[1]), 1, keep_dims=True)


@triton.jit
def _any(marked: tl.tensor) -> tl.tensor:
    return tl.max(marked.to(tl.int32), 1, keep_dims=True) > 0


@triton.jit
def _verify_drafts(
    tiles: Tiling,
    drafts: _Text,
    targets: View,
    stops: _Stops | None,
    remaining: View | None,
    verdict: _Text,
    stopped: View,
) -> None:
    rows, places, held, inside = tile_of(tiles, tl.program_id(0))
    earlier = tl.program_id(0) * tiles.HEIGHT
    before = tl.cast(0, tl.int64)
    for first in range(0, earlier, _BLOCK):
        some = first + tl.arange(0, _BLOCK)
        before += tl.sum(fetch(drafts.lengths, (some,), some < earlier).to(tl.int64))
    counts = fetch(drafts.lengths, (rows,), held).to(tl.int64)
    used = places < counts
    guessed = places + 1 < counts
    tokens = fetch(targets, (before + tl.cumsum(counts, 0) - counts + places,), used).to(tl.int64)
    wrong = ~guessed | (tokens != fetch(drafts.tokens, (rows, places + 1), guessed))
    ends = _is_stop(tokens, stops)
    if remaining is not None:
        spent = places + 1 >= fetch(remaining, (rows,), held)
        if stops is not None:
            tokens = tl.where(spent & ~ends, _at(stops.ids, 0), tokens)
        ends |= spent
    accepted = tl.minimum(_first(wrong | ends, places) + 1, counts)
    store(verdict.tokens, (rows, places), tl.where(places < accepted, tokens, -1), held & inside)
    store(verdict.lengths, (rows,), accepted, held)
    store(stopped, (rows,), _any(ends & (places < accepted)), held)


def verify_drafts(
    drafts: torch.Tensor,
    counts: torch.Tensor,
    targets: torch.Tensor,
    stop_ids: torch.Tensor | None,
    remaining: torch.Tensor | None,
    tokens: torch.Tensor,
    accepted: torch.Tensor,
    stopped: torch.Tensor,
) -> None:
    tiles = tiling(*drafts.shape, whole_rows=True, values=512)
    inputs = _Text(view(drafts), view(counts)), view(targets)
    outputs = _Text(view(tokens), view(accepted)), view(stopped)
    launch(_verify_drafts, tiles.grid, tiles, *inputs, _stops(stop_ids), view(remaining), *outputs)


@triton.jit
def _limit_thinking(
    tiles: Tiling,
    verdict: _Text,
    output_lengths: View,
    thinking: View,
    stopped: View | None,
    budgets: View,
    end_id: tl.tensor,
    stops: _Stops | None,
) -> None:
    rows, places, held, _ = tile_of(tiles, tl.program_id(0))
    counts = fetch(verdict.lengths, (rows,), held)
    budget = fetch(budgets, (rows,), held)
    before = fetch(output_lengths, (rows,), held) - counts
    watched = (places < counts) & (fetch(thinking, (rows,), held) != 0)
    tokens = fetch(verdict.tokens, (rows, places), watched)
    forced = watched & (((budget > 0) & (budget <= before + places + 1)) | _is_stop(tokens, stops))
    closing = _first(forced | (watched & (tokens == end_id)), places)
    cut = _any(forced & (places == closing))
    tl.debug_barrier()  # all that is written has been read
    store(verdict.tokens, (rows, places), tl.where(places == closing, end_id, -1), cut & watched & (places >= closing))
    store(verdict.lengths, (rows,), closing + 1, cut)
    store(output_lengths, (rows,), before + closing + 1, cut)
    store(thinking, (rows,), tl.zeros_like(rows), closing < tiles.WIDTH)
    if stopped is not None:
        store(stopped, (rows,), tl.zeros_like(rows), cut)


def limit_thinking(
    tokens: torch.Tensor,
    counts: torch.Tensor,
    output_lengths: torch.Tensor,
    thinking: torch.Tensor,
    stopped: torch.Tensor | None,
    budgets: torch.Tensor,
    end_id: int,
    stop_ids: torch.Tensor | None,
) -> None:
    tiles = tiling(*tokens.shape, whole_rows=True, values=512)
    verdict = _Text(view(tokens), view(counts))
    others = map(view, (output_lengths, thinking, stopped, budgets))
    launch(_limit_thinking, tiles.grid, tiles, verdict, *others, end_id, _stops(stop_ids))
