"""A sequence on its way through a model that is loaded one block at a time."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self

import torch

from ..cache import (
    PRECISIONS,
    BatchEntry,
    CacheSpec,
    ForwardBatch,
    LayerCache,
    PagedCacheSpec,
    RecurrentCacheSpec,
    SharedCacheSpec,
    Step,
    pages_for,
)
from ..layers import Block
from ..models import Decoder


@dataclass(frozen=True, kw_only=True)
class Stream:
    """All that the next block takes of one whole sequence."""

    x: torch.Tensor  # the residual stream, float32 [tokens, hidden_size]
    batch: ForwardBatch
    shared: Mapping[int, LayerCache] = field(default_factory=dict)  # by layer, the caches that later layers read

    @classmethod
    def start(cls, model: Decoder, tokens: torch.Tensor) -> Self:
        entry = BatchEntry(token_ids=tokens.tolist(), start=0, page_tables=[range(pages_for(len(tokens)))])
        x, batch = model.start(ForwardBatch.build(Step([entry])))
        return cls(x=x, batch=batch)

    def _cache(self, spec: CacheSpec) -> LayerCache:
        if isinstance(spec, PagedCacheSpec):
            return spec.allocate(pages_for(len(self.x)), PRECISIONS["auto"])
        if isinstance(spec, RecurrentCacheSpec):
            return spec.allocate(1)
        return self.shared[spec.layer] if isinstance(spec, SharedCacheSpec) else None

    def through(self, model: Decoder, index: int, block: Block) -> "Stream":
        """Returns the stream after `block`, which is the layer `index` of `model`. This one stays as it is."""
        cache = self._cache(block.cache_spec)
        kept = {index: cache} if index in model.kv_sources.values() else {}
        return Stream(x=block(self.x, self.batch, cache), batch=self.batch, shared={**self.shared, **kept})
