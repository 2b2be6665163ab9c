"""The arguments of the attention kernels, and the layout of a thread's scratch memory."""

from typing import NamedTuple

from ....formats import PANEL
from ..paging import Heads, Pages
from ..rows import Rows
from ..simd import Buffer, Const

KV_BLOCK = 128  # keys. Changing it changes the rounding of every result
PANELS = KV_BLOCK // PANEL
VALUE_PANEL = (KV_BLOCK + 1) * PANEL  # staged values; the spare line keeps the panels out of each other's cache sets

# A partial is a row of floats: one vector with the softmax's maximum and sum, then the unnormalised P·V.
ROW_MAX = 0
ROW_SUM = 1
OUTPUT = PANEL

# Tables of an offset for each panel of a block, relative to the base address of the keys, the values or their scales.
KEYS_AT = 0
NEXT_KEYS_AT = PANELS
VALUES_AT = 2 * PANELS
KEY_SCALES_AT = 3 * PANELS
VALUE_SCALES_AT = 4 * PANELS
OFFSETS = 5 * PANELS

# The description of a row in scratch memory, in int64. The row sees the keys from FIRST_KEY to before END_KEY.
SEQUENCE, TOKEN, HEAD, POSITION, FIRST_KEY, END_KEY = range(6)
DESCRIPTION = 8


class Workspace(NamedTuple):
    """The offsets, in floats, of the areas in a thread's scratch memory."""

    queries: int  # [rows, qk_dim], scaled
    descriptions: int  # [rows, DESCRIPTION]
    accumulators: int  # a partial for each row: the blocks so far
    partials: int  # a partial for each row of a tile: the current block
    scores: int  # [tile rows, KV_BLOCK]
    keys: int  # a staged block: [PANELS, qk_dim, PANEL]
    values: int  # a staged block: [value head_dim / PANEL, VALUE_PANEL]
    staging: int  # [PANEL, qk_dim]
    end: int  # the table of cascades follows


class Tile(NamedTuple):
    """The shape of the accumulators that stay in registers (the register tile)."""

    rows: Const
    panels: Const  # side by side. More of them keep more sums in flight, and draw on more streams of memory
    in_place: bool  # reads the cache itself, and not a staged block


class Bias(NamedTuple):
    """An additive bias [sequences, heads, queries, keys], which a stride of 0 broadcasts."""

    data: Buffer
    sequence_stride: int
    head_stride: int
    query_stride: int


class AttentionArgs(NamedTuple):
    """The arguments of both attention kernels.

    A *row* is one query head of one token. The rows of a KV head are numbered token by token, so the heads of a group
    share each load of the keys.
    """

    q: Heads
    k: Pages
    q_tail: Heads | None  # further channels of the queries and the keys: the RoPE part in MLA
    k_tail: Pages | None
    qk_dim: int  # channels of both parts
    paired: bool  # each float32 "channel" of the queries and keys holds two bfloat16, for `dot_pairs`
    v: Pages
    out: Heads
    lse: Rows | None
    page_table: Rows
    query_starts: Buffer
    kv_lengths: Buffer
    kv_starts: Buffer | None
    keys_after: Buffer | None
    keys_before: Buffer | None
    sequences: int
    kv_heads: int
    gqa_ratio: int  # query heads for each KV head (grouped-query attention)
    scale: float
    softcap: float | None
    alibi_slopes: Rows | None
    bias: Bias | None
    sinks: Buffer | None
    window_left: int  # a query sees this many keys before its own position
    window_right: int  # and this many after it
    attention_chunk: int | None  # but none before the last multiple of this position
    layout: Workspace
    partial_size: int
    chunk_rows: int  # rows that share one staging of each block
    max_decode_rows: int  # a sequence with no more rows than this is decoding, and may be split
    threads: int
    target_pieces: int  # how many pieces the decoding work is cut into, for split-K
    split_partials: Buffer
    prefill_tile: Tile
    decode_tile: Tile
    middle_tile: Tile  # for a few tiles of rows, which would not pay for staging: a cascade, or a short chunk
