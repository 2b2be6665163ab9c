"""Builds byte-level and SentencePiece tokenizers from a bare vocabulary, for files that hold no more than that."""

import bisect
from collections.abc import Mapping
from typing import Literal, NamedTuple

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

SPACE_MARK = "\N{LOWER ONE EIGHTH BLOCK}"  # how SentencePiece spells a space

# Where a space is added: before the "first" text or "always", which is also after each added token, unless a space is
# there already; in all those places "regardless", as SentencePiece itself does; or "never".
PrependScheme = Literal["first", "always", "regardless", "never"]


class Splitting(NamedTuple):
    """These rules are the pre-tokenisation of a byte-level BPE tokenizer: how it cuts text into words."""

    patterns: tuple[str, ...]
    whole_words: bool = False  # a word that is in the vocabulary skips the merges
    composes: bool = False  # text is brought to Unicode's NFC
    adds_bos: bool = False  # unless the file says otherwise


def _gpt4_words(number: str) -> str:
    letters = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+"
    return rf"{letters}|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"


_GPT2_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_TEKKEN_WORDS = (
    f"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# By the names that GGUF files give them.
SPLITTINGS = {
    name: splitting
    for names, splitting in {
        "llama-bpe llama3 llama-v3": Splitting((_gpt4_words(r"\p{N}{1,3}"),), whole_words=True, adds_bos=True),
        "dbrx smaug-bpe": Splitting((_gpt4_words(r"\p{N}{1,3}"),)),
        "qwen2 deepseek-r1-qwen": Splitting((_gpt4_words(r"\p{N}"),), composes=True),
        "smollm starcoder refact": Splitting((r"\p{N}", _GPT2_WORDS)),
        "gpt-2": Splitting((_GPT2_WORDS,)),
        "tekken": Splitting((_TEKKEN_WORDS,), whole_words=True, adds_bos=True),
    }.items()
    for name in names.split()
}


def _merges_by_score(scores: Mapping[str, float]) -> list[tuple[str, str]]:
    """SentencePiece joins the pair whose result scores best, and among equals the leftmost.

    So in a run of one character the piece on the left keeps growing, and longer left parts must rank first.
    """
    lengths = sorted({len(piece) for piece in scores})
    merges = [
        (piece[:cut], piece[cut:])
        for piece in scores
        for cut in lengths[: bisect.bisect_left(lengths, len(piece))]
        if piece[:cut] in scores and piece[cut:] in scores
    ]
    return sorted(merges, key=lambda pair: (-scores[pair[0] + pair[1]], -len(pair[0])))


def byte_level(
    ids: dict[str, int], merges: list[tuple[str, str]], splitting: Splitting, origin: str
) -> tokenizers.Tokenizer:
    """Returns a tokenizer in the manner of GPT-2. Errors name the file `origin`."""
    for left, right in merges:
        if left not in ids or right not in ids or left + right not in ids:
            raise ValueError(f"{origin} has the merge {left + ' ' + right!r}, but not its tokens")
    backend = tokenizers.Tokenizer(models.BPE(ids, merges, ignore_merges=splitting.whole_words))
    if splitting.composes:
        backend.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated") for pattern in splitting.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    backend.decoder = decoders.ByteLevel()
    return backend


def sentencepiece(
    ids: dict[str, int],
    scores: Mapping[str, float],
    unknown: str | None,
    prepend_scheme: PrependScheme,
) -> tokenizers.Tokenizer:
    """Returns a tokenizer in the manner of Llama 2 and Mistral. Merges make the pieces that have `scores`."""
    options = {} if unknown is None else {"unk_token": unknown}
    backend = tokenizers.Tokenizer(
        models.BPE(ids, _merges_by_score(scores), byte_fallback=True, fuse_unk=True, **options)
    )
    steps = [decoders.Replace(SPACE_MARK, " "), decoders.ByteFallback(), decoders.Fuse()]
    if prepend_scheme == "never":
        backend.normalizer = normalizers.Replace(" ", SPACE_MARK)
    elif prepend_scheme == "regardless":
        backend.normalizer = normalizers.Sequence(
            [normalizers.Prepend(SPACE_MARK), normalizers.Replace(" ", SPACE_MARK)]
        )
    else:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(SPACE_MARK, prepend_scheme=prepend_scheme, split=False)
    if prepend_scheme != "never":
        steps.append(decoders.Strip(" ", 1, 0))
    backend.decoder = decoders.Sequence(steps)
    return backend


def frame(backend: tokenizers.Tokenizer, bos_id: int | None, eos_id: int | None) -> None:
    """Makes `backend` put these tokens before and after each text."""
    before = {} if bos_id is None else {"bos": bos_id}
    after = {} if eos_id is None else {"eos": eos_id}
    backend.post_processor = processors.TemplateProcessing(
        single=[*before, "$A", *after], special_tokens=[*before.items(), *after.items()]
    )
