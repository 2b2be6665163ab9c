"""GLM-4.5 to 4.7. Up to 4.6, a newline follows the name and each closing tag.

<tool_call>f<arg_key>x</arg_key><arg_value>a value</arg_value></tool_call>
"""

from dataclasses import replace
from typing import ClassVar

from ..call_rules import CallRules
from ..parameters import ParameterTags
from ..scanner import Reading, Scanner
from .base import TaggedFormat
from .hermes import CLOSE, OPEN

KEY = "<arg_key>"
KEY_END = "</arg_key>"
VALUE = "<arg_value>"
VALUE_END = "</arg_value>"


class Glm47(TaggedFormat):
    signature: ClassVar[tuple[str, ...]] = (OPEN, KEY, VALUE)
    call_markers = (OPEN, CLOSE, KEY, KEY_END, VALUE, VALUE_END)
    openers = (OPEN,)
    ends = ("<|user|>", "<|observation|>")
    tags = ParameterTags(key=KEY, key_end=(KEY_END, VALUE), value_end=VALUE_END, call_end=CLOSE)
    call_form = OPEN + "{name}{arguments}" + CLOSE

    def read_calls(self, scanner: Scanner) -> Reading[None]:
        scanner.take()
        name = yield from scanner.read_name()
        following = yield from scanner.skip_spaces()
        if name and following in (KEY, CLOSE):
            yield from self.tags.read_call(scanner, name)
        elif (yield from scanner.read_arguments(name) if name else scanner.read_json_call(True)):
            yield from scanner.drop_any(CLOSE)

    def call_rules(self, rules: CallRules) -> dict[str, str]:
        def write(name: str, arguments: str) -> str:
            return f"{rules.text(name + self.tags.between)} {arguments} {rules.marker(CLOSE)}"

        return {OPEN: rules.several(rules.any_call(write, self.tags.syntax), f"SPACE? {rules.marker(OPEN)}")}


class Glm45(Glm47):
    signature = (*Glm47.signature, f"{KEY_END}\n{VALUE}")
    tags = replace(Glm47.tags, between="\n")
    call_form = OPEN + "{name}\n{arguments}" + CLOSE
    call_separator = "\n"
