"""A constraint as the user states it, before it is compiled."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from .. import limits


class MemberSyntax(NamedTuple):
    """How an object's members are written where that is not as JSON. Each string is literal text."""

    before_key: str
    after_key: str
    after_value: str
    separator: str
    text_end: str | None = None  # if strings go unquoted: the part of `after_value` that they cannot hold
    python_constants: bool = False  # whether a value may be True, False or None
    quote: str | None = None  # if values are in this syntax too, at any depth: what stands on both sides of a string
    tokens: Mapping[str, int] | None = None  # the ids of those markers in these texts that are tokens


class JsonSchema(NamedTuple):
    definition: Mapping[str, Any]
    label: str = "json_schema"  # what an error calls it
    strict: bool = True  # whether a keyword that cannot be enforced is an error, or is left out
    closed: bool = False  # whether an object has only its declared properties, unless its schema allows others
    members: MemberSyntax | None = None  # if given, the rule matches only the object's members, in this syntax


@dataclass(frozen=True, kw_only=True)
class Grammar:
    """Rules in llguidance's dialect of Lark or in GBNF, a regular expression, or a choice of strings."""

    label: str  # what an error calls it
    rules: str | None = None
    schemas: Mapping[str, JsonSchema] = field(default_factory=dict)  # further Lark rules, by their names
    regex: str | None = None
    choice: Sequence[str] | None = None
    lead: str | None = None  # a Lark expression of what comes first, such as the header of a message

    @classmethod
    def of_schema(cls, schema: JsonSchema) -> Self:
        return cls(label=schema.label, rules="start: document", schemas={"document": schema})

    def to_bytes(self) -> bytes:
        """Returns the grammar as JSON. Raises ValueError if it is past a limit, or holds what JSON cannot."""
        if self.choice is not None and len(self.choice) > limits.CHOICES:
            raise ValueError(f"choice has {len(self.choice)} strings, and the limit is {limits.CHOICES}")
        try:
            encoded = json.dumps(vars(self), ensure_ascii=False, allow_nan=False).encode()
        except (TypeError, ValueError, RecursionError) as error:
            raise ValueError(f"{self.label} cannot be enforced: {error}") from None
        if len(encoded) > limits.CONSTRAINT_BYTES:
            raise ValueError(f"{self.label} takes {len(encoded)} bytes, and the limit is {limits.CONSTRAINT_BYTES}")
        return encoded

    @classmethod
    def from_bytes(cls, encoded: bytes) -> Self:
        fields = json.loads(encoded)
        fields["schemas"] = {
            name: JsonSchema._make([*schema, members and MemberSyntax(*members)])
            for name, (*schema, members) in fields["schemas"].items()
        }
        return cls(**fields)
