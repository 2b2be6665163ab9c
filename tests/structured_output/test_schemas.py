"""Schemas as libraries write them: what each allows and forbids, and what is said of one that cannot be enforced."""

import enum
import json
import pathlib
import uuid
from typing import Annotated, Literal

import pydantic
import pytest

from tokenmill import limits
from tokenmill.chat import Tool
from tokenmill.chat.formats import Generic
from tokenmill.chat.grammar import required_calls
from tokenmill.structured_output import Grammar, JsonSchema

from .judging import judge

INTEGER, STRING = {"type": "integer"}, {"type": "string"}


class Pier(enum.StrEnum):
    NORTH = "north"
    SOUTH = "south"


class Boat(pydantic.BaseModel):
    kind: Literal["boat"] = "boat"
    afloat: bool


class Bus(pydantic.BaseModel):
    kind: Literal["bus"] = "bus"
    trailer: "Vehicle | None" = None


Vehicle = Annotated[Boat | Bus, pydantic.Field(discriminator="kind")]


def of_type(kind):
    return pydantic.TypeAdapter(kind).json_schema()


def having(**properties):
    return {"type": "object", "properties": properties}


@pytest.fixture
def check(grammars, tokenizer):
    def run(schema, allowed, forbidden):
        allows = judge(grammars.compile(Grammar.of_schema(schema)), tokenizer)
        assert [value for value in allowed if not allows(json.dumps(value))] == []
        assert [value for value in forbidden if allows(json.dumps(value))] == []

    return run


@pytest.mark.parametrize(
    ("schema", "allowed", "forbidden"),
    [
        (of_type(pathlib.Path), ["/a b"], [1]),
        (of_type(pydantic.SecretStr), ["x"], [1]),
        (of_type(bytes), ["x"], [1]),
        (of_type(pydantic.UUID4), ["8f14e45f-ceea-467f-a8d0-1f9c5a2b3c4d"], [1]),
        ({"type": "string", "format": "date"}, ["2024-02-03"], ["today"]),
        (having(format=STRING, uniqueItems=INTEGER), [{"format": "a", "uniqueItems": 1}], [{"format": 1}]),
        ({"type": "array", "uniqueItems": False}, [[1, 1]], [1]),
        ({"type": "object", "propertyNames": STRING, "additionalProperties": INTEGER}, [{"a": 1}], [{"a": "b"}]),
        ({"propertyNames": {"enum": ["a"]}, "additionalProperties": INTEGER}, [{"a": 1}], [{"b": 1}, {"a": ""}]),
        ({"propertyNames": STRING | {"pattern": "^a+$"}}, [{"aa": 1}], [{"b": 1}]),
        (of_type(dict[Pier, int]), [{"north": 1}], [{"west": 1}]),
        (of_type(dict[uuid.UUID, int]), [{str(uuid.UUID(int=5)): 1}], [{"west": 1}]),
        ({"anyOf": [{"not": {}}, STRING]}, ["a"], [1]),
        ({"enum": [2**60]}, [2**60], [2**60 + 1]),
        (INTEGER | {"minimum": -(2**63), "maximum": 2**63 - 1}, [0, 2**62 + 1, -(2**62)], [2**63, -(2**63) - 1]),
        (INTEGER | {"minimum": 0, "maximum": 2**64 - 1}, [0, 2**62], [-1, 2**64]),
        (INTEGER | {"minimum": 0, "maximum": 2**53 + 3}, [2**53], [2**53 + 4]),
        ({"type": "number", "minimum": -1.7976931348623157e308, "maximum": 1e308}, [-2.5, 7], ["7"]),
        (
            of_type(Vehicle),
            [{"kind": "boat", "afloat": True}, {"kind": "bus", "trailer": {"kind": "bus"}}],
            [{"afloat": True}, {"kind": "boat"}],
        ),
    ],
    ids=lambda value: json.dumps(value)[:40] if isinstance(value, dict) else "",
)
def test_a_schema_is_enforced(check, schema, allowed, forbidden):
    check(JsonSchema(schema), allowed, forbidden)


BASE = {"$defs": {"base": having(a=INTEGER)}}


@pytest.mark.parametrize(
    ("schema", "allowed", "forbidden"),
    [
        (having(a=INTEGER), [{"a": 1}, {}], [{"a": 1, "z": 1}]),
        ({"type": "object"}, [{}], [{"z": 1}]),
        ({"type": "object", "required": ["a"]}, [{"a": 1}], [{"a": 1, "z": 1}]),
        (having(a=having(b=INTEGER)), [{"a": {"b": 1}}], [{"a": {"z": 1}}]),
        (having(a={"type": "object"}), [{"a": {"z": 1}}], [{"z": 1}]),
        (having(a=INTEGER) | {"additionalProperties": True}, [{"a": 1, "z": 1}], [{"a": ""}]),
        (having(a=INTEGER) | {"additionalProperties": STRING}, [{"z": ""}], [{"z": 1}]),
        (BASE | {"$ref": "#/$defs/base", "type": "object"}, [{"a": 1}], [{"z": 1}]),
        (BASE | {"allOf": [{"$ref": "#/$defs/base"}, having(b=INTEGER)]}, [{"a": 1, "b": 2}], [{"a": 1, "z": 1}]),
        ({"anyOf": [having(a=INTEGER), having(b=INTEGER)]}, [{"a": 1}, {"b": 1}], [{"z": 1}]),
        (having(a=INTEGER, b=INTEGER) | {"anyOf": [{"required": ["a"]}, {"required": ["b"]}]}, [{"b": 1}], [{}]),
        (having(next={"$ref": "#"}), [{"next": {"next": {}}}], [{"next": {"z": 1}}]),
        (
            BASE | having(x={"$ref": "#/$defs/base"}, y={"allOf": [{"$ref": "#/$defs/base"}, having(b=INTEGER)]}),
            [{"x": {"a": 1}, "y": {"a": 1, "b": 2}}],
            [{"x": {"b": 1}}, {"y": {"z": 1}}],
        ),
    ],
    ids=range(13),
)
def test_arguments_are_closed_unless_their_schema_opens_them(check, schema, allowed, forbidden):
    check(JsonSchema(schema, closed=True), allowed, forbidden)


UNENFORCEABLE = [
    (of_type(set[int]), "uniqueItems", [1], ["a"]),
    (STRING | {"pattern": "^(?!a).*$", "maxLength": 2}, "pattern", "b", "bbb"),
    (INTEGER | {"not": {"const": 3}}, "not", 4, "a"),
    ({"oneOf": [INTEGER, INTEGER | {"minimum": 5}]}, "oneOf", 1, "a"),
    (INTEGER | {"const": 2**53 + 1}, "const", 2**53 + 1, "a"),
    ({"type": "array", "enum": [[2**60 + 1]]}, "enum", [2**60 + 1], "a"),
    ({"oneOf": [having(a=STRING) | {"required": ["a"]}, having(b=STRING)]}, "oneOf", {"b": ""}, "a"),
    (having(a=INTEGER, b=INTEGER, c=INTEGER) | {"minProperties": 2}, "Properties", {"a": 1, "b": 2}, {"a": ""}),
    ({"type": "array", "items": None}, "schema", [1], "a"),
    (INTEGER | {"$ref": "#/$defs/absent"}, "absent", 1, "a"),
]


@pytest.mark.parametrize(("field", "keyword", "fitting", "wrong"), UNENFORCEABLE, ids=[row[1] for row in UNENFORCEABLE])
def test_strict_names_the_tool_and_the_field_and_otherwise_the_rest_is_enforced(
    grammars, tokenizer, field, keyword, fitting, wrong
):
    def tools(strict):
        tag = Tool(name="tag", parameters=having(outer=having(v=field)), strict=strict)
        return required_calls(Generic(), [Tool(name="other"), tag], {}, parallel=False)

    with pytest.raises(ValueError, match=rf"the tool tag, at properties\.outer\.properties\.v\b.*{keyword}") as caught:
        grammars.compile(tools(strict=True))
    assert len(str(caught.value)) < 300
    allows = judge(grammars.compile(tools(strict=False)), tokenizer)
    calls = [json.dumps({"name": "tag", "arguments": {"outer": {"v": value}}}) for value in (fitting, wrong)]
    assert list(map(allows, calls)) == [True, False]


def test_a_schema_cannot_ask_to_be_ignored(grammars):
    with pytest.raises(ValueError, match="uniqueItems"):
        grammars.compile(Grammar.of_schema(JsonSchema(of_type(set[int]) | {"x-guidance": {"lenient": True}})))


def test_the_most_tools_can_be_called(grammars, tokenizer):
    functions = [Tool(name=f"tool_{number}", parameters=having(a=INTEGER)) for number in range(limits.TOOLS)]
    allows = judge(grammars.compile(required_calls(Generic(), functions, {}, parallel=True)), tokenizer)
    assert allows('{"name": "tool_1000", "arguments": {"a": 1}}; {"name": "tool_7", "arguments": {}}')
