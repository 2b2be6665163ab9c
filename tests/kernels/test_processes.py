"""The compile cache and the thread team, as fresh processes meet them."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import tokenmill
from tokenmill.kernels.cpu.jit import cache

_PRELUDE = """
import os, signal, sys, torch
from tokenmill import ops
from tokenmill import runtime
"""
# Prints the result of one kernel, and whether the compiler was needed.
_RELU = """
print(ops.linear(torch.tensor([-2.0]), torch.ones(1, 1), activation="relu").item(), "numba" in sys.modules)
"""


def start(code, **environment):
    merged = {name: str(value) for name, value in (os.environ | environment).items() if value is not None}
    return subprocess.Popen([sys.executable, "-c", _PRELUDE + code], env=merged, stdout=subprocess.PIPE, text=True)


def printed(process):
    with process:
        try:
            output = process.communicate(timeout=180)[0]
        finally:
            process.kill()
    assert process.returncode == 0
    return output.strip()


def test_racing_processes_fill_one_cache_and_damage_is_repaired(tmp_path):
    racers = [start(_RELU, TOKENMILL_CACHE=tmp_path) for _ in range(2)]
    assert [printed(racer).split()[0] for racer in racers] == ["0.0", "0.0"]
    assert printed(start(_RELU, TOKENMILL_CACHE=tmp_path)) == "0.0 False"
    intact = {file: file.read_bytes() for file in tmp_path.iterdir()}
    assert not list(tmp_path.glob("*.draft"))
    [kernel], [lead] = tmp_path.glob("multiply_*"), tmp_path.glob("_lead_*")
    kernel.write_bytes(intact[lead])  # sound, but other code
    lead.write_bytes(intact[lead][:-50])
    assert printed(start(_RELU, TOKENMILL_CACHE=tmp_path)) == "0.0 True"
    assert printed(start(_RELU, TOKENMILL_CACHE=tmp_path)) == "0.0 False"


def test_code_that_another_user_could_have_written_is_not_loaded(tmp_path, monkeypatch):
    file = tmp_path / "kernel"
    cache._write(file, "kernel", b"code")
    assert cache._read(file, "kernel") == b"code"
    file.chmod(0o666)
    assert cache._read(file, "kernel") is None
    file.chmod(0o644)
    if os.geteuid() == 0:
        os.chown(file, 12345, -1)
    else:
        monkeypatch.setattr(os, "geteuid", lambda: file.stat().st_uid + 1)
    assert cache._read(file, "kernel") is None


def test_edited_callee_is_compiled_again(tmp_path):
    copy = shutil.copytree(Path(tokenmill.__file__).parent, tmp_path / "tokenmill")
    environment = {"PYTHONPATH": tmp_path, "TOKENMILL_CACHE": tmp_path / "cache"}
    assert printed(start(_RELU, **environment)) == "0.0 True"
    callee = copy / "kernels/cpu/activation.py"
    callee.write_text(callee.read_text().replace("maximum(0.0, x)", "maximum(0.25, x)"))
    assert printed(start(_RELU, **environment)) == "0.25 True"


@pytest.mark.exhaustive
def test_edit_under_a_running_process_leaves_no_stale_code(tmp_path):
    callee = shutil.copytree(Path(tokenmill.__file__).parent, tmp_path / "tokenmill") / "kernels/cpu/activation.py"
    environment = {"PYTHONPATH": tmp_path, "TOKENMILL_CACHE": tmp_path / "cache"}
    edited = callee.read_text().replace("maximum(0.0, x)", "maximum(0.25, x)")
    edit = f"import pathlib; pathlib.Path({str(callee)!r}).write_text({edited!r})"
    assert printed(start(edit + _RELU, **environment)) == "0.0 True"
    assert printed(start(_RELU, **environment)) == "0.25 True"


def test_kernels_run_without_a_writable_home(tmp_path):
    (tmp_path / "file").touch()
    process = start(_RELU, HOME=tmp_path / "file" / "home", TOKENMILL_CACHE=None, XDG_CACHE_HOME=None)
    assert printed(process) == "0.0 True"


def test_first_kernel_leaves_torchs_thread_count_alone(tmp_path):
    code = """
torch.set_num_threads(2)
ops.rms_norm(torch.ones(64, 1024))
print(torch.get_num_threads(), runtime.settings().threads <= 2)
"""
    assert printed(start(code, TOKENMILL_CACHE=tmp_path, OMP_NUM_THREADS=1)) == "2 True"


def test_compiling_leaves_the_collector_and_a_programs_own_numba_code_working(tmp_path):
    code = """
import gc, numba, numpy

def total():
    return numba.njit(lambda x: (x + 1).sum())(numpy.arange(4))

ops.rms_norm(torch.ones(1, 8))
print(gc.isenabled(), total())
gc.disable()
"""
    ending = "print(gc.isenabled(), total())"
    assert printed(start(code + _RELU + ending, TOKENMILL_CACHE=tmp_path)) == "True 10\n0.0 True\nFalse 10"


def test_child_forked_while_kernels_run_can_run_its_own():
    code = """
import threading
torch.set_num_threads(2)
x, done = torch.randn(256, 1024), threading.Event()

def run():
    with runtime.configured(fixed_threads=2):
        return ops.rms_norm(x + 1)  # torch's own pool of threads adds

def churn():
    while not done.is_set():
        run()

expected, busy = run(), threading.Thread(target=churn)
busy.start()
for _ in range(5):
    if os.fork() == 0:
        signal.alarm(60)
        os._exit(0 if torch.equal(run(), expected) else 1)
    print(os.wait()[1], end=" ", flush=True)
done.set()
"""
    assert printed(start(code)) == "0 0 0 0 0"


def test_child_forked_while_a_weight_is_allocated_can_allocate():
    code = """
import threading, time
from tokenmill.runtime import memory

def hold():
    with memory._lock:
        held.set()
        time.sleep(0.3)

held = threading.Event()
threading.Thread(target=hold).start()
held.wait()
if os.fork() == 0:
    signal.alarm(10)
    os._exit(len(memory.large_zeros((1 << 20,), torch.uint8)) >> 21)
print(os.wait()[1])
"""
    assert printed(start(code)) == "0"


def test_child_forked_while_a_cached_property_is_computed_can_compute_its_own():
    code = """
import functools, threading

class Checkpoint:
    @functools.cached_property
    def files(self):
        held.set()
        return os.getpid() == parent and threading.Event().wait()

ops.Checkpoint = Checkpoint
parent = os.getpid()
held = threading.Event()
threading.Thread(target=lambda: Checkpoint().files, daemon=True).start()
held.wait()
if os.fork() == 0:
    signal.alarm(10)
    os._exit(Checkpoint().files)
print(os.wait()[1])
"""
    assert printed(start(code)) == "0"
