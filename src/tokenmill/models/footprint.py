"""The memory that a model's weights will take, known from the headers of its files before any weight is read."""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

from ..checkpoints import Checkpoint, TensorInfo
from .base import Model

_BITS = {"q8_0": 8.5, "w8a8": 8.0, "q4_0": 4.5}  # for each weight, with its share of the scales
_SUGGESTED = ("q8_0", "q4_0")  # the more accurate first
_VOCABULARY = re.compile(r"(embed_tokens|lm_head|^token_embd|^output)\.weight$")  # q8_0 under every quant
_EXPERT = re.compile(r"\.experts\.|_exps\.|\.(in|out)put_linear\.")
_CACHE_SHARE = 0.1  # of the memory, which a suggested quant should leave free


class Split(NamedTuple):
    """Among how many ranks weights are divided."""

    dense: int = 1
    experts: int = 1


_UNSPLIT = Split()


def in_units(size: float) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"


def _packed_bytes(tensor: TensorInfo, quant: str | None) -> float:
    if quant is None or not tensor.is_float or len(tensor.shape) < 2:
        return tensor.nbytes
    return math.prod(tensor.shape) * _BITS["q8_0" if _VOCABULARY.search(tensor.name) else quant] / 8


def loading_bytes(tensors: Sequence[TensorInfo], quant: str | None, split: Split = _UNSPLIT) -> int:
    """Returns the bytes that one rank needs: its packed weights, and the largest matrix as it is stored."""
    packed = sum(
        _packed_bytes(tensor, quant) / (split.experts if _EXPERT.search(tensor.name) else split.dense)
        for tensor in tensors
    )
    matrices = (tensor.nbytes / max(math.prod(tensor.shape[:-2]), 1) for tensor in tensors)
    return int(packed + max(matrices, default=0))


def check_fit(
    networks: Sequence[tuple[Checkpoint, Model | None]], room: int, quant: str | None, split: Split = _UNSPLIT
) -> None:
    """Raises MemoryError unless a rank can load all `networks` in `room` bytes. A GGUF file needs no model.

    Headers are not fetched from the Hub for files that would fit twice over.
    """
    checkpoints = [checkpoint for checkpoint, _ in networks]
    if not all(one.is_downloaded for one in checkpoints) and 2 * sum(one.stored_bytes for one in checkpoints) < room:
        return
    tensors = []
    for checkpoint, model in networks:
        stored = checkpoint.inventory()
        tensors += model.held(stored) if model and not checkpoint.gguf_file else stored
    if (needed := loading_bytes(tensors, quant, split)) <= room:
        return
    sizes = {other: loading_bytes(tensors, other, split) for other in _SUGGESTED}
    fitting = [other for share in (1 - _CACHE_SHARE, 1) for other in _SUGGESTED if sizes[other] <= share * room]
    if fitting:
        advice = f'With quant="{fitting[0]}" (--quant {fitting[0]}) it needs {in_units(sizes[fitting[0]])}'
    elif min(sizes.values()) < needed:
        advice = f"No quant fits: even {min(sizes, key=sizes.__getitem__)} needs {in_units(min(sizes.values()))}"
    else:
        advice = "No quant makes it smaller"
    names = " with ".join(dict.fromkeys(checkpoint.name for checkpoint in checkpoints))
    where = " on each rank" if split != _UNSPLIT else ""
    raise MemoryError(
        f"{names} needs {in_units(needed)} of memory{where} to load, but {in_units(room)} is available. {advice}"
    )
