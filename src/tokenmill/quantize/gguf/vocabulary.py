"""The GGUF keys of a tokenizer, its chat templates and its sampling defaults."""

import json
import warnings
from collections.abc import Collection, Iterator
from typing import Any

import tokenizers
from gguf import GGUFValue, GGUFValueType, TokenType

from ...checkpoints import Config, Tokenizer
from ...checkpoints.gguf import SAMPLING
from ...checkpoints.gguf.vocabulary import Vocabulary
from ...checkpoints.tokenizer import bpe
from ...decoding.params import defaults_from
from .settings import ADVICE

# Text on which all known ways of cutting words differ.
_SAMPLE = (
    "It's THEY'RE 1234567 x 42 and  7,  a   b\n\n\tdef f(x):\r\n        return [-1.5e10]/2 # !?/\n/ "
    "camelCaseURL isn't cafe\u0301 na\u00efve \u0928\u092e\u0938\u094d\u0924\u0947 \u4f60\u597d\u4e16\u754c12 "
    "\u041f\u0440\u0438\u0432\u0435\u0442 \U0001f642\U0001f642 ...\n \nend  "
)
_ROLES = {"bos": "bos_token", "eos": "eos_token", "padding": "pad_token"}
_BYTES = {f"<0x{byte:02X}>" for byte in range(256)}


def _words(backend: tokenizers.Tokenizer) -> list[str]:
    text = backend.normalizer.normalize_str(_SAMPLE) if backend.normalizer else _SAMPLE
    return [word for word, _ in backend.pre_tokenizer.pre_tokenize_str(text)] if backend.pre_tokenizer else [text]


def _splittings(tokenizer: Tokenizer, whole_words: bool) -> Iterator[str]:
    """Yields the names of the pre-tokenizers that cut words as `tokenizer` does, the best match first."""
    expected = _words(tokenizers.Tokenizer.from_str(tokenizer.to_json()))
    for name, splitting in sorted(bpe.SPLITTINGS.items(), key=lambda item: item[1].whole_words != whole_words):
        if _words(bpe.byte_level({}, [], splitting, name)) == expected:
            yield name


def _types(tokenizer: Tokenizer, pieces: list[str | None], unknown: str | None, merged: Collection[str]) -> list[int]:
    """`merged` are the pieces that SentencePiece's merges make. Gemma lists its runs of spaces as added tokens too."""

    def type_of(index: int, piece: str | None) -> TokenType:
        if piece is None:
            return TokenType.UNUSED
        if piece == unknown:
            return TokenType.UNKNOWN
        if index in tokenizer.silent_ids:
            return TokenType.CONTROL
        if index in tokenizer.added_tokens and not (piece in merged and bpe.SPACE_MARK in piece):
            return TokenType.USER_DEFINED
        return TokenType.BYTE if merged and piece in _BYTES else TokenType.NORMAL

    return [int(type_of(index, piece)) for index, piece in enumerate(pieces)]


def _model_keys(tokenizer: Tokenizer, size: int) -> dict[str, Any] | None:
    """Returns the keys of the vocabulary, padded to `size` tokens, or None if a file cannot describe its kind."""
    model = json.loads(tokenizer.to_json())["model"]
    if model["type"] != "BPE":
        return None
    pieces = tokenizer.pieces()[:size]
    pieces += [None] * (size - len(pieces))
    keys: dict[str, Any] = {"tokens": [piece or f"[PAD{index}]" for index, piece in enumerate(pieces)]}
    if not model["byte_fallback"]:
        splitting = next(_splittings(tokenizer, model["ignore_merges"]), None)
        merges = [" ".join(pair) for pair in model["merges"]]
        keys |= {"model": "gpt2", "pre": splitting, "merges": merges, "token_type": _types(tokenizer, pieces, None, ())}
        return keys if splitting and merges else None
    # SentencePiece prefers the merge whose result scores best, so a piece scores by the first merge that makes it.
    ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(model["merges"])))}
    [first, *_] = tokenizer.encode("a", add_special_tokens=False)
    return keys | {
        "model": "llama",
        "pre": "default",
        "scores": [-float(ranks.get(piece or "", len(model["merges"]))) for piece in pieces],
        "token_type": _types(tokenizer, pieces, model["unk_token"], ranks),
        "unknown_token_id": model["vocab"].get(model["unk_token"]),
        "add_space_prefix": tokenizer.token_bytes(first).startswith(b" "),
    }


def _role_keys(tokenizer: Tokenizer, end_ids: Collection[int]) -> dict[str, Any]:
    """A file has three places for tokens that end a completion. Readers know further ones by their text."""
    ids = {role: tokenizer.special_id(name) for role, name in _ROLES.items()}
    ends = [ids["eos"]] * (ids["eos"] is not None) + sorted(set(end_ids) - {ids["eos"]}, reverse=True)
    ids |= dict(zip(("eos", "eot", "eom"), ends, strict=False))
    plain = tokenizer.encode("a", add_special_tokens=False)
    framed = tokenizer.encode("a")
    framing = {"add_bos_token": framed[0] != plain[0], "add_eos_token": framed[-1] != plain[-1]}
    if framing["add_bos_token"]:
        ids["bos"] = framed[0]
    return {f"{role}_token_id": index for role, index in ids.items()} | framing


def tokenizer_keys(tokenizer: Tokenizer, size: int, end_ids: Collection[int], text: str, name: str) -> dict[str, Any]:
    """Returns the keys for the tokenizer of the model `name`, whose embedding has `size` rows.

    Raises ValueError unless they give the same tokens, on `text` and on a sample of awkward cases.
    """
    refusal = ValueError(f"the tokenizer of {name} is of no kind that is known in GGUF files; {ADVICE}")
    if (own := _model_keys(tokenizer, size)) is None:
        raise refusal
    keys = {f"tokenizer.ggml.{key}": value for key, value in (own | _role_keys(tokenizer, end_ids)).items()}
    keys["tokenizer.chat_template"] = tokenizer.chat_template
    if tokenizer.tool_template:
        keys |= {"tokenizer.chat_templates": ["tool_use"], "tokenizer.chat_template.tool_use": tokenizer.tool_template}
    vocabulary = Vocabulary(Config(keys, name))
    sample = _SAMPLE + text
    if Tokenizer(vocabulary.definition()).encode(sample) != tokenizer.encode(sample):
        raise refusal
    if lost := sorted(set(end_ids).difference(vocabulary.end_ids)):
        warnings.warn(f"a GGUF file has no place to say that the tokens {lost} also end a completion", stacklevel=1)
    return keys


def sampling_keys(generation: Config) -> dict[str, Any]:
    """Returns the sampling defaults that generation_config.json sets."""
    defaults = defaults_from(generation.values)
    given = {*generation.values, *["temperature"] * (defaults.temperature == 0)}
    values = {theirs: getattr(defaults, ours) for theirs, ours in SAMPLING.items() if ours in given}
    return {"tokenizer.ggml.suppress_tokens": generation.items("suppress_tokens", int) or None} | {
        f"general.sampling.{key}": GGUFValue(value, GGUFValueType.INT32 if key == "top_k" else GGUFValueType.FLOAT32)
        for key, value in values.items()
        if value is not None
    }
