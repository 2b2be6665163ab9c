"""`attn_implementation="tokenmill"` against transformers' eager attention."""

import copy

import pytest
import torch
import transformers
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

import tokenmill.compat.transformers  # noqa: F401 (registers the name)

from ..engine.tiny import VOCABULARY
from ..tiers import mostly_exhaustive

SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "initializer_range": 0.15,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
GROUPED = {"num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 32, "hidden_size": 72}
DECODERS = {
    "llama": GROUPED,
    "mistral": GROUPED | {"sliding_window": 7},
    "gemma2": GROUPED | {"sliding_window": 7, "attn_logit_softcapping": 1.5, "query_pre_attn_scalar": 9},
}
FURTHER = {
    "gpt_oss": GROUPED | {"sliding_window": 7, "num_local_experts": 3, "num_experts_per_tok": 2},  # sinks
    "llama4_text": GROUPED | {"attention_chunk_size": 8, "num_local_experts": 2, "intermediate_size_mlp": 48},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
}
KINDS = mostly_exhaustive([*DECODERS, *FURTHER], *DECODERS)


def twins(kind, auto=AutoModelForCausalLM, dtype=torch.float32, **changes):
    """(ours, eager), with the same weights."""
    config = AutoConfig.for_model(kind, **SIZES | (DECODERS | FURTHER).get(kind, {}) | changes)
    ours, eager = (
        auto.from_config(copy.deepcopy(config), attn_implementation=name, dtype=dtype).eval()
        for name in ("tokenmill", "eager")
    )
    ours.load_state_dict(eager.state_dict())
    return ours, eager


def batch(padding, length=21):
    mask = torch.ones(3, length, dtype=torch.long)
    hidden = {"none": slice(0), "left": slice(9), "right": slice(-9, None), "holes": slice(2, -1, 3)}[padding]
    mask[1, hidden] = 0
    return {"input_ids": torch.randint(3, VOCABULARY, mask.shape), "attention_mask": mask}


def assert_alike(ours, eager, inputs, tolerance=2e-4):
    with torch.no_grad():
        got, expected = ours(**inputs)[0], eager(**inputs)[0]
    mask = inputs.get("attention_mask")
    real = mask.bool() if mask is not None and mask.shape == got.shape[:2] else ...
    assert got.isfinite().all()
    torch.testing.assert_close(got[real], expected[real], atol=tolerance, rtol=0)


@pytest.mark.parametrize("padding", ["none", "left", "right", "holes"])
@pytest.mark.parametrize("kind", KINDS)
def test_forward(kind, padding):
    assert_alike(*twins(kind), batch(padding))


def test_padding_that_hides_whole_blocks_of_keys():
    inputs = batch("none", 300)
    inputs["attention_mask"][0, :270] = 0
    assert_alike(*twins("llama"), inputs)


@pytest.mark.parametrize(
    "options",
    [{}, {"cache_implementation": "static"}, {"prefill_chunk_size": 5}, {"num_beams": 2}],
    ids=["dynamic", "static", "chunked", "beams"],
)
@pytest.mark.parametrize("kind", KINDS)
def test_generate(kind, options):
    inputs = batch("left") | options | {"max_new_tokens": 10, "output_logits": True, "return_dict_in_generate": True}
    got, expected = (model.generate(**inputs, do_sample=False) for model in twins(kind))
    assert torch.equal(got.sequences, expected.sequences)
    torch.testing.assert_close(got.logits, expected.logits, atol=2e-4, rtol=0)


def test_sequences_packed_by_their_positions_do_not_see_each_other():
    ours, _ = twins("llama")
    ids, positions = torch.randint(3, VOCABULARY, (1, 12)), torch.tensor([[*range(7), *range(5)]])
    packed = ours(ids, position_ids=positions, use_cache=False).logits
    torch.testing.assert_close(packed[:, 7:], ours(ids[:, 7:]).logits, atol=2e-4, rtol=0)


def test_a_users_own_mask_may_be_boolean_or_additive():
    ours, eager = twins("llama")
    ids, seen = torch.randint(3, VOCABULARY, (1, 12)), (torch.rand(1, 1, 12, 12) < 0.5) | torch.eye(12).bool()
    additive = torch.where(seen, 0, -torch.inf)
    for mask in (seen, additive):
        got, expected = ours(ids, attention_mask=mask).logits, eager(ids, attention_mask=additive).logits
        torch.testing.assert_close(got, expected, atol=2e-4, rtol=0)


def test_an_encoder_sees_both_ways():
    assert_alike(*twins("bert", AutoModel), batch("right"))


@pytest.mark.exhaustive
def test_cross_attention_and_position_bias():
    models = twins("t5", AutoModel, d_kv=32, d_ff=48)
    assert_alike(*models, batch("right") | {"decoder_input_ids": torch.randint(3, VOCABULARY, (3, 5))})


@pytest.mark.exhaustive
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_sixteen_bits_lose_no_more_than_in_eager_attention(dtype):
    (ours, eager), inputs = twins("llama", dtype=dtype), batch("left")
    exact, real = copy.deepcopy(eager).float()(**inputs).logits, inputs["attention_mask"].bool()
    our_error, eager_error = ((model(**inputs).logits - exact)[real].norm() for model in (ours, eager))
    assert our_error < 1.2 * eager_error


@pytest.mark.exhaustive
def test_compiles_without_a_graph_break():
    ours, eager = twins("llama")
    assert_alike(torch.compile(ours, fullgraph=True, backend="aot_eager"), eager, batch("left"))


def test_what_it_cannot_honour_is_an_error():
    (ours, _), inputs = twins("llama", attention_dropout=0.1), batch("none")
    with pytest.raises(ValueError, match="output_attentions needs"):
        ours(**inputs, output_attentions=True)
    with pytest.raises(RuntimeError, match="has no gradient"):
        ours(**inputs).logits.sum().backward()
    with pytest.raises(ValueError, match=r"no dropout; call model\.eval"):
        ours.train()(**inputs)
    attention, q = transformers.AttentionInterface()["tokenmill"], torch.randn(1, 2, 3, 32)
    with pytest.raises(ValueError, match="cannot honour `indices`"):
        attention(ours, q, q, q, None, indices=torch.zeros(1, 3, 2))
    with pytest.raises(ValueError, match="needs a mask of"):
        attention(ours, q, q, q, torch.ones(1, 3))


def test_a_model_that_would_bypass_it_is_an_error():
    config = transformers.BloomConfig(vocab_size=VOCABULARY, hidden_size=64, n_layer=1, n_head=2)
    with pytest.raises(ValueError, match="BloomModel has an attention of its own"):
        AutoModelForCausalLM.from_config(config, attn_implementation="tokenmill")(**batch("none"))
