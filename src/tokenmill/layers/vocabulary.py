"""The vocabulary parallel embedding and the output head (`lm_head`)."""

import itertools
import warnings
from collections.abc import Iterator
from typing import cast

import torch

from ..checkpoints.tensors import RowReader
from ..formats import QUANTIZATIONS, PackedWeight, Stored
from ..formats.packing import PANEL
from ..ops.internal import searched
from .linear import Linear, ParallelLMHead, Weight
from .loader import ALL, Loader
from .quant_mix import embedding_quant, head_quant, importance_of, is_k_quant, sampled_rows

SLICE_WEIGHTS = 1 << 22  # of a table, that are read at a time


def _slices(loader: Loader, name: str, read: RowReader, rows: range, step: int, quant: str | None) -> Iterator[Stored]:
    """Yields these `rows` of a table, `step` at a time. A K-quant is rounded here, by an importance from all rows."""
    importance = None
    for start in rows[::step]:
        part = read(slice(start, min(start + step, rows.stop)))
        if isinstance(part, torch.Tensor) and quant and is_k_quant(quant):
            if importance is None:
                sample = [cast(torch.Tensor, read(slice(row, row + 1))) for row in rows[sampled_rows(len(rows))]]
                importance = importance_of(torch.cat(sample).to(loader.device))
            part = searched(name, part.to(loader.device), QUANTIZATIONS[quant], importance)
        yield part


def _storage(weight: Weight) -> list[torch.Tensor]:
    """Returns the tensors that hold a weight. The first axis of each counts its rows, or its panels of rows."""
    return [weight] if isinstance(weight, torch.Tensor) else weight.parts()


def _joined(parts: Iterator[Weight], shape: tuple[int, int]) -> Weight:
    """Concatenates the rows of `parts`, without holding them all. Each but the last must be whole panels."""
    first = next(parts)
    if isinstance(first, torch.Tensor):
        whole: Weight = first.new_empty(shape)
    else:
        whole = PackedWeight.zeros(first.format, shape, first.device)
    start = 0
    for part in itertools.chain([first], parts):
        stop = start + len(_storage(part)[0])
        for target, source in zip(_storage(whole), _storage(part), strict=True):
            target[start:stop] = source
        start = stop
    return whole


def load_embedding(loader: Loader, name: str, shape: tuple[int, int], tied: bool = False) -> Weight:
    """Returns this rank's rows of the table `name`, which is only looked up unless it is `tied` to the head.

    A table may be half of a small model, so a large one is read and packed in slices.
    """
    quant = (head_quant if tied else embedding_quant)(loader.quant)
    own = loader.shard.of(shape[0])
    step = max(SLICE_WEIGHTS // shape[1] // PANEL, 1) * PANEL
    if shape[0] <= step or loader.locate(name, shape) or (read := loader.tensors.row_reader(name, shape)) is None:
        return loader.pack(name, loader.matrix(name, shape)[own, ALL], quant, streamed=tied)
    rows = range(shape[0])[own]
    parts = (loader.pack(name, part, quant, streamed=tied) for part in _slices(loader, name, read, rows, step, quant))
    return _joined(parts, (len(rows), shape[1]))


def load_vocabulary(
    loader: Loader, embedding_name: str, head_name: str, shape: tuple[int, int], tied: bool
) -> tuple[Weight, Linear]:
    """Returns this rank's rows of the embedding and of the head. Tied weights are packed once, and serve as both."""
    tensors = loader.tensors
    if tied and embedding_name not in tensors and head_name in tensors:
        embedding_name = head_name
    if (
        tied
        and head_name in tensors
        and not torch.equal(tensors.read(embedding_name, shape), tensors.read(head_name, shape))
    ):
        warnings.warn(f"config.json ties the embeddings, but {head_name} differs from them and is used", stacklevel=1)
        tied = False
    shard = loader.shard
    packed = load_embedding(loader, embedding_name, shape, tied)
    if tied:
        head = Linear(packed, activation_dtype=loader.activation_dtype_for(packed))
    else:
        rows = loader.matrix(head_name, shape)[shard.of(shape[0]), ALL]
        head = loader.linear([head_name], rows, head_quant(loader.quant), None)
    if shard.ranks > 1:
        head = ParallelLMHead(
            weight=head.weight, transform=head.transform, activation_dtype=head.activation_dtype, shard=shard
        )
    return packed, head
