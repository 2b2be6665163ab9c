"""The engine's side of a constraint. Once one is compiled, nothing here waits, except `wait_for_masks`."""

import contextlib
import itertools
import os
import select
import threading
import time
import weakref
from collections.abc import Callable, Collection, Hashable, Iterator

from .. import limits
from .fork_server import ForkServer, Vocabulary
from .grammar import Grammar
from .wire import Kind, Message, take_messages

_QUICK_SECONDS = 0.25  # nearly every grammar compiles in this time. The others queue, so that they share one core
_QUICK_AT_ONCE = 4  # for each client
_POLL_SECONDS = 0.05  # between looks at whether the client is still there
_KEPT_PROCESSES = 64  # beyond so many, a constraint gives up its process until its request starts to run
_ENDED = (
    f"it is too complex or too deep; the limits are {limits.CONSTRAINT_SECONDS} s to compile, "
    f"{limits.MASK_SECONDS} s for a token, and {limits.CONSTRAINT_MEMORY_BYTES >> 20} MiB"
)


class Cancelled(Exception):
    """Nobody is waiting for the constraint any more."""


class _Process:
    """A process that holds one compiled grammar. It is killed when this object is dropped."""

    def __init__(self, server: ForkServer, grammar: bytes, seconds: float) -> None:
        number, self._socket = server.fork()
        weakref.finalize(self, server.kill, number)
        weakref.finalize(self, self._socket.close)
        self.answers: dict[int, Message] = {}  # for each sequence, the one that it has not taken yet
        self.ended = False
        self._unsent = bytearray()
        self._received = bytearray()
        self.send(Message(Kind.COMPILE, value=round(1000 * seconds), payload=grammar))

    def send(self, message: Message) -> None:
        self._unsent += message.to_bytes()
        self._flush()

    def _flush(self) -> None:
        with contextlib.suppress(BlockingIOError, ConnectionError):  # reading finds out that the process has ended
            del self._unsent[: self._socket.send(self._unsent)]

    def exchange(self) -> None:
        """Sends and receives what it can without waiting."""
        if self._unsent:
            self._flush()
        try:
            while data := self._socket.recv(1 << 16):
                self._received += data
            self.ended = True
        except BlockingIOError:
            pass
        except ConnectionError:
            self.ended = True
        self.answers |= {message.sequence: message for message in take_messages(self._received)}

    @staticmethod
    def wait(processes: Collection["_Process"], seconds: float) -> None:
        """Returns when one of them has news, or after `seconds`."""
        poller = select.poll()
        for process in processes:
            poller.register(process._socket, select.POLLIN | select.POLLOUT * bool(process._unsent))
        if seconds < 0.001:  # poll would wait a whole millisecond
            time.sleep(seconds / 2)
            seconds = 0
        ready = {descriptor for descriptor, _ in poller.poll(int(1000 * seconds))}
        for process in processes:
            if process._socket.fileno() in ready:
                process.exchange()


class Constraint:
    """A compiled grammar, which the sequences of one request share."""

    def __init__(self, first_mask: bytes, process: _Process | None, start: Callable[[], _Process]) -> None:
        self.first_mask = first_mask
        self._process = process
        self._start = start
        self._numbers = itertools.count(1)

    @property
    def has_process(self) -> bool:
        return self._process is not None

    @property
    def process(self) -> _Process:
        self._process = self._process or self._start()
        return self._process

    def matcher(self) -> "Matcher":
        return Matcher(self, next(self._numbers))


class Matcher:
    """A matcher tracks one output through its grammar. After `advance`, its other members wait until it is `ready`."""

    def __init__(self, constraint: Constraint, number: int) -> None:
        self.mask = constraint.first_mask  # a bit for each token that may come next, least significant first
        self._constraint = constraint
        self._number = number
        self._process: _Process | None = None

    def advance(self, token: int) -> None:
        self._process = self._constraint.process
        self._process.send(Message(Kind.ADVANCE, self._number, token))

    @property
    def has_process(self) -> bool:
        """Whether the constraint has its process. Without one, the first `advance` compiles the grammar again."""
        return self._constraint.has_process

    @property
    def ready(self) -> bool:
        return self._process is None or self._number in self._process.answers or self._process.ended

    def take_answer(self) -> bool:
        """Updates the mask. Returns whether the output is complete, and raises ValueError if it cannot go on."""
        assert self._process is not None
        answer = self._process.answers.pop(self._number, None)
        if answer is None or answer.kind == Kind.ERROR:
            cause = _ENDED if answer is None else answer.payload.decode()
            raise ValueError(f"the output cannot go on within its constraint: {cause}")
        self.mask = answer.payload
        return answer.kind == Kind.COMPLETE

    def close(self) -> None:
        if self._process:
            self._process.send(Message(Kind.FORGET, self._number))


def wait_for_masks(matchers: Collection[Matcher], seconds: float) -> None:
    """Returns when all are ready, or after `seconds`."""
    deadline = time.perf_counter() + seconds
    while busy := {matcher._process for matcher in matchers if matcher._process and not matcher.ready}:
        left = deadline - time.perf_counter()
        _Process.wait(busy, max(left, 0))
        if left <= 0:
            return


class _ClientLanes:
    """One of a client's slow grammars at a time queues with those of other clients."""

    def __init__(self) -> None:
        self.quick = threading.Semaphore(_QUICK_AT_ONCE)
        self.slow = threading.Semaphore()


@contextlib.contextmanager
def _taking_a_turn(lane: threading.Semaphore, cancelled: Callable[[], bool]) -> Iterator[None]:
    while not lane.acquire(timeout=_POLL_SECONDS):
        if cancelled():
            raise Cancelled
    try:
        yield
    finally:
        lane.release()


class GrammarCompiler:
    """Compiles constraints for one vocabulary, which is indexed at the first of them. Threads may share it."""

    def __init__(self, vocabulary: Callable[[], Vocabulary]) -> None:
        self._vocabulary = vocabulary
        self._reset()

    def _reset(self) -> None:
        self._owner = os.getpid()
        self._server: ForkServer | None = None
        self._starting = threading.Lock()
        self._lanes: weakref.WeakValueDictionary[Hashable, _ClientLanes] = weakref.WeakValueDictionary()
        self._slow_lane = threading.Semaphore()
        self._processes: weakref.WeakSet[_Process] = weakref.WeakSet()

    def compile(
        self, grammar: Grammar, client: Hashable = None, cancelled: Callable[[], bool] = lambda: False
    ) -> Constraint:
        """Raises ValueError if the grammar cannot be enforced, and `Cancelled` soon after `cancelled()` is true."""
        if os.getpid() != self._owner:  # the server, and perhaps the locks, are the parent's
            self._reset()
        encoded = grammar.to_bytes()
        with self._starting:
            lanes = self._lanes.setdefault(client, _ClientLanes())
        with _taking_a_turn(lanes.quick, cancelled):
            process, answer = self._attempt(encoded, _QUICK_SECONDS, cancelled)
        if answer is None:
            with _taking_a_turn(lanes.slow, cancelled), _taking_a_turn(self._slow_lane, cancelled):
                process, answer = self._attempt(encoded, limits.CONSTRAINT_SECONDS, cancelled)
        if answer is None or answer.kind == Kind.ERROR:
            del process  # or the traceback keeps it alive
            raise ValueError(f"{grammar.label} cannot be enforced: {answer.payload.decode() if answer else _ENDED}")
        return Constraint(
            first_mask=answer.payload,
            process=process if len(self._processes) <= _KEPT_PROCESSES else None,
            start=lambda: self._start(encoded, 2 * limits.CONSTRAINT_SECONDS),  # it has passed, and must do so again
        )

    def _start(self, grammar: bytes, seconds: float) -> _Process:
        with self._starting:
            if self._server is None or not self._server.usable:
                self._server = ForkServer(self._vocabulary())
            process = _Process(self._server, grammar, seconds)
            self._processes.add(process)
            return process

    def _attempt(
        self, grammar: bytes, seconds: float, cancelled: Callable[[], bool]
    ) -> tuple[_Process, Message | None]:
        process = self._start(grammar, seconds)
        while not (process.answers or process.ended):
            if cancelled():
                del process
                raise Cancelled
            _Process.wait([process], _POLL_SECONDS)
        return process, process.answers.pop(0, None)
