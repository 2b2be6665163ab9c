"""Muse Glimmer. A message goes to `self` (reasoning), to `user`, or to a tool.

 to=self<|message|>reasoning<|eom|><|start|>assistant to=f<|message|><atem:function_calls>
<atem:invoke name="f">
<atem:parameter name="x">a value</atem:parameter>
</atem:invoke>
</atem:function_calls>
"""

from ..call_rules import CallRules
from ..events import ReasoningDelta, TextDelta
from ..messages import Message
from ..parameters import ParameterTags
from ..scanner import Reading, Scanner, TextKind
from .base import BARE, TaggedFormat
from .series import ASSISTANT, MESSAGE, START, Header, SeriesFormat

CALLS = "<atem:function_calls>"
CALLS_END = "</atem:function_calls>"
INVOKE = '<atem:invoke name="'
INVOKE_END = "</atem:invoke>"
PARAMETER = '<atem:parameter name="'
PARAMETER_END = "</atem:parameter>"


class MuseGlimmer(SeriesFormat, TaggedFormat):
    signature = (CALLS, "to=self", MESSAGE)
    message_end = "<|eom|>"
    call_markers = (START, MESSAGE, message_end)
    keywords = (CALLS, CALLS_END, INVOKE, INVOKE_END, PARAMETER, PARAMETER_END)
    ends = ("<|eot|>",)
    reasoning_header = f" to=self{MESSAGE}"
    answer_header = f" to=user{MESSAGE}"
    preamble_header = answer_header
    reasoning = ASSISTANT + reasoning_header, message_end
    efforts = ("low", "medium", "high", "xhigh")
    effort_variable = "reasoning_strength"
    tags = ParameterTags(key=PARAMETER, key_end=('"', ">"), value_end=PARAMETER_END, call_end=INVOKE_END, between="\n")
    call_form = f' to={{name}}{MESSAGE}{CALLS}\n{INVOKE}{{name}}">\n{{arguments}}{INVOKE_END}\n{CALLS_END}'
    call_separator = message_end + ASSISTANT

    def kind_of(self, header: Header) -> TextKind:
        return ReasoningDelta if header.recipient == "self" else TextDelta

    def is_to_tool(self, header: Header) -> bool:
        return header.recipient not in ("", "self", "user", "commentary")

    def read_message_calls(self, scanner: Scanner, recipient: str) -> Reading[None]:
        yield from scanner.accept(CALLS)
        while (yield from scanner.accept(INVOKE)):
            name = yield from scanner.read_name()
            if not (name and (yield from scanner.accept('"')) and (yield from scanner.accept(">"))):
                return
            # The template lists a tool `f` as the recipients `f.*`, which invites the name `f.f`.
            half = name[: len(name) // 2]
            if name == f"{half}.{half}" and name not in scanner.tools:
                name = half
            if not (yield from self.tags.read_call(scanner, name, CALLS_END)):
                return
            yield from scanner.drop_any(CALLS_END, CALLS)

    def call_rules(self, rules: CallRules) -> dict[str, str]:
        def write(name: str, arguments: str) -> str:
            head, tail = self.call_form.split("{arguments}")
            return f"{rules.text(head.format(name=name))} {arguments} {rules.text(tail)}"

        return {BARE: rules.several(rules.any_call(write, self.tags.syntax), rules.text(self.call_separator))}

    def without_preambles(self, messages: list[Message]) -> list[Message]:
        """The template shows no text beside calls, so that gets a message of its own, which leaves the turn open."""
        turns: list[Message] = []
        for turn in messages:
            if "tool_calls" in turn and turn["content"]:
                turns.append({**turn, "tool_calls": [], "end_turn": False})
                turns.append({"role": turn["role"], "content": "", "tool_calls": turn["tool_calls"]})
            else:
                turns.append(turn)
        return turns
