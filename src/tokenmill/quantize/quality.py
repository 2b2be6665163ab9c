"""How far a quantised model's predictions are from the original's."""

import math
from typing import NamedTuple

import torch

from ..models import Decoder

_ROWS_AT_ONCE = 64  # of logits


class Quality(NamedTuple):
    tokens: int
    original_perplexity: float
    perplexity: float
    divergence: float  # Kullback-Leibler, in nats for each token
    agreement: float  # the share of positions with the same best token


def compare(
    models: tuple[Decoder, Decoder], hidden: tuple[torch.Tensor, torch.Tensor], tokens: torch.Tensor
) -> Quality:
    """For the original and the quantised model, from what their last blocks gave for `tokens`."""
    sums = torch.zeros(4, dtype=torch.float64)
    count = len(tokens) - 1
    for rows in torch.arange(count).split(_ROWS_AT_ONCE):
        original, ours = (
            model.logits(states[rows], torch.empty(len(rows), model.vocab_size)).log_softmax(1)
            for model, states in zip(models, hidden, strict=True)
        )
        following = tokens[rows + 1, None].long()
        losses = [-scores.gather(1, following).sum() for scores in (original, ours)]
        agreeing = (original.argmax(1) == ours.argmax(1)).sum()
        sums += torch.stack([*losses, (original.exp() * (original - ours)).sum(), agreeing])
    means = sums / count
    if not math.isfinite(means.sum()):
        raise ValueError("the model gives NaN or infinity on the evaluation text")
    return Quality(len(tokens), *means[:2].exp().tolist(), *means[2:].tolist())
