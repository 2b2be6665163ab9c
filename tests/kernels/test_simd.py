from typing import NamedTuple

import pytest
import torch

from tokenmill.kernels.cpu import simd
from tokenmill.kernels.cpu.jit import Kernel
from tokenmill.kernels.cpu.simd import Buffer, load_part, primitive, store_part

FP8 = torch.float8_e4m3fn
NARROW = [torch.float16, torch.bfloat16, FP8]


class _Map(NamedTuple):
    x: Buffer
    out: Buffer
    size: int
    function: str | None


@primitive
def _call(x, name):
    return getattr(simd, name)(x) if name else x


@Kernel
def _map(a, task, scratch):
    for i in range(0, a.size, 16):
        store_part(a.out + i, _call(load_part(a.x + i, 16, a.size - i), a.function), a.size - i)


def mapped(x, function=None, dtype=torch.float32):
    out = torch.empty(len(x), dtype=dtype)
    _map.launch(1, _Map(x, out, len(x), function))
    return out


def every_value(dtype):
    return torch.arange(256**dtype.itemsize).to({1: torch.uint8, 2: torch.int16}[dtype.itemsize]).view(dtype)


def assert_same_values(actual, expected):
    """The sign of zero counts; the bits of a NaN do not."""
    actual, expected = actual.float(), expected.float()
    numbers = ~expected.isnan()
    assert torch.equal(actual.isnan(), ~numbers)
    assert torch.equal(actual[numbers].view(torch.int32), expected[numbers].view(torch.int32))


@pytest.mark.parametrize("dtype", NARROW, ids=str)
def test_widening_every_value(lowering, dtype):
    assert_same_values(mapped(every_value(dtype)), every_value(dtype))


@pytest.mark.parametrize("dtype", [*NARROW, torch.int8], ids=str)
def test_narrowing_at_and_beside_every_value_and_tie(lowering, dtype):
    # Every sign, exponent and leading 11 bits of mantissa, which is all the values and ties, and their neighbours.
    bits = (torch.arange(1 << 20) << 12)[:, None] + torch.tensor([-1, 0, 1])
    x = bits.flatten().to(torch.int32).view(torch.float32)
    if dtype == torch.int8:
        expected = x.nan_to_num(-128).round().clamp(-128, 127)
        assert torch.equal(mapped(x, dtype=dtype), expected.to(dtype))
    else:
        assert_same_values(mapped(x, dtype=dtype), (x.clamp(-448, 448) if dtype == FP8 else x).to(dtype))


def _sweep(low, high):
    tiny = torch.logspace(-30, 0, 10**5)
    return torch.cat([torch.linspace(low, high, 10**6), tiny, -tiny])


@pytest.mark.parametrize(
    ("name", "x", "rtol", "atol"),
    [
        ("exp", _sweep(-80, 88), 3e-7, 0),
        ("log", torch.cat([torch.logspace(-37.9, 38.5, 10**6), torch.linspace(0.5, 2, 10**6)]), 3e-7, 0),
        ("tanh", _sweep(-12, 12), 1e-6, 0),
    ],
    ids=["exp", "log", "tanh"],
)
def test_accuracy(lowering, name, x, rtol, atol):
    torch.testing.assert_close(mapped(x, name).double(), getattr(torch, name)(x.double()), rtol=rtol, atol=atol)


@pytest.mark.parametrize(
    ("name", "pairs"),
    [
        ("exp", {0: 1, -80.01: 0, -torch.inf: 0}),
        ("log", {1: 0, 0: -torch.inf, -1: torch.nan}),
        ("tanh", {0: 0, 50: 1, torch.inf: 1, -torch.inf: -1}),
    ],
)
def test_special_values(lowering, name, pairs):
    x, expected = (torch.tensor([*side, torch.nan]) for side in (pairs, pairs.values()))
    assert_same_values(mapped(x, name), expected)


def test_normal_tail(lowering):
    x = torch.linspace(0, 9, 10**6)
    torch.testing.assert_close(mapped(x, "normal_tail").double(), torch.special.ndtr(-x.double()), rtol=0, atol=3e-7)


def test_exp_stops_growing(lowering):
    [top] = mapped(torch.tensor([88, 89, 1e30, torch.inf]), "exp").unique()
    assert top.isfinite()
