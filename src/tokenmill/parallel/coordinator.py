"""The ranks of one engine: their process groups, and the pulse by which each knows that the others live."""

import contextlib
import ctypes
import os
import signal
import threading
import time
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch

from .communicator import Communicator, dist
from .launch import Launch
from .shared_memory import SharedMemoryCommunicator

_PULSE_SECONDS = 1.0
_SILENCE = timedelta(seconds=20)  # after which a rank counts as dead
_PATIENCE = timedelta(days=3650)  # an idle rank waits for orders as long as the pulse goes on
_GLANCE = timedelta(seconds=0.5)


class RanksLost(ConnectionError):
    """A rank has died or fallen out of step. The engine cannot go on."""


class GroupCoordinator:
    """Rank 0 gives orders. `control` carries those between hosts, and `communicator` tensors between devices."""

    def __init__(self, launch: Launch, store: Any, device: torch.device) -> None:
        self.launch = launch
        self.rank = launch.rank
        self.ranks = launch.ranks
        self.failure: str | None = None
        self.dismissed = False
        self._store = store
        self._closing = threading.Event()
        self._lock = threading.Lock()
        self._owner = os.getpid()
        self.control = self.communicator = Communicator(orders := self._gloo("control"), self._finish)
        self._pulse = self._gloo("pulse")
        self._nccl = None
        if device.type == "cuda":
            nccl = dist.ProcessGroupNCCL
            self._nccl = nccl(dist.PrefixStore("tensors", store), self.rank, self.ranks, nccl.Options())
            self.communicator = Communicator(self._nccl)  # its waits are the GPU's, not the host's
        self._watch = threading.Thread(target=self._keep_pulse, name="ranks' pulse", daemon=True)
        self._watch.start()
        if device.type == "cpu" and launch.folder is not None:
            self.communicator = SharedMemoryCommunicator(orders, self._finish, self.check, Path(launch.folder))

    def _gloo(self, name: str) -> Any:
        gloo = dist.ProcessGroupGloo
        store = dist.PrefixStore(name, self._store)
        if self.launch.folder is None:
            group = gloo(store, self.rank, self.ranks, self._store.timeout)
        else:
            options = gloo._Options()  # the only way to stay on loopback without changing the environment
            options._devices = [gloo.create_device(hostname="127.0.0.1")]
            options._timeout = 3 * _SILENCE
            group = gloo(store, self.rank, self.ranks, options)
        group._set_default_timeout(_SILENCE if name == "pulse" else _PATIENCE)
        return group

    def _keep_pulse(self) -> None:
        """Rank 0 sets the pace, and says with its last beat that the end is meant."""
        ending = torch.zeros(1, dtype=torch.int32, device="cpu")
        try:
            while not (ending.item() or self.failure):
                ending[0] = self.rank == 0 and self._closing.wait(_PULSE_SECONDS)
                self._pulse.allreduce([ending]).wait()
            self.dismissed = not self.failure
        except RuntimeError:
            self.fail()

    def fail(self, cause: str | None = None) -> RanksLost:
        """Ends the ranks that we started. Those of `torchrun` notice that the pulse has stopped."""
        with self._lock:
            if self.failure is None:
                if cause is None and self.launch.children:
                    time.sleep(0.1)  # a process closes its sockets just before it can be seen to have ended
                self.failure = cause or self.launch.ended() or "another rank has ended or stopped answering"
                self.launch.stop_children()
                # Freeing the group, even at exit, would wait for ever for a collective with a rank that is cut off.
                ctypes.pythonapi.Py_IncRef(ctypes.py_object(self.control))
                if self._nccl is not None:
                    self._nccl.abort()
        return RanksLost(f"the model's ranks are lost: {self.failure}")

    def check(self) -> None:
        if self.failure or self.dismissed:
            raise self.fail("they have been dismissed")

    def _finish(self, work: Any) -> None:
        """A rank that is cut off closes no socket, so only the pulse would notice."""
        while True:
            try:
                work.wait(_GLANCE)
                return
            except RuntimeError as error:
                if work.is_completed():
                    try:
                        work.wait()  # it may have finished just after the glance
                        return
                    except RuntimeError:
                        raise self.fail() from error
            self.check()

    @contextlib.contextmanager
    def in_step(self) -> Iterator[None]:
        """Around work that all ranks do together. Ctrl-C waits for its end, and an error is the end of the crew."""
        self.check()
        interrupts: list[int] = []
        handler = signal.getsignal(signal.SIGINT)
        if deferred := callable(handler) and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGINT, lambda number, frame: interrupts.append(number))
        try:
            yield
        except RanksLost:
            raise
        except BaseException as error:
            self.fail(f"rank {self.rank} failed in the middle of a step: {error!r}")
            raise
        finally:
            if deferred:
                signal.signal(signal.SIGINT, handler)
        if interrupts:
            signal.raise_signal(signal.SIGINT)

    def dismiss(self) -> None:
        """Only rank 0 has a say, and no forked copy of it."""
        if self.rank == 0 and os.getpid() == self._owner:
            self._closing.set()
            if threading.current_thread() is not self._watch:
                self._watch.join(2 * _PULSE_SECONDS)
            self.launch.stop_children()
