"""Divides attention among threads: prefill by chunks of query rows, and decode by runs of keys (flash decoding).

Lengths are read from buffers, so each thread derives the list of work itself and claims pieces from it.
"""

from ..codec import prefetch_elements
from ..jit import Kernel, claim
from ..rows import row_at
from ..simd import F32, I64, Ptr, copy, inline, local, routine, view
from .block import (
    block_maximum,
    block_softmax,
    merge_partial,
    pv_partials,
    qk_scores,
    reset_partial,
    softcap_and_bias,
    write_output,
)
from .cascade import ENTRY, FOLLOWS, NEXT_MEMBER, SHARED_BLOCKS, find_cascades
from .problem import END_KEY, FIRST_KEY, KV_BLOCK, OFFSETS, POSITION, SEQUENCE, AttentionArgs, Tile
from .queries import (
    accumulator_in,
    bias_terms,
    blocks_of,
    decode_blocks,
    description_in,
    finish_rows,
    load_rows,
    pad_queries,
    query_in,
    row_count,
    token_and_head,
)
from .staging import locate_block, stage_block

_TILES_TO_STAGE = 8  # fewer tiles convert a block for themselves sooner than it is staged
_ROWS_PER_MERGE = 8
_PREFETCH_BLOCKS = 4


@inline
def _plan(a: AttentionArgs, cascades: Ptr) -> int:
    """Fills `cascades`, and returns the split-K size in blocks. A lone decoding sequence with more is split."""
    total = 0
    for sequence in range(a.sequences):
        total += decode_blocks(a, sequence)[1] * a.kv_heads
    find_cascades(a, cascades, total)
    return max((total + a.target_pieces - 1) // a.target_pieces, 1)


@inline
def _visible_keys(a: AttentionArgs, work: Ptr, slot: int, rows: int, block_start: int) -> tuple[int, int]:
    """Returns the start and the end of the keys that any of these slots sees, counted from `block_start`."""
    start = max(description_in(a, work, slot)[FIRST_KEY] - block_start, 0)
    return start, description_in(a, work, slot + rows - 1)[END_KEY] - block_start


@routine
def _attend(
    a: AttentionArgs, tile: Tile, work: Ptr, kv_head: int, slots: tuple[int, int], run: tuple[int, int], saved_at: int
) -> None:
    """Runs the online softmax of loaded rows over a run of blocks. Slots and blocks are given as (first, count).

    Rows of different sequences must all see the whole run, in the same pages. If `saved_at` is not negative, the
    partials are saved there for `merge_splits` instead of being merged.
    """
    first_slot, rows = slots
    first_block, blocks = run
    sequence = description_in(a, work, first_slot + rows - 1)[SEQUENCE]
    table = row_at(a.page_table, sequence)
    offsets = local(I64, OFFSETS)
    skipped = 0 if a.kv_starts is None else a.kv_starts[sequence]
    for block in range(first_block, first_block + blocks):
        block_start = block * KV_BLOCK
        if tile.in_place:
            locate_block(a, offsets, table, kv_head, block_start, a.kv_lengths[sequence])
        else:
            start, stop = _visible_keys(a, work, first_slot, rows, block_start)
            stage_block(a, work, table, kv_head, skipped + block_start, start, stop)
        for top in range(first_slot, first_slot + rows, tile.rows):
            count = min(tile.rows, first_slot + rows - top)
            start, stop = _visible_keys(a, work, top, count, block_start)
            stop = min(stop, KV_BLOCK)
            if start >= stop:
                start = 0
                stop = 0
            qk_scores(a, tile, work, offsets, query_in(a, work, top), start, stop)
            for i in range(count):
                row = description_in(a, work, top + i)
                scores = work + a.layout.scores + i * KV_BLOCK
                partial = work + a.layout.partials + i * a.partial_size
                if a.softcap is not None or a.alibi_slopes is not None or a.bias is not None:
                    terms = bias_terms(a, row, block_start)
                    softcap_and_bias(a, scores, start, stop, row[POSITION] - block_start, terms)
                block_maximum(scores, row[FIRST_KEY] - block_start, row[END_KEY] - 1 - block_start, partial)
            for i in range(count):  # in a loop of its own, so that no row waits for its maximum
                block_softmax(
                    work + a.layout.scores + i * KV_BLOCK, stop, work + a.layout.partials + i * a.partial_size
                )
            pv_partials(a, tile, work, offsets, start, stop)
            if saved_at >= 0:
                to = a.split_partials + (saved_at + (block - first_block) * rows + top) * a.partial_size
                copy(to, work + a.layout.partials, count * a.partial_size)
            else:
                for i in range(count):
                    merge_partial(a, accumulator_in(a, work, top + i), work + a.layout.partials + i * a.partial_size)


@inline
def _attend_alone(
    a: AttentionArgs,
    tile: Tile,
    work: Ptr,
    sequence: int,
    kv_head: int,
    chunk: tuple[int, int],
    run: tuple[int, int],
    saved_at: int,
) -> None:
    """Runs a chunk of one sequence's rows, given as (first, count), as `_attend` does."""
    first_row, rows = chunk
    load_rows(a, work, 0, sequence, kv_head, first_row, rows)
    pad_queries(a, work, rows, (rows + tile.rows - 1) // tile.rows * tile.rows)
    _attend(a, tile, work, kv_head, (0, rows), run, saved_at)
    if saved_at < 0:
        finish_rows(a, work, rows)


@inline
def _attend_in_cascade(a: AttentionArgs, work: Ptr, cascades: Ptr, leader: int, kv_head: int) -> None:
    """Runs the rows of all members over the blocks that they share, and then each member over its own."""
    shared = cascades[leader * ENTRY + SHARED_BLOCKS]
    rows = 0
    member = leader
    while rows == 0 or member:
        load_rows(a, work, rows, member, kv_head, 0, row_count(a, member))
        rows += row_count(a, member)
        member = cascades[member * ENTRY + NEXT_MEMBER]
    height = a.middle_tile.rows
    pad_queries(a, work, rows, rows + height)
    tall = min((rows + height // 3) // height * height, rows)  # a tall tile that is mostly empty would not pay
    if tall:
        _attend(a, a.middle_tile, work, kv_head, (0, tall), (0, shared), -1)
    if tall < rows:
        _attend(a, a.decode_tile, work, kv_head, (tall, rows - tall), (0, shared), -1)
    slot = 0
    while slot < rows:
        member = description_in(a, work, slot)[SEQUENCE]
        own = shared, decode_blocks(a, member)[1] - shared
        _attend(a, a.decode_tile, work, kv_head, (slot, row_count(a, member)), own, -1)
        slot += row_count(a, member)
    finish_rows(a, work, rows)


@Kernel
def attend(a: AttentionArgs, task: int, scratch: Ptr) -> None:
    """Claims and runs pieces: one for each KV head and each chunk of rows, cascade, or run of a split sequence."""
    work = view(scratch, F32)
    cascades = view(work + a.layout.end, I64)
    per_piece = _plan(a, cascades)
    piece = claim(a)
    pieces_before = 0
    split_offset = 0
    for sequence in range(a.sequences):
        shared = cascades[sequence * ENTRY + SHARED_BLOCKS]
        if shared == FOLLOWS:
            continue
        rows = row_count(a, sequence)
        first_block, blocks = decode_blocks(a, sequence)
        split = blocks > per_piece and shared == 0
        parts = (blocks + per_piece - 1) // per_piece if split else (rows + a.chunk_rows - 1) // a.chunk_rows
        while piece < pieces_before + parts * a.kv_heads:
            part = (piece - pieces_before) // a.kv_heads
            kv_head = (piece - pieces_before) % a.kv_heads
            if shared:
                _attend_in_cascade(a, work, cascades, sequence, kv_head)
            elif rows <= a.max_decode_rows:
                skipped = part * per_piece
                to = split_offset + (kv_head * blocks + skipped) * rows if split else -1
                run = first_block + skipped, min(per_piece, blocks - skipped)
                _attend_alone(a, a.decode_tile, work, sequence, kv_head, (0, rows), run, to)
            else:
                top = (parts - 1 - part) * a.chunk_rows  # the last rows see the most keys, so they start first
                count = min(a.chunk_rows, rows - top)
                run = blocks_of(a, sequence, top, count)
                if count < _TILES_TO_STAGE * a.middle_tile.rows:
                    _attend_alone(a, a.middle_tile, work, sequence, kv_head, (top, count), run, -1)
                else:
                    _attend_alone(a, a.prefill_tile, work, sequence, kv_head, (top, count), run, -1)
            piece = claim(a)
        pieces_before += parts * a.kv_heads
        split_offset += a.kv_heads * blocks * rows if split else 0


@Kernel
def merge_splits(a: AttentionArgs, task: int, scratch: Ptr) -> None:
    """Merges the saved partials of split sequences in order of position: the reduction of flash decoding."""
    accumulator = view(scratch, F32)
    cascades = view(accumulator + a.partial_size, I64)
    per_piece = _plan(a, cascades)
    piece = claim(a)
    pieces_before = 0
    split_offset = 0
    for sequence in range(a.sequences):
        rows = row_count(a, sequence)
        blocks = decode_blocks(a, sequence)[1]
        if blocks > per_piece and cascades[sequence * ENTRY + SHARED_BLOCKS] == 0:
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
                    token, head = token_and_head(a, sequence, kv_head, row)
                    write_output(a, accumulator, token, head)
                piece = claim(a)
            pieces_before += parts * a.kv_heads
            split_offset += a.kv_heads * blocks * rows
