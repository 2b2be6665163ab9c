"""Embedding lookup in a plain or a packed matrix, which may be a shard of the vocabulary."""

import torch

from ...formats import PackedWeight


def embedding(ids: torch.Tensor, weight: torch.Tensor | PackedWeight, first_id: int | None, out: torch.Tensor) -> None:
    rows = ids.long() - (first_id or 0)
    in_shard = (ids >= (first_id or 0)) & (rows < weight.shape[0])
    out[~in_shard] = 0
    values = weight.dequantize(rows=rows[in_shard]) if isinstance(weight, PackedWeight) else weight[rows[in_shard]]
    out[in_shard] = values.to(out.dtype)
