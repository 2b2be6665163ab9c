"""Log-probabilities that a request asks to see."""

from typing import NamedTuple

import numpy as np
import torch

from .. import ops


class Score(NamedTuple):
    logprob: float
    top: dict[int, float]  # the best tokens at that position, best first


def best_tokens(logits: torch.Tensor, count: int) -> dict[int, float]:
    """Returns the top log-probabilities of logits [vocab_size], by id. Among equal ones the lower id comes first."""
    count = min(count, len(logits))
    if count == 0:
        return {}
    values = np.fmax(logits.numpy(force=True), -np.inf)
    candidates = np.flatnonzero(values >= np.partition(values, -count)[-count])
    ids = candidates[np.argsort(-values[candidates], kind="stable")[:count]]
    logprobs = ops.token_logprobs(logits.expand(count, -1), torch.from_numpy(ids.astype(np.int32)).to(logits.device))
    return dict(zip(ids.tolist(), logprobs.tolist(), strict=True))
