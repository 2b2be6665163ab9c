"""Permutes the inputs of a matmul, as GPTQ's act-order needs. It serves the layers, and is not public."""

import torch

from ..formats import Routing
from ._checks import FLOATS, INDICES, check_range, output, readable
from ._compound import check_routing, routing_of
from ._dispatch import operator
from ._shortcut import shortcut


def _check_indices(x: torch.Tensor, order: torch.Tensor, routing: Routing) -> None:
    check_range("order", order, 0, x.shape[1] - 1)
    check_routing(x, routing)


_reorder = operator("reorder", mutates=["out"], check_values=_check_indices)


@shortcut
def reorder(
    x: torch.Tensor, order: torch.Tensor, *, offsets: torch.Tensor | None = None, tokens: torch.Tensor | None = None
) -> torch.Tensor:
    """x[:, order], for floats [rows, width] and `order` [width].

    offsets, tokens: as in `quantize_rows`. With `offsets`, `order` is [experts, width].
    """
    x = readable("x", x, FLOATS, (None, None), x.device)
    routing = routing_of(offsets, tokens, x.device)
    rows, width = x.shape
    experts = () if routing.offsets is None else (routing.offsets.shape[0] - 1,)
    order = readable("order", order, INDICES, (*experts, width), x.device)
    rows = rows if routing.sources is None else routing.sources.shape[0]
    result = output("out", None, (rows, width), x.dtype, x.device)
    _reorder(x, order, routing, result)
    return result
