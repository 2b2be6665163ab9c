"""Definitions in float64 and plain torch, and the helpers that compare with them."""

import pytest
import torch
import torch.nn.functional as F

ACTIVATIONS = {
    "none": lambda x: x,
    "relu": F.relu,
    "silu": F.silu,
    "gelu": F.gelu,
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
}


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def floats(dtype, *shape, scale=1.0):
    return (torch.randn(shape) * scale).to(dtype)


def codes(*shape, bits=8):
    return torch.randint(-(2 ** (bits - 1)), 2 ** (bits - 1), shape, dtype=torch.int8)


def scales(*shape, unit=0.01):
    return (torch.rand(shape) + 0.5) * unit


def rounded(x, bits=8):
    return x.round().clamp(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)


def dynamic(x, bits=8, groups=1):
    """(codes, scales [..., groups])."""
    x = x.double().unflatten(-1, (groups, -1))
    scale = x.abs().amax(-1, keepdim=True) / (2 ** (bits - 1) - 1)
    return rounded((x / scale).nan_to_num(0), bits).flatten(-2), scale[..., 0]


def pack(x, dim=-1):
    low, high = x.long().movedim(dim, -1).unflatten(-1, (-1, 2)).unbind(-1)
    return (low % 16 + high % 16 * 16).to(torch.uint8).view(torch.int8).movedim(-1, dim).contiguous()


def unpack(x, dim=-1):
    byte = x.long().movedim(dim, -1) % 256
    return ((torch.stack([byte % 16, byte // 16], -1).flatten(-2) + 8) % 16 - 8).movedim(-1, dim)


def coded_experts(kind, experts, rows, depth):
    """(b, b_scale, quant_flag, the values that they stand for)."""
    if kind == "int8":
        b, scale = codes(experts, rows, depth), scales(experts, rows, unit=0.002)
        return b, scale, None, b.double() * scale[..., None]
    groups, scale = depth // 32, scales(depth // 32, experts, rows, unit=0.02)
    flags = [8 if kind == "mixed" and i % 3 == 1 else 4 for i in range(experts * groups)]
    blocks = [[codes(rows, 32, bits=flags[e * groups + g]) for g in range(groups)] for e in range(experts)]
    values = torch.stack(
        [torch.cat([x.double() * scale[g, e, :, None] for g, x in enumerate(row)], 1) for e, row in enumerate(blocks)]
    )
    packed = [
        torch.cat([pack(x) if flags[e * groups + g] == 4 else x for g, x in enumerate(row)], 1)
        for e, row in enumerate(blocks)
    ]
    if kind == "int4":
        return torch.stack(packed), scale, None, values
    return torch.cat([x.flatten() for x in packed]), scale, flags, values


def linear(x, weight, bias=None):
    return x.double() @ weight.double().mT + (0 if bias is None else bias.double())


def layer_norm(x, weight, bias, eps, centered=True):
    x = x.double() - (x.double().mean(-1, keepdim=True) if centered else 0)
    return x / (x.square().mean(-1, keepdim=True) + eps).sqrt() * weight.double() + bias.double()


def gated(x, act):
    first, second = x.chunk(2, -1)
    return act(first) * second


def assert_close(actual, expected, dtype, roundings=1):
    """Each rounding to `dtype` may cost an ulp of the largest value; float32 sums cost a little more than that."""
    assert actual.dtype == dtype
    finite = expected[expected.isfinite()]
    largest = float(finite.abs().max()) if finite.numel() else 0.0
    atol = roundings * max(torch.finfo(dtype).eps, 4e-6) * largest
    torch.testing.assert_close(actual.double(), expected.double(), rtol=0, atol=atol)


def assert_codes(actual, expected):
    """A value that lies next to a half may round the other way."""
    assert actual.shape == expected.shape
    difference = (actual.double() - expected.double()).abs()
    assert (difference <= 1).all()
    assert difference.sum() <= 1 + 0.01 * difference.numel()


def assert_refused(function, arguments, name, **changes):
    """The error names the argument, and no tensor has changed."""
    arguments = arguments | changes
    before = {key: x.clone() for key, x in arguments.items() if isinstance(x, torch.Tensor)}
    with pytest.raises((TypeError, ValueError), match=rf"\b{name}\b"):
        function(**arguments)
    for key, x in before.items():
        torch.testing.assert_close(arguments[key], x, rtol=0, atol=0, equal_nan=True)
