"""Speculative decoding: n-gram drafts (prompt lookup), their verification, and the thinking budget.

Only the search for n-grams is work enough for vectors and threads.
"""

from typing import Any, NamedTuple

import torch

from ...runtime import empty
from .jit import Kernel
from .rows import WIDTH, Grid, Rows, row_at, rows_of, task_rows
from .simd import Buffer, Ptr, any_lane, inline, load_part


class _Texts(NamedTuple):
    tokens: Rows
    lengths: Buffer


class _Proposal(NamedTuple):
    grid: Grid
    drafts: Rows
    width: int
    counts: Buffer
    prompts: _Texts
    outputs: _Texts
    max_lengths: Buffer | None
    min_ngram: int
    max_ngram: int
    step_tokens: int
    sources: Buffer  # where each row's draft tokens start: positive in the prompt, negative in the output, or 0


@inline
def _longest_match(text: Ptr, length: int, ending: Ptr, size_to_beat: int, max_size: int) -> tuple[int, int]:
    """Returns the size and the end of the leftmost longest n-gram in `text` that equals the tokens up to `ending`.

    A token must follow it. The end is 0 unless the size exceeds `size_to_beat`.
    """
    best = size_to_beat
    end = 0
    for first in range(0, length - 1, WIDTH):
        if best < max_size and any_lane(load_part(text + first, WIDTH, length - 1 - first) == ending[0]):
            for last in range(first, min(first + WIDTH, length - 1)):
                size = 0
                while size < min(max_size, last + 1) and text[last - size] == ending[-size]:
                    size += 1
                if size > best:
                    best = size
                    end = last + 1
    return best, end


@Kernel
def find_ngrams(a: _Proposal, task: int, scratch: Ptr) -> None:
    for row in task_rows(a.grid, task):
        output = row_at(a.outputs.tokens, row)
        last = a.outputs.lengths[row] - 1
        max_size = min(a.max_ngram, last) if 0 < a.counts[row] < a.width else 0
        prompt = row_at(a.prompts.tokens, row)
        length = a.prompts.lengths[row]
        size, in_prompt = _longest_match(prompt, length, output + last, a.min_ngram - 1, max_size)
        in_output = _longest_match(output, last, output + last, size, max_size)[1]
        a.sources[row] = -in_output if in_output else in_prompt


@Kernel
def copy_ngrams(a: _Proposal, task: int, scratch: Ptr) -> None:
    token_budget = a.step_tokens
    for row in range(a.grid.rows):
        token_budget -= min(a.counts[row], 1)
    for row in range(a.grid.rows):
        count = a.counts[row]
        source = a.sources[row]
        length = a.outputs.lengths[row]
        token_budget -= max(count - 1, 0)
        if source != 0 and token_budget > 1:
            following = a.prompts.lengths[row] - source if source > 0 else length - 1 + source
            num_drafts = min(min(a.width - count, token_budget), following)
            if a.max_lengths is not None:
                num_drafts = max(min(num_drafts, a.max_lengths[row] - length), 0)
            prompt = row_at(a.prompts.tokens, row)
            output = row_at(a.outputs.tokens, row)
            for i in range(num_drafts):
                row_at(a.drafts, row)[count + i] = prompt[source + i] if source > 0 else output[i - source]
            a.counts[row] = count + num_drafts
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
    grid = Grid.of(rows, prompts.shape[1] + outputs.shape[1])
    arguments = _Proposal(
        grid=grid,
        drafts=rows_of(drafts),
        width=width,
        counts=counts,
        prompts=_Texts(rows_of(prompts), prompt_lengths),
        outputs=_Texts(rows_of(outputs), output_lengths),
        max_lengths=max_lengths,
        min_ngram=min_ngram,
        max_ngram=max_ngram,
        step_tokens=step_tokens,
        sources=empty((rows,), torch.int64),
    )
    find_ngrams.launch(grid.tasks, arguments)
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
        num_accepted = 0
        stopped = False
        while (
            num_accepted < count
            and not stopped
            and (num_accepted == 0 or tokens[num_accepted - 1] == row_at(a.drafts, row)[num_accepted])
        ):
            tokens[num_accepted] = a.targets[start + num_accepted]
            stopped = _is_among(tokens[num_accepted], a.stops)
            num_accepted = num_accepted + 1
            if a.remaining is not None and num_accepted >= a.remaining[row] and not stopped:
                stopped = True
                if a.stops is not None:
                    tokens[num_accepted - 1] = a.stops.ids[0]
        for i in range(num_accepted, a.width):
            tokens[i] = -1
        a.accepted[row] = num_accepted
        a.stopped[row] = 1 if stopped else 0
        start += count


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
    arguments = _Verification(
        rows=len(drafts),
        width=drafts.shape[1],
        drafts=rows_of(drafts),
        counts=counts,
        targets=targets,
        stops=_ids_of(stop_ids),
        remaining=remaining,
        tokens=rows_of(tokens),
        accepted=accepted,
        stopped=stopped,
    )
    verify_rows.launch(1, arguments)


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
                tokens[i] = a.end_id
                a.counts[row] = i + 1
                a.lengths[row] = before + i + 1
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
    arguments = _Limit(
        rows=len(tokens),
        tokens=rows_of(tokens),
        counts=counts,
        lengths=output_lengths,
        thinking=thinking,
        stopped=stopped,
        budgets=budgets,
        end_id=end_id,
        stops=_ids_of(stop_ids),
    )
    limit_rows.launch(1, arguments)
