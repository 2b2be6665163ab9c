"""Picks an operator's backend, and registers it with `torch.library` so that `torch.compile` can see through it."""

import contextlib
import functools
import inspect
import typing
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import torch

from ..formats import PackedWeight, QuantizedRows, WeightFormat
from ..kernels import cpu, reference
from ..kernels.cpu import runtime

_library = torch.library.Library("tokenmill", "DEF")
_reference_only: ContextVar[bool] = ContextVar("reference_only", default=False)


@contextlib.contextmanager
def use_reference() -> Iterator[None]:
    """Inside the block, operators run their plain PyTorch reference: slowly, and on the CPU in float64."""
    token = _reference_only.set(True)
    try:
        yield
    finally:
        _reference_only.reset(token)


def allocator(device: torch.device) -> Callable[[Sequence[int], torch.dtype], torch.Tensor]:
    if device.type == "cpu" and not torch.compiler.is_compiling():
        return runtime.empty
    return lambda shape, dtype: torch.empty(shape, dtype=dtype, device=device)


# A schema holds only tensors and numbers, so an argument that may be packed travels as a list of each.
_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_GROUP_CODES: Any = {None: 0, "row": -1}
_GROUPS: dict[int, Any] = {code: group for group, code in _GROUP_CODES.items()}


def _take_apart(x: Any) -> tuple[list[torch.Tensor], list[int]]:
    if isinstance(x, PackedWeight):
        tensors, kind = [part for part in (x.data, x.scales, x.minimums) if part is not None], x.format
        return tensors, [kind.bits, _DTYPES.index(kind.dtype), _GROUP_CODES.get(x.group, x.group), *x.shape]
    if isinstance(x, QuantizedRows):
        return [x.data, x.statistics], [-1, _DTYPES.index(x.dtype), _GROUP_CODES.get(x.group, x.group), *x.shape]
    return [] if x is None else [x], []


def _put_together(tensors: list[torch.Tensor], numbers: list[int]) -> Any:
    if not numbers:
        return tensors[0] if tensors else None
    bits, dtype, group, shape = numbers[0], _DTYPES[numbers[1]], _GROUPS.get(numbers[2], numbers[2]), tuple(numbers[3:])
    if bits < 0:
        return QuantizedRows(tensors[0], tensors[1], shape, dtype, group)
    return PackedWeight(WeightFormat(dtype, bits, group, len(tensors) == 3), (shape[0], shape[1]), *tensors)


def _schema_entry(name: str, hint: Any, alias: str) -> str:
    options = set(typing.get_args(hint) or [hint])
    if options & {PackedWeight, QuantizedRows}:
        return f"Tensor{alias}[] {name}, SymInt[] {name}_layout"
    [kind] = options - {type(None)}
    spelt = {torch.Tensor: f"Tensor{alias}", int: "SymInt"}.get(kind, kind.__name__)
    return f"{spelt}{'?' * (len(options) - 1)} {name}"


def operator(
    name: str, *, mutates: Sequence[str], check_values: Callable[..., None] | None = None
) -> Callable[..., None]:
    """The function that runs `name` on the backend for the device of its first argument.

    Shapes and dtypes are the caller's to check. `check_values` takes the arguments that it names and looks at their
    contents. A recording skips it, since the contents are not there yet: whoever replays must check them.
    """
    slow, fast = getattr(reference, name), getattr(cpu, name)
    hints = typing.get_type_hints(fast)
    names = list(inspect.signature(fast).parameters)
    checked = [names.index(needed) for needed in inspect.signature(check_values).parameters] if check_values else []
    entries = [_schema_entry(n, hints[n], f"(a{i}!)" if n in mutates else "") for i, n in enumerate(names)]
    packed = ["SymInt[]" in entry for entry in entries]

    def run(*arguments: Any) -> None:
        if check_values and not runtime.is_recording():
            check_values(*(arguments[index] for index in checked))
        first = next(x for x in arguments if x is not None)
        if first.device.type == "cpu" and not _reference_only.get():
            fast(*arguments)
        else:
            runtime.host_step(functools.partial(torch.no_grad()(slow), *arguments))

    def run_flat(*flat: Any) -> None:
        rest = iter(flat)
        run(*(_put_together(next(rest), next(rest)) if two else next(rest) for two in packed))

    _library.define(f"{name}({', '.join(entries)}) -> ()")
    _library.impl(name, run_flat, "CompositeExplicitAutograd")
    _library.impl(name, lambda *flat: None, "Meta")
    registered = getattr(torch.ops.tokenmill, name).default

    def call(*arguments: Any) -> None:
        if not torch.compiler.is_compiling():
            run(*arguments)  # the dispatcher would cost more than many of the kernels
            return
        flat: list[Any] = []
        for argument, two in zip(arguments, packed, strict=True):
            flat += _take_apart(argument) if two else [argument]
        registered(*flat)

    return call
