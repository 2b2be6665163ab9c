"""The KV cache: what each layer keeps, who holds which page, and the batch that tells a model where to find them."""

from .batch import INPUTS, BatchDescriptor, BatchEntry, ForwardBatch, ForwardMode, Step, write_ragged
from .config import KVCacheConfig, plan_cache
from .group import CachedSequence, unique_salt
from .images import ImageSpan, SequenceImages, SequencePart, StepImages
from .manager import Admission, KVCacheManager
from .spec import (
    PAGE_SIZE,
    PRECISIONS,
    CacheSpec,
    KVCacheSpec,
    KVPages,
    LatentCacheSpec,
    LayerCache,
    NoCacheSpec,
    PagedCacheSpec,
    Precision,
    RecurrentCacheSpec,
    SharedCacheSpec,
    StateSlots,
    Visibility,
    pages_for,
)

__all__ = [
    "INPUTS",
    "PAGE_SIZE",
    "PRECISIONS",
    "Admission",
    "BatchDescriptor",
    "BatchEntry",
    "CacheSpec",
    "CachedSequence",
    "ForwardBatch",
    "ForwardMode",
    "ImageSpan",
    "KVCacheConfig",
    "KVCacheManager",
    "KVCacheSpec",
    "KVPages",
    "LatentCacheSpec",
    "LayerCache",
    "NoCacheSpec",
    "PagedCacheSpec",
    "Precision",
    "RecurrentCacheSpec",
    "SequenceImages",
    "SequencePart",
    "SharedCacheSpec",
    "StateSlots",
    "Step",
    "StepImages",
    "Visibility",
    "pages_for",
    "plan_cache",
    "unique_salt",
    "write_ragged",
]
