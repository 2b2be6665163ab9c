"""The Pixtral tower, with the projector of Ministral 3 and of Mistral Small 3.1 to 4."""

from typing import Any, ClassVar

import torch

from ... import ops
from ...checkpoints import Config
from ...images.whole import PixtralProcessor
from ...layers import Loader, NormSpec, activation_of
from ...layers.vision import Patches, Rotation, Stages, TowerNames, patch_embedding, through
from .base import Vision

_NAMES = TowerNames(
    norms=("attention_norm", "ffn_norm"),
    qkv=("attention.q_proj", "attention.k_proj", "attention.v_proj"),
    out="attention.o_proj",
    mlp="feed_forward",
    projections=("gate_proj", "up_proj", "down_proj"),
)


class Mistral3Vision(Vision):
    names = ("mistral3",)
    tower = ("vision_tower",)
    probe = "patch_conv.weight"
    defaults: ClassVar[dict[str, Any]] = {
        "hidden_size": 1024,
        "intermediate_size": 4096,
        "num_hidden_layers": 24,
        "num_attention_heads": 16,
        "patch_size": 16,
        "hidden_act": "gelu",
    }

    def configure(self, settings: Config) -> None:
        outer = self.outer.with_defaults({"projector_hidden_act": "gelu"})
        if outer.values.get("vision_feature_layer", -1) != -1:
            raise ValueError(f"a vision_feature_layer other than -1 in {outer.origin} is not supported")
        self.spec = self.tower_spec(_NAMES, eps=1e-5, rms_norm=True, bias=False)
        self.merge = outer.count("spatial_merge_size", 2)
        self.processor = PixtralProcessor(settings, self.patch_size * self.merge)
        self._activation = activation_of(outer, "projector_hidden_act")
        # Rows and columns take turns among the frequencies of a whole head.
        frequencies, _ = ops.rope_frequencies(self.spec.head_dim, self.rope_base())
        self._frequencies = frequencies.view(-1, 2).T.flatten()

    def load_parts(self, loader: Loader, tower: str) -> None:
        width = self.spec.hidden_size
        text_width = self.text.hidden_size
        shape = width, 3, self.patch_size, self.patch_size
        self._embed = patch_embedding(loader, f"{tower}.patch_conv", shape, bias=False)
        self._first_norm = self.spec.norm(loader, f"{tower}.ln_pre")
        self._blocks = self.load_blocks(loader, f"{tower}.transformer.layers")
        projector = self.find(loader.tensors, ["multi_modal_projector"], "norm.weight")
        bias = self.outer.flag("multimodal_projector_bias", False)
        self._norm = NormSpec(eps=self.text.norms.eps).load(loader, f"{projector}.norm", width)
        self._merger = loader.column_parallel(f"{projector}.patch_merger.merging_layer", (width, self.merge**2 * width))
        self._first = loader.column_parallel(f"{projector}.linear_1", (text_width, width), bias)
        self._second = loader.column_parallel(f"{projector}.linear_2", (text_width, text_width), bias)

    def _project(self, x: torch.Tensor) -> torch.Tensor:
        """The merger takes a square channel by channel, and not patch by patch."""
        by_channel = x.view(len(x), self.merge**2, -1).mT.flatten(1)
        return self._second(self._first(self._merger(by_channel), activation=self._activation))

    def encode_tile(self, patches: Patches) -> Stages[torch.Tensor]:
        x = yield from self.by_rows(lambda values: self._first_norm(self._embed(values)), patches.values)
        rotation = Rotation.axial([patches.rows, patches.columns], self._frequencies, self.device)
        x = yield from through(self._blocks, x, rotation)
        return (yield from self.by_rows(self._project, self.packed(self._norm(x))))
