"""Gemma 4's tower, and the embedder of raw patches that the 12B model has in its place."""

from typing import Any, ClassVar

import torch

from ... import ops
from ...checkpoints import Config
from ...images.whole import Gemma4Processor
from ...layers import Loader, NormSpec, activation_of
from ...layers.loader import ALL, Part
from ...layers.norm import LayerNorm
from ...layers.paged import normed_heads
from ...layers.vision import Layer, Patches, Rotation, Stages, TowerNames, TowerSpec, VisionBlock, through
from .base import Vision


def _clipped_linear(loader: Loader, name: str, shape: tuple[int, int], rows: slice | torch.Tensor = ALL) -> Layer:
    """Loads a linear layer. The small models clamp its inputs and its outputs to stored bounds."""
    linear = loader.merged_column_parallel(shape[1], [Part(f"{name}.linear", shape[0], rows)], bias=False)
    if f"{name}.input_min" not in loader.tensors:
        return linear
    before, after = (
        [loader.tensors.read(f"{name}.{side}_{end}", (1,)).item() for end in ("min", "max")]
        for side in ("input", "output")
    )
    return lambda x: linear(x.clamp(*before)).clamp_(*after)


class Gemma4VisionBlock(VisionBlock):
    """It has a norm on each side of both branches, and one of each head."""

    scale = 1.0

    def __init__(self, loader: Loader, name: str, spec: TowerSpec) -> None:
        self.spec = spec
        width = spec.hidden_size
        inner = spec.num_heads * spec.head_dim
        norms = NormSpec(eps=spec.eps)
        stages = "input", "post_attention", "pre_feedforward", "post_feedforward"
        self._sandwich = [norms.load(loader, f"{name}.{stage}_layernorm", width) for stage in stages]
        # Each half of a head has a RoPE of its own. With the middle quarters exchanged, that is one RoPE on two axes.
        order = torch.arange(inner).view(-1, 2, 2, spec.head_dim // 4).transpose(1, 2).flatten()
        attention = f"{name}.self_attn"
        self._heads = [
            _clipped_linear(loader, f"{attention}.{part}_proj", (inner, width), ALL if part == "v" else order)
            for part in "qkv"
        ]
        weights = (loader.vector(f"{attention}.{part}_norm.weight", spec.head_dim) for part in "qk")
        self._qk_norms = [ops.Norm(weight[order[: spec.head_dim]], eps=spec.eps) for weight in weights]
        self._v_norm = ops.Norm(torch.ones(spec.head_dim, device=loader.device), eps=spec.eps)
        self._mix = _clipped_linear(loader, f"{attention}.o_proj", (width, inner))
        shape = spec.intermediate_size, width
        self._gate, self._up = (_clipped_linear(loader, f"{name}.mlp.{part}_proj", shape) for part in ("gate", "up"))
        self._down = _clipped_linear(loader, f"{name}.mlp.down_proj", shape[::-1])

    def project(self, x: torch.Tensor, rows: slice, rotation: Rotation | None) -> torch.Tensor:
        assert rotation
        normed = self._sandwich[0](x)
        q, k, v = (linear(normed).view(len(x), self.spec.num_heads, -1) for linear in self._heads)
        for part, norm in zip((q, k), self._qk_norms, strict=True):
            rotation.apply(part, rows, norm)
        return torch.stack([q, k, normed_heads(v, self._v_norm)], 1)

    def finish(self, x: torch.Tensor, attended: torch.Tensor) -> torch.Tensor:
        _, after_attention, before_mlp, after_mlp = self._sandwich
        x = after_attention.added_to(x, self._mix(attended))
        normed = before_mlp(x)
        hidden = ops.activate(self._gate(normed), self.spec.activation, times=self._up(normed))
        return after_mlp.added_to(x, self._down(hidden))


class _Gemma4(Vision):
    defaults: ClassVar[dict[str, Any]] = {"patch_size": 16, "pooling_kernel_size": 3, "rms_norm_eps": 1e-6}

    def configure(self, settings: Config) -> None:
        self.processor = processor = Gemma4Processor(settings, self.patch_size * self.side("pooling_kernel_size"))
        if self.text.config.text("use_bidirectional_attention", "") == "vision":
            self.longest_span = processor.most_slots

    def load_projector(self, loader: Loader, width: int) -> Layer:
        name = self.find(loader.tensors, ["embed_vision.embedding_projection"], "weight")
        norm = NormSpec(eps=self.config.positive("rms_norm_eps"), weighted=False).load(loader, name, width)
        projection = loader.column_parallel(name, (self.text.hidden_size, width))
        return lambda x: projection(norm(x))

    def pixel_by_pixel(self, patches: Patches) -> torch.Tensor:
        """Returns the patches with their channels last."""
        return patches.values.view(len(patches.values), 3, -1).mT.flatten(1)

    def positions(self, table: torch.Tensor, patches: Patches) -> torch.Tensor:
        """Adds up the rows of `table` [2, positions, width] for each patch's column and row."""
        if max(int(patches.rows[-1]), int(patches.columns[-1])) >= table.shape[1]:
            raise ValueError("the image has more patches on a side than the tower has positions")
        return table[0, patches.columns] + table[1, patches.rows]


class Gemma4Vision(_Gemma4):
    names = ("gemma4",)
    tower = ("vision_tower",)
    probe = "patch_embedder.input_proj.weight"
    defaults: ClassVar[dict[str, Any]] = _Gemma4.defaults | {
        "hidden_size": 768,
        "intermediate_size": 3072,
        "num_hidden_layers": 16,
        "num_attention_heads": 12,
        "head_dim": 64,
        "hidden_activation": "gelu_pytorch_tanh",
        "position_embedding_size": 10240,
    }

    def configure(self, settings: Config) -> None:
        super().configure(settings)
        config = self.config
        self.merge = config.count("pooling_kernel_size")
        self.spec = self.tower_spec(
            TowerNames(),
            head_dim=config.count("head_dim"),
            activation=activation_of(config, "hidden_activation"),
            eps=config.positive("rms_norm_eps"),
        )
        self._frequencies = self.spec.frequencies(self.rope_base(100))

    def load_parts(self, loader: Loader, tower: str) -> None:
        width = self.spec.hidden_size
        self._embed = loader.column_parallel(f"{tower}.patch_embedder.input_proj", (width, 3 * self.patch_size**2))
        shape = 2, self.config.count("position_embedding_size"), width
        self._by_position = loader.floats(f"{tower}.patch_embedder.position_embedding_table", shape)
        self._blocks = self.load_blocks(loader, f"{tower}.encoder.layers", Gemma4VisionBlock)
        standardizes = self.config.flag("standardize", False)
        self._standard = [loader.vector(f"{tower}.std_{name}", width) for name in ("bias", "scale") if standardizes]
        self._projector = self.load_projector(loader, width)

    def encode_tile(self, patches: Patches) -> Stages[torch.Tensor]:
        x = self._embed(2 * self.pixel_by_pixel(patches) - 1, residual=self.positions(self._by_position, patches))
        rotation = Rotation.axial([patches.columns, patches.rows], self._frequencies, self.device)
        x = yield from through(self._blocks, x, rotation)
        x = self.pooled(x) * self.spec.hidden_size**0.5
        if self._standard:
            x = (x - self._standard[0]) * self._standard[1]
        return (yield from self.by_rows(self._projector, x))


class Gemma4UnifiedVision(_Gemma4):
    """It has no blocks, and takes a whole square as one patch."""

    names = ("gemma4_unified",)
    tower = ("vision_embedder",)
    probe = "pos_embedding"

    def configure(self, settings: Config) -> None:
        super().configure(settings)
        self.patch_size *= self.config.count("pooling_kernel_size")

    def load_parts(self, loader: Loader, tower: str) -> None:
        inputs = 3 * self.patch_size**2
        width = self.config.count("mm_embed_dim", 3840)
        sizes = {"patch_ln1": inputs, "patch_ln2": width, "pos_norm": width}
        self._norms = [LayerNorm.load(loader, f"{tower}.{name}", size, 1e-5) for name, size in sizes.items()]
        self._embed = loader.column_parallel(f"{tower}.patch_dense", (width, inputs), bias=True)
        shape = self.config.count("mm_posemb_size", 1120), 2, width
        self._by_position = loader.floats(f"{tower}.pos_embedding", shape).transpose(0, 1)
        self._projector = self.load_projector(loader, width)

    def encode_tile(self, patches: Patches) -> Stages[torch.Tensor]:
        first, second, third = self._norms
        x = second(self._embed(first(self.pixel_by_pixel(patches)))) + self.positions(self._by_position, patches)
        yield
        return self._projector(third(x)).float()
