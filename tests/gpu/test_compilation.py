"""The kernels compile for real GPUs, fit their shared memory, and multiply on the tensor cores."""

import ast
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import tokenmill

from ..tiers import mostly_exhaustive
from .compiling import GPUS

ROOT, SOURCES = Path(__file__).parents[2], Path(tokenmill.__file__).parent / "kernels" / "triton"
PRODUCTS = ("multiply", "attend")


def compiled(capability, which):
    command = [sys.executable, "-m", "tests.gpu.compiling", str(capability), which]
    done = subprocess.run(command, cwd=ROOT, env=os.environ | {"TRITON_INTERPRET": "0"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    kernels = [json.loads(line) for line in done.stdout.splitlines()]
    for kernel in kernels:
        assert kernel["shared"] <= GPUS[capability].shared_bytes, kernel
        assert kernel["tensor_cores"] or kernel["kernel"] not in PRODUCTS, kernel
    return kernels


def launched_kernels():
    calls = (node for file in SOURCES.rglob("*.py") for node in ast.walk(ast.parse(file.read_text("utf-8"))))
    return {call.args[0].id.lstrip("_") for call in calls if getattr(getattr(call, "func", None), "id", "") == "launch"}


@pytest.mark.parametrize("capability", mostly_exhaustive([80, 86, 90], "90"))
def test_every_kernel_compiles_at_real_sizes(capability):
    kernels = compiled(capability, "real-sizes")
    assert {kernel["kernel"] for kernel in kernels} == launched_kernels()
    products = {kernel["call"]: kernel for kernel in kernels if kernel["kernel"] in PRODUCTS}
    for kernel in products.values():
        assert kernel["spilled"] <= 64, kernel
        assert any("cp.async" in load for load in kernel["loads"]), kernel
    for call, operands in {
        "prefill": "bf16",
        "w8a8-prefill": "s8",
        "fp8-prefill": "e4m3",
        "experts-w4afp8": "e4m3",
    }.items():
        if capability == 90 or operands != "e4m3":
            for instruction in products[call]["tensor_cores"]:
                assert f"{operands}.{operands}" in instruction
                assert instruction.startswith("wgmma") == (capability == 90)


@pytest.mark.exhaustive
@pytest.mark.parametrize("capability", [80, 90])
def test_every_case_compiles(capability):
    assert len(compiled(capability, "cases")) > 100
