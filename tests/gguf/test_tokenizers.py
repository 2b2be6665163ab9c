"""Tokenizers from a file's vocabulary, against the originals."""

import json
import shutil
from datetime import datetime
from pydoc_data.topics import topics

import pytest
import tokenizers
import transformers
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tokenmill.chat import ChatEncoder
from tokenmill.checkpoints import Checkpoint, Config, Tokenizer
from tokenmill.checkpoints.gguf.vocabulary import Vocabulary

from ..chat.vocabularies import exercise, refusing
from ..engine.tiny import BOS, SMOL, TEMPLATE, write_tokenizer
from .convert import TOKENIZER, byte_level_metadata

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
_QWEN_RULES = {"qwen2": "Qwen2Tokenizer", "qwen35": "Qwen3_5Tokenizer"}
HELLO = [{"role": "user", "content": "hello"}]
SAMPLE = "It's 12345.678 o'CLOCK ½٣,  café cafe\u0301 漢字 🙂👩‍👩‍👧<think>\r\n\n\t x  </think><|im_end|>   "
WORDS = st.sampled_from(["the", " The", "'LL", "2024", "é", "e\u0301", "🙂", "<think>", "<s>", " ", "  ", "\n", "?!"])
TEXTS = st.lists(WORDS | st.text(max_size=3), max_size=12).map("".join)


def from_metadata(metadata):
    return Tokenizer(Vocabulary(Config(metadata, "model.gguf")).definition())


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    write_tokenizer(folder)
    return folder


@pytest.fixture(scope="module", params=["sentencepiece", "mistral", "smollm", "qwen2", "qwen35", "refact"])
def pair(request, original):
    """The original's backend, and ours."""
    if request.param == "sentencepiece":
        return tokenizers.Tokenizer.from_file(str(original / "tokenizer.json")), from_metadata(TOKENIZER)
    if request.param == "mistral":  # its rules as transformers has them, over the tiny vocabulary
        backend = tokenizers.Tokenizer.from_file(str(original / "tokenizer.json"))
        rules = transformers.LlamaTokenizer().backend_tokenizer
        backend.normalizer = rules.normalizer
        backend.pre_tokenizer = rules.pre_tokenizer
        return backend, from_metadata(TOKENIZER | {"tokenizer.chat_template": "<s> [INST] {{ messages[0].content }}"})
    model, architecture = (GRANITE, "granitemoe") if request.param == "refact" else (SMOL, "llama")
    backend = tokenizers.Tokenizer.from_file(str(Checkpoint(model).folder / "tokenizer.json"))
    if request.param in _QWEN_RULES:  # its rules as transformers has them, over SmolLM2's vocabulary
        if not hasattr(transformers, _QWEN_RULES[request.param]):
            pytest.skip(f"this transformers lacks {_QWEN_RULES[request.param]}")
        rules = getattr(transformers, _QWEN_RULES[request.param])().backend_tokenizer
        backend.normalizer, backend.pre_tokenizer = rules.normalizer, rules.pre_tokenizer
    backend.add_tokens([tokenizers.AddedToken(text, normalized=False) for text in ("<think>", "</think>")])
    metadata = byte_level_metadata(backend, request.param, backend.get_vocab_size() + 70)
    return backend, from_metadata(metadata | {"general.architecture": architecture})


@given(text=TEXTS)
@example(text=SAMPLE)
@example(text=topics["formatstrings"])
def test_ids_and_text_are_the_originals(pair, text):
    theirs, ours = pair
    ids = theirs.encode(text, add_special_tokens=False).ids
    assert ours.encode(text, add_special_tokens=False) == ids
    assert ours.decode(ids) == theirs.decode(ids)


def test_padding_is_unknown(pair):
    theirs, ours = pair
    padding = theirs.get_vocab_size() + 3
    assert (ours.decode([padding], keep_special=True), ours.token_bytes(padding)) == ("", b"")
    assert padding not in ours.encode(f"[PAD{padding}]")


def _sentencepiece(scored, types=(), **options):
    keys = {"model": "llama", "tokens": ["<unk>", "<s>", "</s>", *scored], "scores": [0.0] * 3 + [*scored.values()]}
    keys |= {"token_type": [2, 3, 3, *(dict(types).get(piece, 1) for piece in scored)], **options}
    tokenizer = from_metadata({f"tokenizer.ggml.{key}": value for key, value in keys.items()})
    return lambda text: [keys["tokens"][index] for index in tokenizer.encode(text)]


def test_sentencepiece_joins_the_best_scoring_pair_and_among_equals_the_leftmost():
    pieces = _sentencepiece(
        {"▁▁": -9.0, "▁▁▁": -9.0, "▁▁▁▁": -9.0, "ab": -2.0, "bc": -1.0} | dict.fromkeys("▁abc", -5.0)
    )
    assert pieces("abc") == ["<s>", "▁", "a", "bc"]
    assert pieces(" " * 5 + "z") == ["<s>", "▁▁▁▁", "▁▁", "<unk>"]


def test_no_space_is_added_after_a_control_token():
    pieces = _sentencepiece(dict.fromkeys(["[INST]", "▁a", "▁", "a"], -1.0), {"[INST]": 3})
    assert pieces("a[INST] a</s>a") == ["<s>", "▁a", "[INST]", "▁a", "</s>", "a"]


def test_llama2_has_the_space_after_bos_that_it_was_trained_with():
    tokenizer = from_metadata(TOKENIZER | {"tokenizer.chat_template": "<s>[INST] <<SYS>>"})
    assert tokenizer.decode(ChatEncoder(tokenizer).encode(HELLO), keep_special=True) == "<s> [INST] <<SYS>>"


def vocabulary_of(architecture="llama", **keys):
    metadata = {f"tokenizer.ggml.{key}": value for key, value in keys.items()} | {"general.architecture": architecture}
    return Vocabulary(Config(metadata, "model.gguf"))


@pytest.mark.parametrize(
    ("tokens", "keys", "expected"),
    [
        ("<|start|> <|end|> <|return|> <|call|>", {"eot_token_id": 1}, "<|return|> <|call|>"),
        ("<|user|> <|end|> <|call|>", {}, "<|end|> <|call|>"),
        ("<eos> <|turn> <turn|> <|tool_response> <tool_response|>", {}, "<eos> <turn|> <|tool_response>"),
        ("<|eot|> <|eom|> </s>", {}, "<|eot|> </s>"),
        ("<eos> </s>", {"token_type": [3, 4]}, "<eos>"),
        ("<|assistant|> <|user|> <|observation|>", {"eos_token_ids": [1, 2]}, "<|user|> <|observation|>"),
    ],
    ids=["harmony", "phi", "gemma4", "llama4", "gemma3", "ollama"],
)
def test_the_tokens_that_end_a_turn(tokens, keys, expected):
    tokens = tokens.split()
    vocabulary = vocabulary_of(**{"model": "gpt2", "tokens": tokens, "token_type": [3] * len(tokens)} | keys)
    assert [tokens[index] for index in vocabulary.end_ids] == expected.split()


@pytest.mark.parametrize(
    ("names", "text", "words"),
    [
        ("qwen2", "नमस्ते 12", "नमस|्त|े| |1|2"),
        ("qwen35", "नमस्ते 12", "नमस्ते| |1|2"),
        ("lfm2 glm4 dbrx smaug-bpe", "I'm camelCase 1234./\n", "I|'m| camelCase| |123|4|./\n"),
        ("gpt-4o llama4", "I'm camelÄrger 1234.\n/", "I'm| camel|Ärger| |123|4|.\n/"),
        ("tekken pixtral", "I'm camelCase 12", "I|'m| camel|Case| |1|2"),
        ("kimi-k2", "It's a漢字Bc dE 1234.\n/", "It's| a|漢字|Bc| d|E| |123|4|.\n|/"),
        ("deepseek-v3", "a.b 1234漢字 +=\n", "a|.b| |123|4|漢字| +=\n"),
        ("deepseek-llm", "Ab é.\n\n漢字 ქა ", "Ab| é|.|\n|\n|漢字| |ქა| "),
        ("deepseek-coder", "ab +c.\n12", "ab| +|c|.|\n|1|2"),
    ],
)
def test_where_each_pre_tokenizer_cuts(names, text, words):
    for name in names.split():
        backend = (
            vocabulary_of(model="gpt2", pre=name, tokens=["a"], merges=[], add_bos_token=False).definition().backend
        )
        assert [text[start:stop] for _, (start, stop) in backend.pre_tokenizer.pre_tokenize_str(text)] == words.split(
            "|"
        )


@pytest.mark.parametrize("named", [{"model": "gemma4"}, {"model": "llama", "pre": "gemma4"}], ids=["usual", "ollama"])
def test_gemma4_merges_raw_text_in_the_listed_order_and_always_has_bos(named):
    tokens = ["<bos>", "<0xC3>", "<0xA9>", *"▁abc\n", "ab", "bc", "▁a", "\n\n"]
    keys = {"tokens": tokens, "token_type": [3, 6, 6] + [1] * 9, "merges": ["b c", "a b", "▁ a", "\n \n"]}
    tokenizer = Tokenizer(vocabulary_of(**named, **keys, bos_token_id=0, add_bos_token=False).definition())
    ids = tokenizer.encode("abc a\n\né")
    assert [tokens[index] for index in ids] == ["<bos>", "a", "bc", "▁a", "\n\n", "<0xC3>", "<0xA9>"]
    assert tokenizer.decode(ids) == "abc a\n\né"


def test_phi3_swallows_white_space_after_its_marks_and_adds_a_space():
    tokens = ["<unk>", "<s>", "</s>", "<|user|>", "▁a", "▁", "a", "\n"]
    tokenizer = Tokenizer(
        vocabulary_of("phi3", model="llama", tokens=tokens, token_type=[2, 3, 4, 3, 1, 1, 1, 1]).definition()
    )
    assert [tokens[index] for index in tokenizer.encode(" a<|user|>\na")] == ["<s>", "▁", "▁a", "<|user|>", "▁a"]


def test_gemma3_adds_no_space_where_ollama_does_not_say():
    vocabulary = vocabulary_of("gemma3", model="llama", tokens=["<unk>", "<s>", "</s>", "▁", "a"])
    assert Tokenizer(vocabulary.definition()).encode("a") == [1, 4]


def test_pre_tokenizers_that_ollama_leaves_unnamed():
    for architecture, name in {"gptoss": "gpt-4o", "mistral3": "tekken", "llama": "default"}.items():
        assert vocabulary_of(architecture, model="gpt2", pre="default", tokens=["a"]).splitting == name
    assert vocabulary_of(model="gpt2", tokens=["a"] * 128009 + ["<|eot_id|>"]).splitting == "llama-bpe"


def test_code_models_stop_at_padding_and_at_a_new_file():
    tokens = ["a", "<|fim_pad|>", "<|file_sep|>", "<|fim_middle|>", "<reponame>", "<next>"]
    keys = {"model": "gpt2", "tokens": tokens, "token_type": [1, 3, 4, 3, 1, 3], "fim_rep_token_id": 5}
    metadata = Config({f"tokenizer.ggml.{key}": value for key, value in keys.items()}, "model.gguf")
    assert Vocabulary(metadata).end_ids == [1, 2, 5]


PIECES = st.sampled_from(
    ["", " ", "a", "b", "ab", "é", "Ġ", "▁", "▁a", "<s>", "<0x61>", "<0xFF>", "<eos>", "$A", "bos"]
)
JUNK = st.sampled_from([-1, 0, 1, 3, 99, 2**32 - 1, 2**40, 1.5, True, "", "a", [], [1], ["a"], [[1]], None])


@st.composite
def vocabularies(draw):
    tokens = draw(st.lists(PIECES, min_size=1, max_size=8, unique=draw(st.booleans())))
    each = {"min_size": len(tokens), "max_size": len(tokens)}
    keys = {
        "model": draw(st.sampled_from(["gpt2", "llama", "gemma4"])),
        "pre": draw(st.sampled_from(["gpt-2", "llama-bpe", "qwen2"])),
        "tokens": tokens,
        "token_type": draw(st.lists(st.integers(0, 7), **each)),
        "scores": draw(st.lists(st.floats(), **each)),
        "merges": draw(st.lists(st.sampled_from(["a b", "a", " ", "a ", "▁ a"]), max_size=1)),
        **{f"{role}_token_id": draw(st.integers(-1, len(tokens) - 1)) for role in ("bos", "eos", "unknown")},
    }
    keys |= draw(
        st.dictionaries(
            st.sampled_from([*keys, "add_eos_token", "add_space_prefix", "eos_token_ids"]), JUNK, max_size=1
        )
    )
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()} | {"tokenizer.chat_template": TEMPLATE}


@settings(max_examples=400)
@given(vocabularies())
def test_any_vocabulary_works_or_is_refused_by_name(metadata):
    with refusing("model.gguf"):
        tokenizer = from_metadata(metadata)
        exercise(tokenizer)
        pieces = tokenizer.pieces()
        assert pieces == Config(metadata, "").items("tokenizer.ggml.tokens", str)[: len(pieces)]


def test_without_scores_earlier_tokens_are_joined_first():
    assert _sentencepiece(dict.fromkeys(["bc", "ab", *"▁abc"], 0.0))("abc") == ["<s>", "▁", "a", "bc"]


def test_gemma_has_no_leading_space_and_keeps_runs_of_white_space_whole():
    types = {"  ": 4, "\n": 4, "\n\n": 4, "<think>": 4}
    pieces = _sentencepiece(dict.fromkeys([*types, *"▁a"], -1.0), types, add_space_prefix=False, add_eos_token=True)
    assert pieces("a  a \n\n\n<think>a") == ["<s>", "a", "  ", "a", "▁", "\n\n", "\n", "<think>", "a", "</s>"]


def test_llama3_takes_whole_words_and_three_digits_at_a_time():
    tokens = ["<|begin_of_text|>", *"ab123", "ab", "12", "123", "31"]
    keys = {"model": "gpt2", "pre": "llama-bpe", "tokens": tokens, "merges": ["3 1", "1 2"], "bos_token_id": 0}
    tokenizer = from_metadata({f"tokenizer.ggml.{key}": value for key, value in keys.items()})
    assert [tokens[index] for index in tokenizer.encode("ab12312")] == ["<|begin_of_text|>", "ab", "123", "12"]


def test_chat_and_plain_prompts_get_exactly_one_bos():
    tokenizer = from_metadata(TOKENIZER)
    for ids in (tokenizer.encode("hello"), tokenizer.encode("<s>hello"), ChatEncoder(tokenizer).encode(HELLO)):
        assert (ids[0], ids.count(BOS)) == (BOS, 1)
    assert BOS not in from_metadata(TOKENIZER | {"tokenizer.ggml.add_bos_token": False}).encode("hello")


def test_templates_have_the_extensions_of_transformers_and_one_for_tools():
    template = (
        "{{ strftime_now('%Y') }}{% for m in messages %}{% if loop.index > 1 %}{% break %}{% endif %}"
        "{% generation %}{{ m.content | tojson }}{% endgeneration %}{% endfor %}{{ eos_token }}"
    )
    keys = {"tokenizer.chat_template": template, "tokenizer.chat_template.tool_use": "{{ tools[0].function.name }}"}
    tokenizer = from_metadata(TOKENIZER | keys)
    ids = ChatEncoder(tokenizer).encode([{"role": "user", "content": "<é"}, *HELLO])
    assert tokenizer.decode(ids, keep_special=True) == f'{datetime.now().year}"<é"</s>'
    assert (
        tokenizer.decode(ChatEncoder(tokenizer).encode(HELLO, [{"type": "function", "function": {"name": "f"}}])) == "f"
    )


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16-le", "utf-16-be"])
def test_tokenizer_files_saved_on_windows(original, tmp_path, encoding):
    folder = shutil.copytree(original, tmp_path / "windows")
    texts = {file: json.dumps(json.loads(file.read_bytes()), indent=1, ensure_ascii=False) for file in folder.iterdir()}
    for file, text in (texts | {folder / "chat_template.jinja": TEMPLATE + "\n"}).items():
        file.write_bytes(("\ufeff" * ("16" in encoding) + text.replace("\n", "\r\n")).encode(encoding))
    messages = [{"role": "user", "content": SAMPLE}]
    assert ChatEncoder(Tokenizer(folder)).encode(messages) == ChatEncoder(Tokenizer(original)).encode(messages)


def test_a_template_in_a_code_page_is_named(original, tmp_path):
    folder = shutil.copytree(original, tmp_path / "windows")
    (folder / "chat_template.jinja").write_bytes("café au lait".encode("cp1252"))
    with pytest.raises(ValueError, match=r"chat_template\.jinja is truncated, or neither UTF-8 nor UTF-16"):
        ChatEncoder(Tokenizer(folder)).encode(HELLO)
