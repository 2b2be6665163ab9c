"""Builds byte-level and SentencePiece tokenizers from a bare vocabulary, for files that hold no more than that."""

import bisect
from collections.abc import Mapping, Sequence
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


_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_DIGIT = r"\p{N}"
_THREE_DIGITS = r"\p{N}{1,3}"
_GPT2_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _gpt4_words(number: str, letter: str = r"\p{L}") -> str:
    return rf"{_CONTRACTION}|{_LEAD}[{letter}]+|{number}| ?[^\s{letter}\p{{N}}]+[\r\n]*|{_SPACES}"


def _cased_words(number: str, ending: str = "", after_marks: str = r"\r\n/", only: str = "") -> str:
    """GPT-4o's kind, in which a capital letter starts a new word. `only` narrows the classes of letters."""
    upper = rf"[\p{{Lu}}\p{{Lt}}\p{{Lm}}\p{{Lo}}\p{{M}}{only}]"
    lower = rf"[\p{{Ll}}\p{{Lm}}\p{{Lo}}\p{{M}}{only}]"
    words = f"{_LEAD}{upper}*{lower}+{ending}|{_LEAD}{upper}+{lower}*{ending}"
    return rf"{words}|{number}| ?[^\s\p{{L}}\p{{N}}]+[{after_marks}]*|{_SPACES}"


_KIMI_WORDS = r"\p{Han}+|" + _cased_words(_THREE_DIGITS, f"{_CONTRACTION}?", r"\r\n", r"&&[^\p{Han}]")
_DEEPSEEK_CJK = "[\u0800-\u9fa5\uac00-\ud7ff]+"
# DeepSeek LLM and V2 list their letters one by one. They are those with a case, but for these.
_UNLISTED = "\u0560-\u0588\u10c7-\u10ff\u1c80-\u1c8f\u2d00-\u2d2d\ua790-\uab68"
_UNLISTED += "\U00010570-\U000105bc\U00010d50-\U00010d85\U00016e40-\U0001dfff"
_DEEPSEEK_LLM = (
    r"[\r\n]",
    rf"\s?[\p{{Lu}}\p{{Ll}}\p{{Lt}}&&[^{_UNLISTED}]]+",
    "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
    r"\s+$",
    _DEEPSEEK_CJK,
    r"\p{N}+",
)
_DEEPSEEK_V3 = (
    _THREE_DIGITS,
    "[\u4e00-\u9fa5\u3040-\u30ff]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES,
)
# By the names that GGUF files give them.
SPLITTINGS = {
    name: splitting
    for names, splitting in {
        "llama-bpe llama3 llama-v3 lfm2": Splitting((_gpt4_words(_THREE_DIGITS),), whole_words=True, adds_bos=True),
        "smaug-bpe glm4": Splitting((_gpt4_words(_THREE_DIGITS),), whole_words=True),
        "dbrx": Splitting((_gpt4_words(_THREE_DIGITS),)),
        "qwen2 deepseek-r1-qwen": Splitting((_gpt4_words(_DIGIT),), composes=True),
        "qwen35": Splitting((_gpt4_words(_DIGIT, r"\p{L}\p{M}"),), composes=True),
        "smollm starcoder refact": Splitting((_DIGIT, _GPT2_WORDS)),
        "gpt-2": Splitting((_GPT2_WORDS,)),
        "tekken pixtral": Splitting((_cased_words(_DIGIT),), whole_words=True, adds_bos=True),
        "gpt-4o llama4": Splitting((_cased_words(_THREE_DIGITS, f"{_CONTRACTION}?"),), whole_words=True),
        "kimi-k2": Splitting((_KIMI_WORDS,), whole_words=True),
        "deepseek-llm": Splitting(_DEEPSEEK_LLM),
        "deepseek-coder": Splitting((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _DEEPSEEK_CJK, _DIGIT)),
        "deepseek-v3": Splitting(_DEEPSEEK_V3),
    }.items()
    for name in names.split()
}


def merges_by_score(scores: Mapping[str, float]) -> list[tuple[str, str]]:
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


def _check_merges(ids: dict[str, int], merges: list[tuple[str, str]], origin: str) -> None:
    for left, right in merges:
        if left not in ids or right not in ids or left + right not in ids:
            raise ValueError(f"{origin} has the merge {left + ' ' + right!r}, but not its tokens")


def byte_level(
    ids: dict[str, int], merges: list[tuple[str, str]], splitting: Splitting, origin: str
) -> tokenizers.Tokenizer:
    """Returns a tokenizer in the manner of GPT-2. Errors name the file `origin`."""
    _check_merges(ids, merges, origin)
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
    return _with_space_marks(ids, merges_by_score(scores), unknown, prepend_scheme)


def raw_text(
    ids: dict[str, int], merges: list[tuple[str, str]], unknown: str | None, origin: str
) -> tokenizers.Tokenizer:
    """Returns a tokenizer in the manner of Gemma 4: SentencePiece's spelling, with its merges listed."""
    _check_merges(ids, merges, origin)
    return _with_space_marks(ids, merges, unknown, "never")


def _with_space_marks(
    ids: dict[str, int], merges: list[tuple[str, str]], unknown: str | None, prepend_scheme: PrependScheme
) -> tokenizers.Tokenizer:
    options = {} if unknown is None else {"unk_token": unknown}
    backend = tokenizers.Tokenizer(models.BPE(ids, merges, byte_fallback=True, fuse_unk=True, **options))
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


def frame(backend: tokenizers.Tokenizer, before: Sequence[int], after: Sequence[int]) -> None:
    """Makes `backend` put these tokens before and after each text."""
    first, last = (
        {f"{name}{i or ''}": id for i, id in enumerate(ids)} for name, ids in (("bos", before), ("eos", after))
    )
    backend.post_processor = processors.TemplateProcessing(
        single=[*first, "$A", *last], special_tokens=[*first.items(), *last.items()]
    )
