import inspect

import pytest
import torch

from tokenmill import ops, runtime

from ..kernels.lowerings import NATIVE, NEON_TILES, PORTABLE, WIDE_TILES
from .cases import BF16, CASES, DTYPES, F16, F32, Draw


def assert_agree(actual, expected, rounded_input=False):
    """Float32 sums are within 1e-5, and a narrow result is at most one more step away. Integers are equal."""
    if isinstance(actual, ops.PackedWeight):
        assert torch.equal(actual.data, expected.data)
        assert torch.equal(actual.scales, expected.scales)
    elif isinstance(actual, ops.PackedExperts):
        assert_agree(actual.stacked, expected.stacked)
    elif isinstance(actual, ops.QuantizedTensor):
        assert_agree([actual.codes, actual.scales], [expected.codes, expected.scales])
    elif isinstance(actual, ops.QuantizedRows):
        assert_agree(actual.data, expected.data, rounded_input)
        torch.testing.assert_close(actual.scales, expected.scales, rtol=1e-6, atol=0)
        sums = actual.data.unflatten(1, (-1, actual.group_size)).sum(-1)
        assert torch.equal(actual.statistics[..., 1], actual.statistics[..., 0] * sums)
        assert torch.equal(actual.statistics[..., 2], sums.float())
    elif isinstance(actual, tuple | list):
        for pair in zip(actual, expected, strict=True):
            assert_agree(*pair)
    elif actual is None:
        assert expected is None
    elif actual.dtype in DTYPES:
        torch.testing.assert_close(actual, expected, rtol=max(torch.finfo(actual.dtype).eps, 1e-5), atol=1e-5)
    elif rounded_input:  # a value at the very middle between two codes may fall to either
        differences = (actual.int() - expected).abs()
        assert (differences <= 1).all()
        assert differences.sum() <= 1 + differences.numel() // 1000
    else:
        assert torch.equal(actual.double(), expected.double())


_COMPOSED = {"fused_moe", "mul_mat_id", "project", "feed_forward"}  # of kernels that other core cases reach
_EVERY_TILE = {
    "linear-packed",
    "linear-loose",
    "linear-q8_0-gated",
    "linear-q4_0-gated",
    "paged_attention-in-place-causal",
}


def _grid():
    """By default every case runs natively in float32, the core cases also portably, and a few in every shape of tile.

    The other tests of the cases take float32 too, so they compile nothing more. Each variant of attention takes
    seconds to compile, so only one of them also runs portably.
    """
    for case in CASES:
        tiled = case.operator in ("linear", "paged_attention")
        usual = {(NATIVE, F32)}
        if case.core and not case.operator.endswith("attention"):
            usual.add((PORTABLE, F16))
        if str(case) in _EVERY_TILE:
            usual |= {(NATIVE, BF16), (PORTABLE, F16), (WIDE_TILES, F32), (NEON_TILES, BF16)}
        if case.label == "packed":
            usual |= {(NATIVE, F16), (PORTABLE, F32), (PORTABLE, BF16)}
        for target in dict.fromkeys([NATIVE, PORTABLE, *[WIDE_TILES, NEON_TILES] * (tiled and case.core)]):
            for dtype in DTYPES:
                marks = () if (target, dtype) in usual else pytest.mark.exhaustive
                yield pytest.param(case, target, dtype, marks=marks, id=f"{case}-{target.name}-{str(dtype)[6:]}")


@pytest.mark.parametrize(("case", "target", "dtype"), list(_grid()))
def test_kernel_agrees_with_reference(case, target, dtype):
    operator = getattr(ops, case.operator)
    for seed in range(10):
        fast, slow = Draw(seed), Draw(seed)
        with runtime.configured(target=target, fixed_threads=1 + (seed + 1) % 3):
            actual = operator(**case.build(fast, dtype))
        with ops.use_reference():
            expected = operator(**case.build(slow, dtype))
        assert fast.guards_are_intact(), f"seed {seed}"
        assert_agree(actual, expected, rounded_input=case.operator.endswith("_norm"))
        assert_agree(fast.guarded, slow.guarded)


# These build small tables with plain torch calls, and have tests of their own.
_TABLES = {
    *("rope_frequencies", "rope_tables", "update_rope_tables", "multimodal_positions", "alibi_slopes", "causal_mask"),
    *("next_glm_positions", "advance_glm_positions", "split_starts", "chunk_starts"),
}
_OTHERS = {"use_reference", "linear_all_reduce", "ring_attention", "expert_parallel_moe"}  # see tests/parallel


def test_every_operator_has_a_core_case():
    public = {name for name in ops.__all__ if inspect.isfunction(getattr(ops, name))} - _TABLES - _OTHERS
    assert {case.operator for case in CASES} == public
    assert {case.operator for case in CASES if case.core} == public - _COMPOSED
