"""Which keys a query row sees, and the rows' way into a thread's scratch memory and out of it.

A row that is loaded takes a *slot*: its query, its accumulator and its description.
"""

from typing import Any

from ....formats import PANEL
from ..paging import Heads, head_at
from ..rows import row_at
from ..simd import I64, Ptr, copy, divide, inline, load_part, prefetch, routine, store_part, view
from .block import reset_partial, write_output
from .problem import DESCRIPTION, END_KEY, FIRST_KEY, HEAD, KV_BLOCK, POSITION, SEQUENCE, TOKEN, AttentionArgs

_PREFETCH_TOKENS = 4  # a head's queries are too far apart for the processor to foresee


@inline
def row_count(a: AttentionArgs, sequence: int) -> int:
    return (a.query_starts[sequence + 1] - a.query_starts[sequence]) * a.gqa_ratio  # type: ignore[no-any-return]


@inline
def _position(a: AttentionArgs, sequence: int, row: int) -> int:
    """Returns the position of a row's token. The queries are the last tokens of their sequence."""
    length = a.kv_lengths[sequence] if a.keys_after is None else a.kv_lengths[sequence] + a.keys_after[sequence]
    return length - (a.query_starts[sequence + 1] - a.query_starts[sequence]) + divide(row, a.gqa_ratio)[0]  # type: ignore[no-any-return]


@routine
def keys_of(a: AttentionArgs, sequence: int, row: int) -> tuple[int, int]:
    """Returns the start and the end of the keys inside a row's sliding window and attention chunk."""
    position = _position(a, sequence, row)
    start = max(position - a.window_left, 0)
    if a.attention_chunk is not None:
        absolute = position if a.keys_before is None else position + a.keys_before[sequence]
        start = max(start, position - absolute % a.attention_chunk)
    return start, min(position + a.window_right + 1, a.kv_lengths[sequence])


@inline
def blocks_of(a: AttentionArgs, sequence: int, first_row: int, rows: int) -> tuple[int, int]:
    """Returns the first block of keys that these rows read, and the number of blocks."""
    start = keys_of(a, sequence, first_row)[0]
    stop = keys_of(a, sequence, first_row + rows - 1)[1]
    return start // KV_BLOCK, (stop + KV_BLOCK - 1) // KV_BLOCK - start // KV_BLOCK if start < stop else 0


@routine
def decode_blocks(a: AttentionArgs, sequence: int) -> tuple[int, int]:
    """Returns `blocks_of` a decoding sequence, and no blocks for any other."""
    rows = row_count(a, sequence)
    if rows == 0 or rows > a.max_decode_rows:
        return 0, 0
    return blocks_of(a, sequence, 0, rows)


@inline
def description_in(a: AttentionArgs, work: Ptr, slot: int) -> Ptr:
    return view(work + a.layout.descriptions, I64) + slot * DESCRIPTION


@inline
def accumulator_in(a: AttentionArgs, work: Ptr, slot: int) -> Ptr:
    return work + a.layout.accumulators + slot * a.partial_size


@inline
def query_in(a: AttentionArgs, work: Ptr, slot: int) -> Ptr:
    return work + a.layout.queries + slot * a.qk_dim


@inline
def _load_head(a: AttentionArgs, to: Ptr, q: Heads, token: int, head: int) -> None:
    for i in range(0, q.head_dim, PANEL):
        prefetch(head_at(q, token + _PREFETCH_TOKENS, head) + i)
        x = load_part(head_at(q, token, head) + i, PANEL, q.head_dim - i)
        store_part(to + i, x if a.paired else x * a.scale, q.head_dim - i)


@inline
def token_and_head(a: AttentionArgs, sequence: int, kv_head: int, row: int) -> tuple[int, int]:
    token, head = divide(row, a.gqa_ratio)
    return a.query_starts[sequence] + token, kv_head * a.gqa_ratio + head


@routine
def load_rows(a: AttentionArgs, work: Ptr, slot: int, sequence: int, kv_head: int, first_row: int, rows: int) -> None:
    """Loads rows of a sequence into the slots from `slot` on."""
    for i in range(rows):
        token, head = token_and_head(a, sequence, kv_head, first_row + i)
        start, end = keys_of(a, sequence, first_row + i)
        row = description_in(a, work, slot + i)
        row[SEQUENCE] = sequence
        row[TOKEN] = token
        row[HEAD] = head
        row[POSITION] = _position(a, sequence, first_row + i)
        row[FIRST_KEY] = start
        row[END_KEY] = end
        _load_head(a, query_in(a, work, slot + i), a.q, token, head)
        if a.q_tail is not None:
            _load_head(a, query_in(a, work, slot + i) + a.q.head_dim, a.q_tail, token, head)
        reset_partial(a, accumulator_in(a, work, slot + i))


@inline
def pad_queries(a: AttentionArgs, work: Ptr, rows: int, end: int) -> None:
    """Repeats the last query up to slot `end`. A tile computes all its rows, and leftovers could be subnormal."""
    for slot in range(rows, end):
        copy(query_in(a, work, slot), query_in(a, work, rows - 1), a.qk_dim)


@routine
def finish_rows(a: AttentionArgs, work: Ptr, rows: int) -> None:
    """Writes the output of the first slots."""
    for slot in range(rows):
        row = description_in(a, work, slot)
        write_output(a, accumulator_in(a, work, slot), row[TOKEN], row[HEAD])


@inline
def bias_terms(a: AttentionArgs, row: Ptr, block_start: int) -> tuple[Any, Any]:
    """Returns pointers to a row's ALiBi slope and to its bias for the block at `block_start`, or None for either."""
    bias = a.bias
    slope = None if a.alibi_slopes is None else row_at(a.alibi_slopes, row[SEQUENCE]) + row[HEAD]
    if bias is None:
        return slope, None
    query = row[TOKEN] - a.query_starts[row[SEQUENCE]]
    at = row[SEQUENCE] * bias.sequence_stride + row[HEAD] * bias.head_stride + query * bias.query_stride
    return slope, bias.data + at + block_start
