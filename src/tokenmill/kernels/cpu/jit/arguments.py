"""Turns a kernel's arguments, a NamedTuple, into 64-bit slots and the key of the code that reads them."""

import struct
from collections.abc import Callable
from operator import itemgetter
from typing import Any, get_type_hints

import torch

from ..simd.dtypes import BY_NAME, F32, I64
from ..simd.markers import Const
from ..simd.record import Layout, Slot

_as_float = struct.Struct("=f4x").pack
_as_integer = struct.Struct("=q").unpack
_FLOAT32_MAX = torch.finfo(torch.float32).max


def _getter(indices: list[int]) -> Callable[[Any], tuple[Any, ...]]:
    if len(indices) > 1:
        return itemgetter(*indices)
    return itemgetter(slice(indices[0], indices[0] + 1) if indices else slice(0))  # a slice, to get a tuple


class _Fields(dict[type, Any]):
    """Maps a record's class to getters of its integers, its constants and its other fields."""

    def __missing__(self, kind: type) -> Any:
        groups: tuple[list[int], ...] = [], [], []
        for index, hint in enumerate(get_type_hints(kind, include_extras=True).values()):
            groups[0 if hint is int else 1 if hint in (Const, bool, str, str | None) else 2].append(index)
        return self.setdefault(kind, tuple(map(_getter, groups)))


_fields = _Fields()


def flatten(arguments: Any, slots: list[int], key: list[Any], tensors: list[torch.Tensor]) -> None:
    """Appends a record's run-time values to `slots`, what it is specialised on to `key`, and its `tensors`.

    A tensor is passed as its address, an int as int64 and a float as float32.
    """
    integers, constants, others = _fields[type(arguments)]
    slots += integers(arguments)
    key += constants(arguments)
    for value in others(arguments):
        if value is None:
            key.append(None)
        elif isinstance(value, tuple):
            key.append(type(value))
            flatten(value, slots, key, tensors)
        elif isinstance(value, torch.Tensor):
            slots.append(value.data_ptr())
            key.append(value.dtype)
            tensors.append(value)
        elif type(value) is float:
            slots += _as_integer(_as_float(value if abs(value) <= _FLOAT32_MAX else value * float("inf")))
            key.append(float)
        elif type(value) is int:
            slots.append(value)
            key.append(int)
        else:
            key.append(value)


def layout_of(arguments: Any) -> Layout:
    """Describes the slots that `flatten` fills."""
    return _describe(arguments, start=0)[0]


def _describe(arguments: Any, start: int) -> tuple[Layout, int]:
    integers, _, others = (pick(arguments._fields) for pick in _fields[type(arguments)])
    fields = arguments._asdict() | {name: Slot(index, I64) for index, name in enumerate(integers)}
    used = len(integers)
    for name in others:
        value = fields[name]
        size = 1
        if isinstance(value, torch.Tensor):
            fields[name] = Slot(used, BY_NAME[str(value.dtype).removeprefix("torch.")], is_pointer=True)
        elif type(value) in (int, float):
            fields[name] = Slot(used, I64 if type(value) is int else F32)
        elif isinstance(value, tuple):
            fields[name], size = _describe(value, used)
        else:
            size = 0
        used += size
    return Layout(tuple(fields.items()), start), used
