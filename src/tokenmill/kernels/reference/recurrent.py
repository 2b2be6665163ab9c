"""The operators of recurrent layers, a sequence at a time."""

import itertools
from collections.abc import Iterator, Sequence

import torch

from .activation import activated
from .precision import upcast


def _sequences(
    x: torch.Tensor,
    starts: torch.Tensor | None,
    slots: torch.Tensor | None,
    fresh: torch.Tensor | None,
    state: torch.Tensor | None,
    shape: Sequence[int],
) -> Iterator[tuple[int | slice, int, torch.Tensor]]:
    """Yields, for each sequence, the index of its tokens, its slot, and the state that it starts from."""
    spans: Sequence[int | slice] = range(len(x))
    if starts is not None:
        spans = [slice(start, stop) for start, stop in itertools.pairwise(starts.tolist())]
    for sequence, tokens in enumerate(spans):
        slot = sequence if slots is None else int(slots[sequence])
        is_fresh = fresh is not None and bool(fresh[sequence])
        yield tokens, slot, upcast(x.new_zeros(shape) if state is None or is_fresh else state[slot])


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
        inputs = torch.cat([history, upcast(x[tokens])])
        length = len(x[tokens])
        y = torch.stack([inputs[tap : tap + length] * upcast(weight[:, tap]) for tap in range(taps)]).sum(0)
        y = y if bias is None else y + upcast(bias)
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
    """Runs the gated delta rule, whose `decay` is a logarithm, or without `beta` gated linear attention."""
    heads, columns = v.shape[-2:]
    key_heads = torch.arange(heads, device=v.device) // repeats % k.shape[-2]
    q, k = (upcast(x)[..., key_heads, :] for x in (q, k))
    if eps is not None:
        q, k = (x * torch.rsqrt(x.square().sum(-1, keepdim=True) + eps) for x in (q, k))
    decay = upcast(decay if decay.ndim == v.ndim else decay[..., None])
    decay = decay if beta is None else decay.exp()
    for tokens, slot, recurrent_state in _sequences(v, starts, slots, fresh, state, (heads, k.shape[-1], columns)):
        for t, written in enumerate(upcast(v[tokens])):
            query = q[tokens][t, :, :, None]
            key = k[tokens][t, :, :, None]
            recurrent_state = decay[tokens][t, :, :, None] * recurrent_state
            if beta is not None:
                written = upcast(beta[tokens][t, :, None]) * (written - (key * recurrent_state).sum(1))
            recurrent_state = recurrent_state + key * written[:, None]
            out[tokens][t] = scale * (query * recurrent_state).sum(1)
        if state_out is not None:
            state_out[slot] = recurrent_state


def selective_scan(
    x: torch.Tensor,
    dt: torch.Tensor,
    a: torch.Tensor,
    b: torch.Tensor,
    c: torch.Tensor,
    skip: torch.Tensor | None,
    gate: torch.Tensor | None,
    dt_bias: torch.Tensor | None,
    dt_min: float,
    dt_max: float,
    starts: torch.Tensor | None,
    slots: torch.Tensor | None,
    fresh: torch.Tensor | None,
    state: torch.Tensor | None,
    state_out: torch.Tensor | None,
    out: torch.Tensor,
) -> None:
    """Runs Mamba2's scan as the gated linear attention that it is."""
    x = upcast(x)
    step = activated(upcast(dt) if dt_bias is None else upcast(dt) + upcast(dt_bias), "softplus").clamp(dt_min, dt_max)
    y = torch.empty_like(x)
    repeats = x.shape[-2] // b.shape[-2]
    carry = starts, slots, fresh, state, state_out
    gated_recurrence(c, b, step[..., None] * x, (step * upcast(a)).exp(), None, 1.0, None, repeats, True, *carry, y)
    y = y if skip is None else y + upcast(skip)[:, None] * x
    out.copy_(y if gate is None else y * activated(upcast(gate), "silu"))
