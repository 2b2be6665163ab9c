"""Runs kernel launches as AArch64 code under qemu-user, on the caller's own tensors.

Each launch is one process. It maps an image that holds the thread pool's state, a program of that one launch, scratch
memory and a copy of the tensors' storage, and calls the pool's own `_lead` on it. What changed is then copied back.
"""

import contextlib
import ctypes
import functools
import mmap
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pytest

from tokenmill import runtime
from tokenmill.kernels.cpu import compiler, jit
from tokenmill.kernels.cpu.jit import team
from tokenmill.kernels.cpu.jit.arguments import flatten, layout_of
from tokenmill.kernels.cpu.jit.kernel import _pointer_slots
from tokenmill.kernels.cpu.simd.record import Layout
from tokenmill.runtime.memory import round_up
from tokenmill.runtime.program import Program

_QEMU, _ASSEMBLER, _LINKER = _PROGRAMS = "qemu-aarch64", "aarch64-linux-gnu-as", "aarch64-linux-gnu-ld"
# Each target runs on a processor that has little more than it asks for, so that a stray instruction traps.
_PROCESSORS = {"plain": "cortex-a72", "sdot": "neoverse-n1", "smmla": "max,sve=off"}

_BASE = 1 << 32  # the image's address in the guest
_PAGE = 4096
_PROGRAM = _PAGE  # the pool's state comes first
_COUNTERS = 4 * _PAGE
_SCRATCH = 8 * _PAGE

# The image is standard input. The only parts of the C library that kernels may call follow the entry point.
_RUNTIME = f"""
.global _start, memcpy, memmove, memset, sched_yield
_start:
    mov x0, 0; mov x1, 0; mov x2, 2; mov x8, 62; svc 0  // lseek(0, 0, SEEK_END)
    mov x1, x0; mov x0, {_BASE}; mov x2, 3; mov x3, 0x11; mov x4, 0; mov x5, 0
    mov x8, 222; svc 0  // mmap(base, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, 0, 0)
    mov x2, x0
    ldr x0, =kernel; str x0, [x2, {_PROGRAM}]  // the launch's entry
    mov x0, 0; mov x1, 0; bl lead
    mov x0, 0; mov x8, 93; svc 0  // exit(0)
memmove:
    cmp x0, x1; b.ls memcpy
1:  cbz x2, 9f; sub x2, x2, 1; ldrb w3, [x1, x2]; strb w3, [x0, x2]; b 1b
memcpy:
    mov x4, x0
1:  cbz x2, 9f; sub x2, x2, 1; ldrb w3, [x1], 1; strb w3, [x4], 1; b 1b
memset:
1:  cbz x2, 9f; sub x2, x2, 1; strb w1, [x0, x2]; b 1b
sched_yield:
9:  ret
"""


@functools.cache
def _folder():
    return tempfile.TemporaryDirectory(prefix="tokenmill-aarch64-")  # removed when the process ends


def _written(contents):
    handle, path = tempfile.mkstemp(dir=_folder().name)
    with open(handle, "wb") as file:
        file.write(contents)
    return path


@functools.cache
def _shared_objects(target):
    start = _written(b"")
    subprocess.run([_ASSEMBLER, "-o", start], input=_RUNTIME, text=True, check=True)
    return start, _written(compiler.object_code(team._lead, Layout(()), "lead", target))


@functools.cache
def _executable(body, layout, target):
    code = Path(_written(compiler.object_code(body, layout, "kernel", target)))
    path = code.with_suffix(".elf")
    subprocess.run([_LINKER, "-z", "noexecstack", "-o", path, *_shared_objects(target), code], check=True)
    return path


def _regions(tensors):
    """Returns the (start, end) of each stretch of memory that the tensors' storages cover, in order."""
    regions = []
    for start, size in sorted((s.data_ptr(), s.nbytes()) for s in (x.untyped_storage() for x in tensors)):
        if regions and start <= regions[-1][1]:
            regions[-1] = regions[-1][0], max(regions[-1][1], start + size)
        elif size:
            regions.append((start, start + size))
    return regions


def _image(tasks, slots, pointers, scratch_bytes, regions):
    """Returns the guest's memory, and where each region lies in it. Addresses keep their alignment."""
    size = _SCRATCH + scratch_bytes
    places = []
    for start, end in regions:
        places.append(round_up(size, _PAGE) + _PAGE + start % _PAGE)
        size = places[-1] + end - start
    image = np.full(round_up(size, _PAGE), 0xFF, np.uint8)  # a stray read finds NaN
    image[:_SCRATCH] = 0
    moved = list(slots)
    for (start, end), place in zip(regions, places, strict=True):
        ctypes.memmove(image.ctypes.data + place, start, end - start)
        for slot in pointers:
            if start <= slots[slot] <= end:
                moved[slot] = _BASE + place + slots[slot] - start
    program = Program()
    program.add(0, tasks, moved, scratch_bytes)
    words = image.view(np.int64)
    words[_PROGRAM // 8 :][: len(program.words)] = program.words
    words[team._PROGRAM] = _BASE + _PROGRAM
    words[team._SIZE] = len(program.words)
    words[team._THREADS] = 1
    words[team._SCRATCH] = _BASE + _SCRATCH
    words[_SCRATCH // 8 + team.COUNTERS] = _BASE + _COUNTERS
    return image, places


def _launch(kernel, tasks, arguments, scratch_bytes=0):
    if runtime.active_recording():
        raise runtime.NotRecordable("emulated launches run one at a time")
    if tasks <= 0:
        return
    target = runtime.settings().target
    layout = layout_of(arguments)
    slots, tensors = [], []
    flatten(arguments, slots, [], tensors)
    regions = _regions(tensors)
    before, places = _image(tasks, slots, _pointer_slots(layout), scratch_bytes, regions)
    with tempfile.TemporaryFile(dir=_folder().name) as file:
        before.tofile(file)
        command = [_QEMU, "-cpu", _PROCESSORS[target.byte_dot], _executable(kernel.body, layout, target)]
        subprocess.run(command, stdin=file, cwd=_folder().name, check=True, timeout=600)
        after = np.frombuffer(mmap.mmap(file.fileno(), 0), np.uint8)
    changed = before != after
    changed[: _SCRATCH + scratch_bytes] = False
    for (start, end), place in zip(regions, places, strict=True):
        if changed[place : place + end - start].any():  # a mapped checkpoint may be read-only
            ctypes.memmove(start, after.ctypes.data + place, end - start)
            changed[place : place + end - start] = False
    assert not changed.any(), f"{kernel.body.function.__name__} wrote outside its tensors and its scratch memory"


@contextlib.contextmanager
def emulated(target):
    """Inside the block, kernels are compiled for an AArch64 `target` and run by qemu. Skips the test without it."""
    if missing := [name for name in _PROGRAMS if not shutil.which(name)]:
        pytest.skip(f"needs {', '.join(missing)} (Debian's qemu-user and binutils-aarch64-linux-gnu)")
    with pytest.MonkeyPatch.context() as patch, runtime.configured(target=target):
        patch.setattr(jit.Kernel, "launch", _launch)
        yield
