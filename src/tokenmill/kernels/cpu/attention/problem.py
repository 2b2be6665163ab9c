"""The arguments of the attention kernels, and the layout of a thread's scratch memory."""

from typing import NamedTuple

from ....formats import PANEL
from ..paging import Heads, Pages
from ..rows import Rows
from ..simd import Buffer, Const

BLOCK = 128  # keys. Changing it changes the rounding of every result
PANELS = BLOCK // PANEL
VALUE_PANEL = (BLOCK + 1) * PANEL  # staged values; the spare line keeps the panels out of each other's cache sets

# A partial is a row of floats: a header of one vector, then the weighted sum of values.
PEAK = 0
WEIGHT = 1
VALUES = PANEL

# Three tables of an offset for each panel of a block, relative to the keys' and the values' base address.
KEYS_AT = 0
NEXT_KEYS_AT = PANELS
VALUES_AT = 2 * PANELS


class Workspace(NamedTuple):
    """Offsets of the float32 areas in scratch memory."""

    queries: int  # [rows, key size], scaled
    totals: int  # a partial for each row: the blocks so far
    partials: int  # a partial for each row of a tile: the current block
    scores: int  # [tile rows, BLOCK]
    keys: int  # a staged block: [PANELS, key size, PANEL]
    values: int  # a staged block: [value size / PANEL, VALUE_PANEL]
    staging: int  # [PANEL, key size]
    end: int


class Tile(NamedTuple):
    """The shape of the sums that stay in registers."""

    rows: Const
    panels: Const  # side by side. More of them keep more sums in flight, and draw on more streams of memory
    in_place: bool  # reads the cache itself, and not a staged block


class Bias(NamedTuple):
    """[sequences, heads, queries, keys], where a stride of 0 shares it."""

    data: Buffer
    sequence_stride: int
    head_stride: int
    query_stride: int


class Problem(NamedTuple):
    """A *row* is one query head of one token. The rows of a KV head are numbered token by token."""

    q: Heads
    k: Pages
    q_tail: Heads | None  # further channels of the queries and the keys
    k_tail: Pages | None
    depth: int  # channels of both parts
    paired: bool  # each float32 "channel" of the queries and keys holds two bfloat16, for `dot_pairs`
    v: Pages
    out: Heads
    lse: Rows | None
    page_table: Rows
    query_starts: Buffer
    kv_lengths: Buffer
    kv_starts: Buffer | None
    later: Buffer | None
    earlier: Buffer | None
    sequences: int
    kv_heads: int
    group: int  # query heads to a KV head
    scale: float
    softcap: float | None
    slopes: Rows | None
    bias: Bias | None
    behind: int  # a query sees this many keys before its own position
    beyond: int  # and this many after it
    period: int | None  # but none before the last multiple of this position
    at: Workspace
    partial_size: int
    chunk_rows: int  # rows that share one staging of each block
    few_rows: int  # a sequence with no more rows than this is decoding: it takes short tiles, and may be split
    shares: int  # how many pieces the decoding work is cut into
    split_partials: Buffer
    tall: Tile
    short: Tile
