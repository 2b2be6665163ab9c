"""Rows that a kernel skips. In a new result they are zeros, and not whatever its memory last held."""

from collections.abc import Callable
from typing import Any

import torch

from ..runtime.devices import trusted
from ._checks import on_host, within
from ._schema import tensors_in
from ._shortcut import is_rare_case


def _zero_if(skips_rows: Callable[..., bool], indices: torch.Tensor, rows: int, result: Any) -> None:
    if torch.compiler.is_compiling() or not indices.is_cpu:  # the indices cannot be read, or not without a wait
        if torch.compiler.is_compiling() or not trusted.get():
            for part in tensors_in(result):
                part.zero_()
    elif rows and is_rare_case(skips_rows, indices, rows):
        for part in tensors_in(result):
            on_host(part.view(torch.uint8)).fill(0)  # torch's threads would spin on beside the kernels' own


def _leaves_rows_out(offsets: torch.Tensor, rows: int) -> bool:
    values = offsets.tolist()
    return bool(values[0] != 0 or values[-1] != rows)


def _has_negatives(slots: torch.Tensor, rows: int) -> bool:
    return not within(slots, 0, torch.inf)


def zero_rows_of_no_expert(result: Any, offsets: torch.Tensor | None) -> None:
    """Prepares a new tensor or `QuantizedRows` [..., width] for a kernel that writes only the rows within `offsets`."""
    if offsets is not None:
        rows = 1
        for extent in result.shape[:-1]:
            rows *= extent
        _zero_if(_leaves_rows_out, offsets, rows, result)


def zero_rows_of_no_slot(result: torch.Tensor, slots: torch.Tensor) -> None:
    """Prepares a new tensor [tokens, ...] for a kernel that skips the tokens whose slot is negative."""
    _zero_if(_has_negatives, slots, result.shape[0], result)
