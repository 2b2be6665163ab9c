"""OLMo 3. Its markers of reasoning are plain text.

<function_calls>f(x=1, y="a")
g()</function_calls>
"""

from ..call_rules import CallRules
from ..python_calls import python_call, read_python_calls
from ..scanner import Reading, Scanner
from .base import PythonFormat

OPEN = "<function_calls>"
CLOSE = "</function_calls>"


class Olmo3(PythonFormat):
    signature = (OPEN, "<functions>")
    call_markers = (OPEN, CLOSE)
    openers = (OPEN,)
    tools_key = "functions"
    result_role = "environment"
    calls_form = OPEN + "{}" + CLOSE
    call_separator = "\n"

    def read_calls(self, scanner: Scanner) -> Reading[None]:
        scanner.take()
        yield from read_python_calls(scanner, CLOSE, marked=True, needs_brackets=False)

    def call_rules(self, rules: CallRules) -> dict[str, str]:
        calls = rules.several(python_call(rules), r'"\n"')
        return {OPEN: f"{calls} {rules.marker(CLOSE)}"}
