"""What each target compiles to, whether or not this processor can run it."""

import re
import struct
from dataclasses import replace

import pytest
import torch

from tokenmill import ops, runtime
from tokenmill.formats import QUANTIZATIONS, PackedWeight
from tokenmill.kernels.cpu import compiler, jit
from tokenmill.kernels.cpu.jit import team
from tokenmill.kernels.cpu.jit.arguments import layout_of
from tokenmill.kernels.cpu.simd import I32, U32, bitcast, dot
from tokenmill.kernels.cpu.simd.record import Layout
from tokenmill.runtime.isa import TARGETS

from ..ops.cases import BF16, CASES, F16, F32, Draw
from ..tiers import mostly_exhaustive
from .lowerings import PORTABLE

_BY_NAME = {str(case): case for case in CASES}
_LIBRARY_CALLS = {"memcpy", "memset", "memmove", "sched_yield"}
_ARM = "neon", "neon-i8mm"
_FMA = {name: rf"vfmadd\d+ps\s.*%{'z' if '512' in name else 'y'}mm" for name in TARGETS}
_FMA |= dict.fromkeys(_ARM, r"fmla\s+v\d+\.4s")
_DOT = {
    "avx512-bf16": r"vpdpbusd\s.*%zmm",
    "avx512-vnni": r"vpdpbusd\s.*%zmm",
    "avx512": r"vpmaddubsw\s.*%zmm",
    "avx-vnni": r"\{vex\}\s+vpdpbusd\s.*%ymm",
    "avx2": r"vpmaddubsw\s.*%ymm",
    **dict.fromkeys(_ARM, r"sdot\s+v\d+\.4s.*\.4b\[3\]"),
}
_SHUFFLE = dict.fromkeys(TARGETS, r"vpshufb\s") | dict.fromkeys(_ARM, r"tbl\s")
_HALF = dict.fromkeys(TARGETS, r"vcvtph2ps\s") | dict.fromkeys(_ARM, r"fcvtl2?\s")


def launches(case, dtype, target, monkeypatch):
    """The distinct (body, layout) that a case would launch."""
    call, seen = case.build(Draw(4), dtype), {}
    with monkeypatch.context() as patch, runtime.configured(target=target, fixed_threads=2):
        patch.setattr(jit.Kernel, "launch", lambda k, _, a, *rest: seen.setdefault((k.body, layout_of(a))))
        getattr(ops, case.operator)(**call)
    assert seen
    return list(seen)


def undefined_symbols(code):
    """Of a 64-bit ELF object."""
    if not code.startswith(b"\x7fELF"):
        pytest.skip("object files are not ELF here")
    (start,), (count,) = struct.unpack_from("<Q", code, 0x28), struct.unpack_from("<H", code, 0x3C)
    sections = [struct.unpack_from("<4xI16xQQI", code, start + 64 * index) for index in range(count)]
    [(_, offset, size, link)] = (section for section in sections if section[0] == 2)
    names, symbols = code[sections[link][1] :], struct.iter_unpack("<I2xH16x", code[offset : offset + size])
    return {names[at : names.index(0, at)].decode() for at, section in symbols if at and not section}


@pytest.mark.parametrize("name", mostly_exhaustive(_DOT, "avx512-vnni", "avx2", "neon"))
@pytest.mark.parametrize(
    ("case", "dtype", "patterns"),
    [
        ("linear-packed", F16, [_FMA, _HALF]),
        ("linear-q8_0-quantized-input", F32, [_DOT]),
        ("linear-q4_0-quantized-input", F32, [_DOT]),
        pytest.param("paged_attention-in-place-causal", F16, [_FMA, _HALF], marks=pytest.mark.exhaustive),
        pytest.param("linear-4bit-wide-table", F32, [_DOT, _SHUFFLE], marks=pytest.mark.exhaustive),
        pytest.param("linear-2bit-16-min-nibbles", F32, [_DOT], marks=pytest.mark.exhaustive),
        pytest.param("linear-3bit-16-blocks", F32, [_DOT], marks=pytest.mark.exhaustive),
        pytest.param("linear-6bit-16", F32, [_DOT], marks=pytest.mark.exhaustive),
    ],
)
def test_products_use_the_targets_instructions(name, case, dtype, patterns, monkeypatch):
    target = TARGETS[name]
    text = "".join(
        compiler.assembly(*kernel, target) for kernel in launches(_BY_NAME[case], dtype, target, monkeypatch)
    )
    for pattern in patterns:
        assert re.search(pattern[name], text)
    assert "512" in name or "%zmm" not in text


@pytest.mark.parametrize("name", TARGETS)
def test_team_calls_only_the_c_library(name):
    for body in (team._lead, team._help):
        assert undefined_symbols(compiler.object_code(body, Layout(()), "kernel", TARGETS[name])) == {"sched_yield"}


@pytest.mark.parametrize(("name", "key"), [("neon", "operator"), *((name, "build") for name in TARGETS)])
@pytest.mark.exhaustive
def test_kernels_call_only_the_c_library(name, key, monkeypatch):
    """For one case of each operator or, exhaustively, every core case."""
    target, cases = TARGETS[name], {getattr(case, key): case for case in CASES if case.core}
    dtype = BF16 if name in ("avx512", "avx2") else F16
    kernels = {k: None for case in cases.values() for k in launches(case, dtype, target, monkeypatch)}
    for kernel in kernels:
        assert undefined_symbols(compiler.object_code(*kernel, "kernel", target)) <= _LIBRARY_CALLS, kernel[0]


def _unsigned_by_signed(name, dtype, lanes, total, w, x):
    """vpdpbusd, in operations that any processor has."""
    for shift in (24, 16, 8, 0):
        total += bitcast(bitcast(w, U32) << shift >> 24, I32) * (x << shift >> 24)
    return total


@pytest.mark.parametrize("quant", mostly_exhaustive(["q8_0", "q4_0", "w8a8"], "q4_0"))
def test_vnni_arithmetic_with_the_instruction_emulated(quant, monkeypatch, tmp_path):
    """VNNI takes unsigned weights, so 8-bit codes are shifted and the product must take that out again."""
    monkeypatch.setattr(dot, "_instruction", _unsigned_by_signed)
    monkeypatch.setenv("TOKENMILL_CACHE", str(tmp_path))
    format, width = QUANTIZATIONS[quant], 4096
    low = -128 if format.bits == 8 else 0
    codes = torch.randint(low, low + 2**format.bits, (19, width))
    codes[:3] = torch.tensor([low, low + 2**format.bits - 1, format.zero])[:, None]
    weight = PackedWeight.zeros(format, (19, width))
    weight.set_codes(codes, torch.ones(19, weight.scales.shape[1]))
    x = torch.rand(7, width)  # all of one sign, so that the shift adds up
    with runtime.configured(target=replace(PORTABLE, name="emulated-vnni", byte_dot="vnni")):
        result = ops.linear(x, weight)
    with runtime.configured(target=PORTABLE):
        assert torch.equal(result, ops.linear(x, weight))
