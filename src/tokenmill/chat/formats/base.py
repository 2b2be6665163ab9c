"""What a chat format declares."""

import abc
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

from ..call_rules import CallRules
from ..history import to_json
from ..messages import Message
from ..parameters import ParameterTags
from ..python_calls import write_keywords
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
    ends: ClassVar[tuple[str, ...]] = ()  # tokens that end a reply, whether or not the checkpoint lists them

    reasoning: ClassVar[tuple[str, str]] = THINK
    reasoning_label: ClassVar[str] = ""  # a word that follows the opening marker
    reasons_unasked: ClassVar[bool] = False  # whether a model may reason although its template never mentions it
    answer: ClassVar[tuple[str, str] | None] = None  # markers around the answer that follows reasoning
    asides: ClassVar[tuple[str, ...]] = ()  # markers in an answer, at which `read_aside` starts
    efforts: ClassVar[tuple[str, ...]] = ()  # the levels of reasoning effort, where the template would take any word
    effort_variable: ClassVar[str] = "reasoning_effort"

    # For templates that do not read `tools`, or do not know the role `tool`.
    tools_key: ClassVar[str | None] = None  # under which the system message holds the text of `write_tools`
    result_role: ClassVar[str] = "tool"
    result_marker: ClassVar[str] = ""  # a template that shows a result without it gets `with_own_results`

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

    def read_aside(self, scanner: Scanner) -> Reading[None]:
        """Reads what belongs to neither the answer nor a call, from the one of `asides` that comes next."""
        scanner.take()
        yield from ()

    def without_preambles(self, messages: list[Message]) -> list[Message]:
        """Moves the text that comes before a turn's calls, for a template that cannot show it there."""
        return messages

    def with_own_results(self, messages: list[Message]) -> list[Message]:
        """Puts results where the family's first templates read them."""
        return messages

    def write_tools(self, tools: Sequence[Mapping[str, Any]]) -> str:
        return to_json(tools)

    def write_arguments(self, arguments: Any, mark: Callable[[str], str]) -> str:
        return to_json(arguments)

    def write_calls(self, functions: Sequence[Message], mark: Callable[[str], str]) -> str:
        """Returns the text of a turn's calls. Only the format's own text goes through `mark`, which makes tokens."""
        form = mark(self.call_form)
        calls = (
            form.format(
                name=one["name"],
                quoted_name=to_json(one["name"]),
                arguments=self.write_arguments(one["arguments"], mark),
            )
            for one in functions
        )
        return mark(self.calls_form).format(mark(self.call_separator).join(calls))

    def write_example(self) -> str:
        """Returns a call with placeholders, to instruct a model whose template does not."""
        name = "<function name>"
        return self.calls_form.format(self.call_form.format(name=name, quoted_name=name, arguments="<JSON object>"))


class JsonListFormat(ChatFormat):
    """A JSON list of calls follows the first of `call_markers`. A second one, if there is any, ends it."""

    bare_openers = ("[",)
    call_form = '{{"name": {quoted_name}, "arguments": {arguments}}}'
    call_separator = ", "
    call_ending: ClassVar[str] = '"}"'  # the expression of what follows the arguments in a call's object

    def read_calls(self, scanner: Scanner) -> Reading[None]:
        opening, *closing = self.call_markers
        marked = yield from scanner.accept(opening)
        if (yield from scanner.read_json_list(marked)) and not scanner.holds_text:
            yield from scanner.drop_any(*closing)

    def call_rules(self, rules: CallRules) -> dict[str, str]:
        opening, *closing = self.call_markers
        calls = rules.several(rules.json_call("arguments", ending=self.call_ending), '", "')
        return {opening: " ".join([f'SPACE? "[" {calls} "]"', *map(rules.marker, closing)])}


class PythonFormat(ChatFormat):
    """Calls are written as in Python, with keyword arguments."""

    call_form: ClassVar[str] = "{name}({arguments})"

    def write_arguments(self, arguments: Any, mark: Callable[[str], str]) -> str:
        return write_keywords(arguments)

    def write_example(self) -> str:
        return self.calls_form.format("<function name>(<parameter>=<value>, ...)")


class TaggedFormat(ChatFormat):
    """Each argument stands between tags."""

    tags: ClassVar[ParameterTags]

    def write_arguments(self, arguments: Any, mark: Callable[[str], str]) -> str:
        return self.tags.write(arguments, mark)

    def write_example(self) -> str:
        return self.write_calls([{"name": "function_name", "arguments": {"parameter_name": "value"}}], str)
