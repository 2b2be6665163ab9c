"""Small tokenizers of each kind, with the control tokens of several families."""

import contextlib
import string

import tokenizers
from tokenizers import AddedToken, decoders, models, normalizers, pre_tokenizers

from tokenmill.chat import ChatEncoder
from tokenmill.checkpoints import Tokenizer
from tokenmill.checkpoints.tokenizer import Definition

WIDE_USER = "<\uff5cUser\uff5c>"
SPECIAL = ["<s>", "</s>", "<|im_start|>", "<|im_end|>", "<|system|>", "<|user|>", "<|assistant|>", "<|end|>"]
UNFLAGGED = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>", WIDE_USER]
ORDINARY = ["<b>", "</b>", "    ", "ferry"]
KINDS = ["byte level", "nfkc", "first", "always", "legacy", "normalized", "stripping", "unigram"]


def _byte_level():
    pairs = [("Ġ", letter) for letter in string.ascii_lowercase] + [("<", "|"), ("|", ">"), ("Ġ", "Ġ"), ("Ċ", "Ċ")]
    pieces = sorted(pre_tokenizers.ByteLevel.alphabet()) + ["".join(pair) for pair in pairs]
    backend = tokenizers.Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, pairs))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    return backend


def _sentencepiece(kind):
    """Its merges can reach <s>, as in vocabularies that were converted from scores."""
    pairs = [("▁", letter) for letter in string.ascii_lowercase] + [("<", "s"), ("<s", ">"), ("▁", "▁")]
    pieces = ["<unk>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁<>", *string.ascii_lowercase]
    pieces += ["".join(pair) for pair in pairs]
    if kind == "unigram":
        model = models.Unigram([(piece, -1.0) for piece in pieces], unk_id=0, byte_fallback=True)
    else:
        ids = {piece: index for index, piece in enumerate(pieces)}
        model = models.BPE(ids, pairs, unk_token="<unk>", byte_fallback=True)
    backend = tokenizers.Tokenizer(model)
    if kind in ("legacy", "normalized"):
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        scheme = "always" if kind == "always" else "first"
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    return backend


def make_backend(kind, without=()):
    backend = _byte_level() if kind in ("byte level", "nfkc") else _sentencepiece(kind)
    if kind == "nfkc":
        backend.normalizer = normalizers.NFKC()
    strips = kind == "stripping"
    flags = {"normalized": kind in ("nfkc", "normalized"), "lstrip": strips, "rstrip": strips}
    backend.add_special_tokens([AddedToken(text, **flags) for text in SPECIAL if text not in without])
    backend.add_tokens([AddedToken(text, normalized=False) for text in UNFLAGGED + ORDINARY if text not in without])
    return backend


def make_tokenizer(kind, template=None):
    special = {"bos_token": "<s>", "eos_token": "</s>"}
    templates = {"default": template} if template else {}
    return Tokenizer(Definition(backend=make_backend(kind), special=special, templates=templates))


def exercise(tokenizer):
    """Uses a tokenizer as a server does."""
    text = "a ab é<s></s> <eos>漢"
    ids = tokenizer.encode(text) + ChatEncoder(tokenizer).encode([{"role": "user", "content": text}])
    assert isinstance(tokenizer.decode([*ids, *range(400)]), str)


@contextlib.contextmanager
def refusing(origin):
    """Lets pass only our own errors: those that name the file, or say what fails."""
    try:
        yield
    except (ValueError, FileNotFoundError) as error:
        if not any(words in str(error) for words in (str(origin), "the model's tokenizer", "chat template")):
            raise
