"""Turns a kernel's arguments, a NamedTuple, into 64-bit slots and the key of the code that reads them."""

import functools
import struct
from typing import Any

import torch

from ..simd.dtypes import BY_NAME, F32, I64
from ..simd.markers import constant_names
from ..simd.record import Layout, Slot

_as_float, _as_integer = struct.Struct("=f4x").pack, struct.Struct("=q").unpack
_FLOAT32_MAX = torch.finfo(torch.float32).max


@functools.cache
def _constants(kind: Any) -> tuple[bool, ...]:
    return tuple(name in constant_names(kind) for name in kind._fields)


def flatten(arguments: Any, slots: list[int], key: list[Any], tensors: list[torch.Tensor]) -> None:
    """Appends to the three lists. A tensor is passed as its address, an int as int64 and a float as float32."""
    key.append(type(arguments))
    for value, constant in zip(arguments, _constants(arguments.__class__), strict=False):
        kind = type(value)
        if kind is int and not constant:
            slots.append(value)
            key.append(int)
        elif isinstance(value, torch.Tensor):
            slots.append(value.data_ptr())
            key.append(value.dtype)
            tensors.append(value)
        elif kind is float:
            slots += _as_integer(_as_float(value if abs(value) <= _FLOAT32_MAX else value * float("inf")))
            key.append(float)
        elif isinstance(value, tuple):
            flatten(value, slots, key, tensors)
        else:
            key.append(value)


def layout_of(arguments: Any) -> Layout:
    """Describes the slots that `flatten` fills."""
    return _describe(arguments, start=0)[0]


def _describe(arguments: Any, start: int) -> tuple[Layout, int]:
    fields: list[tuple[str, Any]] = []
    used = 0
    for name, value, constant in zip(arguments._fields, arguments, _constants(arguments.__class__), strict=True):
        field, size = value, 0
        if isinstance(value, torch.Tensor):
            field, size = Slot(used, BY_NAME[str(value.dtype).removeprefix("torch.")], is_pointer=True), 1
        elif type(value) in (int, float) and not constant:
            field, size = Slot(used, I64 if type(value) is int else F32), 1
        elif isinstance(value, tuple):
            field, size = _describe(value, used)
        fields.append((name, field))
        used += size
    return Layout(tuple(fields), start), used
