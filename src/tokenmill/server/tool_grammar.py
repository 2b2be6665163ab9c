"""Grammars, in llguidance's Lark, that hold tool calls to their schemas. `CallParser` reads what they allow."""

import json
from collections.abc import Mapping, Sequence

from ..chat.tool_parser import CLOSE, OPEN, PYTHON_TAG
from .schemas import Function, Object

# Left free to add whitespace, a weak model may never do anything else.
_FIXED_SPACING = {"x-guidance": {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}}


def _json(schema: Object) -> str:
    return f"%json {json.dumps(_FIXED_SPACING | schema)}"


def _call_rules(schemas: Mapping[str, Object], parallel: bool) -> list[str]:
    """Each schema is a document of its own, so that its references still resolve."""
    rules = [
        "bare: call" + (' ("; " call)*' if parallel else ""),
        "call: " + " | ".join(f"call_{index}" for index in range(len(schemas))),
    ]
    for index, (name, schema) in enumerate(schemas.items()):
        heads = (json.dumps(f'{{"name": "{name}", "{key}": ') for key in ("arguments", "parameters"))
        rules.append(f'call_{index}: ({" | ".join(heads)}) arguments_{index} "}}"')
        rules.append(f"arguments_{index}: {_json(schema | {'type': 'object'})}")
    return rules


def required_calls(functions: Sequence[Function], parallel: bool) -> str:
    """Bare JSON, which any model can write."""
    schemas = {function.name: function.parameters for function in functions}
    return "\n".join(["start: bare", *_call_rules(schemas, parallel)])


def optional_calls(
    functions: Sequence[Function], parallel: bool, answer: Object | None, marker_ids: Mapping[str, int]
) -> str:
    """Calls or an answer, as the model chooses. The answer is prose, or JSON with the given schema.

    The first character tells them apart: prose may not start with a brace, and beside JSON a call needs its marker.
    """
    schemas = {function.name: function.parameters if function.strict else {} for function in functions}
    token = {marker: f"<[{index}]>" for marker, index in marker_ids.items()}
    if answer is None:
        starts, lead = ["PROSE", "bare"], "PROSE? SPACE?"
        rules = [r"PROSE: /\s*[^\s{](?s:.*)/ & ~/(?s:.*)<\|python_tag\|>(?s:.*)/"]
    else:
        starts, lead = ["answer"], "SPACE?"
        rules = [f"answer: {_json(answer)}"]
    openings, closings = ["spelt_opening"], [json.dumps(CLOSE)]
    if OPEN in token and CLOSE in token:
        openings.append(f"{lead} {token[OPEN]}")
        closings.append(token[CLOSE])
    if PYTHON_TAG in token:
        starts.append(f"{token[PYTHON_TAG]} bare")
    rules += [
        f"start: {' | '.join(starts)} | tagged{'+' if parallel else ''}",
        f"tagged: ({' | '.join(openings)}) SPACE? call SPACE? ({' | '.join(closings)})",
        f"spelt_opening[lazy]: {lead} {json.dumps(OPEN)}",
        r"SPACE: /[ \n]{1,2}/",
    ]
    return "\n".join(rules + _call_rules(schemas, parallel))
