"""The base of every family: a decoder-only model's embedding, stack of blocks, final norm and head."""

import abc
import dataclasses
import functools
import re
from collections.abc import Sequence
from typing import Any, ClassVar

import torch

from .. import ops
from ..cache import CacheSpec, ForwardBatch, KVCacheSpec, LayerCache, PagedCacheSpec, RecurrentCacheSpec, StateSlots
from ..checkpoints import Config, TensorInfo, Tensors
from ..layers import (
    AttentionSpec,
    Block,
    ExpertSizes,
    FeedForwardSpec,
    Loader,
    MixerSpec,
    MLPSpec,
    NormSpec,
    PositionTable,
    PreNormBlock,
    RMSNorm,
    Rotary,
    activation_of,
    load_vocabulary,
)
from ..layers.block import FeedForwardBlock, MixerBlock
from ..layers.embedding import look_up
from ..layers.lora import Adapters
from ..layers.pooler import HeadLayer
from ..layers.recurrent import RecurrentMixer
from ..layers.vocabulary import load_embedding
from .mtp import MTPLayout

# Each body has its head under this prefix. Multimodal checkpoints keep their text model in several ways.
_ROOTS = {
    "model": "",
    "backbone": "",
    "language_model.model": "language_model.",
    "language_model.backbone": "language_model.",
    "model.language_model": "",
    "language_model": "",
    "model.text_model": "",
}
# Any of those, Paddle's, or that of the families that follow GPT-2.
_ANY_ROOT = r"(model\.|ernie\.|transformer\.)?(language_model\.|text_model\.)?(model\.|backbone\.)?"


class Decoder(abc.ABC):
    """A family defines `mixer` and `feed_forward`. Making a model checks the whole config, and reads no tensor."""

    names: ClassVar[tuple[str, ...]]  # that config.json has for it, in `architectures` or else in `model_type`
    # Names of multimodal wrappers that may hold one of several families, which `text_config.model_type` tells apart.
    wrappers: ClassVar[tuple[str, ...]] = ()
    # What the tensors of a wrapper's other parts start with, after any `model.`.
    towers: ClassVar[tuple[str, ...]] = ("vision_tower.", "vision_model.", "multi_modal_projector.", "connector.")
    recordable = True
    has_head = True  # if not, `hidden` gives the normalised states, for a pooler
    adapters: Adapters | None = None
    defaults: ClassVar[dict[str, Any]] = {}  # for keys that config.json lacks
    activation_key = "hidden_act"
    eps_key = "rms_norm_eps"
    roots: ClassVar[dict[str, str]] = _ROOTS
    embedding_name = "embed_tokens"
    layers_name = "layers"
    head_name = "lm_head"
    final_norm_name = "norm"
    mixer_norm_name = "input_layernorm"
    mlp_norm_name = "post_attention_layernorm"
    norm_offset = 0.0
    interleaved = False
    embedding_scale = 1.0
    logit_scale = 1.0
    logit_cap: float | None = None  # a soft cap: scaled logits z become cap * tanh(z / cap)

    def __init__(self, config: Config) -> None:
        outer = config
        self.config = config = self.text_config(outer).with_defaults(self.defaults)
        self.vocab_size = config.count("vocab_size")
        self.context = config.count("max_position_embeddings", 2048)
        self.hidden_size = config.count("hidden_size")
        self.num_layers = config.count("num_hidden_layers")
        self.num_heads = config.count("num_attention_heads")
        self.activation = activation_of(config, self.activation_key)
        self.norms = NormSpec(eps=config.positive(self.eps_key, 1e-6), offset=self.norm_offset)
        self.tied = outer.flag("tie_word_embeddings", config.flag("tie_word_embeddings", False))
        self.tables: dict[str, PositionTable] = {}
        self.kv_sources: dict[int, int] = {}  # for each layer that reads the keys and values of another, that one
        self.configure()
        self.context, self.max_context = self.rotary.contexts if self.has_rope else (self.context, self.context)
        self.specs = [(self.mixer(index), self.feed_forward(index)) for index in range(self.num_layers)]

    # What families change.

    def text_config(self, config: Config) -> Config:
        """Returns the language model's settings, before anything else is read. A wrapper has them in a section."""
        return config.section("text_config") if "text_config" in config else config

    @property
    def has_rope(self) -> bool:
        """Whether any layer has RoPE. If none has, the model has no `rotary`."""
        return True

    def configure(self) -> None:
        """Reads the settings that all layers share."""
        config = self.config
        self.kv = self.kv_heads_of(config)
        if self.has_rope:
            self.rotary = Rotary(config, self.kv.head_dim, self.context, interleaved=self.interleaved)
            self.tables["rotary"] = self.rotary

    @abc.abstractmethod
    def mixer(self, index: int) -> MixerSpec | None:
        """Describes the attention of layer `index`, or what stands in its place, if the layer has either."""

    @abc.abstractmethod
    def feed_forward(self, index: int) -> FeedForwardSpec | None:
        """Describes the MLP or the mixture of experts of layer `index`, if the layer has either."""

    def assemble(self, loader: Loader, name: str, mixer: MixerSpec, mlp: FeedForwardSpec) -> Block:
        """Loads the block whose tensors start with `name`. A family with a block of its own overrides this."""
        return PreNormBlock(
            mixer_norm=self.load_norm(loader, f"{name}.{self.mixer_norm_name}"),
            mlp_norm=self.load_norm(loader, f"{name}.{self.mlp_norm_name}"),
            mixer=mixer.load(loader, name),
            mlp=mlp.load(loader, name),
        )

    def mtp_layout(self) -> MTPLayout | None:
        """Says where the checkpoint keeps its head for multi-token prediction, if the family has one."""
        return None

    # What they build with.

    @property
    def mlp_bias(self) -> bool:
        return self.config.flag("mlp_bias", False)

    def kv_heads_of(self, config: Config) -> KVCacheSpec:
        """Reads the number of KV heads and their size."""
        num_kv_heads = config.count("num_key_value_heads", self.num_heads)
        if self.num_heads % num_kv_heads:
            raise ValueError(f"num_attention_heads in {config.origin} is no multiple of num_key_value_heads")
        head_dim = config.count("head_dim", self.hidden_size // self.num_heads)
        return KVCacheSpec(num_kv_heads=num_kv_heads, head_dim=head_dim)

    def attention(self, kind: type[AttentionSpec] = AttentionSpec, **changes: Any) -> AttentionSpec:
        """Describes attention with the config's heads, biases and RoPE. `changes` are other fields of `kind`."""
        bias = self.config.flag("attention_bias", False)
        rotary = self.rotary if self.has_rope else None
        usual: dict[str, Any] = {"kv": self.kv, "rotary": rotary, "qkv_bias": bias, "out_bias": bias}
        return kind(hidden_size=self.hidden_size, num_heads=self.num_heads, **usual | changes)

    def mlp(self, intermediate_size: int | None = None, **changes: Any) -> MLPSpec:
        """Describes a gated MLP, by default of the config's `intermediate_size`."""
        return MLPSpec(
            hidden_size=self.hidden_size,
            intermediate_size=intermediate_size or self.config.count("intermediate_size"),
            activation=self.activation,
            **changes,
        )

    def experts(self, count: str, intermediate_size: str, top_k: str = "num_experts_per_tok") -> ExpertSizes:
        """Reads the sizes of a layer's experts. The arguments are their keys in the config."""
        config = self.config
        if config.count(top_k) > config.count(count):
            raise ValueError(f"{top_k} in {config.origin} is more than {count}")
        return ExpertSizes(
            count=config.count(count),
            top_k=config.count(top_k),
            hidden_size=self.hidden_size,
            intermediate_size=config.count(intermediate_size),
        )

    def optional_count(self, key: str) -> int | None:
        return self.config.count(key) if key in self.config else None

    def optional_positive(self, key: str) -> float | None:
        return self.config.positive(key) if key in self.config else None

    def of_layer(self, key: str, kind: type, index: int, otherwise: Any) -> Any:
        """Returns this layer's entry in the config's list `key`. Without that list, `otherwise`."""
        listed = self.config.by_layer(key, kind)
        if listed and len(listed) < self.num_layers:
            raise ValueError(f"{key} in {self.config.origin} must have an entry for each of {self.num_layers} layers")
        return listed[index] if listed else otherwise

    def is_of_type(self, index: int, kind: str, otherwise: bool) -> bool:
        """Whether `layer_types` has this `kind` and not full attention here. Without that list, `otherwise`."""
        types = self.config.by_layer("layer_types", str)
        if types and (len(types) != self.num_layers or not {*types} <= {kind, "full_attention"}):
            raise ValueError(f"layer_types in {self.config.origin} must be {kind} or full_attention for each layer")
        return bool(types[index] == kind) if types else otherwise

    def load_norm(self, loader: Loader, name: str) -> RMSNorm:
        """Loads a norm of the residual stream."""
        return self.norms.load(loader, name, self.hidden_size)

    # Loading.

    @functools.cached_property
    def _own(self) -> re.Pattern[str]:
        """Matches the names of the language model's tensors."""
        ends = "|".join(map(re.escape, self.end_names()))
        return re.compile(rf"{_ANY_ROOT}({re.escape(self.layers_name)}\.(?P<layer>\d{{1,9}})|{ends})\.")

    def end_names(self) -> list[str]:
        """Returns the names of the modules outside the layers."""
        return [self.embedding_name, self.final_norm_name, self.head_name]

    def body(self, tensors: Tensors) -> str:
        """Returns what the names of the embedding and the layers start with."""
        found = (body for body in self.roots if f"{body}.{self.final_norm_name}.weight" in tensors)
        return next(found, next(iter(self.roots)))

    def layer_name(self, tensors: Tensors, index: int) -> str:
        """Returns what the names of a layer's tensors start with."""
        return f"{self.body(tensors)}.{self.layers_name}.{index}"

    def layer_of(self, tensor: str) -> int | None:
        """Returns the index of the layer that a stored tensor belongs to, if there is one."""
        found = self._own.match(tensor)
        return int(found["layer"]) if found and found["layer"] else None

    def held(self, stored: Sequence[TensorInfo]) -> list[TensorInfo]:
        own = [
            tensor
            for tensor in stored
            if self.owns(tensor.name) and (self.layer_of(tensor.name) or 0) < self.num_layers
        ]
        held_once = self.tied and any(f"{self.embedding_name}." in tensor.name for tensor in own)
        return [tensor for tensor in own if not (held_once and f"{self.head_name}." in tensor.name)]

    def load_ends(self, loader: Loader) -> None:
        """Loads all but the blocks: the embedding, the final norm and the head."""
        body = self.body(loader.tensors)
        self._shard = loader.shard
        self.norm = self.load_norm(loader, f"{body}.{self.final_norm_name}")
        names = f"{body}.{self.embedding_name}.weight", f"{self.roots[body]}{self.head_name}.weight"
        shape = self.vocab_size, self.hidden_size
        if self.has_head:
            self.embedding, self.head = load_vocabulary(loader, *names, shape, self.tied)
        else:
            self.embedding = load_embedding(loader, names[0], shape)
        self._embedding_scale = torch.full((1, 1), self.embedding_scale, device=loader.device)
        self._logit_cap = torch.full((1, 1), self.logit_cap or 1.0, device=loader.device)
        for table in self.tables.values():
            table.device = loader.device
        # Heads for multi-token prediction may be stored as further layers.
        has_mtp_head = f"{body}.layers.{self.num_layers}.eh_proj.weight" in loader.tensors
        mtp_heads = max(self.config.integer("num_nextn_predict_layers", 0), has_mtp_head)
        self._mtp_layers = range(self.num_layers, self.num_layers + mtp_heads)

    def load_block(self, loader: Loader, index: int) -> Block:
        return self.load_layer(loader, self.layer_name(loader.tensors, index), *self.specs[index])

    def load_layer(self, loader: Loader, name: str, mixer: MixerSpec | None, mlp: FeedForwardSpec | None) -> Block:
        """Loads the layer whose tensors start with `name`. It has a mixer, an MLP or both."""
        if mixer is not None and mlp is not None:
            return self.assemble(loader, name, mixer, mlp)
        if mixer is not None:
            norm = self.load_norm(loader, f"{name}.{self.mixer_norm_name}")
            return MixerBlock(mixer_norm=norm, mixer=mixer.load(loader, name))
        assert mlp is not None
        norm = self.load_norm(loader, f"{name}.{self.mlp_norm_name}")
        return FeedForwardBlock(mlp_norm=norm, mlp=mlp.load(loader, name))

    def load(self, loader: Loader) -> None:
        self.adapters = loader.adapters
        self.load_ends(loader)
        self.blocks = [self.load_block(loader, index) for index in range(self.num_layers)]
        writers = (isinstance(spec, PagedCacheSpec | RecurrentCacheSpec) for spec in self.cache_specs())
        self._writing_layers = max((count for count, writes in enumerate(writers, 1) if writes), default=1)

    def set_context(self, length: int) -> None:
        for table in self.tables.values():
            table.resize(length)

    def owns(self, tensor: str) -> bool:
        return bool(self._own.match(tensor))

    def ignores(self, tensor: str) -> bool:
        if not self.has_head and tensor.endswith(f"{self.head_name}.weight"):
            return True
        return tensor.removeprefix("model.").startswith(self.towers) or self.layer_of(tensor) in self._mtp_layers

    # Running.

    def cache_specs(self) -> list[CacheSpec]:
        return [block.cache_spec for block in self.blocks]

    def prepare(self, length: int) -> None:
        for table in self.tables.values():
            table.reach(length)

    def embed(self, tokens: torch.Tensor) -> torch.Tensor:
        """Returns the start of the residual stream, float32 [tokens, hidden_size]."""
        x = look_up(tokens, self.embedding, self.vocab_size, self._shard)
        if self.embedding_scale != 1:
            ops.mul(x, self._embedding_scale, out=x)
        return x

    def start(self, batch: ForwardBatch) -> tuple[torch.Tensor, ForwardBatch]:
        """Returns what the first block takes. A family may add inputs of its own to the batch, for every block."""
        x = self.embed(batch.input_ids)
        if images := batch.images:
            ops.set_rows(x, images.embeddings[0], images.slot_rows)
            if self.rotary.axes:
                batch = dataclasses.replace(batch, rotation=self.rotary.rotation(images.positions))
        return x, batch

    def hidden(self, batch: ForwardBatch, caches: Sequence[LayerCache]) -> torch.Tensor:
        x, batch = self.start(batch)
        # In the middle of a prompt only the caches are wanted, and the layers at the end may write none.
        blocks = self.blocks if len(batch.output_rows) else self.blocks[: self._writing_layers]
        if self.adapters:
            self.adapters.select(batch.adapters)
        # The last block needs only the wanted rows, but adapters and images are given for all of them.
        images = batch.images
        gathering = None if self.adapters or images else blocks[-1]
        for depth, (block, cache) in enumerate(zip(blocks, caches, strict=False), 1):
            x = block(x, batch, cache, batch.output_rows if block is gathering else None)
            if images and depth < len(images.embeddings):  # a deep stack
                ops.set_rows(x, ops.add(ops.gather(x, images.slot_rows), images.embeddings[depth]), images.slot_rows)
        x = x if gathering else ops.gather(x, batch.output_rows)
        return x if self.has_head else self.norm(x)

    def classifier(self, tensors: Tensors, activation: str | None) -> list[HeadLayer]:
        """Reads the layer that scores the last token's hidden state, in a model without a head."""
        return [HeadLayer.read(tensors, "score", (1, self.hidden_size), False, activation)]

    def accept(self, batch: ForwardBatch, caches: Sequence[LayerCache]) -> None:
        """Takes the state of every recurrent layer through the batch's rows of its journal."""
        for block, cache in zip(self.blocks, caches, strict=True):
            if isinstance(cache, StateSlots):
                assert isinstance(block, MixerBlock)
                assert isinstance(block.mixer, RecurrentMixer)
                block.mixer.accept(batch, cache)

    def logits(self, hidden: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
        normed = self.norm.to_format(hidden, self.head.input_format)
        self.head(normed, scale=self.logit_scale / (self.logit_cap or 1), out=out)
        if self.logit_cap:
            ops.activate(out, "tanh", times=self._logit_cap.expand(len(out), 1), out=out)
        return out
