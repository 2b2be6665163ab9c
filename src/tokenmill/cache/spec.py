"""What a layer keeps between steps, and the tensors that hold it."""

import abc
import math
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeAlias

import torch

from ..formats import Cache, QuantizedTensor
from ..runtime.devices import is_gpu
from ..runtime.memory import CPU, large_zeros

PAGE_SIZE = 16
_INT4_GROUP = 32


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


class Precision(NamedTuple):
    """How keys and values are stored."""

    dtype: torch.dtype  # of the floats, or of the recent tokens beside codes
    bits: int = 0  # of the codes; 0 if there are none
    recent: int = 0  # at least so many of a sequence's last tokens are also kept as floats
    is_fp8: bool = False  # whether the codes are float8_e4m3fn


PRECISIONS = {
    "auto": Precision(torch.float16),
    "f16": Precision(torch.float16),
    "bf16": Precision(torch.bfloat16),
    "f32": Precision(torch.float32),
    "fp8": Precision(torch.float16, bits=8, is_fp8=True),
    "int8": Precision(torch.float16, bits=8),
    "int4": Precision(torch.float16, bits=4),
    "mixed": Precision(torch.float16, bits=4, recent=128),
}


class Visibility(NamedTuple):
    """Which earlier keys a query sees: all, a sliding window of them, or those of its own chunk."""

    window: int | None = None  # keys, with the query's own
    chunk: int | None = None

    @property
    def reach(self) -> int | None:
        """The most keys that a query sees, or None if it sees all."""
        return min(filter(None, self), default=None)

    def first_key(self, position: int) -> int:
        """Returns the first position that a query sees, at `position` or later."""
        in_window = max(position - self.window + 1, 0) if self.window else 0
        in_chunk = position - position % self.chunk if self.chunk else 0
        return max(in_window, in_chunk)


class KVPages(NamedTuple):
    """One layer's paged keys and values."""

    k: Cache  # [pages, kv_heads, PAGE_SIZE, head_dim]
    v: Cache
    group: int = 0  # which of a batch's page tables is this layer's
    recent: "KVPages | None" = None  # the floats of a mixed-precision cache, in pages of their own


class StateSlots(NamedTuple):
    """One recurrent layer's state, in a slot for each sequence or snapshot.

    A step with draft tokens also writes what updates the state to the `journal`. If a draft is rejected, the accepted
    tokens are applied to a backup from there, without a second pass through the model.
    """

    conv_state: torch.Tensor  # [slots, taps - 1, channels]: what the convolution saw last
    ssm_state: torch.Tensor  # [slots, heads, key_dim, value_dim]
    journal: tuple[torch.Tensor, ...] = ()  # [tokens, width] for each of the update's inputs


def _scales_per_head(head_dim: int, bits: int) -> int:
    return head_dim // math.gcd(head_dim, _INT4_GROUP) if bits == 4 else 1


def _bytes_per_head(head_dim: int, precision: Precision) -> int:
    if not precision.bits:
        return head_dim * precision.dtype.itemsize
    return head_dim * precision.bits // 8 + 4 * _scales_per_head(head_dim, precision.bits)


def _quantized(
    pages: int, heads: int, parts: int, head_dim: int, precision: Precision, device: torch.device
) -> list[QuantizedTensor]:
    """Returns `parts` caches, which lie next to each other for each page and head."""
    bits = precision.bits
    if head_dim % 2 and bits == 4:
        raise ValueError(f"a 4-bit kv_cache needs an even head size, not {head_dim}")
    shape = pages, heads, parts, PAGE_SIZE
    dtype = torch.float8_e4m3fn if precision.is_fp8 else torch.int8
    codes = large_zeros((*shape, head_dim * bits // 8), torch.int8, device).view(dtype).unbind(2)
    scales = large_zeros((*shape, _scales_per_head(head_dim, bits)), torch.float32, device).unbind(2)
    return [QuantizedTensor(*pair, nibbles=-1 if bits == 4 else None) for pair in zip(codes, scales, strict=True)]


def _by_channel(keys: torch.Tensor) -> torch.Tensor:
    """Lays each page out channel by channel, so that the CPU's attention loads one channel of 16 tokens as a vector."""
    return keys.view(*keys.shape[:2], -1, PAGE_SIZE).mT


@dataclass(frozen=True)
class PagedCacheSpec(abc.ABC):
    """A layer that keeps something for each token that it can still see."""

    visibility: Visibility = field(default=Visibility(), kw_only=True)

    @abc.abstractmethod
    def bytes_per_token(self, precision: Precision) -> int: ...

    @abc.abstractmethod
    def _floats(self, pages: int, dtype: torch.dtype, device: torch.device) -> list[Cache]: ...

    @abc.abstractmethod
    def _codes(self, pages: int, precision: Precision, device: torch.device) -> list[Cache]: ...

    def allocate(
        self, pages: int, precision: Precision, recent_pages: int = 0, device: torch.device = CPU, group: int = 0
    ) -> KVPages:
        """On the CPU, a page takes memory only once it is written."""
        if not precision.bits:
            k, v = self._floats(pages, precision.dtype, device)
            return KVPages(k, v, group)
        k, v = self._codes(pages, precision, device)
        if not precision.recent:
            return KVPages(k, v, group)
        recent_k, recent_v = self._floats(recent_pages, precision.dtype, device)
        return KVPages(k, v, group, recent=KVPages(recent_k, recent_v))


@dataclass(frozen=True)
class KVCacheSpec(PagedCacheSpec):
    """A key and a value for each KV head."""

    num_kv_heads: int
    head_dim: int
    # The checkpoint's, [2, num_kv_heads], for an FP8 cache. Without them, each token and head finds its own.
    fp8_scales: torch.Tensor | None = field(default=None, compare=False)

    def bytes_per_token(self, precision: Precision) -> int:
        return 2 * self.num_kv_heads * _bytes_per_head(self.head_dim, precision)

    def _floats(self, pages: int, dtype: torch.dtype, device: torch.device) -> list[Cache]:
        keys, values = large_zeros((pages, self.num_kv_heads, 2, PAGE_SIZE, self.head_dim), dtype, device).unbind(2)
        return [keys if is_gpu(device) else _by_channel(keys), values]

    def _codes(self, pages: int, precision: Precision, device: torch.device) -> list[Cache]:
        keys, values = _quantized(pages, self.num_kv_heads, 2, self.head_dim, precision, device)
        if not (is_gpu(device) or precision.bits == 4):
            keys = replace(keys, codes=_by_channel(keys.codes))
        if self.fp8_scales is None:
            return [keys, values]
        scales = self.fp8_scales.to(device).view(2, 1, -1, 1, 1)
        return [replace(keys, scales=scales[0], static=True), replace(values, scales=scales[1], static=True)]


@dataclass(frozen=True)
class LatentCacheSpec(PagedCacheSpec):
    """MLA's one latent for all heads, in the place of the keys, and its one rotated key, in the place of the values."""

    kv_lora_rank: int
    rope_dim: int

    def bytes_per_token(self, precision: Precision) -> int:
        return _bytes_per_head(self.kv_lora_rank, precision) + _bytes_per_head(self.rope_dim, precision)

    def _floats(self, pages: int, dtype: torch.dtype, device: torch.device) -> list[Cache]:
        both = large_zeros((pages, 1, PAGE_SIZE, self.kv_lora_rank + self.rope_dim), dtype, device)
        return [both[..., : self.kv_lora_rank], both[..., self.kv_lora_rank :]]

    def _codes(self, pages: int, precision: Precision, device: torch.device) -> list[Cache]:
        latents = _quantized(pages, 1, 1, self.kv_lora_rank, precision, device)
        return [*latents, *_quantized(pages, 1, 1, self.rope_dim, precision, device)]


@dataclass(frozen=True)
class RecurrentCacheSpec:
    """A layer whose float32 state has one size, however long the sequence."""

    conv_shape: tuple[int, int]
    ssm_shape: tuple[int, int, int] = (0, 0, 0)  # empty in a layer that has only a convolution
    journal_widths: tuple[int, ...] = ()

    @property
    def bytes_per_slot(self) -> int:
        return 4 * (math.prod(self.conv_shape) + math.prod(self.ssm_shape))

    def allocate(self, slots: int, device: torch.device = CPU, journal_rows: int = 0) -> StateSlots:
        return StateSlots(
            conv_state=large_zeros((slots, *self.conv_shape), torch.float32, device),
            ssm_state=large_zeros((slots, *self.ssm_shape), torch.float32, device),
            journal=tuple(large_zeros((journal_rows, width), torch.float32, device) for width in self.journal_widths),
        )


@dataclass(frozen=True)
class SharedCacheSpec:
    """A layer that writes nothing, and attends over the keys and values of an earlier one."""

    layer: int


@dataclass(frozen=True)
class NoCacheSpec:
    """A layer that takes each token alone, and so keeps nothing."""


# What a layer keeps, and what holds it.
CacheSpec: TypeAlias = PagedCacheSpec | RecurrentCacheSpec | SharedCacheSpec | NoCacheSpec
LayerCache: TypeAlias = KVPages | StateSlots | None
