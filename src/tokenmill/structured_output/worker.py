"""The program of the fork server, and of the process that it forks for each constraint."""

import contextlib
import gc
import os
import resource
import signal
import socket
import sys
import time
from pathlib import Path

from llguidance import LLMatcher, LLTokenizer

from .. import limits
from .compiler import compile_grammar, first_line, index_vocabulary
from .fork_server import ORDER, Vocabulary
from .grammar import Grammar
from .wire import Kind, Message, take_messages

_STACK_BYTES = 64 << 20  # llguidance recurses once for each level of a grammar
_NICENESS = 5
_LOWEST_PRIORITY = 19
# A constraint whose masks take more than this, after a start that may be slow, runs only when a core is spare.
_USUAL_MASK_SECONDS = 0.005
_WARM_UP_SECONDS = 0.25


def _confine() -> None:
    """Whatever a grammar does, it can then end only this process, and the system ends it first if memory is short."""
    for kind, wanted in (
        (resource.RLIMIT_CORE, 0),
        (resource.RLIMIT_DATA, limits.CONSTRAINT_MEMORY_BYTES),
        (resource.RLIMIT_STACK, _STACK_BYTES),
    ):
        _, hard = resource.getrlimit(kind)
        with contextlib.suppress(ValueError):  # the hard limit is lower already
            resource.setrlimit(kind, (wanted, hard))
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    os.nice(_NICENESS)


class _Session:
    """One grammar, and where each of a request's sequences stands in it."""

    def __init__(self, tokenizer: LLTokenizer) -> None:
        self._tokenizer = tokenizer
        self._matchers: dict[int, LLMatcher] = {}
        self._credit = _WARM_UP_SECONDS

    def answer(self, message: Message) -> Message | None:
        """SIGPROF has no handler, so the timers kill the process even in native code."""
        try:
            if message.kind == Kind.COMPILE:
                signal.setitimer(signal.ITIMER_PROF, message.value / 1000)
                return self._compile(Grammar.from_bytes(message.payload))
            signal.setitimer(signal.ITIMER_PROF, limits.MASK_SECONDS)
            if message.kind == Kind.ADVANCE:
                return self._advance(message.sequence, message.value)
            self._matchers.pop(message.sequence, None)
            return None
        except (ValueError, RecursionError) as error:
            cause = "it is nested too deeply" if isinstance(error, RecursionError) else str(error)
            return Message(Kind.ERROR, message.sequence, payload=cause.encode(errors="replace"))

    def _compile(self, grammar: Grammar) -> Message:
        self._matchers[0], mask = compile_grammar(grammar, self._tokenizer)
        return Message(Kind.MASK, payload=mask)

    def _advance(self, sequence: int, token: int) -> Message:
        began = time.process_time()
        if sequence not in self._matchers:
            self._matchers[sequence] = self._matchers[0].deep_copy()
        matcher = self._matchers[sequence]
        matcher.consume_token(token)
        complete = matcher.is_stopped()
        mask = b"" if complete else matcher.compute_bitmask()
        if matcher.is_error():
            raise ValueError(first_line(matcher.get_error()))
        self._credit += _USUAL_MASK_SECONDS - (time.process_time() - began)
        if self._credit < 0:
            os.setpriority(os.PRIO_PROCESS, 0, _LOWEST_PRIORITY)
        return Message(Kind.COMPLETE if complete else Kind.MASK, sequence, payload=mask)


def _serve(connection: socket.socket, tokenizer: LLTokenizer) -> None:
    _confine()
    session = _Session(tokenizer)
    received = bytearray()
    while data := connection.recv(1 << 16):
        received += data
        for message in take_messages(received):
            if answer := session.answer(message):
                connection.sendall(answer.to_bytes())


def _fork(control: socket.socket, connection: socket.socket, tokenizer: LLTokenizer) -> int:
    if pid := os.fork():
        return pid
    try:
        control.close()
        _serve(connection, tokenizer)
    finally:
        os._exit(0)


def _take_orders(control: socket.socket, tokenizer: LLTokenizer) -> None:
    """A child is reaped only after the order to kill it, so that its pid cannot be another process's by then."""
    children: dict[int, int] = {}
    killed: list[int] = []
    while True:
        order, descriptors, _, _ = socket.recv_fds(control, ORDER.size, 1)
        if not order:
            return
        [number] = ORDER.unpack(order)
        if descriptors:
            with socket.socket(fileno=descriptors[0]) as connection:
                try:
                    children[number] = _fork(control, connection, tokenizer)
                except OSError as error:
                    cause = f"no process can be started for it: {error.strerror}"
                    with contextlib.suppress(OSError):
                        connection.send(Message(Kind.ERROR, payload=cause.encode()).to_bytes())
        elif pid := children.pop(number, None):
            os.kill(pid, signal.SIGKILL)
            killed.append(pid)
        killed = [pid for pid in killed if not os.waitpid(pid, os.WNOHANG)[0]]


def main() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a service manager sends it to all processes, before the drain
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    control = socket.socket(fileno=int(sys.argv[1]))
    [size] = ORDER.unpack(sys.stdin.buffer.read(ORDER.size))
    tokenizer = index_vocabulary(Vocabulary.from_bytes(sys.stdin.buffer.read(size)))
    compile_grammar(Grammar(label="a first grammar", regex=".*"), tokenizer)  # its set-up is then shared by all
    os.dup2(sys.stdout.fileno(), sys.stderr.fileno())  # llguidance's panics quote the grammar
    gc.freeze()  # or a child's first collection copies every page
    try:
        control.send(b"\0")
        _take_orders(control, tokenizer)
    finally:
        os.killpg(0, signal.SIGKILL)  # this process leads a group of its own, with its children


if __name__ == "__main__":
    main()
