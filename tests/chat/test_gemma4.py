"""Gemma 4's dialect of JSON means the same to the grammar, the parser and the writer."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tokenmill.chat import Tool

from .syntaxes import SYNTAXES
from .test_formats import PLACE, REQUIRED, calls_of, encoder_of, held_to, judge, parse, prepare
from .test_history import JSON_CALLS, render, sent_back, template

STRING = {"type": "string"}
PAIR = {"type": "object", "properties": {"b": STRING, "A": {"type": "integer"}}, "required": ["b"]}
# A schema, and for each text of a value what it stands for, or ... if it is not allowed. A tilde is the quote token.
VALUES = [
    (STRING, {"~~": "", '~a"\n}<b>~': 'a"\n}<b>', "1": ..., "~a~b~": ...}),
    ({**STRING, "minLength": 2, "maxLength": 3}, {"~éé~": "éé", "~a~": ..., "~abcd~": ...}),
    ({"enum": ["a", None]}, {"~a~": "a", "null": None, "~b~": ..., "~null~": ...}),
    ({"enum": [1, "a"]}, {"1": 1, '"a"': "a", "2": ...}),
    ({**STRING, "format": "date"}, {'"2020-01-02"': "2020-01-02", '"soon"': ..., "~soon~": ...}),
    ({"type": ["integer", "string"], "maximum": 5}, {"5": 5, "~7~": "7", "7": ..., "1.5": ...}),
    ({"anyOf": [STRING, {"type": "null"}], "title": "V"}, {"null": None, "~null~": "null", "true": ...}),
    ({"type": "array", "items": STRING, "maxItems": 2}, {"[]": [], "[~a~,~b~]": ["a", "b"], "[~~,~~,~~]": ...}),
    ({"type": "array", "minItems": 1, "maxItems": 1}, {"[[1,~a~]]": [[1, "a"]], "[]": ..., "[1,2]": ...}),
    ({"type": "array", "prefixItems": [STRING]}, {'["a", 1]': ["a", 1], "[1]": ...}),
    (PAIR, {"{A:1,b:~x~}": {"A": 1, "b": "x"}, "{b:~~}": {"b": ""}, "{A:1}": ..., "{b:~~,c:1}": ...}),
    ({"type": "object"}, {"{content-type:{a:[true]},b:~x~}": {"content-type": {"a": [True]}, "b": "x"}, "[]": ...}),
    ({"type": "object", "properties": {"a:b": STRING}}, {'{"a:b":~x~}': {"a:b": "x"}, "{a:b:~x~}": ...}),
    ({"$ref": "#/$defs/place"}, {"{next:{x:1},x:2}": {"next": {"x": 1}, "x": 2}, "{next:{y:1}}": ...}),
]


def call_of(text):
    return "<|tool_call>call:f{v:" + text.replace("~", '<|"|>') + "}<tool_call|>"


@pytest.mark.parametrize(("field", "texts"), VALUES)
def test_a_value_is_held_to_its_schema(field, texts):
    schema = {"properties": {"v": field}, "required": ["v"], "$defs": {"place": PLACE}}
    prompt, allows = held_to("Gemma4", schema)
    for text, value in texts.items():
        assert allows(call_of(text)) == (value is not ...), text
        if value is not ...:
            assert calls_of(parse(prompt, call_of(text))) == [("f", {"v": value})]


def test_a_string_cannot_spell_its_own_end():
    encoder = encoder_of("Gemma4")
    tools = [Tool(name="f", parameters={"properties": {"v": STRING}})]
    prompt = prepare(encoder, tools, tool_choice=REQUIRED)
    head, tail = map(encoder.tokenizer.encode, call_of("~@~").split("@"))
    for text, is_allowed in [('<|"|', True), ('<|"|>', False)]:
        spelt = [token for character in text for token in encoder.tokenizer.encode(character)]
        assert judge(encoder, prompt)(head + spelt + tail) == is_allowed


def test_results_go_into_the_calling_turn_if_the_template_shows_them_only_there():
    results = "{% for r in m.tool_responses %}<|tool_response>{{ r.name }}={{ r.response }}{% endfor %}"
    encoder = encoder_of("Gemma4", template(calls=JSON_CALLS + results + "{{ m.content }}", content=""))
    reply = parse(prepare(encoder), ["Wait.", *SYNTAXES["Gemma4"].replies])
    *start, first, second = sent_back(reply)
    shown = render(encoder, [*start, second, first, {"role": "assistant", "content": "Late."}])
    assert shown.endswith(")<|tool_response>clock=result 1<|tool_response>ferry=result 0Late.<|im_end|>")


SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False)
KEYS = st.text("ab_-", min_size=1, max_size=3)
JSON = st.recursive(
    SCALARS | st.text('a"\\\n,:{}[]<| ', max_size=6), lambda inner: st.lists(inner) | st.dictionaries(KEYS, inner)
)


@settings(max_examples=60)
@given(st.dictionaries(KEYS, JSON, max_size=3))
def test_any_arguments_are_read_as_they_were_written(arguments):
    encoder = encoder_of("Gemma4")
    text = encoder.format.write_calls([{"name": "f", "arguments": arguments}], str)
    assert calls_of(parse(prepare(encoder), text)) == [("f", arguments)]


def test_a_value_may_be_nested_to_any_depth():
    reply = parse(prepare(encoder_of("Gemma4")), [call_of("[" * 3000 + "]" * 3000)])
    assert calls_of(reply, str) == [("f", '{"v": ' + "[" * 3000 + "]" * 3000 + "}")]
