"""Sums and exchanges between the CPU ranks of one machine, through memory that they all map.

Gloo takes about half a millisecond for each, in sockets and in waking its threads, and a step has two for each layer.
Here a rank writes to a tray of its own, rings the others, and reads their trays once they have rung too. It has two
trays and uses them in turns, so nobody writes to one that is still being read.
"""

import itertools
import math
import mmap
import os
import select
import time
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from .communicator import Communicator

TRAY_BYTES = 4 << 20
_SPIN_SECONDS = 0.005  # ranks arrive close together, and waking takes longer than that gap
_GLANCE_MILLISECONDS = 200
_MOST_RANKS_READING_ALL = 4


class SharedMemoryCommunicator(Communicator):
    def __init__(self, group: Any, finish: Callable[[Any], object], check: Callable[[], None], folder: Path) -> None:
        """A collective. `check` raises if a rank is lost."""
        super().__init__(group, finish)
        header = -(-8 * (self.ranks + 1) // mmap.PAGESIZE) * mmap.PAGESIZE
        own = folder / f"trays-{self.rank}"
        self._check = check
        self._turn = 0
        own.write_bytes(bytes(2 * (header + TRAY_BYTES)))  # not sparse, so that a full disk is an error now
        os.mkfifo(own.with_name(f"bell-{self.rank}"))
        Communicator(group, finish).all_gather_object(None)
        trays = [
            np.memmap(folder / f"trays-{rank}", np.uint8, "r+").view(np.ndarray).reshape(2, -1)
            for rank in range(self.ranks)
        ]
        self._cuts = [[pair[turn, :header].view(np.int64) for pair in trays] for turn in range(2)]
        self._trays = [[pair[turn, header:] for pair in trays] for turn in range(2)]
        bells = [os.open(folder / f"bell-{rank}", os.O_RDWR | os.O_NONBLOCK) for rank in range(self.ranks)]
        for bell in bells:
            weakref.finalize(self, os.close, bell).atexit = False
        self._bell = bells.pop(self.rank)
        self._others = bells
        self._listener = select.poll()
        self._listener.register(self._bell, select.POLLIN)

    def _meet(self) -> None:
        """A ring may be that of the next meeting, but then somebody has already heard all of this one's."""
        for bell in self._others:
            os.write(bell, b"!")
        awaited = len(self._others)
        sleep_from = time.perf_counter() + _SPIN_SECONDS
        while awaited:
            spinning = time.perf_counter() < sleep_from
            if self._listener.poll(0 if spinning else _GLANCE_MILLISECONDS):
                awaited -= len(os.read(self._bell, awaited))
            elif spinning:
                os.sched_yield()
            else:
                self._check()

    def exchange(self, x: torch.Tensor, sent: Sequence[int], received: Sequence[int]) -> torch.Tensor:
        self._turn ^= 1
        cuts = self._cuts[self._turn]
        trays = self._trays[self._turn]
        row = math.prod(x.shape[1:]) * x.element_size()
        cuts[self.rank][1 : self.ranks + 1] = [rows * row for rows in itertools.accumulate(sent)]
        if 0 < x.nbytes <= TRAY_BYTES:
            trays[self.rank][: x.nbytes] = x.view(-1).view(torch.uint8).numpy()
        self._meet()
        if any(own[self.ranks] > TRAY_BYTES for own in cuts):
            return super().exchange(x, sent, received)
        arrivals = x.new_empty((sum(received), *x.shape[1:]))
        if arrivals.numel():
            runs = [tray[own[self.rank] : own[self.rank + 1]] for tray, own in zip(trays, cuts, strict=True)]
            np.concatenate(runs, out=arrivals.view(-1).view(torch.uint8).numpy())
        return arrivals

    def sum(self, x: torch.Tensor) -> None:
        if self.ranks > _MOST_RANKS_READING_ALL or x.dtype != torch.float32:
            super().sum(x)
            return
        values = x.numpy().reshape(-1)
        for start in range(0, len(values), TRAY_BYTES // 4):
            self._turn ^= 1
            own = values[start : start + TRAY_BYTES // 4]
            terms = [tray[: own.nbytes].view(np.float32) for tray in self._trays[self._turn]]
            terms[self.rank][:] = own
            self._meet()
            np.add(terms[0], terms[1], out=own)
            for term in terms[2:]:
                own += term
