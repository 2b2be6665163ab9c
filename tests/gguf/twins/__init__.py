"""Tiny checkpoints, each with the GGUF file that llama.cpp's own converter made of it.

The `TWINS` of every module here are gathered by name. Only the GGUF file is committed, as files/NAME.gguf.xz: the
checkpoint is written again from its settings. To write files, give a checkout of llama.cpp:

    python -m tests.gguf.write_twins DIR NAME...
"""

import lzma
from pathlib import Path

from tokenmill.discovery import modules_of

TWINS = {name: twin for module in modules_of(__name__) for name, twin in module.TWINS.items()}


def fixture_of(name):
    return Path(__file__).parent / "files" / f"{name}.gguf.xz"


def unpack(name, folder):
    """Writes the committed GGUF file of the twin `name` into `folder`, and returns its path."""
    file = folder / f"{name}.gguf"
    file.write_bytes(lzma.decompress(fixture_of(name).read_bytes()))
    return file
