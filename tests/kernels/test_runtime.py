import gc
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import pytest
import torch

from tokenmill import ops, runtime
from tokenmill.kernels.cpu import jit
from tokenmill.kernels.cpu.jit import team
from tokenmill.kernels.cpu.simd import Buffer, atomic_add
from tokenmill.runtime.isa import default_target
from tokenmill.runtime.memory import large_zeros

from ..ops.cases import CASES, F32, Draw
from ..ops.test_against_reference import assert_agree
from ..tiers import mostly_exhaustive


class _Counts(NamedTuple):
    by_task: Buffer
    by_claim: Buffer


@jit.Kernel
def count(a, task, scratch):
    atomic_add(a.by_task + task, 1)
    atomic_add(a.by_claim + jit.claim(a), 1)


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_every_task_and_claim_comes_once_a_replay(threads):
    counts = _Counts(*torch.zeros(2, 1001, dtype=torch.int64))
    with runtime.configured(fixed_threads=threads), runtime.record() as recording:
        for _ in range(3):
            count.launch(1000, counts)
    for _ in range(50):
        recording.replay()
    assert [part.tolist() for part in counts] == [[150] * 1000 + [0]] * 2


# These work out some indices with torch, which a recording refuses.
_EAGER = {"linear-fp8-blocks", "matmul-batched", "matmul-int8", "get_rows-q8_0", "attention-packed-biased"}
_RECORDED = [case for case in CASES if not case.operator.startswith("pack_") and str(case) not in _EAGER]


@pytest.mark.parametrize(
    "case", mostly_exhaustive(_RECORDED, *{case.operator: str(case) for case in reversed(_RECORDED)}.values()), ids=str
)
def test_replay_equals_the_direct_call(case):
    operator, recorded, direct = getattr(ops, case.operator), Draw(4), Draw(4)
    call = case.build(recorded, F32)
    with runtime.record() as recording:
        result = operator(**call)
    recording.replay()
    assert_agree(result, operator(**case.build(direct, F32)))
    assert_agree(recorded.guarded, direct.guarded)


@pytest.mark.parametrize("threads", [1, 3])
def test_replay_reads_buffers_anew_and_layers_share_memory(threads):
    x, weight, addresses = torch.zeros(70, 256), ops.pack_weight(torch.randn(256, 256), "q8_0"), []

    def layers():
        h = x
        for _ in range(12):
            h = ops.linear(ops.rms_norm(h), weight)
            addresses.append(h.data_ptr())
        return h

    with runtime.configured(fixed_threads=threads), runtime.record() as recording:
        result = layers()
    assert len(set(addresses)) <= 3
    assert recording.kernels.total() == 36
    for _ in range(3):
        x.normal_()
        recording.replay()
        assert torch.equal(result, layers())


def test_pool_does_not_reuse_memory_while_a_view_lives():
    with runtime.record():
        view = runtime.empty((4, 4), F32)[0]
        address, other = view.data_ptr(), runtime.empty((4, 4), F32)
        assert other.data_ptr() != address
        del view
        assert runtime.empty((16,), torch.int32).data_ptr() == address


def test_recording_keeps_its_inputs_alive():
    x = large_zeros((64, 1024), F32).fill_(3)  # reads as zeros once it is freed
    with runtime.record() as recording:
        result = ops.rms_norm(x, eps=0)
    del x
    gc.collect()
    recording.replay()
    assert (result == 1).all()


def test_host_steps_run_in_their_place_at_each_replay():
    x, seen = torch.full((2, 8), 4.0), []
    with runtime.record() as recording:
        first = ops.rms_norm(x, eps=0)
        runtime.host_step(lambda: seen.append(first.neg_()[0, 0].item()))
        second = ops.rms_norm(first, eps=0)
        with ops.use_reference():
            third = ops.rms_norm(second, eps=3)
    assert seen == []
    recording.replay()
    recording.replay()
    assert seen == [-1, -1]
    assert (third == -0.5).all()


@pytest.mark.parametrize("call", [lambda x: x + 1, torch.Tensor.zero_, lambda x: ops.rms_norm(x.T)])
def test_undeclared_torch_call_is_an_error(call):
    x = torch.ones(3, 4)
    with pytest.raises(RuntimeError, match="while recording"), runtime.record():
        call(x)
    assert not runtime.is_recording()
    assert (x == 1).all()


def test_recordings_do_not_nest():
    with runtime.record(), pytest.raises(RuntimeError, match="nest"), runtime.record():
        pass


def test_python_threads_may_launch_at_once():
    weight, inputs = ops.pack_weight(torch.randn(200, 300), "q4_0"), torch.randn(200, 9, 300)

    def run(index):
        with runtime.configured(fixed_threads=1 + index % 3):
            return ops.linear(inputs[index], weight)

    with ThreadPoolExecutor(4) as pool:
        assert torch.equal(torch.stack(list(pool.map(run, range(200)))), ops.linear(inputs, weight))


@pytest.mark.skipif(sys.platform != "linux", reason="reads the clocks of other threads")
def test_idle_helpers_go_to_sleep():
    with runtime.configured(fixed_threads=3):
        ops.rms_norm(torch.ones(64, 1024))
    helpers = [thread.ident for thread in threading.enumerate() if thread.name.startswith("tokenmill-")]
    assert len(helpers) >= 2

    def spent():
        return [time.clock_gettime_ns(time.pthread_getcpuclockid(helper)) for helper in helpers]

    for _ in range(600):
        before = spent()
        time.sleep(0.05)
        if spent() == before:
            return
    pytest.fail("the helpers keep spinning")


@pytest.mark.parametrize("threads", [-1, 0, 1.5, team.MAX_THREADS + 1])
def test_impossible_thread_count_is_refused(threads):
    with pytest.raises(ValueError, match="threads"), runtime.configured(fixed_threads=threads):
        pass


def test_unknown_instruction_set_is_refused(monkeypatch):
    monkeypatch.setenv("TOKENMILL_ISA", "mmx")
    with pytest.raises(ValueError, match=r"TOKENMILL_ISA.*portable"):
        default_target()


def test_large_blocks_are_zero_and_apart():
    blocks = [large_zeros((size,), torch.uint8) for size in (5, 20001, 70000, 3 << 20)]
    for index, block in enumerate(blocks):
        assert not block.any()
        block.fill_(index + 1)
    del blocks[1]
    assert [block.unique().tolist() for block in blocks] == [[1], [3], [4]]
