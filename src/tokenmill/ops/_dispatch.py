"""Picks an operator's backend, and registers it with `torch.library` so that `torch.compile` can see through it."""

import contextlib
import functools
import inspect
import itertools
import typing
from array import array
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from .. import runtime
from ..formats import Destination, QuantizedTensor
from ..kernels import cpu, reference, triton_kernels
from ..runtime.devices import backend_for, device_guard, forced, setting, trusted
from . import _schema
from ._autograd import bar_gradient, bump_versions, check_trackable, refuse_tangents, renew_views, sources_among

_CACHED_STEPS = 1024
_library = torch.library.Library("tokenmill", "DEF")


def use_reference() -> contextlib.AbstractContextManager[None]:
    """Inside the block, operators run their plain PyTorch reference: slowly, and on the CPU in float64."""
    return setting(forced, "reference")


def allocator(device: torch.device) -> Callable[[Sequence[int], torch.dtype], torch.Tensor]:
    """Returns a `torch.empty` for `device` that draws on the active recording's pool, if there is one."""
    if device.type == "cpu" and not torch.compiler.is_compiling():
        return runtime.empty
    return lambda shape, dtype: torch.empty(shape, dtype=dtype, device=device)


@functools.lru_cache(256)
def _cached_steps(count: int, step: int, first: int) -> torch.Tensor:
    return torch.frombuffer(array("q", [first + i * step for i in range(count)]), dtype=torch.int64)


def steps(count: int, step: int, device: torch.device, first: int = 0) -> torch.Tensor:
    """Returns a read-only int64 arange: `first`, `first + step` and so on.

    A short one on the CPU takes no torch call, so it can be recorded.
    """
    if torch.compiler.is_compiling() or device.type != "cpu" or not 0 < count <= _CACHED_STEPS:
        if step and not torch.compiler.is_compiling():
            return torch.arange(first, first + count * step, step, device=device)  # on a GPU, one launch
        return torch.arange(count, device=device) * step + first
    return _cached_steps(count, step, first)


def _is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def _written_parts(x: Any) -> list[torch.Tensor]:
    """Returns the tensors that a kernel changes when it writes to the argument `x`."""
    if isinstance(x, Destination):
        return _written_parts(x.k_cache) + _written_parts(x.v_cache)
    if isinstance(x, QuantizedTensor) and x.static:
        return [x.codes]
    return _schema.tensors_in(x)


def operator(
    name: str, *, mutates: Sequence[str], check_values: Callable[..., None] | None = None
) -> Callable[..., None]:
    """Returns the function that runs `name` on the backend for the device of its first argument.

    Shapes and dtypes are the caller's to check. `check_values` takes the arguments that it names and looks at their
    contents. A recording or a CUDA graph skips it, since the contents are not there yet: whoever replays must
    check them.

    The arguments that `mutates` names get a new version. If any argument requires grad, a backward pass through them
    raises.
    """
    slow = getattr(reference, name)
    fast = getattr(cpu, name)
    hints = typing.get_type_hints(fast)
    names = list(inspect.signature(fast).parameters)
    checked = [names.index(needed) for needed in inspect.signature(check_values).parameters] if check_values else []
    entries = [_schema.entry(n, hints[n], f"(a{i}!)" if n in mutates else "") for i, n in enumerate(names)]
    nested = [_schema.is_nested(hints[n]) for n in names]
    mutated = [names.index(argument) for argument in mutates]

    def written_by(arguments: Sequence[Any]) -> list[torch.Tensor]:
        return [part for index in mutated for part in _written_parts(arguments[index])]

    def run(*arguments: Any) -> None:
        device = next(x for x in arguments if x is not None).device
        if recording := runtime.active_recording():
            recording.add_writes(written_by(arguments))
            if check_values:
                recording.add_check(check_values, [arguments[index] for index in checked])
        else:
            if check_values and not trusted.get() and not _is_capturing(device):
                check_values(*[arguments[index] for index in checked])
            bump_versions(written_by(arguments))
        backend = backend_for(device)
        if backend == "cpu":
            fast(*arguments)
        elif backend == "triton":
            with device_guard(device), torch.no_grad():
                getattr(triton_kernels(), name)(*arguments)
        else:
            runtime.host_step(functools.partial(torch.no_grad()(slow), *arguments))

    @contextlib.contextmanager
    def tracked(arguments: Sequence[Any], sources: list[torch.Tensor]) -> Iterator[None]:
        """Surrounds a run whose `sources` autograd follows."""
        written = written_by(arguments) if sources else []
        check_trackable(name, written)
        yield
        bar_gradient(name, written, sources)

    def unflatten(flat: Sequence[Any]) -> list[Any]:
        rest = iter(flat)
        return [_schema.put_together(*itertools.islice(rest, _schema.PARTS)) if deep else next(rest) for deep in nested]

    def run_under_autograd(*flat: Any) -> None:
        tensors = _schema.tensors_in(flat)
        refuse_tangents(name, tensors)
        renew_views(tensors)
        with tracked(unflatten(flat), sources_among(tensors)), torch._C._AutoDispatchBelowAutograd():
            registered(*flat)
        renew_views(tensors)

    _library.define(f"{name}({', '.join(entries)}) -> ()")
    _library.impl(name, lambda *flat: run(*unflatten(flat)), "CompositeExplicitAutograd")
    _library.impl(name, run_under_autograd, "Autograd")
    _library.impl(name, lambda *flat: None, "Meta")
    registered = getattr(torch.ops.tokenmill, name).default

    def call(*arguments: Any) -> None:
        if not torch.compiler.is_compiling():  # the dispatcher would cost more than many of the kernels
            if torch.is_grad_enabled() and (sources := sources_among(_schema.tensors_in(arguments))):
                with tracked(arguments, sources):
                    run(*arguments)
            else:
                run(*arguments)
            return
        flat: list[Any] = []
        for argument, deep in zip(arguments, nested, strict=True):
            flat += _schema.take_apart(argument) if deep else [argument]
        registered(*flat)

    return call
