"""Qwen3-Next: gated delta networks, with gated attention in every few layers."""

from typing import Any, ClassVar

import torch

from .. import ops
from ..cache import ForwardBatch, KVPages
from ..layers import Attention, AttentionSpec, DeltaNetSpec, FeedForwardSpec, Loader, MixerSpec, NormSpec, Part, Rows
from .mtp import MTPLayout
from .qwen import Qwen2


class GatedAttentionSpec(AttentionSpec):
    def load(self, loader: Loader, block: str) -> Attention:
        return GatedAttention(loader, block, self)


class GatedAttention(Attention):
    """Attention with an output gate: `q_proj` gives each head a second half, whose sigmoid multiplies its output."""

    def query_parts(self, name: str, rows: slice) -> list[Part]:
        head_dim = self.spec.kv.head_dim
        out_features = 2 * self.spec.num_heads * head_dim
        halves = torch.arange(out_features).view(-1, 2, head_dim).unbind(1)
        return [Part(name, out_features, half.flatten()[rows]) for half in halves]

    def __call__(self, x: Rows, batch: ForwardBatch, cache: KVPages, residual: torch.Tensor | None) -> torch.Tensor:
        q, gate, k, v = self.project(x)
        attended = self.attend(q, k, v, batch, cache)
        ops.activate(gate.flatten(1), "sigmoid", times=attended, out=attended)
        return self.out(attended, residual=residual)


class Qwen3Next(Qwen2):
    names = ("qwen3_next", "Qwen3NextForCausalLM")

    defaults: ClassVar[dict[str, Any]] = {
        "max_position_embeddings": 32768,
        "head_dim": 256,
        "partial_rotary_factor": 0.25,
        "norm_topk_prob": True,
    }
    norm_offset = 1.0

    def configure(self) -> None:
        super().configure()
        config = self.config
        config.choice("output_gate_type", ["swish", "silu"], "silu")  # of the recurrent layers
        if not config.flag("attn_output_gate", True):
            raise ValueError(f"attn_output_gate in {config.origin} is false, which is not supported")
        self.gated_attention = self.attention(GatedAttentionSpec, qk_norm=self.norms)

    def mixer(self, index: int) -> MixerSpec:
        config = self.config
        if not self.is_of_type(index, "linear_attention", (index + 1) % config.count("full_attention_interval", 4) > 0):
            return self.gated_attention
        num_k_heads = config.count("linear_num_key_heads")
        num_v_heads = config.count("linear_num_value_heads")
        if num_v_heads % num_k_heads:
            raise ValueError(f"linear_num_value_heads in {config.origin} is no multiple of linear_num_key_heads")
        return DeltaNetSpec(
            hidden_size=self.hidden_size,
            num_k_heads=num_k_heads,
            head_k_dim=config.count("linear_key_head_dim"),
            num_v_heads=num_v_heads,
            head_v_dim=config.count("linear_value_head_dim"),
            conv_kernel_size=config.count("linear_conv_kernel_dim", 4),
            activation=self.activation,
            norm=NormSpec(eps=self.norms.eps),
        )

    def feed_forward(self, index: int) -> FeedForwardSpec:
        return self.sparse(index, shared=True)

    def mtp_layout(self) -> MTPLayout:
        if self.config.flag("mtp_use_dedicated_embeddings", False):
            raise ValueError(f"mtp_use_dedicated_embeddings in {self.config.origin} is not supported")
        return MTPLayout(
            prefix="mtp.layers.0",
            embedding_norm="mtp.pre_fc_norm_embedding",
            hidden_norm="mtp.pre_fc_norm_hidden",
            projection="mtp.fc",
            final_norm="mtp.norm",
            load_block=lambda loader: self.assemble(loader, "mtp.layers.0", self.gated_attention, self.feed_forward(0)),
        )

    def ignores(self, tensor: str) -> bool:
        return tensor.startswith("mtp.") or super().ignores(tensor)
