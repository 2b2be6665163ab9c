"""Replies that are a series of messages: Harmony's and Muse Glimmer's."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tokenmill.structured_output import Grammar, JsonSchema

from .syntaxes import FERRY, NEXT, SERIES, SYNTAXES
from .test_formats import ASK, CALLS, TOOLS, calls_of, encoder_of, judge, parse, prepare

SHORT = {"~c": "<|channel|>", "~m": "<|message|>", "~e": "<|end|>" + NEXT, "~o": "<|eom|>" + NEXT, "~j": FERRY}
INVOKE = '<atem:function_calls><atem:invoke name="clock"></atem:invoke></atem:function_calls>'

each_series = pytest.mark.parametrize("name", SERIES)


def spelt_out(text):
    return re.sub("~.", lambda short: SHORT[short[0]], text)


@pytest.mark.parametrize(
    ("name", "text", "reasoning", "content", "calls"),
    [
        ("Harmony", "~canalysis~mWhy.~e~cfinal~m Late. ", "Why.", " Late. ", []),
        ("Harmony", "~cfinal <|constrain|>json~m{}<|end|>", "", "{}", []),
        ("Harmony", "~canalysis~ma~e~canalysis~mb~e~ccommentary~mc~e~cfinal~md", "a\nb", "c\nd", []),
        ("Harmony", "~ccommentary to=assistant~canalysis~mWhy.~e~ccommentary~cfinal~mLate.", "Why.", "Late.", []),
        ("Harmony", "~canalysis~mWhy.~e to=functions.ferry~canalysis code~m~j", "Why.", "", CALLS[:1]),
        ("Harmony", "~canalysis to=ferry<|constrain|>json~m ~j\n<|end|>", "", "", CALLS[:1]),
        ("Harmony", "~ccommentary to=functions.clock~ccommentary~m", "", "", CALLS[1:]),
        ("Harmony", "~canalysis to=python code~mprint(1)", "to=python print(1)", "", []),
        ("Harmony", "~ccommentary to=functions.ferry~mnorth", "", "to=functions.ferry north", []),
        ("Harmony", "~cfinal~mIt ends in <|end|>, and has ~c!", "", "It ends in <|end|>, and has <|channel|>!", []),
        ("Harmony", "to be late", "", "to be late", []),
        ("MuseGlimmer", " to=self~mWhy.~o to=commentary~mWait.~o~mLate.", "Why.", "Wait.\nLate.", []),
        ("MuseGlimmer", f" to=self~m{INVOKE}~o to=user~m{INVOKE}", INVOKE, INVOKE, []),
        ("MuseGlimmer", f" to=user~mWait.~o to=clock~m{INVOKE}{INVOKE}", "", "Wait.", CALLS[1:] * 2),
        ("MuseGlimmer", f" to=clock.clock~m{INVOKE.replace('clock', 'clock.clock')}", "", "", CALLS[1:]),
        ("MuseGlimmer", " to=clock~mnow", "", "to=clock now", []),
    ],
)
def test_each_message_goes_where_its_header_says(name, text, reasoning, content, calls):
    text = spelt_out(text)
    for pieces in ([text], list(text)):
        reply = parse(prepare(encoder_of(name)), pieces)
        assert (reply.reasoning, reply.content, calls_of(reply)) == (reasoning, content, calls)


@each_series
def test_a_reply_that_a_limit_cuts_shows_no_part_of_a_header(name):
    syntax = encoder_of(name).format
    text = f"{syntax.reasoning_header}Why.{syntax.call_separator}{syntax.answer_header}Late."
    tokenizer = encoder_of(name).tokenizer
    ids = tokenizer.encode(text)
    for cut in range(len(tokenizer.encode(" to")), len(ids) + 1):
        reply = parse(prepare(encoder_of(name), []), [tokenizer.decode(ids[:cut])], "length")
        assert "Why.".startswith(reply.reasoning)
        assert "Late.".startswith(reply.content)


@each_series
def test_without_tools_a_call_is_text(name):
    reply = parse(prepare(encoder_of(name), []), SYNTAXES[name].replies[:1])
    assert not reply.tool_calls
    assert all(word in reply.content for word in ("ferry", "north", "clock"))


@settings(max_examples=150)
@given(st.sampled_from(SERIES), st.lists(st.text("ab <|>=\n{", min_size=1), min_size=1, max_size=4), st.data())
def test_the_text_of_messages_comes_out_whole(name, texts, data):
    syntax = encoder_of(name).format
    is_reasoning = [data.draw(st.booleans()) for _ in texts]
    headers = [syntax.reasoning_header if reasons else syntax.answer_header for reasons in is_reasoning]
    reply = parse(prepare(encoder_of(name)), syntax.call_separator.join(map(str.__add__, headers, texts)))
    for reasons, found in [(True, reply.reasoning), (False, reply.content)]:
        assert found == "\n".join(text for text, own in zip(texts, is_reasoning, strict=True) if own == reasons)


@each_series
@pytest.mark.parametrize(
    ("constraint", "answer"),
    [
        (Grammar.of_schema(JsonSchema({"type": "integer"})), "12"),
        (Grammar(label="regex", regex="[0-9]+"), "12"),
        (Grammar(label="choice", choice=["1", "12"]), "12"),
        (Grammar(label="Lark", rules='start: body body\nbody: "1" | "2"\n%ignore " "'), "1 2"),
        (Grammar(label="GBNF", rules="root ::= [0-9]+"), "12"),
    ],
    ids=lambda one: getattr(one, "label", ""),
)
def test_a_constraint_governs_what_follows_the_answers_header(name, constraint, answer):
    encoder = encoder_of(name)
    allows = judge(encoder, prepare(encoder, [], constraint=constraint))
    message = SYNTAXES[name].answer.format
    texts = message(answer), encoder.format.reasoning_header + NEXT + message(answer), answer, message("x")
    assert [allows(text) for text in texts] == [True, True, False, False]


@each_series
def test_a_spelt_header_starts_no_call_under_a_grammar(name):
    encoder = encoder_of(name)
    header = encoder.format.call_separator + SYNTAXES[name].replies[0].partition("<|message|>")[0] + "<|message|>"
    start = SYNTAXES[name].answer.format("")
    spelt = [token for character in header for token in encoder.tokenizer.encode(character)]
    allows = judge(encoder, prepare(encoder, TOOLS))
    assert [allows(encoder.tokenizer.encode(start) + ids) for ids in (spelt[:-1], spelt)] == [True, False]
    prompt = prepare(encoder, TOOLS, constraint=Grammar.of_schema(JsonSchema({"type": "string"})))
    assert parse(prompt, [f'{start}"{header}"']).content == f'"{header}"'


@each_series
def test_a_continued_answer_has_no_header(name):
    encoder = encoder_of(name)
    fields = {"messages": [*ASK, {"role": "assistant", "content": "It"}], "continue_final_message": True}
    text = f" to=be{encoder.format.call_separator}{SYNTAXES[name].replies[0]}"
    prompt = prepare(encoder, TOOLS, **fields)
    reply = parse(prompt, [text])
    assert (reply.content, calls_of(reply)) == (" to=be", CALLS)
    assert judge(encoder, prompt)(text)
    assert judge(encoder, prepare(encoder, [], constraint=Grammar(label="regex", regex="a+"), **fields))("aa")


@each_series
def test_the_assistants_own_text_cannot_start_a_message(name):
    encoder = encoder_of(name)
    turn = {"role": "assistant", "content": "".join(SYNTAXES[name].tokens)}
    assert not {*prepare(encoder, [], [*ASK, turn]).token_ids} & {*encoder.tokenizer.marker_ids.values()}
