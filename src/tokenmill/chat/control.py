"""Tells the control tokens that a chat template writes from the same characters in a conversation.

The template's own text is marked before it runs: the first character of each control token is replaced by a lone
surrogate, which valid text never holds. The conversation is left as it is, so nothing that a template does to it
(trimming, joining, replacing, writing it as JSON) can make a marked token. Marking keeps every length and position.
"""

import re
from collections.abc import Collection, Iterable, Mapping

from ..checkpoints import Tokenizer

RESULT_MARKERS = "<tool_response>", "</tool_response>"

_SURROGATES = range(0xD800, 0xDFFE)  # the last one stands for an image
_TAG = re.compile(r"[^\w\s].*[^\W\d_].*[^\w\s]")  # letters between signs, as in <user> and [INST]
_BARRED = re.compile(r"<[|\uff5c].+>|<.+[|\uff5c]>")  # as in <|fim_prefix|>, also with DeepSeek's wide bars
_GAP = re.compile(r"[{%]|\Z")  # where a literal leaves room for a value


def _any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """Returns a pattern that finds the leftmost of `texts`, and there the longest, as a tokenizer does."""
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")


def tags_of(tokenizer: Tokenizer) -> set[str]:
    """Returns the added tokens that could give a turn its structure: not words, numbers or runs of white space."""
    added = tokenizer.added_tokens
    return {text for index, text in added.items() if index in tokenizer.silent_ids or _TAG.fullmatch(text.strip())}


def control_tokens(tokenizer: Tokenizer, written: Collection[str]) -> dict[str, int]:
    """Returns the ids of the control tokens by their text. `written` holds the tags that the templates write.

    Many vocabularies do not flag them all as special. An HTML tag that no template writes is ordinary text.
    """
    known = {*tokenizer.marker_ids, *RESULT_MARKERS, *written}
    return {
        text: index
        for index, text in tokenizer.added_tokens.items()
        if index in tokenizer.silent_ids or text in known or _BARRED.fullmatch(text)
    }


def openings(built: Collection[str], literals: Collection[str]) -> dict[str, str]:
    """Returns, for each token that a template builds as in `'<|' + role + '|>'`, the literal text that starts it."""
    stems = {literal[: gap.start()] for literal in literals for gap in _GAP.finditer(literal)}
    found = {}
    for token in built:
        starts = (token[:size] for size in reversed(range(1, len(token))))
        if opening := next((start for start in starts if any(stem.endswith(start) for stem in stems)), None):
            found[token] = opening
    return found


class Marks:
    """A token that the template builds from parts has a second mark on its opening, which counts for no other token."""

    def __init__(self, tokens: Collection[str], built: Mapping[str, str]) -> None:
        """`built` maps each token that the template builds from parts to its opening, as `openings` finds it."""
        firsts = sorted({token[0] for token in tokens})
        if 2 * len(firsts) > len(_SURROGATES):
            raise ValueError(f"the tokenizer's control tokens start with {len(firsts)} characters, which is too many")
        self._whole = dict(zip(firsts, map(chr, _SURROGATES[0::2]), strict=False))
        self._opening = dict(zip(firsts, map(chr, _SURROGATES[1::2]), strict=False))
        self._built = built
        self._tokens = _any_of(tokens)
        self._openings = re.compile(f"(?:{_any_of(built.values()).pattern})(?={_GAP.pattern})")

    def mark(self, text: str) -> str:
        """Marks every control token in `text`."""
        return self._tokens.sub(lambda token: self._marked(token[0]), text)

    def mark_only(self, text: str, tokens: Iterable[str]) -> str:
        for token in tokens:
            text = text.replace(token, self._marked(token))
        return text

    def _marked(self, token: str) -> str:
        return self._whole[token[0]] + token[1:]

    def mark_literal(self, text: str) -> str:
        """Marks the control tokens in a template's literal, and the openings of those that it builds."""
        return self._openings.sub(lambda start: self._opening[start[0][0]] + start[0][1:], self.mark(text))

    def unmark(self, text: str) -> str:
        for marks in (self._whole, self._opening):
            for character, mark in marks.items():
                text = text.replace(mark, character)
        return text

    def unmarked_tokens(self, text: str) -> set[str]:
        return set(self._tokens.findall(text))

    def locate(self, marked: str, token: str, start: int, end: int) -> int:
        """Returns where the template wrote `token` in this range of its output, or -1."""
        # A tokenizer may leave a token's own white space out of its range.
        start = max(start - (len(token) - len(token.lstrip())), 0)
        end += len(token) - len(token.rstrip())
        found = marked.find(self._marked(token), start, end)
        if found < 0 and token in self._built:
            return marked.find(self._opening[token[0]] + token[1:], start, end)
        return found
