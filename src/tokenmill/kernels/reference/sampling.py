"""Sampling with penalties, temperature, top-k, top-p and min-p, by sorting, and log-probabilities."""

import torch

from .precision import upcast

_BITS = (1 << 64) - 1


def uniform(seed: int, position: int) -> float:
    """Returns the draw in [0, 1) of a seed at a position, from a SplitMix64 stream that starts at the mixed seed."""

    def mix(x: int) -> int:
        x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 & _BITS
        x = (x ^ x >> 27) * 0x94D049BB133111EB & _BITS
        return x ^ x >> 31

    return (mix(mix(seed & _BITS) + (position + 1) * 0x9E3779B97F4A7C15 & _BITS) >> 11) / 2**53


def _sanitized(logits: torch.Tensor) -> torch.Tensor:
    return logits.nan_to_num(-torch.inf, neginf=-torch.inf)


def sample(
    logits: torch.Tensor,
    temperature: torch.Tensor,
    top_k: torch.Tensor | None,
    top_p: torch.Tensor | None,
    min_p: torch.Tensor | None,
    seeds: torch.Tensor,
    positions: torch.Tensor,
    history: torch.Tensor | None,
    prompt_lengths: torch.Tensor | None,
    lengths: torch.Tensor | None,
    repetition: torch.Tensor | None,
    presence: torch.Tensor | None,
    frequency: torch.Tensor | None,
    out: torch.Tensor,
) -> None:
    vocab_size = logits.shape[1]
    for row, z in enumerate(_sanitized(logits.float())):
        if history is not None and prompt_lengths is not None and lengths is not None:
            tokens = history[row, : lengths[row]]
            generated = tokens[prompt_lengths[row] :].bincount(minlength=vocab_size)
            if repetition is not None:
                repeated = torch.where(z > 0, z / repetition[row], z * repetition[row])
                z = torch.where(tokens.bincount(minlength=vocab_size) > 0, repeated, z)
            if frequency is not None:
                z = z - frequency[row] * generated
            if presence is not None:
                z = z - presence[row] * (generated > 0)
            z = _sanitized(z)
        if temperature[row] == 0 or z.max() == -torch.inf:
            out[row] = z.argmax()
            continue
        ranked, ids = upcast(z).sort(descending=True, stable=True)
        weights = ((ranked - ranked[0]) / temperature[row]).exp()
        if top_k is not None and top_k[row] > 0:
            weights[top_k[row] :] = 0
        if top_p is not None and top_p[row] < 1:
            weights[1:][weights.cumsum(0)[:-1] >= top_p[row] * weights.sum()] = 0
        if min_p is not None:
            weights[weights < min_p[row]] = 0
        running = weights[ids.argsort()].cumsum(0)
        out[row] = (running <= uniform(int(seeds[row]), int(positions[row])) * running[-1]).sum()


def token_logprobs(logits: torch.Tensor, tokens: torch.Tensor, out: torch.Tensor) -> None:
    out.copy_(upcast(logits).log_softmax(-1).gather(1, tokens.long()[:, None])[:, 0])
