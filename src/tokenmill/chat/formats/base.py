"""What a chat format declares."""

import abc
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from ..call_rules import CallRules
from ..history import to_json
from ..messages import Message
from ..scanner import Reading, Scanner

BARE = ""  # stands for the opener of calls that no marker announces
THINK = "<think>", "</think>"


class ChatFormat(abc.ABC):
    """One family's syntax: its markers, a streaming parser, a grammar, and how to write a call."""

    signature: ClassVar[tuple[str, ...]]  # words that the family's chat template holds
    call_markers: ClassVar[tuple[str, ...]]  # tokens, where the vocabulary has them
    keywords: ClassVar[tuple[str, ...]] = ()  # plain text that the parser wants as one symbol
    openers: ClassVar[tuple[str, ...]]  # the markers at which `read_calls` starts
    bare_openers: ClassVar[tuple[str, ...]] = ()  # characters at which it also starts, if no text has come before
    writes_bare: ClassVar[bool] = False  # whether that is the family's own form, and not only a slip
    reasoning: ClassVar[tuple[str, str]] = THINK
    answer: ClassVar[tuple[str, str] | None] = None  # markers around the answer that follows reasoning

    # For templates that do not show calls: `str.format` forms for one call and for all of a turn.
    call_form: ClassVar[str]
    calls_form: ClassVar[str] = "{}"
    call_separator: ClassVar[str] = ""

    @abc.abstractmethod
    def read_calls(self, scanner: Scanner) -> Reading[None]:
        """Reads one call or several, from the opener that comes next. What it takes and does not drop is text."""

    @abc.abstractmethod
    def call_rules(self, rules: CallRules) -> dict[str, str]:
        """Returns the Lark expression of all that follows each opener, or `BARE`. Required calls take the first."""

    def write_arguments(self, arguments: Any) -> str:
        return to_json(arguments)

    def write_calls(self, functions: Sequence[Message], mark: Callable[[str], str]) -> str:
        """Returns the text of a turn's calls. Only the format's own text goes through `mark`, which makes tokens."""
        form = mark(self.call_form)
        calls = (
            form.format(
                name=one["name"], quoted_name=to_json(one["name"]), arguments=self.write_arguments(one["arguments"])
            )
            for one in functions
        )
        return mark(self.calls_form).format(self.call_separator.join(calls))

    def write_example(self) -> str:
        """Returns a call with placeholders, to instruct a model whose template does not."""
        name = "<function name>"
        return self.calls_form.format(self.call_form.format(name=name, quoted_name=name, arguments="<JSON object>"))
