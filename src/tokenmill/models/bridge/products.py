"""Puts our packed products in the place of a transformers model's."""

import itertools
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from ...layers import Linear, Loader

_ROUTERS = ("gate", "router")


class Projection(nn.Module):
    """An `nn.Linear` in float32. Until `pack`, it widens its stored matrix for each call, and keeps no copy."""

    def __init__(self, matrix: torch.Tensor, bias: torch.Tensor | None, transposed: bool = False) -> None:
        """`matrix` is [out_features, in_features], or the other way round if `transposed`."""
        super().__init__()
        self._matrix, self._transposed = matrix.data.T if transposed else matrix.data, transposed
        self.out_features, self.in_features = self._matrix.shape
        self.bias = None if bias is None else bias.data.to(torch.float32, copy=True)
        self.packed: Linear | None = None
        self.exposed = False

    @property
    def weight(self) -> torch.Tensor:
        """A model that asks for this does its own arithmetic with it, so it must stay in floats."""
        if self.packed:
            raise RuntimeError("the model asks for a matrix that it did not ask for before it was packed")
        if not self.exposed:
            self._matrix, self.exposed = self._matrix.to(torch.float32, copy=True), True
        return self._matrix.T if self._transposed else self._matrix

    def pack(self, loader: Loader, name: str, quant: str | None, streamed: float) -> None:
        self.packed = Linear(loader.pack(name, self._matrix.contiguous(), quant, streamed), self.bias)
        del self._matrix

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.packed(x) if self.packed else nn.functional.linear(x, self._matrix.float(), self.bias)


class Experts(nn.Module):
    """Stacked experts, as transformers' experts interface describes them, with a `Projection` for each matrix."""

    def __init__(self, stacked: Any) -> None:
        super().__init__()
        self.up = self._take(stacked, "gate_up_proj" if stacked.has_gate else "up_proj")
        self.down = self._take(stacked, "down_proj")
        self._stacked = stacked  # for its activation

    @staticmethod
    def _take(stacked: Any, name: str) -> nn.ModuleList:
        matrices = getattr(stacked, name)
        biases = getattr(stacked, f"{name}_bias") if stacked.has_bias else [None] * len(matrices)
        delattr(stacked, name)
        return nn.ModuleList(Projection(m, b, stacked.is_transposed) for m, b in zip(matrices, biases, strict=True))

    def forward(self, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor) -> Any:
        """[tokens, width], and [tokens, top k] twice."""
        activate = self._stacked._apply_gate if self._stacked.has_gate else self._stacked.act_fn
        total = torch.zeros_like(hidden_states)
        for expert in top_k_index.unique().tolist():
            tokens, choices = torch.where(top_k_index == expert)
            output = self.down[expert](activate(self.up[expert](hidden_states[tokens])))
            total.index_add_(0, tokens, output * top_k_weights[tokens, choices, None])
        return total


def _replacement(module: Any) -> nn.Module | None:
    """A subclass may compute something else, so it stays."""
    if type(module) in (nn.Linear, Conv1D):
        return Projection(module.weight, module.bias, transposed=type(module) is Conv1D)
    if hasattr(module, "has_gate") and hasattr(module, "is_transposed"):
        return None if getattr(module, "has_post_expert_norm", False) else Experts(module)
    return None


def take_over(model: nn.Module) -> None:
    """Swaps the products, and copies all else out of the files into float32."""
    for owner in list(model.modules()):
        for name, module in owner.named_children():
            if replacement := _replacement(module):
                setattr(owner, name, replacement)
    for tensor in itertools.chain(model.parameters(), model.buffers()):
        tensor.data = tensor.data.to(torch.float32 if tensor.is_floating_point() else tensor.dtype, copy=True)


def pack(model: Any, loader: Loader) -> list[str]:
    """Returns the names of the matrices that had to stay in float32, not counting embeddings and routers."""
    head, top_k = model.get_output_embeddings(), getattr(model.config.get_text_config(), "num_experts_per_tok", 1)
    experts = [module for module in model.modules() if isinstance(module, Experts)]
    shares = {one: top_k / len(module.up) for module in experts for one in (*module.up, *module.down)}
    unpacked = []
    for name, module in model.named_modules():
        routes, looked_up = name.endswith(_ROUTERS), isinstance(module, nn.Embedding)
        if isinstance(module, Projection) and not module.exposed:
            # As in our own families: an error in a router picks other experts, and one in the head is not damped.
            quant = None if routes else loader.quant and "q8_0" if module is head else loader.quant
            module.pack(loader, name, quant, shares.get(module, 1))
            continue
        floats = [module.weight] if isinstance(module, Projection) else list(module.parameters(recurse=False))
        loader.count(sum(x.nbytes for x in floats), streamed=not looked_up)
        if not (routes or looked_up) and any(x.ndim > 1 and min(x.shape[-2:]) >= 32 for x in floats):
            unpacked.append(name)
    return unpacked
