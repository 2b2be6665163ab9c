"""Layer norm, gated units and the Hadamard transform, against their definitions."""

import pytest
import torch
from torch.nn import functional

from tokenmill import ops


def test_layer_norm_keeps_its_precision_far_from_zero(backend):
    x, weight, shift = torch.randn(5, 77) + 100, torch.randn(77), torch.randn(77)
    expected = functional.layer_norm(x.double(), (77,), weight.double(), shift.double()).float()
    torch.testing.assert_close(ops.layer_norm(x, weight, shift), expected, atol=1e-4, rtol=0)


def test_a_gated_unit_may_overwrite_its_first_half(backend):
    x = torch.randn(2, 3, 70)
    first, second = x.chunk(2, -1)
    expected = functional.silu(first) * second
    ops.activate(first, "silu", times=second, out=first)
    torch.testing.assert_close(x[..., :35], expected)


@pytest.mark.parametrize("size", [1, 2, 64, 28, 36, 28 * 16, 36 * 2])
def test_hadamard_matrices_are_symmetric_and_orthogonal(backend, size):
    h = ops.hadamard(torch.eye(size), scale=1)
    assert (h.abs() == 1).all()
    assert torch.equal(h, h.T)
    assert torch.equal(h @ h, size * torch.eye(size))


def test_hadamard_is_paley_times_sylvester(backend):
    paley, sylvester = ops.hadamard(torch.eye(28), scale=1), torch.tensor([[1.0, 1], [1, -1]])
    assert paley[1, :14].tolist() == [1, 1, 1, -1, 1, 1, -1, -1, -1, -1, 1, 1, -1, 1]  # squares mod 13: 1 3 4 9 10 12
    assert torch.equal(ops.hadamard(torch.eye(112), scale=1), paley.kron(sylvester.kron(sylvester)))


@pytest.mark.parametrize(
    ("call", "name"),
    [
        (lambda x: ops.hadamard(x), "block"),
        (lambda x: ops.hadamard(x, block=16), "block"),
        (lambda x: ops.activate(x, "mish"), "activation"),
        (lambda x: ops.activate(x, "gelu", slope=2), "slope"),
        (lambda x: ops.activate(x[:, :12], "gelu", out=x[:, 6:18]), "out"),
        (lambda x: ops.layer_norm(x, quantize="static"), "smooth"),
        (lambda x: ops.layer_norm(x, smooth=x[0]), "smooth"),
    ],
)
def test_a_bad_argument_is_named(call, name):
    with pytest.raises(ValueError, match=name):
        call(torch.zeros(2, 24))
