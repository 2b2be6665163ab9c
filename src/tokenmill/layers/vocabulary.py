"""The vocabulary parallel embedding and the output head (`lm_head`)."""

import warnings

import torch

from .linear import Linear, ParallelLMHead, Weight
from .loader import ALL, Loader


def load_vocabulary(
    loader: Loader, embedding_name: str, head_name: str, shape: tuple[int, int], tied: bool
) -> tuple[Weight, Linear]:
    """Returns this rank's rows of the embedding and of the head. Tied weights are packed once, and serve as both.

    They take 8 bits in groups of 32 under every quantisation: an error here goes straight into the logits.
    """
    quant = loader.quant and "q8_0"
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
    own = (loader.shard.of(shape[0]), ALL)
    packed = loader.pack(embedding_name, tensors.matrix(embedding_name, shape)[own], quant, streamed=tied)
    if tied:
        head = Linear(packed, activation_dtype=loader.activation_dtype_for(packed))
    else:
        head = loader.linear([head_name], tensors.matrix(head_name, shape)[own], quant, None)
    if shard.ranks > 1:
        head = ParallelLMHead(
            weight=head.weight, transform=head.transform, activation_dtype=head.activation_dtype, shard=shard
        )
    return packed, head
