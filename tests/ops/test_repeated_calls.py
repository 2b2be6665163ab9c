"""A call whose signature recurs takes a shortcut. It must act exactly as the first call did."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tokenmill import ops
from tokenmill.kernels.cpu import jit

from .cases import CASES, F32, Draw
from .test_against_reference import assert_agree

REPEATS = 3  # after these, the next call takes the shortcut


@pytest.mark.parametrize("case", CASES, ids=str)
def test_later_calls_work_on_their_own_tensors(case):
    operator = getattr(ops, case.operator)
    for seed in (4, 7):
        draws = [Draw(seed) for _ in range(REPEATS + 2)]
        results = [operator(**case.build(g, F32)) for g in draws]
        for g, result in zip(draws[1:], results[1:], strict=True):
            assert_agree(result, results[0])
            assert_agree(g.guarded, draws[0].guarded)


def test_the_shortcut_lays_out_no_launch_and_keeps_no_tensor(monkeypatch):
    weights = [torch.randn(3, 8, 8) for _ in range(2)]
    x, (shares, experts) = torch.randn(2, 8), ops.route(torch.randn(2, 3), 2)
    first, *_ = [ops.fused_moe(x, shares, experts, *weights) for _ in range(REPEATS)]
    monkeypatch.setattr(jit.Kernel, "launch", None)
    torch.testing.assert_close(ops.fused_moe(x.flip(0), shares.flip(0), experts.flip(0), *weights), first.flip(0))
    storage = weakref.ref(weights[0].untyped_storage())
    del weights
    gc.collect()
    assert storage() is None


def test_overlaps_are_judged_anew():
    memory = torch.randn(40)
    for _ in range(REPEATS):
        ops.rms_norm(memory[:16], out=memory[16:32])
        ops.rms_norm(memory[:16], out=memory[:16])
    with pytest.raises(ValueError, match="out overlaps x"):
        ops.rms_norm(memory[:16], out=memory[8:24])


def test_slices_of_one_tensor_may_move_apart():
    memory = torch.randn(4, 40)
    for gap in (8, 8, 8, 8, 9, 20):
        x, times = memory[:, :8], memory[:, gap : gap + 8]
        assert torch.equal(ops.activate(x, "relu", times=times), x.relu() * times)


def test_equal_numbers_of_another_type_are_judged_anew():
    for _ in range(REPEATS):
        ops.route(torch.zeros(1, 4), 1)
    with pytest.raises(ValueError, match="top_k"):
        ops.route(torch.zeros(1, 4), True)


def test_float_settings_are_still_checked():
    settings = {"seeds": torch.zeros(1, dtype=torch.int64), "positions": torch.zeros(1, dtype=torch.int64)}
    for _ in range(REPEATS):
        ops.sample(torch.zeros(1, 4), temperature=torch.ones(1), **settings)
    with pytest.raises(ValueError, match="temperature"):
        ops.sample(torch.zeros(1, 4), temperature=-torch.ones(1), **settings)


def test_threads_share_a_shortcut():
    weight, inputs = ops.pack_weight(torch.randn(64, 64), "q8_0"), torch.randn(400, 3, 64)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda x: ops.linear(x, weight), inputs))
    assert torch.equal(torch.stack(results), ops.linear(inputs, weight))
