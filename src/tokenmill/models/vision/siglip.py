"""The SigLIP tower, with the projectors of SmolVLM (Idefics3) and of Gemma 3."""

import abc
import math
from typing import Any, ClassVar

import torch

from ... import ops
from ...checkpoints import Config
from ...images.tiled import Idefics3Processor
from ...images.whole import Gemma3Processor
from ...layers import Loader, NormSpec
from ...layers.vision import Patches, Stages, TowerNames, patch_embedding, through
from .base import Vision


class Siglip(Vision):
    probe = "embeddings.patch_embedding.weight"
    defaults: ClassVar[dict[str, Any]] = {
        "hidden_size": 768,
        "intermediate_size": 3072,
        "num_hidden_layers": 12,
        "num_attention_heads": 12,
        "image_size": 224,
        "patch_size": 16,
        "hidden_act": "gelu_pytorch_tanh",
    }

    def configure(self, settings: Config) -> None:
        self.spec = self.tower_spec(TowerNames(), eps=self.config.positive("layer_norm_eps", 1e-6))
        self.image_size = self.side("image_size")
        self.across = self.image_size // self.patch_size

    def load_parts(self, loader: Loader, tower: str) -> None:
        width = self.spec.hidden_size
        shape = width, 3, self.patch_size, self.patch_size
        self._embed = patch_embedding(loader, f"{tower}.embeddings.patch_embedding", shape, bias=True)
        self._by_position = loader.floats(f"{tower}.embeddings.position_embedding.weight", (self.across**2, width))
        self._blocks = self.load_blocks(loader, f"{tower}.encoder.layers")
        self._norm = self.spec.norm(loader, f"{tower}.post_layernorm")

    @abc.abstractmethod
    def project(self, x: torch.Tensor) -> Stages[torch.Tensor]: ...

    def encode_tile(self, patches: Patches) -> Stages[torch.Tensor]:
        places = (patches.rows * self.across + patches.columns).to(self.device)
        x = self._embed(patches.values, residual=ops.gather(self._by_position, places))
        x = yield from through(self._blocks, x)
        return (yield from self.project(self._norm(x)))


class Idefics3Vision(Siglip):
    names = ("idefics3", "smolvlm")
    tower = ("vision_model",)
    defaults: ClassVar[dict[str, Any]] = Siglip.defaults | {
        "hidden_size": 1152,
        "num_attention_heads": 16,
        "patch_size": 32,
    }

    def configure(self, settings: Config) -> None:
        super().configure(settings)
        self.merge = self.outer.count("scale_factor", 2)
        self.processor = Idefics3Processor(settings, self.image_size, self.squares_across() ** 2)

    def load_parts(self, loader: Loader, tower: str) -> None:
        super().load_parts(loader, tower)
        connector = self.find(loader.tensors, ["connector.modality_projection.proj"], "weight")
        shape = self.text.hidden_size, self.merge**2 * self.spec.hidden_size
        self._projection = loader.column_parallel(connector, shape)

    def project(self, x: torch.Tensor) -> Stages[torch.Tensor]:
        return self.by_rows(self._projection, self.packed(x))


class Gemma3Vision(Siglip):
    names = ("gemma3",)
    tower = ("vision_tower", "vision_tower.vision_model")

    def configure(self, settings: Config) -> None:
        super().configure(settings)
        self.longest_span = slots = self.outer.count("mm_tokens_per_image", 256)
        self.merge = max(self.across // math.isqrt(slots), 1)
        if self.squares_across() ** 2 != slots:
            raise ValueError(f"mm_tokens_per_image in {self.outer.origin} does not divide the tower's patches")
        self.processor = Gemma3Processor(settings, self.image_size, slots)

    def load_parts(self, loader: Loader, tower: str) -> None:
        super().load_parts(loader, tower)
        width = self.spec.hidden_size
        projector = self.find(loader.tensors, ["multi_modal_projector"], "mm_input_projection_weight")
        self._soft_norm = NormSpec(eps=self.spec.eps, offset=1).load(loader, f"{projector}.mm_soft_emb_norm", width)
        inputs_first = loader.tensors.read(f"{projector}.mm_input_projection_weight", (width, self.text.hidden_size))
        self._projection = loader.linear([projector], inputs_first.T.contiguous(), None, None)

    def project(self, x: torch.Tensor) -> Stages[torch.Tensor]:
        return self.by_rows(self._projection, self._soft_norm(self.pooled(x)))
