"""Writes the GGUF files of `twins/` with the converter in a checkout of llama.cpp. It fetches and builds nothing.

python -m tests.gguf.write_twins DIR NAME...
"""

import argparse
import importlib
import logging
import lzma
import multiprocessing
import sys
import tempfile
from pathlib import Path

import torch

from tokenmill.files import write_atomically


def _use_the_tiny_tokenizer():
    """The converter knows tokenizers by a hash of their output, so its step for the vocabulary is replaced."""
    import gguf
    from conversion.base import TextModel

    from .convert import TOKENIZER

    prepare_metadata = TextModel.prepare_metadata

    def with_the_tiny_tokenizer(model, vocab_only):
        def set_vocab():
            for key, value in TOKENIZER.items():
                kind = gguf.GGUFValueType.UINT32 if key.endswith("_id") else gguf.GGUFValueType.get_type(value)
                model.gguf_writer.add_key_value(key, value, kind)

        model.set_vocab = set_vocab
        prepare_metadata(model, vocab_only)

    TextModel.prepare_metadata = with_the_tiny_tokenizer


def _write(converter, name, twin, fixture):
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, "model.gguf")
        folder = twin.save(Path(scratch, "twin"))
        sys.argv[1:] = [str(folder), "--outfile", str(file), "--outtype", "f32", *twin.flags]
        converter.main()
        write_atomically(fixture, lzma.compress(file.read_bytes(), preset=6 | lzma.PRESET_EXTREME))
    print(f"{name}: {fixture.stat().st_size} bytes")


def _text_twins():
    from .twins import TWINS, fixture_of

    return TWINS, fixture_of


def main(find_twins=_text_twins):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("llama_cpp", type=Path, metavar="DIR")
    parser.add_argument("names", nargs="+", metavar="NAME")
    arguments = parser.parse_args()
    if not (arguments.llama_cpp / "convert_hf_to_gguf.py").is_file():
        parser.error(f"{arguments.llama_cpp} has no convert_hf_to_gguf.py")
    sys.path[:0] = [str(arguments.llama_cpp), str(arguments.llama_cpp / "gguf-py")]  # before `gguf` is imported
    twins, fixture_of = find_twins()
    if unknown := set(arguments.names) - twins.keys():
        parser.error(f"there is no twin {unknown.pop()}; there are {', '.join(twins)}")
    converter = importlib.import_module("convert_hf_to_gguf")
    importlib.import_module("transformers.modeling_utils")  # once, and not in each process
    _use_the_tiny_tokenizer()
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    failed = []
    for name in arguments.names:  # each in a process of its own, since the converter keeps options in its classes
        job = converter, name, twins[name], fixture_of(name)
        process = multiprocessing.get_context("fork").Process(target=_write, args=job)
        process.start()
        process.join()
        failed += [name] * bool(process.exitcode)
    if failed:
        sys.exit(f"not written: {', '.join(failed)}")


if __name__ == "__main__":
    main()
