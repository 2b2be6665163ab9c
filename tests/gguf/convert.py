"""Tiny transformers models, written by the `gguf` package in the way of llama.cpp's converter."""

import json
import math
from dataclasses import dataclass

import gguf
import numpy as np
import torch
import transformers
from gguf import GGMLQuantizationType as Type
from gguf import TokenType

from ..engine.tiny import BOS, EOS, TEMPLATE, VOCABULARY

LETTERS = "abcdefghijklmnopqrstuvwxyz"
PIECES = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", *LETTERS]
PIECES += [f"▁{letter}" for letter in LETTERS]
PADDING = VOCABULARY - len(PIECES)
# The tokenizer of `write_tokenizer`.
TOKENIZER = {
    "tokenizer.ggml.model": "llama",
    "tokenizer.ggml.tokens": PIECES + [f"[PAD{index}]" for index in range(len(PIECES), VOCABULARY)],
    "tokenizer.ggml.scores": [-float(index) for index in range(VOCABULARY)],
    "tokenizer.ggml.token_type": [2, 3, 3] + [6] * 256 + [1] * 53 + [5] * PADDING,
    "tokenizer.ggml.bos_token_id": BOS,
    "tokenizer.ggml.eos_token_id": EOS,
    "tokenizer.chat_template": TEMPLATE,
}

_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 72,
    "intermediate_size": 109,
    "num_hidden_layers": 2,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "max_position_embeddings": 1024,
    "initializer_range": 0.15,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
    "pad_token_id": None,
}
_KEYS = {
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_hidden_layers": "block_count",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "num_experts": "expert_count",
    "num_local_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
    "shared_expert_intermediate_size": "expert_shared_feed_forward_length",
    "attention_multiplier": "attention.scale",
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
    "sliding_window": "attention.sliding_window",
    "final_logit_softcapping": "final_logit_softcapping",
}
_ROPE_KEYS = {"rope_theta": "freq_base", "factor": "scaling.factor", "rope_type": "scaling.type"}
_ROPE_KEYS |= {"original_max_position_embeddings": "scaling.original_context_length"}
_ARCHITECTURES = {"mixtral": "llama", "gemma3_text": "gemma3", "qwen2_moe": "qwen2moe", "qwen3_moe": "qwen3moe"}


def tiny_model(model_type, **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **_SIZES | changes)
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")  # takes odd sizes
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.data += 0.2 * torch.randn_like(parameter)
    return model.float().eval()


@dataclass
class Contents:
    """Of a file, to edit before it is written. A tensor is floats, or (bytes, type)."""

    architecture: str
    metadata: dict
    tensors: dict

    @classmethod
    def read(cls, file):
        reader = gguf.GGUFReader(file)
        metadata = {key: field.contents() for key, field in reader.fields.items() if not key.startswith("GGUF.")}
        tensors = {
            t.name: (np.array(t.data), t.tensor_type) if t.data.dtype == np.uint8 else np.array(t.data)
            for t in reader.tensors
        }
        return cls(metadata.pop("general.architecture"), metadata, tensors)

    def rename(self, architecture):
        """Gives the file another architecture, and its keys that prefix."""
        old = f"{self.architecture}."
        self.metadata = {
            f"{architecture}.{key.removeprefix(old)}" if key.startswith(old) else key: value
            for key, value in self.metadata.items()
        }
        self.architecture = architecture

    def write(self, file, endianess=gguf.GGUFEndian.LITTLE, **splitting):
        writer = gguf.GGUFWriter(file, self.architecture, endianess=endianess, **splitting)
        for key, value in self.metadata.items():
            if key == "general.alignment":
                writer.add_custom_alignment(value)
            elif value is not None:
                writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
        for name, tensor in self.tensors.items():
            data, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
            writer.add_tensor(name, np.ascontiguousarray(data), raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return file


def _llama3_divisors(rope, head_size):
    wavelengths = 2 * math.pi * rope["rope_theta"] ** (np.arange(0, head_size, 2) / head_size)
    turns, low, high = (
        rope["original_max_position_embeddings"] / wavelengths,
        rope["low_freq_factor"],
        rope["high_freq_factor"],
    )
    smooth = ((turns - low) / (high - low)).clip(0, 1)
    return (1 / ((1 - smooth) / rope["factor"] + smooth)).astype(np.float32)


def interleaved(rows, heads):
    return rows.reshape(heads, 2, -1, *rows.shape[1:]).swapaxes(1, 2).reshape(rows.shape)


def _tensors(model, architecture):
    config = model.config
    number = next(number for number, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(number, config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        values, layer = parameter.detach().numpy(), "".join(name.split(".")[2:3])
        if architecture in ("llama", "granitemoe") and ("q_proj" in name or "k_proj" in name):
            values = interleaved(values, config.num_attention_heads if "q_proj" in name else config.num_key_value_heads)
        if architecture == "gemma3" and name.endswith("norm.weight"):
            values = values + 1
        if "gate_up_proj" in name or "input_linear" in name:
            yield from zip(
                (f"blk.{layer}.ffn_{part}_exps.weight" for part in ("gate", "up")), np.split(values, 2, 1), strict=True
            )
        elif values.ndim == 3:
            yield f"blk.{layer}.ffn_down_exps.weight", values
        elif name.endswith(("router.weight", "mlp.gate.weight")):
            yield f"blk.{layer}.ffn_gate_inp.weight", values
        else:
            yield names.get_name(name, (".weight", ".bias")), values.squeeze()


def convert(model):
    config = model.config.to_dict()
    architecture = _ARCHITECTURES.get(config["model_type"], config["model_type"])
    keys = {theirs: config[ours] for ours, theirs in _KEYS.items() if config.get(ours)}
    tensors, rope = dict(_tensors(model, architecture)), config["rope_parameters"]
    if "full_attention" in rope:
        keys["rope.freq_base_swa"], rope = rope["sliding_attention"]["rope_theta"], rope["full_attention"]
    if rope["rope_type"] == "llama3":
        tensors["rope_freqs.weight"] = _llama3_divisors(rope, config["head_dim"])
    scaled = rope["rope_type"] in ("linear", "yarn")
    keys |= {f"rope.{_ROPE_KEYS[key]}": value for key, value in rope.items() if scaled or key == "rope_theta"}
    return Contents(architecture, TOKENIZER | {f"{architecture}.{key}": value for key, value in keys.items()}, tensors)


def take_tensors(model, contents):
    """Gives `model` the float tensors of a file converted from it. Converted indices show where each weight went."""
    weights = torch.arange(model.num_parameters(), dtype=torch.float32)
    torch.nn.utils.vector_to_parameters(weights.clone(), model.parameters())
    for name, indices in convert(model).tensors.items():
        weights[torch.from_numpy(indices).long()] = torch.from_numpy(contents.tensors[name])
    torch.nn.utils.vector_to_parameters(weights, model.parameters())


def random_blocks(kind, shape, seed=0):
    """Bytes of a K-quant, which the package cannot make from floats. The values are about 0.05."""
    draw, (block, size) = np.random.default_rng(seed), gguf.GGML_QUANT_SIZES[kind]
    blocks = draw.integers(0, 256, (*shape[:-1], shape[-1] // block, size), np.uint8)
    scale = draw.uniform(0.5, 1, (*blocks.shape[:-1], 1))
    if kind == Type.Q6_K:
        blocks[..., -2:] = (5e-5 * scale).astype(np.float16).view(np.uint8)
    else:
        blocks[..., :4] = (scale * [2.5e-4 if kind == Type.Q4_K else 1.2e-4, 1.9e-3]).astype(np.float16).view(np.uint8)
    return blocks.reshape(*shape[:-1], -1)


def quantized(values, kind, seed=0):
    return random_blocks(kind, values.shape, seed) if kind.name.endswith("_K") else gguf.quantize(values, kind), kind


def byte_level_metadata(backend, pre, size):
    """`size` is that of the embedding."""
    added = backend.get_added_tokens_decoder()
    known = range(backend.get_vocab_size())
    types = [
        TokenType.NORMAL if i not in added else TokenType.CONTROL if added[i].special else TokenType.USER_DEFINED
        for i in known
    ]
    return dict.fromkeys(TOKENIZER) | {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": pre,
        "tokenizer.ggml.tokens": [backend.id_to_token(index) or f"[PAD{index}]" for index in range(size)],
        "tokenizer.ggml.token_type": [*map(int, types)] + [int(TokenType.UNUSED)] * (size - len(known)),
        "tokenizer.ggml.merges": [" ".join(pair) for pair in json.loads(backend.to_str())["model"]["merges"]],
    }
