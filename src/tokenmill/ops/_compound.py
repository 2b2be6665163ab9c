"""Checks of the arguments that are made of several tensors."""

from dataclasses import replace
from typing import Any

import torch

from ..formats import Norm, QuantizedTensor, Routing
from ..formats.quantized import scaled_by_row
from ._checks import (
    CODES,
    FLOAT32,
    FLOATS,
    INDICES,
    Shape,
    check,
    check_apart,
    check_range,
    check_shape,
    check_writable,
    number,
    optional,
    readable,
    unit_stride,
)


def check_quantized(name: str, x: QuantizedTensor, shape: Shape | None, device: torch.device | None) -> None:
    check(f"{name}.codes", x.codes, (torch.int8,) if x.nibbles else CODES, None, device)
    if x.codes.ndim < 2 or x.codes.shape[-1] == 0:
        raise ValueError(f"{name}.codes must have rows and a width, but its shape is {list(x.codes.shape)}")
    if x.nibbles is not None and (type(x.nibbles) is not int or x.nibbles not in (-1, -2)):
        raise ValueError(f"{name}.nibbles must be -1, -2 or None, not {x.nibbles!r}")
    *lead, rows, width = x.shape
    check_shape(name, x.shape, shape)
    check(f"{name}.scales", x.scales, FLOATS, (None,) * x.codes.ndim, x.device)
    groups = x.scales.shape[-1]
    if x.block is None:
        if groups == 0 or width % groups:
            raise ValueError(f"{name}.scales has {groups} groups, which do not divide the width of {width}")
        check_broadcasts(f"{name}.scales", x.scales.shape, (*lead, rows, groups))
    elif type(x.block) is tuple and len(x.block) == 2 and all(type(n) is int and 0 < n < 2**31 for n in x.block):
        check_broadcasts(f"{name}.scales", x.scales.shape[:-2], lead)
        check_shape(
            f"{name}.scales", x.scales.shape, (*[None] * len(lead), -(-rows // x.block[0]), -(-width // x.block[1]))
        )
    else:
        raise ValueError(f"{name}.block must be two positive integers, not {x.block!r}")


def check_broadcasts(name: str, actual: Any, shape: Any) -> None:
    if any(have != 1 and have != want for have, want in zip(actual, shape, strict=True)):
        raise ValueError(f"{name} must broadcast to {list(shape)}, but its shape is {list(actual)}")


def flattened(x: QuantizedTensor) -> QuantizedTensor:
    """Returns `x` as [rows, width], with contiguous rows."""
    x = scaled_by_row(x)
    scales = x.scales if x.codes.ndim == 2 else x.scales.expand(*x.shape[:-1], -1).flatten(0, -2)
    return replace(x, codes=unit_stride(x.codes.flatten(0, -2)), scales=scales)


def check_cache(name: str, cache: Any, shape: Shape, device: torch.device | None) -> None:
    if not isinstance(cache, QuantizedTensor):
        check(name, cache, FLOATS, shape, device)
        return
    check_quantized(name, cache, shape, device)
    check(f"{name}.scales", cache.scales, FLOAT32)
    if cache.block is not None:
        raise ValueError(f"{name} is a cache, so it takes no block")


def check_cache_writable(name: str, cache: Any, **indices: Any) -> None:
    """Refuses a cache that cannot be written, or that overlaps the `indices` by which a kernel reads or writes."""
    parts = [cache] if isinstance(cache, torch.Tensor) else [cache.codes]
    if isinstance(cache, QuantizedTensor) and not cache.static:
        check_shape(f"{name}.scales", cache.scales.shape, (*cache.shape[:-1], None))
        parts.append(cache.scales)
    for part in parts:
        check_writable(name, part, any_strides=True)
        check_apart(name, part, **indices)


def norm_of(name: str, norm: Any, width: int, device: torch.device) -> Norm | None:
    if norm is None:
        return None
    if not isinstance(norm, Norm):
        raise TypeError(f"{name} must be a Norm, not {type(norm).__name__}")
    weight = optional(f"{name}.weight", norm.weight, FLOATS, (width,), device)
    shift = optional(f"{name}.shift", norm.shift, FLOATS, (width,), device)
    return Norm(weight=weight, shift=shift, eps=number(f"{name}.eps", norm.eps, 0), centered=bool(norm.centered))


_UNROUTED = Routing()


def routing_of(offsets: Any, tokens: Any, device: torch.device) -> Routing:
    if offsets is None and tokens is None:
        return _UNROUTED
    offsets = optional("offsets", offsets, INDICES, (None,), device)
    if offsets is not None and offsets.shape[0] == 0:
        raise ValueError("offsets is empty")
    return Routing(offsets=offsets, sources=optional("tokens", tokens, INDICES, (None,), device))


def per_expert(name: str, vectors: Any, routing: Routing, width: int, device: torch.device) -> torch.Tensor | None:
    """Checks one vector [width] for all rows or, with offsets, [experts, width]."""
    if vectors is None:
        return None
    if routing.offsets is not None and getattr(vectors, "ndim", 1) == 2:
        return readable(name, vectors, FLOATS, (routing.offsets.shape[0] - 1, width), device)
    return readable(name, vectors, FLOATS, (width,), device)


def check_offsets(offsets: torch.Tensor | None, out: Any) -> None:
    if offsets is not None:
        values = offsets.tolist()
        if values != sorted(values) or values[0] < 0 or values[-1] > out.shape[0]:
            raise ValueError(f"offsets must not fall, and must lie between 0 and the number of rows, {out.shape[0]}")


def check_routing(x: torch.Tensor, routing: Routing) -> None:
    if routing.sources is not None:
        check_range("tokens", routing.sources, 0, x.shape[0] - 1)
    check_offsets(routing.offsets, x if routing.sources is None else routing.sources)
