"""What the weight codec must keep exact: extreme codes and scales, and the same bits in any batch."""

import functools
import itertools
from dataclasses import replace

import pytest
import torch

from tokenmill import ops, runtime
from tokenmill.formats import MXFP4, NVFP4, CodedMatrix, WeightFormat
from tokenmill.kernels.cpu.matmul import block_inputs
from tokenmill.runtime.isa import runnable_targets

from ..gpu.test_kernels import run_on_gpu
from ..kernels.lowerings import NATIVE, WIDE_TILES
from ..tiers import mostly_exhaustive
from .cases import F16, F32, Draw
from .cases.products import FORMATS, coded_weight

FOLDED = ["2bit-16-min-nibbles", "3bit-16-blocks"]
SUMMED = ["6bit-16-summed-blocks", "4bit-32-min-blocks", "3bit-table-blocks"]
NARROW = [*FOLDED, "1bit-table", "3bit-table-blocks", "4bit-wide-table", "mxfp4", "nvfp4"]


@pytest.fixture(
    params=[
        pytest.param(target, id=name, marks=() if target == NATIVE else pytest.mark.exhaustive)
        for name, target in runnable_targets().items()
    ]
)
def target(request):
    with runtime.configured(target=request.param):
        yield


@pytest.mark.parametrize("name", [*FOLDED, "4bit-wide-table", *SUMMED])
def test_extreme_levels_and_sub_scales_multiply_exactly(target, name):
    """No byte overflows into its neighbour, and no 16-bit sum saturates."""
    format = FORMATS[name]
    width = 320
    codes = torch.randint(2, (40, width), dtype=torch.uint8) * (2**format.bits - 1)
    codes[:4] = torch.tensor([0, 2**format.bits - 1] * 2)[:, None]
    scales = torch.ones(40, width // format.group)
    if format.block:
        ends = torch.tensor([0.0, 15] if format.minimum else [-32.0, 31])
        sub_scales = ends[torch.randint(2, scales.shape)]
        sub_scales[:4] = ends[[0, 0, 1, 1], None]
        scales = torch.stack([scales, sub_scales], 2)
    matrix = CodedMatrix(format, codes, scales, scales.flip(0) if format.minimum else None)
    x = torch.randint(2, (11, width)) * 254.0 - 127
    x[:2] = torch.tensor([[127], [-127]])
    expected = (x.double() @ matrix.dequantize(torch.float64).T).float()
    rounding = 4 * (name in SUMMED)  # their sums pass 2^24, and an overflow would be off by 2^16 or more
    torch.testing.assert_close(ops.linear(x, matrix.packed()), expected, atol=rounding, rtol=0)


def test_codes_of_minus_128_overflow_no_run():
    matrix = CodedMatrix(FORMATS[SUMMED[0]], torch.zeros(16, 256, dtype=torch.uint8), torch.ones(16, 16, 2))
    x = ops.QuantizedTensor(torch.full((9, 256), -128, dtype=torch.int8), torch.ones(9, 1))
    assert (ops.linear(x, matrix.packed()) == 256 * 32 * 128).all()


@pytest.mark.parametrize("name", mostly_exhaustive([*FOLDED, *SUMMED], FOLDED[0], SUMMED[0]))
def test_sub_scales_as_targets_with_32_bit_dot_products_apply_them(monkeypatch, name):
    """In portable instructions, with the tiles of AVX-512."""
    monkeypatch.setattr(block_inputs, "sums_in_pairs", lambda target: False)
    weight, _ = coded_weight(Draw(0), FORMATS[name], 40, 600)
    x = torch.randn(19, 600)
    with runtime.configured(target=replace(WIDE_TILES, name="wide-dots")):
        together = ops.linear(x, weight)
        assert torch.equal(torch.cat([ops.linear(row, weight) for row in x.split(1)]), together)
    monkeypatch.undo()
    torch.testing.assert_close(together, ops.linear(x, weight), atol=1e-5 * together.abs().max(), rtol=0)


@pytest.mark.parametrize("weight_only", [False, True])
@pytest.mark.parametrize("name", mostly_exhaustive([*NARROW, *SUMMED], *FOLDED, SUMMED[0]))
def test_a_row_has_the_same_bits_in_any_batch(name, weight_only):
    weight, _ = coded_weight(Draw(0), FORMATS[name], 83, 600)
    x = torch.randn(71, 600)
    linear = functools.partial(ops.linear, weight=weight, weight_only=weight_only)
    alone = torch.cat([linear(row) for row in x.split(1)])
    for threads, rows in itertools.product([1, 2], [2, 7, 23, 71]):
        with runtime.configured(fixed_threads=threads):
            assert torch.equal(torch.cat([linear(part) for part in x.split(rows)]), alone)


SIGNED = {
    "8bit-32": WeightFormat(F16, 8, 32),
    "8bit-96-min": WeightFormat(F32, 8, 96, True),
    "8bit-row": WeightFormat(F32, 8, "row"),
    "8bit-64-blocks": WeightFormat(F16, 8, 64, block=256),
    "4bit-wide-table": FORMATS["4bit-wide-table"],
}


@pytest.mark.parametrize("name", mostly_exhaustive(list(SIGNED), "8bit-96-min", "4bit-wide-table"))
def test_many_rows_meet_signed_bytes_as_one_does(name):
    """With AVX2 they take another microkernel, which treats neighbouring inputs by their signs."""
    weight, _ = coded_weight(Draw(0), SIGNED[name], 41, 300)
    steps = torch.cartesian_prod(*[torch.tensor([-1.0, 0.0, 1.0])] * 4)
    x = torch.cat([steps.repeat(1, 75), torch.randn(20, 300)])
    alone = torch.cat([ops.linear(row, weight) for row in x.split(1)])
    for threads, rows in itertools.product([1, 2], [16, 17, 101]):
        with runtime.configured(fixed_threads=threads):
            assert torch.equal(torch.cat([ops.linear(part, weight) for part in x.split(rows)]), alone)


@pytest.mark.parametrize("name", FOLDED)
def test_folded_formats_take_inputs_with_one_scale_for_a_row(name):
    weight, values = coded_weight(Draw(0), FORMATS[name], 20, 600)
    x = ops.quantize_rows(torch.randn(5, 600))
    assert weight.group == 256
    torch.testing.assert_close(ops.linear(x, weight), (x.dequantize(torch.float64) @ values.T).float())


@pytest.mark.parametrize("format", [MXFP4, NVFP4], ids=str)
def test_every_scale_of_fp4_is_exact(format):
    """With the subnormal ones. The largest of E8M0 fit only the level 1/2."""
    if format == MXFP4:
        scales = torch.arange(-127.0, 128).double().exp2().float()[:, None]
    else:
        sub_scales = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float().nan_to_num()
        scales = torch.stack([torch.ones(256), sub_scales], 1)[:, None]
    matrix = CodedMatrix(format, torch.ones(len(scales), format.group, dtype=torch.uint8), scales)
    expected = (scales[..., -1] if format.block else scales).expand(matrix.shape) / 2
    call = {"ids": torch.arange(len(scales)), "weight": matrix.packed()}
    assert torch.equal(ops.embedding(**call), expected)
    assert torch.equal(run_on_gpu(ops.embedding, call), expected)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"table": (0, 1)}, "a level from -127 to 127 for each code"),
        ({"table": (-128, 0, 1, 2)}, "a level from -127 to 127 for each code"),
        ({"table": (0, 1, 2, 3), "minimum": True}, "minimums exclude a table"),
        ({"divisor": 3}, "power of two"),
        ({"sub_scale": "uint4"}, "sub-scales need a block"),
        ({"block": 64, "sub_scale": "int5"}, "sub-scales need a block"),
        ({"block": 48, "dtype": F32}, "whole number of groups"),
    ],
)
def test_formats_that_no_kernel_reads_are_refused(changes, message):
    with pytest.raises(ValueError, match=message):
        replace(WeightFormat(F16, 2, 32), **changes)
