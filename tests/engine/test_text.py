"""Tokenising, chat templates and streamed text."""

from datetime import datetime

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tokenmill.chat import ChatEncoder
from tokenmill.checkpoints import Checkpoint, Tokenizer
from tokenmill.decoding import TextStream

from .tiny import BOS, SMOL, edit_json

HELLO = [{"role": "user", "content": "hello"}]


@pytest.fixture(scope="module", params=["sentencepiece", "byte level"])
def tokenizer(request, tiny):
    return Tokenizer(tiny if request.param == "sentencepiece" else Checkpoint(SMOL).folder)


def pieces(tokenizer, prompt, output, stops=()):
    stream, sent = TextStream(tokenizer, prompt, stops), []
    for index, token in enumerate(output):
        sent.append(stream.add(token, last=index == len(output) - 1))
        if stream.stopped:
            break
    return sent


@settings(derandomize=True, deadline=None, database=None)
@given(st.text("ab  \né漢🙂‍", min_size=1, max_size=30))
def test_pieces_are_whole_characters_and_join_to_the_text(tokenizer, text):
    prompt = tokenizer.encode("say.")
    whole = tokenizer.encode("say. " + text)
    assert whole[: len(prompt)] == prompt
    assert "".join(pieces(tokenizer, prompt, whole[len(prompt) :])) == " " + text


@pytest.mark.parametrize("ending", ["\N{REPLACEMENT CHARACTER}", "漢" * 3, "🙂é" * 2 + "漢"])
@pytest.mark.parametrize("text", [" b", "漢 b"])
def test_no_part_of_the_prompt_is_sent(tokenizer, ending, text):
    prompt = tokenizer.encode("say " + ending)
    output = tokenizer.encode("say." + text)[len(tokenizer.encode("say.")) :]
    assert "".join(pieces(tokenizer, prompt, output)) == text


def test_half_a_character_at_the_end_of_the_prompt_is_sent_only_if_the_output_completes_it(tokenizer):
    *prompt, rest = tokenizer.encode("say 漢漢")
    assert "".join(pieces(tokenizer, prompt, [rest])) == "漢"
    assert "".join(pieces(tokenizer, prompt, tokenizer.encode("a b")[-1:])) == " b"


@pytest.mark.parametrize(
    ("stops", "expected"),
    [
        (["two three"], " one "),
        (["wo th", "four"], " one t"),
        (["four five"], " one two three four"),
        (["ee", "one"], " "),
    ],
)
def test_no_part_of_a_stop_string_is_sent_and_a_partial_match_is_flushed(tokenizer, stops, expected):
    prompt = tokenizer.encode("say")
    output = tokenizer.encode("say one two three four")[len(prompt) :]
    assert "".join(pieces(tokenizer, prompt, output, stops)) == expected


def test_an_unknown_or_special_id_gives_no_text_and_loses_no_space(tokenizer):
    prompt = tokenizer.encode("a")
    rest = tokenizer.encode("a b")[len(prompt) :]
    assert "".join(pieces(tokenizer, prompt, [151860, BOS, *rest])) == " b"


def test_chat_and_plain_prompts_get_exactly_one_bos(tiny):
    tokenizer = Tokenizer(tiny)
    for ids in (tokenizer.encode("hello"), tokenizer.encode("<s>hello"), ChatEncoder(tokenizer).encode(HELLO)):
        assert (ids[0], ids.count(BOS)) == (BOS, 1)


def test_a_template_in_its_own_file_with_the_extensions_of_transformers(folder):
    edit_json(folder / "tokenizer_config.json", chat_template=None)
    (folder / "chat_template.jinja").write_text(
        "{{ strftime_now('%Y') }}{% for m in messages %}{% if loop.index > 1 %}{% break %}{% endif %}"
        "{% generation %}{{ m | tojson }}{% endgeneration %}{% endfor %}",
        "utf-8",
    )
    tokenizer = Tokenizer(folder)
    text = tokenizer.decode(ChatEncoder(tokenizer).encode([{"role": "user", "content": "<é"}, *HELLO]))
    assert text == f'{datetime.now().year}{{"role": "user", "content": "<é"}}'


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (None, "no chat template"),
        ("{% if %}", "error in line 1"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ messages.append(1) }}", "unsafe"),
    ],
)
def test_a_faulty_template_is_a_clear_error(folder, template, message):
    edit_json(folder / "tokenizer_config.json", chat_template=template)
    with pytest.raises(ValueError, match=message):
        ChatEncoder(Tokenizer(folder)).encode(HELLO)
