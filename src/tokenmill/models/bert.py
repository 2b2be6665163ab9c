"""BERT, RoBERTa and XLM-RoBERTa: encoders, which embed a text or score a pair of texts."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import torch

from .. import ops
from ..cache import CacheSpec, ForwardBatch, LayerCache, NoCacheSpec
from ..checkpoints import Config, TensorInfo, Tensors
from ..layers import Loader, MLPSpec, Part, activation_of
from ..layers.encoder_attention import EncoderAttention
from ..layers.mlp import MLP
from ..layers.norm import LayerNorm
from ..layers.pooler import HeadLayer
from ..layers.vocabulary import load_embedding

_ROOTS = {"bert": "bert.", "roberta": "roberta.", "xlm-roberta": "roberta.", "camembert": "roberta."}
_OWN = re.compile(r"((ro)?berta?\.)?(embeddings|encoder)\.")
_SPARE = re.compile(r"((ro)?berta?\.)?(pooler\.|cls\.|lm_head\.|embeddings\.(position|token_type)_ids$)")


def is_encoder(config: Config) -> bool:
    return config.text("model_type", "") in _ROOTS and not config.flag("is_decoder", False)


class _Block(NamedTuple):
    """Normalises after each residual add (post-LN)."""

    attention: EncoderAttention
    attention_norm: LayerNorm
    mlp: MLP
    mlp_norm: LayerNorm

    def __call__(self, x: torch.Tensor, starts: torch.Tensor) -> torch.Tensor:
        x = self.attention_norm(self.attention(x, starts, x))
        return self.mlp_norm(self.mlp(x, x))


class Bert:
    """A `Model` that has no head. It keeps no cache, so a step must hold the whole of each of its sequences."""

    recordable = False

    def __init__(self, config: Config) -> None:
        config.choice("position_embedding_type", ["absolute"], "absolute")
        self._root = _ROOTS[config.text("model_type")]
        self.vocab_size = config.count("vocab_size")
        self.hidden_size = config.count("hidden_size")
        self._num_layers = config.count("num_hidden_layers")
        self._num_heads = config.count("num_attention_heads")
        if self.hidden_size % self._num_heads:
            raise ValueError(f"hidden_size in {config.origin} is no multiple of num_attention_heads")
        self._intermediate_size = config.count("intermediate_size")
        self._activation = activation_of(config.with_defaults({"hidden_act": "gelu"}))
        self._eps = config.positive("layer_norm_eps", 1e-12)
        self.token_types = config.count("type_vocab_size", 2)
        self._is_roberta = self._root == "roberta."
        self._first_position = config.integer("pad_token_id", 1) + 1 if self._is_roberta else 0
        self._positions = config.integer("max_position_embeddings", 512, self._first_position + 1)
        self.context = self.max_context = self._positions - self._first_position

    def held(self, stored: Sequence[TensorInfo]) -> list[TensorInfo]:
        return [tensor for tensor in stored if self.owns(tensor.name)]

    def owns(self, tensor: str) -> bool:
        return bool(_OWN.match(tensor))

    def ignores(self, tensor: str) -> bool:
        return bool(_SPARE.match(tensor))

    def _root_in(self, tensors: Tensors) -> str:
        return self._root if f"{self._root}embeddings.word_embeddings.weight" in tensors else ""

    def _load_block(self, loader: Loader, layers: str, index: int) -> _Block:
        width = self.hidden_size
        name = f"{layers}.{index}"
        parts = [Part(f"{name}.attention.self.{part}", width) for part in ("query", "key", "value")]
        mlp = MLPSpec(
            hidden_size=width,
            intermediate_size=self._intermediate_size,
            activation=self._activation,
            bias=True,
            name=str(index),
            projections=(None, "intermediate.dense", "output.dense"),
        )
        return _Block(
            attention=EncoderAttention(
                loader.merged_column_parallel(width, parts, True),
                loader.column_parallel(f"{name}.attention.output.dense", (width, width), True),
                self._num_heads,
            ),
            attention_norm=LayerNorm.load(loader, f"{name}.attention.output.LayerNorm", width, self._eps),
            mlp=mlp.load(loader, layers),
            mlp_norm=LayerNorm.load(loader, f"{name}.output.LayerNorm", width, self._eps),
        )

    def load(self, loader: Loader) -> None:
        loader.rotates = True  # a few channels of each norm's output are huge, and would set their groups' scales
        root = self._root_in(loader.tensors)
        width = self.hidden_size
        self._words = load_embedding(loader, f"{root}embeddings.word_embeddings.weight", (self.vocab_size, width))
        positions = loader.floats(f"{root}embeddings.position_embeddings.weight", (self._positions, width))
        self._by_position = positions[self._first_position :]
        self._by_type = loader.floats(f"{root}embeddings.token_type_embeddings.weight", (self.token_types, width))
        self._norm = LayerNorm.load(loader, f"{root}embeddings.LayerNorm", width, self._eps)
        self._blocks = [self._load_block(loader, f"{root}encoder.layer", index) for index in range(self._num_layers)]

    def classifier(self, tensors: Tensors, activation: str | None) -> list[HeadLayer]:
        """Reads the layers that score the first token's hidden state."""
        width = self.hidden_size
        in_bert = f"{self._root_in(tensors)}pooler.dense", "classifier"
        dense, out = ("classifier.dense", "classifier.out_proj") if self._is_roberta else in_bert
        return [
            HeadLayer.read(tensors, dense, (width, width), True, "tanh"),
            HeadLayer.read(tensors, out, (1, width), True, activation),
        ]

    def set_context(self, length: int) -> None:
        """Does nothing, since the positions are learned."""

    def prepare(self, length: int) -> None:
        """Does nothing, for the same reason."""

    def cache_specs(self) -> list[CacheSpec]:
        return [NoCacheSpec()] * self._num_layers

    def hidden(self, batch: ForwardBatch, caches: Sequence[LayerCache]) -> torch.Tensor:
        x = ops.embedding(batch.input_ids, self._words, dtype=torch.float32)
        ops.add(x, ops.gather(self._by_type, batch.token_types), out=x)
        x = self._norm(ops.add(x, ops.gather(self._by_position, batch.positions), out=x))
        for block in self._blocks:
            x = block(x, batch.query_starts)
        return ops.gather(x, batch.output_rows)

    def logits(self, hidden: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
        raise ValueError("an encoder has no head, so it predicts no tokens")
