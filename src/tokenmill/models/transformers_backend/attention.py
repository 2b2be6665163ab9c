"""Our paged attention, behind transformers' attention interface.

The model sees a step as one row of tokens, with their positions and no cache. Only this file knows of sequences.
"""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from transformers import AttentionInterface, AttentionMaskInterface

from ...cache import ForwardBatch, KVCacheSpec, KVPages, Visibility
from ...layers.paged import attend
from .architecture import Unsupported
from .interface import check_options

NAME = "tokenmill_engine"
NextCache = Callable[[KVCacheSpec], KVPages]  # layers ask in the same order in every step

# Not every model hands its keywords down to its attention, so the step travels beside the call.
_step: ContextVar[tuple[ForwardBatch, NextCache]] = ContextVar("step")


@contextlib.contextmanager
def stepping(batch: ForwardBatch, next_cache: NextCache) -> Iterator[None]:
    token = _step.set((batch, next_cache))
    try:
        yield
    finally:
        _step.reset(token)


class _Causal(NamedTuple):
    """Stands for a mask. It is no tensor, so a model that would edit its mask fails instead."""

    window: int | None


def _mask(*, mask_function: Callable[..., torch.Tensor], local_size: int | None = None, **_: Any) -> _Causal:
    """Tries the model's pattern at both edges of the window or, if it declares none, far beyond any."""
    reach = local_size or 1 << 30
    queries = torch.tensor([[reach], [reach + 1]])
    first = torch.tensor(0)
    keys = torch.tensor([0, 1, 2, reach - 1, reach, reach + 1, reach + 2])
    expected = (keys <= queries) & (keys > queries - reach) if local_size else keys <= queries
    if not (mask_function(first, first, queries, keys) == expected).all():
        raise Unsupported("its attention is neither causal nor a causal window")
    return _Causal(local_size)


def _by_token(x: torch.Tensor) -> torch.Tensor:
    """Copies [1, heads, tokens, head_dim] to [tokens, heads, head_dim].

    A view would not do, since `attend` overwrites it and layers may share their keys.
    """
    return x[0].transpose(0, 1).clone(memory_format=torch.contiguous_format)


def _attention(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: object,
    *,
    scaling: float | None = None,
    dropout: float = 0.0,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    **others: Any,
) -> tuple[torch.Tensor, None]:
    check_options(dropout, others)
    if not isinstance(attention_mask, _Causal):
        raise Unsupported("it makes its own attention masks")
    batch, next_cache = _step.get()
    _, kv_heads, _, head_dim = key.shape
    v_head_dim = value.shape[3]
    if v_head_dim > head_dim:
        raise Unsupported("its values are longer than its keys")
    value = torch.nn.functional.pad(value, (0, head_dim - v_head_dim)) if v_head_dim < head_dim else value
    q = _by_token(query)
    k = _by_token(key)
    v = _by_token(value)
    sinks = None if s_aux is None else s_aux.float()
    scoring: dict[str, Any] = {"scale": scaling, "window": attention_mask.window, "softcap": softcap, "sinks": sinks}
    mixed = attend(
        q,
        k,
        v,
        batch,
        next_cache(KVCacheSpec(kv_heads, head_dim, visibility=Visibility(attention_mask.window))),
        **scoring,
    )
    return mixed[None, ..., :v_head_dim].contiguous(), None


AttentionInterface.register(NAME, _attention)
AttentionMaskInterface.register(NAME, _mask)
