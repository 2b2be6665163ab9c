"""Memory for weights and caches: in huge pages, and resident only where it has been touched.

Decoding streams all weights once a token. With 4 KB pages, it would miss the address translation cache all the way.
"""

import contextlib
import ctypes
import math
import mmap
import os
import threading
import weakref
from collections.abc import Callable, Sequence

import numpy as np
import torch

from ..host import free_address_space
from . import numa
from .binding import weight_nodes
from .numa import HUGE_PAGE, Node
from .settings import settings

_REGION = 1 << 30  # address space, not memory
_TIGHT_REGION = 8 << 20  # where address space is limited, since a region is unmapped only as a whole
_SMALL = 16 << 10
CPU = torch.device("cpu")


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


_libc = ctypes.CDLL(None)


def fresh(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """Returns `torch.empty` on the CPU. A large one asks for huge pages, or faults would cost more than its kernel."""
    x = torch.empty(size=shape, dtype=dtype, device=CPU)  # by keyword, torch parses it twice as fast
    if x.nbytes >= 2 * HUGE_PAGE:
        start = x.data_ptr()
        numa.advise(round_up(start, HUGE_PAGE), (start + x.nbytes) // HUGE_PAGE * HUGE_PAGE, "MADV_HUGEPAGE")
    return x


def release_freed() -> None:
    """Returns freed heap memory to the system. After loading a model, glibc can keep 100 MB or more of it."""
    if hasattr(_libc, "malloc_trim"):
        _libc.malloc_trim(ctypes.c_size_t(0))


def huge_mapping(size: int, flags: int = 0) -> mmap.mmap:
    mapping = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | flags)
    with contextlib.suppress(AttributeError, OSError):  # the system has no transparent huge pages
        mapping.madvise(mmap.MADV_HUGEPAGE)
    return mapping


class _Region:
    """An arena with a bump allocator. Most weights are no larger than a huge page, so neighbours share a mapping."""

    def __init__(self, size: int, nodes: tuple[Node, ...]) -> None:
        self.mapping = huge_mapping(size + HUGE_PAGE)
        self._nodes = nodes
        address = np.frombuffer(self.mapping, np.uint8).ctypes.data
        self.used = -address % HUGE_PAGE
        if len(nodes) == 1:
            numa.prefer(address, len(self.mapping), nodes[0].number)
        elif nodes:  # Linux merges the pieces of a mapping again only if it was written before it was split
            self.mapping[0] = 0
            self.mapping.madvise(mmap.MADV_DONTNEED)

    def allocate(self, size: int) -> np.ndarray:
        block = np.frombuffer(self.mapping, np.uint8, size, self.used)
        undo = numa.spread(block.ctypes.data, size, self._nodes) if len(self._nodes) > 1 else None
        weakref.finalize(block, self._free, self.used, size, undo).atexit = False
        self.used += size
        return block

    def _free(self, start: int, size: int, undo: Callable[[], None] | None) -> None:
        self.mapping.madvise(mmap.MADV_DONTNEED, start, size)
        if undo:
            undo()


_lock = threading.Lock()
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)
# One for each placement, or touching a neighbour would fault in a huge page under a block that is yet to be placed.
_regions: dict[tuple[Node, ...], _Region] = {}


def large_zeros(
    shape: Sequence[int], dtype: torch.dtype, device: torch.device | str = "cpu", nodes: tuple[Node, ...] = ()
) -> torch.Tensor:
    """Returns zeros. Given NUMA `nodes`, a large tensor on the CPU lies on them in equal consecutive parts."""
    count = math.prod(shape)
    if torch.device(device).type != "cpu" or count * dtype.itemsize < _SMALL:
        return torch.zeros(shape, dtype=dtype, device=device)
    size = round_up(count * dtype.itemsize, mmap.PAGESIZE)
    with _lock:
        region = _regions.get(nodes)
        if region is None or region.used + size > len(region.mapping):
            region = _Region(max(size, _REGION if free_address_space() is None else _TIGHT_REGION), nodes)
            _regions[nodes] = region
        block = region.allocate(size)
    return torch.frombuffer(block, dtype=dtype, count=count).view(shape)


def weight_zeros(shape: Sequence[int], dtype: torch.dtype, device: torch.device | str = "cpu") -> torch.Tensor:
    """Returns zeros [panels, ...] for a packed weight, with each panel on the NUMA node whose threads will read it."""
    return large_zeros(shape, dtype, device, weight_nodes(settings().threads))
