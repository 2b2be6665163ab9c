"""The tower and the adapter of Llama 4."""

from typing import Any, ClassVar

import torch

from ...checkpoints import Config
from ...images.tiled import Llama4Processor
from ...layers import Loader
from ...layers.vision import Patches, Rotation, Stages, TowerNames, patch_embedding, through
from .base import Vision

_NAMES = TowerNames(norms=("input_layernorm", "post_attention_layernorm"), out="self_attn.o_proj")


class Llama4Vision(Vision):
    names = ("llama4",)
    tower = ("vision_model",)
    probe = "class_embedding"
    defaults: ClassVar[dict[str, Any]] = {
        "hidden_size": 768,
        "intermediate_size": 5632,
        "num_hidden_layers": 34,
        "num_attention_heads": 16,
        "image_size": 448,
        "patch_size": 14,
    }

    def configure(self, settings: Config) -> None:
        self.spec = self.tower_spec(_NAMES, eps=1e-5, activation="gelu")
        self.merge = max(round(1 / self.config.positive("pixel_shuffle_ratio", 0.5)), 1)
        self._across = self.squares_across() * self.merge
        self.processor = Llama4Processor(settings, self.side("image_size"), self.squares_across() ** 2)
        self._frequencies = self.spec.frequencies(self.rope_base())

    def load_parts(self, loader: Loader, tower: str) -> None:
        width = self.spec.hidden_size
        shape = width, 3 * self.patch_size**2
        self._embed = patch_embedding(loader, f"{tower}.patch_embedding.linear", shape, bias=False)
        self._by_position = loader.floats(f"{tower}.positional_embedding_vlm", (self._across**2 + 1, width))
        self._class_row = loader.vector(f"{tower}.class_embedding", width) + self._by_position[-1:]
        self._norms = [self.spec.norm(loader, f"{tower}.layernorm_{when}") for when in ("pre", "post")]
        self._blocks = self.load_blocks(loader, f"{tower}.model.layers")
        inner, outer = (self.config.count(f"projector_{end}_dim", 4096) for end in ("input", "output"))
        self._first = loader.column_parallel(f"{tower}.vision_adapter.mlp.fc1", (inner, self.merge**2 * width))
        self._second = loader.column_parallel(f"{tower}.vision_adapter.mlp.fc2", (outer, inner))
        projector = self.find(loader.tensors, ["multi_modal_projector.linear_1"], "weight")
        self._projection = loader.column_parallel(projector, (self.text.hidden_size, outer))

    def _adapt(self, x: torch.Tensor) -> torch.Tensor:
        return self._projection(self._second(self._first(x, activation="gelu"), activation="gelu"))

    def encode_tile(self, patches: Patches) -> Stages[torch.Tensor]:
        """The class row comes last, and is the only one at position 0."""
        x = self._embed(patches.values, residual=self._by_position[patches.rows * self._across + patches.columns])
        axes = [torch.nn.functional.pad(axis + 1, (0, 1)) for axis in (patches.columns, patches.rows)]
        rotation = Rotation.axial(axes, self._frequencies, self.device, interleaved=True)
        x = yield from through(self._blocks, self._norms[0](torch.cat([x, self._class_row])), rotation)
        return (yield from self.by_rows(self._adapt, self.packed(self._norms[1](x[:-1]))))
