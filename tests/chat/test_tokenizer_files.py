"""The files that a folder keeps its tokenizer in, against transformers."""

import io
import json
from pydoc_data.topics import topics

import pytest
import sentencepiece
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from tokenmill.checkpoints import Tokenizer

from ..engine.tiny import TEMPLATE
from .vocabularies import exercise, make_backend, refusing

TEXTS = [topics["assert"], " a  b\n", "[INST] café 漢<s>x</s> y", "<note>a </note> b<|im_end|>", "Is it 12345?"]


def train(**options):
    model = io.BytesIO()
    options = {"model_type": "bpe", "normalization_rule_name": "identity", "remove_extra_whitespaces": False} | options
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(topics["assignment"].splitlines()),
        model_writer=model,
        vocab_size=400,
        byte_fallback=True,
        control_symbols=["[INST]"],
        num_threads=1,
        minloglevel=2,
        **options,
    )
    return model.getvalue()


def write(folder, files):
    for name, content in files.items():
        (folder / name).write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    return folder


def listed(first, *texts, **flags):
    flags = {"special": False, "normalized": False, "lstrip": False, "rstrip": False, "single_word": False} | flags
    return {str(first + offset): {"content": text, **flags} for offset, text in enumerate(texts)}


@pytest.fixture(scope="module")
def layouts():
    """The files of each way to save a tokenizer."""
    whole = json.loads(make_backend("byte level").to_str())
    vocabulary = whole["model"]["vocab"]
    size = len(vocabulary) + len(whole["added_tokens"])
    named = {"eos_token": "</s>", "chat_template": TEMPLATE}
    fast = named | {"tokenizer_class": "PreTrainedTokenizerFast"}
    llama = named | {"tokenizer_class": "LlamaTokenizer", "bos_token": "<s>", "add_bos_token": True}
    model = {"tokenizer.model": train()}
    parts = {
        "vocab.json": vocabulary | {"<|endoftext|>": len(vocabulary)},
        "merges.txt": "\n".join(["#version: 0.2", *map(" ".join, whole["model"]["merges"]), ""]).encode(),
        "added_tokens.json": {"<|im_end|>": len(vocabulary) + 1, "<note>": len(vocabulary) + 2},
    }
    ends = {"eos_token": "<|im_end|>", "pad_token": "<|endoftext|>", "chat_template": TEMPLATE}
    notes = {"added_tokens_decoder": listed(size, "<note>", "</note>", rstrip=True)}
    return {
        "listed": {"tokenizer.json": whole, "tokenizer_config.json": fast | notes},
        "sentencepiece": model | {"tokenizer_config.json": llama},
        "legacy": model | {"tokenizer_config.json": llama | {"legacy": True, "add_eos_token": True}},
        "unprefixed": model | {"tokenizer_config.json": llama | {"add_prefix_space": False}},
        "extended": model | {"tokenizer_config.json": llama | {"added_tokens_decoder": listed(400, "<note>")}},
        "qwen2": parts | {"tokenizer_config.json": ends | {"tokenizer_class": "Qwen2Tokenizer"}},
        "gpt2": parts | {"tokenizer_config.json": ends | {"tokenizer_class": "GPT2Tokenizer"}},
    }


@pytest.mark.parametrize("layout", ["listed", "sentencepiece", "legacy", "unprefixed", "extended", "qwen2", "gpt2"])
def test_ids_and_text_are_those_of_transformers(layouts, layout, tmp_path):
    ours = Tokenizer(write(tmp_path, layouts[layout]))
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    for text in TEXTS:
        ids = theirs.encode(text)
        assert ours.encode(text) == ids
        assert ours.decode(ids) == theirs.decode(ids, skip_special_tokens=True)


def test_a_sentencepiece_models_own_rules_for_normalising(tmp_path):
    model = train(normalization_rule_name="nmt_nfkc", remove_extra_whitespaces=True)
    text = "  the \ufb01rst   target\tlist "
    expected = sentencepiece.SentencePieceProcessor(model_proto=model).encode(text)
    assert Tokenizer(write(tmp_path, {"tokenizer.model": model})).encode(text) == expected


def test_a_listed_token_has_its_listed_id_and_takes_none_from_the_vocabulary(layouts, tmp_path):
    settings = {"added_tokens_decoder": listed(300, "<taken>") | listed(410, "<note>"), "pad_token": "<absent>"}
    tokenizer = Tokenizer(write(tmp_path, layouts["sentencepiece"] | {"tokenizer_config.json": settings}))
    assert tokenizer.encode("<note>") == [410]
    assert tokenizer.decode(range(400, 420)) == "<note>"
    assert max(tokenizer.encode("<taken><absent>")) < 400


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "tokenizer.json is missing"),
        ({"tokenizer.model": b"IQ== 0\nIg== 1\n"}, "not a SentencePiece model"),
        ({"tokenizer.model": b"\x12\x02\x18\x01\x1a\x00"}, "not a BPE model"),
        ({"vocab.json": {}, "tokenizer_config.json": {"tokenizer_class": "BartTokenizer"}}, "only for GPT2Tokenizer"),
        ({"vocab.json": {}, "tokenizer_config.json": {"tokenizer_class": "GPT2Tokenizer"}}, "merges.txt is missing"),
    ],
)
def test_what_cannot_be_read_is_named(files, message, tmp_path):
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        Tokenizer(write(tmp_path, files))


JUNK = st.sampled_from([None, True, -1, 0, 7, 2**40, 1.5, "", " ", "a", "<s>", "\ud800", [], [1], {}, {"9" * 9: {}}])


def damaged(draw, content):
    """Cuts or overwrites bytes, or replaces one value of a JSON document."""
    if isinstance(content, bytes):
        at = draw(st.integers(0, len(content) - 1))
        return content[:at] + draw(st.binary(max_size=1)) + content[at + 1 :] * draw(st.booleans())
    if not isinstance(content, dict | list) or not content or draw(st.integers(0, 7)) == 7:
        return draw(JUNK)
    key = draw(st.sampled_from(list(content) if isinstance(content, dict) else range(len(content))))
    changed = content.copy()
    changed[key] = damaged(draw, content[key])
    return changed


@settings(max_examples=150)
@given(data=st.data())
def test_any_damage_leaves_a_tokenizer_or_a_clear_error(layouts, tmp_path_factory, data):
    files = layouts[data.draw(st.sampled_from(["listed", "extended", "qwen2"]))]
    name = data.draw(st.sampled_from(list(files)))
    folder = write(tmp_path_factory.mktemp("damaged"), files | {name: damaged(data.draw, files[name])})
    with refusing(folder):
        exercise(Tokenizer(folder))
