"""`add`, `mul`, `cast` and `gather` compute what PyTorch does."""

import itertools

import pytest
import torch

from tokenmill import ops, runtime

from .cases import BF16, DTYPES, F32


def floats(*shape, dtype=F32, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


@pytest.mark.parametrize(("operator", "plain"), [(ops.add, torch.add), (ops.mul, torch.mul)])
def test_any_mix_of_dtypes_is_rounded_once(operator, plain):
    for first, second, third in itertools.product(DTYPES, repeat=3):
        x, y = floats(2, 3, 50, dtype=first), floats(3, 50, dtype=second, seed=1)
        exact = plain(x.float(), y.float())
        with ops.use_reference():
            assert torch.equal(operator(x, y), exact.to(first))
            assert torch.equal(operator(x, y, out=torch.empty_like(x, dtype=third)), exact.to(third))


@pytest.mark.parametrize(("operator", "plain"), [(ops.add, torch.add), (ops.mul, torch.mul)])
def test_out_may_be_either_operand_or_a_view_of_it(operator, plain):
    for which, viewed, _ in itertools.product((0, 1), (False, True), range(4)):  # repeated calls take the shortcut
        operands = floats(5, 33), floats(5, 33, seed=1)
        expected = plain(*operands)
        out = operands[which][:] if viewed else operands[which]
        assert operator(*operands, out=out) is out
        assert torch.equal(out, expected)


@pytest.mark.parametrize("shape", [(1,), (1, 1), (33,), (5, 1)])
def test_mul_broadcasts(shape):
    x, y = floats(5, 33), floats(*shape, seed=1)
    assert torch.equal(ops.mul(x, y), x * y)


@pytest.mark.parametrize("shape", [(6,), (6, 5), (6, 2, 5), (6, 3, 2, 5)])
def test_gather_is_indexing(shape):
    x, indices = floats(*shape), torch.tensor([5, 0, 5, 2])
    assert torch.equal(ops.gather(x, indices), x[indices])
    with ops.use_reference():
        assert torch.equal(ops.gather(x, indices, dtype=BF16), x[indices].to(BF16))
        assert torch.equal(ops.gather((9 * x).int(), indices), (9 * x).int()[indices])


def test_a_recorded_step_has_one_launch_for_each():
    x, scale, indices = floats(4, 3, 33), torch.full((1,), 3.0), torch.tensor([2, 0])
    with runtime.record() as recording:
        picked = ops.gather(x, indices)
        ops.add(picked, ops.mul(picked, scale), out=picked)
        result = ops.cast(picked.transpose(0, 1))
    x.mul_(2)
    indices[0] = 3
    recording.replay()
    assert recording.kernels.total() == 4
    assert result.is_contiguous()
    assert torch.equal(result, (x[indices] + x[indices] * 3).transpose(0, 1))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: ops.add(x, x[:, :1]), "y must have x's last dimension of 8"),
        (lambda x: ops.add(x[0], x), "y must have at least one dimension and no more than x"),
        (lambda x: ops.mul(x, x[:3]), r"y must broadcast to \[4, 8\]"),
        (lambda x: ops.add(x, x[0], out=x), "out overlaps y"),
        (lambda x: ops.mul(x, x[:, :1], out=x), "out overlaps y"),
        (lambda x: ops.cast(x[None, None, None]), "x must have 1 to 4 dimensions"),
        (lambda x: ops.gather(x, torch.tensor([4])), "indices must be between 0 and 3"),
        (lambda x: ops.gather(x, torch.tensor([-1])), "indices must be between 0 and 3"),
    ],
)
def test_refusals(call, message):
    x = floats(4, 8)
    with pytest.raises(ValueError, match=message):
        call(x)
    assert torch.equal(x, floats(4, 8))
