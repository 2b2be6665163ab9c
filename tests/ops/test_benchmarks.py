"""A benchmark's two forms compute the same thing. Their speed is not a test's business."""

import pytest
import torch

from tokenmill.bench.operators import BENCHMARKS
from tokenmill.bench.operators.measure import difference
from tokenmill.bench.operators.problem import TINY

from ..tiers import mostly_exhaustive

_GROWS = {"tokens": 5, "rows": 5, "queries": 2, "length": 70, "sequences": 2}


@pytest.mark.parametrize(
    "name", mostly_exhaustive(BENCHMARKS, "rms_norm", "rope", "decode_float", "linear_q8_0", "route")
)
def test_plain_form_agrees_with_ours(name):
    benchmark = BENCHMARKS[name]
    shape = [_GROWS.get(*pair) for pair in zip(benchmark.dimensions.split(), benchmark.shapes[TINY], strict=True)]
    rounds_inputs = name in (
        "linear_q8_0",
        "linear_q4_0",
        "fused_moe",
        "mul_mat_id",
    )  # to int8; the plain form does not
    assert difference(benchmark.build(torch.float32, *shape)) < (0.03 if rounds_inputs else 1e-3)
