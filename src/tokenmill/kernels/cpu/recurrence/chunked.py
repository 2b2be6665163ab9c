"""The chunkwise form of the recurrence, which decays and stores the state once for a whole chunk of tokens.

With S the state before the chunk, and D(s, t) the product of the decays of tokens s + 1 to t:

    written[t] = beta[t] * (v[t] - k[t] D(-1, t) S - sum over s < t of (k[t] D(s, t) k[s]) written[s])
    out[t] = q[t] D(-1, t) S + sum over s <= t of (q[t] D(s, t) k[s]) written[s]
    S' = D(-1, last) S + sum over s of outer(D(s, last) k[s], written[s])

Each D is formed by multiplying, never as a quotient or from a difference of logarithms, so no decay is too strong.
Chunks are short: the sums over s then cost little, and `written` stays in registers.
"""

from ..rows import WIDTH
from ..simd import (
    F32,
    Ptr,
    Vec,
    fma,
    full,
    inline,
    join_rows,
    load,
    local,
    primitive,
    routine,
    split_rows,
    store,
    sum_lanes,
)
from .layout import BETA, KEY_WEIGHTS, QUERY, QUERY_WEIGHTS, Records


@inline
def _intra_chunk_weights(r: Records, record: Ptr, earlier: Ptr, s: int, own: bool) -> None:
    """Decays the key of token `s` by a later token, unless it is that token's `own`, and stores k·k and q·k."""
    by_key = full(0, F32, WIDTH)
    by_query = full(0, F32, WIDTH)
    for i in range(0, r.key_dim, WIDTH):
        key = load(earlier + r.key + i, WIDTH)
        if not own:
            key *= load(record + r.decay + i, WIDTH)
            store(earlier + r.key + i, key)
            if r.delta:
                by_key = fma(load(record + r.key + i, WIDTH), key, by_key)
        by_query = fma(load(record + QUERY + i, WIDTH), key, by_query)
    store(record + KEY_WEIGHTS + s, sum_lanes(by_key))
    store(record + QUERY_WEIGHTS + s, sum_lanes(by_query))


@routine
def prepare_chunk(r: Records, records: Ptr) -> None:
    """Fills in a chunk's weights. Its decays, queries and probes then count from its start, and its keys to its end."""
    for t in range(r.chunk):
        record = records + t * r.stride
        for s in range(t):
            _intra_chunk_weights(r, record, records + s * r.stride, s, False)
        _intra_chunk_weights(r, record, record, t, True)
        for i in range(0, r.key_dim, WIDTH):
            decay = load(record + r.decay + i, WIDTH)
            if t > 0:
                decay *= load(record - r.stride + r.decay + i, WIDTH)
                store(record + r.decay + i, decay)
            store(record + QUERY + i, load(record + QUERY + i, WIDTH) * decay)
            if r.delta:
                store(record + r.probe + i, load(record + r.key + i, WIDTH) * decay)


@inline
def _times_tile(r: Records, rows: Ptr, tile: Ptr) -> Vec:
    total = full(0, F32, r.lanes, r.chunk)
    for i in range(r.key_dim):
        total = fma(load(rows + i, 1, r.chunk, r.stride), load(tile + i * r.lanes, r.lanes), total)
    return total


@primitive
def _add_weighted(total: Vec, weights: Ptr, stride: int, rows: Vec) -> Vec:
    for s, row in enumerate(split_rows(rows)):
        total = fma(load(weights + s * stride, 1), row, total)
    return total


@primitive
def _solve(records: Ptr, record_stride: int, values: Ptr, recalled: Vec) -> Vec:
    """Returns what each token writes. It solves the delta rule's triangular system by forward substitution."""
    written: list[Vec] = []
    for t, row in enumerate(split_rows(recalled)):
        record = records + t * record_stride
        total = _add_weighted(row, record + KEY_WEIGHTS, 1, join_rows(written)) if written else row
        written.append((load(values + t * record_stride, row.lanes) - total) * load(record + BETA, 1))
    return join_rows(written)


@primitive
def _store_outputs(records: Ptr, record_stride: int, values: Ptr, from_state: Ptr, written: Vec) -> None:
    rows = split_rows(written)
    for t in range(written.rows):
        start = load(from_state + t * written.lanes, written.lanes)
        weights = records + t * record_stride + QUERY_WEIGHTS
        store(values + t * record_stride, _add_weighted(start, weights, 1, join_rows(rows[: t + 1])))


@routine
def advance_chunk(r: Records, records: Ptr, column: int, tile: Ptr) -> None:
    """Takes a tile of the state through a chunk that `prepare_chunk` has prepared."""
    values = records + r.values + column
    from_state = local(F32, r.chunk * r.lanes)
    store(from_state, _times_tile(r, records + QUERY, tile), r.lanes)
    if r.delta:
        written = _solve(records, r.stride, values, _times_tile(r, records + r.probe, tile))
    else:
        written = load(values, r.lanes, r.chunk, r.stride)
    _store_outputs(records, r.stride, values, from_state, written)
    decay = records + (r.chunk - 1) * r.stride + r.decay
    for i in range(r.key_dim):
        kept = load(tile + i * r.lanes, r.lanes) * load(decay + i, 1)
        store(tile + i * r.lanes, _add_weighted(kept, records + r.key + i, r.stride, written))
