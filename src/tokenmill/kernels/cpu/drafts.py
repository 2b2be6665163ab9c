"""Speculative decoding. Only the search for n-grams is work enough for vectors and threads."""

from typing import Any, NamedTuple

import torch

from ...runtime import empty
from .jit import Kernel
from .rows import WIDTH, Rows, Share, row_at, rows_for, rows_of
from .simd import Buffer, Ptr, any_lane, inline, load_part


class _Texts(NamedTuple):
    tokens: Rows
    lengths: Buffer


class _Proposal(NamedTuple):
    share: Share
    drafts: Rows
    width: int
    counts: Buffer
    prompts: _Texts
    outputs: _Texts
    max_lengths: Buffer | None
    min_ngram: int
    max_ngram: int
    step_tokens: int
    sources: Buffer  # where each row's guesses start: positive in the prompt, negative in the output, or 0


@inline
def _longest_match(text: Ptr, length: int, ending: Ptr, beaten: int, most: int) -> tuple[int, int]:
    """(size, end) of the leftmost longest run that is like the tokens up to `ending`, and has a token after it.

    The end is 0 unless the size exceeds `beaten`.
    """
    best = beaten
    end = 0
    for first in range(0, length - 1, WIDTH):
        if best < most and any_lane(load_part(text + first, WIDTH, length - 1 - first) == ending[0]):
            for last in range(first, min(first + WIDTH, length - 1)):
                size = 0
                while size < min(most, last + 1) and text[last - size] == ending[-size]:
                    size += 1
                if size > best:
                    best = size
                    end = last + 1
    return best, end


@Kernel
def find_ngrams(a: _Proposal, task: int, scratch: Ptr) -> None:
    for row in rows_for(a.share, task):
        output = row_at(a.outputs.tokens, row)
        last = a.outputs.lengths[row] - 1
        most = min(a.max_ngram, last) if 0 < a.counts[row] < a.width else 0
        prompt = row_at(a.prompts.tokens, row)
        length = a.prompts.lengths[row]
        size, in_prompt = _longest_match(prompt, length, output + last, a.min_ngram - 1, most)
        in_output = _longest_match(output, last, output + last, size, most)[1]
        a.sources[row] = -in_output if in_output else in_prompt


@Kernel
def copy_ngrams(a: _Proposal, task: int, scratch: Ptr) -> None:
    spare = a.step_tokens
    for row in range(a.share.rows):
        spare -= min(a.counts[row], 1)
    for row in range(a.share.rows):
        count = a.counts[row]
        source = a.sources[row]
        length = a.outputs.lengths[row]
        spare -= max(count - 1, 0)
        if source != 0 and spare > 1:
            following = a.prompts.lengths[row] - source if source > 0 else length - 1 + source
            room = min(min(a.width - count, spare), following)
            if a.max_lengths is not None:
                room = max(min(room, a.max_lengths[row] - length), 0)
            prompt = row_at(a.prompts.tokens, row)
            output = row_at(a.outputs.tokens, row)
            for i in range(room):
                row_at(a.drafts, row)[count + i] = prompt[source + i] if source > 0 else output[i - source]
            a.counts[row], spare = count + room, spare - room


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
    share = Share.of(rows, prompts.shape[1] + outputs.shape[1])
    texts = _Texts(rows_of(prompts), prompt_lengths), _Texts(rows_of(outputs), output_lengths)
    limits: tuple[Any, int, int, int] = max_lengths, min_ngram, max_ngram, step_tokens
    arguments = _Proposal(share, rows_of(drafts), width, counts, *texts, *limits, empty((rows,), torch.int64))
    find_ngrams.launch(share.tasks, arguments)
    copy_ngrams.launch(1, arguments)


class _Ids(NamedTuple):
    ids: Buffer
    total: int


def _ids_of(ids: torch.Tensor | None) -> Any:
    return None if ids is None or not len(ids) else _Ids(ids, len(ids))


@inline
def _is_among(token: int, stops: _Ids | None) -> bool:
    found = False
    if stops is not None:
        for i in range(stops.total):
            found |= token == stops.ids[i]
    return found


class _Verification(NamedTuple):
    rows: int
    width: int
    drafts: Rows
    counts: Buffer
    targets: Buffer
    stops: _Ids | None
    remaining: Buffer | None
    tokens: Rows
    accepted: Buffer
    stopped: Buffer


@Kernel
def verify_rows(a: _Verification, task: int, scratch: Ptr) -> None:
    start = 0
    for row in range(a.rows):
        tokens = row_at(a.tokens, row)
        count = a.counts[row]
        taken = 0
        stopped = False
        while taken < count and not stopped and (taken == 0 or tokens[taken - 1] == row_at(a.drafts, row)[taken]):
            tokens[taken] = a.targets[start + taken]
            stopped = _is_among(tokens[taken], a.stops)
            taken = taken + 1
            if a.remaining is not None and taken >= a.remaining[row] and not stopped:
                stopped = True
                if a.stops is not None:
                    tokens[taken - 1] = a.stops.ids[0]
        for i in range(taken, a.width):
            tokens[i] = -1
        a.accepted[row], a.stopped[row], start = taken, 1 if stopped else 0, start + count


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
    given = rows_of(drafts), counts, targets, _ids_of(stop_ids), remaining
    verify_rows.launch(1, _Verification(len(drafts), drafts.shape[1], *given, rows_of(tokens), accepted, stopped))


class _Limit(NamedTuple):
    rows: int
    tokens: Rows
    counts: Buffer
    lengths: Buffer
    thinking: Buffer
    stopped: Buffer | None
    budgets: Buffer
    end_id: int
    stops: _Ids | None


@Kernel
def limit_rows(a: _Limit, task: int, scratch: Ptr) -> None:
    for row in range(a.rows):
        tokens = row_at(a.tokens, row)
        count = a.counts[row]
        i = 0
        before = a.lengths[row] - count
        while i < count and a.thinking[row] != 0:
            if 0 < a.budgets[row] <= before + i + 1 or _is_among(tokens[i], a.stops):
                tokens[i], a.counts[row], a.lengths[row] = a.end_id, i + 1, before + i + 1
                for dropped in range(i + 1, count):
                    tokens[dropped] = -1
                if a.stopped is not None:
                    a.stopped[row] = 0
            if tokens[i] == a.end_id:
                a.thinking[row] = 0
            i += 1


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
    written = rows_of(tokens), counts, output_lengths, thinking, stopped
    limit_rows.launch(1, _Limit(len(tokens), *written, budgets, end_id, _ids_of(stop_ids)))
