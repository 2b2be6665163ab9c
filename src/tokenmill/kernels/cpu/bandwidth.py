"""A kernel that only reads: the yardstick for everything that is bound by memory."""

from typing import NamedTuple

import torch

from .rows import WIDTH, Share, rows_for
from .runtime import Kernel
from .simd import I32, Buffer, Const, Ptr, full, load, prefetch, store, sum_lanes

_AHEAD = 512  # elements


class _Sum(NamedTuple):
    share: Share
    width: int
    x: Buffer
    out: Buffer
    streams: Const


@Kernel
def read_memory(a: _Sum, task: int, scratch: Ptr) -> None:
    part = a.width // a.streams
    for row in rows_for(a.share, task):
        x, total = a.x + row * a.width, full(0, I32, WIDTH, a.streams)
        for i in range(0, part, WIDTH):
            for stream in range(a.streams):
                prefetch(x + stream * part + i + _AHEAD)
            total += load(x + i, WIDTH, a.streams, part)
        store(a.out + row * a.streams, sum_lanes(total), 1)


def partial_sums(x: torch.Tensor, streams: int) -> torch.Tensor:
    """Sums each of `streams` equal parts of the rows of contiguous int32 `x`, reading the parts side by side."""
    rows, width = x.shape
    if x.dtype != torch.int32 or not x.is_contiguous() or width % (streams * WIDTH):
        raise ValueError(f"x must be contiguous int32, with a multiple of {streams * WIDTH} columns")
    share, out = Share.of(rows, width), torch.empty(rows, streams, dtype=torch.int32)
    read_memory.launch(share.tasks, _Sum(share, width, x, out, streams))
    return out
