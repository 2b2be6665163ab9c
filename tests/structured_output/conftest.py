import pytest
import tokenizers

from tokenmill.checkpoints import Tokenizer
from tokenmill.decoding import Grammars

from ..engine.tiny import EOS, VOCABULARY, write_tokenizer


@pytest.fixture(scope="session")
def tokenizer(tmp_path_factory):
    """It puts no space before a text, and has HTML among its added tokens, as Gemma's does."""
    folder = tmp_path_factory.mktemp("tokenizer")
    write_tokenizer(folder, added=["<b>", "</b>"])
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.normalizer = tokenizers.normalizers.Replace(" ", "▁")
    backend.save(str(folder / "tokenizer.json"))
    return Tokenizer(folder)


@pytest.fixture(scope="session")
def grammars(tokenizer):
    return Grammars(tokenizer, VOCABULARY, [EOS])
