"""The parser of tool calls."""

import collections
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tokenmill.chat import Reply, ReplyParser, TextDelta, Tool
from tokenmill.chat.formats import THINK, Generic
from tokenmill.chat.scanner import Scanner

ARGUMENTS = r'{"a": ["}", {"b": "\"</tool_call>\\"}]}'
HERMES = f'<tool_call>\n{{"name": "f", "arguments": {ARGUMENTS}}}\n</tool_call>'
LLAMA = f'{{"name": "f", "parameters": {ARGUMENTS}}}'
CALL = ("f", ARGUMENTS)
WITH_CALLS = [
    (HERMES, "", [CALL]),
    (f"Let me see.\n{HERMES}\n{HERMES}\n", "Let me see.", [CALL, CALL]),
    (f"a <{HERMES} b", "a < b", [CALL]),
    ('<tool_call>{"name": "g"}</tool_call>', "", [("g", "{}")]),
    ('<tool_call>{"name": "f", "arguments": null}', "", [("f", "{}")]),
    ('<tool_call>{"arguments": {"x": 1}, "name": "f"}</tool_call>', "", [("f", '{"x": 1}')]),
    ('<tool_call>{"name": "f", "arguments": {"x": ', "", [("f", '{"x": ')]),
    (LLAMA, "", [CALL]),
    (f"<|python_tag|>{LLAMA}; {LLAMA}", "", [CALL, CALL]),
    (' {"type": "function", "name": "f", "parameters": {}}', "", [("f", "{}")]),
    ('<tool_call>{"name": "f", "arguments": {}, "id": {"a": "<"}}</tool_call>', "", [("f", "{}")]),
    ('<tool_call>{"name": "f", "arguments": {}</tool_call> Done.', " Done.", [("f", "{}")]),
    ('<tool_call>{"name": "f", "arguments": {},<tool_call>{"name": "g"}', "", [("f", "{}"), ("g", "{}")]),
]
WITHOUT_CALLS = [
    '<tool_call>{"name": ""}',
    r'<tool_call>{"name": "\ud800"}',
    '<tool_call>{"arguments": {"x": NaN}, "name": "f"}',
    " plain; a < b {c} \n",
    "ends in <tool_",
    "<tool_call>no JSON</tool_call>",
    "<tool_call>{broken}</tool_call>",
    '<tool_call>{"name": "f',
    '{"name": "Ada", "parameters": {}}',
    '{"answer": {"name": "f"}}',
    f"For example, {LLAMA}",
]


def new_parser(**options):
    return ReplyParser(Generic(), THINK, "after", tools=[Tool(name="f")], **options)


def parse(pieces, **options):
    parser = new_parser(**options)
    events = [event for piece in pieces[:-1] for event in parser.feed(piece)] + parser.feed(pieces[-1], "stop")
    reply = Reply.from_events(events)
    return reply.content, [(call["function"]["name"], call["function"]["arguments"]) for call in reply.tool_calls]


@pytest.mark.parametrize(("reply", "prose", "calls"), WITH_CALLS + [(text, text, []) for text in WITHOUT_CALLS])
def test_every_split_of_a_reply_parses_alike(reply, prose, calls):
    assert parse(list(reply)) == (prose, calls)
    for cut in range(len(reply) + 1):
        assert parse([reply[:cut], reply[cut:]]) == (prose, calls)


def test_arguments_and_json_answers_stream_before_they_are_complete():
    assert new_parser().feed('{"name": "f", "parameters": {"a')[0].arguments == '{"a'
    assert new_parser().feed('{"answer": 4') == [TextDelta('{"answer": 4')]


def test_without_parallel_calls_only_the_first_is_kept():
    assert parse([HERMES + HERMES], parallel=False) == ("", [CALL])


PARTS = [
    "<tool_call>",
    "</tool_call>",
    "<|python_tag|>",
    "<tool_",
    '{"name": "f"',
    ', "arguments": {',
    *'{}[]":;\\< \n1',
]


@settings(max_examples=400)
@given(st.lists(st.sampled_from([*PARTS, '<tool_call>{"name": "f", "arguments": {', "}}"]), min_size=1, max_size=14))
def test_any_reply_parses_alike_in_any_pieces_and_loses_nothing(parts):
    reply = "".join(parts)
    prose, calls = parse([reply])
    assert parse(parts) == parse([*reply, ""]) == (prose, calls)
    if not calls:
        assert prose == reply
    elif not re.search(r'[}\]]\s*,|"f"\s*,(?! "arguments": {)', reply):  # a call's other keys are left out
        kept = collections.Counter(prose + "".join(arguments for _, arguments in calls))
        assert kept["1"] == reply.count("1")


@pytest.mark.parametrize(
    "reply",
    [
        '<tool_call>{"name": "' + "{" * 3000,
        '{"name": "' + ":" * 3000,
        "<tool_call>" + '{"a":' * 3000 + "1" + "}" * 3000,
    ],
    ids=["braces", "colons", "nested"],
)
def test_an_object_is_read_again_only_a_few_times(reply, monkeypatch):
    read = []
    text_from = Scanner._text_from
    monkeypatch.setattr(Scanner, "_text_from", lambda *given: read.append(1) or text_from(*given))
    assert parse(list(reply)) == (reply, [])
    assert len(read) <= 4
