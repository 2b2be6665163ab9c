"""Who computes what. Lengths are read from buffers, so threads derive the list of work themselves and claim from it."""

import itertools

import torch

from ....formats import PANEL
from ....formats.memory import round_up
from ..paging import head_at, heads_of, pages_of
from ..rows import row_at, rows_of
from ..runtime import Kernel, claim, empty, settings
from ..simd import F32, I64, Ptr, copy, inline, load_part, local, routine, store_part, view
from ..tiles import float_tile_rows
from .block import clear, finish, fold, score, soften, weigh
from .problem import BLOCK, PANELS, Problem, Workspace
from .staging import locate, stage

_FEW_ROWS = 16
_CHUNK_FLOATS = 32 << 10  # a chunk's queries and totals stay in the second-level cache
_SHARES_PER_THREAD = 16
_UNLIMITED = 1 << 31


@inline
def _row_count(a: Problem, sequence: int) -> int:
    return (a.query_starts[sequence + 1] - a.query_starts[sequence]) * a.group  # type: ignore[no-any-return]


@inline
def _position(a: Problem, sequence: int, row: int) -> int:
    """The queries are the last tokens of their sequence."""
    return a.kv_lengths[sequence] - (a.query_starts[sequence + 1] - a.query_starts[sequence]) + row // a.group  # type: ignore[no-any-return]


@inline
def _visible(a: Problem, sequence: int, first_row: int, rows: int) -> tuple[int, int]:
    """The range of keys that any of these rows sees."""
    start = max(_position(a, sequence, first_row) - a.behind, 0)
    return start, max(min(_position(a, sequence, first_row + rows - 1) + a.beyond + 1, a.kv_lengths[sequence]), start)


@inline
def _decode_blocks(a: Problem, sequence: int) -> tuple[int, int]:
    """(first block, number of blocks) that a decoding sequence reads; none for any other."""
    rows = _row_count(a, sequence)
    if rows == 0 or rows > a.few_rows:
        return 0, 0
    start, stop = _visible(a, sequence, 0, rows)
    return start // BLOCK, (stop + BLOCK - 1) // BLOCK - start // BLOCK


@inline
def _blocks_per_piece(a: Problem) -> int:
    """A decoding sequence with more blocks than this is split."""
    total = 0
    for sequence in range(a.sequences):
        total += _decode_blocks(a, sequence)[1] * a.kv_heads
    return max((total + a.shares - 1) // a.shares, 1)


@inline
def _load_queries(a: Problem, work: Ptr, sequence: int, head: int, first_row: int, rows: int) -> None:
    """The last tile is filled up with repeats of the last row."""
    for index in range(rows + a.tall - 1):
        row = first_row + min(index, rows - 1)
        source = head_at(a.q, a.query_starts[sequence] + row // a.group, head * a.group + row % a.group)
        for i in range(0, a.q.size, PANEL):
            scaled = load_part(source + i, PANEL, a.q.size - i) * a.scale
            store_part(work + a.at.queries + index * a.q.size + i, scaled, a.q.size - i)


@inline
def _finish_row(a: Problem, total: Ptr, sequence: int, head: int, row: int) -> None:
    finish(a, total, a.query_starts[sequence] + row // a.group, head * a.group + row % a.group)


@routine
def _attend(
    a: Problem,
    work: Ptr,
    sequence: int,
    head: int,
    first_row: int,
    rows: int,
    first_block: int,
    blocks: int,
    saved: int,
) -> None:
    """Runs rows over blocks. If `saved` is not negative, their partials go there instead of being folded."""
    table, length = row_at(a.page_table, sequence), a.kv_lengths[sequence]
    offsets = local(I64, 3 * PANELS)
    in_place = a.short > 0 and rows <= a.few_rows
    height = a.short if in_place else a.tall
    _load_queries(a, work, sequence, head, first_row, rows)
    for row in range(rows):
        clear(a, work + a.at.totals + row * a.partial_size)
    low, high = _visible(a, sequence, first_row, rows)
    for block in range(first_block, first_block + blocks):
        origin = block * BLOCK
        if in_place:
            locate(a, offsets, table, head, origin, length)
        else:
            stage(a, work, table, head, origin, max(low - origin, 0), min(high - origin, BLOCK))
        for top in range(0, rows, height):
            count = min(height, rows - top)
            start, stop = _visible(a, sequence, first_row + top, count)
            start, stop = max(start - origin, 0), min(stop - origin, BLOCK)
            if start >= stop:
                start, stop = 0, 0
            queries = work + a.at.queries + top * a.q.size
            if a.short > 0 and in_place:
                score(a, work, offsets, queries, start, stop, True)
            else:
                score(a, work, offsets, queries, start, stop, False)
            for i in range(count):
                row = first_row + top + i
                scores, partial = work + a.at.scores + i * BLOCK, work + a.at.partials + i * a.partial_size
                position = _position(a, sequence, row) - origin
                soften(a, scores, start, stop, position, length - 1 - origin, head * a.group + row % a.group, partial)
            if a.short > 0 and in_place:
                weigh(a, work, offsets, start, stop, True)
            else:
                weigh(a, work, offsets, start, stop, False)
            if saved >= 0:
                to = a.split_partials + (saved + (block - first_block) * rows + top) * a.partial_size
                copy(to, work + a.at.partials, count * a.partial_size)
            else:
                for i in range(count):
                    fold(a, work + a.at.totals + (top + i) * a.partial_size, work + a.at.partials + i * a.partial_size)
    if saved < 0:
        for row in range(rows):
            _finish_row(a, work + a.at.totals + row * a.partial_size, sequence, head, first_row + row)


@Kernel
def attend(a: Problem, task: int, scratch: Ptr) -> None:
    """A sequence has a piece of work for each KV head and each run of blocks (if it is split) or chunk of rows."""
    work, per_piece = view(scratch, F32), _blocks_per_piece(a)
    piece, passed, saved = claim(a), 0, 0
    for sequence in range(a.sequences):
        rows = _row_count(a, sequence)
        first_block, blocks = _decode_blocks(a, sequence)
        split = blocks > per_piece
        parts = (blocks + per_piece - 1) // per_piece if split else (rows + a.chunk_rows - 1) // a.chunk_rows
        while piece < passed + parts * a.kv_heads:
            part, head = (piece - passed) // a.kv_heads, (piece - passed) % a.kv_heads
            if split:
                skipped = part * per_piece
                to = saved + (head * blocks + skipped) * rows
                _attend(a, work, sequence, head, 0, rows, first_block + skipped, min(per_piece, blocks - skipped), to)
            else:
                top = (parts - 1 - part) * a.chunk_rows  # the last rows see the most keys, so they start first
                count = min(a.chunk_rows, rows - top)
                start, stop = _visible(a, sequence, top, count)
                _attend(
                    a,
                    work,
                    sequence,
                    head,
                    top,
                    count,
                    start // BLOCK,
                    (stop + BLOCK - 1) // BLOCK - start // BLOCK,
                    -1,
                )
            piece = claim(a)
        passed += parts * a.kv_heads
        saved += a.kv_heads * blocks * rows if split else 0


@Kernel
def fold_splits(a: Problem, task: int, scratch: Ptr) -> None:
    """A task for each KV head."""
    total, per_piece, saved = view(scratch, F32), _blocks_per_piece(a), 0
    for sequence in range(a.sequences):
        rows, blocks = _row_count(a, sequence), _decode_blocks(a, sequence)[1]
        if blocks > per_piece:
            for row in range(rows):
                clear(a, total)
                for block in range(blocks):
                    fold(a, total, a.split_partials + (saved + (task * blocks + block) * rows + row) * a.partial_size)
                _finish_row(a, total, sequence, task, row)
            saved += a.kv_heads * blocks * rows


def _short_tile_rows(k_cache: torch.Tensor, v_cache: torch.Tensor, group: int, tall: int) -> int:
    """The cache can be read in place if a vector of keys is PANEL tokens, and a vector of values PANEL channels."""
    _, _, page_size, value_size = v_cache.shape
    if k_cache.stride(2) != 1 or page_size % PANEL or v_cache.stride(3) != 1 or value_size % PANEL:
        return 0
    return -(-group // -(-group // tall))


def paged_attention(
    q: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    page_table: torch.Tensor,
    query_starts: torch.Tensor,
    kv_lengths: torch.Tensor,
    scale: float,
    causal: bool,
    window: int | None,
    softcap: float | None,
    alibi_slopes: torch.Tensor | None,
    out: torch.Tensor,
    lse: torch.Tensor | None,
) -> None:
    (tokens, heads, key_size), (_, kv_heads, page_size, value_size) = q.shape, v_cache.shape
    sequences, group, threads = page_table.shape[0], heads // kv_heads, settings().threads
    if tokens == 0:
        return
    tall, few_rows = float_tile_rows(settings().target), max(group, _FEW_ROWS)
    padded_keys, padded_values = round_up(key_size, PANEL), round_up(value_size, PANEL)
    partial_size = PANEL + padded_values
    even_rows = tokens * heads // (4 * threads)
    chunk_rows = round_up(max(min(_CHUNK_FLOATS // (key_size + partial_size), even_rows), few_rows), tall)
    areas = (
        (chunk_rows + tall) * padded_keys,
        chunk_rows * partial_size,
        tall * partial_size,
        tall * BLOCK,
        BLOCK * padded_keys,
        BLOCK * padded_values,
        PANEL * padded_keys,
    )
    at = Workspace(0, *itertools.accumulate(areas))

    # A split sequence holds more than one share of the blocks, so fewer than shares / kv_heads are split.
    shares = _SHARES_PER_THREAD * threads if threads > 1 else 1
    split_heads = min(sequences, (shares - 1) // kv_heads) * kv_heads
    blocks = -(-page_table.shape[1] * page_size // BLOCK)
    split_partials = empty((split_heads * blocks * min(few_rows, tokens * group) * partial_size,), torch.float32)

    short = _short_tile_rows(k_cache, v_cache, group, tall)
    behind = min(window or _UNLIMITED, _UNLIMITED) - 1
    problem = Problem(
        heads_of(q),
        pages_of(k_cache),
        pages_of(v_cache),
        heads_of(out),
        rows_of(lse),
        rows_of(page_table),
        query_starts,
        kv_lengths,
        sequences,
        kv_heads,
        group,
        scale,
        behind,
        0 if causal else behind,
        softcap,
        alibi_slopes,
        at,
        partial_size,
        chunk_rows,
        few_rows,
        shares,
        split_partials,
        tall,
        short,
        2 if 0 < 2 * short <= tall and value_size % (2 * PANEL) == 0 else 1,
    )
    attend.launch(threads, problem, 4 * at.end)
    if split_heads:
        fold_splits.launch(kv_heads, problem, 4 * partial_size)
