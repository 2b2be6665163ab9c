"""Arguments as `torch.library` wants them. A schema holds only tensors, numbers and strings.

Any other argument travels as four: its tensors, its integers, its floats, and a literal that says how they nest.
"""

import ast
import dataclasses
import functools
import typing
from collections.abc import Iterator
from typing import Any

import torch

from .. import formats

_RECORDS = {name: kind for name, kind in vars(formats).items() if isinstance(kind, type)}
_FIELDS = {
    name: getattr(kind, "_fields", None) or [field.name for field in dataclasses.fields(kind)]
    for name, kind in _RECORDS.items()
}
_DATACLASSES = tuple(kind for kind in _RECORDS.values() if dataclasses.is_dataclass(kind))
_SPELLINGS = {torch.Tensor: "Tensor{alias}", int: "SymInt", float: "float", bool: "bool", str: "str"}
_LEAVES: tuple[Any, ...] = torch.Tensor, (int, torch.SymInt), (float, torch.SymFloat)
PARTS = 4


def tensors_in(x: Any) -> list[torch.Tensor]:
    """Returns the tensors in an argument, which may be a tuple, a list or one of the records in `formats`."""
    if isinstance(x, torch.Tensor):
        return [x]
    if not isinstance(x, tuple | list):
        if not isinstance(x, _DATACLASSES):
            return []
        x = [getattr(x, field) for field in _FIELDS[type(x).__name__]]
    return [leaf for member in x if member is not None for leaf in tensors_in(member)]


def is_nested(hint: Any) -> bool:
    return not set(typing.get_args(hint) or [hint]) <= {*_SPELLINGS, type(None)}


def entry(name: str, hint: Any, alias: str) -> str:
    if is_nested(hint):
        return f"Tensor{alias}[] {name}, SymInt[] {name}_integers, float[] {name}_floats, str {name}_form"
    kind, *none = typing.get_args(hint) or [hint]
    return f"{_SPELLINGS[kind].format(alias=alias)}{'?' * len(none)} {name}"


def _form(x: Any, leaves: tuple[list[Any], ...]) -> str:
    if x is None or isinstance(x, bool):
        return f"{x}"
    if isinstance(x, str):
        return f"'{x}'"
    for which, kind in enumerate(_LEAVES):
        if isinstance(x, kind):
            leaves[which].append(x)
            return f"[{which}]"
    if isinstance(x, torch.dtype):
        return f"('dtype', '{x}')"
    name = type(x).__name__
    members = [getattr(x, field) for field in _FIELDS[name]] if name in _FIELDS else x
    return f"('{name}', {', '.join([_form(member, leaves) for member in members])})"


def take_apart(x: Any) -> list[Any]:
    leaves: tuple[list[Any], ...] = [], [], []
    form = _form(x, leaves)
    return [*leaves, form]


def _build(form: Any, leaves: list[Iterator[Any]]) -> Any:
    match form:
        case [int(which)]:
            return next(leaves[which])
        case ("dtype", name):
            return getattr(torch, name.removeprefix("torch."))
        case (name, *members):
            values = tuple(_build(member, leaves) for member in members)
            return _RECORDS[name](**dict(zip(_FIELDS[name], values, strict=True))) if name in _RECORDS else values
    return form


_parse = functools.lru_cache(1024)(ast.literal_eval)


def put_together(tensors: list[torch.Tensor], integers: list[int], floats: list[float], form: str) -> Any:
    return _build(_parse(form), [iter(tensors), iter(integers), iter(floats)])
