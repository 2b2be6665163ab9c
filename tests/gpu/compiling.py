"""Compiles launches for a GPU that is not there, exactly as Triton would specialise them on one.

Triton cannot both interpret and compile in one process, so tests run this as a module. It prints a line of JSON for
each distinct kernel.
"""

import collections
import contextlib
import json
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget

from tokenmill import ops
from tokenmill.kernels.triton.runtime import Hardware, devices
from tokenmill.runtime.devices import forced, setting, trusted

from ..ops.cases import BF16, CASES, F32, Draw

GPUS = {80: Hardware(80, 108, 163 << 10), 86: Hardware(86, 82, 99 << 10), 90: devices.H100}
_LOAD = r"\b(?:(ld)\.global\S*?\.((?:v\d\.)?[bfsu]\d+)\s|(cp\.async)\.c[ag]\S*.*?\], (\w+))"


def _describe(compiled):
    with tempfile.NamedTemporaryFile() as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    return {
        "kernel": compiled.name.lstrip("_"),
        "shared": compiled.metadata.shared,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled": int(re.search(r"STACK:(\d+)", usage)[1]),
        "tensor_cores": sorted({*re.findall(r"\b(?:wgmma\.mma_async|mma)\.sync\S*", compiled.asm["ptx"])}),
        "loads": collections.Counter(" ".join(found).strip() for found in re.findall(_LOAD, compiled.asm["ptx"])),
    }


@contextlib.contextmanager
def compiling(capability, report):
    target, run, seen = GPUTarget("cuda", capability, 32), triton.JITFunction.run, set()
    absent = {"get_current_device": int, "get_current_stream": int, "get_current_target": lambda: target}
    triton.runtime.driver.set_active(SimpleNamespace(**absent))

    def compile_only(kernel, *arguments, warmup, **options):
        compiled = run(kernel, *arguments, warmup=True, **options)
        if compiled.hash not in seen:
            seen.add(compiled.hash)
            report(_describe(compiled))

    with (
        mock.patch.object(triton.JITFunction, "run", compile_only),
        mock.patch.object(devices, "H100", GPUS[capability]),
        setting(forced, "triton"),
        setting(trusted, True),
    ):
        yield


def _case(case, dtype, seed):
    with ops.use_reference():
        call = case.build(Draw(seed), dtype)
    getattr(ops, case.operator)(**call)


def calls(which):
    """By name."""
    from .real_sizes import CALLS

    if which == "real-sizes":
        return CALLS
    return {
        f"{case}-{str(dtype)[6:]}": lambda case=case, dtype=dtype, seed=seed: _case(case, dtype, seed)
        for case in CASES
        for dtype, seed in [(BF16, 4), *[(F32, 1)] * case.core, *[(F32, 3)] * ("rope" in case.operator)]
    }


def main(capability, which, pattern=""):
    for name, call in calls(which).items():
        if re.search(pattern, name) and not ("fp8" in name and int(capability) < 89):
            with compiling(
                int(capability), lambda found, name=name: print(json.dumps({"call": name} | found), flush=True)
            ):
                call()


if __name__ == "__main__":
    main(*sys.argv[1:])
