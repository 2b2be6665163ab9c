"""How a request chooses its tokens, and when it stops."""

import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from .. import limits

_LIMIT = 1e30  # settings must fit float32
_CONSTRAINTS: dict[str, type] = {"json_schema": dict, "regex": str, "choice": Sequence, "grammar": str}
_NEUTRAL = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}


def check_number(name: str, value: Any, low: float, high: float | None = None, *, whole: bool = False) -> None:
    """Raises unless `value` is None or a number from `low` to `high`, which by default is float32's range."""
    if value is None:
        return
    if isinstance(value, bool) or not isinstance(value, numbers.Integral if whole else numbers.Real):
        raise TypeError(f"{name} must be {'an integer' if whole else 'a number'}, not {value!r}")
    if not low <= value <= (_LIMIT if high is None else high):  # type: ignore[operator]
        wanted = f"finite and at least {low}" if high is None else f"between {low} and {high}"
        raise ValueError(f"{name} must be {wanted}, not {value}")


def check_integer(name: str, value: Any, low: int, high: int | None = None) -> None:
    if value is None:
        raise TypeError(f"{name} must be an integer, not None")
    check_number(name, value, low, high, whole=True)


def check_flag(name: str, value: Any) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, not {value!r}")


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """These settings say how a request samples its tokens, and when it stops.

    Of temperature, top_k, top_p, min_p and repetition_penalty, one that is None takes its value from the model's
    generation_config.json, and has no effect if that gives none.
    """

    max_tokens: int | None = None  # None: until a stop or the end of the context. 0 only scores the prompt
    temperature: float | None = None  # 0 is greedy
    top_k: int | None = None  # 0 is no limit
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None  # counts the prompt too
    presence_penalty: float = 0.0  # these two count only the output
    frequency_penalty: float = 0.0
    seed: int | None = None
    stop: str | Sequence[str] = ()  # text that ends the output, and is left out of it
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    logprobs: bool = False  # under the model's own distribution, before penalties, temperature and filters
    prompt_logprobs: bool = False
    top_logprobs: int = 0  # also the scores of so many best tokens, wherever those two ask for one
    n: int = 1  # samples for each prompt
    min_tokens: int = 0  # nothing stops the output before it has so many
    logit_bias: Mapping[int, float] | None = None  # added to these tokens' logits
    thinking_budget: int | None = None  # the most tokens in a reasoning block, counting the marker that closes it
    # At most one constraint, which the output then satisfies unless `max_tokens` cuts it short.
    json_schema: dict[str, Any] | None = None
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None  # in llguidance's dialect of Lark

    def __post_init__(self) -> None:
        check_number("max_tokens", self.max_tokens, 0, whole=True)
        check_number("thinking_budget", self.thinking_budget, 0, whole=True)
        check_number("temperature", self.temperature, 0)
        check_number("top_k", self.top_k, 0, whole=True)
        check_number("top_p", self.top_p, 0, 1)
        check_number("min_p", self.min_p, 0, 1)
        check_number("repetition_penalty", self.repetition_penalty, 1 / _LIMIT)
        check_number("seed", self.seed, -(2**63), 2**64 - 1, whole=True)
        for name in ("presence_penalty", "frequency_penalty"):
            check_number(name, getattr(self, name), -_LIMIT)
            object.__setattr__(self, name, getattr(self, name) or 0.0)
        for name in ("ignore_eos", "logprobs", "prompt_logprobs"):
            check_flag(name, getattr(self, name))
        stop = (self.stop,) if isinstance(self.stop, str) else self.stop or ()
        if not isinstance(stop, Sequence) or not all(isinstance(text, str) and text for text in stop):
            raise ValueError(f"stop must be a string or a list of strings, none of them empty, not {self.stop!r}")
        ids = self.stop_token_ids or ()
        if not isinstance(ids, Sequence) or not all(isinstance(token, numbers.Integral) for token in ids):
            raise TypeError(f"stop_token_ids must be a list of integers, not {ids!r}")
        object.__setattr__(self, "stop", tuple(stop))
        object.__setattr__(self, "stop_token_ids", tuple(ids))
        self._check_counts()
        self._check_bias()
        self._check_constraint()

    def _check_counts(self) -> None:
        check_integer("n", self.n, 1, limits.SAMPLES)
        check_integer("top_logprobs", self.top_logprobs, 0, limits.TOP_LOGPROBS)
        check_integer("min_tokens", self.min_tokens, 0, self.max_tokens)
        if self.top_logprobs and not (self.logprobs or self.prompt_logprobs):
            raise ValueError("top_logprobs needs logprobs or prompt_logprobs")

    def _check_bias(self) -> None:
        if self.logit_bias is None:
            return
        if not isinstance(self.logit_bias, Mapping) or any(None in pair for pair in self.logit_bias.items()):
            raise TypeError("logit_bias must map token ids to numbers")
        for token, bias in self.logit_bias.items():
            check_number("a token id in logit_bias", token, 0, whole=True)
            check_number("logit_bias", bias, -_LIMIT)
        object.__setattr__(self, "logit_bias", {int(token): float(bias) for token, bias in self.logit_bias.items()})

    def _check_constraint(self) -> None:
        given = [name for name in _CONSTRAINTS if getattr(self, name) is not None]
        if len(given) > 1:
            raise ValueError(f"{' and '.join(given)} cannot be combined")
        for name in given:
            value = getattr(self, name)
            kind = _CONSTRAINTS[name]
            if not isinstance(value, kind) or (name == "choice" and isinstance(value, str)):
                raise TypeError(f"{name} must be a {kind.__name__}, not {type(value).__name__}")
        if self.choice is not None:
            if not self.choice or not all(isinstance(text, str) and text for text in self.choice):
                raise ValueError("choice must list at least one string, and none may be empty")
            object.__setattr__(self, "choice", tuple(self.choice))


def defaults_from(generation_config: Mapping[str, Any]) -> SamplingParams:
    """Returns a model's own settings. Its `suppress_tokens` become a bias that no logit outweighs."""
    values = {name: generation_config.get(name, neutral) for name, neutral in _NEUTRAL.items()}
    if generation_config.get("do_sample") is False:
        values["temperature"] = 0.0
    suppressed = generation_config.get("suppress_tokens") or []
    if not isinstance(suppressed, list) or not all(type(token) is int and token >= 0 for token in suppressed):
        raise TypeError("suppress_tokens must be a list of token ids")
    return SamplingParams(**values, logit_bias=dict.fromkeys(suppressed, -_LIMIT) or None)


def with_defaults(params: SamplingParams, defaults: SamplingParams) -> SamplingParams:
    return replace(params, **{name: getattr(defaults, name) for name in _NEUTRAL if getattr(params, name) is None})
