"""The operators of recurrent layers, which carry a state from one call to the next."""

from typing import Any, Literal

import torch

from ._activation import ACTIVATION_NAMES
from ._checks import (
    FLOAT32,
    FLOATS,
    INDICES,
    check,
    check_apart,
    check_choice,
    check_range,
    check_starts,
    check_writable,
    number,
    optional,
    output,
    readable,
    unit_stride,
)
from ._dispatch import operator
from ._shortcut import shortcut

_FLAGS = (torch.bool, *INDICES)
_NO_LIMIT = torch.finfo(torch.float32).max


def _check_indices(
    starts: torch.Tensor | None,
    slots: torch.Tensor | None,
    state: torch.Tensor | None,
    state_out: torch.Tensor | None,
    out: torch.Tensor,
) -> None:
    if starts is not None:
        check_starts("starts", starts, out.shape[0])
    pool = state_out if state is None else state
    if slots is not None and pool is not None and (chosen := slots.tolist()):
        check_range("slots", slots, 0, pool.shape[0] - 1)
        if len(set(chosen)) < len(chosen):
            raise ValueError("slots must not give two sequences the same slot")


_causal_conv = operator("causal_conv", mutates=["state_out", "out"], check_values=_check_indices)
_gated_recurrence = operator("gated_recurrence", mutates=["state_out", "out"], check_values=_check_indices)
_selective_scan = operator("selective_scan", mutates=["state_out", "out"], check_values=_check_indices)


def _check_tokens(name: str, x: Any, starts: Any, *dimensions: str) -> None:
    """Checks for floats whose last `dimensions` are not empty, batched or, with `starts`, packed."""
    check(name, x, FLOATS)
    shape = x.shape
    lead = ("sequences", "length") if starts is None else ("tokens",)
    if len(shape) != len(lead) + len(dimensions):
        layout = f"[{', '.join(lead + dimensions)}] {'without' if starts is None else 'with'} starts"
        raise ValueError(f"{name} must have shape {layout}, not {list(shape)}")
    if shape[-1] == 0 or shape[len(lead)] == 0:
        raise ValueError(f"{name} may be empty only in its {' or '.join(lead)}, but its shape is {list(shape)}")


def _carry(
    inputs: dict[str, Any],
    like: str,
    state_shape: tuple[int, ...],
    starts: torch.Tensor | None,
    slots: torch.Tensor | None,
    fresh: torch.Tensor | None,
    state: torch.Tensor | None,
    state_out: torch.Tensor | None,
    out: torch.Tensor | None,
) -> tuple[Any, ...]:
    """Checks the arguments that all these operators share, and returns them as their backends take them.

    `inputs` holds the operator's own tensors by name. The result is `like` one of them, and may replace it.
    """
    shape = inputs[like].shape
    device = inputs[like].device
    starts = optional("starts", starts, INDICES, (None,), device)
    sequences = shape[0] if starts is None else starts.shape[0] - 1
    if sequences < 0:
        raise ValueError("starts must have one more entry than there are sequences, but it is empty")
    slots = optional("slots", slots, INDICES, (sequences,), device)
    fresh = optional("fresh", fresh, _FLAGS, (sequences,), device)
    if slots is not None and state is None and state_out is None:
        raise ValueError("slots needs a pool to address: pass state or state_out")
    pool_shape = (sequences if slots is None else None, *state_shape)
    if state is not None:
        check("state", state, FLOAT32, pool_shape, device)
    if state_out is not None:
        if state_out is not state:
            check("state_out", state_out, FLOAT32, pool_shape if state is None else state.shape, device)
            check_apart("state_out", state_out, or_same=True, state=state)
        check_writable("state_out", state_out, any_strides=True)
        check_apart("state_out", state_out, **inputs, starts=starts, slots=slots, fresh=fresh)
    result = output("out", out, shape, inputs[like].dtype, device)
    if out is not None:
        others = dict(inputs)
        check_apart("out", out, or_same=True, **{like: others.pop(like)})
        check_apart("out", out, **others, starts=starts, slots=slots, fresh=fresh, state=state, state_out=state_out)
    return starts, slots, fresh, state, state_out, result


@shortcut
def causal_conv(
    x: torch.Tensor,
    weight: torch.Tensor,
    *,
    bias: torch.Tensor | None = None,
    activation: str | None = None,
    starts: torch.Tensor | None = None,
    state: torch.Tensor | None = None,
    state_out: torch.Tensor | None = None,
    slots: torch.Tensor | None = None,
    fresh: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """Depthwise causal convolution: activation(bias + sum over j of weight[:, j] * x[t - (taps - 1) + j]).

    x: [sequences, length, channels], or with `starts` [tokens, channels].
    weight: [channels, taps]. bias: [channels]. activation: as in `activate`.
    starts: [sequences + 1]. Sequence b owns tokens `starts[b]` to `starts[b + 1]`, which may be none.
    state: float32 [sequences, taps - 1, channels], with any strides: the inputs before the first token, oldest first.
        By default zeros. It is only read.
    state_out: like `state`; receives the state after the last token. Pass `state` itself to update that in place.
    slots: [sequences], all different. The states are then pools of any one length, and sequence b has row `slots[b]`.
    fresh: bool or integer [sequences]. Where it is set, the sequence starts from zeros, whatever `state` holds.

    Returns `out`, which may be `x`, or a new tensor like x. A sequence has the same bits at once or in any pieces.
    """
    _check_tokens("x", x, starts, "channels")
    x = unit_stride(x)
    channels = x.shape[-1]
    device = x.device
    check("weight", weight, FLOATS, (channels, None), device)
    taps = weight.shape[1]
    if taps == 0:
        raise ValueError(f"weight must have at least one tap, but its shape is {list(weight.shape)}")
    bias = optional("bias", bias, FLOATS, (channels,), device)
    check_choice("activation", activation, ACTIVATION_NAMES)
    inputs = {"x": x, "weight": weight, "bias": bias}
    carried = _carry(inputs, "x", (taps - 1, channels), starts, slots, fresh, state, state_out, out)
    _causal_conv(x, weight, bias, activation, *carried)
    return carried[-1]  # type: ignore[no-any-return]


def _recur(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    gates: dict[str, torch.Tensor],
    scale: float | None,
    eps: float | None,
    head_order: str,
    stepwise: bool,
    starts: torch.Tensor | None,
    *carry: Any,
) -> torch.Tensor:
    """Checks and launches either recurrence. `gates` holds the decay by its argument's name, and then any beta."""
    _check_tokens("q", q, starts, "key heads", "size")
    _check_tokens("v", v, starts, "heads", "value size")
    *lead, key_heads, head_dim = q.shape
    heads, v_head_dim = v.shape[-2:]
    device = q.device
    q = unit_stride(q)
    k = readable("k", k, FLOATS, q.shape, device)
    v = readable("v", v, FLOATS, (*lead, heads, v_head_dim), device)
    if heads % key_heads:
        raise ValueError(f"v has {heads} heads, which is no multiple of the {key_heads} in q and k")
    name, decay = next(iter(gates.items()))
    if isinstance(decay, torch.Tensor) and decay.ndim == len(lead) + 2:
        decay = readable(name, decay, FLOATS, (*lead, heads, 1 if decay.shape[-1] == 1 else head_dim), device)
    else:
        check(name, decay, FLOATS, (*lead, heads), device)
    if "beta" in gates:
        check("beta", gates["beta"], FLOATS, (*lead, heads), device)
    scale = head_dim**-0.5 if scale is None else number("scale", scale)
    check_choice("head_order", head_order, ("grouped", "tiled"))
    repeats = heads // key_heads if head_order == "grouped" else 1
    carried = _carry({"q": q, "k": k, "v": v, **gates}, "v", (heads, head_dim, v_head_dim), starts, *carry)
    _gated_recurrence(q, k, v, decay, gates.get("beta"), scale, eps, repeats, bool(stepwise), *carried)
    return carried[-1]  # type: ignore[no-any-return]


@shortcut
def gated_linear_attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    decay: torch.Tensor,
    *,
    scale: float | None = None,
    head_order: Literal["grouped", "tiled"] = "grouped",
    stepwise: bool = False,
    starts: torch.Tensor | None = None,
    state: torch.Tensor | None = None,
    state_out: torch.Tensor | None = None,
    slots: torch.Tensor | None = None,
    fresh: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """For each token and head: S = decay[:, None] * S + outer(k, v), and out = scale * q @ S.

    decay: [..., heads] or [..., heads, head_dim]; the factor itself, not its logarithm.

    The other arguments and the result are those of `gated_delta_rule`: only `state_out` and `out` are written.
    """
    gates = {"decay": decay}
    return _recur(q, k, v, gates, scale, None, head_order, stepwise, starts, slots, fresh, state, state_out, out)


@shortcut
def gated_delta_rule(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    log_decay: torch.Tensor,
    beta: torch.Tensor,
    *,
    scale: float | None = None,
    l2_norm_eps: float | None = None,
    head_order: Literal["grouped", "tiled"] = "grouped",
    stepwise: bool = False,
    starts: torch.Tensor | None = None,
    state: torch.Tensor | None = None,
    state_out: torch.Tensor | None = None,
    slots: torch.Tensor | None = None,
    fresh: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """For each token and head: S *= exp(log_decay)[:, None], S += outer(k, beta * (v - k @ S)), out = scale * q @ S.

    Below, ... is [sequences, length], or with `starts` [tokens].

    q, k: [..., key heads, head_dim]. v: [..., heads, v_head_dim]. beta: [..., heads].
    log_decay: [..., heads], [..., heads, 1] or, for each key channel, [..., heads, head_dim]. It may be -inf.
    scale: by default 1 / sqrt(head_dim).
    l2_norm_eps: if given, q and k are first divided by sqrt(their sum of squares + l2_norm_eps).
    head_order: head h reads key head `h // (heads / key heads)` if "grouped", and `h % key heads` if "tiled".
    stepwise: gives a sequence the same bits at once or in any pieces. Otherwise all but short sequences go in chunks,
        which is faster and differs by rounding. Neither depends on the threads or the other sequences.
    starts: [sequences + 1]. Sequence b owns tokens `starts[b]` to `starts[b + 1]`, which may be none.
    state: float32 [sequences, heads, head_dim, v_head_dim]: S before the first token, by default zeros. It is only
        read. Any strides work, and contiguous rows are fastest.
    state_out: like `state`; receives S after the last token. Pass `state` itself to update that in place.
    slots: [sequences], all different. The states are then pools of any one length, and sequence b has row `slots[b]`.
    fresh: bool or integer [sequences]. Where it is set, the sequence starts from zeros, whatever `state` holds.

    Returns `out`, which may be `v`, or a new tensor like v.
    """
    eps = None if l2_norm_eps is None else number("l2_norm_eps", l2_norm_eps, 0, strictly=True)
    gates = {"log_decay": log_decay, "beta": beta}
    return _recur(q, k, v, gates, scale, eps, head_order, stepwise, starts, slots, fresh, state, state_out, out)


@shortcut
def selective_scan(
    x: torch.Tensor,
    dt: torch.Tensor,
    a: torch.Tensor,
    b: torch.Tensor,
    c: torch.Tensor,
    *,
    skip: torch.Tensor | None = None,
    gate: torch.Tensor | None = None,
    dt_bias: torch.Tensor | None = None,
    dt_min: float = 0.0,
    dt_max: float | None = None,
    starts: torch.Tensor | None = None,
    state: torch.Tensor | None = None,
    state_out: torch.Tensor | None = None,
    slots: torch.Tensor | None = None,
    fresh: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """The selective state space scan of Mamba2 (Dao and Gu, 2024). For each token and head it computes:

        step = clamp(softplus(dt + dt_bias), dt_min, dt_max)
        S = exp(step * a) * S + outer(b, step * x)
        out = (c @ S + skip * x) * silu(gate)

    Below, ... is [sequences, length], or with `starts` [tokens].

    x, gate: [..., heads, head_dim]. dt: [..., heads]. a, skip, dt_bias: [heads]; `a` is negative.
    b, c: [..., groups, state_size]. Head h reads group `h // (heads / groups)`.
    state: float32 [sequences, heads, state_size, head_dim]. It and the other arguments are as in `gated_delta_rule`.

    Returns `out`, which may be `x`, or a new tensor like x. A sequence has the same bits at once or in any pieces.
    """
    _check_tokens("x", x, starts, "heads", "head_dim")
    _check_tokens("b", b, starts, "groups", "state_size")
    *lead, heads, head_dim = x.shape
    groups, state_size = b.shape[-2:]
    device = x.device
    x = unit_stride(x)
    b = readable("b", b, FLOATS, (*lead, groups, state_size), device)
    if heads % groups:
        raise ValueError(f"x has {heads} heads, which is no multiple of the {groups} groups in b and c")
    check("dt", dt, FLOATS, (*lead, heads), device)
    inputs = {
        "x": x,
        "dt": dt,
        "a": readable("a", a, FLOATS, (heads,), device),
        "b": b,
        "c": readable("c", c, FLOATS, b.shape, device),
        "skip": optional("skip", skip, FLOATS, (heads,), device),
        "gate": optional("gate", gate, FLOATS, x.shape, device),
        "dt_bias": optional("dt_bias", dt_bias, FLOATS, (heads,), device),
    }
    dt_min = number("dt_min", dt_min, 0)
    dt_max = _NO_LIMIT if dt_max is None else number("dt_max", dt_max, dt_min)
    carried = _carry(inputs, "x", (heads, state_size, head_dim), starts, slots, fresh, state, state_out, out)
    _selective_scan(*inputs.values(), dt_min, dt_max, *carried)
    return carried[-1]  # type: ignore[no-any-return]
