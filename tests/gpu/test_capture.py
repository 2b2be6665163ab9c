"""What a CUDA graph needs of a step, shown on the meta device.

Its tensors hold no data, so reading one back to the host raises, and so does mixing one with a tensor on the CPU.
"""

from unittest import mock

import numpy as np
import pytest
import torch
import triton
from triton.runtime.interpreter import InterpretedFunction

from tokenmill import LLM, ops
from tokenmill.cache import BatchDescriptor
from tokenmill.runtime.devices import setting, trusted

from ..engine.families import FAMILIES
from ..engine.test_mtp import write_with_head
from ..ops.cases import BF16, CASES, Draw
from ..ops.test_support_table import WITHOUT_GPU_KERNEL
from .stand_in import Copier, on_gpu
from .test_engine import SMALL, checkpoint

META = torch.device("meta")


def _described(x):
    if isinstance(x, torch.Tensor):
        assert x.is_meta
        return x.shape, x.stride(), x.dtype
    return tuple(map(_described, x)) if isinstance(x, tuple) else x


@pytest.fixture
def launches():
    seen = []

    def note(kernel, *arguments, grid, **options):
        seen.append((kernel.fn.__name__, grid, _described(arguments)))

    with (
        on_gpu(META),
        mock.patch.object(InterpretedFunction, "run", note),
        mock.patch.object(triton.JITFunction, "run", note),
        mock.patch("tokenmill.ops._weights.on_host", return_value=np.zeros(1)),  # packing looks for NaN
    ):
        yield seen


@pytest.mark.parametrize("family", ["llama", *FAMILIES])
def test_a_step_reads_nothing_back(tmp_path, launches, family):
    folder = checkpoint(tmp_path, family, dtype=torch.bfloat16)
    for options in ({}, {"quant": "q4_0", "kv_cache": "mixed"}):
        loaded = LLM(folder, device="cuda", **SMALL | options)._loaded
        loaded.engine._record_sampling(extras=True)
        assert {"embedding", "normalize", "attend", "sample"} <= {*loaded.kernels}
        worker, steps = loaded.engine.runner.worker, []
        for _ in range(2):
            launches.clear()
            worker.replayer.run_once(worker.forward, BatchDescriptor(tokens=70, sequences=3, sampled=2, outputs=5))
            steps.append(list(launches))
        assert steps[0] == steps[1] != []


def test_an_mtp_head_reads_nothing_back(tmp_path, launches):
    folder = write_with_head(tmp_path, "deepseek_v3", trained=False)
    [drafter] = LLM(folder, device="cuda", speculate="mtp", **SMALL)._loaded.engine._speculator._drafters
    assert drafter._runner.compile()["attend"] == 1


# Rows of packed experts are the one case whose indices are always checked on the host.
@pytest.mark.parametrize(
    "case", [c for c in CASES if c.operator not in WITHOUT_GPU_KERNEL and str(c) != "get_rows-q8_0"], ids=str
)
def test_an_operator_reads_nothing_back(launches, case):
    with ops.use_reference():
        call = case.build(Draw(4), BF16)
    with setting(trusted, True):
        getattr(ops, case.operator)(**Copier(META)(call))
    assert launches
