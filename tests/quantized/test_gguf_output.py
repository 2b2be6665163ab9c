"""`tokenmill quantize` into a GGUF file."""

import json

import gguf
import numpy as np
import pytest
import tokenizers
import torch

from tokenmill import LLM, ops
from tokenmill.checkpoints import Checkpoint, Tokenizer
from tokenmill.checkpoints.gguf.container import read_model
from tokenmill.checkpoints.gguf.transforms import as_floats
from tokenmill.checkpoints.storage import WeightFile
from tokenmill.checkpoints.tokenizer import bpe
from tokenmill.quantize import Recipe, quantize
from tokenmill.quantize.gguf.blocks import encode, type_of
from tokenmill.quantize.recipe import Target, quantized

from ..engine.families import write_family, write_wrapper
from ..engine.tiny import TEMPLATE, edit_json, oracle, scores, write_model
from ..gguf.convert import convert
from ..gguf.twins import TWINS, unpack
from ..tiers import mostly_exhaustive
from .checks import IDS
from .test_k_quants import awkward
from .test_quantize import HELD_OUT, TEXT, calibrated

KINDS = ["q8_0", "q4_0", "q4_k", "q5_k", "q6_k"]
WHOLE_BLOCKS = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 8, "initializer_range": 0.05}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 256}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "rope_theta": 5e4}
WRITTEN = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "llama:llama3": {"rope_parameters": LLAMA3 | {"original_max_position_embeddings": 32}},
    "mistral": {"sliding_window": 512},
    "mixtral": {"num_local_experts": 3, "num_experts_per_tok": 2},
    "qwen2": {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}},
    "qwen3": {"tie_word_embeddings": True},
    "qwen2_moe": EXPERTS | {"num_experts": 3, "shared_expert_intermediate_size": 512},
    "qwen3_moe": EXPERTS | {"num_experts": 11, "norm_topk_prob": True},
    "gemma3_text": {
        "sliding_window": 9,
        "query_pre_attn_scalar": 32,
        "layer_types": ["sliding_attention", "full_attention"],
        "final_logit_softcapping": 3.0,
    },
    "granite": {"attention_multiplier": 0.1, "embedding_multiplier": 3.0, "residual_multiplier": 0.5},
    "granitemoe": {"num_local_experts": 3, "num_experts_per_tok": 2, "logits_scaling": 2.0},
    "smollm3": {"num_hidden_layers": 4, "pad_token_id": None},
}


def write(folder, family, **changes):
    return write_model(folder, family=family.partition(":")[0], **WHOLE_BLOCKS | WRITTEN[family] | changes)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return write(tmp_path_factory.mktemp("llama"), "llama")


def types_in(file):
    return {name.removesuffix(".weight"): entry.type.name for name, entry in read_model(file)[1].items()}


@pytest.mark.parametrize("width", [512, 288])
@pytest.mark.parametrize("kind", KINDS)
def test_ggml_s_decoder_finds_our_values_in_the_blocks(kind, width):
    coded = quantized({"x": awkward(width)}, Target(kind=kind, for_gguf=True))["x"]
    fallback = {"q4_k": "q5_0", "q5_k": "q5_1", "q6_k": "q8_0"}.get(kind, kind)
    assert type_of(coded).name == (kind if width == 512 else fallback).upper()
    decoded = gguf.dequantize(encode(coded).reshape(19, -1), gguf.GGMLQuantizationType[type_of(coded).name])
    assert np.array_equal(decoded, coded.dequantize())


GRID = [*(f"{family} q4_k" for family in WRITTEN), *(f"llama {kind}" for kind in KINDS if kind != "q4_k")]


@pytest.mark.parametrize("case", mostly_exhaustive(GRID, "llama q4_k", "mixtral q4_k", "gemma3_text q4_k"))
def test_the_file_gives_the_bits_of_the_same_quant(tmp_path, case):
    family, quant = case.split()
    source = write(tmp_path / "source", family)
    outcome = quantize(source, file := tmp_path / "out.gguf", Recipe(quant), HELD_OUT)
    assert set(tmp_path.iterdir()) == {source, file}
    llm = LLM(file)
    inexact = family == "llama:llama3"  # its divisors are float32
    torch.testing.assert_close(scores(llm, IDS), scores(LLM(source, quant=quant), IDS), rtol=0, atol=0.02 * inexact)
    loss = -scores(llm, Tokenizer(source).encode(HELD_OUT)).double().mean()
    assert loss.exp() == pytest.approx(outcome.quality.perplexity, rel=1e-3)
    assert outcome.bytes == sum(entry.stop - entry.start for entry in read_model(file)[1].values())


def test_calibrated_codes_are_those_of_a_folder(llama, tmp_path):
    for name in ("out", "out.gguf"):
        quantize(llama, tmp_path / name, calibrated("q4_k", tokens=64), HELD_OUT)
    assert torch.equal(scores(LLM(tmp_path / "out"), IDS), scores(LLM(tmp_path / "out.gguf"), IDS))


def test_other_widths_take_llama_cpp_s_fallbacks(tmp_path):
    source = write(tmp_path / "source", "llama", hidden_size=96, intermediate_size=109, num_hidden_layers=1)
    with ops.use_reference():
        outcome = quantize(source, file := tmp_path / "out.gguf", calibrated("q4_k", tokens=64), HELD_OUT)
    types = types_in(file)
    expected = {"attn_q": "Q5_0", "attn_v": "Q5_1", "attn_output": "Q4_K", "ffn_down": "F16", "attn_norm": "F32"}
    assert {name: types[f"blk.0.{name}"] for name in expected} == expected
    assert (types["token_embd"], types["output"]) == ("Q5_0", "Q8_0")
    assert outcome.quality.divergence < 0.01


@pytest.mark.exhaustive
def test_experts_alone_of_bfloat16(tmp_path):
    source = write(tmp_path / "source", "qwen2_moe", dtype=torch.bfloat16)
    quantize(source, file := tmp_path / "out.gguf", Recipe(None, "q4_k"), HELD_OUT)
    expected = {"attn_q": "BF16", "ffn_up_exps": "Q4_K", "ffn_gate_inp": "F32", "ffn_gate_inp_shexp": "F32"}
    assert {name: types_in(file)[f"blk.1.{name}"] for name in expected} == expected


@pytest.mark.exhaustive
def test_the_text_model_is_taken_out_of_its_wrapper(tmp_path):
    write_wrapper(tmp_path / "source", "gemma3_text", query_pre_attn_scalar=32, **WHOLE_BLOCKS)
    quantize(tmp_path / "source", file := tmp_path / "out.gguf", Recipe("q8_0"), HELD_OUT)
    assert torch.equal(scores(LLM(file), IDS), scores(LLM(tmp_path / "source", quant="q8_0"), IDS))


@pytest.mark.parametrize("name", mostly_exhaustive(TWINS, "llama-fused"))
def test_a_gguf_source_keeps_its_keys_and_its_layout(tmp_path, name):
    source = unpack(name, tmp_path)
    if not all(tensor.is_float for tensor in Checkpoint(source).inventory()):
        pytest.skip("this twin is quantised")
    with ops.use_reference():
        outcome = quantize(source, file := tmp_path / "out.gguf", Recipe("q4_k"), HELD_OUT)
    assert outcome.quality.divergence < 0.1
    before, after = (
        {key: (one.types, one.contents()) for key, one in gguf.GGUFReader(f).fields.items()} for f in (source, file)
    )
    assert after["general.file_type"][1] == gguf.LlamaFileType.MOSTLY_Q4_K_M
    assert {key for key in before if before[key] != after.get(key)} <= {"general.file_type", "GGUF.kv_count"}
    (_, originals), (_, written) = read_model(source), read_model(file)
    assert {name: one.shape for name, one in originals.items()} == {name: one.shape for name, one in written.items()}
    for one in written.values():
        ours, theirs = (as_floats(entry.read(0, entry.rows)).double() for entry in (one, originals[one.name]))
        assert (ours - theirs).norm() <= 0.06 * theirs.norm() * bool(one.type.format.bits)


def test_from_gguf_floats_the_codes_are_those_from_safetensors(llama, tmp_path):

    floats = convert(oracle(llama)).write(tmp_path / "floats.gguf")
    quantize(floats, file := tmp_path / "out.gguf", Recipe("q4_k"), HELD_OUT)
    assert torch.equal(scores(LLM(file), IDS), scores(LLM(llama, quant="q4_k"), IDS))
    with pytest.raises(ValueError, match="is quantised already"):
        quantize(file, tmp_path / "again.gguf", Recipe("q4_0"), HELD_OUT)
    with pytest.raises(ValueError, match=r"end its name in \.gguf"):
        quantize(floats, tmp_path / "folder", Recipe("q4_0"), HELD_OUT)
    with pytest.raises(FileExistsError, match="exists already"):
        quantize(floats, file, Recipe("q4_0"), HELD_OUT)


def write_byte_level(folder, splitting):
    backend = bpe.byte_level({}, [], splitting, "")
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=320, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator([TEXT[:3000]], trainer)
    backend.add_special_tokens(["<s>", "</s>", "<turn>"])
    backend.add_tokens(["<think>"])
    backend.save(str(folder / "tokenizer.json"))


@pytest.mark.parametrize(
    "pre", mostly_exhaustive(["llama-bpe", "dbrx", "qwen2", "smollm", "gpt-2", "tekken"], "smollm")
)
def test_the_tokenizer_the_templates_and_the_sampling_defaults(tmp_path, pre):
    source = write(tmp_path / "source", "llama", num_hidden_layers=1, eos_token_id=None)
    write_byte_level(source, bpe.SPLITTINGS[pre])
    templates = [{"name": "default", "template": TEMPLATE}, {"name": "tool_use", "template": "tools"}]
    edit_json(source / "tokenizer_config.json", chat_template=templates)
    sampling = {"temperature": 1, "top_k": 20, "top_p": 0.95, "repetition_penalty": 1.1, "suppress_tokens": [5, 7]}
    (source / "generation_config.json").write_text(json.dumps(sampling | {"eos_token_id": [321, 322]}))
    quantize(source, file := tmp_path / "out.gguf", Recipe("q4_k"), HELD_OUT)
    checkpoint = Checkpoint(file)
    assert checkpoint.generation.values == sampling | {"eos_token_id": [321, 322]}
    ours, theirs = checkpoint.tokenizer(), Tokenizer(source)
    assert read_model(file)[0].text("tokenizer.ggml.pre") == pre
    assert ours.encode(text := f"<s>{TEXT[5000:7000]}<think> 12345</s>") == theirs.encode(text)
    assert (ours.added_tokens, ours.silent_ids) == (theirs.added_tokens, theirs.silent_ids)
    assert (ours.chat_template, ours.tool_template) == (TEMPLATE, "tools")


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("deepseek_v3", {}, r"family deepseek_v3, and .* only for gemma3, .*convert_hf_to_gguf\.py"),
        ("qwen3_moe", {"norm_topk_prob": False}, r"would differ in layers\.0\.mlp\.routing\.normalize"),
        ("gemma3_text", {"query_pre_attn_scalar": 20}, r"would differ in layers\.0\.attention\.scale"),
        ("llama", {"hidden_act": "gelu"}, r"would differ in layers\.0\.mlp\.activation"),
        ("qwen2", {"rope_parameters": WRITTEN["qwen2"]["rope_parameters"] | {"beta_fast": 8}}, "attention.rotary"),
        ("smollm3", {"no_rope_layer_interval": 2}, r"would differ in layers\.1\.attention\.rotary"),
        ("qwen3", {"attention_bias": True}, "has biases that llama.cpp does not read"),
    ],
)
def test_what_a_file_cannot_describe_is_refused_before_any_weight_is_read(
    tmp_path, monkeypatch, family, changes, message
):
    source = (write if family in WRITTEN else write_family)(tmp_path / "source", family, **changes)
    monkeypatch.delattr(WeightFile, "read")
    with pytest.raises(ValueError, match=message):
        quantize(source, tmp_path / "out.gguf", Recipe("q4_k"), HELD_OUT)
    assert list(tmp_path.iterdir()) == [source]


def test_other_refusals_and_a_failure_leave_nothing(tmp_path, monkeypatch):
    def fail(writer, tensor):
        raise OSError("No space left on device")

    source = write(tmp_path / "source", "llama", num_hidden_layers=1)
    with pytest.raises(ValueError, match=r"a GGUF file holds .* but not w8a8"):
        quantize(source, tmp_path / "out.gguf", Recipe("w8a8"), HELD_OUT)
    monkeypatch.setattr(gguf.GGUFWriter, "write_tensor_data", fail)
    with pytest.raises(OSError, match="No space left"):
        quantize(source, tmp_path / "out.gguf", Recipe("q4_k"), HELD_OUT)
    write_byte_level(source, bpe.Splitting((r"\p{L}{1,2}",)))
    with pytest.raises(ValueError, match=r"the tokenizer of .* is of no kind that is known"):
        quantize(source, tmp_path / "out.gguf", Recipe("q4_k"), HELD_OUT)
    assert list(tmp_path.iterdir()) == [source]
