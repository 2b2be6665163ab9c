"""Finds a block of keys and values in the paged cache, or stages it: copies it into float32 panels.

Staging takes any page size and strides, and pays for itself once many rows share it.
"""

from ....formats import PANEL
from ..codec import prefetch_elements, prefetch_head, read_head
from ..paging import Pages, Scales, head_dim_of, row_in, scales_in
from ..simd import F32, Ptr, cast, divide, inline, load, prefetch, register_lanes, routine, store, transpose
from .problem import (
    KEY_SCALES_AT,
    KEYS_AT,
    KV_BLOCK,
    OUTPUT,
    PANELS,
    VALUE_PANEL,
    VALUE_SCALES_AT,
    VALUES_AT,
    AttentionArgs,
)

_PREFETCH_TOKENS = 2 * PANEL


@inline
def _scales_offset(scales: Scales, page: int, head: int, row: int) -> int:
    return page * scales.page_stride + head * scales.head_stride + row


@inline
def locate_block(a: AttentionArgs, offsets: Ptr, table: Ptr, head: int, block_start: int, length: int) -> None:
    """Fills the offset tables for the block at `block_start`. Panels past the sequence's end repeat its last."""
    page = block_start // a.k.page_size
    row = block_start % a.k.page_size
    for panel in range(2 * PANELS):
        offsets[KEYS_AT + panel] = table[page] * a.k.page_stride + head * a.k.head_stride + row
        if panel < PANELS:
            offsets[VALUES_AT + panel] = table[page] * a.v.page_stride + head * a.v.head_stride + row * a.v.token_stride
        if a.k.scales is not None:
            at = _scales_offset(a.k.scales, table[page], head, row)
            if panel < PANELS:
                offsets[KEY_SCALES_AT + panel] = at
            else:
                prefetch(a.k.scales.data + at)
        if a.v.scales is not None and panel < PANELS:
            offsets[VALUE_SCALES_AT + panel] = _scales_offset(a.v.scales, table[page], head, row)
            prefetch(a.v.scales.data + offsets[VALUE_SCALES_AT + panel])
        if block_start + (panel + 1) * PANEL < length:
            page, row = (page + 1, 0) if row + PANEL == a.k.page_size else (page, row + PANEL)


@inline
def _next_row(cache: Pages, page: int, row: int) -> tuple[int, int]:
    return (page + 1, 0) if row + 1 == cache.page_size else (page, row + 1)


@inline
def _stage_key_panel(k: Pages, to: Ptr, rows: Ptr, table: Ptr, head: int, position: int, count: int) -> None:
    """Transposes PANEL keys into [head_dim, PANEL]. Those past `count` repeat the last, or hold what the page does."""
    page, row = divide(position, k.page_size)
    if k.unpacked and k.token_stride == 1 and row + PANEL <= k.page_size:
        source = row_in(k, table[page], head, row)
        scales = None if k.scales is None else load(scales_in(k.scales, table[page], head, row), PANEL)
        for channel in range(k.head_dim):
            keys = cast(load(source + channel * k.channel_stride, PANEL), F32)
            store(to + channel * PANEL, keys if scales is None else keys * scales)
        return
    padded = (head_dim_of(k) + PANEL - 1) // PANEL * PANEL
    side = register_lanes()
    for token in range(PANEL):
        read_head(rows + token * padded, PANEL, k, table[page], head, row, padded)
        if token + 1 < count:
            page, row = _next_row(k, page, row)
    for channel in range(0, k.head_dim, side):  # may run into what is staged next
        for token in range(0, PANEL, side):
            square = load(rows + token * padded + channel, side, side, padded)
            store(to + channel * PANEL + token, transpose(square), PANEL)


@inline
def _prefetch_panel(a: AttentionArgs, table: Ptr, head: int, position: int, count: int) -> None:
    page, row = divide(position, a.k.page_size)
    if not a.k.contiguous and count > 0 and a.k.channel_stride == PANEL:
        prefetch_elements(row_in(a.k, table[page], head, row), a.k.head_dim * PANEL)
    for _ in range(count):
        prefetch_head(a.k, table[page], head, row)
        prefetch_head(a.v, table[page], head, row)
        if a.k_tail is not None:
            prefetch_head(a.k_tail, table[page], head, row)
        page, row = _next_row(a.k, page, row)


@routine
def stage_block(a: AttentionArgs, work: Ptr, table: Ptr, head: int, block_start: int, start: int, end: int) -> None:
    """Stages the block at row `block_start` of a sequence's pages, from its key `start` up to the last, `end`."""
    stop = min(end, KV_BLOCK)
    width = a.partial_size - OUTPUT
    page = (block_start + start) // a.v.page_size
    row = (block_start + start) % a.v.page_size
    for first in range(start // PANEL * PANEL, stop, PANEL):
        _prefetch_panel(
            a, table, head, block_start + first + _PREFETCH_TOKENS, min(end - first - _PREFETCH_TOKENS, PANEL)
        )
        keys = work + a.layout.keys + first * a.qk_dim
        rows = work + a.layout.staging
        _stage_key_panel(a.k, keys, rows, table, head, block_start + first, stop - first)
        if a.k_tail is not None:
            _stage_key_panel(
                a.k_tail, keys + a.k.head_dim * PANEL, rows, table, head, block_start + first, stop - first
            )
        for token in range(max(first, start), min(first + PANEL, stop)):
            read_head(work + a.layout.values + token * PANEL, VALUE_PANEL, a.v, table[page], head, row, width)
            page, row = _next_row(a.v, page, row)
