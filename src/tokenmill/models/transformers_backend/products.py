"""Replaces a transformers model's linear layers and experts with our packed matmuls."""

import functools
import itertools
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from ...layers import Linear, Loader
from ...layers.quant_mix import head_quant, projection_quant

_ROUTERS = ("gate", "router")

Reader: TypeAlias = Callable[..., torch.Tensor]  # gives a stored tensor or, given an index, one matrix of a stack


class Projection(nn.Module):
    """An `nn.Linear` in float32. Until `pack`, it reads and widens its matrix for each call, and keeps no copy."""

    def __init__(
        self, matrix: torch.Tensor, reader: Reader | None, bias: torch.Tensor | None, transposed: bool = False
    ) -> None:
        """`matrix` is [out_features, in_features], or the other way round if `transposed`.

        With a `reader`, it is only a placeholder for what that gives.
        """
        super().__init__()
        self._read = reader or matrix.data.detach
        self._transposed = transposed
        self.out_features, self.in_features = matrix.shape[::-1] if transposed else matrix.shape
        self.bias = None if bias is None else bias.data.to(torch.float32, copy=True)
        self.packed: Linear | None = None
        self.exposed = False

    def _matrix(self) -> torch.Tensor:
        return self._read().T if self._transposed else self._read()

    @property
    def weight(self) -> torch.Tensor:
        """A model that asks for this does its own arithmetic with it, so it must stay in floats."""
        if self.packed:
            raise RuntimeError("the model asks for a matrix that it did not ask for before it was packed")
        if not self.exposed:
            self._read = self._read().to(torch.float32, copy=True).detach
            self.exposed = True
        return self._read()

    def pack(self, loader: Loader, name: str, quant: str | None, streamed: float) -> None:
        self.packed = Linear(loader.pack(name, self._matrix().contiguous(), quant, streamed), self.bias)
        del self._read

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.packed(x) if self.packed else nn.functional.linear(x, self._matrix().float(), self.bias)


class Experts(nn.Module):
    """Stacked experts, as transformers' experts interface describes them, with a `Projection` for each matrix."""

    def __init__(self, stacked: Any, readers: Mapping[int, Reader]) -> None:
        super().__init__()
        self.up, self.down = (self._take(stacked, name, readers) for name in _matrix_names(stacked))
        self._stacked = stacked  # for its activation

    @staticmethod
    def _take(stacked: Any, name: str, readers: Mapping[int, Reader]) -> nn.ModuleList:
        matrices = getattr(stacked, name)
        biases = getattr(stacked, f"{name}_bias") if stacked.has_bias else [None] * len(matrices)
        reader = readers.get(matrices.data_ptr())
        delattr(stacked, name)
        return nn.ModuleList(
            Projection(matrix, reader and functools.partial(reader, index), bias, stacked.is_transposed)
            for index, (matrix, bias) in enumerate(zip(matrices, biases, strict=True))
        )

    def forward(self, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor) -> Any:
        """Sums the chosen experts' outputs for [tokens, hidden_size]. Choices and weights are [tokens, top_k]."""
        activate = self._stacked._apply_gate if self._stacked.has_gate else self._stacked.act_fn
        total = torch.zeros_like(hidden_states)
        for expert in top_k_index.unique().tolist():
            tokens, choices = torch.where(top_k_index == expert)
            output = self.down[expert](activate(self.up[expert](hidden_states[tokens])))
            total.index_add_(0, tokens, output * top_k_weights[tokens, choices, None])
        return total


def _matrix_names(module: Any) -> list[str]:
    """Names the matrices of a module that our matmuls replace. A subclass may compute something else, so it stays."""
    if type(module) in (nn.Linear, Conv1D):
        return ["weight"]
    are_experts = hasattr(module, "has_gate") and hasattr(module, "is_transposed")
    if are_experts and not getattr(module, "has_post_expert_norm", False):
        return ["gate_up_proj" if module.has_gate else "up_proj", "down_proj"]
    return []


def matrices_of(model: nn.Module) -> dict[str, torch.Tensor]:
    """Returns, by name, the parameters that `take_over` hands to our matmuls."""
    modules = model.named_modules()
    return {f"{owner}.{name}": getattr(module, name) for owner, module in modules for name in _matrix_names(module)}


def _replacement(module: Any, readers: Mapping[int, Reader]) -> nn.Module:
    if type(module) not in (nn.Linear, Conv1D):
        return Experts(module, readers)
    reader = readers.get(module.weight.data_ptr())
    return Projection(module.weight, reader, module.bias, transposed=type(module) is Conv1D)


def take_over(model: nn.Module, readers: Mapping[int, Reader]) -> None:
    """Swaps the products, and turns all else into float32. `readers` has one for the address of each placeholder."""
    for owner in list(model.modules()):
        for name, module in owner.named_children():
            if _matrix_names(module):
                setattr(owner, name, _replacement(module, readers))
    for tensor in itertools.chain(model.parameters(), model.buffers()):
        tensor.data = tensor.data.to(torch.float32 if tensor.is_floating_point() else tensor.dtype)


def pack(model: Any, loader: Loader) -> list[str]:
    """Returns the names of the matrices that had to stay in float32, not counting embeddings and routers."""
    head = model.get_output_embeddings()
    top_k = getattr(model.config.get_text_config(), "num_experts_per_tok", 1)
    experts = [module for module in model.modules() if isinstance(module, Experts)]
    shares = {one: top_k / len(module.up) for module in experts for one in (*module.up, *module.down)}
    unpacked = []
    for name, module in model.named_modules():
        routes = name.endswith(_ROUTERS)
        looked_up = isinstance(module, nn.Embedding)
        if isinstance(module, Projection) and not module.exposed:
            # As in our own families: an error in a router picks other experts, and one in the head is not damped.
            quant = head_quant(loader.quant) if module is head else projection_quant(loader.quant, name)
            module.pack(loader, name, None if routes else quant, shares.get(module, 1))
            continue
        floats = [module.weight] if isinstance(module, Projection) else list(module.parameters(recurse=False))
        loader.count(sum(x.nbytes for x in floats), streamed=not looked_up)
        if not (routes or looked_up) and any(x.ndim > 1 and min(x.shape[-2:]) >= 32 for x in floats):
            unpacked.append(name)
    return unpacked
