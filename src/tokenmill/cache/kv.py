"""The pages that hold a layer's keys and values."""

import abc
import math
from dataclasses import dataclass
from typing import NamedTuple

import torch

from ..formats import Cache, QuantizedTensor
from ..runtime.devices import is_gpu
from ..runtime.memory import CPU, large_zeros

PAGE_SIZE = 16
_INT4_GROUP = 32


class Precision(NamedTuple):
    dtype: torch.dtype  # of the floats, or of the recent tokens beside codes
    bits: int = 0  # of the codes; 0 if there are none
    recent: int = 0  # at least so many of a sequence's last tokens are also kept as floats


PRECISIONS = {
    "auto": Precision(torch.float16),
    "f16": Precision(torch.float16),
    "bf16": Precision(torch.bfloat16),
    "f32": Precision(torch.float32),
    "int8": Precision(torch.float16, 8),
    "int4": Precision(torch.float16, 4),
    "mixed": Precision(torch.float16, 4, 128),
}


class KVPages(NamedTuple):
    k: Cache  # [pages, heads, PAGE_SIZE, size]
    v: Cache
    recent: "KVPages | None" = None  # in pages of their own


def _groups(size: int, bits: int) -> int:
    return size // math.gcd(size, _INT4_GROUP) if bits == 4 else 1


def _bytes(size: int, precision: Precision) -> int:
    bits = precision.bits
    return size * bits // 8 + 4 * _groups(size, bits) if bits else size * precision.dtype.itemsize


def _coded(pages: int, heads: int, parts: int, size: int, bits: int, device: torch.device) -> list[Cache]:
    """`parts` caches, which lie next to each other for each page and head."""
    if size % 2 and bits == 4:
        raise ValueError(f"a 4-bit kv_cache needs an even head size, not {size}")
    shape = pages, heads, parts, PAGE_SIZE
    codes = large_zeros((*shape, size * bits // 8), torch.int8, device).unbind(2)
    scales = large_zeros((*shape, _groups(size, bits)), torch.float32, device).unbind(2)
    return [QuantizedTensor(*pair, nibbles=-1 if bits == 4 else None) for pair in zip(codes, scales, strict=True)]


class PagedState(abc.ABC):
    """What a layer keeps for every token."""

    @abc.abstractmethod
    def bytes_per_token(self, precision: Precision) -> int: ...

    @abc.abstractmethod
    def _floats(self, pages: int, dtype: torch.dtype, device: torch.device) -> KVPages: ...

    @abc.abstractmethod
    def _codes(self, pages: int, bits: int, device: torch.device) -> list[Cache]: ...

    def allocate(self, pages: int, precision: Precision, recent_pages: int = 0, device: torch.device = CPU) -> KVPages:
        """On the CPU, a page takes memory only once it is written."""
        if not precision.bits:
            return self._floats(pages, precision.dtype, device)
        k, v = self._codes(pages, precision.bits, device)
        return KVPages(k, v, self._floats(recent_pages, precision.dtype, device) if precision.recent else None)


@dataclass(frozen=True)
class FullKV(PagedState):
    """A key and a value for each head."""

    heads: int
    size: int

    def bytes_per_token(self, precision: Precision) -> int:
        return 2 * self.heads * _bytes(self.size, precision)

    def _floats(self, pages: int, dtype: torch.dtype, device: torch.device) -> KVPages:
        """The CPU stores keys channel by channel, so that attention loads one channel of 16 tokens as a vector."""
        keys, values = large_zeros((pages, self.heads, 2, PAGE_SIZE, self.size), dtype, device).unbind(2)
        return KVPages(keys if is_gpu(device) else keys.view(pages, -1, self.size, PAGE_SIZE).mT, values)

    def _codes(self, pages: int, bits: int, device: torch.device) -> list[Cache]:
        return _coded(pages, self.heads, 2, self.size, bits, device)


@dataclass(frozen=True)
class LatentKV(PagedState):
    """One latent for all heads, in the place of the keys, and one rotated key, in the place of the values."""

    size: int
    rope_size: int

    def bytes_per_token(self, precision: Precision) -> int:
        return _bytes(self.size, precision) + _bytes(self.rope_size, precision)

    def _floats(self, pages: int, dtype: torch.dtype, device: torch.device) -> KVPages:
        both = large_zeros((pages, 1, PAGE_SIZE, self.size + self.rope_size), dtype, device)
        return KVPages(both[..., : self.size], both[..., self.size :])

    def _codes(self, pages: int, bits: int, device: torch.device) -> list[Cache]:
        return _coded(pages, 1, 1, self.size, bits, device) + _coded(pages, 1, 1, self.rope_size, bits, device)
