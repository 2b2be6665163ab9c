"""Turns the text of a reply into events as it streams."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Literal

from .events import CallDelta, End, Event, ReasoningDelta, TextDelta
from .formats import ChatFormat, Generic, SeriesFormat
from .reasoning import BlockParser, Place
from .scanner import Delta, Lexer, Reading, Scanner
from .tools import Tool


class CallParser:
    """Finds the tool calls in a text. What turns out not to be a call is passed on unchanged."""

    def __init__(
        self,
        formats: Sequence[ChatFormat],
        tools: Sequence[Tool],
        *,
        read: Callable[[Scanner], Reading[None]],
        tentative: bool = False,
        enforced: bool = False,
    ) -> None:
        """`read` parses the whole text, in the symbols of `formats`. `Scanner` explains `tentative`."""
        self._lexer = Lexer([word for one in formats for word in (*one.call_markers, *one.keywords, *one.asides)])
        self._scanner = Scanner({tool.name: tool for tool in tools}, tentative, enforced)
        self._reading = read(self._scanner)
        next(self._reading)

    def feed(self, text: str, *, last: bool, keep_calls: bool = True, stopped: bool = False) -> list[Delta]:
        """Returns what can go out now. At the `last` text, tentative calls stand only with `keep_calls`."""
        self._scanner.stopped = stopped
        with contextlib.suppress(StopIteration):
            for symbol in self._lexer.feed(text, last):
                self._reading.send(symbol)
        if last and keep_calls and self._scanner.num_calls and not self._scanner.in_text:
            self._scanner.commit()
        elif last:
            self._scanner.pass_on()
        return self._scanner.take_events()


def _read_text(scanner: Scanner, formats: Sequence[ChatFormat], *, bare: bool, asides: bool) -> Reading[None]:
    """An opener goes to the first of `formats` that has it. With `bare`, a first call needs no marker."""
    callers = [*reversed(formats)] if scanner.tools else []
    marked = {opener: one.read_calls for one in callers for opener in one.openers}
    marked |= {marker: one.read_aside for one in formats for marker in one.asides if asides}
    at_start = marked | {opener: one.read_calls for one in callers for opener in one.bare_openers if bare}
    while symbol := (yield from scanner.skip_spaces()):
        if read := (marked if scanner.in_text else at_start).get(symbol):
            yield from read(scanner)
        else:
            scanner.take()
        if scanner.holds_text:
            scanner.pass_on()


class ReplyParser:
    """Parses one sample of a reply: first its reasoning, then its answer and its calls."""

    def __init__(
        self,
        chat_format: ChatFormat,
        reasoning: tuple[str, str],
        place: Place,
        *,
        tools: Sequence[Tool] = (),
        parallel: bool = True,
        bare: bool = True,
        enforced: bool = False,
        constrained: bool = False,
    ) -> None:
        """The reply starts at `place` relative to the `reasoning` markers.

        `enforced` says that a grammar holds its calls, and `constrained` that one holds its answer.
        """
        self._parallel = parallel
        self._has_calls = False
        self._answer = BlockParser(chat_format.answer, "before") if chat_format.answer else None
        self._calls: CallParser | None = None
        self._unclosed: CallParser | None = None
        if isinstance(chat_format, SeriesFormat):  # whose own reader tells reasoning from the answer
            self._reasoning = BlockParser(reasoning, "after")
            read = functools.partial(chat_format.read_reply, place=place, answer_is_last=constrained)
            self._calls = CallParser([chat_format], tools, read=read, enforced=enforced)
            return
        self._reasoning = BlockParser(reasoning, place, chat_format.reasoning_label)
        # A fine-tune may write the commonest forms whatever its template shows, unless a grammar rules them out.
        formats = [chat_format] if enforced else [chat_format, Generic()]
        asides = bool(chat_format.asides) and not constrained
        if tools or asides:
            read = functools.partial(_read_text, formats=formats, bare=bare, asides=asides)
            self._calls = CallParser(formats, tools, read=read, enforced=enforced)
        # A model may end on a call without closing its reasoning. A grammar does not reach there, so it does not count.
        if tools and not enforced:
            read = functools.partial(_read_text, formats=formats, bare=False, asides=False)
            self._unclosed = CallParser(formats, tools, read=read, tentative=True)

    def feed(self, text: str, finish_reason: Literal["stop", "length"] | None = None) -> list[Event]:
        """Returns the events that can go out now. With a `finish_reason`, the last of them is `End`."""
        last = finish_reason is not None
        reasoning, answer = self._reasoning.feed(text, last=last)
        events = self._reasoning_events(reasoning, finish_reason)
        if self._answer and self._reasoning.has_opened:
            answer = "".join(self._answer.feed(answer, last=last))
        if self._calls:
            events += self._calls.feed(answer, last=last, stopped=finish_reason == "stop")
        elif answer:
            events.append(TextDelta(answer))
        if not self._parallel:
            events = [event for event in events if not isinstance(event, CallDelta) or event.index == 0]
        self._has_calls |= any(isinstance(event, CallDelta) for event in events)
        if finish_reason:
            events.append(End("tool_calls" if self._has_calls and finish_reason == "stop" else finish_reason))
        return events

    def _reasoning_events(self, text: str, finish_reason: str | None) -> list[Event]:
        if self._unclosed is None:
            return [ReasoningDelta(text)] if text else []
        is_closed = self._reasoning.place == "after"
        keep_calls = finish_reason == "stop" and not is_closed
        events = self._unclosed.feed(text, last=is_closed or bool(finish_reason), keep_calls=keep_calls)
        if is_closed:
            self._unclosed = None
        return [ReasoningDelta(event.text) if isinstance(event, TextDelta) else event for event in events]
