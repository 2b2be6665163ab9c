"""Keeps autograd and tracers from overlooking a kernel.

A kernel reads and writes raw addresses, so PyTorch sees nothing of it. Left at that, a backward pass would take a
result for a constant, and a trace would hold the allocation of the result but not the kernel that fills it.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import torch
from torch.autograd import forward_ad

from ._schema import tensors_in

P = ParamSpec("P")
R = TypeVar("R")

# The public forms of these wrap them in Python, which would show in the cost of a small call.
_C: Any = torch._C
_is_jit_tracing = _C._is_tracing
_is_in_func_transform = _C._are_functorch_transforms_active
_count_dispatch_modes = _C._len_torch_dispatch_stack
_has_function_mode = _C._is_torch_function_mode_enabled
_any_requires_grad = _C._any_requires_grad
bump_versions: Callable[[Sequence[torch.Tensor]], None] = _C._increment_version

_MODE = _C._TorchDispatchModeKey
_library = torch.library.Library("tokenmill", "FRAGMENT")


def _is_symbolic() -> bool:
    return (
        any(_C._get_dispatch_mode(mode) is not None for mode in (_MODE.PROXY, _MODE.FAKE, _MODE.FUNCTIONAL))
        or torch._ops._get_dispatch_mode_pre_dispatch(_MODE.PROXY) is not None
    )


def refuse_tracing(name: str) -> None:
    """Raises under a tracer or a transform that would miss a kernel. torch.compile and torch.export do not."""
    if _is_jit_tracing():
        raise RuntimeError(f"torch.jit.trace cannot record {name}; use torch.compile or torch.export")
    if _is_in_func_transform():
        raise RuntimeError(f"{name} does not support the transforms of torch.func, such as vmap and grad")
    if (_count_dispatch_modes() or _has_function_mode()) and _is_symbolic():
        raise RuntimeError(f"make_fx and fake tensors cannot follow {name}; use torch.compile or torch.export")


def in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def refuse_tangents(name: str, tensors: Sequence[torch.Tensor]) -> None:
    """Raises if forward-mode differentiation or a transform of torch.func needs something of this call."""
    if _is_in_func_transform():
        raise RuntimeError(f"{name} does not support the transforms of torch.func, such as vmap and grad")
    if in_forward_mode() and any(forward_ad.unpack_dual(x).tangent is not None for x in tensors):
        raise RuntimeError(f"{name} has no derivative, so it takes no dual tensors")


def _base_of(x: torch.Tensor) -> torch.Tensor:
    return x if x._base is None else x._base


def sources_among(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Returns the tensors that autograd follows through this call."""
    return [x for x in tensors if x.requires_grad] if torch.is_grad_enabled() else []


def renew_views(tensors: Sequence[torch.Tensor]) -> None:
    """Keeps views usable whose base a kernel has written.

    Autograd refuses any further use of a view from `split`, or of one made under `no_grad`, once its base is written,
    since it could not tell the view's gradient. Queries, keys and values are usually such views. Behind `_NoGradient`
    there is no gradient to tell, so each becomes a plain view of the same memory.
    """
    for x in sources_among(tensors):
        if x._base is not None and x._base.grad_fn is not None and x._base.grad_fn.name() == "_NoGradientBackward":
            try:
                x.grad_fn  # noqa: B018
            except RuntimeError:
                _C._swap_tensor_impl(x, x._base.as_strided(x.shape, x.stride(), x.storage_offset()))


def guarded(function: Callable[P, R]) -> Callable[P, R]:
    """Decorates a public function that takes tensors and runs kernels, or reads their values outside torch."""
    name = function.__name__

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        if torch.compiler.is_compiling():
            return function(*args, **kwargs)
        refuse_tracing(name)
        if not (in_forward_mode() or (torch.is_grad_enabled() and _any_requires_grad(*args, **kwargs))):
            return function(*args, **kwargs)
        tensors = tensors_in((*args, *kwargs.values()))
        refuse_tangents(name, tensors)
        renew_views(tensors)
        result = function(*args, **kwargs)
        renew_views(tensors)
        return result

    return call


def _no_gradient(gradient: torch.Tensor, name: str) -> torch.Tensor:
    raise RuntimeError(
        f"the backward pass reached tokenmill's operator {name}, which has no gradient; "
        "to treat its result as a constant, call it under torch.no_grad()"
    )


# torch.compile traces the backward pass along with the forward one. As an operator, the error waits until that runs.
_library.define("no_gradient(Tensor gradient, str name) -> Tensor")
_library.impl("no_gradient", _no_gradient, "CompositeExplicitAutograd")
_library.impl("no_gradient", lambda gradient, name: gradient.new_empty((), dtype=torch.float32), "Meta")


class _NoGradient(torch.autograd.Function):
    """Makes a tensor that a kernel has written depend on the kernel's inputs, through a node that raises."""

    @staticmethod
    def forward(ctx: Any, written: torch.Tensor, name: str, *sources: torch.Tensor) -> torch.Tensor:
        ctx.operator = name
        ctx.layouts = [(x.shape, x.dtype, x.device) for x in (written, *sources)]
        ctx.mark_dirty(written)
        return written

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        never = torch.ops.tokenmill.no_gradient(gradient, ctx.operator)
        own, *others = [never.to(device, dtype).expand(shape) for shape, dtype, device in ctx.layouts]
        return own, None, *others


def check_trackable(name: str, written: Sequence[torch.Tensor]) -> None:
    """Refuses, as PyTorch's own operators do, a write that autograd could not record."""
    for x in written:
        if _base_of(x).is_leaf and x.requires_grad:
            raise RuntimeError(f"{name} would write to a leaf that requires grad; call it under torch.no_grad()")
        if x.is_inference():
            raise RuntimeError(f"{name} would write to an inference tensor; call it under torch.inference_mode()")


def bar_gradient(name: str, written: Sequence[torch.Tensor], sources: Sequence[torch.Tensor]) -> None:
    """Makes any backward pass through the floats among `written` raise, if there are `sources`."""
    bases = {id(base): base for base in map(_base_of, written) if base.is_floating_point()}
    # The write has outdated the views of what it wrote, so their bases stand in for them.
    sources = [bases.get(id(_base_of(x)), x) for x in sources]
    for base in bases.values() if sources else ():
        _NoGradient.apply(base, name, *[x for x in sources if x is not base])  # type: ignore[no-untyped-call]
