"""The host's side of attention: choosing tiles, and laying out memory."""

import functools
import itertools
from typing import Any

import torch

from ....formats import PANEL, Cache, Scoring, Sequences
from ....formats.quantized import broadcast_strides
from ....runtime import empty, settings
from ....runtime.memory import round_up
from ..matmul.tiles import float_tile
from ..paging import Pages, heads_of, pages_of
from ..rows import LEAST_WORK, Rows, rows_of
from ..simd import Target
from .problem import BLOCK, VALUE_PANEL, Bias, Problem, Tile, Workspace
from .schedule import attend, fold_splits

_FEW_ROWS = 16
_CHUNK_FLOATS_PER_LANE = 4 << 10  # a chunk stays in the second-level cache, which is larger where vectors are wider
_SHARES_PER_THREAD = 16


def _lies_in_vectors(k: Pages, v: Pages) -> bool:
    """The cache can be read in place if a vector of keys is PANEL tokens, and a vector of values PANEL channels."""
    plain = k.scales is None and v.scales is None
    return plain and k.token_stride == v.channel_stride == 1 and k.page_size % PANEL == v.size % PANEL == 0


def _is_in_pairs(x: Cache | None) -> bool:
    if not isinstance(x, torch.Tensor):
        return x is None
    even = not any(n % 2 for n in (x.shape[-1], x.storage_offset(), *x.stride()[:-1]))
    return x.dtype == torch.bfloat16 and x.stride(-1) == 1 and even


@functools.lru_cache(256)
def _tiles(target: Target, group: int, value_size: int, in_place: bool) -> tuple[Tile, Tile]:
    """(tall, short). The short one cuts a token's rows evenly."""
    rows, panels = float_tile(target)
    height = -(-group // -(-group // rows))
    if not in_place or group > _FEW_ROWS:
        return Tile(rows, panels, False), Tile(min(round_up(height, 4), rows), panels, False)
    widths = (n for n in (4, 2, 1) if n * height <= rows * panels and value_size % (n * PANEL) == 0 and n <= 2 * panels)
    return Tile(rows, panels, False), Tile(height, next(widths), True)


@functools.lru_cache(256)
def _workspace(chunk_rows: int, depth: int, partial_size: int, tall: int) -> Workspace:
    padded = round_up(depth, PANEL)
    areas = (
        (chunk_rows + tall) * padded,
        chunk_rows * partial_size,
        tall * partial_size,
        tall * BLOCK,
        BLOCK * padded + PANEL * PANEL,
        partial_size // PANEL * VALUE_PANEL,
        PANEL * padded,
    )
    return Workspace(0, *itertools.accumulate(areas))


def paged_attention(
    q: torch.Tensor,
    k_cache: Cache,
    q_tail: torch.Tensor | None,
    k_tail: Cache | None,
    v_cache: Cache,
    sequences: Sequences,
    scoring: Scoring,
    out: torch.Tensor,
    lse: torch.Tensor | None,
) -> None:
    if q.shape[0] == 0:
        return
    target = settings().target
    threads = settings().threads
    v = pages_of(v_cache)
    factors: Any = q, k_cache, q_tail, k_tail
    if paired := target.pair_dot and all(map(_is_in_pairs, factors)):
        q, k_cache, q_tail, k_tail = (None if x is None else x.view(torch.float32) for x in factors)  # type: ignore[assignment]
    tokens, heads, depth = q.shape
    k = pages_of(k_cache)
    count, most_pages = sequences.page_table.shape
    kv_heads = v_cache.shape[1]
    group = heads // kv_heads
    depth = depth if q_tail is None else depth + q_tail.shape[2]
    threads = threads if tokens * heads * most_pages * k.page_size * depth >= LEAST_WORK else 1
    in_place = not paired and k_tail is None and sequences.kv_starts is None and _lies_in_vectors(k, v)
    tall, short = _tiles(target, group, v.size, in_place)
    few_rows = max(group, _FEW_ROWS)
    partial_size = PANEL + round_up(v.size, tall.panels * PANEL)
    fitting_rows = _CHUNK_FLOATS_PER_LANE * target.lanes // (depth + partial_size)
    chunk_rows = round_up(max(min(fitting_rows, tokens * heads // (4 * threads)), few_rows), tall.rows)
    at = _workspace(chunk_rows, depth, partial_size, tall.rows)

    # A split sequence holds more than one share of the blocks, so fewer than shares / kv_heads are split. It saves a
    # partial for every row and block, so the more rows it has, the less it pays to split.
    shares = max(_SHARES_PER_THREAD * _FEW_ROWS // few_rows, 4) * threads if threads > 1 else 1
    blocks = -(-most_pages * k.page_size // BLOCK)
    split_heads = min(count, (shares - 1) // kv_heads) * kv_heads * (blocks > 1)
    partials = split_heads * blocks * min(few_rows, tokens * group) * partial_size

    slopes = scoring.slopes
    bias = scoring.bias
    problem = Problem(
        heads_of(q),
        k,
        heads_of(q_tail),
        pages_of(k_tail),
        depth,
        paired,
        v,
        heads_of(out),
        rows_of(lse),
        rows_of(sequences.page_table),
        *sequences[1:],
        count,
        kv_heads,
        group,
        scoring.scale,
        scoring.softcap,
        None if slopes is None else Rows(slopes, broadcast_strides(slopes)[0]),
        None if bias is None else Bias(bias, *broadcast_strides(bias)[:3]),
        scoring.before,
        scoring.after,
        scoring.chunk,
        at,
        partial_size,
        chunk_rows,
        few_rows,
        shares,
        empty((partials,), torch.float32),
        tall,
        short,
    )
    attend.launch(threads, problem, 4 * at.end)
    if split_heads:
        fold_splits.launch(threads, problem, 4 * partial_size)
