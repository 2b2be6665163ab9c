import pytest
import torch
import torch.nn.functional as F

import tokenmill.compat.torch_mlu_ops as tmo

from ..tiers import mostly_exhaustive
from .oracles import (
    assert_close,
    assert_codes,
    assert_refused,
    coded_experts,
    codes,
    dynamic,
    floats,
    gated,
    ints,
    linear,
    rounded,
    scales,
)

F32 = torch.float32
CUSUM = [0, 2, 5, 5, 6, 8]
RANK = ints(CUSUM), 1, 3  # owns the sorted rows 2 to 6
LOCAL_EXPERTS = [0, 0, 0, 2]


def test_moe_cast_gating(dtype):
    x, weight = floats(dtype, 2, 3, 37), floats(F32, 5, 37)
    assert_close(tmo.moe_cast_gating(x, weight), linear(x, weight), F32)


@pytest.mark.parametrize("normed_by", [None, "topk_logit", "softmax_logit"])
@pytest.mark.parametrize("form", ["plain", "masked", "grouped"])
def test_moe_softmax_topk(dtype, normed_by, form):
    x = floats(dtype, 2, 3, 12)
    x[0, 0] = 0
    mask = (torch.rand(1, 3, 12) < 0.7).to(dtype) if form == "masked" else None
    eligible = p = x.double().softmax(-1) * (1 if mask is None else mask)
    if form == "grouped":
        losers = p.view(2, 3, 4, 3).amax(-1).sort(descending=True, stable=True).indices[..., 2:]
        eligible = p.view(2, 3, 4, 3).scatter(2, losers[..., None].expand(-1, -1, -1, 3), -1).flatten(2)
    best, chosen = (part[..., :4] for part in eligible.sort(descending=True, stable=True))
    total = {None: 1, "topk_logit": best.sum(-1, True), "softmax_logit": p.sum(-1, True)}[normed_by]
    groups = 4 if form == "grouped" else -1
    weights, experts = tmo.moe_softmax_topk(x, 4, bool(normed_by), groups, 2, mask, normed_by or "topk_logit")
    torch.testing.assert_close(experts, chosen.int())
    assert_close(weights, best / total, F32)


def test_moe_gen_idx():
    results = tmo.moe_gen_idx(ints([[1, 0], [2, 1], [0, 1]]), 4)
    assert [x.tolist() for x in results] == [[0, 2, 0, 1, 2, 1], [2, 0, 5, 3, 1, 4], [2, 3, 1, 0], [0, 2, 5, 6, 6]]
    ids = torch.randint(7, (33, 3), dtype=torch.int32)
    order, count = ids.flatten().argsort(stable=True), ids.flatten().bincount(minlength=7)
    expected = order // 3, order.argsort(), count, F.pad(count.cumsum(0), (1, 0))
    torch.testing.assert_close(tmo.moe_gen_idx(ids, 7), tuple(x.int() for x in expected))


def test_moe_expand_input(dtype):
    x = torch.arange(1, 13).view(3, 4).to(dtype)
    assert torch.equal(tmo.moe_expand_input(x, ints([1, 0, 2, 2, 1, 0])), x[[1, 0, 2, 2, 1, 0]])
    x, index = codes(4, 37), ints([0, 1, 3, 2, 0, 1, 2, 3])
    result = tmo.moe_expand_input(x, index, *RANK)
    assert result.shape == (8, 37)
    assert torch.equal(result[:4], x[index[2:6]])


@pytest.mark.parametrize("width", [37, 64])
@pytest.mark.parametrize("start", [None, 2])
def test_moe_quantize(dtype, width, start):
    x, smooth, index = floats(dtype, 4, width), scales(3, width, unit=50), ints([0, 1, 3, 2, 0, 1, 2, 3])
    product = x[index[start or 0 :][:4]].double() * smooth[LOCAL_EXPERTS]
    arguments = x, smooth, None, ints([3, 0, 1]), index, start and ints([start])
    given = codes(8, width), scales(8)
    for outputs in ((None, None), given):
        result, scale = tmo.moe_quantize(*arguments, *outputs)
        assert (result.shape, scale.shape) == ((8, width), (8,))
        assert_codes(result[:4], dynamic(product)[0])
        assert_close(scale[:4], dynamic(product)[1][:, 0], F32)
    assert result is given[0]
    assert scale is given[1]
    (result,) = tmo.moe_quantize(*arguments, given[0], dynamic_quant=False)
    assert result is given[0]
    assert_codes(result[:4], rounded(product))


def test_moe_active_example(dtype):
    x = torch.tensor([[2, 4, 5, 6], [1, 4, 5, 3], [3, 5, 7, 8], [6, 8, 5, 3], [2, 3, 4, 5], [2, 9, 2, 3]], dtype=dtype)
    bias = torch.tensor([[1, 0, 1, 0], [0, 1, 2, 2], [2, 3, 2, 3], [1, 2, 3, 4]], dtype=dtype)
    first = torch.tensor([[3, 4], [2, 4], [3, 6], [6, 9], [4, 6], [3, 11]]).double()
    expected = F.silu(first) * torch.tensor([[6, 6], [6, 3], [9, 10], [7, 5], [6, 8], [5, 7]])
    assert_close(tmo.moe_active(x, "silu", True, None, bias, ints([0, 2, 4, 5, 6]), 0, 4), expected, dtype)


@pytest.mark.parametrize("place", ["apart", "input", "first half", "start of memory"])
def test_moe_active_output_may_overlap(dtype, place):
    x, bias = floats(dtype, 8, 38), floats(dtype, 3, 38)
    expected = gated(x[:4].double() + bias[LOCAL_EXPERTS], F.silu)
    places = {"apart": floats(dtype, 8, 30)[:, :19], "input": x, "first half": x[:, :19]}
    output = places.get(place, x.view(16, 19)[:8])
    result = tmo.moe_active(x, "silu", True, output, bias, *RANK)
    assert result is output or place == "input"
    assert_close(result[:4], expected, dtype)
    assert torch.equal(output[:4, :19], result[:4])


def test_moe_active_plain(dtype):
    x = floats(dtype, 2, 3, 37)
    assert_close(tmo.moe_active(x, "gelu", False), F.gelu(x.double()), dtype)


def test_moe_combine_result_example(dtype):
    rows = torch.tensor([[1, 2, 1, 1], [1, 1, 1, 2], [2, 1, 1, 1], [1, 1, 1, 1]], dtype=dtype)
    residual = torch.tensor([[1] * 4, [0] * 4], dtype=dtype)
    arguments = rows, torch.tensor([[0.0, 0], [1, 1]]), ints([0, 1, 2, 3]), residual
    assert tmo.moe_combine_result(*arguments, None, 0, 2).tolist() == [[1, 1, 1, 1], [3, 2, 2, 2]]
    assert tmo.moe_combine_result(*arguments, ints([0, 2, 4]), 0, 2, 1 - residual).tolist() == [[1] * 4, [5, 4, 4, 4]]


def test_moe_combine_result_reads_local_rows(dtype):
    rows, weights, ids = floats(dtype, 8, 37), scales(4, 2, unit=1), [5, 0, 7, 2, 1, 6, 4, 3]
    residual, bias = floats(dtype, 4, 37), floats(dtype, 3, 37)
    rows[4:], expected = torch.nan, residual.double().clone()
    for pair, g in enumerate(ids):
        if 2 <= g < 6:
            expected[pair // 2] += weights.flatten()[pair] * (rows[g - 2].double() + bias[LOCAL_EXPERTS[g - 2]])
    assert_close(tmo.moe_combine_result(rows, weights, ints(ids), residual, *RANK, bias), expected, dtype)


def mixture(x, logits, first, residual, renormalize, expert):
    """`expert(e, row)` computes one of three local experts."""
    weights, chosen = logits.double().softmax(-1).flatten(0, -2).topk(2)
    weights = weights / weights.sum(-1, True) if renormalize else weights
    result = residual.double().flatten(0, -2).clone()
    for t, row in enumerate(x.double().flatten(0, -2)):
        for weight, e in zip(weights[t], chosen[t] - first, strict=True):
            result[t] += weight * expert(e, row) if 0 <= e < 3 else 0
    return result.view(x.shape)


@pytest.mark.parametrize("is_gated", [True, False])
def test_fused_moe(dtype, is_gated):
    (x, residual), logits, rows = floats(dtype, 2, 2, 3, 37), floats(F32, 2, 3, 5), 19 * (1 + is_gated)
    w1, w2 = floats(dtype, 3, rows, 37, scale=0.2), floats(dtype, 3, 37, 19, scale=0.2)
    bias1, bias2 = floats(dtype, 3, rows), floats(dtype, 3, 37)

    def expert(e, row):
        h = linear(row, w1[e], bias1[e])
        return linear(gated(h, F.silu) if is_gated else F.silu(h), w2[e], bias2[e])

    tail = *[None] * 4, 2, is_gated, is_gated, "silu", 1
    result = tmo.fused_moe(x, logits, w1, w2, bias1, bias2, residual, *tail)
    assert_close(result, mixture(x, logits, 1, residual, is_gated, expert), dtype)
    assert tmo.fused_moe(x[:0], logits[:0], w1, w2, bias1, bias2, None, *tail).shape == (0, 3, 37)


@pytest.mark.parametrize("kind", mostly_exhaustive(["int8", "int4", "mixed"], "int8"))
def test_fused_moe_quantised(dtype, kind):
    (x, residual), logits = floats(dtype, 2, 6, 64), floats(F32, 6, 5)
    (w1, w1_scale, flags1, up), (w2, w2_scale, flags2, down) = (coded_experts(kind, 3, n, 64) for n in (128, 64))
    input_smooth, act_smooth = scales(3, 64, unit=1), scales(64, unit=1)

    def expert(e, row):
        h = gated(linear(torch.mul(*dynamic(row * input_smooth[e])), up[e]), F.silu)
        return linear(torch.mul(*dynamic(h * act_smooth)), down[e])

    quantisation = input_smooth, act_smooth, w1_scale, w2_scale
    result = tmo.fused_moe(
        x, logits, w1, w2, None, None, residual, *quantisation, 2, True, True, "silu", 2, 0, 0, flags1, flags2
    )
    assert_close(result, mixture(x, logits, 2, residual, True, expert), dtype)


def test_bad_arguments():
    x = floats(torch.float16, 8, 12)
    for name, bad in [("topk", 13), ("num_expert_group", 5), ("mask", x[:1]), ("normed_by", "sum")]:
        assert_refused(tmo.moe_softmax_topk, {"input": x, "topk": 2, "topk_group": 1}, name, **{name: bad})
    assert_refused(tmo.moe_softmax_topk, {"input": x, "topk": 2, "num_expert_group": 2}, "topk_group")
    assert_refused(tmo.moe_gen_idx, {"expert_id": ints([[0, 4]]), "expert_num": 4}, "expert_id")
    rank = {"input": x, "cusum_token_count": ints(CUSUM), "start_expert_id": 1, "expert_size": 3}
    assert_refused(tmo.moe_expand_input, rank, "gather_idx", gather_idx=ints([8] * 8))
    assert_refused(tmo.moe_expand_input, rank, "cusum_token_count", gather_idx=ints([0] * 5))
    call = rank | {"act_mode": "silu", "is_gated": True, "output": x}
    for name, bad in [("expert_size", 5), ("bias", x[:5]), ("cusum_token_count", ints([0, 3, 2, 5, 6, 8]))]:
        assert_refused(tmo.moe_active, call, name, **{name: bad})
    assert_refused(tmo.moe_active, call, "bias", bias=x[:3], cusum_token_count=None)
    call = rank | {"reduce_weight": scales(4, 2), "residual": None}
    assert_refused(tmo.moe_combine_result, call, "gather_ids", gather_ids=ints([8] * 8))
    call = {"x": x, "smooth": scales(12), "token_count": ints([2]), "gather_index": ints([0, 1, 2])}
    for name, bad in [("zero", x), ("gather_index_start_position", ints([2])), ("output_scale", scales(2))]:
        assert_refused(tmo.moe_quantize, call | {"output": codes(3, 12)}, name, **{name: bad})
    call = dict.fromkeys(["bias1", "bias2", "residual", "input_smooth", "act_smooth", "w1_scale", "w2_scale"])
    call |= {"hidden_states": x, "gating_output": x, "w1": x[None], "w2": x.T[None, :, :4], "topk": 2}
    for name, bad in [
        ("cncl_comm", 1),
        ("w1_scale", scales(1, 8)),
        ("w2", x.T[None]),
        ("bias2", x),
        ("start_expert_id", 12),
        ("gating_output", x[:3]),
        ("w1_quant_flag", [4]),
    ]:
        assert_refused(
            tmo.fused_moe, call | {"renormalize": True, "gated": True, "act_mode": "silu"}, name, **{name: bad}
        )
