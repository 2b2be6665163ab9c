"""A GGUF file's vocabulary, as the tokenizer that it was converted from."""

import collections
import enum
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

from ..config import Config
from ..tokenizer import SPACE_MARK, Definition


class _Type(enum.IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


class _Splitting(NamedTuple):
    """How a byte-level tokenizer cuts text into words. A file gives only a name for this."""

    patterns: tuple[str, ...]
    whole_words: bool = False  # a word that is in the vocabulary skips the merges
    composes: bool = False  # text is brought to Unicode's NFC
    adds_bos: bool = False  # unless the file says otherwise


def _gpt4_words(number: str) -> str:
    letters = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+"
    return rf"{letters}|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"


_GPT2_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LEAD, _UPPER, _LOWER = r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_TEKKEN_WORDS = (
    f"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_SPLITTINGS = {
    name: splitting
    for names, splitting in {
        "llama-bpe llama3 llama-v3": _Splitting((_gpt4_words(r"\p{N}{1,3}"),), whole_words=True, adds_bos=True),
        "dbrx smaug-bpe": _Splitting((_gpt4_words(r"\p{N}{1,3}"),)),
        "qwen2 deepseek-r1-qwen": _Splitting((_gpt4_words(r"\p{N}"),), composes=True),
        "smollm starcoder refact": _Splitting((r"\p{N}", _GPT2_WORDS)),
        "gpt-2": _Splitting((_GPT2_WORDS,)),
        "tekken": _Splitting((_TEKKEN_WORDS,), whole_words=True, adds_bos=True),
    }.items()
    for name in names.split()
}
# By architecture. The converter guesses the name from a sample, which does not show that Granite 3.1 leaves the space
# before a digit to it.
_MISNAMED = {("granitemoe", "refact"): "gpt-2"}

_ROLES = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token", "padding": "pad_token"}
_SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}
# The converter keeps one of a model's end tokens, so the others have to be known by their text. </s> is not among
# them, because in Gemma's vocabulary it is HTML.
_ENDINGS = {"<|endoftext|>", "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<end_of_turn>", "<eos>"}
_TEMPLATES = {"default": "tokenizer.chat_template", "tool_use": "tokenizer.chat_template.tool_use"}


def _merges_by_score(scores: Mapping[str, float]) -> list[tuple[str, str]]:
    """SentencePiece joins the pair whose result scores best, and among equals the leftmost.

    So in a run of one character the piece on the left keeps growing, and longer left parts must rank first.
    """
    merges = [
        (piece[:cut], piece[cut:])
        for piece in scores
        for cut in range(1, len(piece))
        if piece[:cut] in scores and piece[cut:] in scores
    ]
    return sorted(merges, key=lambda pair: (-scores[pair[0] + pair[1]], -len(pair[0])))


class Vocabulary:
    def __init__(self, metadata: Config) -> None:
        self._metadata, self._model = metadata, metadata.text("tokenizer.ggml.model")
        self.tokens: list[str] = metadata.items("tokenizer.ggml.tokens", str)
        if not self.tokens:
            raise ValueError(f"{metadata.origin} lacks tokenizer.ggml.tokens")
        named = {index for index, token in enumerate(self.tokens) if token in _ENDINGS}
        types = self._for_each_token("token_type", int) or [_Type.NORMAL] * len(self.tokens)
        self._types = [_Type.CONTROL if index in named else kind for index, kind in enumerate(types)]
        self._roles = {role: index for role in (*_ROLES, "eot", "eom") if (index := self._id_of(role)) is not None}
        self.end_ids = sorted(named | {self._roles[role] for role in ("eos", "eot", "eom") if role in self._roles})

    @property
    def splitting(self) -> str:
        """The name of the pre-tokenizer."""
        name = self._metadata.text("tokenizer.ggml.pre", "default")
        return _MISNAMED.get((self._metadata.text("general.architecture", ""), name), name)

    def _for_each_token(self, key: str, kind: type) -> Sequence[float]:
        values = self._metadata.items(f"tokenizer.ggml.{key}", kind)
        if values and len(values) != len(self.tokens):
            origin = self._metadata.origin
            raise ValueError(f"tokenizer.ggml.{key} in {origin} has {len(values)} values for {len(self.tokens)} tokens")
        return values

    def _id_of(self, role: str) -> int | None:
        key = f"tokenizer.ggml.{role}_token_id"
        index = self._metadata.values.get(key, _SENTENCEPIECE_IDS.get(role) if self._model == "llama" else None)
        if index in (None, -1, 2**32 - 1):
            return None
        if type(index) is not int or not 0 <= index < len(self.tokens):
            raise ValueError(f"{key} in {self._metadata.origin} is {index!r}, but there are {len(self.tokens)} tokens")
        return index

    def _ids(self) -> dict[str, int]:
        """Without the unused tokens that pad the vocabulary to the size of the embedding."""
        used = next((i + 1 for i in reversed(range(len(self.tokens))) if self._types[i] != _Type.UNUSED), 0)
        ids = {token: index for index, token in enumerate(self.tokens[:used])}
        if len(ids) < used:
            [(token, _)] = collections.Counter(self.tokens[:used]).most_common(1)
            raise ValueError(f"{self._metadata.origin} has the token {token!r} twice")
        return ids

    def _bpe(self, ids: dict[str, int], merges: list[tuple[str, str]], **options: object) -> tokenizers.Tokenizer:
        for left, right in merges:
            if left not in ids or right not in ids or left + right not in ids:
                raise ValueError(f"{self._metadata.origin} has the merge {left + ' ' + right!r}, but not its tokens")
        return tokenizers.Tokenizer(models.BPE(ids, merges, **options))

    def _byte_level(self, ids: dict[str, int]) -> tuple[tokenizers.Tokenizer, bool]:
        name, origin = self.splitting, self._metadata.origin
        if name not in _SPLITTINGS:
            raise ValueError(f"{origin} has the pre-tokenizer {name}; supported are {', '.join(_SPLITTINGS)}")
        if "tokenizer.ggml.merges" not in self._metadata:
            raise ValueError(f"{origin} lacks tokenizer.ggml.merges")
        splitting = _SPLITTINGS[name]
        merges = [merge.partition(" ")[::2] for merge in self._metadata.items("tokenizer.ggml.merges", str)]
        backend = self._bpe(ids, merges, ignore_merges=splitting.whole_words)
        if splitting.composes:
            backend.normalizer = normalizers.NFC()
        splits = [pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated") for pattern in splitting.patterns]
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.Sequence([*splits, to_bytes]), decoders.ByteLevel()
        return backend, splitting.adds_bos

    def _sentencepiece(self, ids: dict[str, int]) -> tuple[tokenizers.Tokenizer, bool]:
        scores = self._for_each_token("scores", float)
        if len(set(scores)) < 2:  # converted from tokenizer.json, which has no scores; its tokens are in their order
            scores = range(0, -len(self.tokens), -1)
        merges = _merges_by_score({token: scores[i] for token, i in ids.items() if self._types[i] == _Type.NORMAL})
        unknown = {"unk_token": self.tokens[self._roles["unknown"]]} if "unknown" in self._roles else {}
        backend = self._bpe(ids, merges, byte_fallback=True, fuse_unk=True, **unknown)
        encoding = [normalizers.Replace(" ", SPACE_MARK)]
        decoding = [decoders.Replace(SPACE_MARK, " "), decoders.ByteFallback(), decoders.Fuse()]
        if self._metadata.flag("tokenizer.ggml.add_space_prefix", True):
            encoding.insert(0, normalizers.Prepend(SPACE_MARK))
            decoding.append(decoders.Strip(" ", 1, 0))
        backend.normalizer, backend.decoder = normalizers.Sequence(encoding), decoders.Sequence(decoding)
        return backend, True

    def _framing(self, role: str, by_default: bool) -> list[tuple[str, int]]:
        """The token that goes before or after each text, if any does."""
        if not self._metadata.flag(f"tokenizer.ggml.add_{role}_token", by_default):
            return []
        if role not in self._roles:
            raise ValueError(f"{self._metadata.origin} lacks tokenizer.ggml.{role}_token_id")
        return [(role, self._roles[role])]

    def definition(self) -> Definition:
        build = {"gpt2": self._byte_level, "llama": self._sentencepiece}.get(self._model)
        if build is None:
            raise ValueError(f"{self._metadata.origin} has the tokenizer {self._model}; supported are gpt2 and llama")
        ids = self._ids()
        backend, adds_bos = build(ids)
        backend.add_tokens(
            [
                tokenizers.AddedToken(token, normalized=False, special=kind != _Type.USER_DEFINED)
                for token, i in ids.items()
                if (kind := self._types[i]) not in (_Type.NORMAL, _Type.BYTE)
            ]
        )
        before, after = self._framing("bos", adds_bos), self._framing("eos", False)
        frame = [*dict(before), "$A", *dict(after)]
        backend.post_processor = processors.TemplateProcessing(single=frame, special_tokens=before + after)
        special = {name: self.tokens[self._roles[role]] for role, name in _ROLES.items() if role in self._roles}
        templates = {name: self._metadata.text(key) for name, key in _TEMPLATES.items() if key in self._metadata}
        return Definition(backend=backend, special=special, templates=templates)
