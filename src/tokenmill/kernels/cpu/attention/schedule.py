"""Divides attention among threads: prefill by chunks of query rows, and decode by runs of keys (flash decoding).

Lengths are read from buffers, so each thread derives the list of work itself and claims pieces from it.
"""

from typing import Any

from ....formats import PANEL
from ..codec import prefetch_elements
from ..jit import Kernel, claim
from ..paging import Heads, head_at
from ..rows import row_at
from ..simd import F32, I64, Ptr, copy, divide, inline, load_part, local, prefetch, routine, store_part, view
from .block import block_softmax, merge_partial, pv_partials, qk_scores, reset_partial, softcap_and_bias, write_output
from .problem import KV_BLOCK, PANELS, AttentionArgs, Tile
from .staging import locate_block, stage_block

_ROWS_PER_MERGE = 8
_PREFETCH_TOKENS = 4  # a head's queries are too far apart for the processor to foresee
_PREFETCH_BLOCKS = 4


@inline
def _row_count(a: AttentionArgs, sequence: int) -> int:
    return (a.query_starts[sequence + 1] - a.query_starts[sequence]) * a.gqa_ratio  # type: ignore[no-any-return]


@inline
def _position(a: AttentionArgs, sequence: int, row: int) -> int:
    """Returns the position of a row's token. The queries are the last tokens of their sequence."""
    length = a.kv_lengths[sequence] if a.keys_after is None else a.kv_lengths[sequence] + a.keys_after[sequence]
    return length - (a.query_starts[sequence + 1] - a.query_starts[sequence]) + divide(row, a.gqa_ratio)[0]  # type: ignore[no-any-return]


@inline
def _first_key(a: AttentionArgs, sequence: int, position: int) -> int:
    """Returns the first key inside the sliding window and the attention chunk of the query at `position`."""
    start = max(position - a.window_left, 0)
    absolute = position if a.keys_before is None else position + a.keys_before[sequence]
    return start if a.attention_chunk is None else max(start, position - absolute % a.attention_chunk)


@inline
def _visible_keys(a: AttentionArgs, sequence: int, first_row: int, rows: int) -> tuple[int, int]:
    """Returns the start and the end of the keys that any of these rows sees."""
    start = _first_key(a, sequence, _position(a, sequence, first_row))
    end = min(_position(a, sequence, first_row + rows - 1) + a.window_right + 1, a.kv_lengths[sequence])
    return start, max(end, start)


@inline
def _blocks(a: AttentionArgs, sequence: int, first_row: int, rows: int) -> tuple[int, int]:
    """Returns the first block of keys that these rows read, and the number of blocks."""
    start, stop = _visible_keys(a, sequence, first_row, rows)
    return start // KV_BLOCK, (stop + KV_BLOCK - 1) // KV_BLOCK - start // KV_BLOCK if start < stop else 0


@inline
def _decode_blocks(a: AttentionArgs, sequence: int) -> tuple[int, int]:
    """Returns `_blocks` of a decoding sequence, and no blocks for any other."""
    rows = _row_count(a, sequence)
    if rows == 0 or rows > a.max_decode_rows:
        return 0, 0
    return _blocks(a, sequence, 0, rows)


@inline
def _blocks_per_piece(a: AttentionArgs) -> int:
    """Returns the split-K size in blocks. A decoding sequence with more blocks than this is split."""
    total = 0
    for sequence in range(a.sequences):
        total += _decode_blocks(a, sequence)[1] * a.kv_heads
    return max((total + a.target_pieces - 1) // a.target_pieces, 1)


@inline
def _load_head(a: AttentionArgs, to: Ptr, q: Heads, token: int, head: int) -> None:
    for i in range(0, q.head_dim, PANEL):
        prefetch(head_at(q, token + _PREFETCH_TOKENS, head) + i)
        x = load_part(head_at(q, token, head) + i, PANEL, q.head_dim - i)
        store_part(to + i, x if a.paired else x * a.scale, q.head_dim - i)


@inline
def _load_queries(
    a: AttentionArgs, work: Ptr, sequence: int, kv_head: int, first_row: int, rows: int, height: int
) -> None:
    """Copies query rows into scratch memory, and pads the last tile with repeats of the last row."""
    for index in range((rows + height - 1) // height * height):
        row = first_row + min(index, rows - 1)
        to = work + a.layout.queries + index * a.qk_dim
        token = a.query_starts[sequence] + row // a.gqa_ratio
        head = kv_head * a.gqa_ratio + row % a.gqa_ratio
        _load_head(a, to, a.q, token, head)
        if a.q_tail is not None:
            _load_head(a, to + a.q.head_dim, a.q_tail, token, head)


@inline
def _bias_terms(a: AttentionArgs, sequence: int, kv_head: int, row: int, block_start: int) -> tuple[Any, Any]:
    """Returns pointers to a row's ALiBi slope and to its bias for the block at `block_start`, or None for either."""
    head = kv_head * a.gqa_ratio + row % a.gqa_ratio
    bias = a.bias
    slope = None if a.alibi_slopes is None else row_at(a.alibi_slopes, sequence) + head
    if bias is None:
        return slope, None
    at = sequence * bias.sequence_stride + head * bias.head_stride + row // a.gqa_ratio * bias.query_stride
    return slope, bias.data + at + block_start


@inline
def _finish_row(a: AttentionArgs, accumulator: Ptr, sequence: int, kv_head: int, row: int) -> None:
    token = a.query_starts[sequence] + row // a.gqa_ratio
    head = kv_head * a.gqa_ratio + row % a.gqa_ratio
    write_output(a, accumulator, token, head)


@routine
def _attend(
    a: AttentionArgs,
    tile: Tile,
    work: Ptr,
    sequence: int,
    kv_head: int,
    chunk: tuple[int, int],
    run: tuple[int, int],
    split_offset: int,
) -> None:
    """Runs the online softmax of a chunk of rows over a run of blocks, each given as (first, count).

    If `split_offset` is not negative, the partials are saved there for `merge_splits` instead of being merged.
    """
    first_row, rows = chunk
    first_block, blocks = run
    table = row_at(a.page_table, sequence)
    length = a.kv_lengths[sequence]
    offsets = local(I64, 3 * PANELS)
    skipped = 0 if a.kv_starts is None else a.kv_starts[sequence]
    _load_queries(a, work, sequence, kv_head, first_row, rows, tile.rows)
    for row in range(rows):
        reset_partial(a, work + a.layout.accumulators + row * a.partial_size)
    first_visible, visible_end = _visible_keys(a, sequence, first_row, rows)
    for block in range(first_block, first_block + blocks):
        block_start = block * KV_BLOCK
        if tile.in_place:
            locate_block(a, offsets, table, kv_head, block_start, length)
        else:
            stored_at = skipped + block_start
            first_staged = max(first_visible - block_start, 0)
            stage_block(a, work, table, kv_head, stored_at, first_staged, visible_end - block_start)
        for top in range(0, rows, tile.rows):
            count = min(tile.rows, rows - top)
            start, stop = _visible_keys(a, sequence, first_row + top, count)
            start = max(start - block_start, 0)
            stop = min(stop - block_start, KV_BLOCK)
            if start >= stop:
                start = 0
                stop = 0
            qk_scores(a, tile, work, offsets, work + a.layout.queries + top * a.qk_dim, start, stop)
            for i in range(count):
                row = first_row + top + i
                scores = work + a.layout.scores + i * KV_BLOCK
                partial = work + a.layout.partials + i * a.partial_size
                position = _position(a, sequence, row)
                if a.softcap is not None or a.alibi_slopes is not None or a.bias is not None:
                    position_in_block = position - block_start
                    terms = _bias_terms(a, sequence, kv_head, row, block_start)
                    softcap_and_bias(a, scores, start, stop, position_in_block, terms)
                first = _first_key(a, sequence, position)
                last = min(position + a.window_right, length - 1)
                block_softmax(scores, stop, first - block_start, last - block_start, partial)
            pv_partials(a, tile, work, offsets, start, stop)
            if split_offset >= 0:
                to = a.split_partials + (split_offset + (block - first_block) * rows + top) * a.partial_size
                copy(to, work + a.layout.partials, count * a.partial_size)
            else:
                for i in range(count):
                    accumulator = work + a.layout.accumulators + (top + i) * a.partial_size
                    merge_partial(a, accumulator, work + a.layout.partials + i * a.partial_size)
    if split_offset < 0:
        for row in range(rows):
            _finish_row(a, work + a.layout.accumulators + row * a.partial_size, sequence, kv_head, first_row + row)


@Kernel
def attend(a: AttentionArgs, task: int, scratch: Ptr) -> None:
    """Claims and runs pieces: one for each KV head and each chunk of rows or, in a split sequence, run of blocks."""
    work = view(scratch, F32)
    per_piece = _blocks_per_piece(a)
    piece = claim(a)
    pieces_before = 0
    split_offset = 0
    for sequence in range(a.sequences):
        rows = _row_count(a, sequence)
        first_block, blocks = _decode_blocks(a, sequence)
        split = blocks > per_piece
        parts = (blocks + per_piece - 1) // per_piece if split else (rows + a.chunk_rows - 1) // a.chunk_rows
        while piece < pieces_before + parts * a.kv_heads:
            part = (piece - pieces_before) // a.kv_heads
            kv_head = (piece - pieces_before) % a.kv_heads
            if rows <= a.max_decode_rows:
                skipped = part * per_piece
                to = split_offset + (kv_head * blocks + skipped) * rows if split else -1
                run = first_block + skipped, min(per_piece, blocks - skipped)
                _attend(a, a.decode_tile, work, sequence, kv_head, (0, rows), run, to)
            else:
                top = (parts - 1 - part) * a.chunk_rows  # the last rows see the most keys, so they start first
                count = min(a.chunk_rows, rows - top)
                _attend(a, a.prefill_tile, work, sequence, kv_head, (top, count), _blocks(a, sequence, top, count), -1)
            piece = claim(a)
        pieces_before += parts * a.kv_heads
        split_offset += a.kv_heads * blocks * rows if split else 0


@Kernel
def merge_splits(a: AttentionArgs, task: int, scratch: Ptr) -> None:
    """Merges the saved partials of split sequences in order of position: the reduction of flash decoding."""
    accumulator = view(scratch, F32)
    per_piece = _blocks_per_piece(a)
    piece = claim(a)
    pieces_before = 0
    split_offset = 0
    for sequence in range(a.sequences):
        rows = _row_count(a, sequence)
        blocks = _decode_blocks(a, sequence)[1]
        if blocks > per_piece:
            parts = (rows + _ROWS_PER_MERGE - 1) // _ROWS_PER_MERGE
            while piece < pieces_before + parts * a.kv_heads:
                kv_head = (piece - pieces_before) // parts
                top = (piece - pieces_before) % parts * _ROWS_PER_MERGE
                for row in range(top, min(top + _ROWS_PER_MERGE, rows)):
                    reset_partial(a, accumulator)
                    for block in range(kv_head * blocks, (kv_head + 1) * blocks):
                        partial = a.split_partials + (split_offset + block * rows + row) * a.partial_size
                        prefetch_elements(partial + _PREFETCH_BLOCKS * rows * a.partial_size, a.partial_size)
                        merge_partial(a, accumulator, partial)
                    _finish_row(a, accumulator, sequence, kv_head, row)
                piece = claim(a)
            pieces_before += parts * a.kv_heads
            split_offset += a.kv_heads * blocks * rows
