"""The Arm targets: their results under qemu, their inner loops, and the choice among them."""

import platform
from functools import partial

import pytest
import torch

from tokenmill import host, ops
from tokenmill.formats import QUANTIZATIONS
from tokenmill.runtime import isa
from tokenmill.runtime.isa import TARGETS, tuned

from ..ops import test_against_reference, test_edges, test_products, test_same_bits
from ..ops.cases import BF16, CASES, F16, F32, Draw
from ..ops.cases.products import FORMATS, make_weight
from . import test_simd
from .emulator import emulated
from .loops import KINDS, matmul_loops
from .lowerings import ARM_PORTABLE, I8MM, NEON

_MODELS = {
    "graviton2": NEON,
    "graviton3": I8MM,
    "graviton4": tuned(TARGETS["neon-i8mm"], "neoverse-v2"),
    "apple-m1": tuned(TARGETS["neon"], "apple-m1"),
}


def _parameter(*values, id, usual):
    return pytest.param(*values, id=id, marks=() if id in usual else pytest.mark.exhaustive)


def _cases():
    """Every case runs on `neon`, in one dtype after another. Only matmuls differ on `neon-i8mm`."""
    usual = {"linear-packed-neon", "linear-q4_0-quantized-input-neon-i8mm"}
    for index, case in enumerate(CASES):
        is_matmul = case.operator in ("linear", "matmul", "fused_moe", "mul_mat_id")
        for turn, target in enumerate([NEON, *[I8MM] * is_matmul, *[ARM_PORTABLE] * case.core]):
            dtype = (F32, F16, BF16)[(index + turn) % 3]
            yield _parameter(case, target, dtype, id=f"{case}-{target.name}", usual=usual)


@pytest.mark.parametrize(("case", "target", "dtype"), list(_cases()))
def test_kernel_agrees_with_reference(case, target, dtype):
    with emulated(target):
        test_against_reference.test_kernel_agrees_with_reference(case, target, dtype)


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", [*QUANTIZATIONS, *FORMATS])
def test_no_bit_depends_on_the_batch_or_on_i8mm(kind):
    """Of 7 rows, 4 go through `smmla`, and 2 and 1 through `sdot`."""
    g = Draw(0)
    weight = make_weight(g, F32, FORMATS.get(kind, kind), 37, 768)
    x = g.normal(7, 768)
    with emulated(NEON):
        expected = ops.linear(x, weight)
    with emulated(I8MM):
        assert test_same_bits.same_bits(ops.linear(x, weight), expected)
        assert test_same_bits.same_bits(torch.cat([ops.linear(row, weight) for row in x.split(1)]), expected)


# Tests of the host's targets, on the corners where instruction sets differ.
_CORNERS = {
    "int8": test_products.test_the_whole_range_of_int8_multiplies_exactly,
    **{
        f"extreme-{quant}": partial(test_edges.test_extreme_codes_multiply_exactly, quant=quant)
        for quant in ("q8_0", "w8a8")
    },
    **{f"widen-{dtype}": partial(test_simd.test_widening_every_value, dtype=dtype) for dtype in test_simd.NARROW},
    **{
        f"narrow-{dtype}": partial(test_simd.test_narrowing_at_and_beside_every_value_and_tie, dtype=dtype)
        for dtype in (*test_simd.NARROW, torch.int8)
    },
    "attention-bits": partial(test_same_bits.test_attention, window=150, sunk=True),
}


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", _CORNERS)
def test_corner(name):
    with emulated(I8MM):
        _CORNERS[name](I8MM)


@pytest.mark.parametrize(
    ("kind", "target"),
    [
        _parameter(kind, target, id=f"{kind}-{model}", usual={"q8_0-graviton2", "q4_0-graviton3", "bfloat16-apple-m1"})
        for kind in KINDS
        for model, target in _MODELS.items()
    ],
)
@pytest.mark.skipif(platform.system() != "Linux", reason="Apple's assembly has another syntax")
def test_inner_loops_keep_their_sums_in_registers(kind, target):
    tallest, *others = matmul_loops(kind, target)
    assert len(others) >= 3  # two rows, and one row against one panel or two
    # A super-block's 16 float totals do not fit beside the integer sums. Each group may load and store them once.
    allowed = 2 * 16 * {"q4_k": 1, "q5_k": 1, "q6_k": 2}.get(kind, 0)
    for loop in (tallest, *others):
        assert len(loop.spills) <= allowed
        assert loop.matching("sdot") == loop.matching(r"sdot.*\.4b\[\d\]")
    gains = target.byte_dot == "smmla" and kind in ("q8_0", "q4_0", "q4_k", "q5_k")
    assert len(tallest.matching("smmla")) == (64 if gains else 0)


def _runnable_on(monkeypatch, system):
    monkeypatch.setattr(isa, "_HOST_ARCH", "aarch64")
    monkeypatch.setitem(TARGETS, "portable", ARM_PORTABLE)
    monkeypatch.setattr(platform, "system", lambda: system)
    return list(isa.runnable_targets.__wrapped__())


@pytest.mark.parametrize(
    ("cores", "expected"),
    [
        (["fp asimd asimddp sve i8mm"] * 2, ["neon-i8mm", "neon", "portable"]),
        (["fp asimd asimddp i8mm", "fp asimd asimddp"], ["neon", "portable"]),
        (["fp asimd asimddp svei8mm"], ["neon", "portable"]),
        (["fp asimd"], ["portable"]),
        ([], ["portable"]),
    ],
)
def test_linux_takes_the_best_target_of_all_cores(cores, expected, monkeypatch, tmp_path):
    (tmp_path / "proc").mkdir()
    (tmp_path / "proc/cpuinfo").write_text("".join(f"processor\t: 0\nFeatures\t: {flags}\n\n" for flags in cores))
    monkeypatch.setattr(host, "_ROOT", tmp_path)
    assert _runnable_on(monkeypatch, "Linux") == expected


@pytest.mark.parametrize(("i8mm", "expected"), [(0, ["neon", "portable"]), (1, ["neon", "neon-i8mm", "portable"])])
def test_macos_prefers_sdot(i8mm, expected, monkeypatch):
    monkeypatch.setattr(isa, "read_sysctl", {"hw.optional.arm.FEAT_I8MM": i8mm}.get)
    assert _runnable_on(monkeypatch, "Darwin") == expected
