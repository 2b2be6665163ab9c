"""Standard input as the source of a prompt, or of a conversation's messages."""

import contextlib
import fcntl
import io
import os
import select
import sys
import termios
import time
import tty
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any, cast

from .. import limits
from ..files import decode_text, encoding_of
from ..terminal import unfiltered

WAIT_SECONDS = 10  # for the first byte, if the prompt is an argument


def is_terminal() -> bool:
    return sys.stdin is not None and sys.stdin.isatty()


def is_redirected() -> bool:
    """Whether it is a file, a pipe or the like. Under nohup it is open only for writing, which counts as closed."""
    if sys.stdin is None or sys.stdin.isatty():
        return False
    return fcntl.fcntl(sys.stdin, fcntl.F_GETFL) & os.O_ACCMODE != os.O_WRONLY


def is_ready(deadline: float = 0.0) -> bool:
    """Whether data or its end arrives by `deadline`, a time on `time.monotonic`. A file is always ready."""
    return bool(select.select([sys.stdin], [], [], max(deadline - time.monotonic(), 0))[0])


def has_data() -> bool:
    """Whether a byte can be read without waiting."""
    return is_ready() and bool(_buffer().peek(1))


def _buffer() -> io.BufferedReader:
    return cast(io.BufferedReader, sys.stdin.buffer)


def _check_size(size: int, what: str) -> None:
    if size > limits.STDIN_BYTES:
        raise ValueError(f"{what} is longer than the limit of {limits.STDIN_BYTES >> 20} MiB")


def read_all() -> str:
    content = b"" if sys.stdin is None else _buffer().read(limits.STDIN_BYTES + 1)
    _check_size(len(content), "standard input")
    return decode_text(content, "standard input")


def piped_messages() -> Generator[str, None, None]:
    """Yields each line as soon as it has arrived, so that a program can converse through pipes."""
    if sys.stdin is None:
        return
    lines = io.TextIOWrapper(_buffer(), encoding_of(_buffer().peek(2)), newline="\n")
    try:
        while line := lines.readline(limits.STDIN_BYTES + 1):
            _check_size(len(line), "a line of standard input")
            yield line.strip()
    except UnicodeDecodeError as error:
        raise ValueError(f"standard input is truncated, or neither UTF-8 nor UTF-16: {error}") from None


@contextlib.contextmanager
def keeping_typeahead() -> Iterator[None]:
    """Puts the terminal into cbreak mode, since its usual mode cuts text pasted ahead at 4095 bytes a line."""
    if not is_terminal():
        yield
        return
    usual = termios.tcgetattr(sys.stdin)
    try:
        tty.setcbreak(sys.stdin, termios.TCSANOW)
        yield
    finally:
        termios.tcsetattr(sys.stdin, termios.TCSANOW, usual)


def typed_messages(commands: tuple[str, ...], history: Path | None) -> Generator[str, None, None]:
    """Yields each message from a line editor. Pasted lines are one message, and Alt-Enter starts a new line."""
    from prompt_toolkit import PromptSession
    from prompt_toolkit.history import FileHistory
    from prompt_toolkit.key_binding import KeyBindings
    from prompt_toolkit.output import create_output

    keys = KeyBindings()

    @keys.add("enter")
    def send(event: Any) -> None:
        # Not every terminal marks a paste, and none does between prompts. A paste has more text behind its line ends.
        pasted = event.key_processor.input_queue or is_ready()
        if pasted and event.current_buffer.text.strip().partition(" ")[0] not in commands:
            event.current_buffer.insert_text("\n")
        else:
            event.current_buffer.validate_and_handle()

    keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
    keys.add("c-c")(lambda event: event.current_buffer.reset())  # a press too many must not end the conversation
    keys.add("tab")(lambda event: event.current_buffer.insert_text("\t"))

    output: Any = create_output(unfiltered(sys.stderr if sys.stderr.isatty() else sys.stdout))
    output.enable_cpr = False  # the terminal's report of its cursor would look like more of a paste
    session = PromptSession[str](
        "> ", key_bindings=keys, output=output, history=FileHistory(history) if history else None
    )
    with contextlib.suppress(EOFError):
        while True:
            yield session.prompt().lstrip("\n").rstrip()
