"""The manual names all that loads, and each architecture has a file that llama.cpp's converter wrote."""

import re
from pathlib import Path

from tokenmill.checkpoints.gguf.architectures import known
from tokenmill.checkpoints.gguf.blocks import TYPES
from tokenmill.checkpoints.gguf.container import read_model
from tokenmill.checkpoints.tokenizer.bpe import SPLITTINGS

from ..images import twins as seeing
from .twins import TWINS, unpack

MANUAL = Path(__file__).parents[2] / "docs" / "gguf.md"


def test_the_tables_name_every_architecture_type_and_pre_tokenizer():
    rows = [line for line in MANUAL.read_text().splitlines() if line.startswith("|")]
    names = {name for architecture in known() for name in architecture.names}
    names |= {kind.name for kind in TYPES.values()} | SPLITTINGS.keys()
    assert names - set(re.findall(r"[\w-]+", " ".join(rows))) == set()


def test_every_architecture_has_a_twin(tmp_path):
    files = [*(unpack(name, tmp_path) for name in TWINS), seeing.unpack("qwen2_5_vl", tmp_path)[0]]
    converted = {read_model(file)[0].text("general.architecture") for file in files}
    assert {architecture.names[0] for architecture in known()} - converted == set()
