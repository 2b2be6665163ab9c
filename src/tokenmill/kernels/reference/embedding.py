"""Gathering rows."""

import torch

from ...formats import PackedWeight


def embedding(ids: torch.Tensor, weight: torch.Tensor | PackedWeight, first_id: int | None, out: torch.Tensor) -> None:
    rows = ids.long() - (first_id or 0)
    held = (ids >= (first_id or 0)) & (rows < weight.shape[0])
    out[~held] = 0
    out[held] = (weight.dequantize(rows=rows[held]) if isinstance(weight, PackedWeight) else weight[rows[held]]).to(
        out.dtype
    )
