"""The ranks of one engine: their process groups, and the heartbeat by which each knows that the others live."""

import contextlib
import ctypes
import os
import signal
import threading
import time
from collections.abc import Callable, Collection, Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch

from ..background import in_background
from .communicator import Communicator, dist
from .launch import Launch
from .links import IDLE_TIMEOUT, Letter, Links
from .shared_memory import SharedMemoryCommunicator

_HEARTBEAT_SECONDS = 1.0
_HEARTBEAT_TIMEOUT = timedelta(seconds=20)  # after which a rank counts as dead
_GLANCE = timedelta(seconds=0.5)  # between two checks of the heartbeat, during a collective


class RanksLost(ConnectionError):
    """A rank has died or fallen out of step. The engine cannot go on."""


class GroupCoordinator:
    """Owns an engine's process groups and its heartbeat.

    `control` carries rank 0's messages between hosts, and `communicator` carries tensors between devices.
    """

    def __init__(self, launch: Launch, store: Any, device: torch.device) -> None:
        self.launch = launch
        self.rank = launch.rank
        self.ranks = launch.ranks
        self.failure: str | None = None
        self.dismissed = False
        self._store = store
        self._closing = threading.Event()
        self._lock = threading.Lock()
        self._owner_pid = os.getpid()
        self._links: Links | None = None
        control_group = self._gloo("control")
        self.control = Communicator(control_group, self._finish)
        self.communicator = self.control
        self._heartbeat_group = self._gloo("heartbeat")
        self.graph_holders: list[Callable[[], None]] = []  # each drops the CUDA graphs that it holds
        self._nccl = None
        if device.type == "cuda":
            nccl = dist.ProcessGroupNCCL
            self._nccl = nccl(dist.PrefixStore("tensors", store), self.rank, self.ranks, nccl.Options())
            self.communicator = Communicator(self._nccl)  # its waits are the GPU's, not the host's
        self._heartbeat_thread = threading.Thread(target=self._run_heartbeat, name="heartbeat", daemon=True)
        self._heartbeat_thread.start()
        if device.type == "cpu" and launch.folder is not None:
            self.communicator = SharedMemoryCommunicator(control_group, self._finish, self.check, Path(launch.folder))

    def _gloo(self, name: str) -> Any:
        gloo = dist.ProcessGroupGloo
        store = dist.PrefixStore(name, self._store)
        if self.launch.folder is None:
            group = gloo(store, self.rank, self.ranks, self._store.timeout)
        else:
            options = gloo._Options()  # the only way to stay on loopback without changing the environment
            options._devices = [gloo.create_device(hostname="127.0.0.1")]
            options._timeout = 3 * _HEARTBEAT_TIMEOUT
            group = gloo(store, self.rank, self.ranks, options)
        group._set_default_timeout(_HEARTBEAT_TIMEOUT if name == "heartbeat" else IDLE_TIMEOUT)
        return group

    def link(self, peers: Collection[int], receive: Callable[[int, Letter], None]) -> Links:
        """Returns this rank's links to its `peers`, still unopened. All ranks must call it."""

        def fail(cause: str | None) -> None:
            if cause is None:  # the heartbeat tells a shutdown from a failure
                self._heartbeat_thread.join(3 * _HEARTBEAT_SECONDS * (not self._closing.is_set()))
            if cause or not (self._closing.is_set() or self.dismissed):
                self.fail(cause)

        self._links = Links(self._gloo("links"), peers, receive, fail)
        return self._links

    def _run_heartbeat(self) -> None:
        """All-reduces a flag once a beat. Rank 0 sets the pace, and raises the flag to announce a clean shutdown."""
        ending = torch.zeros(1, dtype=torch.int32, device="cpu")
        try:
            while not (ending.item() or self.failure):
                ending[0] = self.rank == 0 and self._closing.wait(_HEARTBEAT_SECONDS)
                self._heartbeat_group.allreduce([ending]).wait()
            self.dismissed = not self.failure
        except RuntimeError:
            self.fail()

    def fail(self, cause: str | None = None) -> RanksLost:
        """Marks the group as lost, ends the ranks that we started, and returns the error to raise.

        The ranks of `torchrun` notice that the heartbeat has stopped.
        """
        with self._lock:
            if is_first := self.failure is None:
                if cause is None and self.launch.children:
                    time.sleep(0.1)  # a process closes its sockets just before it can be seen to have ended
                self.failure = cause or self.launch.ended() or "another rank has ended or stopped answering"
                self.launch.stop_children()
                # Freeing the group, even at exit, would wait for ever for a collective with a rank that is cut off.
                ctypes.pythonapi.Py_IncRef(ctypes.py_object(self.control))
        if is_first and self._nccl is not None:
            in_background(self._abort_nccl)
        return RanksLost(f"the model's ranks are lost: {self.failure}")

    def _abort_nccl(self) -> None:
        """NCCL waits for every CUDA graph that holds one of its collectives, and even then may take long."""
        for release in self.graph_holders:
            release()
        assert self._nccl is not None
        self._nccl.abort()

    def check(self) -> None:
        """Raises `RanksLost` if a rank has failed or the group has shut down."""
        if self.failure or self.dismissed:
            raise self.fail("they have been dismissed")

    def _finish(self, work: Any) -> None:
        """Waits for a collective, and watches the heartbeat, since a rank that is cut off closes no socket."""
        while True:
            try:
                work.wait(_GLANCE)
                return
            except RuntimeError as error:
                if work.is_completed():
                    try:
                        work.wait()  # it may have finished just after the timeout
                        return
                    except RuntimeError:
                        raise self.fail() from error
            self.check()

    @contextlib.contextmanager
    def in_step(self) -> Iterator[None]:
        """Surrounds work that all ranks do in lockstep. An error in it fails the whole group.

        Every Ctrl-C waits for its end, even a second one, which could interrupt the step of a single process.
        """
        self.check()
        interrupts: list[int] = []
        handler = signal.getsignal(signal.SIGINT)
        deferred = callable(handler) and threading.current_thread() is threading.main_thread()
        if deferred:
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
        """Shuts all ranks down. It does nothing on other ranks than 0, or in a forked copy of rank 0."""
        if self.rank == 0 and os.getpid() == self._owner_pid:
            self._closing.set()
            if threading.current_thread() is not self._heartbeat_thread:
                self._heartbeat_thread.join(2 * _HEARTBEAT_SECONDS)
            self.launch.stop_children()
            if self._links:
                self._links.close()
