"""Lark rules for an object whose members are not written as JSON, such as keyword arguments or XML parameters."""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from .grammar import MemberSyntax
from .schema import FORMATS
from .subschemas import COMBINATORS, Node, applied, member, referred, walk

_ABOUT_THE_WHOLE = (*COMBINATORS, "$ref", "const", "enum", "minProperties", "maxProperties", "patternProperties")
_TYPE_NAMES = {
    str: "string",
    bool: "boolean",
    int: "number",
    float: "number",
    list: "array",
    tuple: "array",
    dict: "object",
    type(None): "null",
}
# A parser asks for a member's kind as each value streams, so no schema may make that costly. With more arms or
# untyped constants than this, a value may be of any type as far as the parser knows, and is enforced as JSON.
_MOST_OPTIONS = 256
_ANY_TYPE = frozenset(_TYPE_NAMES.values())


def lark_string(text: str) -> str:
    """Returns a Lark literal. DEL is the one control character that JSON leaves as it is."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def _split(text: str, tokens: Mapping[str, int] | None) -> list[str]:
    """Returns plain texts, which may be empty, with a marker's token between each two."""
    return re.split(f"({'|'.join(map(re.escape, tokens))})", text) if tokens else [text]


def lark_text(text: str, tokens: Mapping[str, int] | None) -> str:
    """Returns an expression of literals, and of the `tokens` whose text this holds."""
    ids = tokens or {}
    return " ".join(f"<[{ids[part]}]>" if part in ids else lark_string(part) for part in _split(text, tokens) if part)


def between(terminal: str, before: str, pattern: str, after: str, syntax: MemberSyntax) -> tuple[str, str]:
    """Returns the expression of a pattern between two texts, and the rule of the `terminal` that it names.

    The terminal takes in the plain text on both sides, or the lexer would read past the pattern's end.
    """
    *earlier, left = _split(before, syntax.tokens)
    right, *later = _split(after, syntax.tokens)
    expression = f"{lark_text(''.join(earlier), syntax.tokens)} {terminal} {lark_text(''.join(later), syntax.tokens)}"
    parts = [left and lark_string(left), pattern, right and lark_string(right)]
    return expression, f"{terminal}: {' '.join(parts)}"


class ValueKind(NamedTuple):
    """What a member may hold. A parser and a grammar both go by it, and so agree on what unquoted text means."""

    types: frozenset[str]  # as JSON schema names them; "number" stands for integers too
    is_text: bool  # whether it is a string, or perhaps null, that can be enforced without quotes

    def allows(self, value: Any) -> bool:
        return _TYPE_NAMES.get(type(value)) in self.types


def _alternatives(node: Any, root: Node) -> list[Node]:
    """Returns the schemas, free of references and unions, one of which a value of `node` satisfies."""
    found = []
    seen = set()
    pending = [node if isinstance(node, dict) else {}]
    while pending:
        one = pending.pop()
        if id(one) not in seen:
            seen.add(id(one))
            if len(seen) + sum(len(member(one, keyword, list)) for keyword in COMBINATORS) > _MOST_OPTIONS:
                return [{}]
            parts = applied(one, root)
            pending += parts
            if not parts or {"type", "enum", "const"} & one.keys():
                found.append(one)
    return found


def _constants(node: Node) -> list[Any]:
    listed: list[Any] = member(node, "enum", list)
    return [node["const"]] if "const" in node else listed


def _types(node: Node) -> frozenset[str]:
    if 0 < len(constants := _constants(node)) <= _MOST_OPTIONS:
        return frozenset(_TYPE_NAMES.get(type(value), "") for value in constants)
    names = member(node, "type", list)[:_MOST_OPTIONS] or [member(node, "type", str)]
    return _ANY_TYPE & {"number" if name == "integer" else str(name) for name in names} or _ANY_TYPE


def _kind(node: Any, root: Node) -> ValueKind:
    options = _alternatives(node, root)
    types = frozenset[str]().union(*map(_types, options))
    if types - {"null"} != {"string"}:
        return ValueKind(types=types, is_text=False)
    # Unquoted text is held only to constants and lengths, and only where each option stands alone.
    is_refined = bool(applied(node, root)) and bool({"minLength", "maxLength"} & node.keys())
    is_joined = any(applied(one, root) for one in options) or len(member(node, "allOf", list)) > 1
    has_pattern = any("pattern" in one or one.get("format") in FORMATS for one in [node, *options])
    return ValueKind(types=types, is_text=not (is_refined or is_joined or has_pattern))


def member_kind(root: Node, key: str) -> ValueKind:
    """Returns what the member `key` of an object with this schema may hold."""
    body = referred(root, root) or root
    return _kind(member(body, "properties", dict).get(key, body.get("additionalProperties")), root)


def as_document(node: Any, root: Node) -> str:
    """Returns a subschema as a document of its own. If it has references, the whole comes along as their target."""
    document = {"allOf": [node], "x-guidance": root["x-guidance"]}
    if not any("$ref" in part for _, part in walk(document)):
        return json.dumps(document)
    whole = {key: value for key, value in root.items() if key not in ("x-guidance", "$id", "$schema")}
    document = json.loads(json.dumps(document | {"$defs": {"whole": whole}}))
    for _, part in walk(document):
        if (reference := member(part, "$ref", str)) == "#" or reference.startswith("#/"):
            part["$ref"] = f"#/$defs/whole{reference[1:]}"
    return json.dumps(document)


def unquoted(node: Any, root: Node, text_end: str) -> str:
    """Returns a terminal for the strings that `node` allows."""
    options = []
    for one in _alternatives(node, root):
        constants = _constants(one)
        if None in constants if constants else "null" in _types(one):
            options.append('"null"')
        if constants:
            options += [lark_string(value) for value in constants if isinstance(value, str)]
        elif "string" in _types(one):
            options.append(f"/(?s:.{{{int(one.get('minLength', 0))},{one.get('maxLength', '')}}})/")
    end = re.escape(text_end).replace("/", r"\/")
    return f"(({' | '.join(options)}) & ~/(?s:.*){end}(?s:.*)/)"


def _value_rules(name: str, node: Any, root: Node, syntax: MemberSyntax) -> list[str]:
    kind = _kind(node, root)
    if syntax.text_end and kind.is_text:
        expression, rule = between(name.upper(), "", unquoted(node, root, syntax.text_end), syntax.after_value, syntax)
        return [f"{name}: {expression}", rule]
    options = [f"{name}_json"]
    if syntax.python_constants and isinstance(node, dict) and not applied(node, root) and not _constants(node):
        options += ['"True" | "False"'] * ("boolean" in kind.types) + ['"None"'] * ("null" in kind.types)
    after = lark_text(syntax.after_value, syntax.tokens)
    return [f"{name}: ({' | '.join(options)}) {after}", f"{name}_json: %json {as_document(node, root)}"]


def body_of(root: Node, strict: bool) -> Node:
    """Returns the schema that declares the members. Raises ValueError if it asks what they cannot be held to."""
    body = referred(root, root) or root
    if strict and (keyword := next((word for word in _ABOUT_THE_WHOLE if word in body), None)):
        raise ValueError(f"at {keyword}: this model writes arguments one by one, so it cannot be held to that")
    return body


def object_rules(
    name: str, body: Node, syntax: MemberSyntax, value_rules: Callable[[str, Any], list[str]]
) -> list[str]:
    """Returns the rule `name` and its helpers. Members come in the schema's order, as they do in JSON.

    `value_rules` makes the rule of a value, with what follows it, from a name and a schema.
    """
    required = [key for key in member(body, "required", list) if isinstance(key, str)]
    others = body.get("additionalProperties", False)
    declared = member(body, "properties", dict)
    properties = declared | {key: others or True for key in required if key not in declared}
    keys = [(lark_string(key), node, "" if key in required else "?") for key, node in properties.items()]
    members = [(key, node, repeats) for key, node, repeats in keys if node is not False]
    if others is not False:
        pattern = "/[A-Za-z_][A-Za-z0-9_-]*/" + (f" & ~({' | '.join(key for key, _, _ in keys)})" if keys else "")
        members.append((f"({pattern})", others, "*"))
    # `from_i` is the members from the i-th on; `more_i` is the same after another member, so with separators.
    separator = lark_string(syntax.separator)
    rules = [f"{name}: {name}_from_0", f'{name}_from_{len(members)}: ""', f'{name}_more_{len(members)}: ""']
    for index, (key, node, repeats) in enumerate(members):
        head, key_rule = between(f"{name.upper()}_KEY_{index}", syntax.before_key, key, syntax.after_key, syntax)
        pair = f"{head} {name}_value_{index}"
        rest = f"{name}_more_{index + (repeats != '*')}"
        rules += [
            key_rule,
            *value_rules(f"{name}_value_{index}", node),
            f"{name}_from_{index}: {pair} {rest}" + (f" | {name}_from_{index + 1}" if repeats else ""),
            f"{name}_more_{index}: ({separator} {pair}){repeats} {name}_more_{index + 1}",
        ]
    return rules


def member_rules(name: str, root: Node, syntax: MemberSyntax, strict: bool) -> list[str]:
    """Returns the rule `name`, which matches members whose values are JSON or unquoted text, and its helpers."""
    return object_rules(name, body_of(root, strict), syntax, lambda own, node: _value_rules(own, node, root, syntax))
