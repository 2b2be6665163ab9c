"""The Hadamard transform."""

import torch

from ._checks import as_matrix, check_apart, check_count, check_rows, number, output, rows_to_write, write_back
from ._dispatch import operator
from ._shortcut import shortcut

_hadamard = operator("hadamard", mutates=["out"])


@shortcut
def hadamard(
    x: torch.Tensor, *, block: int | None = None, scale: float | None = None, out: torch.Tensor | None = None
) -> torch.Tensor:
    """Multiplies each run of `block` values of `x` [..., width] by scale * H. By default a run is the whole row.

    `block` is 2^k, for Sylvester's matrix, or 28 or 36 times 2^k, for the Kronecker product of Paley's matrix with it.
    H is symmetric, so with the default `scale` of 1 / sqrt(block) the transform is its own inverse.

    Returns `out`, which may be `x`, or a new tensor in x's dtype.
    """
    check_rows("x", x)
    size = int(x.shape[-1]) if block is None else block
    check_count("block", size, x.shape[-1])
    order = 28 if size % 28 == 0 else 36 if size % 36 == 0 else 1
    run = size // order
    if run & (run - 1) or x.shape[-1] % size:
        raise ValueError(f"block must be 1, 28 or 36 times a power of two, and divide x's {x.shape[-1]}, not {size}")
    scale = size**-0.5 if scale is None else number("scale", scale)
    result = output("out", out, x.shape, x.dtype, x.device)
    if out is not None:
        check_apart("out", out, or_same=True, x=x)
    _hadamard(as_matrix(x), order, run, scale, rows := rows_to_write(result))
    write_back(result, rows)
    return result
