"""Makes a repeated call cheap.

Checking arguments and laying out launches is tens of microseconds of Python, and its outcome depends only on a call's
*signature*: the tensors' shapes, strides, dtypes and overlaps, the other arguments' values, and the settings. So when
a signature recurs, the call is traced. From then on, such a call only checks the contents of its indices, allocates its
results, and runs the traced launches on its own addresses.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter, itemgetter
from typing import Any, ParamSpec, TypeVar

import torch

from .. import runtime
from ..formats import PackedExperts, PackedWeight, QuantizedRows, QuantizedTensor, WeightFormat
from ..kernels.cpu.jit.trace import Trace, reach
from ..runtime.devices import forced
from ..runtime.memory import fresh
from ._autograd import bump_versions, guarded, in_forward_mode, refuse_tracing
from ._schema import tensors_in

P = ParamSpec("P")
R = TypeVar("R")
Builder = Callable[[list[torch.Tensor]], Any]  # from a call's input tensors, followed by its new ones

_MOST_SIGNATURES = 256  # of an operator
_CALLS_BEFORE_TRACING = 2
_MOST_MODEL_BYTES = 16 << 10
_TENSORS = frozenset([torch.Tensor, torch.nn.Parameter])
_PLAIN = frozenset([type(None), bool, int, float, str, torch.dtype, torch.Size, WeightFormat])
_address_of = torch.Tensor.data_ptr
_FIELDS = {
    kind: attrgetter(*(field.name for field in dataclasses.fields(kind)))
    for kind in (PackedWeight, PackedExperts, QuantizedRows, QuantizedTensor)
}


def _describe(values: Iterable[Any], key: list[Any], tensors: list[torch.Tensor]) -> None:
    for value in values:
        kind = type(value)
        if kind in _TENSORS:
            key += value.shape, value.stride(), value.dtype, value.is_cpu, value.is_neg(), value.requires_grad
            tensors.append(value)
        elif kind in _PLAIN:
            key += kind, value
        else:
            members = value if isinstance(value, tuple | list) else _FIELDS[kind](value)
            key += kind, len(members)
            _describe(members, key, tensors)


def _overlaps(addresses: list[int], reaches: list[int]) -> tuple[int, ...]:
    """Lists each tensor that starts inside those before it in memory: its index, their first's, and the gap."""
    found: tuple[int, ...] = ()
    first = end = 0
    for index in sorted(range(len(addresses)), key=addresses.__getitem__):
        start = addresses[index]
        if start < end:
            found += index, first, start - addresses[first]
            end = max(end, start + reaches[index])
        else:
            first = index
            end = start + reaches[index]
    return found


def _builder(x: Any, leaf: Callable[[torch.Tensor], Builder]) -> Builder:
    """Makes what stands to another call's tensors as `x` does to the traced call's."""
    if isinstance(x, torch.Tensor):
        return leaf(x)
    if not tensors_in(x):
        return lambda _: x
    kind = type(x)
    parts = [_builder(member, leaf) for member in (_FIELDS[kind](x) if kind in _FIELDS else x)]
    if kind in _FIELDS:
        names = [field.name for field in dataclasses.fields(kind)]
        return lambda tensors: kind(**{name: part(tensors) for name, part in zip(names, parts, strict=True)})
    make = getattr(kind, "_make", kind)
    return lambda tensors: make([part(tensors) for part in parts])


def _is_index(x: torch.Tensor) -> bool:
    return x.dtype in (torch.int32, torch.int64)


def _checked_tensor(trace: Trace, x: torch.Tensor) -> Builder:
    """Rebuilds an argument of a value check: an input, a view of indices in one, a constant, or just its shape."""
    for index, given in enumerate(trace.tensors[: trace.inputs]):
        if x is given:
            return itemgetter(index)
    origin = trace.origin(x)
    shape = x.shape
    strides = x.stride()
    if origin and origin[0] < trace.inputs and _is_index(x) and trace.tensors[origin[0]].dtype == x.dtype:
        index = origin[0]
        offset = origin[1] // x.element_size()
        return lambda tensors: tensors[index].as_strided(shape, strides, tensors[index].storage_offset() + offset)
    stand_in = torch.empty(shape, dtype=x.dtype, device="meta") if origin else x
    return lambda _: stand_in


def _needs_checking(trace: Trace, arguments: Sequence[Any]) -> bool:
    """Whether a check reads the caller's indices. Constants, and those that the call's kernels make, need none."""
    origins = [trace.origin(x) for x in tensors_in(arguments) if _is_index(x)]
    return not origins or any(origin and origin[0] < trace.inputs for origin in origins)


def _picker(indices: list[int]) -> Callable[[list[torch.Tensor]], Sequence[torch.Tensor]]:
    return itemgetter(*indices) if len(indices) > 1 else itemgetter(slice(indices[0], indices[0] + 1))


def _allocator_like(x: torch.Tensor) -> Callable[[], torch.Tensor]:
    """Returns an allocator of tensors like `x`. `empty_like` is the quickest, but keeps `x`, so serves small ones."""
    small = x.nbytes <= _MOST_MODEL_BYTES
    return functools.partial(torch.empty_like, x) if small else functools.partial(fresh, x.shape, x.dtype)


class _RareCase(Exception):
    """The contents of this call's indices need something that the traced launches do not do."""


def _decline_if(test: Callable[..., bool], *arguments: Any) -> None:
    if test(*arguments):
        raise _RareCase


def is_rare_case(test: Callable[..., bool], *arguments: Any) -> bool:
    """Runs `test`, which may read indices. A trace takes it for false, and serves only the calls where it is."""
    if recording := runtime.active_recording():
        recording.add_check(functools.partial(_decline_if, test), arguments)
        return False
    return test(*arguments)


class _Shortcut:
    def __init__(self, trace: Trace, result: Any, returns_out: bool) -> None:
        numbers = {id(x): index for index, x in enumerate(trace.tensors)}
        if any(id(x) not in numbers for x in tensors_in(result)):
            raise runtime.NotRecordable("a result is a view")
        made = [numbers[id(x)] for x in tensors_in(result) if numbers[id(x)] >= trace.inputs]
        order = [*range(trace.inputs), *made]
        self._new = [_allocator_like(trace.tensors[index]) for index in made]
        self._result = None if returns_out else _builder(result, lambda x: itemgetter(order.index(numbers[id(x)])))
        self._checks = [
            (check, _builder(arguments, functools.partial(_checked_tensor, trace)))
            for check, arguments in trace.checks
            if _needs_checking(trace, arguments)
        ]
        self._written = _picker(sorted(trace.written)) if trace.written else None
        self._run = trace.runner(made)

    def run(self, tensors: list[torch.Tensor], addresses: list[int], out: Any) -> Any:
        for check, arguments in self._checks:
            check(*arguments(tensors))
        if self._written:
            bump_versions(self._written(tensors))
        for allocate in self._new:
            tensors.append(new := allocate())
            addresses.append(new.data_ptr())
        self._run(addresses)
        return out if self._result is None else self._result(tensors)


class _Signature:
    """What is known of the calls that differ only in their addresses."""

    def __init__(self, tensors: list[torch.Tensor]) -> None:
        self.reaches = [reach(x) for x in tensors]
        self.traceable = all(self.reaches) and all(x.is_cpu for x in tensors)
        self.requires_grad = any(x.requires_grad for x in tensors)
        self.calls = 0
        self.shortcuts: dict[tuple[int, ...], _Shortcut] = {}  # by overlaps


def shortcut(operator: Callable[P, R]) -> Callable[P, R]:
    """Decorates a public operator, so that repeated calls replay its traced launches.

    The operator may look at the contents of tensors only through `check_values` and `is_rare_case`.
    """
    signatures: dict[tuple[Any, ...], _Signature] = {}
    name = operator.__name__
    guarded_operator = guarded(operator)

    def learn(
        signature: _Signature, overlaps: tuple[int, ...], tensors: list[torch.Tensor], args: Any, kwargs: Any
    ) -> None:
        trace = Trace(tensors)
        try:
            with runtime.record(trace):
                result = operator(*args, **kwargs)
            found = _Shortcut(trace, result, result is not None and result is kwargs.get("out"))
        except runtime.NotRecordable:
            signature.traceable = False
        else:
            _remember(signature.shortcuts, overlaps, found)

    @functools.wraps(operator)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        if torch.compiler.is_compiling() or runtime.active_recording():
            return operator(*args, **kwargs)
        if forced.get() or in_forward_mode():
            return guarded_operator(*args, **kwargs)
        refuse_tracing(name)
        current = runtime.settings()
        key: list[Any] = [current.target, current.fixed_threads or torch.get_num_threads(), *kwargs]
        tensors: list[torch.Tensor] = []
        try:
            _describe((*args, *kwargs.values()), key, tensors)
            addresses = [*map(_address_of, tensors)]
        except (KeyError, RuntimeError):  # an argument of an unusual kind, for the operator to judge
            return guarded_operator(*args, **kwargs)
        signature = signatures.get(tuple(key)) or _remember(signatures, tuple(key), _Signature(tensors))
        if signature.requires_grad and torch.is_grad_enabled():
            return guarded_operator(*args, **kwargs)
        if not signature.traceable:
            return operator(*args, **kwargs)
        overlaps = _overlaps(addresses, signature.reaches)
        if found := signature.shortcuts.get(overlaps):
            try:
                return found.run(tensors, addresses, kwargs.get("out"))  # type: ignore[no-any-return]
            except _RareCase:
                return operator(*args, **kwargs)
        result = operator(*args, **kwargs)
        signature.calls += 1
        if signature.calls % _CALLS_BEFORE_TRACING == 0:
            learn(signature, overlaps, tensors, args, kwargs)
        return result

    return call


def _remember(known: dict[Any, R], key: Any, value: R) -> R:
    if len(known) >= _MOST_SIGNATURES:
        known.clear()
    known[key] = value
    return value
