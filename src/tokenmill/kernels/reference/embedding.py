"""Gathering rows."""

import torch

from ...formats import PackedWeight


def embedding(ids: torch.Tensor, weight: torch.Tensor | PackedWeight, out: torch.Tensor) -> None:
    out.copy_(weight.dequantize(rows=ids) if isinstance(weight, PackedWeight) else weight[ids])
