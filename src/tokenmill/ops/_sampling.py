"""Choosing tokens, and scoring them."""

from typing import Any, NamedTuple

import numpy as np
import torch

from ._checks import FLOAT32, FLOATS, INDICES, check_apart, check_range, check_rows, number, on_host, output, readable
from ._dispatch import operator
from ._shortcut import shortcut

PerRow = torch.Tensor | float  # a tensor [rows], or one number for all rows
_FLOAT32 = torch.finfo(torch.float32)
_INT64 = torch.iinfo(torch.int64)


class Penalties(NamedTuple):
    """Lowers the logits of tokens that a row has seen. The three strengths are numbers or float32 [rows]."""

    history: torch.Tensor  # [rows, any]: each row's prompt, then its output
    prompt_lengths: torch.Tensor  # [rows]
    lengths: torch.Tensor  # [rows]: prompt and output together
    repetition: PerRow | None = None  # divides a positive logit and multiplies a negative one; counts the prompt too
    presence: PerRow | None = None  # subtracted if the token is in the output
    frequency: PerRow | None = None  # subtracted for each time that it is in the output


def _check_settings(
    logits: torch.Tensor,
    temperature: Any,
    top_k: Any,
    top_p: Any,
    min_p: Any,
    history: Any,
    prompt_lengths: Any,
    lengths: Any,
    repetition: Any,
    presence: Any,
    frequency: Any,
) -> None:
    for name, values, low, high in (
        ("temperature", temperature, 0, _FLOAT32.max),
        ("top_k", top_k, 0, _INT64.max),
        ("top_p", top_p, 0, 1),
        ("min_p", min_p, 0, 1),
        ("repetition", repetition, _FLOAT32.tiny, _FLOAT32.max),
        ("presence", presence, _FLOAT32.min, _FLOAT32.max),
        ("frequency", frequency, _FLOAT32.min, _FLOAT32.max),
    ):
        if values is not None:
            check_range(name, values, low, high)
    if history is not None:
        check_range("lengths", lengths, 0, history.shape[1])
        check_range("prompt_lengths", prompt_lengths, 0, history.shape[1])
        used = np.arange(history.shape[1]) < on_host(lengths)[:, None]
        check_range("history", on_host(history)[used], 0, logits.shape[1] - 1)


def _check_tokens(logits: torch.Tensor, tokens: torch.Tensor) -> None:
    check_range("tokens", tokens, 0, logits.shape[1] - 1)


_sample = operator("sample", mutates=["out"], check_values=_check_settings)
_token_logprobs = operator("token_logprobs", mutates=["out"], check_values=_check_tokens)


def _logits(logits: torch.Tensor) -> torch.Tensor:
    check_rows("logits", logits)
    return readable("logits", logits, FLOATS, (None, None), logits.device)


@shortcut
def sample(
    logits: torch.Tensor,
    *,
    temperature: PerRow = 1.0,
    top_k: torch.Tensor | int | None = None,
    top_p: PerRow | None = None,
    min_p: PerRow | None = None,
    seeds: torch.Tensor | int | None = None,
    positions: torch.Tensor | int = 0,
    penalties: Penalties | None = None,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """Picks a token for each row of `logits` [rows, vocab_size], which is not changed. Returns int64 [rows].

    Each setting is a number or a tensor [rows]: float32, or integers for `top_k`, `seeds` and `positions`. They apply
    in this order: penalties; temperature (0 takes the largest logit); `top_k` (0 is no limit); `top_p`, the fewest best
    tokens that hold this share of what is left; `min_p`, relative to the best token. Among equal logits the lower id
    ranks first. NaN counts as -inf, and a row with nothing else gives 0.

    A row's random draw depends on its seed and its position alone. Without `seeds`, each row takes a new one from
    torch's generator.
    """
    logits = _logits(logits)
    rows = logits.shape[0]
    device = logits.device

    def per_row(name: str, value: Any, dtypes: tuple[torch.dtype, ...], needed: bool = False) -> Any:
        if isinstance(value, torch.Tensor):
            return readable(name, value, dtypes, (rows,), device)
        if value is None and not needed:
            return None
        if dtypes == INDICES and (type(value) is not int or not _INT64.min <= value <= _INT64.max):
            raise TypeError(f"{name} must be a 64-bit integer or a tensor of them, not {value!r}")
        number(name, value)
        return torch.full((rows,), value, dtype=dtypes[-1], device=device)

    seen: list[Any] = [None] * 6
    if penalties is not None:
        if not isinstance(penalties, Penalties):
            raise TypeError(f"penalties must be Penalties, not {type(penalties).__name__}")
        seen = [readable("history", penalties.history, INDICES, (rows, None), device)]
        seen += [per_row(name, getattr(penalties, name), INDICES, True) for name in ("prompt_lengths", "lengths")]
        seen += [per_row(name, getattr(penalties, name), FLOAT32) for name in ("repetition", "presence", "frequency")]
    filters = per_row("top_k", top_k, INDICES), per_row("top_p", top_p, FLOAT32), per_row("min_p", min_p, FLOAT32)
    seeds = torch.randint(_INT64.max, (rows,), device=device) if seeds is None else seeds
    draw = per_row("seeds", seeds, INDICES), per_row("positions", positions, INDICES, True)
    result = output("out", out, (rows,), torch.int64, device, INDICES)
    if out is not None and penalties is not None:
        check_apart("out", out, history=seen[0], lengths=seen[2])
    _sample(logits, per_row("temperature", temperature, FLOAT32, True), *filters, *draw, *seen, result)
    return result


@shortcut
def token_logprobs(logits: torch.Tensor, tokens: torch.Tensor, *, out: torch.Tensor | None = None) -> torch.Tensor:
    """log_softmax(logits)[row, tokens[row]] as float32 [rows], for `logits` [rows, vocab_size]."""
    logits = _logits(logits)
    tokens = readable("tokens", tokens, INDICES, logits.shape[:1], logits.device)
    result = output("out", out, logits.shape[:1], torch.float32, logits.device, FLOAT32)
    if out is not None:
        check_apart("out", out, logits=logits, tokens=tokens)
    _token_logprobs(logits, tokens, result)
    return result
