"""Nemotron-H and Nemotron 3. The counts by layer tell what each layer is."""

from collections.abc import Mapping
from typing import ClassVar

from ...config import Config
from ..architecture import Architecture, Fused, Rule, Settings, Table
from ..keys import Keys
from ..mamba2 import Mamba2Settings, mamba2_tensors
from ..transforms import interleaved


def _attention(mixer: str) -> Table:
    return {
        "attn_q": Rule(f"{mixer}.q_proj", interleaved("num_attention_heads")),
        "attn_k": Rule(f"{mixer}.k_proj", interleaved("num_key_value_heads")),
        "attn_v": f"{mixer}.v_proj",
        "attn_qkv": Fused("attn_q", "attn_k", "attn_v"),
        "attn_output": f"{mixer}.o_proj",
    }


def _ungated(owner: str, suffix: str = "") -> Table:
    return {f"ffn_{part}{suffix}": f"{owner}.{part}_proj" for part in ("up", "down")}


def _experts(mixer: str) -> Table:
    return {
        "ffn_latent_in": f"{mixer}.fc1_latent_proj",  # Ollama's names for the next two
        "ffn_latent_out": f"{mixer}.fc2_latent_proj",
        "ffn_latent_down": f"{mixer}.fc1_latent_proj",
        "ffn_latent_up": f"{mixer}.fc2_latent_proj",
        "ffn_gate_inp": f"{mixer}.gate",
        "exp_probs_b.bias": f"{mixer}.gate.e_score_correction_bias",
        **_ungated(f"{mixer}.experts.{{}}", "_exps"),
        **_ungated(f"{mixer}.shared_experts", "_shexp"),
    }


# The two layers of the head for multi-token prediction are stored as one block.
_MTP: Table = {
    "nextn.enorm": "0.enorm",
    "nextn.hnorm": "0.hnorm",
    "nextn.eh_proj": "0.eh_proj",
    "attn_norm": "0.norm",
    **_attention("0.mixer"),
    "post_attention_norm": "1.norm",
    **_experts("1.mixer"),
    "nextn.shared_head_norm": "1.final_layernorm",
}


class NemotronH(Architecture):
    names = ("nemotron_h", "nemotron_h_moe", "nemotron_h_omni")
    model_type = "nemotron_h"

    eps_keys = ("attention.layer_norm_rms_epsilon", "attention.layer_norm_epsilon")
    copied: ClassVar[Mapping[str, str]] = {
        "expert_weights_scale": "routed_scaling_factor",
        "expert_group_count": "n_group",
        "expert_group_used_count": "topk_group",
        "expert_shared_count": "n_shared_experts",
    }
    outer: ClassVar[Table] = {"token_embd": "backbone.embeddings", "output_norm": "backbone.norm_f"}
    skipped = (*Architecture.skipped, "mtp.")  # Ollama leaves that head unconverted

    def heads(self, keys: Keys) -> Settings:
        """The file has keys for RoPE, which the model does not use."""
        return {
            "num_attention_heads": keys.uniform("attention.head_count"),
            "num_key_value_heads": keys.uniform("attention.head_count_kv"),
            "head_dim": keys.count("attention.key_length"),
        }

    def experts(self, keys: Keys) -> Settings:
        latent = keys.block_shape("ffn_latent_in.weight", 2)  # Ollama's files have no key for its size
        return {
            "moe_latent_size": latent[0] if latent else keys.get("moe_latent_size"),
            "n_routed_experts": keys.count("expert_count"),
            "num_experts_per_tok": keys.uniform("expert_used_count"),
            "moe_intermediate_size": keys.uniform("expert_feed_forward_length"),
            "moe_shared_expert_intermediate_size": keys.count("expert_shared_feed_forward_length"),
            "norm_topk_prob": keys.flag("expert_weights_norm", False),
        }

    def settings(self, keys: Keys) -> Settings:
        settings = super().settings(keys)
        mamba = Mamba2Settings.of(keys)
        is_sparse = bool(keys.get("expert_count"))
        feed_forward = "moe" if is_sparse else "mlp"
        layers = zip(keys.by_layer("feed_forward_length"), keys.by_layer("attention.head_count_kv"), strict=True)
        return settings | {
            **(self.experts(keys) if is_sparse else {}),
            "layers_block_type": [
                feed_forward if size else "attention" if heads else "mamba" for size, heads in layers
            ],
            "layer_norm_epsilon": settings["rms_norm_eps"],
            "mamba_num_heads": mamba.num_heads,
            "mamba_head_dim": mamba.head_dim,
            "n_groups": mamba.num_groups,
            "ssm_state_size": mamba.state_size,
            "conv_kernel": mamba.conv_kernel_size,
            "use_conv_bias": mamba.conv_bias,
            "use_bias": mamba.bias,
        }

    def block_name(self, config: Config, index: int) -> str:
        return f"backbone.layers.{index}" if index < config.count("num_hidden_layers") else "mtp.layers"

    def block_table(self, config: Config, index: int) -> Table:
        if index >= config.count("num_hidden_layers"):
            return _MTP
        mamba = mamba2_tensors("mixer", config.count("n_groups"))
        return {"attn_norm": "norm", **mamba, **_attention("mixer"), **_ungated("mixer"), **_experts("mixer")}
