"""Log-probabilities, in the two layouts of OpenAI's API."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from ...checkpoints import Tokenizer
from ..schemas import Object

_FLOOR = -9999.0  # OpenAI's stand-in for minus infinity, which JSON cannot hold


class Scored(NamedTuple):
    token: int
    logprob: float | None  # None for a prompt's first token
    alternatives: Mapping[int, float]


def scored(
    tokens: Sequence[int],
    logprobs: Sequence[float | None] | None,
    alternatives: Sequence[Mapping[int, float] | None] | None,
) -> list[Scored]:
    rows = zip(tokens, logprobs or (), alternatives or [None] * len(tokens), strict=True)
    return [Scored(token, logprob, others or {}) for token, logprob, others in rows]


def token_label(tokenizer: Tokenizer, token: int) -> str:
    """Returns the token's text, or OpenAI's spelling of its bytes where they are not whole characters."""
    raw = tokenizer.token_bytes(token)
    try:
        return raw.decode() or f"token_id:{token}"
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)


def _finite(logprob: float | None) -> float:
    return logprob if logprob is not None and logprob > _FLOOR else _FLOOR


def chat_layout(tokenizer: Tokenizer, rows: Iterable[Scored]) -> Object:
    def entry(token: int, logprob: float | None) -> Object:
        raw = list(tokenizer.token_bytes(token))
        return {"token": token_label(tokenizer, token), "logprob": _finite(logprob), "bytes": raw}

    content = (
        entry(row.token, row.logprob) | {"top_logprobs": [entry(*other) for other in row.alternatives.items()]}
        for row in rows
    )
    return {"content": content, "refusal": None}


def completion_layout(tokenizer: Tokenizer, rows: Sequence[Scored], offsets: Iterator[int]) -> Object:
    def best(row: Scored) -> dict[str, float]:
        """Returns the alternatives and the chosen token, by text. Of tokens with one text, the likeliest stands."""
        by_label: dict[str, float] = {}
        for token, logprob in (*row.alternatives.items(), (row.token, row.logprob)):
            by_label.setdefault(token_label(tokenizer, token), _finite(logprob))
        return by_label

    return {
        "tokens": (token_label(tokenizer, row.token) for row in rows),
        "token_logprobs": (None if row.logprob is None else _finite(row.logprob) for row in rows),
        "top_logprobs": (None if row.logprob is None else best(row) for row in rows),
        "text_offset": offsets,
    }
