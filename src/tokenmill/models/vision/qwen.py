"""The towers of Qwen2.5-VL, Qwen3-VL and Qwen3.5, which take an image at its own resolution."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import torch

from ...checkpoints import Config
from ...images.whole import SmartResize
from ...layers import Loader
from ...layers.vision import Layer, Patches, Rotation, Stages, TowerNames, in_windows, patch_embedding, whole_tile
from ...ops.internal import axis_of_each_pair
from .base import Vision

NAMES = TowerNames(norms=("norm1", "norm2"), qkv=("attn.qkv",), out="attn.proj")


class FreeResolution(Vision):
    """A tower with RoPE by row and column, before a text model with M-RoPE."""

    probe = "patch_embed.proj.weight"
    tower: ClassVar[tuple[str, ...]] = ("visual",)
    defaults: ClassVar[dict[str, Any]] = {"depth": 32, "num_heads": 16, "patch_size": 14, "spatial_merge_size": 2}
    processor_class = SmartResize
    block_names: ClassVar[TowerNames]
    usual_sections: ClassVar[list[int]]
    interleaves_sections = False
    rms_norm = False

    def configure(self, settings: Config) -> None:
        self.spec = self.tower_spec(self.block_names, layers="depth", heads="num_heads", rms_norm=self.rms_norm)
        self.merge = self.side("spatial_merge_size")
        self.processor = self.processor_class(settings, self.patch_size * self.merge)
        self._frequencies = self.spec.frequencies(self.rope_base())

    def sections(self) -> list[int]:
        rotary = self.text.rotary
        sections = rotary.settings.items("mrope_section", int) or self.usual_sections
        if len(sections) != 3 or min(sections) < 0 or sum(sections) != rotary.pairs:
            raise ValueError(
                f"mrope_section in {rotary.settings.origin} must be three counts with the sum {rotary.pairs}"
            )
        return sections

    def rope_axes(self) -> Sequence[int]:
        return axis_of_each_pair(self.sections(), self.text.rotary.pairs, self.interleaves_sections)

    def rotation(self, patches: Patches) -> Rotation:
        return Rotation.axial([patches.rows, patches.columns], self._frequencies, self.device)

    def load_embedding(self, loader: Loader, tower: str, bias: bool) -> Layer:
        frames = self.config.count("temporal_patch_size", 2)
        shape = self.spec.hidden_size, 3, frames, self.patch_size, self.patch_size
        return patch_embedding(loader, f"{tower}.patch_embed.proj", shape, bias)

    def load_merger(self, loader: Loader, norm: str, first: str, second: str, *, packs_first: bool = False) -> Layer:
        """Loads a projector of packed rows. Its norm takes each patch, unless it `packs_first`."""
        packed = self.merge**2 * self.spec.hidden_size
        width = packed if packs_first else self.spec.hidden_size
        normalize = self.spec.norm(loader, norm, width)
        up = loader.column_parallel(first, (packed, packed), bias=True)
        down = loader.column_parallel(second, (self.text.hidden_size, packed), bias=True)
        return lambda x: down(up(normalize(x.view(-1, width)).view(-1, packed), activation="gelu"))


class Qwen25Vision(FreeResolution):
    names = ("qwen2_5_vl",)
    defaults: ClassVar[dict[str, Any]] = FreeResolution.defaults | {
        "intermediate_size": 3420,
        "window_size": 112,
        "fullatt_block_indexes": [7, 15, 23, 31],
    }
    block_names = NAMES._replace(projections=("gate_proj", "up_proj", "down_proj"))
    usual_sections: ClassVar[list[int]] = [16, 24, 24]
    rms_norm = True

    def configure(self, settings: Config) -> None:
        super().configure(settings)
        self._unwindowed = self.config.by_layer("fullatt_block_indexes", int)
        self._window = max(self.config.count("window_size") // (self.patch_size * self.merge), 1) * self.merge

    def load_parts(self, loader: Loader, tower: str) -> None:
        self._embed = self.load_embedding(loader, tower, bias=False)
        self._blocks = self.load_blocks(loader, f"{tower}.blocks")
        self._merger = self.load_merger(loader, *(f"{tower}.merger.{name}" for name in ("ln_q", "mlp.0", "mlp.2")))

    def encode_tile(self, patches: Patches) -> Stages[torch.Tensor]:
        """Sorts the patches by window, which keeps each square together, and undoes that at the end."""
        windows = patches.rows // self._window * len(patches.rows) + patches.columns // self._window
        windows, order = windows.sort(stable=True)
        patches = Patches(*(part[order] for part in patches))
        local = in_windows(self.spec, windows.unique_consecutive(return_counts=True)[1].tolist(), self.device)
        whole = whole_tile(self.spec, len(order), self.device)
        rotation = self.rotation(patches)
        x = yield from self.by_rows(self._embed, patches.values)
        for index, block in enumerate(self._blocks):
            x = yield from block(x, whole if index in self._unwindowed else local, rotation)
        return (yield from self.by_rows(self._merger, self.packed(x[order.argsort()])))


class Qwen3Vision(FreeResolution):
    """With a deep stack, some blocks' outputs are also added to the slots after the first layers of the text model."""

    names: ClassVar[tuple[str, ...]] = ("qwen3_vl", "qwen3_vl_moe")
    defaults: ClassVar[dict[str, Any]] = FreeResolution.defaults | {
        "depth": 27,
        "hidden_size": 1152,
        "intermediate_size": 4304,
        "hidden_act": "gelu_pytorch_tanh",
        "patch_size": 16,
        "num_position_embeddings": 2304,
        "deepstack_visual_indexes": [8, 16, 24],
    }
    block_names = NAMES._replace(projections=(None, "linear_fc1", "linear_fc2"))
    usual_sections: ClassVar[list[int]] = [24, 20, 20]
    interleaves_sections = True

    def deep_stack(self) -> list[int]:
        return self.config.by_layer("deepstack_visual_indexes", int)

    def configure(self, settings: Config) -> None:
        super().configure(settings)
        self._tapped = self.deep_stack()
        if sorted({*self._tapped} & {*range(self.spec.num_layers)}) != self._tapped:
            raise ValueError(f"deepstack_visual_indexes in {self.config.origin} must be blocks of the tower, in order")
        self.depth = 1 + len(self._tapped)

    def load_parts(self, loader: Loader, tower: str) -> None:
        def merger(name: str, packs_first: bool) -> Layer:
            parts = (f"{tower}.{name}.{part}" for part in ("norm", "linear_fc1", "linear_fc2"))
            return self.load_merger(loader, *parts, packs_first=packs_first)

        self._embed = self.load_embedding(loader, tower, bias=True)
        side = math.isqrt(self.config.count("num_position_embeddings"))
        table = loader.floats(f"{tower}.pos_embed.weight", (side * side, self.spec.hidden_size))
        self._by_position = table.view(1, side, side, -1).movedim(3, 1)
        self._blocks = self.load_blocks(loader, f"{tower}.blocks")
        self._merger = merger("merger", False)
        self._deep = {block: merger(f"deepstack_merger_list.{j}", True) for j, block in enumerate(self._tapped)}

    def _positions(self, patches: Patches) -> torch.Tensor:
        """Stretches the learned square of positions over the image's patches."""
        grid = int(patches.rows[-1]) + 1, int(patches.columns[-1]) + 1
        stretched = torch.nn.functional.interpolate(self._by_position, grid, mode="bilinear", align_corners=True)
        return stretched[0].movedim(0, 2)[patches.rows, patches.columns]

    def encode_tile(self, patches: Patches) -> Stages[torch.Tensor]:
        x = yield from self.by_rows(self._embed, patches.values)
        x += self._positions(patches)
        scopes = whole_tile(self.spec, len(x), self.device)
        rotation = self.rotation(patches)
        deeper = []
        for index, block in enumerate(self._blocks):
            x = yield from block(x, scopes, rotation)
            if index in self._deep:
                deeper.append((yield from self.by_rows(self._deep[index], self.packed(x))))
        return torch.cat([(yield from self.by_rows(self._merger, self.packed(x))), *deeper], 1)


class Qwen35Vision(Qwen3Vision):
    names = ("qwen3_5", "qwen3_5_moe")
    usual_sections: ClassVar[list[int]] = [11, 11, 10]

    def deep_stack(self) -> list[int]:
        return []
