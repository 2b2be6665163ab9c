"""The pages that hold a layer's keys and values."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch

from ..formats import Cache, QuantizedTensor
from ..formats.memory import large_zeros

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


@dataclass(frozen=True)
class FullKV:
    """The state of a layer that keeps a key and a value for every token."""

    heads: int
    size: int

    def _groups(self, bits: int) -> int:
        return self.size // math.gcd(self.size, _INT4_GROUP) if bits == 4 else 1

    def bytes_per_token(self, precision: Precision) -> int:
        bits = precision.bits
        head = self.size * bits // 8 + 4 * self._groups(bits) if bits else self.size * precision.dtype.itemsize
        return 2 * self.heads * head

    def allocate(self, pages: int, precision: Precision, recent_pages: int = 0) -> KVPages:
        """A page takes memory only once it is written. A head's keys and values lie next to each other."""
        if not precision.bits:
            return self._floats(pages, precision.dtype)
        if self.size % 2 and precision.bits == 4:
            raise ValueError(f"a 4-bit kv_cache needs an even head size, not {self.size}")
        shape = pages, self.heads, 2, PAGE_SIZE
        codes = large_zeros((*shape, self.size * precision.bits // 8), torch.int8).unbind(2)
        scales = large_zeros((*shape, self._groups(precision.bits)), torch.float32).unbind(2)
        k, v = (
            QuantizedTensor(*parts, nibbles=-1 if precision.bits == 4 else None)
            for parts in zip(codes, scales, strict=True)
        )
        return KVPages(k, v, self._floats(recent_pages, precision.dtype) if precision.recent else None)

    def _floats(self, pages: int, dtype: torch.dtype) -> KVPages:
        """Keys are stored channel by channel, so that attention loads one channel of 16 tokens as a vector."""
        keys, values = large_zeros((pages, self.heads, 2, PAGE_SIZE * self.size), dtype).unbind(2)
        return KVPages(keys.view(pages, -1, self.size, PAGE_SIZE).mT, values.view(pages, -1, PAGE_SIZE, self.size))
