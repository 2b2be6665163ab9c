"""The settings of speculative decoding."""

import os
from dataclasses import KW_ONLY, dataclass
from typing import Literal, get_args

from .params import check_flag, check_integer, check_number

Method = Literal["ngram", "mtp", "hybrid", "model", "auto"]
LOOKUP_METHODS = ("ngram", "hybrid", "auto")


@dataclass(frozen=True)
class Speculation:
    """Speculative decoding drafts the next tokens, so that one pass of the model can verify several.

    method: "ngram" looks for the last tokens earlier in the sequence, and "mtp" asks the checkpoint's head for
        multi-token prediction. "hybrid" extends that head's drafts by lookup, and "model" asks a smaller model.
        "auto" is "hybrid" if there is a head that fits, or else "ngram", and nothing where results could change.
    model: for "model", a checkpoint with the same vocabulary. It is quantised as the main one is, unless it already is.
    max_tokens: the most draft tokens for a sequence in one step.
    model_steps: how many of them may come from the head or the smaller model; by default 3 and 24.
    min_ngram: the fewest tokens that a lookup must match; by default 2. It follows the longest match.
    adaptive: whether a token is drafted only if its acceptance rate repays its cost. Otherwise every possible one is.
    """

    method: Method
    _: KW_ONLY
    model: str | os.PathLike[str] | None = None
    max_tokens: int = 63
    model_steps: int | None = None
    min_ngram: int | None = None
    adaptive: bool = True

    def __post_init__(self) -> None:
        if self.method not in get_args(Method):
            raise ValueError(f"speculate must be one of {', '.join(get_args(Method))}, not {self.method!r}")
        if (self.model is None) == (self.method == "model"):
            raise ValueError("a draft model and the method 'model' need each other")
        check_flag("adaptive", self.adaptive)
        check_integer("a draft's max_tokens", self.max_tokens, 1, 256)
        check_number("model_steps", self.model_steps, 1, self.max_tokens, whole=True)
        check_number("min_ngram", self.min_ngram, 1, 16, whole=True)
        for name, applies in (("model_steps", self.method != "ngram"), ("min_ngram", self.method in LOOKUP_METHODS)):
            if getattr(self, name) is not None and not applies:
                raise ValueError(f"{name} does not apply to the method {self.method!r}")
