"""The instruction sets that kernels compile for, and the choice among them."""

import functools
import os
import platform
from dataclasses import dataclass, replace
from typing import Literal

import llvmlite.binding as llvm

from ..host import processor_flags, read_sysctl


@dataclass(frozen=True)
class Target:
    """What the lowerings and the tile sizes need to know about a processor."""

    name: str
    arch: str
    cpu: str  # LLVM's name for it
    features: tuple[str, ...]
    lanes: int  # 32-bit lanes in a vector register
    registers: int
    byte_dot: Literal["maddubs", "vnni", "sdot", "smmla", "plain"]
    converts_half: bool = True
    pair_dot: bool = False  # multiplies bfloat16 pairs at twice the rate of float32

    def __hash__(self) -> int:
        return hash(self.name)  # every launch hashes its target

    @property
    def triple(self) -> str:
        return f"{self.arch}-{llvm.get_process_triple().split('-', 1)[1]}"


_HOST_ARCH = {"amd64": "x86_64", "arm64": "aarch64"}.get(platform.machine().lower(), platform.machine())
_AVX2 = ("avx2", "fma", "f16c")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")
_AVX2_TARGET = Target(
    name="avx2", arch="x86_64", cpu="x86-64", features=_AVX2, lanes=8, registers=16, byte_dot="maddubs"
)
_AVX512_TARGET = replace(_AVX2_TARGET, name="avx512", features=_AVX512, lanes=16, registers=32)
_NEON = ("neon", "dotprod")
_LINUX_FLAGS = {"neon": "asimd", "dotprod": "asimddp", "i8mm": "i8mm"}  # by LLVM's name for the feature
_NEON_TARGET = Target(
    name="neon", arch="aarch64", cpu="generic", features=_NEON, lanes=4, registers=32, byte_dot="sdot"
)

# Best first.
TARGETS = {
    target.name: target
    for target in (
        replace(
            _AVX512_TARGET,
            name="avx512-bf16",
            features=(*_AVX512, "avx512vnni", "avx512bf16"),
            byte_dot="vnni",
            pair_dot=True,
        ),
        replace(_AVX512_TARGET, name="avx512-vnni", features=(*_AVX512, "avx512vnni"), byte_dot="vnni"),
        _AVX512_TARGET,
        replace(_AVX2_TARGET, name="avx-vnni", features=(*_AVX2, "avxvnni"), byte_dot="vnni"),
        _AVX2_TARGET,
        replace(_NEON_TARGET, name="neon-i8mm", features=(*_NEON, "i8mm"), byte_dot="smmla"),
        _NEON_TARGET,
        Target(
            name="portable",
            arch=_HOST_ARCH,
            cpu="",
            features=(),
            lanes=4,
            registers=16,
            byte_dot="plain",
            converts_half=False,
        ),
    )
}


def _arm_features() -> set[str]:
    """Asks the operating system, since LLVM lists no features on macOS and leaves the dot product out on Linux."""
    if platform.system() == "Darwin":
        return {*_NEON, "i8mm"} if read_sysctl("hw.optional.arm.FEAT_I8MM") else set(_NEON)
    flags = processor_flags()
    return {feature for feature, flag in _LINUX_FLAGS.items() if flag in flags}


def _host_features() -> set[str]:
    if _HOST_ARCH == "aarch64":
        return _arm_features()
    try:
        return {name for name, present in llvm.get_host_cpu_features().items() if present}
    except RuntimeError:
        return set()


def tuned(target: Target, cpu: str) -> Target:
    """Returns `target` for LLVM's model `cpu` of this machine's processor.

    The model's name implies features that a hypervisor may hide, so those are switched off by name. On Arm that is
    SVE, for which no kernel asks.
    """
    listed = llvm.get_host_cpu_features() if target.arch == "x86_64" else {"sve": False}
    hidden = tuple(f"-{name}" for name, present in sorted(listed.items()) if not present)
    return replace(target, cpu=cpu, features=hidden + target.features)


@functools.cache
def runnable_targets() -> dict[str, Target]:
    """Returns the targets that this processor can execute, best first. The best is tuned for this very model."""
    features = _host_features()
    found = {name: t for name, t in TARGETS.items() if t.arch == _HOST_ARCH and features.issuperset(t.features)}
    if "neon-i8mm" in found and platform.system() == "Darwin":
        # On Apple's cores `smmla` is reported to multiply no faster than `sdot`, so its shuffles would be a loss.
        found = {"neon": found["neon"]} | found
    best = next(iter(found.values()))
    if best.features:
        found[best.name] = tuned(best, llvm.get_host_cpu_name())
    return found


def default_target() -> Target:
    """Returns the best target, or the one that TOKENMILL_ISA names."""
    runnable = runnable_targets()
    name = os.environ.get("TOKENMILL_ISA") or next(iter(runnable))
    if name not in runnable:
        raise ValueError(f"TOKENMILL_ISA is {name!r}, but this processor runs only {', '.join(runnable)}")
    return runnable[name]


def target_machine(target: Target) -> llvm.TargetMachine:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    features = ",".join(name if name.startswith("-") else f"+{name}" for name in target.features)
    return llvm.Target.from_triple(target.triple).create_target_machine(
        cpu=target.cpu, features=features, opt=3, reloc="static", codemodel="jitdefault", jit=True
    )
