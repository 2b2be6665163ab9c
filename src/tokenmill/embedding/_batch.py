"""A batch's keys, without their repeats, and the sums that lead from those back to the batch."""

import secrets
from typing import Any, NamedTuple

import numpy as np
import torch

from ..kernels.cpu.rows import rows_of
from ..kernels.cpu.tables import index, vectors
from ..runtime.memory import fresh
from ._eager import eager

_SALT = secrets.randbits(63)


class Distinct(NamedTuple):
    keys: np.ndarray  # in order of first appearance
    inverse: np.ndarray  # each of the batch's keys is keys[inverse]
    starts: np.ndarray  # key k occurs at the positions order[starts[k] : starts[k + 1]]
    order: np.ndarray

    def sum(self, rows: torch.Tensor) -> torch.Tensor:
        """From a row for each of the batch's keys to one for each distinct key."""
        return sum_runs(rows, self.order, self.starts)


def distinct(keys: np.ndarray) -> Distinct:
    count = len(keys)
    places = 1 << (2 * len(keys)).bit_length()
    unique, inverse, starts, order = arrays = [np.empty(size, np.int64) for size in (count, count, count + 2, count)]
    batch = index.Batch(count, torch.from_numpy(keys), places - 1, _SALT, *map(torch.from_numpy, arrays))
    index.deduplicate.launch(1, batch, 4 * places)
    return Distinct(unique[: starts[-1]], inverse, starts[: starts[-1] + 1], order)


def read_rows(table: torch.Tensor, rows: np.ndarray, width: int, missing: float = 0.0) -> torch.Tensor:
    """The first `width` values of each. A negative row gives `missing`."""
    out = fresh((len(rows), width), torch.float32)
    sizes = (width, vectors.lanes_for(width), len(rows))
    reading = vectors.Reading(rows_of(table), *sizes, torch.from_numpy(rows), missing, rows_of(out))
    vectors.read_rows.launch(index.tasks_for(len(rows)), reading)
    return out


def sum_runs(
    table: torch.Tensor, rows: np.ndarray, starts: np.ndarray, weights: torch.Tensor | None = None
) -> torch.Tensor:
    """Result r is the sum of `weights[i] * table[rows[i]]`, for i from `starts[r]` to `starts[r + 1]`."""
    runs = len(starts) - 1
    width = table.shape[1]
    firsts = np.append(np.searchsorted(starts[:-1], np.arange(0, len(rows) + 1, index.KEYS_PER_TASK)), runs)
    out = fresh((runs, width), torch.float32)
    firsts_, starts_, rows_ = map(torch.from_numpy, (firsts, starts, rows))
    pooling = vectors.Pooling(
        rows_of(table), width, vectors.lanes_for(width), firsts_, starts_, len(rows), rows_, weights, rows_of(out)
    )
    vectors.sum_runs.launch(len(firsts) - 1, pooling)
    return out


class Expand(torch.autograd.Function):
    """From the distinct keys' vectors to the batch's."""

    @staticmethod
    def forward(context: Any, table: torch.Tensor, batch: Distinct, shape: torch.Size) -> torch.Tensor:
        context.batch = batch
        context.width = table.shape[1]
        # Detached, since autograd lets nobody change a view that a function has returned.
        return read_rows(table, batch.inverse, context.width).view(*shape, context.width).detach()

    @staticmethod
    @eager
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return context.batch.sum(gradient.reshape(-1, context.width).contiguous()), None, None


class PoolBags(torch.autograd.Function):
    """From the distinct keys' vectors to the weighted sum of each bag."""

    @staticmethod
    def forward(
        context: Any, table: torch.Tensor, weights: torch.Tensor | None, batch: Distinct, starts: np.ndarray
    ) -> torch.Tensor:
        context.batch = batch
        context.starts = starts
        context.save_for_backward(table, weights)
        return sum_runs(table, batch.inverse, starts, weights)

    @staticmethod
    @eager
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        table, weights = context.saved_tensors
        batch = context.batch
        gradient = gradient.contiguous()
        bags = np.repeat(np.arange(len(gradient)), np.diff(context.starts))
        for_table = None
        for_weights = None
        if context.needs_input_grad[0]:
            in_order = None if weights is None else weights.detach()[batch.order]
            for_table = sum_runs(gradient, bags[batch.order], batch.starts, in_order)
        if context.needs_input_grad[1]:
            for_weights = (gradient[bags] * table[batch.inverse]).sum(1)
        return for_table, for_weights, None, None
