"""Puts memory on NUMA nodes: with `mbind`, or by first touch where that is forbidden, as under Docker's seccomp."""

import contextlib
import ctypes
import functools
import mmap
import os
import platform
import sys
import threading
from collections.abc import Callable, Sequence, Set
from typing import NamedTuple

from ..host import max_mappings

HUGE_PAGE = 2 << 20
_MPOL_DEFAULT = 0
_MPOL_PREFERRED = 1  # a full node overflows to the others, where MPOL_BIND would have the process killed
_MASK_BITS = 1024  # the most nodes that Linux supports
# The C library has no functions for these, and libnuma may be missing.
_SYSTEM_CALLS = {"x86_64": {"mbind": 237, "get_mempolicy": 239}, "aarch64": {"mbind": 235, "get_mempolicy": 236}}

_libc = ctypes.CDLL(None)
_parts: dict[int, int] = {}  # how many parts each live block has, by address


class Node(NamedTuple):
    number: int
    cpus: frozenset[int]


def _system_call(name: str, *arguments: int) -> bool:
    """Returns whether the call exists here and has succeeded."""
    numbers = _SYSTEM_CALLS.get(platform.machine()) if sys.platform == "linux" else None
    return numbers is not None and _libc.syscall(*map(ctypes.c_long, (numbers[name], *arguments))) == 0


def has_memory_policy() -> bool:
    """Whether the user has chosen where this thread's memory goes, as `numactl --interleave` or `--membind` does."""
    mode = ctypes.c_int(_MPOL_DEFAULT)
    _system_call("get_mempolicy", ctypes.addressof(mode), 0, 0, 0, 0)
    return mode.value != _MPOL_DEFAULT


def prefer(address: int, size: int, node: int) -> bool:
    """Has the untouched pages of a range come from `node`. Returns whether the system has agreed."""
    mask = ctypes.create_string_buffer((1 << node).to_bytes(_MASK_BITS // 8, "little"))
    return _system_call("mbind", address, size, _MPOL_PREFERRED, ctypes.addressof(mask), _MASK_BITS + 1, 0)


def set_affinity(thread: int, cpus: Set[int]) -> None:
    """Confines the thread with this native id, or 0 for the caller, unless the system cannot or refuses."""
    with contextlib.suppress(AttributeError, OSError):
        os.sched_setaffinity(thread, cpus)


def advise(start: int, stop: int, advice: str) -> None:
    """Gives `madvise` the advice of this name for a range of addresses, if the system knows it."""
    if start < stop and hasattr(mmap, advice):
        _libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(stop - start), getattr(mmap, advice))


def _touch(start: int, stop: int, node: Node) -> None:
    """Faults a range in from `node`, to which it confines the calling thread."""
    set_affinity(0, node.cpus)
    # A huge page across either end would take a part of the neighbour to this node.
    advise(start, min(start + -start % HUGE_PAGE, stop), "MADV_NOHUGEPAGE")
    advise(max(stop - stop % HUGE_PAGE, start), stop, "MADV_NOHUGEPAGE")
    ctypes.memset(start, 0, stop - start)


@functools.cache
def _max_parts() -> int:
    """Each part takes one or two of the process's mappings, and once those run out every allocation fails."""
    return max_mappings() // 4


def _merge(address: int, size: int) -> None:
    """Makes a freed block like the rest of its region, so that the system merges their mappings."""
    _system_call("mbind", address, size, _MPOL_DEFAULT, 0, 0, 0)
    advise(address, address + size, "MADV_HUGEPAGE")
    del _parts[address]


def spread(address: int, size: int, nodes: Sequence[Node]) -> Callable[[], None] | None:
    """Puts equal consecutive parts of some untouched pages on `nodes`. Returns what to call once they are freed.

    The huge pages that lie within one part stay huge. The rest is small pages, since those cost less than remote reads.
    """
    if sum(list(_parts.values())) + len(nodes) > _max_parts():  # a copy, since another thread may free a block
        return None
    _parts[address] = len(nodes)
    pages = size // mmap.PAGESIZE
    touching = []
    for index, node in enumerate(nodes):
        start = address + pages * index // len(nodes) * mmap.PAGESIZE
        stop = address + pages * (index + 1) // len(nodes) * mmap.PAGESIZE
        if start < stop and not prefer(start, stop - start, node.number):
            touching.append(threading.Thread(target=_touch, args=(start, stop, node)))
    with contextlib.ExitStack() as joining:
        for thread in touching:
            thread.start()
            joining.callback(thread.join)
    return functools.partial(_merge, address, size)
