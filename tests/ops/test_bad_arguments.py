"""A bad argument raises an error that names it, before anything is written."""

import pytest
import torch

from tokenmill import ops
from tokenmill.formats import WeightFormat

from .cases import CASES, F32, Draw

_BY_NAME = {str(case): case for case in CASES}
LINEAR, NORM, ROPE = "linear-q8_0-gated", "rms_norm-fused", "rope_write_kv-halves"
ATTENTION, SAMPLE = "paged_attention-in-place-softcap-alibi", "sample-filtered"


class _Wide(Draw):
    def width(self):
        return 33


def assert_refused(case, name, spoil, named=None):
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
    [torch.Tensor.double, torch.Tensor.tolist, lambda x: x.flatten()[0], lambda x: x.float().to_sparse()],
    ids=["dtype", "list", "no-dimensions", "sparse"],
)
def test_every_tensor_is_checked(case, spoil):
    for name, value in case.build(_Wide(8), F32).items():
        if isinstance(value, torch.Tensor):
            spoilt = spoil(value)
            scalar_ids = name == "ids" and getattr(spoilt, "shape", None) == ()  # fine, but then `out` does not fit
            assert_refused(case, name, spoilt, "out" if scalar_ids else None)


def filled(name, value):
    return lambda call: torch.full_like(call[name], value)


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


@pytest.mark.parametrize(("bits", "group"), [(3, 32), (4, 24), (4, None), (None, 32)])
def test_unknown_weight_format_is_refused(bits, group):
    with pytest.raises(ValueError, match="bits in groups"):
        WeightFormat(F32, bits, group)
