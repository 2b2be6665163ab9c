"""Reads a folder's vocabulary from tokenizer.json, or else from the older files that transformers also takes."""

import re
from collections.abc import Mapping
from pathlib import Path

import tokenizers
from tokenizers import normalizers, pre_tokenizers

from ...files import read_text
from ..config import Config
from . import bpe
from .errors import library_errors

_SPLITTING_OF_CLASS = {"GPT2Tokenizer": "gpt-2", "Qwen2Tokenizer": "qwen2"}


def read_backend(folder: Path, settings: Config) -> tokenizers.Tokenizer:
    """Returns the folder's vocabulary. `settings` is its tokenizer_config.json."""
    readers = {"tokenizer.json": _read_json, "tokenizer.model": read_sentencepiece, "vocab.json": _read_byte_level}
    for name, read in readers.items():
        if (folder / name).is_file():
            return read(folder / name, settings)
    raise FileNotFoundError(f"{folder / 'tokenizer.json'} is missing, and so are tokenizer.model and vocab.json")


def frame_as_configured(backend: tokenizers.Tokenizer, settings: Config, special: Mapping[str, str]) -> None:
    """Has `backend` add the BOS and EOS that `settings` asks for. Only tokenizer.json says that by itself."""

    def added(name: str) -> list[int]:
        if not settings.flag(f"add_{name}", False):
            return []
        index: int | None = backend.token_to_id(special[name]) if name in special else None
        if index is None:
            raise ValueError(f"{settings.origin} sets add_{name}, but names no {name} of the vocabulary")
        return [index]

    bpe.frame(backend, added("bos_token"), added("eos_token"))


def _read_json(file: Path, settings: Config) -> tokenizers.Tokenizer:
    text = read_text(file)
    with library_errors(f"{file} is truncated or damaged"):
        backend = tokenizers.Tokenizer.from_str(text)
    backend.no_truncation()
    backend.no_padding()
    return backend


def read_sentencepiece(file: Path, settings: Config, *, as_library: bool = False) -> tokenizers.Tokenizer:
    """Follows transformers' conversion or, `as_library`, what SentencePiece makes of each text between added tokens."""
    from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
    from sentencepiece.sentencepiece_model_pb2 import ModelProto, TrainerSpec  # type: ignore[attr-defined]

    try:
        model = ModelProto.FromString(file.read_bytes())
    except (DecodeError, UnicodeDecodeError):
        model = ModelProto()
    # The settings follow the pieces, so a file that was cut between two pieces lacks them.
    if not model.HasField("normalizer_spec") or not all(isinstance(piece.piece, str) for piece in model.pieces):
        raise ValueError(f"{file} is truncated, or not a SentencePiece model; the folder needs tokenizer.json")
    if model.trainer_spec.model_type != TrainerSpec.BPE:
        raise ValueError(f"{file} is not a BPE model, so the folder needs tokenizer.json")
    ids = {piece.piece: index for index, piece in enumerate(model.pieces)}
    if len(ids) < len(model.pieces):
        raise ValueError(f"{file} has a piece twice")

    types = ModelProto.SentencePiece
    rules = model.normalizer_spec
    scheme: bpe.PrependScheme = "always" if settings.flag("legacy", False) else "first"
    scheme = "regardless" if as_library else scheme
    backend = bpe.sentencepiece(
        ids,
        scores={piece.piece: piece.score for piece in model.pieces if piece.type == types.NORMAL},
        unknown=next((piece.piece for piece in model.pieces if piece.type == types.UNKNOWN), None),
        prepend_scheme=scheme if settings.flag("add_prefix_space", rules.add_dummy_prefix) else "never",
    )
    steps = []
    if rules.precompiled_charsmap:
        with library_errors(f"{file} has damaged rules for normalising"):
            steps.append(normalizers.Precompiled(rules.precompiled_charsmap))
    if rules.remove_extra_whitespaces:
        steps += [
            normalizers.Replace(tokenizers.Regex(" {2,}"), " "),
            normalizers.Replace(tokenizers.Regex(r" \z"), ""),
        ]
    if steps:
        backend.normalizer = normalizers.Sequence(steps + ([backend.normalizer] if backend.normalizer else []))
    added = [piece for piece in model.pieces if piece.type in (types.UNKNOWN, types.CONTROL)]
    users = [piece for piece in model.pieces if piece.type == types.USER_DEFINED]
    if as_library and users:  # as added tokens, each would be followed by a new space
        longest_first = sorted((piece.piece for piece in users), key=len, reverse=True)
        backend.pre_tokenizer = pre_tokenizers.Split(
            tokenizers.Regex("|".join(map(re.escape, longest_first))), "isolated"
        )
        backend.model.ignore_merges = True
    backend.add_tokens(
        [
            tokenizers.AddedToken(piece.piece, normalized=False, special=piece.type != types.USER_DEFINED)
            for piece in (added if as_library else added + users)
        ]
    )
    return backend


def _read_byte_level(file: Path, settings: Config) -> tokenizers.Tokenizer:
    """Only the name of the tokenizer's class says how text is cut into words."""
    name = settings.text("tokenizer_class").removesuffix("Fast")
    if name not in _SPLITTING_OF_CLASS or settings.flag("add_prefix_space", False):
        supported = " and ".join(_SPLITTING_OF_CLASS)
        raise ValueError(
            f"{file} is read only for {supported} without add_prefix_space; the folder needs tokenizer.json"
        )
    ids = Config.read(file).values
    if not all(type(index) is int and 0 <= index < len(ids) for index in ids.values()):
        raise ValueError(f"{file} must number its tokens from 0")
    listing = file.with_name("merges.txt")
    if not listing.is_file():
        raise FileNotFoundError(f"{listing} is missing")
    lines = [line for line in read_text(listing).split("\n") if line and not line.startswith("#version")]
    merges = [line.partition(" ")[::2] for line in lines]
    with library_errors(f"{file} is damaged"):
        return bpe.byte_level(ids, merges, bpe.SPLITTINGS[_SPLITTING_OF_CLASS[name]], str(listing))
