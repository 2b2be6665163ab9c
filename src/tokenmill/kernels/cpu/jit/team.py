"""The thread pool (the *team*) that runs programs without the GIL.

Every task of every program gets a ticket from one counter that never goes back. A thread takes the next ticket, waits
until all tickets of earlier launches are done, and runs its task. So the barrier between launches counts tasks and not
threads: the caller can finish a program alone, and a helper that is asleep or descheduled holds nobody up unless it
holds a ticket.
"""

import ctypes
import functools
import os
import threading
from collections.abc import Callable

import numpy as np

from ....runtime.binding import MAX_NODES, Pinner
from ....runtime.isa import default_target
from ....runtime.program import CLAIMED, ENTRY, HEADER, TASKS, WORDS, Program
from ....runtime.settings import MAX_THREADS, settings
from ..simd import (
    I64,
    Ptr,
    atomic_add,
    atomic_load,
    atomic_store,
    call_address,
    compare_and_swap,
    inline,
    pause,
    pointer,
    routine,
    view,
    yield_core,
)
from ..simd.markers import Routine
from ..simd.record import Layout
from .cache import entry_point

# Words of the shared state. Those that different threads write lie 128 bytes apart.
_NEXT = 0  # the next ticket
_DONE = 16  # finished tickets
_END = 32  # the ticket after the current program's last
_FIRST = 33  # the current program's first ticket
_PROGRAM = 34  # its address
_SIZE = 35  # its length in words
_THREADS = 36  # how many threads may work on it
_SCRATCH = 48  # an address for each thread

# Words before the start of a thread's scratch memory, through which a kernel learns where it runs.
HOME = -1  # the index of the thread's NUMA node among those that hold weights
COUNTERS = -2  # the address of a counter for each of those nodes. All are zero between launches
COUNTER_STRIDE = 16  # words
_PREAMBLE_BYTES = 128

_SPINS_PER_YIELD = 128
# A few hundred microseconds: enough to bridge the Python between two decode steps.
_IDLE_SPINS = 128 * _SPINS_PER_YIELD


@inline
def _wait(spins: int) -> int:
    pause()
    if spins % _SPINS_PER_YIELD == _SPINS_PER_YIELD - 1:
        yield_core()  # the thread that we wait for may need this very core
    return spins + 1


@inline
def _wait_for_tickets(state: Ptr, count: int) -> None:
    spins = 0
    while atomic_load(state + _DONE) < count:
        spins = _wait(spins)


@routine
def _work(state: Ptr, thread: int) -> bool:
    """Runs tasks until no ticket is left. Returns whether there was any."""
    row = 0
    first = 0
    program_first = -1
    while True:
        ticket = atomic_load(state + _NEXT)
        if ticket >= atomic_load(state + _END) or thread >= atomic_load(state + _THREADS):
            return program_first >= 0
        if compare_and_swap(state + _NEXT, ticket, ticket + 1) != ticket:
            continue
        # The program cannot end while this thread holds one of its tickets, so from here on it is safe to read.
        if program_first != state[_FIRST]:
            row = state[_PROGRAM]
            first = state[_FIRST]
            program_first = state[_FIRST]
        while ticket >= first + pointer(row, I64)[TASKS]:
            first += pointer(row, I64)[TASKS]
            row += 8 * pointer(row, I64)[WORDS]
        _wait_for_tickets(state, first)
        call_address(pointer(row, I64)[ENTRY], row + 8 * HEADER, ticket - first, state[_SCRATCH + thread])
        atomic_add(state + _DONE, 1)


@inline
def _lead(unused: None, thread: int, shared: Ptr) -> None:
    state = view(shared, I64)
    words = pointer(state[_PROGRAM], I64)
    end = state[_END]
    at = 0
    state[_FIRST] = end
    while at < state[_SIZE]:
        words[at + CLAIMED] = 0
        end += words[at + TASKS]
        at += words[at + WORDS]
    atomic_store(state + _END, end)
    _work(state, thread)
    _wait_for_tickets(state, end)


@inline
def _help(unused: None, thread: int, shared: Ptr) -> None:
    spins = 0
    while spins < _IDLE_SPINS:
        spins = 0 if _work(view(shared, I64), thread) else _wait(spins)


@functools.cache
def _native(body: Routine) -> Callable[[int, int, int], None]:
    """Returns `body` as a C function. ctypes releases the GIL for the length of each call."""
    signature = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p)
    return signature(entry_point(body, Layout(()), default_target()))


def _aligned(size: int) -> np.ndarray:
    block = np.zeros(size + 128, np.uint8)
    start = -block.ctypes.data % 128
    return block[start : start + size]


class Team:
    """A thread pool that runs one program at a time. The calling thread is thread 0."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._state = _aligned(8 * (_SCRATCH + MAX_THREADS)).data.cast("q")
        self._address = np.frombuffer(self._state, np.uint8).ctypes.data
        self._scratch: list[np.ndarray] = []
        self._scratch_bytes = 0
        self._wakeups: list[threading.Lock] = []  # a helper sleeps by waiting for its lock
        self._counters = _aligned(8 * COUNTER_STRIDE * MAX_NODES)
        self._pinner = Pinner()

    def run(self, program: Program, threads: int) -> None:
        lead = _native(_lead)
        with self._lock:
            if threads > len(self._scratch) or program.scratch_bytes > self._scratch_bytes:
                self._grow(max(threads, len(self._scratch)), max(program.scratch_bytes, self._scratch_bytes))
            self._state[_PROGRAM], self._state[_SIZE] = program.words.buffer_info()
            self._state[_THREADS] = threads
            pinned = False
            for wakeup in self._wakeups[: threads - 1]:
                if wakeup.locked():
                    if not pinned:  # only after a rest, so a busy team pays nothing for it
                        self._pin(threads)
                        pinned = True
                    wakeup.release()
            lead(0, 0, self._address)

    def _pin(self, threads: int) -> None:
        # A small launch takes fewer threads than the settings give, but the binding is for all of them.
        if self._pinner.update(max(threads, settings().threads)):
            self._write_homes()

    def _write_homes(self) -> None:
        for thread, scratch in enumerate(self._scratch):
            scratch[:_PREAMBLE_BYTES].view(np.int64)[HOME] = self._pinner.home(thread)

    def _grow(self, threads: int, scratch_bytes: int) -> None:
        self._scratch = [_aligned(_PREAMBLE_BYTES + scratch_bytes) for _ in range(threads)]
        self._scratch_bytes = scratch_bytes
        for thread, scratch in enumerate(self._scratch):
            self._state[_SCRATCH + thread] = scratch.ctypes.data + _PREAMBLE_BYTES
            scratch[:_PREAMBLE_BYTES].view(np.int64)[COUNTERS] = self._counters.ctypes.data
        for thread in range(len(self._wakeups) + 1, threads):
            wakeup = threading.Lock()
            wakeup.acquire()  # so that it starts asleep, and is pinned before it is woken
            arguments = _native(_help), thread, wakeup
            helper = threading.Thread(target=self._serve, args=arguments, name=f"tokenmill-{thread}", daemon=True)
            helper.start()
            self._pinner.add(helper)
            self._wakeups.append(wakeup)
        self._write_homes()

    def _serve(self, help_out: Callable[[int, int, int], None], thread: int, wakeup: threading.Lock) -> None:
        while wakeup.acquire():
            help_out(0, thread, self._address)


_team = Team()


def run(program: Program, threads: int) -> None:
    _team.run(program, threads)


def _reset_after_fork() -> None:
    """Replaces the team in a forked child, which has none of its threads and may be in the middle of a program."""
    global _team
    _team = Team()


os.register_at_fork(after_in_child=_reset_after_fork)
