"""Qwen 1, ChatGLM3 and MPT, whose checkpoints come with Python files that are never run.

transformers has MPT. The other two are its Qwen2 and GLM with other names, so those are written and then renamed.
"""

import functools
import json
import math
import re

import pytest
import torch
import transformers
from safetensors.torch import save_file

from tokenmill import LLM, ops
from tokenmill.quantize import Recipe, quantize

from ..parallel.threads import split_llm
from .test_families import IDS, SAMPLED, TOLERANCE, error_of, load
from .tiny import VOCABULARY, edit_json, oracle, oracle_scores, perturbed, scores, write_model, write_tokenizer

SIZES = {"hidden_size": 192, "num_attention_heads": 6, "head_dim": 32, "intermediate_size": 128, "pad_token_id": 0}
SIZES |= {"initializer_range": 0.08}


def republish(folder, renamed, **config):
    """Merges the queries, keys and values, and renames by the pairs in `renamed`. Returns transformers' model."""
    reference, tensors = oracle(folder), {}
    state = reference.state_dict()
    for name, tensor in state.items():
        if "q_proj" in name:
            tensor = torch.cat([state[name.replace("q_proj", part)] for part in ("q_proj", "k_proj", "v_proj")])
        if not re.search("[kv]_proj", name):
            tensors[functools.reduce(lambda name, pair: name.replace(*pair), renamed.items(), name)] = tensor
    save_file(tensors, folder / "model.safetensors")
    (folder / "modeling.py").write_text("raise SystemExit")
    shared = {"hidden_size": 192, "num_attention_heads": 6, "kv_channels": 32, "tie_word_embeddings": False}
    (folder / "config.json").write_text(json.dumps(shared | {"auto_map": {"AutoModel": "modeling.Model"}} | config))
    return reference


def qwen(folder, theta=500.0, **changes):
    write_model(folder, family="qwen2", num_key_value_heads=6, rope_theta=theta, **SIZES)
    renamed = {
        "model.layers": "transformer.h",
        "model.embed_tokens": "transformer.wte",
        "model.norm": "transformer.ln_f",
    }
    renamed |= {"self_attn.q_proj": "attn.c_attn", "self_attn.o_proj": "attn.c_proj", "input_layernorm": "ln_1"}
    renamed |= {"post_attention_layernorm": "ln_2", "gate_proj": "w2", "up_proj": "w1", "down_proj": "c_proj"}
    config = {"architectures": ["QWenLMHeadModel"], "model_type": "qwen", "vocab_size": VOCABULARY, "no_bias": True}
    config |= {"num_hidden_layers": 2, "intermediate_size": 256, "rotary_emb_base": 500, "rotary_pct": 1.0}
    config |= {"seq_length": 256, "max_position_embeddings": 1024, "use_dynamic_ntk": True, "use_logn_attn": True}
    return republish(folder, renamed, **config | changes)


def chatglm(folder, **changes):
    write_model(folder, family="glm", rope_theta=5e5, rms_norm_eps=1e-5, **SIZES)
    renamed = {"model.layers": "transformer.encoder.layers", "model.norm": "transformer.encoder.final_layernorm"}
    renamed |= {"model.embed_tokens": "transformer.embedding.word_embeddings", "lm_head": "transformer.output_layer"}
    renamed |= {"self_attn.q_proj": "self_attention.query_key_value", "self_attn.o_proj": "self_attention.dense"}
    renamed |= {"gate_up_proj": "dense_h_to_4h", "down_proj": "dense_4h_to_h"}
    config = {"architectures": ["ChatGLMModel"], "model_type": "chatglm", "padded_vocab_size": VOCABULARY}
    config |= {"num_layers": 2, "ffn_hidden_size": 128, "seq_length": 1024, "rope_ratio": 50, "add_qkv_bias": True}
    config |= {"multi_query_attention": True, "multi_query_group_num": 2, "layernorm_epsilon": 1e-5}
    return republish(folder, renamed, **config | changes)


def mpt(folder, **attention):
    """transformers leaves `alibi_bias_max` unused, where MPT's own code uses it."""
    torch.manual_seed(0)
    sizes = {"d_model": 192, "n_heads": 6, "n_layers": 2, "max_seq_len": 256, "initializer_range": 0.08}
    model = transformers.MptForCausalLM(transformers.MptConfig(vocab_size=VOCABULARY, attn_config=attention, **sizes))
    perturbed(model).save_pretrained(folder)
    write_tokenizer(folder)
    body = model.transformer
    body.build_mpt_alibi_tensor = functools.partial(
        body.build_mpt_alibi_tensor, alibi_bias_max=attention.get("alibi_bias_max", 8)
    )
    return model.eval()


def storywriter(folder):
    return mpt(folder, clip_qkv=1.5, alibi_bias_max=16, softmax_scale=0.3)


@pytest.fixture(scope="module", params=[qwen, chatglm, mpt, storywriter])
def written(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param.__name__)
    return folder, request.param(folder)


def test_matches_transformers_with_the_same_bits_in_chunks_and_batches(written):
    folder, reference = written
    [alone] = load(folder).generate([IDS], SAMPLED)
    assert error_of(alone, reference) < TOLERANCE
    together = load(folder, step_tokens=37).generate([IDS[:70], IDS, IDS[3:9]], SAMPLED)[1]
    assert (together.prompt_logprobs, together.logprobs) == (alone.prompt_logprobs, alone.logprobs)


def test_over_ranks(written):
    folder, reference = written
    with split_llm(folder, kv_cache="f32", tensor_parallel=2) as llm:
        assert (scores(llm, IDS) - oracle_scores(reference, IDS)).abs().max() < TOLERANCE


def test_a_quantised_folder_has_the_weights_of_quant(written, tmp_path):
    folder, reference = written
    with ops.use_reference():
        quantize(folder, tmp_path / "q", Recipe("q8_0"), "some text")
        stored = scores(LLM(tmp_path / "q"), IDS)
        assert torch.equal(stored, scores(LLM(folder, quant="q8_0"), IDS))
    assert (stored - oracle_scores(reference, IDS)).abs().mean() < 0.05


def test_alibi_counts_through_both_parts_of_a_mixed_cache(tmp_path):
    expected = oracle_scores(mpt(tmp_path), IDS)
    with ops.use_reference():
        assert (scores(LLM(tmp_path, kv_cache="mixed", step_tokens=16), IDS) - expected).abs().mean() < 0.05


def test_qwens_context_chooses_its_ntk_step_and_late_queries_grow(tmp_path):
    """150 tokens are two doublings past 40, where alpha is 7."""
    reference = qwen(tmp_path, theta=500 * 7 ** (32 / 30), seq_length=40)
    logn = torch.tensor([max(math.log(n, 40), 1) for n in range(1, len(IDS) + 1)])[:, None]
    for layer in reference.model.layers:
        layer.self_attn.q_proj.register_forward_hook(lambda module, inputs, q: q * logn)
    assert (scores(load(tmp_path, max_context=160), IDS) - oracle_scores(reference, IDS)).abs().max() < TOLERANCE
    with pytest.raises(ValueError, match="too long"):
        scores(load(tmp_path), IDS)


def test_a_prefix_on_disk_is_not_shared_between_ntk_steps(tmp_path):
    qwen(tmp_path / "model", seq_length=40)
    params = type(SAMPLED)(max_tokens=1)
    cached = [
        LLM(tmp_path / "model", max_context=context, cache_dir=tmp_path / "cache")
        .generate([IDS[:70]], params)[0]
        .cached_tokens
        for context in (80, 160, 160)
    ]
    assert cached == [0, 0, 64]


@pytest.mark.parametrize(
    ("write", "changes", "key"),
    [
        (chatglm, {"multi_query_attention": False}, "multi_query_attention"),
        (chatglm, {"position_encoding_2d": True}, "position_encoding_2d"),
        (chatglm, {"pre_seq_len": 128}, "pre_seq_len"),
        (chatglm, {"_name_or_path": "THUDM/chatglm2-6b-32k"}, "rope_ratio"),
        (mpt, {"attn_config": {"alibi": False}}, "alibi"),
        (mpt, {"attn_config": {"qk_ln": True}}, "qk_ln"),
        (mpt, {"no_bias": False}, "no_bias"),
    ],
)
def test_a_variant_that_is_not_built_is_refused(tmp_path, write, changes, key):
    write(tmp_path)
    edit_json(tmp_path / "config.json", **changes)
    with pytest.raises(ValueError, match=f"{key} in .*config.json is .* not supported"):
        LLM(tmp_path)
