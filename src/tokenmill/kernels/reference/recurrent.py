"""The operators of recurrent layers, a sequence at a time."""

import itertools
from collections.abc import Iterator, Sequence

import torch

from .activation import activated
from .precision import wide


def _sequences(
    x: torch.Tensor,
    starts: torch.Tensor | None,
    slots: torch.Tensor | None,
    fresh: torch.Tensor | None,
    state: torch.Tensor | None,
    shape: Sequence[int],
) -> Iterator[tuple[int | slice, int, torch.Tensor]]:
    """For each sequence: the index of its tokens, its slot, and the state that it starts from."""
    spans: Sequence[int | slice] = range(len(x))
    if starts is not None:
        spans = [slice(start, stop) for start, stop in itertools.pairwise(starts.tolist())]
    for sequence, tokens in enumerate(spans):
        slot = sequence if slots is None else int(slots[sequence])
        is_fresh = fresh is not None and bool(fresh[sequence])
        yield tokens, slot, wide(x.new_zeros(shape) if state is None or is_fresh else state[slot])


def causal_conv(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    activation: str | None,
    starts: torch.Tensor | None,
    slots: torch.Tensor | None,
    fresh: torch.Tensor | None,
    state: torch.Tensor | None,
    state_out: torch.Tensor | None,
    out: torch.Tensor,
) -> None:
    channels, taps = weight.shape
    for tokens, slot, history in _sequences(x, starts, slots, fresh, state, (taps - 1, channels)):
        inputs = torch.cat([history, wide(x[tokens])])
        length = len(x[tokens])
        y = torch.stack([inputs[tap : tap + length] * wide(weight[:, tap]) for tap in range(taps)]).sum(0)
        y = y if bias is None else y + wide(bias)
        out[tokens] = activated(y, activation)
        if state_out is not None:
            state_out[slot] = inputs[length:]


def gated_recurrence(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    decay: torch.Tensor,
    beta: torch.Tensor | None,
    scale: float,
    eps: float | None,
    repeats: int,
    stepwise: bool,
    starts: torch.Tensor | None,
    slots: torch.Tensor | None,
    fresh: torch.Tensor | None,
    state: torch.Tensor | None,
    state_out: torch.Tensor | None,
    out: torch.Tensor,
) -> None:
    """With `beta` the delta rule, whose `decay` is a logarithm; without, linear attention. Always stepwise."""
    heads, columns = v.shape[-2:]
    key_heads = torch.arange(heads, device=v.device) // repeats % k.shape[-2]
    q, k = (wide(x)[..., key_heads, :] for x in (q, k))
    if eps is not None:
        q, k = (x * torch.rsqrt(x.square().sum(-1, keepdim=True) + eps) for x in (q, k))
    decay = wide(decay if decay.ndim == v.ndim else decay[..., None])
    decay = decay if beta is None else decay.exp()
    for tokens, slot, memory in _sequences(v, starts, slots, fresh, state, (heads, k.shape[-1], columns)):
        for t, written in enumerate(wide(v[tokens])):
            query = q[tokens][t, :, :, None]
            key = k[tokens][t, :, :, None]
            memory = decay[tokens][t, :, :, None] * memory
            if beta is not None:
                written = wide(beta[tokens][t, :, None]) * (written - (key * memory).sum(1))
            memory = memory + key * written[:, None]
            out[tokens][t] = scale * (query * memory).sum(1)
        if state_out is not None:
            state_out[slot] = memory
