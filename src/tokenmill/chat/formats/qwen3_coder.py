"""Qwen3-Coder, Qwen3.5 and later, and Nemotron 3.

<tool_call>
<function=f>
<parameter=x>
a value
</parameter>
</function>
</tool_call>
"""

from ...structured_output import lark_string
from ..call_rules import CallRules
from ..parameters import ParameterTags
from ..scanner import Reading, Scanner
from .base import TaggedFormat
from .hermes import CLOSE, OPEN, tagged

FUNCTION = "<function="
FUNCTION_END = "</function>"
PARAMETER = "<parameter="
PARAMETER_END = "</parameter>"


class Qwen3Coder(TaggedFormat):
    signature = (OPEN, FUNCTION, PARAMETER)
    call_markers = (OPEN, CLOSE)
    keywords = (FUNCTION, FUNCTION_END, PARAMETER, PARAMETER_END)
    openers = (OPEN, FUNCTION)  # the model often leaves out the first
    tags = ParameterTags(
        key=PARAMETER, key_end=(">",), value_end=PARAMETER_END, call_end=FUNCTION_END, between="\n", padding="\n"
    )
    call_form = f"{OPEN}\n{FUNCTION}{{name}}>\n{{arguments}}{FUNCTION_END}\n{CLOSE}"
    call_separator = "\n"

    def read_calls(self, scanner: Scanner) -> Reading[None]:
        marked = yield from scanner.accept(OPEN)
        if (yield from scanner.accept(FUNCTION)):
            name = yield from scanner.read_name()
            if not name or not (marked or name in scanner.tools) or not (yield from scanner.accept(">")):
                return
            if (yield from self.tags.read_call(scanner, name, CLOSE)):
                yield from scanner.drop_any(CLOSE)
        elif (yield from scanner.read_json_call(marked)):
            yield from scanner.drop_any(CLOSE)

    def call_rules(self, rules: CallRules) -> dict[str, str]:
        def write(name: str, arguments: str) -> str:
            head = lark_string(f"{name}>\n")
            return f"{head} {arguments} {lark_string(FUNCTION_END)}"

        function = rules.any_call(write, self.tags.syntax)
        return {
            OPEN: tagged(rules, f"{lark_string(FUNCTION)} {function}"),
            FUNCTION: f"{function} (SPACE? {rules.marker(CLOSE)})?",
        }
