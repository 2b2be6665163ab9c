"""The host's side of attention, which chooses the tiles and the split-K budget, and lays out scratch memory."""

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
from ..rows import MIN_PARALLEL_WORK, Rows, rows_of
from ..simd import Target
from .cascade import ENTRY
from .problem import DESCRIPTION, KV_BLOCK, VALUE_PANEL, AttentionArgs, Bias, Tile, Workspace
from .schedule import attend, merge_splits

_MAX_DECODE_ROWS = 16
_CHUNK_FLOATS_PER_LANE = 4 << 10  # a chunk stays in the second-level cache, which is larger where vectors are wider
_PIECES_PER_THREAD = 16


def _is_readable_in_place(k: Pages, v: Pages) -> bool:
    """The cache can be read in place if a vector of keys is PANEL tokens, and a vector of values PANEL channels."""
    whole_panels = k.page_size % PANEL == v.head_dim % PANEL == 0
    return whole_panels and k.token_stride == 1 and v.contiguous and k.unpacked and v.unpacked


def _is_cheap_to_convert(target: Target, cache: Pages) -> bool:
    dtype = cache.data.dtype
    return target.converts_half if dtype == torch.float16 else dtype != torch.float8_e4m3fn


def _holds_bfloat16_pairs(x: Cache | None) -> bool:
    """Whether `x` is absent, or is bfloat16 that can be viewed as 32-bit pairs of channels for `dot_pairs`."""
    if not isinstance(x, torch.Tensor):
        return x is None
    even = not any(n % 2 for n in (x.shape[-1], x.storage_offset(), *x.stride()[:-1]))
    return x.dtype == torch.bfloat16 and x.stride(-1) == 1 and even


@functools.lru_cache(256)
def _choose_tiles(target: Target, gqa_ratio: int, v_dim: int, in_place: bool, cheap: bool) -> tuple[Tile, Tile, Tile]:
    """Returns the prefill, decode and middle tiles. The decode tile divides a token's query heads evenly.

    `cheap` says that the cache's elements are cheap enough to convert again for each tile.
    """
    rows, panels = float_tile(target)
    height = -(-gqa_ratio // -(-gqa_ratio // rows))
    prefill = Tile(rows=rows, panels=panels, in_place=False)
    middle = Tile(rows=rows, panels=panels, in_place=in_place and cheap and v_dim % (panels * PANEL) == 0)
    if not in_place or gqa_ratio > _MAX_DECODE_ROWS:
        return prefill, Tile(rows=min(round_up(height, 4), rows), panels=panels, in_place=False), middle
    widths = (n for n in (4, 2, 1) if n * height <= rows * panels and v_dim % (n * PANEL) == 0 and n <= 2 * panels)
    return prefill, Tile(rows=height, panels=next(widths), in_place=True), middle


@functools.lru_cache(256)
def _workspace(chunk_rows: int, qk_dim: int, partial_size: int, tile_rows: int) -> Workspace:
    padded = round_up(qk_dim, PANEL)
    sizes = {
        "queries": (chunk_rows + tile_rows) * padded,
        "descriptions": chunk_rows * 2 * DESCRIPTION,
        "accumulators": chunk_rows * partial_size,
        "partials": tile_rows * partial_size,
        "scores": tile_rows * KV_BLOCK,
        "keys": KV_BLOCK * padded + PANEL * PANEL,
        "values": partial_size // PANEL * VALUE_PANEL,
        "staging": PANEL * padded,
    }
    offsets = itertools.accumulate(sizes.values(), initial=0)
    return Workspace(**dict(zip([*sizes, "end"], offsets, strict=True)))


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
    qk: Any = q, k_cache, q_tail, k_tail
    if paired := target.pair_dot and all(map(_holds_bfloat16_pairs, qk)):
        q, k_cache, q_tail, k_tail = (None if x is None else x.view(torch.float32) for x in qk)  # type: ignore[assignment]
    tokens, heads, qk_dim = q.shape
    k = pages_of(k_cache)
    num_sequences, max_pages = sequences.page_table.shape
    kv_heads = v_cache.shape[1]
    gqa_ratio = heads // kv_heads
    qk_dim = qk_dim if q_tail is None else qk_dim + q_tail.shape[2]
    threads = threads if tokens * heads * max_pages * k.page_size * qk_dim >= MIN_PARALLEL_WORK else 1
    in_place = not paired and k_tail is None and sequences.kv_starts is None and _is_readable_in_place(k, v)
    cheap = _is_cheap_to_convert(target, k) and _is_cheap_to_convert(target, v)
    prefill_tile, decode_tile, middle_tile = _choose_tiles(target, gqa_ratio, v.head_dim, in_place, cheap)
    max_decode_rows = max(gqa_ratio, _MAX_DECODE_ROWS)
    partial_size = PANEL + round_up(v.head_dim, prefill_tile.panels * PANEL)
    fitting_rows = _CHUNK_FLOATS_PER_LANE * target.lanes // (qk_dim + partial_size)
    chunk_rows = round_up(max(min(fitting_rows, tokens * heads // (4 * threads)), max_decode_rows), prefill_tile.rows)
    layout = _workspace(chunk_rows, qk_dim, partial_size, prefill_tile.rows)

    # A split sequence has more than one piece, so fewer than target_pieces / kv_heads are split. It saves a partial
    # for every row and block, so the more rows it has, the less it pays to split.
    target_pieces = max(_PIECES_PER_THREAD * _MAX_DECODE_ROWS // max_decode_rows, 4) * threads if threads > 1 else 1
    blocks = -(-max_pages * k.page_size // KV_BLOCK)
    split_heads = min(num_sequences, (target_pieces - 1) // kv_heads) * kv_heads * (blocks > 1)
    partials = split_heads * blocks * min(max_decode_rows, tokens * gqa_ratio) * partial_size

    slopes = scoring.slopes
    bias = scoring.bias
    arguments = AttentionArgs(
        q=heads_of(q),
        k=k,
        q_tail=heads_of(q_tail),
        k_tail=pages_of(k_tail),
        qk_dim=qk_dim,
        paired=paired,
        v=v,
        out=heads_of(out),
        lse=rows_of(lse),
        page_table=rows_of(sequences.page_table),
        query_starts=sequences.query_starts,
        kv_lengths=sequences.kv_lengths,
        kv_starts=sequences.kv_starts,
        keys_after=sequences.later,
        keys_before=sequences.earlier,
        sequences=num_sequences,
        kv_heads=kv_heads,
        gqa_ratio=gqa_ratio,
        scale=scoring.scale,
        softcap=scoring.softcap,
        alibi_slopes=None if slopes is None else Rows(slopes, broadcast_strides(slopes)[0]),
        bias=None if bias is None else Bias(bias, *broadcast_strides(bias)[:3]),
        sinks=scoring.sinks,
        window_left=scoring.before,
        window_right=scoring.after,
        attention_chunk=scoring.chunk,
        layout=layout,
        partial_size=partial_size,
        chunk_rows=chunk_rows,
        max_decode_rows=max_decode_rows,
        threads=threads,
        target_pieces=target_pieces,
        split_partials=empty((partials,), torch.float32),
        prefill_tile=prefill_tile,
        decode_tile=decode_tile,
        middle_tile=middle_tile,
    )
    cascade_bytes = 8 * ENTRY * num_sequences
    attend.launch(threads, arguments, 4 * layout.end + cascade_bytes)
    if split_heads:
        merge_splits.launch(threads, arguments, 4 * partial_size + cascade_bytes)
