"""The recurrent form, which takes a token at a time (as `fused_recurrent` does in flash-linear-attention).

Nothing but the float32 state passes from one token to the next, and every sum runs down its rows in order. So the bits
do not depend on where a sequence is cut, on the tile, or on where the state lies.
"""

from ..simd import F32, Ptr, Vec, fma, full, inline, load, prefetch, routine, store
from .layout import BETA, QUERY, Records


@inline
def _recall(r: Records, record: Ptr, tile: Ptr, stride: int) -> Vec:
    total = full(0, F32, r.lanes)
    for i in range(r.key_dim):
        total = fma(load(record + r.probe + i, 1), load(tile + i * stride, r.lanes), total)
    return total


@routine
def advance_tokens(
    r: Records, records: Ptr, count: int, column: int, before: Ptr, after: Ptr, stride: int, ahead: Ptr | None
) -> None:
    """Takes a tile of the state through `count` tokens, at least one, and prefetches as much memory from `ahead`.

    A token makes one pass over the tile, in which the next one's key also recalls from it.
    """
    recalled = _recall(r, records, before, stride) if r.delta else full(0, F32, r.lanes)
    source = before
    for t in range(count):
        record = records + t * r.stride
        following = records + min(t + 1, count - 1) * r.stride
        written = load(record + r.values + column, r.lanes)
        if r.delta:
            written = (written - recalled) * load(record + BETA, 1)
        output = full(0, F32, r.lanes)
        recalled = full(0, F32, r.lanes)
        for i in range(r.key_dim):
            if ahead is not None:
                prefetch(ahead + i * r.lanes, r.lanes)
            kept = load(source + i * stride, r.lanes) * load(record + r.decay + i, 1)
            row = fma(load(record + r.key + i, 1), written, kept)
            store(after + i * stride, row)
            output = fma(load(record + QUERY + i, 1), row, output)
            if r.delta:
                recalled = fma(load(following + r.probe + i, 1), row, recalled)
        store(record + r.values + column, output)
        source = after
