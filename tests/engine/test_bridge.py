"""Architectures with no family here, run through transformers' attention interface."""

import inspect
import os
import shutil
import subprocess
import sys
import warnings

import pytest
import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM

from tokenmill import LLM, SamplingParams
from tokenmill.checkpoints import Checkpoint
from tokenmill.models.transformers_backend import weights
from tokenmill.models.transformers_backend.architecture import describe

from .tiny import (
    BOS,
    EOS,
    VOCABULARY,
    edit_json,
    edit_tensors,
    oracle,
    oracle_scores,
    random_ids,
    scores,
    write_tokenizer,
)

SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 192,
    "intermediate_size": 109,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "max_position_embeddings": 256,
    "initializer_range": 0.1,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
    "pad_token_id": 0,
}
GROUPED = {"num_key_value_heads": 2, "head_dim": 32}
LATENT = {"kv_lora_rank": 24, "q_lora_rank": 40, "qk_nope_head_dim": 24, "qk_rope_head_dim": 8, "v_head_dim": 16}
USUAL = {
    "glm": GROUPED,
    "exaone4": GROUPED | {"sliding_window": 19, "sliding_window_pattern": 2},
    "cohere": GROUPED | {"logit_scale": 0.7},
    "olmoe": GROUPED | {"num_experts": 3, "num_experts_per_tok": 2},
}
FURTHER = {  # these compile further kernels
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "gpt_neox": {},
    "opt": {"ffn_dim": 109, "word_embed_proj_dim": 40, "init_std": 0.1},
    "gemma2": GROUPED | {"sliding_window": 19, "attn_logit_softcapping": 1.5, "final_logit_softcapping": 3.0},
    "granite_swa": {"num_key_value_heads": 2, "sliding_window": 19, "attention_multiplier": 0.2},  # sinks
    "minicpm3": LATENT | {"num_key_value_heads": 6},
}
exhaustive = pytest.mark.exhaustive


def write(folder, kind, dtype=torch.float32, **changes):
    config = AutoConfig.for_model(kind, **SIZES | (USUAL | FURTHER).get(kind, {}) | changes)
    model = AutoModelForCausalLM.from_config(config)
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.data += 0.2 * torch.randn_like(parameter)
    model.to(dtype).save_pretrained(folder)
    write_tokenizer(folder)
    return folder


def bridged(model, **options):
    with pytest.warns(UserWarning, match="runs transformers' layers over its paged attention") as caught:
        llm = LLM(model, **{"kv_cache": "f32"} | options)
    assert [str(warning.message) for warning in caught][1:] == []
    return llm


def eager(model):
    plain = {"attn_implementation": "eager", "experts_implementation": "eager"}
    return AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32, **plain).eval()


def assert_follows(llm, reference, prompts, **scoring):
    params = SamplingParams(max_tokens=6, temperature=0, ignore_eos=True, logprobs=True, **scoring)
    for prompt, out in zip(prompts, llm.generate(prompts, params), strict=True):
        got = torch.tensor([*(out.prompt_logprobs or [])[1:], *out.logprobs])
        expected = oracle_scores(reference, prompt + out.token_ids)[-len(got) :]
        torch.testing.assert_close(got, expected, atol=2e-3, rtol=0)
    return out


@pytest.mark.parametrize("kind", [*USUAL, *(pytest.param(kind, marks=exhaustive) for kind in FURTHER)])
def test_batched_chunked_and_after_a_prefix_hit(kind, tmp_path):
    llm, reference = bridged(write(tmp_path, kind), step_tokens=24), eager(tmp_path)
    prompts = [random_ids(length, seed=length) for length in (70, 1, 9)]
    assert_follows(llm, reference, prompts, prompt_logprobs=True)
    assert assert_follows(llm, reference, [prompts[0][:50] + prompts[2]]).cached_tokens == 48


@exhaustive
def test_a_16_bit_checkpoint_is_computed_in_float32(tmp_path):
    llm = bridged(write(tmp_path, "gemma2", torch.bfloat16))  # whose embedding scale is no bfloat16
    assert_follows(llm, eager(tmp_path), [random_ids(40)], prompt_logprobs=True)


@pytest.mark.parametrize("kind", ["olmoe", pytest.param("gpt2", marks=exhaustive)])
def test_quant_packs_the_products(kind, tmp_path):
    plain, packed = bridged(write(tmp_path, kind, intermediate_size=128)), bridged(tmp_path, quant="q8_0")
    assert packed._loaded.streamed_bytes < 0.3 * plain._loaded.streamed_bytes
    assert 0 < (scores(packed, random_ids(40)) - scores(plain, random_ids(40))).abs().median() < 0.05


@exhaustive
@pytest.mark.parametrize(("kv_cache", "tolerance"), [("auto", 0.002), ("int8", 0.03), ("mixed", 0.03)])
def test_other_caches(kv_cache, tolerance, tmp_path):
    llm, ids = bridged(write(tmp_path, "exaone4"), kv_cache=kv_cache), random_ids(60)
    assert (scores(llm, ids) - oracle_scores(oracle(tmp_path), ids)).abs().mean() < tolerance


@exhaustive
def test_trained_gpt2():
    name = "distilbert/distilgpt2"
    llm, tokenizer = bridged(name, step_tokens=8), transformers.AutoTokenizer.from_pretrained(name)
    prompts = [tokenizer.encode(text) for text in ("The mill stood by the river, and every morning the", "Hello")]
    assert_follows(llm, eager(name), prompts, prompt_logprobs=True)
    expected = eager(name).generate(torch.tensor(prompts[:1]), max_new_tokens=20, do_sample=False)[0, len(prompts[0]) :]
    [out] = llm.generate(tokenizer.decode(prompts[0]), SamplingParams(max_tokens=20, temperature=0))
    assert out.text == tokenizer.decode(expected)


def test_a_type_that_borrows_anothers_class(tmp_path):
    edit_json(write(tmp_path, "exaone", **GROUPED) / "config.json", architectures=["ExaoneForCausalLM"])
    assert_follows(bridged(tmp_path), eager(tmp_path), [random_ids(20)], prompt_logprobs=True)


def test_longrope_ends_where_its_frequencies_change(tmp_path):
    rope = {"rope_type": "longrope", "short_factor": [1.5] * 16, "long_factor": [4.0] * 16}
    llm = bridged(write(tmp_path, "cohere", rope_parameters=rope | {"original_max_position_embeddings": 64}))
    assert llm.max_context == 64
    assert_follows(llm, eager(tmp_path), [random_ids(58)])


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"model_type": "mamba"}, "recurrent layers|linear_attention"),
        ({"model_type": "lfm3", "num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]}, "type conv"),
        ({"model_type": "falcon_h1", "time_step_limit": [0.0, {"__float__": "Infinity"}]}, "recurrent layers|hybrid"),
        ({"model_type": "bloom"}, "bypasses transformers' attention interface"),
        ({"model_type": "bart"}, "has an encoder"),
        (
            {"model_type": "gpt2", "architectures": ["GPT2ForTokenClassification"]},
            "causal language model of the type 'gpt2' is GPT2LMHeadModel",
        ),
        ({"model_type": "novel"}, "no causal language model of the type 'novel'"),
        ({"model_type": "glm", "quantization_config": {"quant_method": "fp8"}}, "not quantised"),
        ({"model_type": "glm", "hidden_size": "wide"}, "hidden_size"),
    ],
)
def test_refused_from_the_config_alone(settings, reason, tmp_path):
    (tmp_path / "config.json").write_text("{}")
    edit_json(tmp_path / "config.json", **settings)
    with pytest.raises(ValueError, match=f"(?s)the architecture .* is not supported: .*({reason})"):
        LLM(tmp_path)


def test_attention_that_is_not_causal_is_refused(tmp_path):
    with pytest.raises(ValueError, match="neither causal nor a causal window"):
        LLM(write(tmp_path, "exaone4", is_causal=False))


@pytest.mark.parametrize("name", ["model.layers.1.mlp.up_proj.weight", "model.norm.weight", "lm_head.weight"])
def test_a_weight_that_is_not_finite_is_named(tmp_path, name):
    edit_tensors(write(tmp_path, "exaone4"), lambda tensors: tensors[name].view(-1)[-1].fill_(torch.nan))
    with pytest.raises(ValueError, match=rf"^\S*model\.safetensors: {name} holds NaN"):
        LLM(tmp_path)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"num_hidden_layers": 1}, ValueError, r"does not use 11 tensors, such as model\.layers\.1"),
        ({"num_hidden_layers": 10**9}, ValueError, "num_hidden_layers .* must be at most 1024"),
        ({"num_hidden_layers": 20}, ValueError, r"describes \d+ parameters, but its files hold \d+"),
        ({"vocab_size": 2**22, "hidden_size": 3 * 2**18}, MemoryError, r"needs .* GB of memory"),
    ],
)
def test_a_config_that_disagrees_with_the_weights(tmp_path, changes, error, message):
    edit_json(write(tmp_path, "exaone4") / "config.json", layer_types=None, **changes)
    with pytest.raises(error, match=message):
        LLM(tmp_path)


def test_products_stay_in_their_file_until_they_are_packed(tmp_path):
    checkpoint = Checkpoint(write(tmp_path, "exaone4", torch.bfloat16))
    config, model_class = describe(checkpoint, False)
    files = checkpoint.tensors()
    weights.build(weights.skeleton_of(model_class, config), config, files, "model")
    assert files.unread() == [name for name in files.entries if name.endswith("_proj.weight")]


def test_yarn_lengthens_the_context(tmp_path):
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
    write(tmp_path, "exaone4", max_position_embeddings=16, rope_parameters=yarn | {"rope_theta": 700.0})
    reference = eager(tmp_path)
    edit_json(tmp_path / "config.json", rope_parameters={"rope_theta": 700.0}, rope_scaling=yarn)
    llm = bridged(tmp_path)
    assert llm.max_context == 64
    assert_follows(llm, reference, [random_ids(50)], prompt_logprobs=True)


def test_faulty_weights_are_named(tmp_path):
    name = "model.layers.1.mlp.up_proj.weight"
    edit_tensors(write(tmp_path, "exaone4"), lambda tensors: tensors.update(extra=torch.zeros(1)))
    with warnings.catch_warnings(record=True, action="always") as caught:
        LLM(tmp_path)
    assert "does not use 1 tensors, such as extra" in str(caught[0].message)
    edit_tensors(tmp_path, lambda tensors: tensors.update({name: torch.zeros(3, 3)}))
    with pytest.raises(ValueError, match=rf"{name} has shape \[3, 3\], but config.json implies \[109, 192\]"):
        LLM(tmp_path)
    edit_tensors(tmp_path, lambda tensors: tensors.pop(name))
    with pytest.raises(ValueError, match=f"lacks the tensor {name}"):
        LLM(tmp_path)
    shutil.move(tmp_path / "model.safetensors", tmp_path / "pytorch_model.bin")
    with pytest.raises(FileNotFoundError, match="a pickle, which is never loaded"):
        LLM(tmp_path)


OWN_CODE = """
    import os
    import torch
    from transformers import Exaone4Config, Exaone4ForCausalLM

    os.environ["OWN_CODE_RAN"] = "yes"

    class OwnConfig(Exaone4Config):
        model_type = "own"

    class OwnForCausalLM(Exaone4ForCausalLM):
        config_class = OwnConfig

        def __init__(self, config):
            super().__init__(config)
            self.model.layers[0].mlp.register_forward_hook(lambda mlp, inputs, output: {change})
"""


@pytest.fixture
def with_own_code(tmp_path, monkeypatch):
    """Makes an EXAONE 4 whose first MLP gives the expression `change`."""
    monkeypatch.setenv("OWN_CODE_RAN", "no")
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")

    def make(change):
        folder = write(tmp_path / "model", "exaone4")
        (folder / "own.py").write_text(inspect.cleandoc(OWN_CODE).format(change=change))
        classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnForCausalLM"}
        edit_json(folder / "config.json", model_type="own", architectures=["OwnForCausalLM"], auto_map=classes)
        return folder

    yield make
    for name in [name for name in sys.modules if name.startswith("transformers_modules")]:
        del sys.modules[name]


def test_a_checkpoints_own_code_runs_only_if_trusted(with_own_code):
    folder = with_own_code("output.tanh()")
    with pytest.raises(ValueError, match="only with trust_remote_code=True or --trust-remote-code"):
        LLM(folder)
    assert os.environ["OWN_CODE_RAN"] == "no"
    llm = bridged(folder, trust_remote_code=True)
    reference = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)
    assert_follows(llm, reference, [random_ids(20)], prompt_logprobs=True)


@pytest.mark.parametrize("change", ["output.cumsum(1)", "output + torch.arange(output.shape[1])[:, None]"])
def test_the_trial_finds_a_hidden_recurrence_or_a_position_taken_from_the_row(change, with_own_code):
    with pytest.raises(ValueError, match="OwnForCausalLM is not supported: in a trial over a paged cache"):
        LLM(with_own_code(change), trust_remote_code=True)


def test_a_matrix_that_the_model_reads_itself_stays_in_floats(with_own_code):
    folder = with_own_code("output @ mlp.down_proj.weight @ mlp.down_proj.weight.T")
    with warnings.catch_warnings(record=True, action="always") as caught:
        llm = LLM(folder, quant="q8_0", kv_cache="f32", trust_remote_code=True)
    assert "1 matrices cannot take q8_0, such as model.layers.0.mlp.down_proj" in str(caught[-1].message)
    assert scores(llm, random_ids(9)).isfinite().all()


def test_only_the_fallback_needs_transformers(tiny, tmp_path):
    script = f"""
        import sys
        from tokenmill import LLM
        import tokenmill.compat.llm_boost
        LLM({str(tiny)!r})
        assert "transformers" not in sys.modules
        sys.modules["transformers"] = None
        LLM({str(write(tmp_path, "exaone4"))!r})
    """
    done = subprocess.run([sys.executable, "-c", inspect.cleandoc(script)], capture_output=True, text=True)
    last = done.stderr.splitlines()[-1]
    assert "Exaone4ForCausalLM" in last
    assert "pip install tokenmill[transformers]" in last
