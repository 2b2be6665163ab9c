"""A table's gradient, which is the dense gradient without its rows of zeros.

So whatever scales, clamps or zeroes it, or takes any norm of it, gets the same result as for `nn.Embedding`.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import torch

from ._batch import unique_keys
from ._eager import eager


class Gradient(NamedTuple):
    """A sparse gradient in coalesced form, with one row for each key."""

    keys: np.ndarray  # all different
    rows: torch.Tensor  # float32 [keys, dim]

    @staticmethod
    def empty(dim: int) -> "Gradient":
        return Gradient(keys=np.empty(0, np.int64), rows=torch.empty(0, dim, dtype=torch.float32, device="cpu"))

    @staticmethod
    def sum(parts: list["Gradient"]) -> "Gradient":
        """Adds gradients, and coalesces the keys that they share."""
        if len(parts) == 1:
            return parts[0]
        batch = unique_keys(np.concatenate([part.keys for part in parts]))
        return Gradient(keys=batch.keys, rows=batch.sum(torch.cat([part.rows for part in parts])))

    def is_finite(self) -> bool:
        """A gradient whose square overflows counts as infinite, since optimisers square it."""
        flat = self.rows.numpy().reshape(-1)  # torch's threads would spin on the cores that the update needs next
        with np.errstate(all="ignore"):
            return math.isfinite(flat.dot(flat))


def _is_zero(rows: torch.Tensor) -> bool:
    return not (rows[:1].any() or rows.any())


class RowGradient(torch.Tensor):
    """A gradient as the user's code sees it. Results of the same shape keep its keys, so that keys are never mixed."""

    row_keys: np.ndarray
    is_local: bool  # to one rank of several, whose gradients are for other keys
    zero_at: int | None = None  # its version, if the backward pass itself gave only zeros

    @staticmethod
    def of(gradient: Gradient, is_local: bool, stands_for_dense: bool) -> "RowGradient":
        """Wraps a gradient. If it `stands_for_dense`, a last row of zeros shows what befalls all other keys."""
        rows = gradient.rows
        if stands_for_dense or not len(rows):  # an empty tensor has no maximum norm
            rows = torch.from_numpy(np.concatenate([rows.numpy(), np.zeros((1, rows.shape[1]), np.float32)]))
        grad = RowGradient._tagged(rows, gradient.keys, is_local)
        if _is_zero(rows):
            grad.zero_at = grad._version
        return grad

    @staticmethod
    def _tagged(rows: torch.Tensor, keys: np.ndarray, is_local: bool) -> "RowGradient":
        grad = torch.Tensor._make_subclass(RowGradient, rows)  # the same memory, but no view
        grad.row_keys = keys
        grad.is_local = is_local
        return grad

    def read(self, dim: int) -> Gradient:
        """Returns the gradient as the user's code has left it. One that was zeroed has no keys."""
        with torch._C.DisableTorchFunctionSubclass():
            rows = self.detach()
            version = self._version
        count = len(self.row_keys)
        if rows.shape not in ((count, dim), (count + 1, dim)):
            raise RuntimeError(f"the gradient of a HashEmbedding was given another shape, {list(rows.shape)}")
        if len(rows) > count and (rows[count].abs() > 0).any():
            raise RuntimeError(
                "something was added to the gradient of a HashEmbedding, such as noise, and that does not reach the "
                "rows of other keys. Skip its proxy_weight"
            )
        if version != self.zero_at and _is_zero(rows):
            return Gradient.empty(dim)
        return Gradient(keys=self.row_keys, rows=rows[:count].to("cpu", torch.float32).contiguous())

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        """It is saved as a plain tensor."""
        return self.as_subclass(torch.Tensor).__reduce_ex__(protocol)

    @classmethod
    @eager
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        gradients = [x for x in (*args, *kwargs.values()) if isinstance(x, RowGradient)]
        first = gradients[0] if gradients else None  # there is none if all are in lists, as for `foreach`
        if first is not None:
            if first.is_local and getattr(function, "__module__", None) == "torch.distributed.distributed_c10d":
                raise RuntimeError("the ranks' gradients of a HashEmbedding are for different keys; give it a group")
            if not all(np.array_equal(other.row_keys, first.row_keys) for other in gradients[1:]):
                raise RuntimeError("these gradients of a HashEmbedding are for different keys; let backward add them")
        with torch._C.DisableTorchFunctionSubclass():
            result = function(*args, **kwargs)
            if first is not None and type(result) is torch.Tensor and result.shape == first.shape:
                return cls._tagged(result, first.row_keys, first.is_local)
        return result
