"""Finding one's way in a JSON schema."""

import urllib.parse
from collections.abc import Iterator
from typing import Any

Node = dict[str, Any]

COMBINATORS = ("allOf", "anyOf", "oneOf")
_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
_DIRECT = ("items", "prefixItems", "additionalItems", "additionalProperties", *COMBINATORS)  # one schema, or a list
STRUCTURE = frozenset((*_BY_NAME, *_DIRECT, "$ref", "$id", "$schema", "$anchor"))


def member(node: Node, keyword: str, kind: type) -> Any:
    """Returns the keyword's value, or an empty one if it is absent or of another kind."""
    value = node.get(keyword)
    return value if isinstance(value, kind) else kind()


def children(node: Node) -> Iterator[tuple[tuple[str | int, ...], Node]]:
    """Yields each schema directly inside this one, with the keys that lead to it."""
    for keyword, value in node.items():
        entries: list[tuple[tuple[str | int, ...], Any]] = []
        if keyword in _BY_NAME and isinstance(value, dict):
            entries = [((keyword, name), child) for name, child in value.items()]
        elif keyword in _DIRECT and isinstance(value, list):
            entries = [((keyword, index), child) for index, child in enumerate(value)]
        elif keyword in _DIRECT:
            entries = [((keyword,), value)]
        yield from ((keys, child) for keys, child in entries if isinstance(child, dict))


def walk(node: Node, path: tuple[str | int, ...] = ()) -> Iterator[tuple[tuple[str | int, ...], Node]]:
    """Yields this schema and all inside it, outermost first. The caller may change each before the walk enters it."""
    yield path, node
    for keys, child in list(children(node)):
        yield from walk(child, path + keys)


def referred(node: Node, root: Node) -> Node | None:
    """Returns the target of the node's `$ref`, if that is a JSON pointer into this document."""
    reference = member(node, "$ref", str)
    if reference != "#" and not reference.startswith("#/"):
        return None
    target: Any = root
    for escaped in urllib.parse.unquote(reference).split("/")[1:]:
        key = escaped.replace("~1", "/").replace("~0", "~")
        if isinstance(target, list):
            target = {str(index): item for index, item in enumerate(target)}
        target = target.get(key) if isinstance(target, dict) else None
    return target if isinstance(target, dict) else None


def applied(node: Node, root: Node) -> list[Node]:
    """Returns the schemas that describe the same value as this one: its arms, and the target of its reference."""
    arms = [arm for keyword in COMBINATORS for arm in member(node, keyword, list)]
    return [part for part in [*arms, referred(node, root)] if isinstance(part, dict)]
