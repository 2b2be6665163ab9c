"""Copies between the blocks of paged caches."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from ... import ops
from ...ops.internal import STORED, check, guarded
from ._arguments import check_integer, renaming_errors


def _copy(caches: list[Tensor], pairs: list[tuple[int, int]], into: list[Tensor] | None = None) -> None:
    for pair in pairs:
        for block in pair:
            check_integer("a block in block_mapping", block)
    if into is None and {source for source, _ in pairs} & {target for _, target in pairs}:
        raise ValueError("block_mapping has a block that is both a source and a destination")
    sources, targets = torch.tensor(pairs, dtype=torch.int64, device=caches[0].device).view(-1, 2).T
    names = {"caches": "k_caches or v_caches"} if into is None else {"caches": "src", "into": "dst"}
    with renaming_errors(sources="block_mapping", targets="block_mapping", **names):
        ops.copy_pages(caches, sources, targets, into=into)


def _all_caches(k_caches: Sequence[Tensor], v_caches: Sequence[Tensor] | None) -> list[Tensor]:
    if not isinstance(k_caches, list | tuple) or not k_caches:
        raise ValueError("k_caches must be a list of at least one cache")
    if v_caches is not None and (not isinstance(v_caches, list | tuple) or len(v_caches) not in (0, len(k_caches))):
        raise ValueError(f"v_caches must be a list of {len(k_caches)} caches, or an empty one")
    caches = [*k_caches, *(v_caches or ())]
    for index, cache in enumerate(caches):
        check("k_caches" if index < len(k_caches) else "v_caches", cache, STORED)
    return caches


@guarded
def copy_blocks(
    k_caches: Sequence[Tensor], v_caches: Sequence[Tensor] | None, block_mapping: Mapping[int, Sequence[int]]
) -> None:
    """cache[dst] = cache[src] in every cache, for a mapping {src: [dst, ...]}."""
    if not isinstance(block_mapping, Mapping) or not all(isinstance(to, Sequence) for to in block_mapping.values()):
        raise TypeError("block_mapping must map each block to a list of blocks")
    pairs = [(source, target) for source, targets in block_mapping.items() for target in targets]
    _copy(_all_caches(k_caches, v_caches), pairs)


@guarded
def copy_blocks_out_of_place(
    k_caches: Sequence[Tensor], v_caches: Sequence[Tensor] | None, block_mapping: Mapping[int, Sequence[int]]
) -> tuple[list[Tensor], list[Tensor]]:
    """`copy_blocks` on copies of the caches, which are returned."""
    copies = [cache.clone() for cache in _all_caches(k_caches, v_caches)]
    keys = copies[: len(k_caches)]
    values = copies[len(k_caches) :]
    copy_blocks(keys, values, block_mapping)
    return keys, values


@guarded
def swap_blocks(dst: Tensor, src: Tensor, block_mapping: Mapping[int, int]) -> Tensor:
    """dst[d] = src[s] for a mapping {s: d}, also between devices. Returns `dst`."""
    check("dst", dst, STORED)
    check("src", src, STORED)
    if not isinstance(block_mapping, Mapping):
        raise TypeError("block_mapping must map each block of src to a block of dst")
    _copy([src], list(block_mapping.items()), None if dst is src else [dst])
    return dst
