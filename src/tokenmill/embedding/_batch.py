"""Deduplication of a batch's keys, and the gathers and segment sums between the unique keys and the batch."""

import secrets
from typing import Any, NamedTuple

import numpy as np
import torch

from ..kernels.cpu.rows import rows_of
from ..kernels.cpu.tables import index, vectors
from ..runtime.memory import fresh
from ._eager import eager

_SALT = secrets.randbits(63)


class UniqueKeys(NamedTuple):
    """The unique keys of a batch with their inverse indices, as from `torch.unique`, and each one's positions."""

    keys: np.ndarray  # in order of first appearance
    inverse: np.ndarray  # each of the batch's keys is keys[inverse]
    starts: np.ndarray  # key k occurs at the positions order[starts[k] : starts[k + 1]]
    order: np.ndarray

    def sum(self, rows: torch.Tensor) -> torch.Tensor:
        """Sums `rows` [batch, dim] over the repeats of each key, and returns [unique keys, dim]."""
        return segment_sum(rows, self.order, self.starts)


def unique_keys(keys: np.ndarray) -> UniqueKeys:
    """Deduplicates int64 `keys` [batch] through a hash table, so in linear time and without sorting."""
    count = len(keys)
    num_buckets = 1 << (2 * count).bit_length()
    unique = np.empty(count, np.int64)
    inverse = np.empty(count, np.int64)
    starts = np.empty(count + 2, np.int64)
    order = np.empty(count, np.int64)
    batch = index.Batch(
        size=count,
        keys=torch.from_numpy(keys),
        mask=num_buckets - 1,
        salt=_SALT,
        unique=torch.from_numpy(unique),
        inverse=torch.from_numpy(inverse),
        starts=torch.from_numpy(starts),
        order=torch.from_numpy(order),
    )
    index.deduplicate.launch(1, batch, 4 * num_buckets)
    num_unique = starts[-1]
    return UniqueKeys(keys=unique[:num_unique], inverse=inverse, starts=starts[: num_unique + 1], order=order)


def gather_rows(table: torch.Tensor, rows: np.ndarray, dim: int, missing: float = 0.0) -> torch.Tensor:
    """Returns float32 [rows, dim], the first `dim` values of each row. A negative row reads as `missing`."""
    out = fresh((len(rows), dim), torch.float32)
    reading = vectors.Reading(
        table=rows_of(table),
        width=dim,
        lanes=vectors.lanes_for(dim),
        size=len(rows),
        rows=torch.from_numpy(rows),
        missing=missing,
        out=rows_of(out),
    )
    vectors.read_rows.launch(index.tasks_for(len(rows)), reading)
    return out


def segment_sum(
    table: torch.Tensor, rows: np.ndarray, starts: np.ndarray, weights: torch.Tensor | None = None
) -> torch.Tensor:
    """Returns [segments, dim], where row r sums `weights[i] * table[rows[i]]` over `starts[r] : starts[r + 1]`."""
    num_segments = len(starts) - 1
    dim = table.shape[1]
    firsts = np.append(np.searchsorted(starts[:-1], np.arange(0, len(rows) + 1, index.KEYS_PER_TASK)), num_segments)
    out = fresh((num_segments, dim), torch.float32)
    pooling = vectors.Pooling(
        table=rows_of(table),
        width=dim,
        lanes=vectors.lanes_for(dim),
        firsts=torch.from_numpy(firsts),
        starts=torch.from_numpy(starts),
        size=len(rows),
        rows=torch.from_numpy(rows),
        weights=weights,
        out=rows_of(out),
    )
    vectors.sum_runs.launch(len(firsts) - 1, pooling)
    return out


class Expand(torch.autograd.Function):
    """Gathers the unique keys' vectors into the batch's shape. Its backward pass is a segment sum."""

    @staticmethod
    def forward(ctx: Any, table: torch.Tensor, batch: UniqueKeys, shape: torch.Size) -> torch.Tensor:
        ctx.batch = batch
        ctx.dim = table.shape[1]
        # Detached, since autograd lets nobody change a view that a function has returned.
        return gather_rows(table, batch.inverse, ctx.dim).view(*shape, ctx.dim).detach()

    @staticmethod
    @eager
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return ctx.batch.sum(gradient.reshape(-1, ctx.dim).contiguous()), None, None


class PoolBags(torch.autograd.Function):
    """Pools the unique keys' vectors into a weighted sum for each bag, as `nn.EmbeddingBag` does."""

    @staticmethod
    def forward(
        ctx: Any, table: torch.Tensor, weights: torch.Tensor | None, batch: UniqueKeys, starts: np.ndarray
    ) -> torch.Tensor:
        ctx.batch = batch
        ctx.starts = starts
        ctx.save_for_backward(table, weights)
        return segment_sum(table, batch.inverse, starts, weights)

    @staticmethod
    @eager
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        table, weights = ctx.saved_tensors
        batch = ctx.batch
        gradient = gradient.contiguous()
        bags = np.repeat(np.arange(len(gradient)), np.diff(ctx.starts))
        for_table = None
        for_weights = None
        if ctx.needs_input_grad[0]:
            in_order = None if weights is None else weights.detach()[batch.order]
            for_table = segment_sum(gradient, bags[batch.order], batch.starts, in_order)
        if ctx.needs_input_grad[1]:
            for_weights = (gradient[bags] * table[batch.inverse]).sum(1)
        return for_table, for_weights, None, None
