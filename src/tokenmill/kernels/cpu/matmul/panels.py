"""What all microkernels share: their activations, their panels of weights, and the sums of those panels."""

from typing import Any, NamedTuple, TypeAlias

from ....formats import PANEL
from ..paging import Pages
from ..rows import row_at
from ..simd import (
    F32,
    I32,
    U8,
    Buffer,
    Const,
    DType,
    Ptr,
    Vec,
    cast,
    full,
    inline,
    join_lanes,
    join_rows,
    load,
    pinned,
    prefetch,
    primitive,
    register_lanes,
    split_lanes,
    store,
    view,
)
from .decoding import LINE
from .weights import Weight

# A panel's lines, scales and minimums, and where its float32 sums [rows, PANEL] go.
Panel: TypeAlias = tuple[Ptr, Any, Any, Ptr]
Panels: TypeAlias = tuple[Panel, ...]

_SCALES_PREFETCH_BYTES = 512


class Inputs(NamedTuple):
    """The activations of a matmul: rows of float32, of bfloat16 for `dot_pairs`, or of int8 codes."""

    data: Buffer | None
    stride: int
    statistics: Any  # `Rows` of the codes' statistics, or None
    offset: Const  # what is added to each weight on its way into the byte dot product
    source: Pages | None = None  # instead of `data`: what a task converts to `staged_type`, a block at a time
    codes: Any = None  # instead of `data`: `Rows` of codes, which a task stages in the form of `record`
    record: Any = None  # a `BlockRecord`
    block_stride: int = 0  # from the records of one super-block to those of the next
    staged_type: DType | None = None


@inline
def panel_of(w: Weight, index: int, sums: Ptr) -> Panel:
    at = index * w.scales_stride
    return (
        row_at(w.panels, index),
        None if w.scales is None else w.scales + at,
        None if w.minimums is None else w.minimums + at,
        sums,
    )


@primitive
def offset_sums(panels: Panels, rows: int) -> Panels:
    return tuple((lines, scales, minimums, sums + rows * PANEL) for lines, scales, minimums, sums in panels)


@primitive
def filled(element: Any, dtype: DType, panels: Panels, rows: int) -> Vec:
    return full(element, dtype, PANEL * len(panels), rows)


@primitive
def load_sums(panels: Panels, rows: int) -> Vec:
    return join_lanes([load(sums, PANEL, rows, PANEL) for *_, sums in panels])


@primitive
def store_sums(panels: Panels, total: Vec) -> None:
    for (*_, sums), part in zip(panels, split_lanes(total, PANEL), strict=True):
        store(sums, part, PANEL)


@primitive
def prefetch_panels(panels: Panels, ahead: int, size: int) -> None:
    for lines, *_ in panels:
        prefetch(view(lines, U8) + ahead, size)


def broadcast(element: Vec, lanes: int) -> Vec:
    """Broadcasts `element` to all lanes, here and not later.

    Left alone, LLVM would compute on the one element and broadcast the result, which takes more instructions.
    """
    return join_lanes([pinned(full(element, F32, register_lanes()))] * (lanes // register_lanes()))


@primitive
def starting_dots(panels: Panels, statistics: Ptr, stride: int, rows: int, offset: int) -> Vec:
    """Returns initial integer sums that cancel the offset that is added to each weight, at no loss."""
    if not offset:
        return filled(0, I32, panels, rows)
    code_sums = (load(statistics + row * stride + 2, 1) for row in range(rows))
    return join_rows([cast(broadcast(one, PANEL * len(panels)) * -offset, I32) for one in code_sums])


@inline
def prefetch_codes(panels: Panels, rows: Const, ahead: int, size: Const, share: int) -> None:
    """Prefetches from `ahead` bytes into each panel: `size` bytes for a single row, or else this pass's `share`."""
    if rows == 1:  # a constant size, since that loop has no time to spare
        prefetch_panels(panels, ahead, size)
    else:
        for line in range(0, share, LINE):
            prefetch_panels(panels, ahead + line, 1)


def prefetch_scales(line: Ptr) -> None:
    prefetch(view(line, U8) + _SCALES_PREFETCH_BYTES)
