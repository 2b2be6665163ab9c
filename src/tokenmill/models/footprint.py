"""The memory that a model's weights will take, known from the headers of its files before any weight is read."""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

from ..checkpoints import Checkpoint, TensorInfo
from ..formats import QUANTIZATIONS
from ..layers.quant_mix import embedding_quant, head_quant, projection_quant
from ..layers.vocabulary import SLICE_WEIGHTS
from .base import Model
from .mtp import MTPHead

_SUGGESTED = ("q8_0", "q6_k", "q5_k", "q4_k", "q4_0")  # the more accurate first
_HEAD = re.compile(r"(lm_head|output_layer|^output)\.weight$")
_EMBEDDING = re.compile(r"(embed_tokens|\.(word_)?embeddings|\.wte|^token_embd)\.weight$")
_TABLE = re.compile(r"(embed_tokens_per_layer|per_layer_token_embd)\.weight$")  # never tied to the head
_SLICED = re.compile(r"(embed_tokens(_per_layer)?|\.(word_)?embeddings|\.wte|token_embd)\.weight\b")
_EXPERT = re.compile(r"\.experts\.|_exps\.|block_sparse_moe\.(in|out)put_linear\.")
_CACHE_SHARE = 0.1  # of the memory, which a suggested quant should leave free


class Split(NamedTuple):
    """Among how many ranks weights are divided."""

    dense: int = 1
    experts: int = 1


_UNSPLIT = Split()


def in_units(size: float) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"


def _packed_bytes(tensor: TensorInfo, quant: str | None, tied: bool) -> float:
    if _HEAD.search(tensor.name) or (tied and _EMBEDDING.search(tensor.name)):
        quant = head_quant(quant)
    elif _EMBEDDING.search(tensor.name) or _TABLE.search(tensor.name):
        quant = embedding_quant(quant)
    else:
        quant = projection_quant(quant, tensor.name)
    if quant is None or not tensor.is_float or len(tensor.shape) < 2:
        return tensor.nbytes
    return math.prod(tensor.shape) * QUANTIZATIONS[quant].bits_per_weight / 8


def _bytes_read_at_once(tensor: TensorInfo) -> float:
    """Stacks are read a matrix at a time, and tables in slices."""
    if _SLICED.search(tensor.name):
        return tensor.nbytes / max(math.prod(tensor.shape) / SLICE_WEIGHTS, 1)
    return tensor.nbytes / max(math.prod(tensor.shape[:-2]), 1)


def loading_bytes(tensors: Sequence[TensorInfo], quant: str | None, split: Split = _UNSPLIT) -> int:
    """Returns the bytes that one rank needs: its packed weights, and the largest matrix as it is stored."""
    tied = not any(_HEAD.search(tensor.name) for tensor in tensors)
    packed = sum(
        _packed_bytes(tensor, quant, tied) / (split.experts if _EXPERT.search(tensor.name) else split.dense)
        for tensor in tensors
    )
    return int(packed + max(map(_bytes_read_at_once, tensors), default=0))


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
        if checkpoint.gguf_file and isinstance(model, MTPHead):
            continue  # the whole file has been counted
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
