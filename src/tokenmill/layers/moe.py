"""A mixture of experts (MoE): a router, the experts that it picks, and perhaps a shared expert for every token."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from .. import ops
from ..checkpoints import Tensors
from .block import FeedForward
from .expert_dispatch import DispatchedExperts
from .expert_parallel import ExpertParallelExperts
from .experts import ExpertSizes, TensorParallelExperts
from .linear import Linear
from .loader import Loader
from .mlp import MLPSpec


def load_experts(
    loader: Loader, prefix: str, sizes: ExpertSizes, activation: str
) -> ExpertParallelExperts | TensorParallelExperts:
    """Loads this rank's part of the experts `prefix`.experts. They take routing weights from any router."""
    if parallelism := loader.expert_parallelism:
        kind = DispatchedExperts if parallelism.dispatcher else ExpertParallelExperts
        return kind(loader, prefix, sizes, activation, parallelism)
    return TensorParallelExperts(loader, prefix, sizes, activation)


@dataclass(frozen=True, kw_only=True)
class MoESpec:
    experts: ExpertSizes
    activation: str
    routing: Mapping[str, Any] = field(default_factory=dict)  # options of `ops.route`
    names: tuple[str, ...] = ("mlp",)  # that checkpoints give the layer
    routers: tuple[str, ...] = ("gate",)  # and its router
    ranking_biases: tuple[str, ...] = ()  # and the tensor in the layer that corrects its ranking, if it has one
    bias_lead: tuple[int, ...] = ()  # dimensions of 1 that this is stored with
    shared: MLPSpec | None = None

    @property
    def divisible(self) -> tuple[int, str]:
        return self.experts.intermediate_size, "channels in an expert"

    def load(self, loader: Loader, block: str) -> FeedForward:
        return MoE(loader, block, self)


class MoE:
    """A family that combines the parts in another way subclasses it, and writes its own `__call__`."""

    input_format = None  # the router takes floats: a small error there picks another expert

    def __init__(self, loader: Loader, block: str, spec: MoESpec) -> None:
        self.spec = spec
        tensors = loader.tensors
        places = [(f"{block}.{n}", f"{block}.{n}.{router}.weight") for n in spec.names for router in spec.routers]
        prefix, router = next((place for place in places if place[1] in tensors), places[0])
        self.prefix = prefix
        self.router = Linear(loader.pack(router, self.router_weight(tensors, prefix, router), None))
        self.bias = None
        if names := [f"{prefix}.{name}" for name in spec.ranking_biases]:
            name = next((name for name in names if name in tensors), names[0])
            self.bias = loader.floats(name, (*spec.bias_lead, spec.experts.count)).flatten()
        self.shared = spec.shared.load(loader, prefix) if spec.shared else None
        self.experts = load_experts(loader, prefix, spec.experts, spec.activation)

    def router_weight(self, tensors: Tensors, prefix: str, name: str) -> torch.Tensor:
        """Reads the router `name` of the layer `prefix`, as [experts, hidden_size]."""
        return tensors.read(name, (self.spec.experts.count, self.spec.experts.hidden_size))

    def route(self, logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns the routing weights and the chosen experts, both [tokens, top_k], for the router's `logits`."""
        return ops.route(logits, self.spec.experts.top_k, bias=self.bias, **self.spec.routing)

    def __call__(self, x: torch.Tensor, residual: torch.Tensor | None) -> torch.Tensor:
        weights, chosen = self.route(self.router(x))
        if self.shared:
            residual = self.shared(x, residual)
        return self.experts(x, weights, chosen, residual)
