"""The command `chat`: a conversation in the terminal, with its slash commands."""

import bisect
import json
import os
import re
import shlex
import sys
import warnings
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from ..files import read_text, write_atomically
from ..limits import PromptTooLong
from . import stdin, text
from .options import (
    DEFAULT_MODEL,
    MODEL_HELP,
    SAMPLING_OPTIONS,
    OptionValues,
    engine_options,
    is_follower_rank,
    with_option_groups,
)

Messages = list[dict[str, Any]]

_REPLY_SHARE = 4  # a reply is left this fraction of the context, unless --max-tokens asks for less
_QUOTED_CHARACTERS = 40


def _say(note: str) -> None:
    print(f"[{note}]", file=sys.stderr)


class Conversation:
    """Its methods that are named for a slash command take the rest of that line, and their docstrings are the help."""

    def __init__(self, session: text.Session, system: str | None) -> None:
        self._session = session
        self._system = system
        self._turns: list[Messages] = []  # each is a message of the user's and what followed it
        self._dropped = 0  # turns that the model no longer sees
        self._images: Messages = []  # parts that go with the next message

    def _messages(self, first: int, question: Messages) -> Messages:
        earlier = (message for turn in self._turns[first:] for message in turn)
        return [*text.system_messages(self._system), *earlier, *question]

    def _fits(self, messages: Messages, spare: int) -> bool:
        try:
            self._session.encoder.encode(messages, max_tokens=self._session.llm.max_context - spare)
        except PromptTooLong:
            return False
        return True

    def _first_turn(self, question: Messages) -> int:
        """A full context is cut to half. Every cut costs a new prefill, so they should be few."""
        context = self._session.llm.max_context
        spare = min(context // _REPLY_SHARE, self._session.params.max_tokens or context)
        if self._fits(self._messages(self._dropped, question), spare):
            return self._dropped
        turns = range(len(self._turns))
        return bisect.bisect(
            turns, False, self._dropped, key=lambda at: self._fits(self._messages(at, question), context // 2)
        )

    def ask(self, message: str) -> None:
        images, self._images = self._images, []
        self._answer([text.user_message(message, images)])

    def _answer(self, question: Messages) -> None:
        first = self._first_turn(question)
        messages = self._messages(first, question)
        if first > self._dropped and self._fits(messages, 1):
            content = self._turns[first - 1][0]["content"]
            last = " ".join(
                str(content[-1].get("text", "") if content and isinstance(content, list) else content).split()
            )[:_QUOTED_CHARACTERS]
            _say(f'the context is full, so the model no longer sees turns 1 to {first}, up to "{last}"')
            self._dropped = first
        try:
            self._turns.append([*question, text.answer(self._session, messages)])
        except text.Interrupted as stopped:
            self._turns.append([*question, self._as_reply(messages, stopped.text)])
            raise

    def _as_reply(self, messages: Messages, begun: str) -> dict[str, Any]:
        from ..chat import ChatRequest, Reply

        llm, params, encoder, _ = self._session
        parser = ChatRequest(messages=messages).prepare(encoder, params, llm.max_context).new_parser()
        reply = Reply.from_events(parser.feed(begun, "length"))
        return {"role": "assistant", "content": reply.content, "reasoning_content": reply.reasoning or None}

    def _take_last(self) -> Messages:
        if not self._turns:
            raise ValueError("there is no turn yet")
        self._dropped = min(self._dropped, len(self._turns) - 1)
        return self._turns.pop()

    def clear(self, _: str) -> None:
        """/clear            Start over."""
        self._turns = []
        self._images = []
        self._dropped = 0

    def undo(self, _: str) -> None:
        """/undo             Take back the last message and its reply."""
        self._take_last()

    def retry(self, _: str) -> None:
        """/retry            Answer the last message again."""
        self._answer(self._take_last()[:1])

    def image(self, name: str) -> None:
        """/image FILE       Show an image with the next message."""
        encoder = self._session.encoder
        if not encoder.image_reader:
            raise ValueError(f"this model takes no images: {encoder.image_refusal}")
        if not name:
            raise ValueError("/image needs the name of a file")
        # A terminal quotes the name of a file that is dropped on it.
        for one in [name] if os.path.exists(os.path.expanduser(name)) else shlex.split(name):
            self._images.append(text.image_part(one))
        _say(f"images that go with the next message: {len(self._images)}")

    def system(self, message: str) -> None:
        """/system [TEXT]    Set the system message, or remove it."""
        self._system = message or None

    def set(self, line: str) -> None:
        """/set NAME VALUE   Change a sampling setting, as in /set temperature 0.2. Alone, it shows them."""
        params = self._session.params
        names = [option.name for option in SAMPLING_OPTIONS]
        if not line:
            _say(", ".join(f"{name} {json.dumps(getattr(params, name))}" for name in names))
            return
        name, _, value = line.partition(" ")
        if (name := name.replace("-", "_")) not in names:
            raise ValueError(f"the settings are {', '.join(names)}")
        try:
            self._session = self._session._replace(params=replace(params, **{name: json.loads(value)}))
        except json.JSONDecodeError:
            raise ValueError(f'{name} needs a value in JSON, such as 0.5, null or ["."]') from None
        except TypeError as error:
            raise ValueError(str(error)) from None

    def save(self, name: str) -> None:
        """/save FILE        Write the whole conversation to a new file, as JSON."""
        if not name or Path(name).expanduser().is_file():
            raise ValueError("/save needs the name of a file that does not exist yet")
        write_atomically(Path(name), json.dumps(self._messages(0, []), ensure_ascii=False, indent=2).encode())

    def load(self, name: str) -> None:
        """/load FILE        Go on with a conversation that was saved."""
        from ..chat.messages import normalize_messages

        try:
            messages = json.loads(read_text(Path(name).expanduser()))
        except (json.JSONDecodeError, RecursionError) as error:
            raise ValueError(f"{name} is not valid JSON: {error}") from None
        [first, *_], _ = normalize_messages(messages)
        self._system = first["content"] if first["role"] == "system" else None
        self.clear("")
        for message in messages[self._system is not None :]:
            if message["role"] == "user" or not self._turns:
                self._turns.append([])
            self._turns[-1].append(message)

    def help(self, _: str) -> None:
        """/help             Show this."""
        lines = [command.__doc__ for command in _COMMANDS.values()]
        print(*lines, "/exit             End, as Ctrl-D does. Ctrl-C stops a reply.", sep="\n", file=sys.stderr)


_COMMANDS: dict[str, Callable[[Conversation, str], None]] = {
    f"/{name}": getattr(Conversation, name)
    for name in ("clear", "undo", "retry", "image", "system", "set", "save", "load", "help")
}
_EXITS = ("/exit", "/quit", "/bye")


def _history_file() -> Path | None:
    """Returns a file that only this user can read."""
    file = Path(os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state"), "tokenmill", "history")
    try:
        file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        file.touch(mode=0o600)
    except OSError as error:
        warnings.warn(f"what you type is not kept for later: {error}", stacklevel=1)
        return None
    return file


def _converse(conversation: Conversation, history: bool) -> None:
    interactive = stdin.is_terminal()
    commands = (*_COMMANDS, *_EXITS)
    lines = (
        stdin.typed_messages(commands, _history_file() if history else None) if interactive else stdin.piped_messages()
    )
    for line in lines:
        word, _, rest = line.strip().partition(" ")
        if word in _EXITS and not rest:
            return
        try:
            if word in _COMMANDS:
                _COMMANDS[word](conversation, rest.strip())
            elif interactive and re.fullmatch(r"/\w+|/\?", line):
                _say(f"{word} is no command; /help lists them")
            elif line:
                conversation.ask(line)
        except (KeyboardInterrupt, ValueError, OSError) as error:
            if not interactive or isinstance(error, BrokenPipeError):
                raise
            print(f"\n[{str(error) or 'stopped'}]", file=sys.stderr)


@with_option_groups(engine=engine_options(), sampling=SAMPLING_OPTIONS)
def chat(
    named_model: Annotated[str | None, Argument(metavar="[MODEL]", help="As --model.")] = None,
    *,
    model: Annotated[str | None, Option("--model", "-m", help=MODEL_HELP)] = None,
    system: text.System = None,
    history: Annotated[bool, Option(help="Keep what is typed, for the arrow keys and Ctrl-R in later chats.")] = True,
    engine: OptionValues,
    sampling: OptionValues,
) -> None:
    """Talk to a model. /help lists the commands, Ctrl-C stops a reply, and Ctrl-D ends.

    On a terminal, pasted lines are one message, and Alt-Enter starts a new line. From a pipe, each line is a message.
    """
    if named_model is not None and model is not None:
        raise ValueError("the model is given twice: as an argument, and as --model")
    model = next(name for name in (named_model, model, DEFAULT_MODEL) if name is not None)
    if is_follower_rank(engine):
        text.start_session(model, engine, sampling)
    with stdin.keeping_typeahead():
        session = text.start_session(model, engine, sampling)
        if not session.encoder.has_template:
            advice = session.encoder.tokenizer.template_advice
            raise ValueError(f"{model} has no chat template; give --chat-template, or use `tokenmill generate`{advice}")
        _converse(Conversation(session, system), history)
