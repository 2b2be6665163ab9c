"""The text model of ERNIE 4.5 VL. Its sparse layers have one set of experts for text, and another for images."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch

from .. import ops
from ..cache import ForwardBatch, LayerCache
from ..checkpoints import Config, Tensors
from ..layers import Block, FeedForwardSpec, Loader, MixerSpec, MoE, MoESpec, PreNormBlock
from .ernie import ErnieMoE

_IMAGE_SIZE = "image_moe_intermediate_size"
_PAIRS = "moe_num_experts", "moe_intermediate_size", "moe_layer_start_index", "moe_layer_end_index"


class ExpertSetSpec(MoESpec):
    def load(self, loader: Loader, block: str) -> "ExpertSet":
        return ExpertSet(loader, block, self)


class ExpertSet(MoE):
    """One of the two sets. Each has a router with its inputs first, and a row in their common ranking bias."""

    def __init__(self, loader: Loader, block: str, spec: MoESpec) -> None:
        super().__init__(loader, block, spec)
        assert self.bias is not None
        self.bias = self.bias[spec.experts.first : spec.experts.first + spec.experts.count]

    def router_weight(self, tensors: Tensors, prefix: str, name: str) -> torch.Tensor:
        sizes = self.spec.experts
        return tensors.read(f"{name}_1" if sizes.first else name, (sizes.hidden_size, sizes.count)).T.contiguous()


@dataclass(frozen=True)
class ErnieVLBlock(PreNormBlock):
    image_mlp: MoE

    def __call__(
        self, x: torch.Tensor, batch: ForwardBatch, cache: LayerCache, rows: torch.Tensor | None = None
    ) -> torch.Tensor:
        """A step with images wants all rows."""
        if batch.images is None:
            return super().__call__(x, batch, cache, rows)
        x = self.mix(x, batch, cache)
        for kind, mlp in enumerate([self.mlp, self.image_mlp]):
            if len(own := (batch.images.is_image == kind).nonzero()[:, 0]):
                part = ops.gather(x, own)
                ops.set_rows(x, mlp(self.mlp_norm(part), part), own)
        return x


class ErnieVL(ErnieMoE):
    names = (
        "ernie4_5_vl_moe",
        "ernie4_5_moe_vl",
        "Ernie4_5_VLMoeForConditionalGeneration",
        "Ernie4_5_VL_MoeForConditionalGeneration",
    )
    towers = ("vision_model.", "resampler_model.")

    defaults: ClassVar[dict[str, Any]] = ErnieMoE.defaults | {"moe_k": 6, "moe_num_experts": 64}

    def text_config(self, config: Config) -> Config:
        """Settings may be pairs, for text and for images. Only the experts' sizes may differ between the two."""
        text = super().text_config(config).with_defaults({"moe_intermediate_size": [1536, 512]})
        pairs = {key: listed for key in _PAIRS if (listed := text.items(key, int))}
        if len({*pairs.get("moe_num_experts", ())}) > 1:
            raise ValueError(f"moe_num_experts in {text.origin} must be the same for text and for images")
        changes = {key: listed[0] for key, listed in pairs.items()}
        return Config(text.values | changes | {_IMAGE_SIZE: pairs.get("moe_intermediate_size", [0])[-1]}, text.origin)

    def is_sparse(self, index: int) -> bool:
        usually = "sparse" if super().is_sparse(index) else "dense"
        return bool(self.of_layer("mlp_layer_types", str, index, usually) == "sparse")

    def feed_forward(self, index: int) -> FeedForwardSpec:
        spec = super().feed_forward(index)
        return replace(ExpertSetSpec(**vars(spec)), bias_lead=(2,)) if isinstance(spec, MoESpec) else spec

    def assemble(self, loader: Loader, name: str, mixer: MixerSpec, mlp: FeedForwardSpec) -> Block:
        block = super().assemble(loader, name, mixer, mlp)
        if not isinstance(mlp, ExpertSetSpec):
            return block
        sizes = replace(mlp.experts, first=mlp.experts.count, intermediate_size=self.config.count(_IMAGE_SIZE))
        image_mlp = replace(mlp, experts=sizes, shared=None).load(loader, name)
        image_mlp.shared = vars(block)["mlp"].shared
        return ErnieVLBlock(**vars(block), image_mlp=image_mlp)

    def mtp_layout(self) -> None:
        return None
