"""Llama 1 to 3, and models of the same shape such as SmolLM2 and TinyLlama."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from .. import ops
from ..cache import FullKV, KVPages
from ..checkpoints import Config
from ..formats import BatchPlan
from ..layers import Attention, GatedMLP, Loader, RMSNorm, Rotary, load_vocabulary
from ..layers.mlp import activation_of


class Block(NamedTuple):
    attention_norm: RMSNorm
    attention: Attention
    mlp_norm: RMSNorm
    mlp: GatedMLP


class Llama:
    def __init__(self, config: Config) -> None:
        self.config = config
        self.vocabulary, self.context = config.count("vocab_size"), config.count("max_position_embeddings", 2048)
        self.width, self.heads = config.count("hidden_size"), config.count("num_attention_heads")
        self.kv = FullKV(
            config.count("num_key_value_heads", self.heads), config.count("head_dim", self.width // self.heads)
        )
        if self.heads % self.kv.heads:
            raise ValueError(f"num_attention_heads in {config.origin} is no multiple of num_key_value_heads")
        self.activation = activation_of(config)
        self.rotary = Rotary(config, self.kv.size, self.context)

    def load(self, loader: Loader) -> None:
        config, width = self.config, self.width

        def norm(name: str) -> RMSNorm:
            return RMSNorm(loader.vector(f"{name}.weight", width), config.positive("rms_norm_eps", 1e-6))

        def block(name: str) -> Block:
            return Block(
                norm(f"{name}.input_layernorm"),
                Attention(
                    loader,
                    f"{name}.self_attn",
                    width,
                    self.heads,
                    self.kv,
                    self.rotary,
                    config.flag("attention_bias", False),
                ),
                norm(f"{name}.post_attention_layernorm"),
                GatedMLP(
                    loader,
                    f"{name}.mlp",
                    width,
                    config.count("intermediate_size"),
                    self.activation,
                    config.flag("mlp_bias", False),
                ),
            )

        self.blocks = [block(f"model.layers.{index}") for index in range(config.count("num_hidden_layers"))]
        self.norm = norm("model.norm")
        names, tied = ("model.embed_tokens.weight", "lm_head.weight"), config.flag("tie_word_embeddings", False)
        self.embedding, self.head = load_vocabulary(loader, *names, (self.vocabulary, width), tied)

    def states(self) -> list[FullKV]:
        return [block.attention.state for block in self.blocks]

    def prepare(self, length: int) -> None:
        self.rotary.reach(length)

    def hidden(self, plan: BatchPlan, caches: Sequence[KVPages]) -> torch.Tensor:
        x = ops.embedding(plan.tokens, self.embedding, dtype=torch.float32)
        for block, cache in zip(self.blocks, caches, strict=True):
            x = block.attention(block.attention_norm(x, block.attention.qkv), plan, cache, residual=x)
            if block is self.blocks[-1]:
                x = ops.embedding(plan.output_rows, x)  # nothing reads the other rows any more
            x = block.mlp(block.mlp_norm(x, block.mlp.up), residual=x)
        return x

    def logits(self, hidden: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
        return self.head(self.norm(hidden, self.head), out=out)
