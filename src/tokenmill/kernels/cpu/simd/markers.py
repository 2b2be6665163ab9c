"""The decorators and annotations of kernel source. Nothing here imports Numba, so a warm start never does."""

import functools
from collections.abc import Callable
from typing import Annotated, Any, Generic, ParamSpec, TypeAlias, TypeVar, get_type_hints

P = ParamSpec("P")
R = TypeVar("R")

# An integer that is fixed at compile time. Bools, strings, None and frozen dataclasses always are.
Const: TypeAlias = Annotated[int, "const"]
# A field of a kernel's arguments: a tensor on the host, a `Ptr` to its first element inside the kernel.
Buffer: TypeAlias = Any


class Routine:
    """Python that Numba compiles, once for each combination of argument types and constants."""

    def __init__(self, function: Callable[..., Any], *, inline: bool) -> None:
        self.function = function
        self.inline = inline

    def __repr__(self) -> str:
        return f"{self.function.__module__}.{self.function.__qualname__}"

    def __call__(self, *args: Any) -> Any:
        raise TypeError(f"{self} runs only inside a kernel")


class Primitive(Generic[P, R]):
    """Python that runs at compile time on `Vec` and `Ptr` values, and so emits straight-line code.

    Its loops unroll and its conditions must be constants. An integer that is known only at run time arrives as a
    one-element `Vec`.
    """

    def __init__(self, function: Callable[P, R]) -> None:
        self.function = function

    def __repr__(self) -> str:
        return self.function.__qualname__

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return self.function(*args, **kwargs)


def primitive(function: Callable[P, R]) -> Callable[P, R]:
    return Primitive(function)


def inline(function: Callable[P, R]) -> Callable[P, R]:
    """Declares a routine that is inlined into its callers."""
    return Routine(function, inline=True)  # type: ignore[return-value]


def routine(function: Callable[P, R]) -> Callable[P, R]:
    """Declares a routine that stays a function: it is compiled once, and its loops have all the registers."""
    return Routine(function, inline=False)  # type: ignore[return-value]


@functools.cache
def constant_names(annotated: Any) -> frozenset[str]:
    """Returns the parameters of a function, or the fields of a class, that are annotated `Const`."""
    return frozenset(name for name, hint in get_type_hints(annotated, include_extras=True).items() if hint == Const)
