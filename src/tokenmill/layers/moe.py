"""A mixture of experts: a router, the experts that it picks, and perhaps one that every token passes."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from .. import ops
from .block import added
from .experts import Experts, ExpertSizes
from .linear import Linear, one_on
from .loader import Loader
from .mlp import MLPSpec
from .spread import SpreadExperts


@dataclass(frozen=True)
class MoESpec:
    experts: ExpertSizes
    activation: str
    routing: Mapping[str, Any] = field(default_factory=dict)  # options of `ops.route`
    names: tuple[str, ...] = ("mlp",)  # that checkpoints give the layer
    routers: tuple[str, ...] = ("gate",)  # and its router
    ranking_biases: tuple[str, ...] = ()  # and the bias that corrects its ranking, if it has one
    bias_lead: tuple[int, ...] = ()  # dimensions of 1 that this is stored with
    shared: MLPSpec | None = None
    shared_gate: str | None = None  # a projection to one number, whose sigmoid multiplies the shared expert
    weigh_inputs: bool = False  # routing weights multiply what goes into an expert, and not what comes out

    @property
    def divisible(self) -> tuple[int, str]:
        return self.experts.intermediate_size, "channels in an expert"

    def load(self, loader: Loader, block: str) -> "MoE":
        places = [
            (f"{block}.{name}", f"{block}.{name}.{router}.weight") for name in self.names for router in self.routers
        ]
        return MoE(loader, *next((place for place in places if place[1] in loader.tensors), places[0]), self)


class MoE:
    group = None  # the router takes floats: a small error there picks another expert

    def __init__(self, loader: Loader, prefix: str, router: str, spec: MoESpec) -> None:
        self._spec = spec
        tensors = loader.tensors
        hidden_size = spec.experts.hidden_size
        rows = [tensors.read(router, (spec.experts.count, hidden_size))]
        if spec.shared_gate:
            rows.append(tensors.read(f"{prefix}.{spec.shared_gate}.weight", (1, hidden_size)))
        self.router = Linear(loader.pack(router, torch.cat(rows), None))
        self.bias = None
        if names := [f"{prefix}.{name}.e_score_correction_bias" for name in spec.ranking_biases]:
            name = next((name for name in names if name in tensors), names[0])
            self.bias = loader.floats(name, (*spec.bias_lead, spec.experts.count)).flatten()
        self.shared = spec.shared and spec.shared.load(loader, prefix)
        routed = loader, prefix, spec.experts, spec.activation
        self.experts = SpreadExperts(*routed, loader.spread) if loader.spread else Experts(*routed)

    def __call__(self, x: torch.Tensor, residual: torch.Tensor | None) -> torch.Tensor:
        spec = self._spec
        logits = self.router(x)
        count = spec.experts.count
        weights, chosen = ops.route(logits[:, :count], spec.experts.top_k, bias=self.bias, **spec.routing)
        if self.shared and spec.shared_gate:
            share = ops.activate(logits[:, count:], "sigmoid")
            residual = added(ops.activate(self.shared(x, None), None, times=share), residual)
        elif self.shared:
            residual = self.shared(x, residual)
        if not spec.weigh_inputs:
            return self.experts(x, weights, chosen, residual)
        ones = one_on(x.device).expand(len(x), 1)
        for weight, choice in zip(weights.split(1, 1), chosen.split(1, 1), strict=True):
            residual = self.experts(ops.activate(x, None, times=weight), ones, choice, residual)
        assert residual is not None
        return residual
