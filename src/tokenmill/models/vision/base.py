"""The base of every family's vision tower and projector, which turn tiles into rows of the text model's width."""

import abc
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
import torch

from ...checkpoints import Config, Tensors
from ...images import ImageProcessor
from ...layers import Loader, activation_of
from ...layers.vision import Layer, Patches, Stages, TowerNames, TowerSpec, VisionBlock, in_stages
from ..decoder import Decoder

_SIDE = 16_384  # the most pixels across a tile or a patch


class Vision(abc.ABC):
    """Making one checks its config and the image processor's `settings`, and reads no tensor."""

    names: ClassVar[tuple[str, ...]]  # the `model_type` of the whole checkpoint
    defaults: ClassVar[dict[str, Any]] = {}  # for keys that its vision_config lacks
    tower: ClassVar[tuple[str, ...]]  # what the names of the tower's tensors may start with, after any `model.`
    probe: ClassVar[str]  # the rest of one of those names

    processor: ImageProcessor
    spec: TowerSpec
    merge = 1  # a square of so many patches each way becomes one slot
    depth = 1  # rows for each slot
    margin = 0  # as in `SequenceImages`
    longest_span = 0  # in slots, if no step may end inside one

    def __init__(self, config: Config, settings: Config, text: Decoder) -> None:
        self.outer = config
        self.config = config.section("vision_config").with_defaults(self.defaults)
        self.text = text
        self.patch_size = self.side("patch_size")
        self.configure(settings)

    # What families change.

    @abc.abstractmethod
    def configure(self, settings: Config) -> None:
        """Sets `spec` and `processor`."""

    def rope_axes(self) -> Sequence[int]:
        """Returns the text model's `Rotary.axes`, if its positions have three."""
        return ()

    @abc.abstractmethod
    def load_parts(self, loader: Loader, tower: str) -> None: ...

    @abc.abstractmethod
    def encode_tile(self, patches: Patches) -> Stages[torch.Tensor]:
        """Returns float32 [slots, depth * the text's hidden_size]."""

    # What they build with.

    def side(self, key: str) -> int:
        if (pixels := self.config.count(key)) > _SIDE:
            raise ValueError(f"{key} in {self.config.origin} must be at most {_SIDE}")
        return pixels

    def tower_spec(
        self, names: TowerNames, layers: str = "num_hidden_layers", heads: str = "num_attention_heads", **changes: Any
    ) -> TowerSpec:
        """Describes the blocks. `layers` and `heads` are keys in the config, and `changes` other fields."""
        config = self.config
        width = config.count("hidden_size")
        if width % config.count(heads):
            raise ValueError(f"hidden_size in {config.origin} is no multiple of {heads}")
        usual: dict[str, Any] = {"head_dim": width // config.count(heads), "activation": activation_of(config)}
        return TowerSpec(
            hidden_size=width,
            num_layers=config.count(layers),
            num_heads=config.count(heads),
            intermediate_size=config.count("intermediate_size"),
            names=names,
            **usual | changes,
        )

    def rope_base(self, usual: float = 1e4) -> float:
        if self.spec.head_dim % 4:
            raise ValueError(f"the heads in {self.config.origin} cannot be rotated on two axes")
        return self.config.section("rope_parameters").positive("rope_theta", self.config.positive("rope_theta", usual))

    def squares_across(self) -> int:
        """Returns the slots along one side of a tile, for a tower whose tiles have a fixed size."""
        patches = self.side("image_size") // self.patch_size
        if not patches or patches % self.merge:
            raise ValueError(f"{self.config.origin} has {patches} patches across, which is no multiple of {self.merge}")
        return patches // self.merge

    @staticmethod
    def find(tensors: Tensors, prefixes: Sequence[str], rest: str) -> str:
        """Returns the prefix, perhaps after `model.`, under which the tensor `rest` is stored."""
        spellings = [root + prefix for prefix in prefixes for root in ("", "model.")]
        return next((prefix for prefix in spellings if f"{prefix}.{rest}" in tensors), spellings[0])

    def load_blocks(self, loader: Loader, prefix: str, kind: type[VisionBlock] = VisionBlock) -> list[VisionBlock]:
        blocks = [kind(loader, f"{prefix}.{index}", self.spec) for index in range(self.spec.num_layers)]
        if unused := [name for name in loader.tensors.unread() if name.startswith(f"{prefix}.")]:
            raise ValueError(f"{self.config.origin} does not match its weights: it has no place for {unused[0]}")
        return blocks

    def by_rows(self, layer: Layer, x: torch.Tensor) -> Stages[torch.Tensor]:
        """Computes a `layer` that takes each row of `x` alone."""
        return in_stages(layer, x, max(self.spec.stage_rows(0) * self.spec.hidden_size // x.shape[1], 1))

    def packed(self, x: torch.Tensor) -> torch.Tensor:
        """Joins the patches of each square into one row."""
        return x.reshape(-1, self.merge**2 * x.shape[1])

    def pooled(self, x: torch.Tensor) -> torch.Tensor:
        """Averages the patches of each square."""
        return x.view(-1, self.merge**2, x.shape[1]).mean(1)

    # Loading and running.

    def load(self, loader: Loader) -> None:
        self.device = loader.device
        self.load_parts(loader, self.find(loader.tensors, self.tower, self.probe))
        self.weight_bytes = loader.weight_bytes

    def encode(self, tiles: Sequence[np.ndarray]) -> Stages[torch.Tensor]:
        """Returns an image's rows, float32 [depth, slots, the text's hidden_size] on the CPU."""
        rows = []
        for tile in tiles:
            patches = Patches.of(self.processor.normalized(tile), self.patch_size, self.merge, self.device)
            rows.append((yield from self.encode_tile(patches)).cpu())
        return torch.cat(rows).view(-1, self.depth, self.text.hidden_size).transpose(0, 1)
