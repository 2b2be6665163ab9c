"""Builders of calls to the recurrent operators, for the table of cases. `g` is its `Draw`."""

import itertools
from functools import partial

import torch

from .draw import Case


def _sequences(g, state_shape, carry, many):
    """(the leading dimensions of the tokens, the arguments that describe sequences and states)

    `carry` is "pool" for packed sequences that are updated in their slots, "copy" for a batch whose state is left
    alone, or None for a batch without states.
    """

    def states(make, count):
        *outer, rows, columns = state_shape
        if g.index % 4 == 3:
            return make(torch.float32, count, *outer, columns, rows).mT
        return make(torch.float32, count, *outer, rows, columns)

    if carry != "pool":
        count, length = g.randint(1, 3), g.rows(many)
        return (count, length), {"state": states(g.floats, count), "state_out": states(g.out, count)} if carry else {}
    lengths = [g.rows(many)] + [g.choice([0, 1, 1, 3, 9, 33]) for _ in range(g.index % 5)]
    pool = states(g.out, len(lengths) + 2)
    return (sum(lengths),), {
        "starts": torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32),
        "slots": torch.tensor(g.sample(range(len(pool)), len(lengths)), dtype=torch.int32),
        "fresh": g.normal(len(lengths)) > 0.5,
        "state": pool,
        "state_out": pool,
    }


def causal_conv(g, dtype, carry="pool", fused=True):
    channels, taps = 1100 if g.index == 4 else g.width(), 4 if g.index % 2 == 0 else g.choice([1, 2, 3, 4, 7])
    lead, call = _sequences(g, (taps - 1, channels), carry, many=301)
    weight = g.floats(dtype, taps, channels).T if g.index % 3 == 0 else g.floats(dtype, channels, taps)
    call |= {"x": g.floats(dtype, *lead, channels), "weight": weight, "out": g.out(dtype, *lead, channels)}
    return call | ({"bias": g.floats(dtype, channels), "activation": "silu"} if fused else {})


def _recurrence(g, dtype, carry):
    """(arguments, log-decays). Keys are about one long or shorter, which keeps the delta rule stable."""
    key_heads, size, columns = g.randint(1, 3), g.choice([1, 7, 16, 40, 128]), g.choice([1, 5, 32, 64, 72])
    heads = key_heads * g.randint(1, 3)
    lead, call = _sequences(g, (heads, size, columns), carry, many=150)
    call |= {name: g.floats(dtype, *lead, key_heads, size, scale=(size + 8) ** -0.5) for name in ("q", "k")}
    call |= {"v": g.floats(dtype, *lead, heads, columns), "out": g.out(dtype, *lead, heads, columns)}
    call |= {"scale": g.choice([None, 0.3]), "head_order": g.choice(["grouped", "tiled"]), "stepwise": g.index % 3 == 0}
    per_head = g.choice([(), (1,), (size,), (size,)])
    return call, g.floats(dtype, *lead, heads, *per_head, scale=g.choice([0.1, 1, 40])).abs_().neg_()


def gated_linear_attention(g, dtype, carry="pool"):
    call, log_decay = _recurrence(g, dtype, carry)
    return call | {"decay": log_decay.exp_()}


def gated_delta_rule(g, dtype, carry="pool", l2_norm_eps=1e-6):
    call, log_decay = _recurrence(g, dtype, carry)
    beta = g.floats(dtype, *call["v"].shape[:-1]).sigmoid_()
    return call | {"log_decay": log_decay, "beta": beta, "l2_norm_eps": l2_norm_eps}


def selective_scan(g, dtype, carry="pool", fused=True):
    groups, state_size, head_dim = g.randint(1, 3), g.choice([1, 7, 16, 40, 128]), g.choice([1, 5, 32, 64, 72])
    heads = groups * g.randint(1, 3)
    lead, call = _sequences(g, (heads, state_size, head_dim), carry, many=150)
    call |= {name: g.floats(dtype, *lead, groups, state_size, scale=(state_size + 8) ** -0.5) for name in ("b", "c")}
    call |= {"x": g.floats(dtype, *lead, heads, head_dim), "out": g.out(dtype, *lead, heads, head_dim)}
    call |= {"dt": g.floats(dtype, *lead, heads), "a": g.floats(dtype, heads, scale=g.choice([0.1, 40])).abs_().neg_()}
    if fused:
        call |= {"skip": g.floats(dtype, heads), "dt_bias": g.floats(dtype, heads), "dt_min": 0.3, "dt_max": 1.5}
        call["gate"] = g.floats(dtype, *lead, heads, head_dim)
    return call


def gated_norm_of_one_rank(g, dtype):
    rows, width = g.rows(), g.width()
    call = {"x": g.floats(dtype, rows, width), "weight": g.floats(dtype, width), "out": g.out(dtype, rows, width)}
    return call | {"mean_square": g.floats(torch.float32, rows, 3).abs_().add_(0.5)[:, 1:2]}


CASES = [
    Case("causal_conv", "bare", partial(causal_conv, carry=None, fused=False)),
    Case("causal_conv", "pool", causal_conv, True),
    Case("gated_linear_attention", "copy", partial(gated_linear_attention, carry="copy"), True),
    Case("gated_delta_rule", "bare", partial(gated_delta_rule, carry=None, l2_norm_eps=None)),
    Case("gated_delta_rule", "pool", gated_delta_rule, True),
    Case("selective_scan", "bare", partial(selective_scan, carry=None, fused=False)),
    Case("selective_scan", "pool", selective_scan, True),
    Case("rms_norm", "mean-square", gated_norm_of_one_rank),
]
