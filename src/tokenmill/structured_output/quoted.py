"""Lark rules for Gemma 4's dialect of JSON, in which keys are bare and a string stands between two markers.

A part of a schema that these rules cannot say, such as a pattern, is held in plain JSON, which the parser also reads.
"""

import itertools
import json
import re
from typing import Any

from .grammar import MemberSyntax
from .members import as_document, between, body_of, object_rules, unquoted
from .subschemas import Node, member, referred

_LABELS = frozenset(
    ("title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly", "nullable", "$comment")
)
_OF_NUMBERS = frozenset(("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"))
_OF_TYPES = _OF_NUMBERS | {
    *("type", "minLength", "maxLength", "items", "minItems", "maxItems"),
    *("properties", "required", "additionalProperties"),
}
_TYPES = ["string", "number", "boolean", "null", "array", "object"]
_BARE_KEY = re.compile(r"\w([\w .$/-]*\w)?")


class _Rules:
    def __init__(self, name: str, root: Node, syntax: MemberSyntax) -> None:
        self.rules: list[str] = []
        self._name = name
        self._root = root
        self._syntax = syntax
        self._names: dict[int, str] = {}  # by the schema's identity, since references may lead in a circle
        self._anything: Node = {}
        self._objects = itertools.count()

    def members(self, name: str, body: Node, *, is_open: bool) -> None:
        """Adds the rule `name`. Keys are sorted, as the model has always seen them."""
        required = [key for key in member(body, "required", list) if isinstance(key, str)]
        others = body.get("additionalProperties", is_open)
        properties = dict.fromkeys(required, others or True) | member(body, "properties", dict)
        spelt = {key: key if _BARE_KEY.fullmatch(key) else json.dumps(key, ensure_ascii=False) for key in properties}
        written = {
            "properties": {spelt[key]: properties[key] for key in sorted(properties, key=str.lower)},
            "required": [spelt[key] for key in required],
            "additionalProperties": others,
        }
        rules = object_rules(name, written, self._syntax, lambda own, node: [f"{own}: {self._value(node)}"])
        self.rules += rules

    def _value(self, node: Any) -> str:
        """Returns the name of the rule for a value of this schema."""
        node = self._anything if node is True else node
        if id(node) not in self._names:
            name = self._names[id(node)] = f"{self._name}_of_{len(self._names)}"
            options = self._options(node) if isinstance(node, dict) else []
            expression = " | ".join(options) or self._json(node)
            self.rules.append(f"{name}: {expression}")
        return self._names[id(node)]

    def _json(self, node: Any) -> str:
        name = f"{self._name}_json_{len(self.rules)}"
        self.rules.append(f"{name}: %json {as_document(node, self._root)}")
        return name

    def _options(self, node: Node) -> list[str]:
        """Returns the expressions of which a value matches one, or none if the dialect cannot say them."""
        keywords = node.keys() - _LABELS
        if keywords == {"$ref"} and (target := referred(node, self._root)):
            return [self._value(target)]
        if keywords in ({"anyOf"}, {"oneOf"}) or (keywords == {"allOf"} and len(node["allOf"]) == 1):
            return [self._value(arm) for arm in node[keywords.pop()] if arm is not False]
        types = member(node, "type", list) or ([node["type"]] if "type" in node else _TYPES)
        if keywords - {"type"} in ({"enum"}, {"const"}):
            constants = node["enum"] if "enum" in node else [node["const"]]
            texts = [value for value in constants if value is not None]
            if "string" in types and texts and all(isinstance(text, str) for text in texts):
                return [self._string({"enum": texts})] + ['"null"'] * (None in constants and "null" in types)
        return [self._of_type(node, kind) for kind in types] if keywords <= _OF_TYPES else []

    def _of_type(self, node: Node, kind: str) -> str:
        if kind == "string":
            return self._string({**node, "type": kind})
        if kind == "object":
            name = f"{self._name}_members_{next(self._objects)}"
            self.members(name, node, is_open=True)
            return f'"{{" {name} "}}"'
        items = node.get("items", True)
        if kind == "array" and node.get("maxItems") != 0 and (items is True or isinstance(items, dict)):
            item = self._value(items)
            least = int(node.get("minItems", 0))
            most = int(node["maxItems"]) - 1 if "maxItems" in node else ""
            more = f'("," {item}){{{max(least - 1, 0)},{most}}}' if most != 0 else ""
            return f'"[" ({item} {more}){"?" * (not least)} "]"'
        return self._json({**node, "type": kind})

    def _string(self, node: Node) -> str:
        quote = self._syntax.quote
        assert quote is not None
        terminal = f"{self._name}_TEXT_{len(self.rules)}".upper()
        expression, rule = between(terminal, quote, unquoted(node, self._root, quote), quote, self._syntax)
        self.rules.append(rule)
        return expression


def quoted_rules(name: str, root: Node, syntax: MemberSyntax, strict: bool) -> list[str]:
    """Returns the rule `name`, which matches the members of an object, and its helpers."""
    rules = _Rules(name, root, syntax)
    rules.members(name, body_of(root, strict), is_open=False)
    return rules.rules
