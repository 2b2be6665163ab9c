"""A GGUF file's vocabulary, as the tokenizer that it was converted from."""

import collections
import enum
from collections.abc import Sequence

import tokenizers

from ..config import Config
from ..tokenizer import Definition, bpe


class _Type(enum.IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


# By architecture. The converter guesses the name from a sample, which does not show that Granite 3.1 leaves the space
# before a digit to it.
_MISNAMED = {("granitemoe", "refact"): "gpt-2"}

_ROLES = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token", "padding": "pad_token"}
_SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}
# The converter keeps one of a model's end tokens, so the others have to be known by their text. </s> is not among
# them, because in Gemma's vocabulary it is HTML.
_ENDINGS = {"<|endoftext|>", "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<end_of_turn>", "<eos>"}
# These end a completion only where the file does not call them ordinary text. Most are the marks of code models for
# padding, a new repository and a new file.
_MARKED_ENDINGS = {"<|fim_pad|>", "<fim_pad>", "<fim-pad>", "<|fim_repo|>", "<fim-repo>", "<|repo_name|>", "<reponame>"}
_MARKED_ENDINGS |= {"<|file_sep|>", "<|end|>", "<EOT>", "\u2581<EOT>", "<\uff5cend\u2581of\u2581sentence\uff5c>"}
_ENDING_ROLES = "eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep"
_TEMPLATES = {"default": "tokenizer.chat_template", "tool_use": "tokenizer.chat_template.tool_use"}


class Vocabulary:
    def __init__(self, metadata: Config) -> None:
        self._metadata = metadata
        self._model = metadata.text("tokenizer.ggml.model")
        self.tokens: list[str] = metadata.items("tokenizer.ggml.tokens", str)
        if not self.tokens:
            raise ValueError(f"{metadata.origin} lacks tokenizer.ggml.tokens")
        types = self._for_each_token("token_type", int) or [_Type.NORMAL] * len(self.tokens)
        named = {
            index
            for index, token in enumerate(self.tokens)
            if token in _ENDINGS or (token in _MARKED_ENDINGS and types[index] != _Type.NORMAL)
        }
        self._types = [_Type.CONTROL if index in named else kind for index, kind in enumerate(types)]
        self._roles = {role: index for role in (*_ROLES, *_ENDING_ROLES) if (index := self._id_of(role)) is not None}
        self.end_ids = sorted(named | {self._roles[role] for role in _ENDING_ROLES if role in self._roles})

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
        """Returns each token's id, without the unused tokens that pad the vocabulary to the embedding's size."""
        used = next((i + 1 for i in reversed(range(len(self.tokens))) if self._types[i] != _Type.UNUSED), 0)
        ids = {token: index for index, token in enumerate(self.tokens[:used])}
        if len(ids) < used:
            [(token, _)] = collections.Counter(self.tokens[:used]).most_common(1)
            raise ValueError(f"{self._metadata.origin} has the token {token!r} twice")
        return ids

    def _byte_level(self, ids: dict[str, int]) -> tuple[tokenizers.Tokenizer, bool]:
        name = self.splitting
        origin = self._metadata.origin
        if name not in bpe.SPLITTINGS:
            raise ValueError(f"{origin} has the pre-tokenizer {name}; supported are {', '.join(bpe.SPLITTINGS)}")
        if "tokenizer.ggml.merges" not in self._metadata:
            raise ValueError(f"{origin} lacks tokenizer.ggml.merges")
        splitting = bpe.SPLITTINGS[name]
        merges = [merge.partition(" ")[::2] for merge in self._metadata.items("tokenizer.ggml.merges", str)]
        return bpe.byte_level(ids, merges, splitting, origin), splitting.adds_bos

    def _sentencepiece(self, ids: dict[str, int]) -> tuple[tokenizers.Tokenizer, bool]:
        scores = self._for_each_token("scores", float)
        if len(set(scores)) < 2:  # converted from tokenizer.json, which has no scores; its tokens are in their order
            scores = range(0, -len(self.tokens), -1)
        normal = {token: scores[i] for token, i in ids.items() if self._types[i] == _Type.NORMAL}
        unknown = self.tokens[self._roles["unknown"]] if "unknown" in self._roles else None
        if unknown is not None and unknown not in ids:
            raise ValueError(f"the unknown token of {self._metadata.origin} is among the unused ones at its end")
        return bpe.sentencepiece(ids, normal, unknown, self._prepend_scheme()), True

    def _prepend_scheme(self) -> bpe.PrependScheme:
        """Decides whether a space follows each control token. A file does not say, so its family decides.

        Llama 2 and its descendants, whose only control tokens are BOS and EOS, were trained with that space. Later
        vocabularies add none, as in transformers. Nor does Mistral's, whose template differs by lacking <<SYS>>.
        """
        if not self._metadata.flag("tokenizer.ggml.add_space_prefix", True):
            return "never"
        controls = {index for index, kind in enumerate(self._types) if kind == _Type.CONTROL}
        template = self._metadata.text(_TEMPLATES["default"], "")
        is_mistral = "[INST]" in template and "<<SYS>>" not in template
        return "first" if is_mistral or controls.difference(self._roles.get(role) for role in _ROLES) else "regardless"

    def _framing(self, role: str, by_default: bool) -> int | None:
        """Returns the id of the BOS or EOS token if it is added to each text, or else None."""
        if not self._metadata.flag(f"tokenizer.ggml.add_{role}_token", by_default):
            return None
        if role not in self._roles:
            raise ValueError(f"{self._metadata.origin} lacks tokenizer.ggml.{role}_token_id")
        return self._roles[role]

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
        bpe.frame(backend, bos_id=self._framing("bos", adds_bos), eos_id=self._framing("eos", False))
        special = {name: self.tokens[self._roles[role]] for role, name in _ROLES.items() if role in self._roles}
        templates = {name: self._metadata.text(key) for name, key in _TEMPLATES.items() if key in self._metadata}
        return Definition(backend=backend, special=special, templates=templates)
