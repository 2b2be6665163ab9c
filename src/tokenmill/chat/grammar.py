"""The grammars that hold a reply's tool calls to their schemas, in the model's own syntax."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from ..structured_output import Grammar, JsonSchema, lark_string
from .call_rules import CallRules
from .formats import BARE, ChatFormat, SeriesFormat
from .formats.series import ASSISTANT, MESSAGE
from .tools import Tool, ToolChoice


def required_calls(
    chat_format: ChatFormat, tools: Sequence[Tool], marker_ids: Mapping[str, int], *, parallel: bool
) -> Grammar:
    """Returns a grammar that allows nothing but calls, in the format's first form."""
    rules = CallRules(tools, marker_ids, parallel=parallel, required=True)
    opener, calls = next(iter(chat_format.call_rules(rules).items()))
    return _grammar(rules, [calls if opener == BARE else f"SPACE? {rules.marker(opener)} {calls}"])


def optional_calls(
    chat_format: ChatFormat,
    tools: Sequence[Tool],
    marker_ids: Mapping[str, int],
    *,
    parallel: bool,
    answer: JsonSchema | None = None,
) -> Grammar:
    """Returns a grammar that allows calls or an answer: prose, or JSON with the given schema.

    Where calls need no marker, the first character tells them from prose. Beside JSON, a call needs its marker.
    """
    rules = CallRules(tools, marker_ids, parallel=parallel, required=False)
    forms = chat_format.call_rules(rules)
    bare = forms.pop(BARE, None)
    if answer:
        rules.schemas["answer"] = answer
        starts = ["answer"]
        lead = "SPACE?"
    else:
        reserved = "".join(f"\\{symbol}" for symbol in chat_format.bare_openers if chat_format.writes_bare)
        rules.rules.append(rf"PROSE: /\s*[^\s{reserved}](?s:.*)/")
        starts = ["PROSE", bare] if bare else ["PROSE"]
        lead = "PROSE? SPACE?"
    for opener, calls in forms.items():
        # The parser reads text, so a marker that is spelt out opens a call as its token does.
        openings = [rules.rule(f"{lead} {lark_string(opener)}", lazy=True)]
        if opener in marker_ids:
            openings.append(f"{lead} {rules.marker(opener)}")
        starts.append(f"({' | '.join(openings)}) {calls}")
    return _grammar(rules, starts)


def series_grammar(
    chat_format: SeriesFormat,
    tools: Sequence[Tool],
    marker_ids: Mapping[str, int],
    *,
    choice: ToolChoice,
    constraint: Grammar | None,
    continues: bool,
) -> Grammar:
    """Returns the grammar of a reply that is a series of messages. It `continues` an answer, or starts with a header.

    Reasoning may come first. The engine keeps its text and its end from the grammar, which sees only its header.
    """
    required = choice.mode == "required"
    rules = CallRules(tools, marker_ids, parallel=choice.parallel, required=required)
    reasoning = "" if continues else f"({rules.text(chat_format.reasoning_header + ASSISTANT)})?"
    header = "" if continues else chat_format.answer_rule(rules)
    if constraint and not tools:
        return replace(constraint, lead=f"{reasoning} {header}".strip())
    calls = chat_format.call_rules(rules)[BARE]
    next_message = rules.text(chat_format.message_end + ASSISTANT)
    starts = [f"{next_message} {calls}" if continues else calls]
    if constraint and not required:
        [rules.schemas["answer"]] = constraint.schemas.values()
        starts.append(f"{header} answer")
    elif not required:
        # The parser reads text, so a header that is spelt out would start a call that nothing holds.
        rules.rules.append(f"PROSE: /(?s:.+)/ & ~/(?s:.*){re.escape(MESSAGE)}(?s:.*)/")
        preamble = "" if continues else rules.text(chat_format.preamble_header)
        starts += [f"{header} PROSE?", f"{preamble} PROSE {next_message} {calls}"]
    return _grammar(rules, [f"{reasoning} ({' | '.join(starts)})"])


def _grammar(rules: CallRules, starts: Sequence[str]) -> Grammar:
    return Grammar(
        label="tools", rules="\n".join([f"start: {' | '.join(starts)}", *rules.rules]), schemas=rules.schemas
    )
