"""How far a quantised model's predictions are from the original's."""

import math
from typing import NamedTuple

import torch

from ..models import Decoder

_CHUNK_ROWS = 64  # of logits


class Quality(NamedTuple):
    tokens: int
    original_perplexity: float
    perplexity: float
    divergence: float  # Kullback-Leibler, in nats for each token
    agreement: float  # the share of positions with the same best token


def compare(
    models: tuple[Decoder, Decoder], hidden: tuple[torch.Tensor, torch.Tensor], tokens: torch.Tensor
) -> Quality:
    """Compares the original and the quantised model, from the hidden states that they gave for `tokens`."""
    sums = torch.zeros(4, dtype=torch.float64)
    count = len(tokens) - 1
    for rows in torch.arange(count).split(_CHUNK_ROWS):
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
    original_perplexity, perplexity = means[:2].exp().tolist()
    divergence, agreement = means[2:].tolist()
    return Quality(
        tokens=len(tokens),
        original_perplexity=original_perplexity,
        perplexity=perplexity,
        divergence=divergence,
        agreement=agreement,
    )
