"""The budget and constraints follow markers of reasoning that are several tokens."""

import json

import pytest

from tokenmill import LLM, SamplingParams
from tokenmill.cli.chat import Conversation
from tokenmill.cli.text import Session
from tokenmill.decoding import Markers

from ..engine.tiny import write_model
from .syntaxes import NEXT, PLAIN, SERIES, SYNTAXES
from .test_formats import ASK, encoder_of


def play(encoder, text, budget):
    """Draws the tokens of `text` in turn. Returns what the engine makes of them, and what a constraint sees of that."""
    tokenizer = encoder.tokenizer
    markers = encoder.reasoning_markers(frozenset([tokenizer.special_id("eos_token")]))
    thinking = markers.start(markers.tail_of(encoder.encode(ASK)), SamplingParams(thinking_budget=budget), False)
    output = []
    seen = []
    for drawn in tokenizer.encode(text):
        output.append(thinking.revised(drawn))
        if not thinking.advance(output[-1]):
            seen.append(output[-1])
    return tokenizer.decode(output), tokenizer.decode(seen), thinking.tokens


@pytest.mark.parametrize(
    ("ending", "text", "budget", "expected"),
    [
        ("<think>\n", "abc</think>d", None, ("abc</think>d", "d", 11)),
        ("<think>", "abcdefghijklm", 11, ("abc</think>lm", "lm", 11)),
        ("<think>", "a</think>bc", 11, ("a</think>bc", "bc", 9)),
        ("<think>", "a</s>1234567b", 99, ("a</think>b", "b", 9)),
        ("", " <think>abcdefghij", 10, (" <think>a</think>j", " <thinkj", 10)),
        ("", "a<think>bcdefghijk", 1, ("a<think>bcdefghijk", "a<think>bcdefghijk", 0)),
        ("<think></think>", "<think>abcdefghi", 1, ("<think>abcdefghi", "<think>abcdefghi", 0)),
    ],
)
def test_markers_that_are_plain_text(ending, text, budget, expected):
    assert play(encoder_of("Olmo3", PLAIN + ending), text, budget) == expected


def test_a_token_cannot_carry_the_answers_start_past_a_constraint():
    tokenizer = encoder_of("Hermes").tokenizer
    markers = Markers(tokenizer, "open", "my fer", frozenset())  # the token "ferry" goes past the second
    [token] = tokenizer.encode("ferry")
    for constrained, expected in [(False, "ferry"), (True, "f")]:
        thinking = markers.start(b"open", SamplingParams(), constrained)
        for earlier in tokenizer.encode("my "):
            thinking.advance(earlier)
        assert tokenizer.decode([thinking.revised(token)]) == expected


def test_a_prompt_may_end_in_the_label_of_a_block():
    assert play(encoder_of("Gemma4", PLAIN + "<|channel>thought\n"), "abc", 2) == ("a<channel|>c", "c", 2)


@pytest.mark.parametrize("name", SERIES)
def test_messages_of_reasoning_share_the_budget(name):
    encoder = encoder_of(name, PLAIN + NEXT)
    header = encoder.format.reasoning_header
    end = encoder.format.message_end
    text = f"{header}ab{end}{NEXT}{header}cd{end}{NEXT}"
    assert play(encoder, text, None) == (text, f"{header}{NEXT}{header}{NEXT}", 8)
    assert play(encoder, f"{header}ab{end}{NEXT}{header}cde", 7)[0] == f"{header}ab{end}{NEXT}{header}c{end}e"
    # When it is spent, the header's first letter of its own turns into that of the answer's.
    shared = 5 if name == "MuseGlimmer" else len("<|channel|>a")
    again = f"{header}a{end}{NEXT}"
    assert play(encoder, again + header[:shared], 3)[0] == again + encoder.format.answer_header[:shared]


def test_a_call_in_the_channel_of_reasoning_is_none():
    text = " to=functions.f<|channel|>analysis<|message|>{}"
    assert play(encoder_of("Harmony", PLAIN + NEXT), text, 1) == (text, text, 0)


@pytest.mark.parametrize(
    ("name", "listed", "expected"),
    [
        ("Harmony", ["<|end|>", "</s>"], ["</s>", "<|call|>", "<|return|>"]),
        ("MuseGlimmer", ["<|eom|>"], ["<|eot|>"]),
        ("Gemma4", [], ["<turn|>", "<|tool_response>"]),
        ("Hermes", ["<|end|>"], ["<|end|>"]),
    ],
)
def test_a_reply_ends_after_a_call_and_not_between_messages(name, listed, expected):
    tokenizer = encoder_of(name).tokenizer
    ends = encoder_of(name).end_ids(frozenset(tokenizer.encode("".join(listed))))
    assert sorted(tokenizer.added_tokens[token] for token in ends) == expected


def write_checkpoint(folder, tokenizer):
    write_model(folder)
    (folder / "tokenizer.json").write_text(tokenizer.to_json())
    (folder / "chat_template.jinja").write_text(tokenizer.chat_template)


SEATS = {
    "type": "object",
    "properties": {"seats": {"enum": [1, 2]}, "pier": {"enum": ["north"]}},
    "required": ["seats"],
}


@pytest.mark.parametrize(
    ("name", "ending", "lures"),
    [
        ("Harmony", NEXT, ["<|channel|>", "a"]),
        pytest.param("MuseGlimmer", NEXT, ["s"], marks=pytest.mark.exhaustive),
        pytest.param("Gemma4", "", ["<|channel>"], marks=pytest.mark.exhaustive),
        pytest.param("Glm47", "<think>", [], marks=pytest.mark.exhaustive),
        pytest.param("Olmo3", "<think>", [], marks=pytest.mark.exhaustive),
    ],
)
def test_a_random_model_reasons_and_then_keeps_to_its_grammar(tmp_path, name, ending, lures):
    """The `lures` lead it into reasoning."""
    tokenizer = encoder_of(name, PLAIN + ending).tokenizer
    write_checkpoint(tmp_path, tokenizer)
    bias = dict.fromkeys(tokenizer.encode("".join(lures)), 50.0)
    # In reasoning, no marker but the one that the budget writes.
    bias |= {token: -30.0 for token in tokenizer.added_tokens if token not in bias} | {tokenizer.encode("z")[0]: 90.0}
    settings = {"max_tokens": 300, "seed": 0, "thinking_budget": 14, "logit_bias": bias}
    with LLM(tmp_path) as llm:
        [answer] = llm.chat(ASK, SamplingParams(**settings, json_schema=SEATS | {"additionalProperties": False}))
        tool = {"name": "ferry", "parameters": SEATS}
        [call] = llm.chat(ASK, SamplingParams(**settings), tools=[tool], tool_choice=tool)
        ends = [text for text in SYNTAXES[name].tokens if text in encoder_of(name).format.ends]
        for end in tokenizer.encode("".join(ends)):
            assert llm.chat(ASK, SamplingParams(logit_bias={end: 100.0}))[0].token_ids == [end]
    for out in (answer, call):
        assert (set(out.reasoning), out.reasoning_tokens, out.finish_reason) == ({"z"}, 14, "stop")
    assert json.loads(answer.content)["seats"] in (1, 2)
    assert json.loads(call.tool_calls[0]["function"]["arguments"])["seats"] in (1, 2)
    assert not call.content


def test_the_chat_command_remembers_a_reply_without_its_markers(tmp_path, monkeypatch):
    write_checkpoint(tmp_path, encoder_of("Harmony", PLAIN + NEXT + "<|channel|>analysis<|message|>").tokenizer)
    [letter] = encoder_of("Harmony").tokenizer.encode("z")
    conversations = []
    with LLM(tmp_path) as llm:
        stream = llm.stream
        monkeypatch.setattr(
            llm, "stream", lambda asked, params, lora: conversations.append(asked) or stream(asked, params)
        )
        params = SamplingParams(max_tokens=3, thinking_budget=3, logit_bias={letter: 99.0})
        conversation = Conversation(Session(llm, params, llm._loaded.chat, None), None)
        conversation.ask("a")
        conversation.ask("b")
    assert conversations[1][1] == {"role": "assistant", "content": "", "reasoning_content": "zz"}
