"""Indices that skip a row, or name one twice. Neither may leave a result to chance."""

import pytest
import torch

import tokenmill.compat.torch_mlu_ops as tmo
from tokenmill import ops, runtime
from tokenmill.kernels.cpu import jit

from .test_repeated_calls import REPEATS

_ROWS = torch.ones(4, 32)
_WITH_OFFSETS = {
    "activate": lambda offsets: ops.activate(_ROWS, "relu", offsets=offsets),
    "quantize": lambda offsets: ops.quantize(_ROWS, _ROWS[0], offsets=offsets),
    "quantize_rows": lambda offsets: ops.quantize_rows(_ROWS, offsets=offsets).dequantize(),
    "grouped_linear": lambda offsets: ops.grouped_linear(_ROWS, torch.ones(1, 32, 32) / 32, offsets),
}


@pytest.fixture
def _dirty_memory():
    """Makes torch fill what it allocates with NaN, or the largest integer."""
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.usefixtures("_dirty_memory")
@pytest.mark.parametrize("name", _WITH_OFFSETS)
def test_rows_of_no_expert_are_zeros(name):
    for first, last in [(1, 3), *[(0, 4)] * REPEATS, (1, 4), (0, 2), (0, 4)]:
        expected = torch.zeros(4, 32)
        expected[first:last] = 1
        torch.testing.assert_close(_WITH_OFFSETS[name](torch.tensor([first, last])).float(), expected)


@pytest.mark.usefixtures("_dirty_memory")
def test_a_skipped_slot_reads_as_zeros():
    for slots in [*[[0, 1]] * REPEATS, [-1, 1]]:
        read = ops.read_cache(torch.ones(1, 1, 2, 4), torch.tensor(slots))
        assert read.sum((1, 2)).tolist() == [4 * (slot >= 0) for slot in slots]


def test_a_slot_cannot_be_written_twice():
    k = torch.ones(3, 1, 4)
    for _ in range(REPEATS):
        ops.write_kv(k, None, torch.zeros(1, 1, 4, 4), None, torch.tensor([-1, -1, 2]))
    cache = torch.zeros(1, 1, 4, 4)
    with pytest.raises(ValueError, match="slots must differ from each other, but 2 tokens have slot 2"):
        ops.write_kv(k, None, cache, None, torch.tensor([2, 0, 2]))
    assert not cache.any()
    for dtype in (torch.float32, torch.int8):
        with pytest.raises(ValueError, match="slot_mapping must differ"):
            tmo.reshape_paged_cache(k.to(dtype), None, cache.to(dtype), None, torch.tensor([2, 0, 2]))


def test_a_row_that_is_set_twice_is_set_by_one_thread(monkeypatch):
    source = torch.arange(64.0)[:, None].repeat(1, 4096)
    target = torch.zeros(64, 4096)
    threads = []
    run = jit.team.run
    monkeypatch.setattr(jit.team, "run", lambda program, count: run(program, threads.append(count) or count))
    with runtime.configured(fixed_threads=2):
        for indices in [*[torch.arange(64)] * REPEATS, torch.zeros(64, dtype=torch.int64)]:
            ops.set_rows(target, source, indices)
    assert threads == [*[2] * REPEATS, 1]
    assert (target[0] == 63).all()
