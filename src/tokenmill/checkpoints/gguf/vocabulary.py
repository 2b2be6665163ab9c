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
# before a digit to it. Ollama's goes by the pattern alone, and so takes OLMo's for Llama 3's, which adds BOS.
_MISNAMED = {("granitemoe", "refact"): "gpt-2", ("granite", "refact"): "gpt-2", ("olmo3", "llama-bpe"): "dbrx"}
# Ollama's converter names few pre-tokenizers, and leaves "default" for the others.
_UNNAMED = {
    architecture: name
    for name, architectures in {
        "gpt-4o": "gptoss gpt-oss",
        "llama4": "llama4",
        "tekken": "mistral3 nemotron_h nemotron_h_moe nemotron_h_omni",
        "lfm2": "lfm2 lfm2moe",
        "glm4": "glm4moelite",
        "dbrx": "olmo3",
        "qwen2": "qwen2 qwen2moe qwen3 qwen3moe qwen3next qwen3vl qwen3vlmoe",
        "qwen35": "qwen35 qwen35moe",
    }.items()
    for architecture in architectures.split()
}
_LLAMA3_EOT_ID = 128009  # Llama 3's first files name no pre-tokenizer either

_PHI3_KEEPS_SPACE_AFTER = {"<unk>", "<s>", "<|endoftext|>"}  # its other added tokens swallow the white space after them

_ROLES = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token", "padding": "pad_token"}
_SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}
# The converter keeps one of a model's end tokens, so the others have to be known by their text.
_ENDINGS = {"<|endoftext|>", "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<end_of_turn>", "<eos>"}
# These end a completion only where the file does not call them ordinary text. Most are the marks of code models for
# padding, a new repository and a new file.
_MARKED_ENDINGS = {"<|fim_pad|>", "<fim_pad>", "<fim-pad>", "<|fim_repo|>", "<fim-repo>", "<|repo_name|>", "<reponame>"}
_MARKED_ENDINGS |= {"<|file_sep|>", "<|end|>", "<EOT>", "\u2581<EOT>", "<\uff5cend\u2581of\u2581sentence\uff5c>"}
_MARKED_ENDINGS |= {"<|return|>", "<|call|>", "<|eot|>", "<turn|>", "<|tool_response>", "[EOT]", "[EOS]"}
_HARMONY = {"<|return|>", "<|call|>"}  # beside these, <|end|> ends only one message of a turn
_ENDING_ROLES = "eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep"
_TEMPLATES = {"default": "tokenizer.chat_template", "tool_use": "tokenizer.chat_template.tool_use"}

_TEMPLATE_ADVICE = (
    ". Its GGUF file lacks the Jinja template tokenizer.chat_template, as many of Ollama's do, since Ollama keeps "
    "templates of its own elsewhere. The model's GGUF files on the Hugging Face Hub usually have one"
)


class Vocabulary:
    def __init__(self, metadata: Config, rows: int | None = None) -> None:
        """`rows` are the embedding's. Ollama lists marks for images beyond them, which are dropped."""
        self._metadata = metadata
        self._architecture = metadata.text("general.architecture", "")
        self._model = metadata.text("tokenizer.ggml.model")
        self._is_phi3 = (self._architecture, self._model) == ("phi3", "llama")
        if self._model == "llama" and metadata.text("tokenizer.ggml.pre", "") == "gemma4":  # as Ollama puts it
            self._model = "gemma4"
        self.tokens: list[str] = metadata.items("tokenizer.ggml.tokens", str)
        if not self.tokens:
            raise ValueError(f"{metadata.origin} lacks tokenizer.ggml.tokens")
        self._listed = len(self.tokens)
        types = self._for_each_token("token_type", int) or [_Type.NORMAL] * len(self.tokens)
        if rows and not {_Type.NORMAL, _Type.BYTE}.intersection(types[rows:]):
            self.tokens = self.tokens[:rows]
        named = self._named_endings(types)
        self._types = [_Type.CONTROL if index in named else kind for index, kind in enumerate(types)]
        self._roles = {role: index for role in (*_ROLES, *_ENDING_ROLES) if (index := self._id_of(role)) is not None}
        ends = named | {self._roles[role] for role in _ENDING_ROLES if role in self._roles} | self._listed_endings()
        is_harmony = _HARMONY.issubset(self.tokens[index] for index in ends)
        self.end_ids = sorted(index for index in ends if not (is_harmony and self.tokens[index] == "<|end|>"))

    def _named_endings(self, types: Sequence[float]) -> set[int]:
        return {
            index
            for index, (token, kind) in enumerate(zip(self.tokens, types, strict=False))
            if token in _ENDINGS
            or (token in _MARKED_ENDINGS and kind != _Type.NORMAL)
            or (token == "</s>" and kind == _Type.CONTROL)  # in Gemma's vocabulary it is HTML
        }

    def _listed_endings(self) -> set[int]:
        """Returns the ids that Ollama copies from generation_config.json."""
        key = "tokenizer.ggml.eos_token_ids"
        listed = set(self._metadata.items(key, int))
        if strays := [index for index in listed if not 0 <= index < len(self.tokens)]:
            raise ValueError(
                f"{key} in {self._metadata.origin} has {strays[0]}, but there are {len(self.tokens)} tokens"
            )
        return listed

    @property
    def splitting(self) -> str:
        """The name of the pre-tokenizer."""
        name = self._metadata.text("tokenizer.ggml.pre", "") or "default"
        if name != "default" or self._model != "gpt2":
            return _MISNAMED.get((self._architecture, name), name)
        is_llama3 = self.tokens[_LLAMA3_EOT_ID : _LLAMA3_EOT_ID + 1] == ["<|eot_id|>"]
        return "llama-bpe" if is_llama3 else _UNNAMED.get(self._architecture, name)

    def _for_each_token(self, key: str, kind: type) -> Sequence[float]:
        values = self._metadata.items(f"tokenizer.ggml.{key}", kind)
        if values and len(values) != self._listed:
            origin = self._metadata.origin
            raise ValueError(f"tokenizer.ggml.{key} in {origin} has {len(values)} values for {self._listed} tokens")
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

    def _merges(self) -> list[tuple[str, str]]:
        if "tokenizer.ggml.merges" not in self._metadata:
            raise ValueError(f"{self._metadata.origin} lacks tokenizer.ggml.merges")
        return [merge.partition(" ")[::2] for merge in self._metadata.items("tokenizer.ggml.merges", str)]

    def _unknown(self, ids: dict[str, int]) -> str | None:
        unknown = self.tokens[self._roles["unknown"]] if "unknown" in self._roles else None
        if unknown is not None and unknown not in ids:
            raise ValueError(f"the unknown token of {self._metadata.origin} is among the unused ones at its end")
        return unknown

    def _byte_level(self, ids: dict[str, int]) -> tuple[tokenizers.Tokenizer, bool]:
        name = self.splitting
        origin = self._metadata.origin
        if name not in bpe.SPLITTINGS:
            raise ValueError(f"{origin} has the pre-tokenizer {name}; supported are {', '.join(bpe.SPLITTINGS)}")
        usual = bpe.SPLITTINGS[name]
        splitting = usual._replace(composes=self._metadata.flag("tokenizer.ggml.normalizer.nfc", usual.composes))
        return bpe.byte_level(ids, self._merges(), splitting, origin), splitting.adds_bos

    def _gemma4(self, ids: dict[str, int]) -> tuple[tokenizers.Tokenizer, bool]:
        return bpe.raw_text(ids, self._merges(), self._unknown(ids), self._metadata.origin), True

    def _sentencepiece(self, ids: dict[str, int]) -> tuple[tokenizers.Tokenizer, bool]:
        scores = self._for_each_token("scores", float)
        if len(set(scores)) < 2:  # converted from tokenizer.json, which has no scores; its tokens are in their order
            scores = range(0, -len(self.tokens), -1)
        normal = {token: scores[i] for token, i in ids.items() if self._types[i] == _Type.NORMAL}
        return bpe.sentencepiece(ids, normal, self._unknown(ids), self._prepend_scheme()), True

    def _prepend_scheme(self) -> bpe.PrependScheme:
        """Decides whether a space follows each control token. A file does not say, so its family decides.

        Llama 2 and its descendants, whose only control tokens are BOS and EOS, were trained with that space, and so was
        Phi-3. Later vocabularies add none, as in transformers. Nor does Mistral's, whose template lacks <<SYS>>.
        """
        by_default = self._architecture != "gemma3"  # Ollama's files of it lack the key
        if not self._metadata.flag("tokenizer.ggml.add_space_prefix", by_default):
            return "never"
        if self._is_phi3:
            return "regardless"
        controls = {index for index, kind in enumerate(self._types) if kind == _Type.CONTROL}
        template = self._metadata.text(_TEMPLATES["default"], "")
        is_mistral = "[INST]" in template and "<<SYS>>" not in template
        return "first" if is_mistral or controls.difference(self._roles.get(role) for role in _ROLES) else "regardless"

    def _framing(self, role: str, by_default: bool) -> list[int]:
        """Returns the id of the BOS or EOS token, if it is added to each text."""
        is_needed = (self._model, role) == ("gemma4", "bos")  # its first files wrongly say that it is not added
        if not (is_needed or self._metadata.flag(f"tokenizer.ggml.add_{role}_token", by_default)):
            return []
        if role not in self._roles:
            raise ValueError(f"{self._metadata.origin} lacks tokenizer.ggml.{role}_token_id")
        return [self._roles[role]]

    def definition(self) -> Definition:
        builders = {"gpt2": self._byte_level, "llama": self._sentencepiece, "gemma4": self._gemma4}
        if self._model not in builders:
            origin = self._metadata.origin
            raise ValueError(f"{origin} has the tokenizer {self._model}; supported are {', '.join(builders)}")
        ids = self._ids()
        backend, adds_bos = builders[self._model](ids)
        backend.add_tokens(
            [
                tokenizers.AddedToken(
                    token,
                    normalized=False,
                    special=kind != _Type.USER_DEFINED,
                    rstrip=self._is_phi3 and token not in _PHI3_KEEPS_SPACE_AFTER,
                )
                for token, i in ids.items()
                if (kind := self._types[i]) not in (_Type.NORMAL, _Type.BYTE)
            ]
        )
        bpe.frame(backend, self._framing("bos", adds_bos), self._framing("eos", False))
        special = {name: self.tokens[self._roles[role]] for role, name in _ROLES.items() if role in self._roles}
        templates = {name: self._metadata.text(key) for name, key in _TEMPLATES.items() if key in self._metadata}
        return Definition(backend=backend, special=special, templates=templates, template_advice=_TEMPLATE_ADVICE)
