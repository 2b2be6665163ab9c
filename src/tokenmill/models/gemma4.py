"""Gemma 4's text model: Gemma 3 with wider heads in its global layers, and any of three additions.

E2B and E4B have per-layer embeddings, and their last layers share the keys and values of earlier ones. 26B-A4B has
experts beside each MLP.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar

import torch

from ..cache import ForwardBatch, KVCacheSpec
from ..checkpoints import Config, TensorInfo
from ..layers import Block, FeedForwardSpec, Loader, MixerSpec, Rotary, per_layer_embedding
from ..layers.block import load_sandwich
from ..layers.per_layer_embedding import PerLayerBranch, PerLayerEmbedding, PerLayerSpec
from ..layers.shared_attention import SharedAttentionSpec
from .decoder import Decoder
from .gemma4_layers import Gemma4AttentionSpec, Gemma4Block, Gemma4MoESpec

_ROPE = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
    "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}
_KV_TENSORS = (".self_attn.k_proj.", ".self_attn.v_proj.", ".self_attn.k_norm.")


class Gemma4(Decoder):
    names = ("gemma4", "gemma4_text", "Gemma4ForCausalLM", "Gemma4ForConditionalGeneration")
    towers = ("vision_tower.", "audio_tower.", "embed_vision.", "embed_audio.", "vision_embedder.")

    defaults: ClassVar[dict[str, Any]] = {
        "vocab_size": 262144,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 30,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "hidden_activation": "gelu_pytorch_tanh",
        "max_position_embeddings": 131072,
        "tie_word_embeddings": True,
        "sliding_window": 512,
        "hidden_size_per_layer_input": 256,
    }
    activation_key = "hidden_activation"

    def text_config(self, config: Config) -> Config:
        text = super().text_config(config)
        return text if "rope_parameters" in text else Config(text.values | {"rope_parameters": _ROPE}, text.origin)

    def configure(self) -> None:
        config = self.config
        # With "vision", only the tokens of one image see each other.
        if config.choice("use_bidirectional_attention", ("vision", "all"), "vision") == "all":
            raise ValueError(
                f"{config.origin} describes an encoder (use_bidirectional_attention), which cannot generate"
            )
        layers = range(self.num_layers)
        self.is_local = [self.is_of_type(index, "sliding_attention", (index + 1) % 6 > 0) for index in layers]
        self.is_local[-1] = False  # whatever the config says
        self.kv = self._kv_heads(local=True)
        self.global_kv = self._kv_heads(local=False)
        self.local_rotary = self.tables["local"] = Rotary(config, self.kv.head_dim, self.context, "sliding_attention")
        self.rotary = self.tables["rotary"] = Rotary(config, self.global_kv.head_dim, self.context)
        self.plain_norms = dataclasses.replace(self.norms, weighted=False)
        self.kv_sources = self._kv_sources()
        self.per_layer = self._per_layer()
        self.embedding_scale = self.hidden_size**0.5
        self.logit_cap = self.optional_positive("final_logit_softcapping")

    def _layer_changes(self, local: bool) -> Config:
        """Returns the settings in which the layers of one type differ from the config's own.

        The first checkpoints have keys for the global layers. transformers now writes a section for each layer.
        """
        config = self.config
        if "per_layer_config" not in config:
            changes = {"head_dim": config.count("global_head_dim", 512)}
            if config.flag("attention_k_eq_v", False) and "num_global_key_value_heads" in config:
                changes["num_key_value_heads"] = config.count("num_global_key_value_heads")
            return Config({} if local else changes, config.origin)
        sections = config.section("per_layer_config")
        by_index = {key.lstrip("0") or "0": sections.section(key).values for key in sections.values}
        found = [by_index.get(str(index), {}) for index in range(self.num_layers) if self.is_local[index] == local]
        if any(one != found[0] or one.keys() - {"head_dim", "num_key_value_heads"} for one in found):
            raise ValueError(
                f"{sections.origin} may change only head_dim and num_key_value_heads, alike in all layers of one type"
            )
        return Config(found[0] if found else {}, sections.origin)

    def _kv_heads(self, local: bool) -> KVCacheSpec:
        changes = self._layer_changes(local)
        return self.kv_heads_of(Config(self.config.values | changes.values, self.config.origin))

    def _kv_sources(self) -> dict[int, int]:
        """Each of the last layers reads the last layer of its type that has keys and values."""
        first = self.num_layers - self.config.integer("num_kv_shared_layers", 0)
        last_of_type = {self.is_local[index]: index for index in range(first)}
        if last_of_type.keys() != {*self.is_local}:
            raise ValueError(f"num_kv_shared_layers in {self.config.origin} leaves a type of layer without any keys")
        return {index: last_of_type[self.is_local[index]] for index in range(first, self.num_layers)}

    def _per_layer(self) -> PerLayerSpec | None:
        config = self.config
        if not config.integer("hidden_size_per_layer_input", 0):
            return None
        if (vocab_size := config.count("vocab_size_per_layer_input", 262144)) < self.vocab_size:
            raise ValueError(f"vocab_size_per_layer_input in {config.origin} is less than vocab_size")
        return PerLayerSpec(
            vocab_size=vocab_size,
            hidden_size=self.hidden_size,
            num_layers=self.num_layers,
            width=config.count("hidden_size_per_layer_input"),
            activation=self.activation,
            norms=self.norms,
        )

    def mixer(self, index: int) -> MixerSpec:
        local = self.is_local[index]
        settings: dict[str, Any] = {
            "kv": self.kv if local else self.global_kv,
            "rotary": self.local_rotary if local else self.rotary,
            "window": self.optional_count("sliding_window") if local else None,
            "scale": 1.0,
            "qk_norm": self.norms,
            "whole_spans": local and self.config.text("use_bidirectional_attention", "") == "vision",
        }
        if index in self.kv_sources:
            return self.attention(SharedAttentionSpec, source=self.kv_sources[index], **settings)
        k_is_v = self.config.flag("attention_k_eq_v", False) and not local
        return self.attention(Gemma4AttentionSpec, v_norm=self.plain_norms, k_is_v=k_is_v, **settings)

    def feed_forward(self, index: int) -> FeedForwardSpec:
        config = self.config
        is_wide = config.flag("use_double_wide_mlp", False) and index in self.kv_sources
        dense = self.mlp(config.count("intermediate_size") * (2 if is_wide else 1))
        if not config.flag("enable_moe_block", False):
            return dense
        experts = self.experts("num_experts", "moe_intermediate_size", "top_k_experts")
        return Gemma4MoESpec(experts=experts, activation=self.activation, dense=dense, norms=self.norms)

    def assemble(self, loader: Loader, name: str, mixer: MixerSpec, mlp: FeedForwardSpec) -> Block:
        sandwich = load_sandwich(loader, name, mixer, mlp, self.hidden_size, pre=self.norms, post=self.norms)
        if isinstance(mlp, Gemma4MoESpec):
            sandwich = dataclasses.replace(sandwich, mlp_norm=self.plain_norms.load(loader, name, self.hidden_size))
        return sandwich

    def load_block(self, loader: Loader, index: int) -> Block:
        name = self.layer_name(loader.tensors, index)
        return Gemma4Block(
            index=index,
            sandwich=super().load_block(loader, index),
            per_layer=PerLayerBranch(loader, name, self.per_layer) if self.per_layer else None,
            scalar=loader.vector(f"{name}.layer_scalar", 1),
        )

    def end_names(self) -> list[str]:
        ends = per_layer_embedding.TABLE, per_layer_embedding.PROJECTION, per_layer_embedding.NORM
        return [*super().end_names(), *ends]

    def _is_spare(self, tensor: str) -> bool:
        """Published checkpoints keep weights for keys and values even in the layers that compute none."""
        return self.layer_of(tensor) in self.kv_sources and any(part in tensor for part in _KV_TENSORS)

    def held(self, stored: Sequence[TensorInfo]) -> list[TensorInfo]:
        return [tensor for tensor in super().held(stored) if not self._is_spare(tensor.name)]

    def ignores(self, tensor: str) -> bool:
        return super().ignores(tensor) or self._is_spare(tensor)

    def load_ends(self, loader: Loader) -> None:
        super().load_ends(loader)
        body = self.body(loader.tensors)
        self.per_layer_embedding = PerLayerEmbedding(loader, body, self.per_layer) if self.per_layer else None

    def start(self, batch: ForwardBatch) -> tuple[torch.Tensor, ForwardBatch]:
        x, batch = super().start(batch)
        if not self.per_layer_embedding:
            return x, batch
        tokens = batch.input_ids
        if batch.images:  # a slot has the per-layer embedding of padding
            padding = min(self.config.integer("pad_token_id", 0), self.vocab_size - 1)
            tokens = tokens.index_fill(0, batch.images.slot_rows.long(), padding)
        return x, self.per_layer_embedding(x, batch, tokens)


class Gemma4Unified(Gemma4):
    """12B, whose text model differs only in its defaults."""

    names = (
        "gemma4_unified",
        "gemma4_unified_text",
        "Gemma4UnifiedForCausalLM",
        "Gemma4UnifiedForConditionalGeneration",
    )

    defaults: ClassVar[dict[str, Any]] = Gemma4.defaults | {
        "use_bidirectional_attention": "vision",
        "max_position_embeddings": 262144,
        "sliding_window": 1024,
        "hidden_size_per_layer_input": 0,
    }
