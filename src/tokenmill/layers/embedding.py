"""The lookup in a vocabulary parallel embedding."""

import torch

from .. import ops
from ..parallel import Shard
from .linear import Weight


def look_up(tokens: torch.Tensor, table: Weight, vocab_size: int, shard: Shard) -> torch.Tensor:
    """Returns the float32 rows of `tokens`, on every rank. `table` is this rank's part of `vocab_size` rows."""
    first_id = shard.of(vocab_size).start if shard.ranks > 1 else None
    return shard.sum(ops.embedding(tokens, table, first_id=first_id, dtype=torch.float32))
