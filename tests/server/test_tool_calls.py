"""The parser of tool calls, the grammars that feed it, and tools in chat templates."""

import itertools
import json
import shutil

import llguidance
import pytest
import tokenizers

from tokenmill.chat.template import ChatTemplate
from tokenmill.chat.tool_parser import CallParser
from tokenmill.checkpoints import Tokenizer
from tokenmill.server.schemas import Function
from tokenmill.server.tool_grammar import optional_calls

from ..engine.tiny import EOS, TEMPLATE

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
]
WITHOUT_CALLS = [
    " plain; a < b {c} \n",
    "ends in <tool_",
    "<tool_call>no JSON</tool_call>",
    "<tool_call>{broken}</tool_call>",
    '<tool_call>{"name": "f',
    '{"name": "Ada", "parameters": {}}',
    '{"answer": {"name": "f"}}',
    f"For example, {LLAMA}",
]


def parse(pieces, **options):
    parser, prose, calls = CallParser({"f"}, **options), "", []
    for number, piece in enumerate(pieces, 1):
        text, found = parser.feed(piece, last=number == len(pieces))
        prose += text
        for part in found:
            calls += [(part.name, "")] if part.name else []
            calls[part.index] = (calls[part.index][0], calls[part.index][1] + part.arguments)
    return prose, calls


@pytest.mark.parametrize(("reply", "prose", "calls"), WITH_CALLS + [(text, text, []) for text in WITHOUT_CALLS])
def test_every_split_of_a_reply_parses_alike(reply, prose, calls):
    assert parse(list(reply)) == (prose, calls)
    for first, second in itertools.combinations_with_replacement(range(len(reply) + 1), 2):
        assert parse([reply[:first], reply[first:second], reply[second:]]) == (prose, calls)


def test_arguments_and_json_answers_stream_before_they_are_complete():
    assert CallParser({"f"}).feed('{"name": "f", "parameters": {"a', last=False)[1][0].arguments == '{"a'
    assert CallParser({"f"}).feed('{"answer": 4', last=False) == ('{"answer": 4', [])


def test_without_parallel_calls_only_the_first_is_kept():
    assert parse([HERMES + HERMES], parallel=False) == ("", [CALL])


@pytest.fixture(params=[[], ["<tool_call>", "</tool_call>", "<|python_tag|>"]], ids=["spelt", "special"])
def marked(request, checkpoint, tmp_path):
    """A folder whose tokenizer spells the markers out, or has special tokens for them."""
    shutil.copy(checkpoint / "tokenizer_config.json", tmp_path)
    backend = tokenizers.Tokenizer.from_file(str(checkpoint / "tokenizer.json"))
    backend.normalizer = tokenizers.normalizers.Replace(" ", "▁")
    backend.add_special_tokens(request.param)
    backend.save(str(tmp_path / "tokenizer.json"))
    return tmp_path


def test_markers_survive_decoding(marked):
    tokenizer = Tokenizer(marked)
    assert tokenizer.decode(tokenizer.encode(f"<|python_tag|>{HERMES}</s>")) == f"<|python_tag|>{HERMES}"


def test_a_strict_tool_may_be_called_only_by_its_schema(marked):
    tokenizer, vocabulary = Tokenizer(marked), llguidance.LLTokenizer(str(marked / "tokenizer.json"), eos_token=EOS)
    schema = {"properties": {"x": {"type": "integer"}}, "required": ["x"]}
    grammar = optional_calls([Function(name="f", parameters=schema, strict=True)], True, None, tokenizer.marker_ids)

    def allows(text):
        matcher = llguidance.LLMatcher(vocabulary, grammar, log_level=0)
        assert not matcher.is_error(), matcher.get_error()
        return matcher.consume_tokens(tokenizer.encode(text, add_special_tokens=False)) and matcher.is_accepting()

    assert allows("Just prose, with {braces}.")
    tagged = "<tool_call>\n@\n</tool_call>"
    for frame in ("@", tagged, f"Well.\n{tagged}\n{tagged}"):
        assert allows(frame.replace("@", '{"name": "f", "arguments": {"x": 1}}')), frame
        assert not allows(frame.replace("@", '{"name": "f", "arguments": {"x": "1"}}')), frame


TOOLS = [{"type": "function", "function": {"name": "clock"}}]
EXCHANGE = [
    {"role": "user", "content": "when?"},
    {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "clock", "arguments": {}}}]},
    {"role": "tool", "content": "noon"},
    {"role": "tool", "content": "dusk"},
]


def test_a_template_that_knows_tools_gets_them_as_they_are():
    prompt = ChatTemplate("{{ [tools, messages] | tojson }}", {}).render(EXCHANGE, TOOLS, {})
    assert json.loads(prompt) == [TOOLS, [turn | {"content": turn["content"] or ""} for turn in EXCHANGE]]


@pytest.mark.parametrize(
    ("guard", "start"),
    [("", "system: You may call"), ("{{ raise_exception('no') if messages[0].role == 'system' }}", "user: when?")],
)
def test_a_template_that_ignores_tools_loses_nothing(guard, start):
    prompt = ChatTemplate(guard + TEMPLATE, {}).render(EXCHANGE, TOOLS, {})
    assert prompt.startswith(start)
    assert json.dumps(TOOLS[0]) in prompt
    assert prompt.endswith(
        'assistant: <tool_call>\n{"name": "clock", "arguments": {}}\n</tool_call>\n'
        "user: <tool_response>\nnoon\n</tool_response>\n<tool_response>\ndusk\n</tool_response>\nassistant:"
    )


def test_null_calls_beside_real_ones_are_no_calls():
    """A message of OpenAI's client has the key even when there are none."""
    template, answer = ChatTemplate(TEMPLATE, {}), {"role": "assistant", "content": "late"}
    with_null = template.render([*EXCHANGE, answer | {"tool_calls": None}], TOOLS, {})
    assert with_null == template.render([*EXCHANGE, answer], TOOLS, {})
