"""Speculative decoding: n-gram drafts (prompt lookup), their verification, and the thinking budget."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from .runtime import Tiling, View, address, launch, load_raw, next_power_of_two, store, tile_of, tiling, view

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
def _longest_match(text: View, length: tl.tensor, outputs: _Text, max_ngram: tl.tensor) -> tl.tuple:
    """Finds the longest n-gram, up to `max_ngram`, that ends the output and occurs in `text`.

    Returns its size, and the position that follows its leftmost occurrence.
    """
    row = tl.program_id(0)
    size = 0
    follows = 0
    end = _at(outputs.lengths, row)
    for first in range(0, length.to(tl.int32), _BLOCK):
        places = first + tl.arange(0, _BLOCK)
        matching = places < length
        sizes = tl.zeros((_BLOCK,), tl.int32)
        back = 1
        while (back <= max_ngram) & (tl.max(matching.to(tl.int32)) > 0):
            matching &= places >= back
            matching &= load_raw(text, (row, places - back), matching) == tl.load(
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
def _find_ngrams(prompts: _Text, outputs: _Text, min_ngram: tl.tensor, max_ngram: tl.tensor, found: View) -> None:
    """Finds each row's draft source, as a row of `found`: whether it is the output, its start, and its length."""
    row = tl.program_id(0)
    prompt_length = _at(prompts.lengths, row)
    usable = _at(outputs.lengths, row) - 1
    max_ngram = tl.minimum(usable, max_ngram)
    size, follows = _longest_match(prompts.tokens, prompt_length, outputs, max_ngram)
    own_size, own_follows = _longest_match(outputs.tokens, usable, outputs, max_ngram)
    own = own_size > size
    available = tl.where(own, usable - own_follows, prompt_length - follows)
    tl.store(address(found, (row, 0)), own.to(tl.int64))
    tl.store(address(found, (row, 1)), tl.where(own, own_follows, follows))
    tl.store(address(found, (row, 2)), tl.where(tl.maximum(size, own_size) >= min_ngram, available, 0))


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
    """Copies draft tokens within the step's budget, in one program: a row's share depends on those before it."""
    token_budget = tl.cast(step_tokens, tl.int64)
    each = tl.arange(0, WIDTH)
    for first in range(0, rows, _BLOCK):
        some = first + tl.arange(0, _BLOCK)
        token_budget -= tl.sum((load_raw(drafts.lengths, (some,), some < rows) != 0).to(tl.int64))
    for row in range(rows):
        count = _at(drafts.lengths, row)
        token_budget -= tl.maximum(count - 1, 0)
        max_drafts = tl.minimum(width - count, tl.where((token_budget > 1) & (count > 0), token_budget, 0))
        if max_lengths is not None:
            max_drafts = tl.minimum(max_drafts, _at(max_lengths, row) - _at(outputs.lengths, row))
        own = tl.load(address(found, (row, 0))) != 0
        start = tl.load(address(found, (row, 1)))
        num_drafts = tl.maximum(tl.minimum(max_drafts, tl.load(address(found, (row, 2)))), 0)
        draft_tokens = load_raw(prompts.tokens, (row, start + each), (each < num_drafts) & ~own).to(tl.int64)
        draft_tokens += load_raw(outputs.tokens, (row, start + each), (each < num_drafts) & own)
        tl.debug_barrier()  # every thread has read the count
        store(drafts.tokens, (row, count + each), draft_tokens, each < num_drafts)
        store(drafts.lengths, (row,), count + num_drafts, num_drafts > 0)
        token_budget -= num_drafts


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
    limits = view(max_lengths), step_tokens, found, next_power_of_two(width)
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
    """Returns the first marked place of each row, or the tile's width if there is none."""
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
    rows, places, row_mask, col_mask = tile_of(tiles, tl.program_id(0))
    earlier = tl.program_id(0) * tiles.BLOCK_M
    before = tl.cast(0, tl.int64)
    for first in range(0, earlier, _BLOCK):
        some = first + tl.arange(0, _BLOCK)
        before += tl.sum(load_raw(drafts.lengths, (some,), some < earlier).to(tl.int64))
    counts = load_raw(drafts.lengths, (rows,), row_mask).to(tl.int64)
    used = places < counts
    has_draft = places + 1 < counts
    tokens = load_raw(targets, (before + tl.cumsum(counts, 0) - counts + places,), used).to(tl.int64)
    wrong = ~has_draft | (tokens != load_raw(drafts.tokens, (rows, places + 1), has_draft))
    ends = _is_stop(tokens, stops)
    if remaining is not None:
        spent = places + 1 >= load_raw(remaining, (rows,), row_mask)
        if stops is not None:
            tokens = tl.where(spent & ~ends, _at(stops.ids, 0), tokens)
        ends |= spent
    accepted = tl.minimum(_first(wrong | ends, places) + 1, counts)
    store(verdict.tokens, (rows, places), tl.where(places < accepted, tokens, -1), row_mask & col_mask)
    store(verdict.lengths, (rows,), accepted, row_mask)
    store(stopped, (rows,), _any(ends & (places < accepted)), row_mask)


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
    rows, places, row_mask, _ = tile_of(tiles, tl.program_id(0))
    counts = load_raw(verdict.lengths, (rows,), row_mask)
    budget = load_raw(budgets, (rows,), row_mask)
    before = load_raw(output_lengths, (rows,), row_mask) - counts
    watched = (places < counts) & (load_raw(thinking, (rows,), row_mask) != 0)
    tokens = load_raw(verdict.tokens, (rows, places), watched)
    forced = watched & (((budget > 0) & (budget <= before + places + 1)) | _is_stop(tokens, stops))
    closing = _first(forced | (watched & (tokens == end_id)), places)
    cut = _any(forced & (places == closing))
    tl.debug_barrier()  # all that is written has been read
    store(verdict.tokens, (rows, places), tl.where(places == closing, end_id, -1), cut & watched & (places >= closing))
    store(verdict.lengths, (rows,), closing + 1, cut)
    store(output_lengths, (rows,), before + closing + 1, cut)
    store(thinking, (rows,), tl.zeros_like(rows), closing < tiles.BLOCK_N)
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
