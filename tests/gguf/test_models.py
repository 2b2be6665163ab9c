"""Whole models, against the transformers models that they were converted from."""

import json
import re

import gguf
import pytest
import torch
from gguf import GGMLQuantizationType as Type

from tokenmill import LLM, SamplingParams
from tokenmill.bench.model import Peers, measure
from tokenmill.checkpoints import Checkpoint
from tokenmill.engine.config import EngineConfig

from ..engine.tiny import oracle_scores, random_ids, scores
from .convert import PIECES, convert, quantized, take_tensors, tiny_model

IDS = random_ids(70)
_LLAMA3 = {"rope_type": "llama3", "rope_theta": 5e4, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 256}
_GEMMA_ROPE = {
    "full_attention": {"rope_type": "linear", "rope_theta": 1e5, "factor": 8.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 500.0},
}
_GEMMA = {"sliding_window": 19, "rope_parameters": _GEMMA_ROPE, "head_dim": 32, "num_attention_heads": 6}
_QWEN_EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 37}
_GRANITE = {"attention_multiplier": 0.2, "embedding_multiplier": 3.0, "residual_multiplier": 0.6, "logits_scaling": 2.0}
MODELS = {
    "llama-biased": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "llama3": (
        "llama",
        {"rope_parameters": _LLAMA3 | {"original_max_position_embeddings": 32}, "tie_word_embeddings": True},
    ),
    "mixtral": ("mixtral", {"num_local_experts": 5}),
    "qwen2-yarn": ("qwen2", {"rope_parameters": _YARN}),
    "qwen3": ("qwen3", {"head_dim": 32}),
    "qwen2moe": ("qwen2_moe", _QWEN_EXPERTS | {"shared_expert_intermediate_size": 53}),
    "qwen3moe": ("qwen3_moe", _QWEN_EXPERTS | {"norm_topk_prob": True}),
    "gemma3": ("gemma3_text", _GEMMA | {"num_hidden_layers": 7, "query_pre_attn_scalar": 32}),
    "granitemoe": ("granitemoe", _GRANITE | {"num_local_experts": 5, "tie_word_embeddings": True}),
}


@pytest.mark.exhaustive  # the twins cover these families in the default run
@pytest.mark.filterwarnings("error:.*does not use")
@pytest.mark.parametrize(("model_type", "changes"), MODELS.values(), ids=MODELS)
def test_a_family_gives_the_log_probabilities_of_transformers(model_type, changes, file):
    model = tiny_model(model_type, **changes)
    llm = LLM(convert(model).write(file), kv_cache="f32")
    [out] = llm.generate(
        [IDS], SamplingParams(max_tokens=8, seed=0, ignore_eos=True, logprobs=True, prompt_logprobs=True)
    )
    ours = torch.tensor(out.prompt_logprobs[1:] + out.logprobs)
    torch.testing.assert_close(ours, oracle_scores(model, IDS + out.token_ids), atol=2e-3, rtol=0)


def test_only_the_largest_gemma_scales_queries_by_its_width(file):
    contents = convert(tiny_model("gemma3_text", **_GEMMA, num_hidden_layers=62))
    assert Checkpoint(contents.write(file)).config.count("query_pre_attn_scalar") == 72 // 6


_MIX = {"attn_v": Type.Q6_K, "ffn_down": Type.Q6_K, "token_embd": Type.Q6_K}  # as in Q4_K_M
_ODD_MIX = {
    "attn_q": Type.Q5_0,
    "attn_k": Type.Q5_1,
    "attn_v": Type.Q8_0,
    "ffn_down": Type.Q4_1,
    "attn_output": Type.Q5_K,
}


class _SuperBlockActivations(torch.overrides.TorchFunctionMode):
    """Rounds the input of every linear layer to int8, with a scale for each 256 values, as K-quants take it."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.nn.functional.linear:
            blocks = args[0].unflatten(-1, (-1, 256))
            scales = blocks.abs().amax(-1, keepdim=True) / 127
            args = ((blocks / scales).round() * scales).flatten(-2), *args[1:]
        return function(*args, **kwargs or {})


@pytest.mark.parametrize(
    ("model_type", "changes", "mix"),
    [
        ("llama", {}, _MIX),
        pytest.param("llama", {}, _ODD_MIX, marks=pytest.mark.exhaustive),
        pytest.param("granitemoe", _GRANITE | {"num_local_experts": 2}, _MIX, marks=pytest.mark.exhaustive),
    ],
)
def test_a_mix_of_types_stays_packed_and_acts_as_its_dequantised_twin(model_type, changes, mix, file):
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 8, "num_key_value_heads": 2}
    model = tiny_model(model_type, **sizes | changes, tie_word_embeddings=True, initializer_range=0.05)
    contents = convert(model)
    coded = {
        name: quantized(values, next((kind for part, kind in mix.items() if part in name), Type.Q4_K), seed)
        for seed, (name, values) in enumerate(contents.tensors.items())
        if values.ndim > 1 and "gate_inp" not in name
    }
    contents.tensors |= coded
    llm = LLM(contents.write(file))
    contents.tensors |= {name: gguf.dequantize(*tensor) for name, tensor in coded.items()}
    take_tensors(model, contents)
    expected = oracle_scores(model, IDS)
    with _SuperBlockActivations():
        rounding_error = (oracle_scores(model, IDS) - expected).std()
    assert llm._loaded.weight_bytes < 1.03 * file.stat().st_size
    assert (scores(llm, IDS) - expected).std() < 1.3 * rounding_error  # two samples of one noise, over 69 tokens

    [out] = llm.generate([IDS], SamplingParams(max_tokens=8, seed=0, ignore_eos=True, logprobs=True))
    assert out.logprobs == scores(llm, IDS + out.token_ids)[-8:].tolist()


def test_quant_rounds_floats_as_the_file_would_and_warns_that_it_leaves_codes(file):
    contents = convert(
        tiny_model("llama", hidden_size=64, intermediate_size=96, num_attention_heads=2, num_key_value_heads=2)
    )
    expected = scores(LLM(contents.write(file), quant="q8_0"), IDS)
    contents.tensors |= {name: quantized(x, Type.Q8_0) for name, x in contents.tensors.items() if x.ndim == 2}
    assert torch.equal(scores(LLM(contents.write(file)), IDS), expected)
    with pytest.warns(UserWarning, match="quant applies only to floats"):
        assert torch.equal(scores(LLM(file, quant="q4_0"), IDS), expected)


@pytest.mark.parametrize("small_first_shard", [False, True])
def test_any_part_of_a_split_model_loads_the_whole(contents, file, small_first_shard):
    expected = scores(LLM(contents.write(file)), IDS)
    contents.write(file.with_name("split.gguf"), split_max_tensors=8, small_first_shard=small_first_shard)
    first, *_, last = sorted(file.parent.glob("split-*"))
    assert all(torch.equal(scores(LLM(part), IDS), expected) for part in (first, last))


def test_another_alignment_and_a_name_without_suffix(contents, file):
    expected = scores(LLM(contents.write(file)), IDS)
    contents.metadata["general.alignment"] = 4096
    assert torch.equal(scores(LLM(contents.write(file.with_name("blob"))), IDS), expected)


def test_chat_follows_a_grammar(contents, file):
    params = SamplingParams(max_tokens=40, seed=0, regex="[a-c]{3} (é|🙂)")
    [out] = LLM(contents.write(file)).chat([{"role": "user", "content": "hello"}], params)
    assert re.fullmatch("[a-c]{3} (é|🙂)", out.text)
    assert out.finish_reason == "stop"


@pytest.mark.parametrize("known_by", ["eos", "eot", "eom", "text"])
def test_any_end_token_stops_generation(contents, file, known_by):
    [free] = LLM(contents.write(file)).generate([IDS], SamplingParams(max_tokens=40, temperature=0, ignore_eos=True))
    end = next(token for token in free.token_ids[2:] if 3 <= token < 259)
    if known_by == "text":
        tokens = contents.metadata["tokenizer.ggml.tokens"]
        contents.metadata["tokenizer.ggml.tokens"] = [*tokens[:end], "<end_of_turn>", *tokens[end + 1 :]]
    else:
        contents.metadata[f"tokenizer.ggml.{known_by}_token_id"] = end
    [out] = LLM(contents.write(file)).generate([IDS], SamplingParams(max_tokens=40, temperature=0))
    assert (out.token_ids, out.finish_reason) == (free.token_ids[: free.token_ids.index(end) + 1], "stop")


def test_an_id_that_only_pads_the_embedding_is_accepted_and_has_no_text(contents, file):
    padding = len(PIECES) + 3
    params = SamplingParams(max_tokens=3, temperature=0, logit_bias={padding: 100})
    [out] = LLM(contents.write(file)).generate([[PIECES.index("a"), padding]], params)
    assert (out.token_ids, out.text) == ([padding] * 3, "")


def test_the_file_gives_defaults_for_sampling(contents, file):
    contents.metadata |= {"general.sampling.temp": 0.6, "general.sampling.top_k": 20, "general.sampling.top_p": 0.95}
    defaults = LLM(contents.write(file))._loaded.defaults
    assert (defaults.temperature, defaults.top_k, defaults.top_p) == (0.6, 20, 0.95)


def test_the_files_suppressed_tokens_are_never_drawn(contents, file):
    params = SamplingParams(max_tokens=8, temperature=0, ignore_eos=True)
    [free] = LLM(contents.write(file)).generate([IDS], params)
    contents.metadata["tokenizer.ggml.suppress_tokens"] = free.token_ids
    [out] = LLM(contents.write(file)).generate([IDS], params)
    assert len(out.token_ids) == 8
    assert not {*out.token_ids} & {*free.token_ids}


def test_bench_gives_llama_cpp_the_same_file(contents, tmp_path):
    file = contents.write(tmp_path / "tiny-1.5B.F32.gguf")
    program = tmp_path / "build" / "bin" / "llama-bench"
    program.parent.mkdir(parents=True)
    program.write_text(f"""#!/bin/sh\n[ "$2" = "{file}" ] && echo '{json.dumps({"avg_ts": 7})}'\n""")
    program.chmod(0o755)
    ours, theirs = measure(str(file), EngineConfig(threads=1), ["decode"], 1, Peers(llama_cpp=[tmp_path]), False)[
        "results"
    ]
    assert (ours["precision"], theirs["precision"], theirs["tokens_per_second"]) == ("F32", "F32", 7)
    with pytest.raises(ValueError, match="--transformers needs a safetensors checkpoint"):
        measure(str(file), EngineConfig(threads=1), ["decode"], 1, Peers(transformers=True), False)
