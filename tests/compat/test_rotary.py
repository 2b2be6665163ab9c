import pytest
import torch

import tokenmill.compat.torch_mlu_ops as tmo

from .oracles import (
    assert_close,
    assert_codes,
    assert_refused,
    codes,
    dynamic,
    floats,
    ints,
    layer_norm,
    rounded,
    scales,
    unpack,
)


def rotated(x, sin, cos, interleaved=False):
    """One token's heads, and one row of each table."""
    y, width = x.double().clone(), len(cos)
    x = y[..., :width].clone()
    if interleaved:
        turned = torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)
    else:
        turned = torch.cat([-x[..., width // 2 :], x[..., : width // 2]], -1)
    y[..., :width] = x * cos.double() + turned * sin.double()
    return y


@pytest.mark.parametrize("layout", ["padded", "uneven", "packed"])
@pytest.mark.parametrize("positions", ["zero", "starts", "flat", "rows"])
@pytest.mark.parametrize(("interleaved", "ntk"), [(False, False), (True, True)])
def test_apply_rotary(dtype, layout, positions, interleaved, ntk):
    packed = layout == "packed"
    memory = floats(dtype, 9, 5, 14) if packed else floats(dtype, 3, 3 + (layout == "uneven"), 5, 14)
    window = (slice(None), slice(3)) if packed else (slice(None), slice(3), slice(3))
    tokens = [(b, t) for b, n in enumerate([4, 0, 5] if packed else [3, 3, 3]) for t in range(n)]
    sin, cos = floats(dtype, *[3] * ntk, 20, 20).chunk(2, -1)
    each = torch.randint(20, (9,), dtype=torch.int32)
    ids = {"zero": None, "starts": ints([2, 0, 7]), "flat": each, "rows": each if packed else each.view(3, 3)}[
        positions
    ]
    discrete, expected = positions in ("flat", "rows"), memory.double()
    for i, (b, t) in enumerate(tokens):
        p = each[i] if discrete else t + (0 if ids is None else ids[b])
        row, at = (b, p) if ntk else p, i if packed else (b, t)
        expected[window][at] = rotated(memory[window][at], sin[row], cos[row], interleaved)
    x = memory[window]
    assert (
        tmo.apply_rotary(x, sin, cos, ids, ints([0, 4, 4, 9]) if packed else None, interleaved, discrete, ntk, 5) is x
    )
    assert_close(memory, expected, dtype)


def step(dtype):
    call = {"qkv": floats(dtype, 3, 1, 7, 16), "position_id": ints([4, 0, 8])}
    call |= {name: floats(dtype, 9, 16) for name in ("sin_cache", "cos_cache")}
    call |= {name: floats(dtype, 4, 2, 6, 16) for name in ("k_cache_hp", "v_cache_hp")}
    return call | {"gamma": floats(dtype, 16), "beta": floats(dtype, 16)}


def run_step(call):
    """Checks `qkv`, and returns the keys and values that are due in the caches."""
    qkv, tables = call["qkv"].double().clone(), (call["sin_cache"], call["cos_cache"])
    turned = torch.stack(
        [rotated(qkv[b, 0], *(table[p] for table in tables)) for b, p in enumerate(call["position_id"])]
    )
    assert tmo.fused_rope(**call) is None
    assert_close(call["qkv"][:, 0, :3], turned[:, :3], call["qkv"].dtype)
    assert torch.equal(call["qkv"][:, :, 3:].double(), qkv[:, :, 3:])
    return {"k": layer_norm(turned[:, 3:5], call["gamma"], call["beta"], 1e-5), "v": qkv[:, 0, 5:]}


@pytest.mark.parametrize(
    ("where", "places"),
    [
        ({"cache_seq_offsets_hp": [5, -1, 0]}, {0: (0, 5), 2: (2, 0)}),
        ({"cache_seq_offsets_hp": [5, 1, 0], "cache_bs_id_hp": [3, 0, -1]}, {0: (3, 5), 1: (0, 1)}),
        ({"slot_mapping_hp": [-1, 23, 7]}, {1: (3, 5), 2: (1, 1)}),
    ],
)
def test_fused_rope(dtype, where, places):
    call = step(dtype) | {name: ints(values) for name, values in where.items()}
    expected = {side: call[f"{side}_cache_hp"].double() for side in "kv"}
    for side, x in run_step(call).items():
        for b, (row, position) in places.items():
            expected[side][row, :, position] = x[b]
        assert_close(call[f"{side}_cache_hp"], expected[side], dtype)


def test_fused_rope_fills_a_mixed_cache(dtype):
    call = step(dtype) | {"slot_mapping_hp": ints([7, -1, 23]), "cache_seq_offsets_lp": ints([3, 8, -1])}
    call |= {"k_cache_lp": codes(3, 2, 10, 8), "v_cache_lp": codes(3, 2, 5, 16)}
    for side in "kv":
        call |= {f"{side}_cache_hp": codes(4, 2, 6, 16), f"{side}_scale_hp": scales(2, 16, unit=0.03)}
        call[f"{side}_scale_lp"] = scales(3, 2, 10, 2)
    before = {name: x.clone() for name, x in call.items()}
    for (side, x), dim in zip(run_step(call).items(), (-1, -2), strict=True):
        high, scale = before[f"{side}_cache_hp"].double(), before[f"{side}_scale_lp"].double()
        low = unpack(before[f"{side}_cache_lp"], dim).double()
        high[1, :, 1], _, high[3, :, 5] = rounded(x / call[f"{side}_scale_hp"])
        for b, position in ((0, 3), (1, 8)):
            low[b, :, position], scale[b, :, position] = dynamic(x[b], 4, 2)
        assert_codes(call[f"{side}_cache_hp"], high)
        assert_codes(unpack(call[f"{side}_cache_lp"], dim), low)
        assert_close(call[f"{side}_scale_lp"], scale, torch.float32)


def test_bad_arguments():
    call = step(torch.float16) | {"cache_seq_offsets_hp": ints([0, 1, 2])}
    assert_refused(tmo.fused_rope, call, "cache_seq_offsets_hp", cache_seq_offsets_hp=ints([0, 6, 0]))
    assert_refused(tmo.fused_rope, call, "cache_seq_offsets_hp", cache_seq_offsets_hp=None)
    assert_refused(tmo.fused_rope, call, "cache_bs_id_hp", cache_bs_id_hp=ints([0, 4, 1]))
    assert_refused(tmo.fused_rope, call, "position_id", position_id=ints([0, 9, 0]))
    assert_refused(tmo.fused_rope, call, "k_scale_hp", k_cache_lp=codes(3, 2, 10, 8), v_cache_lp=codes(3, 2, 5, 16))
    assert_refused(tmo.fused_rope, call, "qkv", qkv=call["qkv"][:, :, :4])
    call = {"input": floats(torch.float16, 2, 4, 2, 16)[:, :3], "max_seqlen": 3} | {
        name: call[name] for name in ("sin_cache", "cos_cache")
    }
    call |= dict.fromkeys(["position_ids", "cu_seqlens"]) | dict.fromkeys(
        ["interleaved", "discrete", "dynamic_ntk"], False
    )
    assert_refused(tmo.apply_rotary, call, "position_ids", position_ids=ints([0, 7]))
    assert_refused(tmo.apply_rotary, call, "position_ids", discrete=True)
    assert_refused(tmo.apply_rotary, call, "max_seqlen", max_seqlen=2)
    assert_refused(tmo.apply_rotary, call, "cos_cache", dynamic_ntk=True)
