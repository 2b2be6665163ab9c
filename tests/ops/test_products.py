"""Products with unpacked and quantised weights, and the operators built on them, against plain formulas."""

import pytest
import torch
from torch.nn import functional

from tokenmill import ops

from .cases import BF16, F8


def ones_like_rows(codes, **options):
    return ops.QuantizedTensor(codes.to(torch.int8), torch.ones(len(codes), 1), **options)


def test_the_whole_range_of_int8_multiplies_exactly(lowering):
    extremes = torch.tensor([127, -127, -128])
    a, b = (torch.cat([extremes[:, None].expand(3, 256), extremes[torch.randint(3, (n, 256))]]) for n in (9, 20))
    assert torch.equal(ops.linear(ones_like_rows(a), ones_like_rows(b)), (a @ b.T).float())


@pytest.mark.parametrize(("codes", "group"), [("int8", None), ("int4", 32), ("fp8", 16)])
def test_packing_changes_no_bit_of_a_product(codes, group):
    weight, x = ops.quantize_groups(torch.randn(3, 37, 96), group, codes=codes), torch.randn(21, 96)
    packed, offsets = ops.pack_experts(weight), torch.tensor([0, 1, 1, 21])
    assert torch.equal(packed.dequantize(), ops.dequantize(weight))
    assert torch.equal(ops.grouped_linear(x, packed, offsets), ops.grouped_linear(x, weight, offsets))


@pytest.mark.parametrize("group", [None, 32])
def test_an_fp8_weight_asks_for_its_input_as_floats(group):
    codes, x = ops.quantize_groups(torch.randn(8, 64), group, codes="fp8"), torch.randn(2, 64)
    weight = ops.pack_weight(codes)
    assert torch.equal(weight.dequantize(), codes.dequantize())
    assert torch.equal(ops.linear(ops.rms_norm(x, quantize=weight.group), weight), ops.linear(ops.rms_norm(x), weight))


def test_fp8_blocks_keep_their_partial_last_row_of_scales_when_fused(backend):
    def blocked(rows):
        weight = ops.QuantizedTensor(
            (torch.randn(rows, 200) * 50).to(F8), torch.rand(-(-rows // 128), 2) / 999, block=(128, 128)
        )
        return weight, weight.codes.double() * weight.scales.double().kron(torch.ones(128, 128))[:rows, :200]

    (first, first_values), (second, second_values), x = blocked(576), blocked(130), torch.randn(3, 200)
    fused = ops.pack_weight([first, second])
    assert first.scales.shape == (5, 2)
    assert fused.nbytes < 1.5 * 706 * 200
    torch.testing.assert_close(ops.linear(x, fused), (x.double() @ torch.cat([first_values, second_values]).T).float())
    torch.testing.assert_close(
        ops.embedding(torch.tensor([575, 576]), fused), torch.stack([first_values[-1], second_values[0]]).float()
    )


@pytest.mark.parametrize("dtype", [torch.int8, F8])
def test_four_bit_experts_with_static_activations_and_a_hadamard_rotation(dtype):
    """W4A8 and W4AFP8. Each expert has one activation scale, which is folded into those of its weight."""
    top, offsets, peaks = 127 if dtype == torch.int8 else 448, torch.tensor([0, 32, 64]), torch.tensor([5.0, 6.0])
    x, weights = torch.randn(64, 3584), torch.randn(2, 24, 3584) / 3584**0.5
    rotated = ops.quantize_groups(ops.hadamard(weights), codes="int4")
    folded = ops.QuantizedTensor(rotated.codes, rotated.scales * (peaks / top)[:, None, None], nibbles=-1)
    codes = ops.quantize(ops.hadamard(x), (top / peaks)[:, None].expand(2, 3584), dtype=dtype, offsets=offsets)
    result = ops.grouped_linear(ops.QuantizedTensor(codes, torch.ones(1, 1)), folded, offsets).view(2, 32, 24)
    torch.testing.assert_close(result, (codes.double().view(2, 32, -1) @ folded.dequantize(torch.float64).mT).float())
    exact = x.view(2, 32, -1) @ weights.mT
    assert (result - exact).norm() < 0.18 * exact.norm()  # a step of 3.7 / 7 deviations has an error of 0.15


def test_matmul_activates_last_and_ignores_the_addend_when_beta_is_zero(backend):
    a, b, bias, addend = map(torch.randn, [(2, 5, 9), (2, 9, 19), (19,), (2, 5, 19)])
    result = ops.matmul(a, b, bias, addend=addend, alpha=0.5, beta=3, activation="relu")
    torch.testing.assert_close(result, (0.5 * (a @ b + bias) + 3 * addend).relu())
    torch.testing.assert_close(ops.matmul(a, b, addend=addend * torch.nan, beta=0), a @ b)


def test_bfloat16_products_have_the_same_bits_in_any_batch():
    x, weight = torch.randn(29, 77).to(BF16), torch.randn(50, 77).to(BF16)
    alone = torch.cat([ops.linear(row, weight, dtype=torch.float32) for row in x.split(1)])
    assert torch.equal(ops.linear(x, ops.pack_weight(weight), dtype=torch.float32), alone)


@pytest.mark.parametrize("quant", [None, "q8_0"])
def test_blocks_are_their_steps(quant):
    x, (up, gate), down, scale = (
        torch.randn(5, 64),
        torch.randn(2, 40, 64) / 8,
        torch.randn(64, 40) / 6,
        torch.randn(64),
    )
    up, gate, down = (ops.pack_weight(weight, quant) for weight in (up, gate, down))
    norm, normed = ops.Norm(scale), ops.rms_norm(x, scale)
    torch.testing.assert_close(
        ops.project(x, [up, gate], norm=norm), [ops.linear(normed, up), ops.linear(normed, gate)]
    )
    hidden = functional.silu(ops.linear(normed, gate)) * ops.linear(normed, up)
    result = ops.feed_forward(x, up, down, gate=gate, norm=norm, residual=x, scale=2, residual_scale=0.5)
    torch.testing.assert_close(result, 2 * ops.linear(hidden, down) + 0.5 * x)


@pytest.mark.parametrize("inputs", [1, 3])
def test_mul_mat_id(backend, inputs):
    weight, x, experts = torch.randn(4, 7, 9), torch.randn(5, inputs, 9), torch.randint(4, (5, 3))
    torch.testing.assert_close(ops.mul_mat_id(weight, x, experts), (weight[experts] @ x[..., None])[..., 0])


def test_shards_of_an_embedding_add_up(backend):
    weight = torch.tensor([[1.0, 2, 3, 4], [5, 6, 7, 8], [4, 3, 2, 1]])
    result = ops.embedding(torch.tensor([1, 5, 6, 7, 8, 9, -(2**63)]), weight, first_id=5)
    assert torch.equal(result, functional.pad(weight, (0, 0, 1, 3)))


def test_rows_are_set_by_indices_that_repeat_and_got_back(backend):
    target, source, indices = torch.zeros(4, 3, 5, 2), torch.randn(4, 3, 2, 2), torch.tensor([[[4, 0]], [[1, 3]]])
    ops.set_rows(target, source, indices)
    assert torch.equal(target[2, 1, [4, 0]], source[2, 1])
    assert torch.equal(target[3, 2, [1, 3]], source[3, 2])
    assert torch.equal(ops.get_rows(target, indices.repeat(2, 3, 1)), source)


def test_set_and_acc_work_on_a_view(backend):
    target, source = torch.ones(3, 4), torch.tensor([[5.0, 6], [7, 8]])
    assert ops.set(target, source, [8], 1).tolist() == [[1, 5, 6, 1], [1, 1, 1, 1], [1, 7, 8, 1]]
    assert (target == 1).all()
    assert ops.acc(target, source, [4], 6, in_place=True) is target
    assert target.tolist() == [[1, 1, 1, 1], [1, 1, 6, 7], [1, 1, 8, 9]]
