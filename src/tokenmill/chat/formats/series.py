"""What Harmony and Muse Glimmer share: a reply is a series of messages, and a header says what each one is.

HEADER<|message|>text END<|start|>assistant HEADER<|message|>text
"""

import abc
from typing import ClassVar, NamedTuple

from ..call_rules import CallRules
from ..events import ReasoningDelta, TextDelta
from ..reasoning import Place
from ..scanner import END, Reading, Scanner, TextKind
from .base import ChatFormat

START = "<|start|>"
MESSAGE = "<|message|>"
CHANNEL = "<|channel|>"
ASSISTANT = START + "assistant"  # as the prompt ends

_MOST_WORDS = 8  # in a header


class Header(NamedTuple):
    channel: str
    recipient: str


class SeriesFormat(ChatFormat):
    """Its `call_markers` are all the markers of a header. Its calls have no opener, so their rules are under `BARE`."""

    openers = ()
    message_end: ClassVar[str]  # after a message that another follows
    reasoning_header: ClassVar[str]  # each as it follows `ASSISTANT`
    answer_header: ClassVar[str]
    preamble_header: ClassVar[str]  # of text that calls follow

    @abc.abstractmethod
    def kind_of(self, header: Header) -> TextKind:
        """Returns what the text of a message is, if it is no call."""

    @abc.abstractmethod
    def is_to_tool(self, header: Header) -> bool: ...

    @abc.abstractmethod
    def read_message_calls(self, scanner: Scanner, recipient: str) -> Reading[None]:
        """Reads the calls in a message that `is_to_tool`. What it takes and does not drop is text."""

    def answer_rule(self, rules: CallRules) -> str:
        """Returns the expression of the answer's header."""
        return rules.text(self.answer_header)

    def read_calls(self, scanner: Scanner) -> Reading[None]:
        yield from self.read_reply(scanner, "before", answer_is_last=False)

    def read_reply(self, scanner: Scanner, place: Place, *, answer_is_last: bool) -> Reading[None]:
        """Reads all messages. What turns out to be no header is text of the message in progress.

        If the `answer_is_last`, as under a constraint, nothing in it is taken for a header.
        """
        kind: TextKind = ReasoningDelta if place == "inside" else TextDelta
        written: set[TextKind] = set()
        lead = ""  # what goes before the message's first text
        is_verbatim = answer_is_last and place == "after"
        at_header = place == "before"
        while symbol := (yield from scanner.peek()):
            if not is_verbatim and (at_header or symbol in (self.message_end, START, CHANNEL)):
                at_header = False
                if header := (yield from self._read_header(scanner)):
                    scanner.drop()
                    kind = self.kind_of(header)
                    lead = "\n" * (kind in written)
                    is_verbatim = answer_is_last and kind is TextDelta and not self.is_to_tool(header)
                    if self.is_to_tool(header):
                        lead += yield from self._read_tool_message(scanner, header)
            else:
                scanner.take()
            if scanner.holds_any:
                scanner.pass_on(kind, lead)
                written.add(kind)
                lead = ""

    def _read_tool_message(self, scanner: Scanner, header: Header) -> Reading[str]:
        """Returns what stands for the header if the message holds no call, so that its recipient is not lost."""
        before = scanner.num_calls
        if scanner.tools:
            yield from self.read_message_calls(scanner, header.recipient)
        if scanner.num_calls == before:
            return f"to={header.recipient} "
        if (yield from scanner.skip_spaces()) in (self.message_end, START, END) and not scanner.holds_text:
            scanner.drop()
        return ""

    def _read_header(self, scanner: Scanner) -> Reading[Header | None]:
        """Reads from the end of a message to the start of the next one's text. Of two channels, the last counts."""
        channel = ""
        recipient = ""
        marker = ""
        has_begun = False  # whether it can no longer be prose
        num_words = 0
        while symbol := (yield from scanner.skip_spaces()):
            if symbol in self.call_markers:
                if (marker := scanner.take()) == MESSAGE:
                    return Header(channel=channel, recipient=recipient)
                has_begun |= marker != self.message_end
                continue
            word = yield from scanner.read_name()
            num_words += 1
            if word == "to" and (yield from scanner.accept("=")):
                recipient = yield from scanner.read_name()
                has_begun = True
            elif word == "to" and not (yield from scanner.peek()) and not scanner.stopped:
                break
            elif not word or not has_begun:
                return None
            elif marker == CHANNEL:
                channel = word
            if num_words > _MOST_WORDS:
                return None
            marker = ""
        if not (scanner.stopped and num_words > 1):  # a header that a limit has cut is no text
            scanner.drop()
        return None
