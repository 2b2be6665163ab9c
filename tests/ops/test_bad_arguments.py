"""A bad argument raises an error that names it, before anything is written."""

from dataclasses import replace

import pytest
import torch

from tokenmill import ops
from tokenmill.formats import WeightFormat

from .cases import CASES, F32, Draw
from .test_repeated_calls import REPEATS

_BY_NAME = {str(case): case for case in CASES}
LINEAR, NORM, ROPE = "linear-q8_0-gated", "rms_norm-fused", "rope_write_kv-halves"
ATTENTION, SAMPLE = "paged_attention-in-place-softcap-alibi", "sample-filtered"


class _Wide(Draw):
    def width(self):
        return 33


def assert_refused(case, name, spoil, named=None):
    """Also after good calls of the same signature."""
    for _ in range(REPEATS):
        getattr(ops, case.operator)(**case.build(_Wide(8), F32))
    g = _Wide(8)
    call = case.build(g, F32)
    call[name] = spoil(call) if callable(spoil) else spoil
    before = [memory.clone() for _, memory in g.guarded]
    with pytest.raises((TypeError, ValueError), match=named or rf"\b{name}\b"):
        getattr(ops, case.operator)(**call)
    assert all(torch.equal(old.float(), now.float()) for old, (_, now) in zip(before, g.guarded, strict=True))


@pytest.mark.parametrize("case", {c.operator: c for c in CASES if c.core or c.label == "both"}.values(), ids=str)
@pytest.mark.parametrize(
    "spoil",
    [torch.Tensor.cfloat, torch.Tensor.tolist, lambda x: x.flatten()[0], lambda x: x.float().to_sparse()],
    ids=["dtype", "list", "no-dimensions", "sparse"],
)
def test_every_tensor_is_checked(case, spoil):
    for name, value in case.build(_Wide(8), F32).items():
        if isinstance(value, torch.Tensor):
            spoilt = spoil(value)
            scalar = getattr(spoilt, "shape", None) == ()
            if not (scalar and case.operator == "preload"):
                assert_refused(case, name, spoilt, "out" if scalar and name == "ids" else None)  # then `out` is wrong


def filled(name, value):
    return lambda call: call[name].fill_(value)


def changed(name, **changes):
    """Replaces fields of a `QuantizedTensor`, each by a value or by a function of the old one."""

    def spoil(call):
        return replace(call[name], **{k: v(getattr(call[name], k)) if callable(v) else v for k, v in changes.items()})

    return spoil


def penalties(**changes):
    return lambda call: call["penalties"]._replace(**changes)


@pytest.mark.parametrize(
    ("case", "name", "spoil"),
    [
        (LINEAR, "x", lambda c: c["x"].repeat(1, 2)),
        (LINEAR, "x", lambda c: ops.quantize_rows(c["x"], 64)),
        (LINEAR, "bias", lambda c: c["bias"].repeat(2)),
        (LINEAR, "bias", lambda c: c["bias"].to("meta")),
        (LINEAR, "bias", lambda c: c["out"][0]),
        (LINEAR, "gate", lambda c: ops.pack_weight(c["gate"].dequantize())),
        (LINEAR, "gate", None),
        (LINEAR, "activation", "swish"),
        (LINEAR, "residual", lambda c: c["residual"][1:]),
        (LINEAR, "out", lambda c: c["out"][1:]),
        (LINEAR, "out", lambda c: c["out"][:1].expand_as(c["out"])),
        (LINEAR, "out", lambda c: c["out"].repeat(1, 2)[:, ::2]),
        (LINEAR, "out", lambda c: c["out"].as_strided(c["out"].shape, (1, 1))),
        (NORM, "eps", -1),
        (NORM, "eps", float("nan")),
        (NORM, "eps", "small"),
        (NORM, "quantize", 32),
        (NORM, "sum_out", lambda c: c["out"]),
        (NORM, "residual", lambda c: c["out"].as_strided(c["out"].shape, c["out"].stride(), 66)),
        ("rms_norm-group-16", "quantize", 24),
        ("quantize_rows-smoothed", "group", 0),
        ("quantize-int8", "dtype", torch.uint8),
        ("pack_weight-q8_0", "quant", "q3"),
        ("pack_weight-q8_0", "weight", filled("weight", 1e9)),
        ("pack_weight-q4_0", "weight", filled("weight", torch.nan)),
        ("pack_weight-w8a8", "weight", filled("weight", torch.inf)),
        ("pack_weight-w8a8", "weight", torch.ones(1, 2**16 + 1)),
        ("pack_weight-w8a8", "weight", torch.ones(0, 4)),
        ("embedding-q4_0", "ids", filled("ids", -1)),
        ("embedding-q4_0", "ids", lambda c: torch.full_like(c["ids"], c["weight"].shape[0])),
        ("embedding-q4_0", "dtype", torch.int8),
        (ROPE, "positions", filled("positions", 9)),
        (ROPE, "positions", filled("positions", -1)),
        (ROPE, "slots", lambda c: torch.full_like(c["slots"], c["k_cache"][:, 0, :, 0].numel())),
        (ROPE, "cos", lambda c: c["cos"][:, 1:]),
        (ROPE, "sin", lambda c: c["sin"][1:]),
        (ROPE, "k", lambda c: c["q"][:, :1]),
        (ROPE, "v_cache", None),
        (ROPE, "v_cache", lambda c: c["v_cache"][1:]),
        (ATTENTION, "page_table", filled("page_table", -1)),
        (ATTENTION, "page_table", lambda c: torch.full_like(c["page_table"], len(c["k_cache"]))),
        (ATTENTION, "kv_lengths", filled("kv_lengths", 10**6)),
        (ATTENTION, "kv_lengths", filled("kv_lengths", -1)),
        (ATTENTION, "query_starts", lambda c: c["query_starts"] * 2),
        (ATTENTION, "query_starts", lambda c: c["query_starts"].index_fill(0, torch.tensor(1), 999)),
        (ATTENTION, "window", 0),
        (ATTENTION, "softcap", 0),
        (ATTENTION, "softcap", 1e300),
        (ATTENTION, "softcap", 1e-300),
        (ATTENTION, "scale", float("inf")),
        (ATTENTION, "scale", 1e300),
        (ATTENTION, "alibi_slopes", lambda c: c["alibi_slopes"][1:]),
        (ATTENTION, "alibi_slopes", lambda c: c["lse_out"][0]),
        (ATTENTION, "lse_out", lambda c: c["out"].flatten()[: c["lse_out"].numel()].view_as(c["lse_out"])),
        (
            "merge_attention-some-empty",
            "lse_out",
            lambda c: c["first"].flatten()[: c["lse_out"].numel()].view_as(c["lse_out"]),
        ),
        (SAMPLE, "temperature", -1),
        (SAMPLE, "temperature", 1e300),
        (SAMPLE, "temperature", filled("temperature", torch.nan)),
        (SAMPLE, "top_k", -1),
        (SAMPLE, "top_k", 1.5),
        (SAMPLE, "top_p", 1.5),
        (SAMPLE, "min_p", -0.1),
        (SAMPLE, "seeds", 2**64),
        (SAMPLE, "penalties", (1, 2)),
        ("token_logprobs-bare", "tokens", filled("tokens", 10**6)),
        ("linear-w4a8", "weight", changed("weight", nibbles=1)),
        ("linear-w4a8", "weight", changed("weight", nibbles=-2)),
        ("linear-w4a8", "weight", changed("weight", nibbles=None)),
        ("linear-w4a8", "weight", changed("weight", codes=torch.Tensor.int)),
        ("linear-w4a8", "weight", changed("weight", scales=lambda s: s[1:])),
        ("linear-w4a8", "weight", changed("weight", scales=lambda s: s[0])),
        ("linear-w4a8", "weight", changed("weight", scales=lambda s: s.repeat(1, 16))),
        ("linear-w4a8", "weight", changed("weight", scales=lambda s: s.to("meta"))),
        ("linear-w4a8", "x", changed("x", scales=lambda s: s[:, :0])),
        ("linear-w4a8", "weight_only", True),
        ("linear-loose", "smooth", lambda c: c["x"][0]),
        ("linear-loose", "scale", float("nan")),
        ("linear-loose", "residual", None),
        ("linear-smoothquant", "smooth", lambda c: c["smooth"][1:]),
        ("linear-fp8-blocks", "weight", changed("weight", block=(8, 32))),
        ("linear-fp8-blocks", "weight", changed("weight", block=(0, 32))),
        ("linear-fp8-blocks", "gate", lambda c: ops.pack_weight(c["gate"])),
        ("matmul-batched", "b", lambda c: c["b"][:, 1:]),
        ("matmul-batched", "b", lambda c: c["b"].to(torch.int8)),
        ("grouped_linear-loose", "scale", lambda c: c["scale"].repeat(2)),
        ("quantize_rows-experts", "tokens", filled("tokens", 99)),
        ("quantize_rows-experts", "offsets", filled("offsets", 999)),
        ("quantize_rows-experts", "smooth", lambda c: c["smooth"].repeat(2, 1)),
        ("quantize_rows-experts", "out", lambda c: ops.quantize_rows(c["x"], 32)),
        ("activate-experts", "offsets", filled("offsets", -1)),
        ("combine_experts-range", "offsets", filled("offsets", 10**6)),
        ("mul_mat_id-floats", "experts", filled("experts", 5)),
        ("quantize_groups-int8", "codes", "int3"),
        ("embedding-shard", "first_id", -1),
        ("get_rows-floats", "indices", filled("indices", 33)),
        ("get_rows-q8_0", "indices", filled("indices", 33)),
        ("set_rows-broadcast", "indices", filled("indices", -1)),
        ("set_rows-broadcast", "indices", lambda c: c["indices"][:1].expand(3, 1, -1)),
        ("set-strided", "offset", 10**6),
        ("set-strided", "strides", (1, 1)),
        ("acc-strided", "strides", (-1, 99)),
        ("preload-bare", "size", 0),
        ("rope-tables", "tables", filled("tables", 3)),
        ("write_kv-int4", "k_cache", changed("k_cache", scales=lambda s: s[:1])),
        ("write_kv-int4", "k_cache", changed("k_cache", scales=lambda s: s[:1].expand_as(s))),
        ("write_kv-int4", "v_cache", changed("v_cache", scales=torch.Tensor.half)),
        ("write_kv-int4", "v_cache", changed("v_cache", nibbles=-1)),
        ("write_kv-int4", "slots", filled("slots", 10**6)),
        ("rope_write_kv-norm-last", "k_norm", lambda c: ops.Norm(torch.ones(1))),
        ("rope_write_kv-norm-last", "also", ()),
        ("read_cache-int4-values", "slots", filled("slots", 10**6)),
        ("copy_pages-within", "sources", filled("sources", 10**6)),
        ("copy_pages-within", "sources", lambda c: c["targets"].clone()),
        ("copy_pages-within", "targets", lambda c: c["targets"][:1].repeat(len(c["targets"]))),
        ("copy_pages-between", "into", lambda c: c["into"][:1]),
        ("paged_attention-mixed", "older", lambda c: c["older"][:3]),
        ("paged_attention-mixed", "older", lambda c: (*c["older"][:2], c["older"][2].repeat(2, 1), c["older"][3])),
        ("paged_attention-mixed", "older", lambda c: (*c["older"][:3], c["older"][3].float())),
        ("paged_attention-mixed", "kv_lengths", filled("kv_lengths", 10**6)),
        ("attention-packed-biased", "kv_starts", lambda c: c["kv_starts"] * 2),
        ("attention-packed-biased", "kv_starts", None),
        ("attention-packed-biased", "bias", lambda c: c["bias"][..., 1:]),
        ("attention-packed-biased", "bias", lambda c: c["bias"][:, :, 1:]),
        ("attention-packed-biased", "window", (-1, 0)),
        ("attention-padded", "kv_lengths", filled("kv_lengths", 10**6)),
        ("mla_attention-uneven", "rope_cache", lambda c: c["rope_cache"][1:]),
    ],
)
def test_bad_value_is_refused(case, name, spoil):
    assert_refused(_BY_NAME[case], name, spoil)


@pytest.mark.parametrize(
    ("name", "value"), [("repetition", 0), ("presence", float("inf")), ("lengths", 31), ("prompt_lengths", -1)]
)
def test_bad_penalty_is_refused(name, value):
    assert_refused(_BY_NAME[SAMPLE], "penalties", penalties(**{name: value}), name)


def test_history_outside_the_vocabulary_is_refused():
    with pytest.raises(ValueError, match="history"):
        ops.sample(torch.zeros(1, 4), penalties=ops.Penalties(torch.tensor([[4]]), 0, 1, presence=1))


def test_narrow_rope_frequencies_are_refused():
    with pytest.raises(TypeError, match="frequencies"):
        ops.rope_tables(torch.arange(4), torch.ones(4, dtype=torch.bfloat16))


@pytest.mark.parametrize(("bits", "group"), [(7, 32), (4, 24), (4, None), (None, 32)])
def test_unknown_weight_format_is_refused(bits, group):
    with pytest.raises(ValueError, match="bits in groups"):
        WeightFormat(F32, bits, group)
