"""The parameter that stands for a hash table in `model.parameters()`.

Its `grad` is the table's real gradient, float32 [keys, dim] on the host. Autograd, DistributedDataParallel and torch's
optimisers need a `grad` in the parameter's own shape, so the gradient is taken off while they run.

Its value is a stamp that changes with each step. Code that averages or overwrites parameters would miss the rows, and
gives itself away by changing the stamp. So does an update written by hand, since a table that serves its rows shows a
gradient that is too small to count in a norm, but moves the stamp's last value away from zero.
"""

import copy
import math
import weakref
from collections.abc import Callable
from typing import Any, Self

import torch

from ._eager import eager
from ._gradient import Gradient, RowGradient

_MARK = 2.75  # the stamp's first value, which an average of stamps keeps
_GOLDEN_RATIO = (1 + 5**0.5) / 2
_TINY_GRAD = 1e-15  # its square is still a normal float32
_GRAD: Any = torch.Tensor.grad


class ProxyParameter(torch.nn.Parameter):
    """A parameter whose `grad` may be assigned a table's gradient, as `parameter.grad /= 2` does."""

    is_serving = False  # its rows were looked up where nn.Embedding would get a gradient, and no optimiser trains them

    @property
    @eager
    def grad(self) -> torch.Tensor | None:
        grad: torch.Tensor | None = _GRAD.__get__(self)
        # Dynamo gives its fake copy of a parameter a fake gradient, which torch refuses in another shape.
        if grad is not None and torch._guards.CompileContext.try_get() is not None:
            return torch.zeros_like(self)
        if grad is None and self.is_serving and self.requires_grad:
            return torch.full_like(self, max(_TINY_GRAD, torch.finfo(self.dtype).tiny))
        return grad

    @grad.setter
    @eager
    def grad(self, grad: torch.Tensor | None) -> None:
        if not isinstance(grad, RowGradient):
            _GRAD.__set__(self, grad)
            return
        # torch checks a gradient's shape, dtype and device only as it is assigned.
        with torch._C.DisableTorchFunctionSubclass():
            rows = grad.data
            grad.data = torch.empty_like(self)
            _GRAD.__set__(self, grad)
            grad.data = rows


class Proxy:
    """Owns a table's proxy parameter, and keeps its stamp and its gradient."""

    def __init__(self, dim: int, sharded: bool) -> None:
        self._dim = dim
        self._sharded = sharded
        with torch.inference_mode(False):
            # It has two dimensions, as nn.Embedding's weight does, since loops choose weight decay by that.
            self.parameter: torch.nn.Parameter = ProxyParameter(torch.empty(1, 3, dtype=torch.float32))
        self._is_copy = False
        self._copies = weakref.WeakSet[Proxy]()
        self.stamp(0)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_copies"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._copies = weakref.WeakSet()
        self.parameter.__class__ = ProxyParameter  # torch unpickles every parameter as a plain one

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = object.__new__(type(self))
        twin.__setstate__(copy.deepcopy(self.__getstate__(), memo) | {"_is_copy": True})
        self._copies.add(twin)
        return twin

    def stamp(self, step: int) -> None:
        self._step = step
        values = torch.tensor([_MARK, step * _GOLDEN_RATIO % 1, 0], dtype=self.parameter.dtype, device="cpu")
        self._stamp = values.tolist()
        self.parameter.data.copy_(values)

    def _values(self) -> list[float]:
        return self._stamp if self.parameter.is_meta else self.parameter.tolist()[0]

    def check_stamp(self) -> None:
        if (values := self._values()) == self._stamp:
            return
        if getattr(self.parameter, "is_serving", False):
            raise RuntimeError(
                "something wrote to the proxy_weight of a HashEmbedding that has no optimiser, as a hand-written "
                "update or a moving average does, and that does not reach its rows. Give the table an optimiser, "
                "or freeze it with requires_grad_(False) and skip that parameter"
            )
        if self._step == 0 and not self._is_copy and not math.isclose(values[0], _MARK, rel_tol=0.02):
            self.stamp(0)  # a model that initialises all its parameters; rows start from the table's initializer
            return
        raise RuntimeError(
            "something wrote to the proxy_weight of a HashEmbedding, as a moving average of parameters does, and that "
            "does not reach its rows. Skip that parameter, and copy rows with load_state_dict or assign"
        )

    def set_serving(self, is_serving: bool) -> None:
        if isinstance(self.parameter, ProxyParameter):
            self.parameter.is_serving = is_serving

    def check_copies(self) -> None:
        """Finds a moving average in a copy of the model at the next step, and not only when training is over."""
        for twin in self._copies:
            twin.check_stamp()

    def convert(self, conversion: Callable[[], torch.nn.Parameter]) -> None:
        """Runs a change of dtype or device, which returns the parameter. The gradient stays float32 on the host."""
        was_intact = self._values() == self._stamp
        grad = self.pop_grad()
        self.parameter = conversion()
        if type(self.parameter) not in (torch.nn.Parameter, ProxyParameter):
            return  # FSDP has taken it, and training is refused
        self.parameter.__class__ = ProxyParameter
        if was_intact:
            self.stamp(self._step)
        if not self.parameter.is_meta:
            self.set_grad(grad)

    def pop_grad(self) -> torch.Tensor | None:
        grad: torch.Tensor | None = _GRAD.__get__(self.parameter)
        self.parameter.grad = None
        return grad

    def set_grad(self, grad: torch.Tensor | None) -> None:
        self.parameter.grad = grad

    def show(self, gradient: Gradient, stands_for_dense: bool) -> None:
        has_peers = torch.distributed.is_initialized() and torch.distributed.get_world_size() > 1
        self.parameter.grad = RowGradient.of(gradient, has_peers and not self._sharded, stands_for_dense)

    def gradient(self) -> Gradient | None:
        if isinstance(grad := self.parameter.grad, RowGradient):
            return grad.read(self._dim)
        self.refuse_foreign(grad)
        return None if grad is None else Gradient.empty(self._dim)

    @staticmethod
    def refuse_foreign(grad: torch.Tensor | None) -> None:
        """Refuses a gradient that came from no lookup. Lookups give the parameter itself only zeros."""
        if grad is not None and grad.any():
            raise RuntimeError(
                "the proxy_weight of a HashEmbedding got a gradient from something other than a lookup, such as a "
                "penalty on all parameters, and that does not reach its rows. Skip that parameter, or use weight decay"
            )
