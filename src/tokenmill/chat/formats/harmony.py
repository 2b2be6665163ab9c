"""Harmony, the format of gpt-oss. The recipient of a call may also come before the channel.

<|channel|>analysis<|message|>reasoning<|end|>
<|start|>assistant<|channel|>commentary<|message|>a preamble<|end|>
<|start|>assistant<|channel|>commentary to=functions.f <|constrain|>json<|message|>{...}<|call|>

<|channel|>final<|message|>the answer<|return|>
"""

from .. import history
from ..call_rules import CallRules
from ..events import ReasoningDelta, TextDelta
from ..messages import Message
from ..scanner import END, Reading, Scanner, TextKind
from .base import BARE
from .series import ASSISTANT, CHANNEL, MESSAGE, START, Header, SeriesFormat

CONSTRAIN = "<|constrain|>"
FUNCTIONS = "functions."


class Harmony(SeriesFormat):
    signature = (CHANNEL, MESSAGE, "<|call|>")
    message_end = "<|end|>"
    call_markers = (START, CHANNEL, CONSTRAIN, MESSAGE, message_end)
    ends = ("<|call|>", "<|return|>")
    reasoning_header = f"{CHANNEL}analysis{MESSAGE}"
    answer_header = f"{CHANNEL}final{MESSAGE}"
    preamble_header = f"{CHANNEL}commentary{MESSAGE}"
    reasoning = ASSISTANT + reasoning_header, message_end
    efforts = ("low", "medium", "high")
    call_form = f"{CHANNEL}commentary to={FUNCTIONS}{{name}} {CONSTRAIN}json{MESSAGE}{{arguments}}"
    call_separator = message_end + ASSISTANT

    def kind_of(self, header: Header) -> TextKind:
        return ReasoningDelta if header.channel == "analysis" else TextDelta

    def is_to_tool(self, header: Header) -> bool:
        return header.recipient not in ("", "assistant", "user")

    def read_message_calls(self, scanner: Scanner, recipient: str) -> Reading[None]:
        """The model may also address tools that it was trained with, such as `python`, which are not ours to call."""
        name = recipient.removeprefix(FUNCTIONS)
        if not name or (name == recipient and name not in scanner.tools):
            return
        if (yield from scanner.skip_spaces()) == END and scanner.stopped:
            scanner.begin_call(name, "{}")
        else:
            yield from scanner.read_arguments(name)

    def _header_end(self, rules: CallRules) -> str:
        types = " | ".join(map(rules.text, (" json", f" {CONSTRAIN}json", f"{CONSTRAIN}json")))
        return f"({types})? {rules.marker(MESSAGE)}"

    def answer_rule(self, rules: CallRules) -> str:
        return f"{rules.text(CHANNEL + 'final')} {self._header_end(rules)}"

    def call_rules(self, rules: CallRules) -> dict[str, str]:
        header_end = rules.rule(self._header_end(rules))

        def write(name: str, arguments: str) -> str:
            channel = f"{CHANNEL}commentary"
            recipient = f" to={FUNCTIONS}{name}"
            return f"({rules.text(channel + recipient)} | {rules.text(recipient + channel)}) {header_end} {arguments}"

        return {BARE: rules.several(rules.any_call(write), rules.text(self.call_separator))}

    def without_preambles(self, messages: list[Message]) -> list[Message]:
        """The template has one place for text before a call, in the channel of reasoning."""
        return history.with_preambles_as_reasoning(messages)
