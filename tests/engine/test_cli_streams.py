"""The commands' arguments, their standard input, and what they send to a terminal."""

import codecs
import contextlib
import io
import itertools
import os
import pty
import re
import select
import signal
import subprocess
import sys
import termios
import threading
import warnings

import pytest
import typer.main
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

from tokenmill import cli, progress, terminal
from tokenmill.cli import stdin, text

HOSTILE = "a\x1b]52;c;eA==\x07b\x1b[2J\x9b1A\rc\x08\x7f\td\r\ne"
SHOWN = "a\\x1b]52;c;eA==\\x07b\\x1b[2J\\x9b1A\\rc\\x08\\x7f\td\ne"


class Screen(io.StringIO):
    def isatty(self):
        return True


@contextlib.contextmanager
def protected(kind=Screen):
    with contextlib.redirect_stdout(kind()) as out, contextlib.redirect_stderr(kind()) as err:
        terminal.protect_terminal()
        yield out, err


@given(st.lists(st.integers(0, len(HOSTILE))))
def test_output_is_harmless_however_it_is_cut(cuts):
    ends = [0, *sorted(cuts), len(HOSTILE)]
    with protected() as (out, _):
        for start, stop in itertools.pairwise(ends):
            print(HOSTILE[start:stop], end="", flush=True)
    assert out.getvalue() == SHOWN


def test_a_pipe_gets_text_unchanged():
    with protected(io.StringIO) as (out, err):
        print(HOSTILE, end="")
        print(HOSTILE, end="", file=sys.stderr)
    assert out.getvalue() == err.getvalue() == HOSTILE


def test_diagnostics_are_harmless_and_progress_bars_still_redraw():
    with protected() as (_, err):
        sys.stderr.writelines([f"\x1b[33mWARNING\x1b[0m {HOSTILE}", "\r 5%\x1b[2J", "\x1b[A"])
    assert err.getvalue() == f"WARNING {SHOWN}\r 5%\\x1b[2J\x1b[A"


def test_a_live_line_and_what_is_printed_above_it_are_harmless(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    with protected() as (_, err), progress.stage("Loading \x1b]0;title\x07", True) as report:
        report("tensor \x9b2J")
        print("Warning: \x1b]8;;link\x1b\\ \x90", file=sys.stderr)
    assert not re.search("\x1b]|[\x07\x80-\x9f]", err.getvalue())
    assert all(part in err.getvalue() for part in ("\\x1b]0;title", "\\x9b2J", "\\x1b]8;;link", "\x1b[?25l"))


def _options(command, path=()):
    for name, inner in getattr(command, "commands", {}).items():
        yield from _options(inner, (*path, name))
    if not hasattr(command, "commands"):
        yield from ((path, option) for option in command.params if option.param_type_name == "option")


def test_no_option_of_any_command_drops_a_value():
    root = typer.main.get_command(cli.app)
    refused = set()
    for path, option in _options(root):
        if option.multiple or (option.is_flag and not option.secondary_opts):
            continue
        twice = [*option.opts, *option.secondary_opts] if option.is_flag else [option.opts[0], "1"] * 2
        with pytest.raises(Exception, match=f"{option.opts[0]}.* is given 2 times"):
            root.main([*path, *twice], standalone_mode=False)
        refused.add((*path, option.opts[0]))
    assert {("chat", "--model"), ("serve", "--prefix-cache"), ("bench", "serve", "--url")} <= refused


@pytest.mark.parametrize(("arguments", "name"), [(["caf\udce9"], "PROMPT"), (["a", "--stop", "\udcff"], "--stop")])
def test_invalid_bytes_in_an_argument_are_named(arguments, name):
    result = CliRunner().invoke(cli.app, ["generate", *arguments])
    assert result.exit_code == 2
    assert f"{name} holds bytes that are not valid" in result.output


@pytest.fixture
def heard(llm, monkeypatch):
    """What the commands, run in this process, give the model."""
    prompts = []
    monkeypatch.setattr(text, "load_model", lambda model, engine: llm._loaded)
    reply = {"role": "assistant", "content": "answer"}
    monkeypatch.setattr(text, "answer", lambda session, prompt: prompts.append(prompt) or reply)
    return prompts


@pytest.fixture
def pipe(monkeypatch):
    """The writing end of standard input."""
    reading, writing = os.pipe()
    with open(reading) as reader, open(writing, "wb", buffering=0) as writer:
        monkeypatch.setattr(sys, "stdin", reader)
        yield writer


def command(*arguments):
    cli.app(list(arguments), standalone_mode=False)


def send(pipe, content):
    pipe.write(content)
    pipe.close()


SAVED = {
    "UTF-8": "café\nau lait\n".encode(),
    "BOM and CRLF": codecs.BOM_UTF8 + "café\r\nau lait\r\n".encode(),
    "UTF-16": "café\r\nau lait\r\n".encode("utf-16"),
}


@pytest.mark.parametrize("kind", SAVED)
def test_the_argument_and_standard_input_both_reach_the_model(heard, pipe, kind):
    send(pipe, SAVED[kind])
    command("generate", "Summarise this", "--stop", "a", "--stop", "b")
    assert heard == [[{"role": "user", "content": "Summarise this\n\ncafé\nau lait\n"}]]


@pytest.mark.parametrize("kind", SAVED)
def test_each_piped_line_is_a_message(heard, pipe, kind):
    send(pipe, SAVED[kind])
    command("chat")
    assert [message["content"] for message in heard[-1]] == ["café", "answer", "au lait"]


@pytest.mark.parametrize("arguments", [["generate", "hi"], ["chat"]], ids=["generate", "chat"])
@pytest.mark.parametrize(("content", "message"), [(b"caf\xe9\n", "neither UTF-8 nor UTF-16"), (b"a" * 99, "limit")])
def test_bad_standard_input_is_refused(heard, pipe, monkeypatch, arguments, content, message):
    monkeypatch.setattr("tokenmill.limits.STDIN_BYTES", 98)
    send(pipe, content)
    with pytest.raises(ValueError, match=f"standard input .*{message}"):
        command(*arguments)
    assert not heard


@pytest.mark.parametrize(("options", "seconds"), [([], 600), (["--stdin"], 0)])
def test_a_slow_writer_is_waited_for(heard, pipe, monkeypatch, options, seconds):
    monkeypatch.setattr(stdin, "WAIT_SECONDS", seconds)
    threading.Timer(0.3, send, [pipe, b"text"]).start()
    command("generate", "--raw", "hi", *options)
    assert heard == ["hi\n\ntext"]


def test_a_silent_pipe_does_not_hang_a_job(heard, pipe, monkeypatch):
    monkeypatch.setattr(stdin, "WAIT_SECONDS", 0)
    with pytest.warns(UserWarning, match="standard input is silent"):
        command("generate", "--raw", "hi")
    assert heard == ["hi"]


def test_text_that_comes_too_late_fails_the_command(heard, pipe, monkeypatch):
    monkeypatch.setattr(stdin, "WAIT_SECONDS", 0)
    monkeypatch.setattr(text, "answer", lambda *arguments: pipe.write(b"late"))
    with warnings.catch_warnings(action="ignore"), pytest.raises(ValueError, match="too late"):
        command("generate", "hi")


def test_standard_input_can_be_left_unread_closed_or_unreadable(heard, pipe, monkeypatch):
    send(pipe, b"the next job's")
    command("generate", "--raw", "hi", "--no-stdin")
    assert sys.stdin.read() == "the next job's"
    with open(os.open(os.devnull, os.O_WRONLY)) as as_nohup_leaves_it:
        for stream in (None, as_nohup_leaves_it):
            monkeypatch.setattr(sys, "stdin", stream)
            command("generate", "--raw", "hi")
    assert heard == ["hi"] * 3


# The whole command but for a model, which repeats a hostile text and reports what it was told.
_PARROT = f"""
import fcntl, sys, termios, time, types
from tokenmill import cli
from tokenmill.cli import chat, text

def answer(session, messages):
    told = messages[-1]["content"]
    try:  # Ctrl-C comes as soon as the line is out
        print({HOSTILE!r}, f"<{{len(messages)}} {{len(told)}} {{told[-20:]!r}}>", flush=True)
        while told == "slowly":
            time.sleep(0.01)  # one long sleep would outlast a signal that came just before it
    except KeyboardInterrupt:
        raise text.Interrupted("so far") from None
    return {{"role": "assistant", "content": ""}}

def start(*options):
    print("loading", flush=True)
    return types.SimpleNamespace(encoder=types.SimpleNamespace(has_template=True))

import signal
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits it as ignored
fcntl.ioctl(0, termios.TIOCSCTTY, 0)
text.start_session, text.answer = start, answer
chat.Conversation._first_turn = lambda self, question: 0
chat.Conversation._as_reply = lambda self, messages, begun: {{"role": "assistant", "content": begun}}
cli.main()
"""


class Session:
    def __init__(self, *arguments):
        self.master, slave = pty.openpty()
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), slave)
        environment = os.environ | {"TERM": "xterm"}
        self.process = subprocess.Popen(
            [sys.executable, *arguments], start_new_session=True, env=environment, **streams
        )
        os.close(slave)
        self.seen = b""
        self._searched = 0

    def type(self, keys):
        threading.Thread(target=os.write, args=[self.master, keys.encode()], daemon=True).start()

    def expect(self, wanted):
        while (at := self.seen.find(wanted.encode(), self._searched)) < 0:
            assert select.select([self.master], [], [], 120)[0], self.seen[-500:]
            self.seen += os.read(self.master, 1 << 16)
        self._searched = at + len(wanted)

    def close(self):
        self.process.kill()
        self.process.wait()
        os.close(self.master)


def test_chat_on_a_terminal(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    prompt = "\x1b[?2004h"
    with contextlib.closing(Session("-c", _PARROT, "chat")) as session:
        session.expect("loading")
        session.type("x" * 10_000 + "\r")  # ahead of the prompt
        session.expect("<1 10000 ")
        session.expect(prompt)
        session.type("\x1b[200~one\r\ttwo\rthree\x1b[201~\r")
        session.expect("<3 14 'one\\n\\ttwo\\nthree'>")
        session.expect(prompt)
        session.type("slowly\r")
        session.expect("<5 6 ")
        session.type("\x03")
        session.expect("[stopped]")
        session.expect(prompt)
        session.type("never mind\x03/halp\r")
        session.expect("[/halp is no command")
        session.expect(prompt)
        session.type("one\r\ttwo\rthree\r")  # from a terminal that does not mark pastes
        session.expect("<7 14 'one\\n\\ttwo\\nthree'>")
        session.expect(prompt)
        session.type("/clear\rone\x1b\rtwo\r")
        session.expect("<1 7 'one\\ntwo'>")
        session.expect(prompt)
        session.type("\x04")
        assert session.process.wait(120) == 0
        assert termios.tcgetattr(session.master)[3] & termios.ICANON
    assert session.seen.count(SHOWN.replace("\n", "\r\n").encode()) == 5
    assert b"\x1b]52" not in session.seen
    assert (tmp_path / "tokenmill" / "history").stat().st_mode & 0o077 == 0
    with contextlib.closing(Session("-c", _PARROT, "chat")) as session:
        session.expect(prompt)
        session.type("\x12slow")  # Ctrl-R searches what earlier chats were told
        session.expect("ly")


def test_an_error_is_harmless_on_a_terminal(tmp_path):
    (report := tmp_path / "\udc9b\x1b]0;title\x07").write_text("{}")
    with contextlib.closing(Session("-m", "tokenmill", "bench", "chart", str(report), "--out", "a.svg")) as session:
        session.expect("\\udc9b\\x1b]0;title\\x07 is not what")
    assert b"\x1b" not in session.seen


def test_a_closed_pipe_ends_a_command_quietly():
    reading, writing = os.pipe()
    os.close(reading)
    script = "from tokenmill import cli; cli.app.registered_commands[0].callback = lambda: print('text'); cli.main()"
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONUNBUFFERED"}
    with open(writing) as closed:
        done = subprocess.run(
            [sys.executable, "-c", script, "<lambda>"], stdout=closed, stderr=subprocess.PIPE, env=environment
        )
    assert (done.returncode, done.stderr) == (1, b"")


def test_ctrl_c_ends_a_benchmark_whose_server_is_silent():
    script = """
import signal, time
from tokenmill import cli
from tokenmill.bench import serve

def exchange(*arguments, calls=[]):
    calls.append(print("asked", flush=True))
    while len(calls) > 1:
        time.sleep(0.01)

signal.signal(signal.SIGINT, signal.default_int_handler)
serve.Endpoint.exchange, serve.read_stream = exchange, id
cli.main()
"""
    arguments = [sys.executable, "-c", script, "bench", "serve", "--model", "m", "--clients", "1"]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        try:
            assert [process.stdout.readline() for _ in range(2)] == [b"asked\n"] * 2
            process.send_signal(signal.SIGINT)
            assert (process.wait(120), process.stderr.read()) == (130, b"")
        finally:
            process.kill()
