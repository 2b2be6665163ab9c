"""The pages that hold a layer's keys and values."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from ..formats.memory import large_zeros

PAGE_SIZE = 16


class KVPages(NamedTuple):
    k: torch.Tensor  # [pages, heads, PAGE_SIZE, size]
    v: torch.Tensor


@dataclass(frozen=True)
class FullKV:
    """The state of a layer that keeps a key and a value for every token."""

    heads: int
    size: int

    def bytes_per_token(self, dtype: torch.dtype) -> int:
        return 2 * self.heads * self.size * dtype.itemsize

    def allocate(self, pages: int, dtype: torch.dtype) -> KVPages:
        """A page takes memory only once it is written.

        A head's keys and values lie next to each other. Keys are stored channel by channel, so that attention loads
        one channel of 16 tokens as a vector and reads the cache in place.
        """
        memory = large_zeros((pages, self.heads, 2, PAGE_SIZE * self.size), dtype)
        keys, values = memory.unbind(2)
        return KVPages(keys.view(pages, -1, self.size, PAGE_SIZE).mT, values.view(pages, -1, PAGE_SIZE, self.size))
