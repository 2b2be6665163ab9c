"""The vocabulary parallel embedding and the output head (`lm_head`)."""

import warnings

import torch

from .linear import Linear, ParallelLMHead, Weight
from .loader import ALL, Loader
from .quant_mix import embedding_quant, head_quant


def load_embedding(loader: Loader, name: str, shape: tuple[int, int], tied: bool = False) -> Weight:
    """Returns this rank's rows of the table `name`, which is only looked up unless it is `tied` to the head."""
    rows = loader.tensors.matrix(name, shape)[loader.shard.of(shape[0]), ALL]
    return loader.pack(name, rows, (head_quant if tied else embedding_quant)(loader.quant), streamed=tied)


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
        rows = tensors.matrix(head_name, shape)[shard.of(shape[0]), ALL]
        head = loader.linear([head_name], rows, head_quant(loader.quant), None)
    if shard.ranks > 1:
        head = ParallelLMHead(
            weight=head.weight, transform=head.transform, activation_dtype=head.activation_dtype, shard=shard
        )
    return packed, head
