"""Tensor parallelism over weights that the host has already divided."""

import contextlib
import zlib

import torch

from ...cache import ForwardBatch
from ...checkpoints import Tensors
from ...layers import Loader
from ...layers.linear import Linear, RowParallelLinear
from ...parallel import WHOLE, Communicator, Shard


class SummingLoader(Loader):
    """Reads each matrix whole, and has the results of row parallel layers summed over the ranks of `shard`."""

    def __init__(self, tensors: Tensors, shard: Shard) -> None:
        super().__init__(tensors, None, report=lambda _: None)
        self._summed_over = shard

    def row_parallel(self, name: str, shape: tuple[int, int], columns: slice, bias: bool) -> Linear:
        own, shard = super().row_parallel(name, shape, columns, bias), self._summed_over
        return own if shard.ranks == 1 else RowParallelLinear(own.weight, bias=shard.once(own.bias), shard=shard)


class Ranks:
    """What the ranks of a back end do together. Without a `communicator` there is one rank."""

    def __init__(self, communicator: Communicator | None) -> None:
        self._communicator = communicator
        self.shard = Shard(communicator.rank, communicator.ranks, communicator) if communicator else WHOLE
        self.count = self.shard.ranks

    def all_succeeding(self) -> contextlib.AbstractContextManager[None]:
        return self._communicator.all_succeeding() if self._communicator else contextlib.nullcontext()

    def _from_each(self, value: int) -> list[int]:
        return self._communicator.gather(torch.tensor([value])).tolist() if self._communicator else [value]

    def head_rows(self, own: int, vocab_size: int) -> list[int] | None:
        """Returns each rank's rows of the head, or None if each has them all."""
        rows = self._from_each(own)
        if {*rows} == {vocab_size}:
            return None
        if sum(rows) != vocab_size:
            found = " + ".join(map(str, rows))
            raise ValueError(f"lm_head.weight has shape [{found}, ...], but the embedding has {vocab_size} rows")
        return rows

    def check_same(self, batch: ForwardBatch) -> None:
        """Ranks with different batches would wait for each other, or add up rows that do not belong together."""
        if self.count > 1:
            parts = batch.input_ids, batch.positions, batch.query_starts, batch.kv_lengths, batch.output_rows
            whole = torch.cat([part.flatten() for part in (*parts, batch.slot_mappings, batch.page_tables)])
            if len({*self._from_each(zlib.crc32(whole.numpy().data))}) > 1:
                raise ValueError("the ranks were given different boost_inputs or flags")

    def joined(self, logits: torch.Tensor, head_rows: list[int]) -> torch.Tensor:
        """All-gathers the ranks' columns of the logits."""
        assert self._communicator
        return self._communicator.gather(logits.T, head_rows).T.contiguous()
