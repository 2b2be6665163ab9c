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
from collections.abc import Sequence

import numpy as np
import torch

from ..host import free_address_space

_HUGE_PAGE = 2 << 20
_REGION = 1 << 30  # address space, not memory
_TIGHT_REGION = 8 << 20  # where address space is limited, since a region is unmapped only as a whole
_SMALL = 16 << 10
CPU = torch.device("cpu")


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


_libc = ctypes.CDLL(None)
_madvise = _libc.madvise
_madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def fresh(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """Returns `torch.empty` on the CPU. A large one asks for huge pages, or faults would cost more than its kernel."""
    x = torch.empty(size=shape, dtype=dtype, device=CPU)  # by keyword, torch parses it twice as fast
    if x.nbytes >= 2 * _HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
        skipped = -x.data_ptr() % _HUGE_PAGE
        _madvise(x.data_ptr() + skipped, (x.nbytes - skipped) // _HUGE_PAGE * _HUGE_PAGE, mmap.MADV_HUGEPAGE)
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

    def __init__(self, size: int) -> None:
        self.mapping = huge_mapping(size + _HUGE_PAGE)
        self.used = -np.frombuffer(self.mapping, np.uint8).ctypes.data % _HUGE_PAGE

    def allocate(self, size: int) -> np.ndarray:
        block = np.frombuffer(self.mapping, np.uint8, size, self.used)
        weakref.finalize(block, self.mapping.madvise, mmap.MADV_DONTNEED, self.used, size).atexit = False
        self.used += size
        return block


_lock = threading.Lock()
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)
_region: _Region | None = None


def large_zeros(shape: Sequence[int], dtype: torch.dtype, device: torch.device | str = "cpu") -> torch.Tensor:
    global _region
    count = math.prod(shape)
    if torch.device(device).type != "cpu" or count * dtype.itemsize < _SMALL:
        return torch.zeros(shape, dtype=dtype, device=device)
    size = round_up(count * dtype.itemsize, mmap.PAGESIZE)
    with _lock:
        if _region is None or _region.used + size > len(_region.mapping):
            _region = _Region(max(size, _REGION if free_address_space() is None else _TIGHT_REGION))
        block = _region.allocate(size)
    return torch.frombuffer(block, dtype=dtype, count=count).view(shape)
