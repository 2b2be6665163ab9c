"""Importing this lets transformers models take `attn_implementation="tokenmill"`; see docs/transformers.md."""

import functools
from typing import Any, NamedTuple, NoReturn

import torch

from .. import ops
from ..models.transformers_backend.interface import check_options, uses_interface

# isort: split
# The import above says what to install if these are missing.
from transformers import MODEL_MAPPING, AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import eager_mask

__all__: list[str] = []


class _Band(NamedTuple):
    """The part of a mask that is not wholly hidden, so that the kernel can skip the rest."""

    keys: int | None = None  # a static cache has more room than keys
    window: tuple[int, int] | None = None  # as `ops.attention` counts, with the last query at the last of those keys


def _band_of(mask: torch.Tensor) -> _Band:
    seen = mask.amax((0, 1)) == 0  # [queries, keys]
    [queries] = seen.any(1).nonzero(as_tuple=True)
    if not len(queries):
        return _Band()
    rows = seen[queries].byte()
    first = rows.argmax(1)
    last = rows.shape[1] - 1 - rows.flip(1).argmax(1)
    keys = int(last.max()) + 1
    own = queries + keys - len(seen)
    return _Band(keys=keys, window=(max(int((own - first).max()), 0), max(int((last - own).max()), 0)))


@functools.cache
def _check_model(config_class: type) -> None:
    classes = MODEL_MAPPING.get(config_class, ())
    for model_class in classes if isinstance(classes, tuple) else [classes]:
        if not uses_interface(model_class):
            raise ValueError(f"{model_class.__name__} has an attention of its own, so it cannot use tokenmill's")


def _mask(*args: Any, config: Any = None, **options: Any) -> torch.Tensor | None:
    """Returns the additive mask of eager attention, which every model understands and which holds any pattern."""
    mask: torch.Tensor | None = eager_mask(*args, config=config, **options)
    if not torch.compiler.is_compiling():
        _check_model(config.__class__)
        if mask is not None:
            mask.tokenmill_band = _band_of(mask)  # type: ignore[attr-defined]  # found once, for all layers
    return mask


class _NoGradient(torch.autograd.Function):
    """Lets a forward pass run outside `torch.no_grad`, but no backward pass leave attention out unnoticed."""

    @staticmethod
    def forward(ctx: Any, result: torch.Tensor, *inputs: torch.Tensor) -> torch.Tensor:
        return result.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> NoReturn:
        raise RuntimeError('tokenmill\'s attention has no gradient; train with attn_implementation="sdpa"')


def _bias(mask: Any, position_bias: torch.Tensor | None, q: torch.Tensor) -> torch.Tensor | None:
    if mask is not None and not (isinstance(mask, torch.Tensor) and mask.ndim == 4):
        raise ValueError("tokenmill's attention needs a mask of [batch or 1, heads or 1, queries or 1, keys]")
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.where(mask, q.new_zeros(()), -torch.inf)
    if position_bias is not None:
        mask = position_bias if mask is None else position_bias + mask
    return None if mask is None else mask.expand(-1, -1, q.shape[1], -1)


def _attention(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    *,
    scaling: float | None = None,
    dropout: float = 0.0,
    softcap: float | None = None,
    position_bias: torch.Tensor | None = None,
    s_aux: torch.Tensor | None = None,
    **others: Any,
) -> tuple[torch.Tensor, None]:
    """Runs `ops.attention` under the signature of transformers' `AttentionInterface`.

    query, key, value: [batch, heads or KV heads, tokens, head_dim].
    attention_mask: additive or boolean. As in eager attention, it alone decides which keys a query sees.
    position_bias: [batch or 1, heads, queries, keys], added to the scores.
    s_aux: [heads], the scores of attention sinks.

    Returns [batch, tokens, heads, head_dim], and None for the attention weights.
    """
    check_options(dropout, others)
    band = getattr(attention_mask, "tokenmill_band", _Band())
    with torch.no_grad():
        q = query.transpose(1, 2)
        k = key.transpose(1, 2)[:, : band.keys]
        v = value.transpose(1, 2)[:, : band.keys]
        bias = _bias(attention_mask, position_bias, q)
        sinks = None if s_aux is None else s_aux.float()
        output = ops.attention(
            q, k, v, scale=scaling, causal=False, window=band.window, softcap=softcap, bias=bias, sinks=sinks
        )
    inputs = [x for x in (query, key, value, position_bias, s_aux) if x is not None and x.requires_grad]
    if inputs and torch.is_grad_enabled():
        output = _NoGradient.apply(output, *inputs)  # type: ignore[no-untyped-call]
    return output, None


AttentionInterface.register("tokenmill", _attention)
AttentionMaskInterface.register("tokenmill", _mask)
