"""Undoes the orders in which Paddle's `weight_quantize` lays codes out for GPUs from Turing on.

Each function takes the stored bytes, in any shape, and the matrix's number of inputs, which must be a multiple of 64.
It returns a uint8 for each code, [outputs, inputs]. The bytes of 2 or 4 outputs alternate in tiles of 64 inputs.
"""

import torch

from .codes import unpacked

TILE = 64


def _transposed_runs(x: torch.Tensor, rows: int, columns: int, unit: int = 1) -> torch.Tensor:
    """Reads each run of the flat `x` as a matrix [rows, columns] of `unit` elements, and transposes it."""
    return x.view(-1, rows, columns, unit).transpose(1, 2).flatten()


def _untiled(x: torch.Tensor, outputs_in_tile: int, in_features: int) -> torch.Tensor:
    return _transposed_runs(x, in_features // TILE, outputs_in_tile, TILE).view(-1, in_features)


def wint8_codes(stored: torch.Tensor, in_features: int) -> torch.Tensor:
    """The code 128 means zero."""
    return _untiled(_transposed_runs(unpacked(stored.flatten(), 8), 8, 2), 2, in_features)


def wint4_codes(stored: torch.Tensor, in_features: int) -> torch.Tensor:
    """The code 8 means zero."""
    nibbles = _transposed_runs(unpacked(stored.flatten(), 4), 2, 4)
    return _untiled(_transposed_runs(nibbles, 4, 4, unit=2), 4, in_features)


def w4a8_codes(stored: torch.Tensor, in_features: int) -> torch.Tensor:
    """The codes are in two's complement."""
    nibbles = _transposed_runs(unpacked(stored.flatten(), 4), 4, 2)
    return _untiled(_transposed_runs(nibbles, 4, 2, unit=4), 4, in_features)


def w4afp8_codes(stored: torch.Tensor, in_features: int) -> torch.Tensor:
    """The code 7 means zero. Outputs do not alternate, and byte j of a tile has input j above input j + 32."""
    return unpacked(stored.flatten(), 4).view(-1, TILE // 2, 2).flip(2).transpose(1, 2).reshape(-1, in_features)


def w4afp8_scales(stored: torch.Tensor) -> torch.Tensor:
    """Takes and returns a scale for each output. Each 16 are stored in the order 0, 8, 1, 9 and so on."""
    return _transposed_runs(stored, 8, 2)
