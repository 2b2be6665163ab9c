"""Rewrites a JSON schema, as pydantic, zod and protobuf write them, into one that llguidance enforces.

Under `strict`, a rewrite may narrow what the schema allows, but never widens it.
"""

import itertools
import json
import math
from collections.abc import Callable, Sequence
from typing import Any

from .grammar import JsonSchema
from .subschemas import STRUCTURE, Node, applied, children, member, referred, walk

Problem = Callable[[Node], str]  # what llguidance has against a schema; empty if nothing

# With free whitespace, a small model can pad a document for ever.
_ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
_ASKING_NOTHING: dict[str, list[Any]] = {
    "uniqueItems": [False],
    "propertyNames": [True, {}],
    "unevaluatedProperties": [True, {}],
    "unevaluatedItems": [True, {}],
    "dependentRequired": [{}],
    "dependentSchemas": [{}],
    "dependencies": [{}],
}
_EXACT = 2**53  # float64 holds every integer up to this
_LARGEST = math.nextafter(2**63, 0)  # llguidance reads a bound as float64, and then as int64
_BOUNDS = {"minimum": -1, "exclusiveMinimum": -1, "maximum": 1, "exclusiveMaximum": 1}
_ABOUT_STRINGS = ("type", "title", "description")  # these say nothing more of a key
_UUID = "^[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$"
_OF_THE_DOCUMENT = ("$defs", "definitions", "$schema", "x-guidance")
_MOST_REMOVALS = 256
_OPENERS = ("additionalProperties", "unevaluatedProperties", "propertyNames")


def _drop_labels(node: Node) -> None:
    if node.get("format") not in FORMATS:
        node.pop("format", None)
    node.pop("discriminator", None)  # beside it, llguidance cannot follow a reference that leads back to itself
    for keyword, neutral in _ASKING_NOTHING.items():
        if keyword in node and node[keyword] in neutral:
            del node[keyword]
    if node.get("not") in ({}, True):  # as zod writes `undefined`
        del node["not"]
        node["allOf"] = [False]


def _narrow_bounds(node: Node) -> None:
    """Moves each bound inwards, to the nearest number that llguidance holds exactly."""
    for keyword, outwards in _BOUNDS.items():
        if type(node.get(keyword)) not in (int, float):
            continue
        reach = node[keyword] * outwards
        if abs(reach) > _EXACT and reach >= -_LARGEST:
            nearest = float(min(reach, _LARGEST))
            nearest = nearest if nearest <= reach else math.nextafter(nearest, -math.inf)
            node[keyword] = int(nearest) * outwards  # it parses a float's digits less exactly


def _spell_out_property_names(node: Node, root: Node) -> None:
    """zod and pydantic write the keys of a record as `propertyNames`."""
    given = member(node, "propertyNames", dict)
    names = {key: value for key, value in (referred(given, root) or given).items() if key not in _ABOUT_STRINGS}
    if names == {"format": "uuid"}:
        names = {"pattern": _UUID}
    elif given and names.keys() <= {"format"} and names.get("format") not in FORMATS:
        del node["propertyNames"]
    if "properties" in node or "patternProperties" in node:
        return
    values = node.get("additionalProperties", True)
    if names.keys() == {"pattern"} and isinstance(names["pattern"], str):
        node["patternProperties"] = {names["pattern"]: values}
    elif names.keys() == {"enum"} and (listed := member(names, "enum", list)):
        node["properties"] = {name: values for name in listed if isinstance(name, str)}
    else:
        return
    node["additionalProperties"] = False
    del node["propertyNames"]


def _tags(arm: Node, name: str, root: Node) -> list[str]:
    field = member(member(arm, "properties", dict), name, dict)
    field = referred(field, root) or field
    return [json.dumps(tag) for tag in ([field["const"]] if "const" in field else member(field, "enum", list))]


def _require_tags(node: Node, root: Node) -> None:
    """The arms of a tagged union exclude each other once each must write its tag, which a default makes optional."""
    listed = member(node, "oneOf", list)
    arms = [referred(arm, root) or arm for arm in listed if isinstance(arm, dict)]
    if not arms or len(arms) < len(listed) or "anyOf" in node:
        return
    if any(arm.get("type", "object") != "object" for arm in arms):
        return
    for name in member(arms[0], "properties", dict):
        tags = [_tags(arm, name, root) for arm in arms]
        if all(tags) and len(set().union(*tags)) == sum(map(len, tags)):
            for arm in arms:
                required = member(arm, "required", list)
                arm["required"] = required if name in required else [*required, name]
                arm["type"] = "object"
            node["anyOf"] = node.pop("oneOf")
            return


def _family(node: Node, root: Node) -> list[Node]:
    """Returns all schemas that describe the same value as this one, with itself first."""
    found = {id(node): node}
    pending = [node]
    while pending:
        new = {id(part): part for part in applied(pending.pop(), root) if id(part) not in found}
        found |= new
        pending += new.values()
    return list(found.values())


def _close_objects(root: Node) -> None:
    """Allows an object only the properties that are declared for it, unless its schema says something of others.

    Where several schemas describe one object, it is closed over all that they declare, and the parts stay open. A
    nested object that declares nothing is a free dictionary.
    """
    nodes = [node for _, node in walk(root)]
    families = {}
    for node in nodes:
        parts = len(member(node, "allOf", list)) + sum(key in node for key in ("properties", "$ref", "anyOf", "oneOf"))
        if parts > 1 or not applied(node, root):
            families[id(node)] = _family(node, root)
    parts_of_others = {id(part) for family in families.values() for part in family[1:]}
    for node in nodes:  # a definition that stays open is closed wherever it is used by itself
        if id(referred(node, root)) in parts_of_others:
            families.setdefault(id(node), _family(node, root))
    for key, family in families.items():
        if key in parts_of_others or any(
            part.get(opener, False) is not False for part in family for opener in _OPENERS
        ):
            continue
        node = family[0]
        declared = [name for part in family for name in member(part, "properties", dict)]
        required = [name for part in family for name in member(part, "required", list) if isinstance(name, str)]
        if "additionalProperties" in node or any("patternProperties" in part for part in family[1:]):
            continue
        if declared or node is root:
            own = member(node, "properties", dict)
            node["properties"] = own | {name: True for name in declared + required if name not in own}
            node["additionalProperties"] = False


def _fault(path: Sequence[str | int], problem: str) -> ValueError:
    return ValueError(f"at {'.'.join(map(str, path)) or 'the root'}: {problem}"[:500])


def _is_exact(value: Any) -> bool:
    if isinstance(value, dict | list):
        return all(map(_is_exact, value.values() if isinstance(value, dict) else value))
    return type(value) is not int or (abs(value) <= _LARGEST and float(value) == value)


def _check_constants(path: Sequence[str | int], node: Node, strict: bool) -> None:
    """llguidance would write the nearest float64 in the place of a large integer."""
    for keyword in ("const", "enum"):
        if not _is_exact(node.get(keyword)):
            if strict:
                raise _fault([*path, keyword], "an integer beyond 2^53 cannot be held exactly")
            del node[keyword]


def _check_keywords(root: Node, strict: bool, problem: Problem) -> None:
    """Tries each keyword by itself. One that fails is an error under `strict`, and is otherwise removed.

    Without `strict`, the arms of a `oneOf` need not be shown to exclude each other.
    """
    for path, node in walk(root):
        if not strict and "oneOf" in node and "anyOf" not in node:
            node["anyOf"] = node.pop("oneOf")
        for keyword in [keyword for keyword in node if keyword not in STRUCTURE and keyword != "x-guidance"]:
            if cause := problem({"anyOf": [{keyword: node[keyword]}, {"type": "null"}]}):
                if strict:
                    raise _fault([*path, keyword], cause)
                del node[keyword]


def _remove_faults(root: Node, strict: bool, problem: Problem) -> None:
    """Deals with faults that no single keyword has, in the innermost subschema that fails by itself."""
    shared = {key: root[key] for key in _OF_THE_DOCUMENT if key in root}
    for removals in itertools.count():
        if not problem(root):
            return
        path: tuple[str | int, ...] = ()
        node = root
        while failing := next((pair for pair in children(node) if problem(pair[1] | shared)), None):
            path += failing[0]
            node = failing[1]
        if strict or removals == _MOST_REMOVALS:
            raise _fault(path, problem(node | shared))
        own = [keyword for keyword in node if keyword not in _OF_THE_DOCUMENT]
        least_first = sorted(own, key=lambda word: (word == "type", word in STRUCTURE))
        cures = (word for word in least_first if not problem({key: node[key] for key in own if key != word} | shared))
        for keyword in list(itertools.islice(cures, 1)) or own:
            del node[keyword]


def enforceable(schema: JsonSchema, problem: Problem) -> Node:
    """Returns a schema that llguidance compiles. Raises ValueError, naming the field, if there is none."""
    root: Node = json.loads(json.dumps(schema.definition))
    root["x-guidance"] = _ONE_LINE | member(root, "x-guidance", dict) | {"lenient": False}
    for path, node in walk(root):
        _drop_labels(node)
        _narrow_bounds(node)
        _spell_out_property_names(node, root)
        _require_tags(node, root)
        _check_constants(path, node, schema.strict)
    if problem(root):
        _check_keywords(root, schema.strict, problem)
        _remove_faults(root, schema.strict, problem)
    if schema.closed:  # last, or it would make arms of a oneOf that overlap seem not to
        _close_objects(root)
        _remove_faults(root, schema.strict, problem)
    return root
