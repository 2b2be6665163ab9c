"""Tokenizers against llama.cpp's, on the vocabularies and samples of a checkout of it.

TOKENMILL_LLAMA_CPP names the checkout. `llama-tokenize` must be in its build/bin or on the PATH.
"""

import functools
import itertools
import json
import os
import random
import shutil
import subprocess
import unicodedata
from pathlib import Path

import pytest
from tokenizers.pre_tokenizers import ByteLevel

from tokenmill.checkpoints import Config, Tokenizer
from tokenmill.checkpoints.gguf.container import read_model
from tokenmill.checkpoints.gguf.vocabulary import Vocabulary
from tokenmill.checkpoints.tokenizer.bpe import SPLITTINGS

from .convert import Contents

CHECKOUT = Path(os.environ.get("TOKENMILL_LLAMA_CPP", ""))
pytestmark = [
    pytest.mark.exhaustive,
    pytest.mark.skipif(not os.environ.get("TOKENMILL_LLAMA_CPP"), reason="TOKENMILL_LLAMA_CPP is not set"),
]

_SEPARATOR = "\n__ggml_vocab_test__\n"
_SHIPPED = "llama-spm llama-bpe qwen2 qwen35 gemma-4 phi-3 deepseek-llm deepseek-coder refact starcoder gpt-2"
# llama.cpp's patterns for tekken and gpt-4o know the case of ASCII letters only. So here no word turns on another's.
_ASCII = "the The HTTP camelCase I'm WE'LL 's x_y a/b 1 2024 1234567 3.14 ?! ... ($ // -a #b"
_OTHERS = "café नमस्ते สวัสดี 漢字 ひらがな カタカナ 한국어 。 ½ ٣ 🙂 € x\u0301"
_WORDS = [*_ASCII.split(), *_OTHERS.split(), "привет ", " ", " ", " ", "  ", "\t", "\n", "\n\n", "\r\n", " \n", "/\n"]


@functools.lru_cache(1)
def metadata_of(name):
    return read_model(CHECKOUT / "models" / f"ggml-vocab-{name}.gguf")[0].values


def tokenizer_of(metadata):
    return Tokenizer(Vocabulary(Config(metadata, "vocabulary")).definition())


@pytest.mark.parametrize("name", _SHIPPED.split())
def test_the_samples_that_llama_cpp_ships_give_its_ids(name):
    stem = CHECKOUT / "models" / f"ggml-vocab-{name}.gguf"
    texts = Path(f"{stem}.inp").read_bytes().decode().removesuffix(_SEPARATOR).split(_SEPARATOR)
    expected = [[*map(int, line.split())] for line in Path(f"{stem}.out").read_text().splitlines()]
    # Qwen's own tokenizer brings text to NFC, as ours does. The samples' ids are for the text as it is.
    tokenizer = tokenizer_of(metadata_of(name) | {"tokenizer.ggml.normalizer.nfc": False})
    assert len(texts) > 40
    assert [tokenizer.encode(text, add_special_tokens=False) for text in texts] == expected


def llama_tokenize(file, text):
    program = shutil.which("llama-tokenize", path=f"{CHECKOUT / 'build' / 'bin'}{os.pathsep}{os.environ['PATH']}")
    if program is None:
        pytest.skip("llama-tokenize is not built")
    command = [program, "--model", file, "--stdin", "--ids", "--no-bos", "--no-escape", "--log-disable"]
    return json.loads(subprocess.run(command, input=text.encode(), capture_output=True, check=True).stdout)


def mixed_text():
    return unicodedata.normalize("NFC", "".join(random.Random(0).choices(_WORDS, k=3000)))


@pytest.fixture(scope="module")
def eager_vocabulary():
    """Each pair of bytes that occurs in the text is a token, so that a missing or a surplus cut changes the ids."""
    [(spelt, _)] = ByteLevel(add_prefix_space=False, use_regex=False).pre_tokenize_str(mixed_text())
    pairs = sorted(set(itertools.pairwise(spelt)))
    random.Random(0).shuffle(pairs)
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.tokens": [*sorted(ByteLevel.alphabet()), *map("".join, pairs)],
        "tokenizer.ggml.merges": [*map(" ".join, pairs)],
        "tokenizer.ggml.add_bos_token": False,
    }


# llama.cpp does not follow Kimi's published pattern: it starts no word at a capital.
@pytest.mark.parametrize("name", [name for name in SPLITTINGS if name != "kimi-k2"])
def test_each_pre_tokenizer_cuts_where_llama_tokenize_does(name, eager_vocabulary, file):
    metadata = eager_vocabulary | {"tokenizer.ggml.pre": name}
    expected = llama_tokenize(Contents("llama", metadata, {}).write(file), mixed_text())
    assert tokenizer_of(metadata).encode(mixed_text()) == expected


@pytest.mark.parametrize("name", ["qwen35", "gemma-4", "deepseek-llm"])
def test_mixed_text_gives_the_ids_of_llama_tokenize(name):
    expected = llama_tokenize(CHECKOUT / "models" / f"ggml-vocab-{name}.gguf", mixed_text())
    assert tokenizer_of(metadata_of(name)).encode(mixed_text(), add_special_tokens=False) == expected


def test_phi3_turns_give_the_ids_of_llama_tokenize():
    text = "<|user|>\nHello  there<|end|>\n<|assistant|>\n It is<|endoftext|> so"
    expected = llama_tokenize(CHECKOUT / "models" / "ggml-vocab-phi-3.gguf", text)
    assert tokenizer_of(metadata_of("phi-3")).encode(text, add_special_tokens=False) == expected
