"""The tower and the resampler of ERNIE 4.5 VL."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch

from ...images.whole import ErnieProcessor
from ...layers import Loader
from ...layers.norm import LayerNorm
from ...layers.vision import Layer, Patches, Stages, patch_embedding, through
from .qwen import NAMES, FreeResolution


class ErnieVision(FreeResolution):
    names = ("ernie4_5_vl_moe", "ernie4_5_moe_vl")
    tower = ("vision_model",)
    defaults: ClassVar[dict[str, Any]] = FreeResolution.defaults | {
        "hidden_size": 1280,
        "intermediate_size": 5120,
        "hidden_act": "quick_gelu",
    }
    processor_class = ErnieProcessor
    block_names = NAMES
    usual_sections: ClassVar[list[int]] = [22, 22, 20]
    margin = 1  # the tokens that start and end an image also take the image's experts

    def rope_axes(self) -> Sequence[int]:
        """Its sections count the pairs of row, column and time. Those of row and column alternate."""
        rows, columns, times = self.sections()
        if rows != columns:
            raise ValueError(f"mrope_section in {self.text.config.origin} must start with two equal counts")
        return [1, 2] * rows + [0] * times

    def _load_stage(self, loader: Loader, name: str, inputs: int, outputs: int) -> Layer:
        first = loader.column_parallel(f"{name}.0", (outputs, inputs), bias=True)
        second = loader.column_parallel(f"{name}.2", (outputs, outputs), bias=True)
        norm = LayerNorm.load(loader, f"{name}.3", outputs, self.config.positive("rms_norm_eps", 1e-6))
        return lambda x: norm(second(first(x, activation="gelu")))

    def load_parts(self, loader: Loader, tower: str) -> None:
        shape = self.spec.hidden_size, 3 * self.patch_size**2
        self._embed = patch_embedding(loader, f"{tower}.patch_embed.proj", shape, bias=False)
        self._blocks = self.load_blocks(loader, f"{tower}.blocks")
        self._norm = self.spec.norm(loader, f"{tower}.ln")
        resampler = self.find(loader.tensors, ["resampler_model"], "mlp.weight")
        width = self.merge**2 * self.spec.hidden_size
        self._spatial = self._load_stage(loader, f"{resampler}.spatial_linear", width, width)
        self._temporal = self._load_stage(loader, f"{resampler}.temporal_linear", 2 * width, width)
        self._projection = loader.column_parallel(f"{resampler}.mlp", (self.text.hidden_size, width), bias=True)
        self._after_norm = self.text.load_norm(loader, f"{resampler}.after_norm")

    def _resample(self, x: torch.Tensor) -> torch.Tensor:
        """An image counts as two equal frames."""
        return self._after_norm(self._projection(self._temporal(self._spatial(x).repeat(1, 2))))

    def encode_tile(self, patches: Patches) -> Stages[torch.Tensor]:
        x = yield from self.by_rows(self._embed, patches.values)
        x = yield from through(self._blocks, x, self.rotation(patches))
        return (yield from self.by_rows(self._resample, self.packed(self._norm(x))))
