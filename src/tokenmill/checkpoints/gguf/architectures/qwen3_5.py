"""Qwen3.5 (with 3.6 and 3.8), dense and with experts, and Qwen3-Next."""

from collections.abc import Mapping
from typing import ClassVar

import torch

from ...config import Config
from ..architecture import Architecture, Fused, Rule, Settings, Table
from ..keys import Keys
from ..transforms import Columns, NegatedExp, Rows

_MTP: Table = {
    "nextn.eh_proj": "/mtp.fc",
    "nextn.enorm": "/mtp.pre_fc_norm_embedding",
    "nextn.hnorm": "/mtp.pre_fc_norm_hidden",
    "nextn.shared_head_norm": "/mtp.norm",
}


def _tiled(config: Config, length: int) -> torch.Tensor:
    """Orders value heads as ggml broadcasts key heads: each key head's first value head, then each one's second."""
    num_k_heads = config.count("linear_num_key_heads")
    repeats = config.count("linear_num_value_heads") // num_k_heads
    return torch.arange(length).view(num_k_heads, repeats, -1).transpose(0, 1).flatten()


def _tiled_after_keys(config: Config, length: int) -> torch.Tensor:
    start = 2 * config.count("linear_num_key_heads") * config.count("linear_key_head_dim")
    return torch.cat([torch.arange(start), start + _tiled(config, length - start)])


def _recurrent_layers(keys: Keys) -> list[bool]:
    if "attention.recurrent_layers" in keys:
        return [bool(flag) for flag in keys.by_layer("attention.recurrent_layers")]
    if 0 in (kv_heads := keys.by_layer("attention.head_count_kv", 1)):  # Ollama's way
        return [count == 0 for count in kv_heads]
    interval = keys.count("full_attention_interval", 4)
    return [(layer + 1) % interval > 0 for layer in range(keys.num_layers)]


class Qwen35(Architecture):
    names: ClassVar[tuple[str, ...]] = ("qwen35",)
    model_type = "qwen3_5_text"
    tiled = True  # the order of the value heads
    norm_offset = 1.0
    plain_norms = ("ssm_norm",)
    skipped = (*Architecture.skipped, "mtp.")  # an MTP head in Ollama's older files, which is not converted

    counts: ClassVar[Mapping[str, str]] = {
        "ssm.conv_kernel": "linear_conv_kernel_dim",
        "ssm.state_size": "linear_key_head_dim",
        "ssm.group_count": "linear_num_key_heads",
        "ssm.time_step_rank": "linear_num_value_heads",
    }
    tensors: ClassVar[Table] = {"post_attention_norm": "post_attention_layernorm"}
    recurrent: ClassVar[Table] = {
        "attn_qkv": Rule("linear_attn.in_proj_qkv", Rows(_tiled_after_keys)),
        "attn_gate": Rule("linear_attn.in_proj_z", Rows(_tiled)),
        "attn_qkv_gate": Fused("attn_qkv", "attn_gate"),
        "ssm_beta": Rule("linear_attn.in_proj_b", Rows(_tiled)),
        "ssm_alpha": Rule("linear_attn.in_proj_a", Rows(_tiled)),
        "ssm_beta_alpha": Fused("ssm_beta", "ssm_alpha"),
        "ssm_conv1d": Rule("linear_attn.conv1d", Rows(_tiled_after_keys)),
        "ssm_dt": Rule("linear_attn.dt_bias", Rows(_tiled)),  # Ollama's name
        "ssm_dt.bias": Rule("linear_attn.dt_bias", Rows(_tiled)),
        "ssm_a": Rule("linear_attn.A_log", Rows(_tiled), NegatedExp()),
        "ssm_norm": "linear_attn.norm",
        "ssm_out": Rule("linear_attn.out_proj", Columns(_tiled)),
    }

    def settings(self, keys: Keys) -> Settings:
        if keys.flag("ssm.v_head_reordered", self.tiled) != self.tiled:  # a key of Ollama's
            raise keys.refuse("ssm.v_head_reordered")
        head_v_dim, rest = divmod(keys.count("ssm.inner_size"), keys.count("ssm.time_step_rank"))
        if rest:
            raise keys.refuse("ssm.inner_size")
        return super().settings(keys) | {
            "partial_rotary_factor": 1.0,  # unless `rope_parameters` has another
            "linear_value_head_dim": head_v_dim,
            "layer_types": ["linear_attention" if flag else "full_attention" for flag in _recurrent_layers(keys)],
        }

    def block_name(self, config: Config, index: int) -> str:
        head = index - config.count("num_hidden_layers")
        return super().block_name(config, index) if head < 0 else f"mtp.layers.{head}"

    def block_table(self, config: Config, index: int) -> Table:
        usual = super().block_table(config, index)
        types = config.by_layer("layer_types", str)
        if index == len(types):
            return {**usual, **_MTP}
        return {**usual, **self.recurrent} if types[index : index + 1] == ["linear_attention"] else usual


class Qwen35Moe(Qwen35):
    names: ClassVar[tuple[str, ...]] = ("qwen35moe",)
    model_type = "qwen3_5_moe_text"

    counts: ClassVar[Mapping[str, str]] = {
        **Qwen35.counts,
        "expert_count": "num_experts",
        "expert_used_count": "num_experts_per_tok",
        "expert_feed_forward_length": "moe_intermediate_size",
        "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    }


class Qwen3Next(Qwen35Moe):
    names = ("qwen3next",)
    model_type = "qwen3_next"
    tiled = False

    recurrent: ClassVar[Table] = {
        "ssm_in": "linear_attn.in_proj_qkvz",  # in older files; newer ones hold the next two, as Qwen3.5 does
        "attn_qkv": "linear_attn.in_proj_qkv",
        "attn_gate": "linear_attn.in_proj_z",
        "ssm_ba": "linear_attn.in_proj_ba",
        "ssm_conv1d": "linear_attn.conv1d",
        "ssm_dt": "linear_attn.dt_bias",
        "ssm_dt.bias": "linear_attn.dt_bias",
        "ssm_a": Rule("linear_attn.A_log", NegatedExp()),
        "ssm_norm": "linear_attn.norm",
        "ssm_out": "linear_attn.out_proj",
    }
