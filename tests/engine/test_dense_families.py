"""What is particular to SmolLM3, OLMo, Phi, Gemma 4 and Muse Glimmer. test_families.py has what all must do."""

import dataclasses
import json

import pytest
import torch
import transformers

from tokenmill import LLM, SamplingParams, Speculation
from tokenmill.cache import PRECISIONS, KVCacheSpec
from tokenmill.checkpoints import Checkpoint, Config
from tokenmill.models import family_of, model_for

from .families import FAMILIES, write_family
from .families.dense import GEMMA4, K_IS_V, YARN, as_published
from .test_families import IDS, SAMPLED, TOLERANCE, distance, error_of, load
from .tiny import SETTINGS, edit_json, edit_tensors, oracle, perturbed, random_ids, scores, write_model, write_tokenizer

exhaustive = pytest.mark.exhaustive


def described(kind, /, **settings):
    config = Config({"model_type": kind, **settings}, "config.json")
    return family_of(config)(config)


def summary(spec):
    """Returns a spec's fields, with a table of RoPE as its first rows."""
    fields = {field.name: getattr(spec, field.name) for field in dataclasses.fields(spec)}
    if rotary := fields.get("rotary"):
        rotary.resize(2)
        rotary.reach(2)
        fields["rotary"] = rotary.sin[1].tolist()
    return fields


@pytest.mark.parametrize(
    "kind", ["smollm3", "olmo2", "olmo3", "phi3", "gemma4_text", "gemma4_unified_text", "muse_glimmer_text"]
)
def test_defaults_are_those_of_transformers(kind):
    full = json.loads(transformers.AutoConfig.for_model(kind).to_json_string(use_diff=False))
    sizes = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
    found = []
    for model in (described(kind, **full), described(kind, **{key: full[key] for key in sizes})):
        layers = [summary(spec) for layer in model.specs for spec in layer]
        ends = model.context, model.tied, model.norms, model.logit_cap, pytest.approx(model.logit_scale)
        found.append((layers, ends, getattr(model, "per_layer", None)))
    assert found[0] == found[1]


@exhaustive
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("olmo2", {"attention_bias": True}),
        ("phi3", {"sliding_window": 21, "pad_token_id": None}),
        ("smollm3", {"no_rope_layers": [0, 1], "attention_bias": True, "mlp_bias": True, "pad_token_id": None}),
        ("gemma4_text", FAMILIES["gemma4_text"] | {"attention_bias": True, "attention_k_eq_v": True}),
    ],
)
def test_other_settings(tmp_path, kind, settings):
    assert distance(write_model(tmp_path, family=kind, **settings)) < TOLERANCE


def test_olmo3_as_published_scales_only_the_layers_without_a_window(copy_of):
    folder = copy_of("olmo3")
    expected = scores(load(folder), IDS)
    edit_json(folder / "config.json", rope_parameters=None, rope_scaling=YARN, rope_theta=5000)
    assert torch.equal(scores(load(folder), IDS), expected)


@pytest.mark.parametrize("kind", ["longrope", pytest.param("su", marks=exhaustive)])
def test_the_context_picks_the_table_of_longrope(copy_of, kind):
    folder = copy_of("phi3")
    reference = oracle(folder)
    factors = {key: FAMILIES["phi3"]["rope_parameters"][key] for key in ("short_factor", "long_factor")}
    published = {"rope_scaling": {"type": kind, **factors}, "partial_rotary_factor": 0.75, "rope_theta": 1e4}
    edit_json(folder / "config.json", rope_parameters=None, **published)
    short, long = load(folder), load(folder, max_context=257)
    assert (short.max_context, long.max_context) == (256, 257)
    assert error_of(short.generate([IDS], SAMPLED)[0], reference) < TOLERANCE
    ids = random_ids(227)  # with the answer, it is too long for the table that transformers starts with
    [out] = long.generate([ids], SAMPLED)
    assert error_of(out, reference) < TOLERANCE
    assert scores(long, ids[:50]).tolist() == out.prompt_logprobs[1:50]


def test_gemma4_as_published(checkpoints, copy_of):
    folder = as_published(copy_of("gemma4_text"))
    assert torch.equal(scores(load(folder), IDS), scores(load(checkpoints("gemma4_text")), IDS))
    held = [
        {one.name for one in model_for(c).held(c.inventory())}
        for c in map(Checkpoint, (folder, checkpoints("gemma4_text")))
    ]
    assert held[0] == held[1] >= {"model.embed_tokens_per_layer.weight"}


def test_gemma4_unified_in_its_wrapper(tmp_path):
    text = SETTINGS | GEMMA4 | K_IS_V
    vision = {"patch_size": 2, "mm_embed_dim": 8, "mm_posemb_size": 4, "output_proj_dims": 8}
    config = transformers.Gemma4UnifiedConfig(
        text_config=text, vision_config=vision, audio_config={"audio_embed_dim": 8}
    )
    torch.manual_seed(0)
    model = perturbed(transformers.Gemma4UnifiedForConditionalGeneration(config)).eval()
    model.save_pretrained(tmp_path)
    write_tokenizer(tmp_path)
    assert distance(tmp_path, model) < TOLERANCE


def soften_scores(tensors):
    """Gemma 4 has no factor on its scores, so with norm weights near 1 its attention is almost an argmax."""
    for name, tensor in tensors.items():
        if "q_norm" in name:
            tensor /= len(tensor) ** 0.5


def test_layers_that_share_keys_take_no_cache(checkpoints):
    own = [KVCacheSpec(num_kv_heads=2, head_dim=head_dim) for head_dim in (32, 64, 32)]
    expected = sum(spec.bytes_per_token(PRECISIONS["f32"]) for spec in own)
    assert load(checkpoints("gemma4_text"))._loaded.cache_bytes_per_token == expected


@exhaustive
def test_a_draft_model_that_shares_keys_guesses_its_twin(checkpoints):
    folder, greedy = checkpoints("gemma4_text"), SamplingParams(max_tokens=40, temperature=0, ignore_eos=True)
    llm = load(folder, speculate=Speculation("model", model=folder, adaptive=False, max_tokens=5), step_tokens=40)
    [out] = llm.generate([IDS], greedy)
    assert [out] == load(folder).generate([IDS], greedy)
    assert out.accepted_tokens == out.drafted_tokens > 25


@exhaustive
def test_per_layer_embeddings_take_quant(checkpoints):
    llm = load(checkpoints("gemma4_text"), quant="q8_0")
    assert llm._loaded.engine.runner.model.per_layer_embedding.table.format.bits == 8
    assert 0 < (scores(llm, IDS) - scores(load(checkpoints("gemma4_text")), IDS)).abs().median() < 0.1


@exhaustive
@pytest.mark.parametrize("kv_cache", ["int8", "int4", "mixed"])
def test_shared_keys_in_a_quantised_cache(tmp_path, kv_cache):
    """A reader whose queries missed the cache's rotation would be far worse than layers with keys of their own."""
    ids, errors = random_ids(220), []
    for shared in (2, 0):
        folder = write_family(tmp_path / str(shared), "gemma4_text", num_kv_shared_layers=shared)
        edit_tensors(folder, soften_scores)
        exact = scores(load(folder), ids)
        errors.append((scores(load(folder, kv_cache=kv_cache, step_tokens=16), ids) - exact).abs().mean())
    assert 0 < errors[0] < 1.5 * errors[1] < 0.2


@exhaustive
def test_heads_of_512(tmp_path):
    assert distance(write_family(tmp_path, "gemma4_text", head_dim=256, global_head_dim=512)) < TOLERANCE


def test_a_missing_layer_scalar_is_named(copy_of):
    folder = copy_of("gemma4_text")
    edit_tensors(folder, lambda tensors: tensors.pop("model.layers.3.layer_scalar"))
    with pytest.raises(ValueError, match=r"model\.layers\.3\.layer_scalar"):
        LLM(folder)


_LONGROPE = FAMILIES["phi3"]["rope_parameters"]


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("smollm3", {"no_rope_layers": [1]}, "no_rope_layers in .* must have an entry for each of 2 layers"),
        ("phi3", {"rope_parameters": _LONGROPE | {"long_factor": [1.0]}}, "long_factor in .* must be 12 positive"),
        ("phi3", {"rope_parameters": _LONGROPE | {"short_factor": [0] * 12}}, "short_factor in .* must be a positive"),
        ("gemma4_text", {"use_bidirectional_attention": "all"}, "cannot generate"),
        ("gemma4_text", {"num_kv_shared_layers": 4}, "leaves a type of layer without any keys"),
        ("gemma4_text", {"num_kv_shared_layers": 9}, "leaves a type of layer without any keys"),
        ("gemma4_text", {"vocab_size_per_layer_input": 300}, "is less than vocab_size"),
        ("gemma4_text", {"per_layer_config": {"1": {"head_dim": 64}}}, "alike in all layers of one type"),
        ("gemma4_text:experts", {"per_layer_config": {"1": {"sliding_window": 4}}}, "may change only head_dim"),
        ("gemma4_text:experts", {"num_global_key_value_heads": 4}, "no multiple of num_key_value_heads"),
        ("muse_glimmer_text", {"attention_bias": True}, "attention_bias in .* is not supported"),
        ("muse_glimmer_text", {"layer_rope_theta": [500, 0]}, "must be 0 or 10000 for each layer"),
    ],
)
def test_refused_from_the_config_alone(family, changes, message):
    with pytest.raises(ValueError, match=message):
        described(family.partition(":")[0], **SETTINGS | FAMILIES[family] | changes)
