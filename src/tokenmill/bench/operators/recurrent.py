"""Benchmarks of the causal convolution, of linear attention and of Mamba2's scan."""

from functools import partial

import torch
from torch.nn import functional

from ... import ops
from .problem import Benchmark, Problem, normal, size_of

_CHUNK = 64
_MAMBA_HEAD_DIM = 64
_MAMBA_STATE_SIZE = 128


def causal_conv(dtype: torch.dtype, sequences: int, length: int, channels: int) -> Problem:
    x = normal(dtype, sequences, length, channels)
    weight = normal(dtype, channels, 4)
    state = torch.randn(sequences, 3, channels)

    def plain() -> torch.Tensor:
        inputs = torch.cat([state.to(dtype), x], 1)
        total = inputs[:, :length] * weight[:, 0].contiguous()
        for tap in range(1, 4):
            total.addcmul_(inputs[:, tap : tap + length], weight[:, tap].contiguous())
        return functional.silu(total, inplace=True)

    return Problem(
        ours=lambda out: ops.causal_conv(x, weight, activation="silu", state=state, out=out),
        plain=plain,
        moved=2 * x.nbytes + state.nbytes,
    )


def _stepwise(
    state: torch.Tensor, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, g: torch.Tensor, beta: torch.Tensor | None
) -> torch.Tensor:
    """Runs the recurrence token by token. The state is [batch, dim, dim], and the others [batch, length, dim or 1]."""
    out = []
    for t in (slice(i, i + 1) for i in range(q.shape[1])):
        state.mul_(g[:, t].exp())
        state.baddbmm_(k[:, t].mT, v[:, t] if beta is None else beta[:, t] * (v[:, t] - k[:, t] @ state))
        out.append(q[:, t] @ state)
    return torch.cat(out, 1)


def _chunked(
    state: torch.Tensor, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, g: torch.Tensor, beta: torch.Tensor | None
) -> torch.Tensor:
    """Runs the recurrence in its chunkwise parallel form, on the same shapes as `_stepwise`."""
    out = []
    for t in (slice(i, i + _CHUNK) for i in range(0, q.shape[1], _CHUNK)):
        sums = g[:, t].cumsum(1)
        decays = (sums - sums.mT).clamp(max=0).exp().tril()
        updates = v[:, t]
        if beta is not None:
            wanted = beta[:, t] * (v[:, t] - sums.exp() * k[:, t] @ state)
            earlier = beta[:, t] * (k[:, t] @ k[:, t].mT) * decays
            updates = torch.linalg.solve_triangular(earlier, wanted, upper=False, unitriangular=True)
        out.append(torch.baddbmm(sums.exp() * q[:, t] @ state, q[:, t] @ k[:, t].mT * decays, updates))
        state.mul_(sums[:, -1:].exp()).baddbmm_((k[:, t] * (sums[:, -1:] - sums).exp()).mT, updates)
    return torch.cat(out, 1)


def recurrence(dtype: torch.dtype, sequences: int, length: int, heads: int, head_dim: int, delta: bool) -> Problem:
    shape = sequences, length, heads
    q, k, v = normal(dtype, 3, *shape, head_dim, scale=head_dim**-0.5)
    g = -torch.rand(shape) / 8
    beta = torch.rand(shape)
    state = normal(torch.float32, sequences, heads, head_dim, head_dim)
    decay = g.exp()

    def ours(out: torch.Tensor | None) -> torch.Tensor:
        if delta:
            return ops.gated_delta_rule(q, k, v, g, beta, scale=1, state=state, state_out=state, out=out)
        return ops.gated_linear_attention(q, k, v, decay, scale=1, state=state, state_out=state, out=out)

    def plain(own: torch.Tensor) -> object:
        a, b, c, d, e = (x.float().transpose(1, 2).flatten(0, 1) for x in (q, k, v, g[..., None], beta[..., None]))
        result = (_stepwise if length == 1 else _chunked)(own, a, b, c, d, e if delta else None)
        return result.unflatten(0, (sequences, heads)).transpose(1, 2).to(dtype)

    operations = (6 if delta else 4) * length * state.numel()
    return Problem(
        ours=ours,
        plain=partial(plain, state.flatten(0, 1).clone()),
        moved=size_of(q, k, v, v, state, state),
        operations=operations,
    )


def selective_scan(dtype: torch.dtype, sequences: int, length: int, heads: int, groups: int) -> Problem:
    x, gate = normal(dtype, 2, sequences, length, heads, _MAMBA_HEAD_DIM)
    b, c = normal(dtype, 2, sequences, length, groups, _MAMBA_STATE_SIZE, scale=_MAMBA_STATE_SIZE**-0.5)
    dt = normal(dtype, sequences, length, heads)
    a, skip = -torch.rand(2, heads) / 8
    state = normal(torch.float32, sequences, heads, _MAMBA_STATE_SIZE, _MAMBA_HEAD_DIM)

    def plain(own: torch.Tensor) -> object:
        step = functional.softplus(dt.float())[..., None]
        by_head = (part.float().repeat_interleave(heads // groups, 2) for part in (c, b))
        q, k, v, g = (part.transpose(1, 2).flatten(0, 1) for part in (*by_head, step * x, step * a[:, None]))
        y = (_stepwise if length == 1 else _chunked)(own, q, k, v, g, None).unflatten(0, (sequences, heads))
        return ((y.transpose(1, 2) + skip[:, None] * x) * functional.silu(gate.float())).to(dtype)

    return Problem(
        ours=lambda out: ops.selective_scan(
            x, dt, a, b, c, skip=skip, gate=gate, state=state, state_out=state, out=out
        ),
        plain=partial(plain, state.flatten(0, 1).clone()),
        moved=size_of(x, x, gate, b, c, state, state),
        operations=4 * length * state.numel(),
    )


_SHAPES = [(1, 1, 1, 32), (1, 1, 32, 128), (64, 1, 32, 128), (1, 2048, 32, 128)]
TABLE = [
    Benchmark(
        "causal_conv",
        causal_conv,
        "sequences length channels",
        [(1, 1, 128), (32, 1, 8192), (1, 8192, 8192)],
        fusion=True,
    ),
    Benchmark("gated_linear_attention", partial(recurrence, delta=False), "sequences length heads size", _SHAPES),
    Benchmark("gated_delta_rule", partial(recurrence, delta=True), "sequences length heads size", _SHAPES),
    Benchmark(
        "selective_scan",
        selective_scan,
        "sequences length heads groups",
        [(1, 1, 1, 1), (1, 1, 128, 8), (32, 1, 128, 8), (1, 512, 128, 8)],
        fusion=True,
    ),
]
