"""The GGUF and mmproj files that llama.cpp's converter made of the tiny checkpoints. To write them again:

python -m tests.images.twins DIR NAME...

DIR is a checkout of llama.cpp.
"""

import lzma
from pathlib import Path
from types import SimpleNamespace

NAMES = ["idefics3", "gemma3", "gemma4", "gemma4_small", "qwen2_5_vl", "qwen3_vl", "qwen3_5", "llama4", "ministral3"]


def fixture_of(name):
    return Path(__file__).parent / "files" / f"{name}.gguf.xz"


def unpack(name, folder):
    """Writes a model and its mmproj file into `folder`, and returns their paths."""
    from ..gguf.convert import PIECES, Contents
    from .families import FAMILIES

    files = folder / f"{name}-F32.gguf", folder / f"mmproj-{name}-F32.gguf"
    for file, fixture in zip(files, (name, f"mmproj-{name}"), strict=True):
        file.write_bytes(lzma.decompress(fixture_of(fixture).read_bytes()))
    contents, family = Contents.read(files[0]), FAMILIES[name]
    contents.metadata["tokenizer.ggml.tokens"] = PIECES + family.added_tokens
    contents.metadata["tokenizer.ggml.token_type"][len(PIECES) :] = [3] * len(family.added_tokens)
    contents.metadata["tokenizer.chat_template"] = family.template
    contents.metadata["tokenizer.ggml.padding_token_id"] = family.text["pad_token_id"]
    contents.metadata["llama4.attention.chunk_size"] = family.text.get("attention_chunk_size")  # usually left out
    contents.write(files[0])
    return files


def _twins():
    from .families import FAMILIES  # late, since it imports `gguf`, which must be the checkout's

    flags = {"": ("--no-mtp",), "mmproj-": ("--mmproj",)}
    return {
        prefix + name: SimpleNamespace(save=FAMILIES[name].save, flags=own if prefix or name == "qwen3_5" else ())
        for name in NAMES
        for prefix, own in flags.items()
    }


if __name__ == "__main__":
    from ..gguf.write_twins import main

    main(lambda: (_twins(), fixture_of))
