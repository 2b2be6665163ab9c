"""The Triton kernels on the table of cases that the CPU's kernels answer to."""

import pytest
import torch

from tokenmill import ops

from ..ops.cases import BF16, CASES, DTYPES, F16, F32, Draw
from ..ops.test_against_reference import assert_agree
from .stand_in import DEVICE, REAL, Copier, on_gpu

ATTENTION = ("attention", "paged_attention", "mla_attention")


def run_on_gpu(operator, call):
    there = Copier(DEVICE)
    with on_gpu():
        result = operator(**there(call))
    there.copy_back()
    return Copier(torch.device("cpu"))(result)


def assert_attention_agrees(call, wanted, dtype):
    """With 16-bit queries, the tensor cores take softmax weights and dequantised caches rounded to that type.

    Each errs by half a step at most, and the cases' values are about 1 in size and below 4.
    """
    step = torch.finfo(dtype).eps
    torch.testing.assert_close(call["out"], wanted["out"], rtol=step, atol=2 * step)
    torch.testing.assert_close(call["lse_out"], wanted["lse_out"], rtol=1e-5, atol=2 * step)


def check(case, dtype, seed):
    operator, fast, slow = getattr(ops, case.operator), Draw(seed), Draw(seed)
    call, wanted = case.build(fast, dtype), case.build(slow, dtype)
    actual = run_on_gpu(operator, call)
    with ops.use_reference():
        expected = operator(**wanted)
    assert fast.guards_are_intact()
    if case.operator in ATTENTION and dtype != F32:
        assert_attention_agrees(call, wanted, dtype)
    elif REAL and "w4afp8" in case.label:  # within a step, Hopper sums FP8 products in about 13 bits
        torch.testing.assert_close(actual, expected, rtol=torch.finfo(dtype).eps, atol=2**-8)
    else:
        assert_agree(actual, expected, rounded_input=case.operator.endswith("_norm"))
        assert_agree(fast.guarded, slow.guarded)


def _grid():
    """The interpreter is slow, and a GPU compiles for most new sizes, so only the exhaustive run takes all seeds."""
    for case in CASES:
        usual = {F32: (0, 3), BF16: (5,) * case.core, F16: (1,) * case.core}
        if REAL:
            usual = {F32: (0, 3), BF16: (2, 4)[: 1 + case.core], F16: (1,) * case.core}
        for dtype in DTYPES:
            name, others = f"{case}-{str(dtype)[6:]}", [seed for seed in range(6) if seed not in usual[dtype]]
            if usual[dtype]:
                yield pytest.param(case, dtype, usual[dtype], id=name)
            if dtype == F32 or case.core:
                yield pytest.param(case, dtype, others, id=f"{name}-more", marks=pytest.mark.exhaustive)


@pytest.mark.parametrize(("case", "dtype", "seeds"), list(_grid()))
def test_kernel_agrees_with_reference(case, dtype, seeds):
    for seed in seeds:
        try:
            check(case, dtype, seed)
        except AssertionError as error:
            error.add_note(f"seed {seed}")
            raise
