"""The grammars that hold a reply's tool calls to their schemas, in the model's own syntax."""

from collections.abc import Mapping, Sequence

from ..structured_output import Grammar, JsonSchema, lark_string
from .call_rules import CallRules
from .formats import BARE, ChatFormat
from .tools import Tool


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


def _grammar(rules: CallRules, starts: Sequence[str]) -> Grammar:
    return Grammar(
        label="tools", rules="\n".join([f"start: {' | '.join(starts)}", *rules.rules]), schemas=rules.schemas
    )
