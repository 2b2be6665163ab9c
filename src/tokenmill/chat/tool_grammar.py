"""Grammars, in llguidance's Lark, that hold tool calls to their schemas. `CallParser` reads what they allow."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ..structured_output import Grammar, JsonSchema
from .tool_parser import CLOSE, OPEN, PYTHON_TAG


class Function(NamedTuple):
    name: str
    parameters: Mapping[str, Any]  # a JSON schema
    strict: bool = False


def _arguments(function: Function) -> JsonSchema:
    definition = {**function.parameters, "type": "object"}
    return JsonSchema(definition, label=f"the tool {function.name}", strict=function.strict, closed=True)


def _with_calls(
    rules: list[str], arguments: Mapping[str, JsonSchema], parallel: bool, answer: JsonSchema | None = None
) -> Grammar:
    """Adds the rules `call` and `bare`. Each schema is a document of its own, so that its references still resolve."""
    schemas = {"answer": answer} if answer else {}
    rules = [
        *rules,
        "bare: call" + (' ("; " call)*' if parallel else ""),
        "call: " + " | ".join(f"call_{index}" for index in range(len(arguments))),
    ]
    for index, (name, schema) in enumerate(arguments.items()):
        heads = (
            json.dumps(f'{{"name": "{name}", "{key}": ', ensure_ascii=False) for key in ("arguments", "parameters")
        )
        rules.append(f'call_{index}: ({" | ".join(heads)}) arguments_{index} "}}"')
        schemas[f"arguments_{index}"] = schema
    return Grammar(label="tools", rules="\n".join(rules), schemas=schemas)


def required_calls(functions: Sequence[Function], parallel: bool) -> Grammar:
    """Bare JSON, which any model can write."""
    return _with_calls(["start: bare"], {function.name: _arguments(function) for function in functions}, parallel)


def optional_calls(
    functions: Sequence[Function], parallel: bool, answer: JsonSchema | None, marker_ids: Mapping[str, int]
) -> Grammar:
    """Calls or an answer, as the model chooses. The answer is prose, or JSON with the given schema.

    The first character tells them apart: prose may not start with a brace, and beside JSON a call needs its marker.
    """
    free = JsonSchema({"type": "object"})
    arguments = {function.name: _arguments(function) if function.strict else free for function in functions}
    token = {marker: f"<[{index}]>" for marker, index in marker_ids.items()}
    if answer is None:
        starts = ["PROSE", "bare"]
        lead = "PROSE? SPACE?"
        rules = [r"PROSE: /\s*[^\s{](?s:.*)/ & ~/(?s:.*)<\|python_tag\|>(?s:.*)/"]
    else:
        starts = ["answer"]
        lead = "SPACE?"
        rules = []
    openings = ["spelt_opening"]
    closings = [json.dumps(CLOSE)]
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
    return _with_calls(rules, arguments, parallel, answer)
