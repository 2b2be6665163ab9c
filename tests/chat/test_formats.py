"""Each syntax is chosen from its template, parsed, streamed, enforced and written."""

import functools
import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tokenmill import SamplingParams
from tokenmill.chat import CallDelta, ChatRequest, Reply, Tool, ToolChoice
from tokenmill.chat.formats import all_formats
from tokenmill.chat.scanner import Scanner
from tokenmill.decoding.grammar import vocabulary_of
from tokenmill.structured_output import Grammar, JsonSchema
from tokenmill.structured_output.compiler import compile_grammar, index_vocabulary

from .syntaxes import HERMES, PLAIN, SERIES, SYNTAXES, make_encoder

ASK = [{"role": "user", "content": "?"}]
SEATS = {"properties": {"pier": {"type": "string"}, "seats": {"type": "integer"}}, "required": ["pier"]}
TOOLS = [Tool(name="ferry", parameters=SEATS, strict=True), Tool(name="clock", strict=True)]
LAX = [Tool(name="ferry", parameters=SEATS), Tool(name="clock")]
CALLS = [("ferry", {"pier": "north", "seats": 2}), ("clock", {})]
REQUIRED = ToolChoice(mode="required")

encoder_of = functools.cache(make_encoder)
each_syntax = pytest.mark.parametrize("name", SYNTAXES)


def prepare(encoder, tools=LAX, messages=ASK, **fields):
    return ChatRequest(messages=messages, tools=tools, **fields).prepare(encoder, SamplingParams(), 16384)


def parse(prompt, pieces, reason="stop"):
    parser = prompt.new_parser()
    return Reply.from_events([event for piece in pieces for event in parser.feed(piece)] + parser.feed("", reason))


def calls_of(reply, read=json.loads):
    return [(call["function"]["name"], read(call["function"]["arguments"])) for call in reply.tool_calls]


def compiled(encoder, prompt):
    """Returns a matcher of the prompt's grammar. It runs llguidance in this process, which is quicker."""
    tokenizer = encoder.tokenizer
    end = tokenizer.special_id("eos_token")
    vocabulary = index_vocabulary(vocabulary_of(tokenizer, len(tokenizer.pieces()), [end]))
    return compile_grammar(Grammar.from_bytes(prompt.grammar.to_bytes()), vocabulary)[0]


def judge(encoder, prompt):
    """Returns whether the prompt's grammar allows a text, or token ids."""
    tokenizer = encoder.tokenizer
    start = compiled(encoder, prompt)

    def allows(text):
        matcher = start.deep_copy()
        return (
            matcher.consume_tokens(tokenizer.encode(text) if isinstance(text, str) else text) and matcher.is_accepting()
        )

    return allows


def test_every_format_has_samples_and_is_chosen_by_them():
    assert {type(one).__name__ for one in all_formats()} == SYNTAXES.keys()
    assert [type(encoder_of(name).format).__name__ for name in SYNTAXES] == list(SYNTAXES)


@each_syntax
def test_calls_survive_decoding_and_parse_alike_in_any_pieces(name):
    encoder = encoder_of(name)
    prompt = prepare(encoder)
    for text in [*SYNTAXES[name].replies, *[HERMES] * (name not in SERIES)]:
        assert encoder.tokenizer.decode(encoder.tokenizer.encode(text + "</s>")) == text
        for pieces in ([text], list(text)):
            reply = parse(prompt, pieces)
            assert (reply.content, calls_of(reply), reply.finish_reason) == ("", CALLS, "tool_calls")
    reply = parse(prompt, [SYNTAXES[name].preamble.format("Let me see."), SYNTAXES[name].replies[-1]])
    assert (reply.content, calls_of(reply)) == ("Let me see.", CALLS)


@each_syntax
def test_arguments_stream_before_the_call_ends(name):
    text = SYNTAXES[name].replies[0]
    events = prepare(encoder_of(name)).new_parser().feed(text[: text.index("seats")])
    assert [(event.name, '"north"' in event.arguments) for event in events if isinstance(event, CallDelta)] == [
        ("ferry", True)
    ]


@each_syntax
def test_a_format_reads_what_it_writes(name):
    encoder = encoder_of(name)
    calls = [("ferry", {"pier": ' "a\\\n b', "more": {"x": [1.5, None, True, ")]"]}}), *CALLS]
    text = encoder.format.write_calls([{"name": one, "arguments": arguments} for one, arguments in calls], str)
    assert calls_of(parse(prepare(encoder), [text])) == calls


@pytest.mark.parametrize("spelt", [False, True], ids=["tokens", "spelt"])
@each_syntax
def test_required_named_and_strict_calls_are_held_in_the_models_own_form(name, spelt):
    encoder = encoder_of(name, spelt=spelt)
    first, *others = SYNTAXES[name].replies
    one_call = encoder.format.write_calls([{"name": "ferry", "arguments": {"pier": "north"}}], str)
    one_call = '{"name": "ferry", "arguments": {"pier": "north"}}' if name == "Generic" else one_call
    required = prepare(encoder, tool_choice=REQUIRED)
    strict = prepare(encoder, TOOLS)
    for prompt, texts in [(required, [first]), (strict, [first] if spelt else [first, *others])]:
        allows = judge(encoder, prompt)
        for text in texts:
            assert allows(text), text
            assert calls_of(parse(prompt, [text])) == CALLS
            for right, wrong in [("2", '"x"'), ("seats", "stairs"), ("clock", "crock")]:
                assert not allows(text.replace(right, wrong)), wrong
        assert allows(SYNTAXES[name].answer.format("Just prose, with {braces}.")) == (prompt is strict)
    needs_no_preamble = encoder.format.writes_bare or (spelt and name in SERIES)  # no real header is spelt out
    assert needs_no_preamble or judge(encoder, strict)(SYNTAXES[name].preamble.format("Well.") + first)
    allows = judge(encoder, prepare(encoder, tool_choice=ToolChoice.from_value({"name": "ferry"}, True)))
    assert allows(one_call)
    assert not allows(first)


@each_syntax
def test_beside_a_json_format_a_reply_is_that_or_marked_calls(name):
    encoder = encoder_of(name)
    prompt = prepare(encoder, TOOLS, constraint=Grammar.of_schema(JsonSchema({"type": "object"})))
    allows = judge(encoder, prompt)
    answer = '{"name": "ferry", "arguments": {}}'
    form = SYNTAXES[name].answer
    texts = form.format(answer), SYNTAXES[name].replies[-1], form.format("prose")
    assert [allows(text) for text in texts] == [True, True, False]
    assert parse(prompt, texts[:1]).content == answer


PLACE = {"type": "object", "properties": {"x": {"type": "integer"}, "next": {"$ref": "#/$defs/place"}}}
# A schema, and for each text of a parameter the value that it stands for, or ... if it is not allowed.
PARAMETERS = [
    ({"type": "string"}, {"12": "12", "null": "null", '"a\n<b>\n': '"a\n<b>\n', "": "", "a</parameter>b": ...}),
    ({"type": "string", "minLength": 2, "maxLength": 3}, {"éé": "éé", "a": ..., "abcd": ...}),
    ({"enum": ["a", "1"]}, {"1": "1", "b": ...}),
    ({"type": "string", "enum": [*map(str, range(300))]}, {"299": "299", "300": ...}),
    ({"anyOf": [{"const": str(number)} for number in range(300)]}, {'"299"': "299", "299": ...}),
    ({"anyOf": [{"type": "string"}, {"type": "null"}]}, {"null": None, "12": "12", '"a"': '"a"'}),
    ({"type": "string", "pattern": "^[0-9]+$"}, {'"12"': "12", '"a"': ...}),
    ({"type": ["integer", "string"]}, {"12": 12, '"12"': "12", "1.5": ...}),
    ({"type": "boolean"}, {"true": True, "1": ...}),
    ({"type": "array", "items": {"type": "string"}}, {'["</parameter>"]': ["</parameter>"], "[1]": ...}),
    ({"$ref": "#/$defs/place"}, {'{"next": {"x": 1}}': {"next": {"x": 1}}, '{"next": {"y": 1}}': ...}),
]


def xml_call(**texts):
    parameters = "".join(f"<parameter={key}>\n{text}\n</parameter>\n" for key, text in texts.items())
    return f"<tool_call>\n<function=f>\n{parameters}</function>\n</tool_call>"


def held_to(name, schema):
    prompt = prepare(encoder_of(name), [Tool(name="f", parameters=schema, strict=True)], tool_choice=REQUIRED)
    return prompt, judge(encoder_of(name), prompt)


@pytest.mark.parametrize("name", ["Qwen3Coder", "Glm45", "Glm47", "MuseGlimmer"])
@pytest.mark.parametrize(("field", "texts"), PARAMETERS)
def test_an_unquoted_parameter_means_the_same_to_the_grammar_and_the_parser(name, field, texts):
    prompt, allows = held_to(name, {"properties": {"v": field}, "required": ["v"], "$defs": {"place": PLACE}})
    syntax = encoder_of(name).format
    assert not allows(syntax.write_calls([{"name": "f", "arguments": {}}], str))
    for text, value in texts.items():
        if "</parameter>" not in text or name == "Qwen3Coder":
            call = syntax.write_calls([{"name": "f", "arguments": {"v": text}}], str)
            assert allows(call) == (value is not ...), text
            assert value is ... or calls_of(parse(prompt, call)) == [("f", {"v": value})]


def test_a_lax_tool_beside_a_strict_one_takes_undeclared_parameters():
    prompt = prepare(encoder_of("Qwen3Coder"), [*TOOLS, Tool(name="f", parameters={})])
    assert judge(encoder_of("Qwen3Coder"), prompt)(xml_call(any="1"))


def test_keyword_arguments_may_be_optional_or_undeclared():
    flag = {"type": "boolean"}
    schema = {"properties": {"a": flag, "b": flag}, "required": ["b"], "additionalProperties": {"type": "integer"}}
    prompt, allows = held_to("Llama4Pythonic", schema)
    assert [allows(f"[f({text})]") for text in ("b=true", "a=True, b=False, c=1, ab=2")] == [True, True]
    assert not any(allows(f"[f({text})]") for text in ("a=true", ", b=true", "b=true, b=1", "b=true, c=true"))
    reply = parse(prompt, "[f(a='x, \\'y)', b=(1, None), c=north,)]")
    assert calls_of(reply) == [("f", {"a": "x, 'y)", "b": [1, None], "c": "north"})]
    with pytest.raises(ValueError, match="the tool f, at minProperties"):
        held_to("Llama4Pythonic", schema | {"minProperties": 1})


@pytest.mark.parametrize(
    ("name", "ending", "text"),
    [
        ("Hermes", "", "<think>\nwhy\n</think>\n\nLate."),
        ("DeepSeekV31", "<think>", "why</think>Late."),
        ("MistralArgs", "", "[THINK]why[/THINK]Late."),
        ("Ernie", "<think>\n", "why\n</think>\n<response>\nLate.\n</response>\n"),
        ("Glm47", "<think>", "why</think>Late."),
        ("Olmo3", "<think>", "why\n</think>\n\nLate."),
        ("Phi4Mini", "", "<think>why</think>Late."),
        ("Gemma4", "", "<|channel>thought\nwhy\n<channel|>Late."),
        ("Gemma4", "", "<|channel><|channel>thought\nwhy<channel|>Late.<|channel>thought\n<channel|><channel|>"),
        ("Gemma4", "", "<|channel>why<channel|>Late."),
        ("Gemma4", "<|channel>thought\n", "why<channel|>Late."),
        ("Gemma4", "<|channel>thought\n<channel|>", "Late.<|channel>thought\nwhy<channel|>"),
        ("Granite", "", "<think>why</think><response>Late.</response>"),
        ("Granite32", "", "Here is my thought process:\nwhy\n\nHere is my response:\nLate."),
    ],
)
def test_reasoning_is_told_from_the_answer(name, ending, text):
    encoder = encoder_of(name, PLAIN + ending)
    text = encoder.tokenizer.decode(encoder.tokenizer.encode(text))
    for tools in ([], LAX):
        assert parse(prepare(encoder, tools), text) == ("Late.", "why", [], "stop")


@pytest.mark.parametrize("name", [name for name in SYNTAXES if name not in SERIES])
def test_a_call_in_reasoning_counts_only_if_it_ends_the_reply(name):
    encoder = encoder_of(name)
    prompt = prepare(encoder)
    opening, closing = encoder.reasoning
    call = SYNTAXES[name].replies[-1]
    reply = parse(prompt, f"{opening}why\n{call}\n")
    assert (reply.reasoning, calls_of(reply), reply.finish_reason) == ("why", CALLS, "tool_calls")
    assert parse(prompt, f"{opening}why {call}{closing}No.") == ("No.", f"why {call}", [], "stop")
    assert parse(prompt, f"{opening}{call} or not") == ("", f"{call} or not", [], "stop")
    assert parse(prompt, f"{opening}{call}", "length") == ("", call, [], "length")


def without_turn_markers(text):
    """Llama 4 writes its text between two markers, which are no part of it."""
    return re.sub(r"(<\|python_(start|end)\|>\s*)", "", text)


@settings(max_examples=300)
@given(st.sampled_from(list(SYNTAXES)), st.data())
def test_any_text_parses_alike_in_any_pieces_and_is_whole_if_it_has_no_call(name, data):
    sample = "".join(SYNTAXES[name].replies)
    cuts = st.tuples(st.integers(0, len(sample)), st.integers(0, 70)).map(lambda cut: sample[cut[0] : sum(cut)])
    pieces = data.draw(st.lists(cuts | st.sampled_from([*SYNTAXES[name].tokens[:3], *'"{}[]()\\ \n']), max_size=6))
    prompt = prepare(encoder_of(name))
    whole = parse(prompt, ["".join(pieces)])
    for reply in (parse(prompt, pieces), parse(prompt, "".join(pieces))):
        assert (reply.content, calls_of(reply, str)) == (whole.content, calls_of(whole, str))
    assert all(reply.reasoning == whole.reasoning for reply in (parse(prompt, pieces), parse(prompt, "".join(pieces))))
    is_whole = without_turn_markers(whole.content) == without_turn_markers("".join(pieces))
    assert whole.tool_calls or is_whole or name in SERIES  # whose headers are no text


@each_syntax
def test_a_symbol_is_looked_at_a_few_times_however_long_the_reply(name, monkeypatch):
    looks = []
    peek = Scanner.peek
    monkeypatch.setattr(Scanner, "peek", lambda scanner: looks.append(1) or peek(scanner))
    sample = SYNTAXES[name].replies[0]
    text = sample * 10 + "".join(sample[:cut] + " " * 20 for cut in range(40))
    parse(prepare(encoder_of(name)), [text])
    assert len(looks) < 4 * len(text)


NORTH = [("ferry", {"pier": "north"})]
XML_HEAD = "<tool_call>\n<function=ferry>\n<parameter=pier>\nnorth\n"


@pytest.mark.parametrize(
    ("name", "text", "content", "calls"),
    [
        ("Hermes", '{"name": "ferry", "price": 3}', '{"name": "ferry", "price": 3}', []),
        ("MistralList", '[{"name": "ferry", "price": 3}]', '[{"name": "ferry", "price": 3}]', []),
        ("Hermes", '<tool_call>{"name": "ferry", "arguments": {"pier": "north"}, Sorry.', " Sorry.", NORTH),
        ("Qwen3Coder", XML_HEAD + "<parameter=seats>\n2\n</function>", "", CALLS[:1]),
        ("Qwen3Coder", XML_HEAD + "</function>\n</tool_call>", "", NORTH),
        ("Qwen3Coder", XML_HEAD + "</parameter>", "", NORTH),
        (
            "Llama4",
            '<|python_start|>Wait.<|python_end|>{"name": "ferry", "parameters": {"pier": "north"}}',
            "Wait.",
            NORTH,
        ),
        ("Llama4Pythonic", '[ferry(pier="a\nb")]', "", [("ferry", {"pier": "a\nb"})]),
        ("Lfm2", "[ferry(pier='north')]", "", NORTH),
        ("Lfm2", "[link](north)", "[link](north)", []),
        ("Lfm2", '<|tool_call_start|>[{"name": "ferry", "arguments": {"pier": "north"}}]', "", NORTH),
        ("Olmo3", "<function_calls>\n[ferry(pier='north')]\n</function_calls>Done.", "Done.", NORTH),
        ("Phi4Mini", '[{"name": "ferry", "arguments": {"pier": "north"}}]', "", NORTH),
        ("Glm47", "<tool_call>ferry<arg_key>pier</arg_key><arg_value>north</tool_call>", "", NORTH),
        ("Glm47", '<tool_call>ferry{"pier": "north"}</tool_call>', "", NORTH),
        ("Glm47", "<tool_call> is a tag", "<tool_call> is a tag", []),
        ("Gemma4", "Wait <channel|>here.", "Wait here.", []),
        ("Gemma4", "<|tool_call>call:ferry{pier: north}<tool_call|>", "", NORTH),
        ("Gemma4", '<|tool_call>call:ferry{"pier": "north"}', "", NORTH),
        ("Gemma4", '<|tool_call>call:ferry{<|"|>pier<|"|>:<|"|>north<|"|><tool_call|>', "", NORTH),
    ],
)
def test_a_slip_of_the_model_loses_nothing(name, text, content, calls):
    for pieces in ([text], list(text)):
        reply = parse(prepare(encoder_of(name)), pieces)
        assert (reply.content, calls_of(reply)) == (content, calls)


@pytest.mark.parametrize("name", ["Llama4Pythonic", "Lfm2", "Olmo3"])
@pytest.mark.parametrize(
    ("text", "value"),
    [
        ('"""a "b", c)\n""d"""', 'a "b", c)\n""d'),
        ("'''it's \\''' )'''", "it's ''' )"),
        ('["", \'\', """""", "a" "b"]', ["", "", "", "ab"]),
        ("'a\nb'", "a\nb"),
        ("{'a': true, 'b': [null, False], 'true': 'null'}", {"a": True, "b": [None, False], "true": "null"}),
        ("truth", "truth"),
    ],
)
def test_a_python_value_may_have_triple_quotes_and_the_constants_of_json(name, text, value):
    reply = parse(prepare(encoder_of(name)), encoder_of(name).format.calls_form.format(f"ferry(v={text}, w=1)"))
    assert (reply.content, calls_of(reply)) == ("", [("ferry", {"v": value, "w": 1})])


def test_a_code_fence_after_calls_stays_whole():
    reply = parse(prepare(encoder_of("DeepSeekV31")), [SYNTAXES["DeepSeekV31"].replies[0], "```py\nx\n```"])
    assert (reply.content, calls_of(reply)) == ("```py\nx\n```", CALLS)
