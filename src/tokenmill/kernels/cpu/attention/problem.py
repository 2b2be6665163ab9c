"""The arguments of the attention kernels, and the layout of a thread's scratch memory."""

from typing import NamedTuple

from ....formats import PANEL
from ..paging import Heads, Pages
from ..rows import Rows
from ..simd import Buffer, Const

BLOCK = 128  # keys. Changing it changes the rounding of every result
PANELS = BLOCK // PANEL

# A partial is a row of floats: a header of one vector, then the weighted sum of values.
PEAK, WEIGHT, VALUES = 0, 1, PANEL

# Three tables of an offset for each panel of a block, relative to the keys' and the values' base address.
KEYS_AT, NEXT_KEYS_AT, VALUES_AT = 0, PANELS, 2 * PANELS


class Workspace(NamedTuple):
    """Offsets of the float32 areas in scratch memory."""

    queries: int  # [rows, key size], scaled
    totals: int  # a partial for each row: the blocks so far
    partials: int  # a partial for each row of a tile: the current block
    scores: int  # [tile rows, BLOCK]
    keys: int  # a staged block: [PANELS, key size, PANEL]
    values: int  # a staged block: [value size / PANEL, BLOCK, PANEL]
    staging: int  # [PANEL, key or value size]
    end: int


class Problem(NamedTuple):
    """A *row* is one query head of one token. The rows of a KV head are numbered token by token."""

    q: Heads
    k: Pages
    v: Pages
    out: Heads
    lse: Rows | None
    page_table: Rows
    query_starts: Buffer
    kv_lengths: Buffer
    sequences: int
    kv_heads: int
    group: int  # query heads to a KV head
    scale: float
    behind: int  # a query sees this many keys before its own position
    beyond: int  # and this many after it
    softcap: float | None
    slopes: Buffer | None
    at: Workspace
    partial_size: int
    chunk_rows: int  # rows that share one staging of each block
    few_rows: int  # a sequence with no more rows than this is decoding: it may be split, and read in place
    shares: int  # how many pieces the decoding work is cut into
    split_partials: Buffer
    tall: Const  # rows of a tile over a staged block
    short: Const  # rows of a tile that reads the cache in place; 0 if its layout does not allow that
    abreast: Const  # panels in such a tile. Two keep more sums in flight, and draw on two streams of memory
