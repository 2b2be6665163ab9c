"""Tokenising, chat templates and streamed text."""

import functools
from datetime import datetime

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import decoders

from tokenmill import limits
from tokenmill.chat import ChatEncoder
from tokenmill.checkpoints import Checkpoint, Tokenizer
from tokenmill.checkpoints.tokenizer import Definition
from tokenmill.decoding import TextStream
from tokenmill.decoding.stops import StopSearch

from ..chat.vocabularies import make_backend, make_tokenizer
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


small = functools.cache(make_tokenizer)
IDS = st.lists(st.integers(0, 340), max_size=12)
INVALID = "\N{REPLACEMENT CHARACTER}"


@pytest.mark.parametrize("kind", ["byte level", "first"])
@given(prompt=st.sampled_from(["", "<s>", "<s>say 漢", INVALID]), output=IDS)
def test_the_pieces_of_any_ids_join_to_their_text(kind, prompt, output):
    tokenizer = small(kind)
    before = tokenizer.encode(prompt)
    assert tokenizer.decode(before) + "".join(pieces(tokenizer, before, output)) == tokenizer.decode(before + output)


@pytest.mark.parametrize(
    "decoder",
    ["byte level", "first", decoders.Metaspace(), decoders.WordPiece(prefix="▁"), None],
    ids=["byte level", "sentencepiece", "metaspace", "wordpiece", "none"],
)
@given(ids=IDS)
def test_text_is_the_librarys_wherever_the_bytes_are_valid(decoder, ids):
    backend = make_backend(decoder if isinstance(decoder, str) else "first")
    if not isinstance(decoder, str):
        backend.decoder = decoder
    tokenizer = Tokenizer(Definition(backend, {}, {}))
    for keep_special in (False, True):
        expected = backend.decode(ids, skip_special_tokens=not keep_special)
        if INVALID not in expected or decoder == "byte level":
            assert tokenizer.decode(ids, keep_special=keep_special) == expected


def test_a_reply_after_an_empty_prompt_has_no_first_space():
    tokenizer = small("first")
    reply = tokenizer.encode("on time")
    assert "".join(pieces(tokenizer, [], reply)) == "on time"
    assert "".join(pieces(tokenizer, reply, reply)) == " on time"


def test_added_tokens_have_the_bytes_of_their_text():
    backend = make_backend("byte level")
    backend.add_tokens(["Tromsø", "Ã©", "Ġ", "ø"])  # the last two are the model's own pieces for single bytes
    tokenizer = Tokenizer(Definition(backend, {}, {}))
    ids = tokenizer.encode("From TromsøÃ©")
    assert tokenizer.decode(ids) == "".join(pieces(tokenizer, [], ids)) == "From TromsøÃ©"
    spelt = [tokenizer.token_bytes(backend.token_to_id(piece)) for piece in ("Tromsø", "Ġ", "ø")]
    assert spelt == ["Tromsø".encode(), b" ", b"\xf8"]
    backend = make_backend("first")
    backend.add_tokens(["▁▁▁"])
    assert Tokenizer(Definition(backend, {}, {})).token_bytes(backend.token_to_id("▁▁▁")) == b"   "


def test_a_run_of_replacement_characters_or_of_invalid_bytes_is_not_held_back(tokenizer):
    prompt = tokenizer.encode("a")
    run = tokenizer.encode("a" + INVALID * 20)[len(prompt) :]
    stray = next(token for token in range(1000) if tokenizer.token_bytes(token) == b"\xe6")
    for output in (run, [stray] * 21):
        stream = TextStream(tokenizer, prompt, ())
        assert "".join(stream.add(token, last=False) for token in output) == INVALID * 20
    assert pieces(tokenizer, prompt, [stray] * 20, [INVALID * 2]) == [""] * 3


WORDS = st.text("ab漢", min_size=1, max_size=4)


@given(text=st.text("ab漢", min_size=1, max_size=20), stops=st.lists(WORDS, max_size=4), free=st.integers(0, 6))
def test_the_output_ends_at_the_first_stop_string_and_only_its_start_is_held_back(text, stops, free):
    """No stop string may end within the first `free` characters."""
    tokenizer = small("byte level")
    stream = TextStream(tokenizer, [], stops)
    sent = ""
    for count, character in enumerate(text, 1):
        sent += "".join(stream.add(t, last=False, may_stop=count > free) for t in tokenizer.encode(character))
        so_far = text[:count]
        ended = [len(stop) for stop in stops if so_far.endswith(stop) and count > free]
        begun = [size for stop in stops for size in range(len(stop)) if so_far.endswith(stop[:size])]
        assert (stream.stopped, sent) == (bool(ended), so_far[: count - max(ended or begun or [0])])
        if ended:
            return
    assert sent + stream.add(None, last=True) == text


@pytest.mark.parametrize(
    ("stops", "expected"),
    [
        (["<|im_end|>"], "one"),
        (["ne<|im_end|>"], "o"),
        (["<|im_end|><|im_start|>user"], "one"),
        (["<|im_start|>user", "<|im_end|>x"], "one"),
        (["<|im_end|>two", "two<|end|>"], "oneuser two"),
        (["end", ">", "<|im_"], "oneuser two"),
        (["eu", "<|im_end|>x"], "on"),
    ],
)
def test_a_stop_string_may_spell_special_tokens(stops, expected):
    tokenizer = small("byte level")
    assert "".join(pieces(tokenizer, [], tokenizer.encode("one<|im_end|><|im_start|>user two"), stops)) == expected


def test_the_longest_stop_strings_and_silent_tokens_cost_a_fixed_amount_for_each_token(monkeypatch):
    tokenizer = small("byte level")
    tries = []
    may_grow = StopSearch._may_grow
    monkeypatch.setattr(StopSearch, "_may_grow", lambda self, text: tries.append(len(text)) or may_grow(self, text))
    stops = [f"{index:02}".rjust(limits.STOP_STRING_CHARACTERS, "a") for index in range(limits.STOP_STRINGS)]
    text = ("a" * 2000 + "b") * 2
    output = tokenizer.encode(text + "</s>" * 2000)
    assert "".join(pieces(tokenizer, [], output, stops)) == text
    assert len(tries) <= 2 * len(output)
    assert max(tries) <= limits.STOP_STRING_CHARACTERS


def test_templates_are_read_at_load(folder):
    edit_json(folder / "tokenizer_config.json", chat_template=None)
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}")
    tokenizer = Tokenizer(folder)
    (folder / "chat_template.jinja").unlink()
    assert tokenizer.decode(ChatEncoder(tokenizer).encode(HELLO)) == "hello"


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
