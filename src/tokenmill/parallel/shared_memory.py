"""Shared-memory all-reduce and all-to-all between the CPU ranks of one machine.

Gloo takes about half a millisecond for each, in sockets and in waking its threads, and a step has two for each layer.
Here a rank writes to a buffer of its own, passes a barrier, and reads the others' buffers. The buffers are doubled and
used in turns, so nobody writes to one that is still being read.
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

BUFFER_BYTES = 4 << 20
_SPIN_SECONDS = 0.005  # ranks arrive close together, and waking takes longer than that gap
_POLL_MILLISECONDS = 200
_MAX_ONE_SHOT_RANKS = 4  # up to here, each rank reads all the terms of a sum


class SharedMemoryCommunicator(Communicator):
    def __init__(self, group: Any, finish: Callable[[Any], object], check: Callable[[], None], folder: Path) -> None:
        """Maps every rank's buffers in `folder`, so all ranks must call it. `check` raises if a rank is lost."""
        super().__init__(group, finish)
        header = -(-8 * (self.ranks + 1) // mmap.PAGESIZE) * mmap.PAGESIZE
        own = folder / f"buffers-{self.rank}"
        self._check = check
        self._turn = 0
        own.write_bytes(bytes(2 * (header + BUFFER_BYTES)))  # not sparse, so that a full disk is an error now
        os.mkfifo(own.with_name(f"fifo-{self.rank}"))
        Communicator(group, finish).all_gather_object(None)
        buffers = [
            np.memmap(folder / f"buffers-{rank}", np.uint8, "r+").view(np.ndarray).reshape(2, -1)
            for rank in range(self.ranks)
        ]
        self._offsets = [[pair[turn, :header].view(np.int64) for pair in buffers] for turn in range(2)]
        self._buffers = [[pair[turn, header:] for pair in buffers] for turn in range(2)]
        fifos = [os.open(folder / f"fifo-{rank}", os.O_RDWR | os.O_NONBLOCK) for rank in range(self.ranks)]
        for fifo in fifos:
            weakref.finalize(self, os.close, fifo).atexit = False
        self._own_fifo = fifos.pop(self.rank)
        self._peer_fifos = fifos
        self._poller = select.poll()
        self._poller.register(self._own_fifo, select.POLLIN)

    def _barrier(self) -> None:
        """Writes a byte to every other rank's FIFO, and waits for as many in its own.

        A byte may belong to the next barrier, but its sender has then seen every rank reach this one.
        """
        for fifo in self._peer_fifos:
            os.write(fifo, b"!")
        awaited = len(self._peer_fifos)
        sleep_from = time.perf_counter() + _SPIN_SECONDS
        while awaited:
            spinning = time.perf_counter() < sleep_from
            if self._poller.poll(0 if spinning else _POLL_MILLISECONDS):
                awaited -= len(os.read(self._own_fifo, awaited))
            elif spinning:
                os.sched_yield()
            else:
                self._check()

    def exchange(self, x: torch.Tensor, sent: Sequence[int], received: Sequence[int]) -> torch.Tensor:
        self._turn ^= 1
        offsets = self._offsets[self._turn]
        buffers = self._buffers[self._turn]
        row = math.prod(x.shape[1:]) * x.element_size()
        offsets[self.rank][1 : self.ranks + 1] = [rows * row for rows in itertools.accumulate(sent)]
        if 0 < x.nbytes <= BUFFER_BYTES:
            buffers[self.rank][: x.nbytes] = x.view(-1).view(torch.uint8).numpy()
        self._barrier()
        if any(own[self.ranks] > BUFFER_BYTES for own in offsets):
            return super().exchange(x, sent, received)
        arrivals = x.new_empty((sum(received), *x.shape[1:]))
        if arrivals.numel():
            runs = [buffer[own[self.rank] : own[self.rank + 1]] for buffer, own in zip(buffers, offsets, strict=True)]
            np.concatenate(runs, out=arrivals.view(-1).view(torch.uint8).numpy())
        return arrivals

    def sum(self, x: torch.Tensor) -> None:
        if self.ranks > _MAX_ONE_SHOT_RANKS or x.dtype != torch.float32:
            super().sum(x)
            return
        values = x.numpy().reshape(-1)
        for start in range(0, len(values), BUFFER_BYTES // 4):
            self._turn ^= 1
            own = values[start : start + BUFFER_BYTES // 4]
            terms = [buffer[: own.nbytes].view(np.float32) for buffer in self._buffers[self._turn]]
            terms[self.rank][:] = own
            self._barrier()
            np.add(terms[0], terms[1], out=own)
            for term in terms[2:]:
                own += term
