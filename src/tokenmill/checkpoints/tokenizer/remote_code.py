"""The tokenizers that checkpoints define in Python files of their own, rebuilt from their vocabularies alone."""

import base64
from collections.abc import Callable
from pathlib import Path

import tokenizers

from ...files import read_text
from ..config import Config
from . import bpe
from .backends import read_sentencepiece
from .definition import Definition
from .spelling import BYTE_OF

_QWEN_SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", *(f"<|extra_{index}|>" for index in range(205))]
_CHATML = (
    "{% if messages[0].role != 'system' %}<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n{% endif %}"
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# ChatGLM3 spells the fourth and fifth as "sop" and "eop", which are parts of words. These spellings are GLM-4's.
_GLM_SPECIAL = ["[MASK]", "[gMASK]", "[sMASK]", "<sop>", "<eop>"]
_GLM_ROLES = ["<|system|>", "<|user|>", "<|assistant|>", "<|observation|>"]
# A turn's first line may name a tool, and is otherwise empty. The published template leaves it to the reply.
_GLM_EDITS = ("[gMASK]sop", "[gMASK]<sop>"), ("<|assistant|>{% endif %}", "<|assistant|>\n{% endif %}")


def _read_tiktoken(file: Path, splitting: bpe.Splitting) -> tokenizers.Tokenizer:
    """Each line has a token's bytes in Base64, and its rank. tiktoken joins the pair whose result ranks first."""
    spelling = {byte: character for character, byte in BYTE_OF.items()}
    lines = [line.split() for line in read_text(file).splitlines() if line.strip()]
    try:
        ids = {
            base64.b64decode(token, validate=True).decode("latin-1").translate(spelling): int(rank)
            for token, rank in lines
        }
    except ValueError:
        raise ValueError(f"{file} is damaged: each line must have a token in Base64, and its rank") from None
    if sorted(ids.values()) != list(range(len(lines))) or not BYTE_OF.keys() <= ids.keys():
        raise ValueError(f"{file} is truncated or damaged: it must rank its tokens from 0, and have each byte")
    return bpe.byte_level(ids, bpe.merges_by_score({token: -rank for token, rank in ids.items()}), splitting, str(file))


def _qwen(folder: Path, settings: Config) -> Definition:
    """Qwen 1 has no template. Its code writes ChatML if generation_config.json asks for that."""
    backend = _read_tiktoken(folder / "qwen.tiktoken", bpe.SPLITTINGS["qwen2"]._replace(whole_words=True))
    backend.add_special_tokens(_QWEN_SPECIAL)
    chats = Config.read(folder / "generation_config.json", optional=True).text("chat_format", "raw") == "chatml"
    return Definition(
        backend=backend,
        special={"eos_token": _QWEN_SPECIAL[0]},
        templates={"default": _CHATML} if chats else {},
        ends=_QWEN_SPECIAL[1:3],
    )


def _chatglm(folder: Path, settings: Config) -> Definition:
    backend = read_sentencepiece(folder / "tokenizer.model", settings, as_library=True)
    backend.add_special_tokens(_GLM_SPECIAL + _GLM_ROLES)
    bpe.frame(backend, [backend.token_to_id("[gMASK]"), backend.token_to_id("<sop>")], [])
    return Definition(
        backend=backend,
        special={"eos_token": "</s>"},
        templates={},
        ends=["<|user|>", "<|observation|>"],
        template_edits=_GLM_EDITS,
    )


BY_CLASS: dict[str, Callable[[Path, Config], Definition]] = {"QWenTokenizer": _qwen, "ChatGLMTokenizer": _chatglm}
