"""The layout of the float32 record in which one token of one head is staged.

It is a header, four rows of the key size, and the values. Rows are padded with zeros, and outputs replace the values.
"""

import functools
from typing import NamedTuple

from ..rows import WIDTH
from ..simd import Const, Target

BLOCK = 32  # tokens that are staged together; a multiple of every chunk

_LONGEST_CHUNK = 8
BETA = 0
KEY_WEIGHTS = WIDTH  # how much of each earlier write of its chunk this token's key recalls
QUERY_WEIGHTS = KEY_WEIGHTS + _LONGEST_CHUNK  # the same for its query, and its own write too
QUERY = 3 * WIDTH  # an odd number of cache lines, so that records spread over all sets of the cache


class Records(NamedTuple):
    delta: bool  # a token writes beta * (value - what its key recalls), and not its value
    lanes: Const  # columns in a tile of the state
    chunk: Const  # tokens in a chunk: a row of the tile for each takes half of the registers
    key_dim: int
    key: int  # this and the next three are offsets
    decay: int
    probe: int  # the key times the decay, which recalls from the state as it was before that decay
    values: int
    stride: int  # from one token's record to the next


def tile_lanes(target: Target) -> int:
    return max(2 * target.lanes, WIDTH)


@functools.lru_cache(maxsize=64)
def records_for(target: Target, delta: bool, key_dim: int, columns: int) -> Records:
    lanes = tile_lanes(target)
    row = -(-key_dim // WIDTH) * WIDTH
    chunk = min(target.registers * target.lanes // (2 * lanes), _LONGEST_CHUNK)
    key, decay, probe, values = (QUERY + rows * row for rows in (1, 2, 3, 4))
    return Records(
        delta=delta,
        lanes=lanes,
        chunk=chunk,
        key_dim=key_dim,
        key=key,
        decay=decay,
        probe=probe,
        values=values,
        stride=values + columns,
    )
