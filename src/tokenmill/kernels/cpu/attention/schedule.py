"""Who computes what. Lengths are read from buffers, so threads derive the list of work themselves and claim from it."""

from typing import Any

from ....formats import PANEL
from ..codec import fetch_elements
from ..jit import Kernel, claim
from ..paging import Heads, head_at
from ..rows import row_at
from ..simd import F32, I64, Ptr, copy, divide, inline, load_part, local, prefetch, routine, store_part, view
from .block import adjust, clear, finish, fold, score, soften, weigh
from .problem import BLOCK, PANELS, Problem, Tile
from .staging import locate, stage

_ROWS_TO_FOLD = 8
_TOKENS_AHEAD = 4  # a head's queries are too far apart for the processor to foresee
_BLOCKS_AHEAD = 4


@inline
def _row_count(a: Problem, sequence: int) -> int:
    return (a.query_starts[sequence + 1] - a.query_starts[sequence]) * a.group  # type: ignore[no-any-return]


@inline
def _position(a: Problem, sequence: int, row: int) -> int:
    """The queries are the last tokens of their sequence."""
    length = a.kv_lengths[sequence] if a.later is None else a.kv_lengths[sequence] + a.later[sequence]
    return length - (a.query_starts[sequence + 1] - a.query_starts[sequence]) + divide(row, a.group)[0]  # type: ignore[no-any-return]


@inline
def _first_key(a: Problem, sequence: int, position: int) -> int:
    start = max(position - a.behind, 0)
    absolute = position if a.earlier is None else position + a.earlier[sequence]
    return start if a.period is None else max(start, position - absolute % a.period)


@inline
def _visible(a: Problem, sequence: int, first_row: int, rows: int) -> tuple[int, int]:
    """The range of keys that any of these rows sees."""
    start = _first_key(a, sequence, _position(a, sequence, first_row))
    return start, max(min(_position(a, sequence, first_row + rows - 1) + a.beyond + 1, a.kv_lengths[sequence]), start)


@inline
def _blocks(a: Problem, sequence: int, first_row: int, rows: int) -> tuple[int, int]:
    """(first block, number of blocks) that these rows read."""
    start, stop = _visible(a, sequence, first_row, rows)
    return start // BLOCK, (stop + BLOCK - 1) // BLOCK - start // BLOCK if start < stop else 0


@inline
def _decode_blocks(a: Problem, sequence: int) -> tuple[int, int]:
    """The blocks of a decoding sequence; none for any other."""
    rows = _row_count(a, sequence)
    if rows == 0 or rows > a.few_rows:
        return 0, 0
    return _blocks(a, sequence, 0, rows)


@inline
def _blocks_per_piece(a: Problem) -> int:
    """A decoding sequence with more blocks than this is split."""
    total = 0
    for sequence in range(a.sequences):
        total += _decode_blocks(a, sequence)[1] * a.kv_heads
    return max((total + a.shares - 1) // a.shares, 1)


@inline
def _load_head(a: Problem, to: Ptr, q: Heads, token: int, head: int) -> None:
    for i in range(0, q.size, PANEL):
        prefetch(head_at(q, token + _TOKENS_AHEAD, head) + i)
        x = load_part(head_at(q, token, head) + i, PANEL, q.size - i)
        store_part(to + i, x if a.paired else x * a.scale, q.size - i)


@inline
def _load_queries(a: Problem, work: Ptr, sequence: int, kv_head: int, first_row: int, rows: int, height: int) -> None:
    """The last tile is filled up with repeats of the last row."""
    for index in range((rows + height - 1) // height * height):
        row = first_row + min(index, rows - 1)
        to = work + a.at.queries + index * a.depth
        token = a.query_starts[sequence] + row // a.group
        head = kv_head * a.group + row % a.group
        _load_head(a, to, a.q, token, head)
        if a.q_tail is not None:
            _load_head(a, to + a.q.size, a.q_tail, token, head)


@inline
def _terms(a: Problem, sequence: int, kv_head: int, row: int, origin: int) -> tuple[Any, Any]:
    """Where a row's slope is, and its bias for the block at `origin`."""
    head = kv_head * a.group + row % a.group
    bias = a.bias
    slope = None if a.slopes is None else row_at(a.slopes, sequence) + head
    if bias is None:
        return slope, None
    at = sequence * bias.sequence_stride + head * bias.head_stride + row // a.group * bias.query_stride
    return slope, bias.data + at + origin


@inline
def _finish_row(a: Problem, total: Ptr, sequence: int, head: int, row: int) -> None:
    finish(a, total, a.query_starts[sequence] + row // a.group, head * a.group + row % a.group)


@routine
def _attend(
    a: Problem,
    tile: Tile,
    work: Ptr,
    sequence: int,
    head: int,
    chunk: tuple[int, int],
    run: tuple[int, int],
    saved: int,
) -> None:
    """Takes a chunk of rows over a run of blocks, each given as (first, count).

    If `saved` is not negative, the partials go there instead of being folded.
    """
    first_row, rows = chunk
    first_block, blocks = run
    table = row_at(a.page_table, sequence)
    length = a.kv_lengths[sequence]
    offsets = local(I64, 3 * PANELS)
    skipped = 0 if a.kv_starts is None else a.kv_starts[sequence]
    _load_queries(a, work, sequence, head, first_row, rows, tile.rows)
    for row in range(rows):
        clear(a, work + a.at.totals + row * a.partial_size)
    low, high = _visible(a, sequence, first_row, rows)
    for block in range(first_block, first_block + blocks):
        origin = block * BLOCK
        if tile.in_place:
            locate(a, offsets, table, head, origin, length)
        else:
            stage(a, work, table, head, skipped + origin, max(low - origin, 0), high - origin)
        for top in range(0, rows, tile.rows):
            count = min(tile.rows, rows - top)
            start, stop = _visible(a, sequence, first_row + top, count)
            start = max(start - origin, 0)
            stop = min(stop - origin, BLOCK)
            if start >= stop:
                start = 0
                stop = 0
            score(a, tile, work, offsets, work + a.at.queries + top * a.depth, start, stop)
            for i in range(count):
                row = first_row + top + i
                scores = work + a.at.scores + i * BLOCK
                partial = work + a.at.partials + i * a.partial_size
                position = _position(a, sequence, row)
                if a.softcap is not None or a.slopes is not None or a.bias is not None:
                    adjust(a, scores, start, stop, position - origin, _terms(a, sequence, head, row, origin))
                first = _first_key(a, sequence, position)
                last = min(position + a.beyond, length - 1)
                soften(scores, stop, first - origin, last - origin, partial)
            weigh(a, tile, work, offsets, start, stop)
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
    work = view(scratch, F32)
    per_piece = _blocks_per_piece(a)
    piece = claim(a)
    passed = 0
    saved = 0
    for sequence in range(a.sequences):
        rows = _row_count(a, sequence)
        first_block, blocks = _decode_blocks(a, sequence)
        split = blocks > per_piece
        parts = (blocks + per_piece - 1) // per_piece if split else (rows + a.chunk_rows - 1) // a.chunk_rows
        while piece < passed + parts * a.kv_heads:
            part = (piece - passed) // a.kv_heads
            head = (piece - passed) % a.kv_heads
            if rows <= a.few_rows:
                skipped = part * per_piece
                to = saved + (head * blocks + skipped) * rows if split else -1
                run = first_block + skipped, min(per_piece, blocks - skipped)
                _attend(a, a.short, work, sequence, head, (0, rows), run, to)
            else:
                top = (parts - 1 - part) * a.chunk_rows  # the last rows see the most keys, so they start first
                count = min(a.chunk_rows, rows - top)
                _attend(a, a.tall, work, sequence, head, (top, count), _blocks(a, sequence, top, count), -1)
            piece = claim(a)
        passed += parts * a.kv_heads
        saved += a.kv_heads * blocks * rows if split else 0


@Kernel
def fold_splits(a: Problem, task: int, scratch: Ptr) -> None:
    """A piece of work is a run of rows of one KV head of a split sequence."""
    total = view(scratch, F32)
    per_piece = _blocks_per_piece(a)
    piece = claim(a)
    passed = 0
    saved = 0
    for sequence in range(a.sequences):
        rows = _row_count(a, sequence)
        blocks = _decode_blocks(a, sequence)[1]
        if blocks > per_piece:
            parts = (rows + _ROWS_TO_FOLD - 1) // _ROWS_TO_FOLD
            while piece < passed + parts * a.kv_heads:
                head = (piece - passed) // parts
                top = (piece - passed) % parts * _ROWS_TO_FOLD
                for row in range(top, min(top + _ROWS_TO_FOLD, rows)):
                    clear(a, total)
                    for block in range(head * blocks, (head + 1) * blocks):
                        partial = a.split_partials + (saved + block * rows + row) * a.partial_size
                        fetch_elements(partial + _BLOCKS_AHEAD * rows * a.partial_size, a.partial_size)
                        fold(a, total, partial)
                    _finish_row(a, total, sequence, head, row)
                piece = claim(a)
            passed += parts * a.kv_heads
            saved += a.kv_heads * blocks * rows
