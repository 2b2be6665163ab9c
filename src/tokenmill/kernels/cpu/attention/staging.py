"""Getting at a block of keys and values: finding it in the cache, or copying it into float32 panels.

Staging takes any page size and strides, and pays for itself once many rows share it.
"""

from ....formats import PANEL
from ..codec import decode, fetch_row
from ..paging import Pages, row_in, size_of
from ..simd import Ptr, divide, inline, load, register_lanes, routine, store, transpose
from .problem import BLOCK, KEYS_AT, PANELS, VALUE_PANEL, VALUES, VALUES_AT, Problem

_AHEAD = 2 * PANEL  # tokens


@inline
def locate(a: Problem, offsets: Ptr, table: Ptr, head: int, origin: int, length: int) -> None:
    """Fills the tables of offsets for the block at `origin`. Panels past the sequence's end repeat its last."""
    page = origin // a.k.page_size
    row = origin % a.k.page_size
    for panel in range(2 * PANELS):
        offsets[KEYS_AT + panel] = table[page] * a.k.page_stride + head * a.k.head_stride + row
        if panel < PANELS:
            offsets[VALUES_AT + panel] = table[page] * a.v.page_stride + head * a.v.head_stride + row * a.v.token_stride
        if origin + (panel + 1) * PANEL < length:
            page, row = (page + 1, 0) if row + PANEL == a.k.page_size else (page, row + PANEL)


@inline
def _next_row(cache: Pages, page: int, row: int) -> tuple[int, int]:
    return (page + 1, 0) if row + 1 == cache.page_size else (page, row + 1)


@inline
def _stage_key_panel(k: Pages, to: Ptr, rows: Ptr, table: Ptr, head: int, position: int, count: int) -> None:
    """Tokens past `count` repeat the last one, or hold what the page does."""
    page, row = divide(position, k.page_size)
    if k.scales is None and k.token_stride == 1 and row + PANEL <= k.page_size:
        source = row_in(k, table[page], head, row)
        for channel in range(k.size):
            store(to + channel * PANEL, load(source + channel * k.channel_stride, PANEL))
        return
    padded = (size_of(k) + PANEL - 1) // PANEL * PANEL
    side = register_lanes()
    for token in range(PANEL):
        decode(rows + token * padded, PANEL, k, table[page], head, row, padded)
        if token + 1 < count:
            page, row = _next_row(k, page, row)
    for channel in range(0, k.size, side):  # may run into what is staged next
        for token in range(0, PANEL, side):
            square = load(rows + token * padded + channel, side, side, padded)
            store(to + channel * PANEL + token, transpose(square), PANEL)


@inline
def _fetch_panel(a: Problem, table: Ptr, head: int, position: int, count: int) -> None:
    page, row = divide(position, a.k.page_size)
    for _ in range(count):
        fetch_row(a.k, table[page], head, row)
        fetch_row(a.v, table[page], head, row)
        if a.k_tail is not None:
            fetch_row(a.k_tail, table[page], head, row)
        page, row = _next_row(a.k, page, row)


@routine
def stage(a: Problem, work: Ptr, table: Ptr, head: int, origin: int, start: int, end: int) -> None:
    """Stages the block that begins at row `origin` of a sequence's pages, from `start` up to the last row, `end`."""
    stop = min(end, BLOCK)
    width = a.partial_size - VALUES
    page = (origin + start) // a.v.page_size
    row = (origin + start) % a.v.page_size
    for first in range(start // PANEL * PANEL, stop, PANEL):
        _fetch_panel(a, table, head, origin + first + _AHEAD, min(end - first - _AHEAD, PANEL))
        keys = work + a.at.keys + first * a.depth
        rows = work + a.at.staging
        _stage_key_panel(a.k, keys, rows, table, head, origin + first, stop - first)
        if a.k_tail is not None:
            _stage_key_panel(a.k_tail, keys + a.k.size * PANEL, rows, table, head, origin + first, stop - first)
        for token in range(max(first, start), min(first + PANEL, stop)):
            decode(work + a.at.values + token * PANEL, VALUE_PANEL, a.v, table[page], head, row, width)
            page, row = _next_row(a.v, page, row)
