"""Getting at a block of keys and values: finding it in the cache, or copying it into float32 panels.

Staging takes any page size and strides, and pays for itself once many rows share it.
"""

from ....formats import PANEL
from ..paging import Pages, offset_in
from ..simd import F32, Ptr, full, inline, load, load_part, routine, store, transpose
from .problem import BLOCK, KEYS_AT, PANELS, VALUES_AT, Problem

_SQUARE = 8  # side of the tiles in which keys are transposed


@inline
def locate(a: Problem, offsets: Ptr, table: Ptr, head: int, origin: int, length: int) -> None:
    """Fills the tables of offsets for the block at `origin`. Panels past the sequence's end repeat its last."""
    page, row = origin // a.k.page_size, origin % a.k.page_size
    for panel in range(2 * PANELS):
        offsets[KEYS_AT + panel] = table[page] * a.k.page_stride + head * a.k.head_stride + row
        if panel < PANELS:
            offsets[VALUES_AT + panel] = table[page] * a.v.page_stride + head * a.v.head_stride + row * a.v.token_stride
        if origin + (panel + 1) * PANEL < length:
            page, row = (page + 1, 0) if row + PANEL == a.k.page_size else (page, row + PANEL)


@inline
def _read_token(to: Ptr, vector_stride: int, cache: Pages, source: Ptr) -> None:
    """Copies a token's head as vectors of PANEL channels, `vector_stride` apart, the last padded with zeros."""
    for i in range(0, cache.size, PANEL):
        if cache.channel_stride == 1:
            store(to, load_part(source + i, PANEL, cache.size - i))
        else:
            store(to, full(0, F32, PANEL))
            for lane in range(min(PANEL, cache.size - i)):
                to[lane] = source[(i + lane) * cache.channel_stride]
        to += vector_stride


@inline
def _stage_key_panel(a: Problem, to: Ptr, rows: Ptr, table: Ptr, head: int, position: int, count: int) -> None:
    k = a.k
    if k.token_stride == 1 and k.page_size % PANEL == 0:
        source = k.data + offset_in(k, table, head, position)
        for channel in range(k.size):
            store(to + channel * PANEL, load(source + channel * k.channel_stride, PANEL))
        return
    padded = (k.size + PANEL - 1) // PANEL * PANEL
    for token in range(PANEL):
        _read_token(
            rows + token * padded, PANEL, k, k.data + offset_in(k, table, head, position + min(token, count - 1))
        )
    for channel in range(0, k.size, _SQUARE):  # may run into the next panel, which is staged later
        for token in range(0, PANEL, _SQUARE):
            square = load(rows + token * padded + channel, _SQUARE, _SQUARE, padded)
            store(to + channel * PANEL + token, transpose(square), PANEL)


@routine
def stage(a: Problem, work: Ptr, table: Ptr, head: int, origin: int, start: int, stop: int) -> None:
    """Stages keys and values `start` to `stop` of the block that begins at position `origin`."""
    for first in range(start // PANEL * PANEL, stop, PANEL):
        keys = work + a.at.keys + first * a.k.size
        _stage_key_panel(a, keys, work + a.at.staging, table, head, origin + first, stop - first)
    for token in range(start, stop):
        source = a.v.data + offset_in(a.v, table, head, origin + token)
        _read_token(work + a.at.values + token * PANEL, BLOCK * PANEL, a.v, source)
