"""The state of recurrent layers, which has one size however long the sequence, and who owns which slot of it."""

import collections
import math
from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple

import torch

from ..runtime.memory import CPU, large_zeros


class StateSlots(NamedTuple):
    inputs: torch.Tensor  # [slots, taps - 1, channels]: what the convolution saw last
    memory: torch.Tensor  # [slots, heads, key size, value size]


@dataclass(frozen=True)
class RecurrentState:
    inputs: tuple[int, int]
    memory: tuple[int, int, int]

    @property
    def bytes_per_slot(self) -> int:
        return 4 * (math.prod(self.inputs) + math.prod(self.memory))

    def allocate(self, slots: int, device: torch.device = CPU) -> StateSlots:
        shapes = self.inputs, self.memory
        return StateSlots(*(large_zeros((slots, *shape), torch.float32, device) for shape in shapes))


class SlotPool:
    """Hands out slot numbers, and keeps snapshots under the page pool's names for prefixes.

    It moves no data: whoever runs the next step first carries out `copies`, in order.
    """

    def __init__(self, working: int, snapshots: int) -> None:
        self.capacity = working + snapshots
        self._most_snapshots = snapshots
        self.copies: list[tuple[int, int]] = []  # (source, target)
        self._free = list(reversed(range(self.capacity)))
        self._snapshots: collections.OrderedDict[Hashable, int] = collections.OrderedDict()  # the oldest use first

    def __contains__(self, prefix: Hashable) -> bool:
        return prefix in self._snapshots

    def take(self) -> int:
        return self._free.pop()

    def give_back(self, slot: int) -> None:
        self._free.append(slot)

    def duplicate(self, slot: int) -> int:
        copy = self.take()
        self.copies.append((slot, copy))
        return copy

    def save(self, prefix: Hashable, slot: int) -> None:
        if prefix not in self._snapshots:
            if len(self._snapshots) == self._most_snapshots:
                self.give_back(self._snapshots.popitem(last=False)[1])
            self._snapshots[prefix] = self.duplicate(slot)

    def resume(self, prefix: Hashable) -> int:
        self._snapshots.move_to_end(prefix)
        return self.duplicate(self._snapshots[prefix])

    def forget(self) -> None:
        self._free += self._snapshots.values()
        self._snapshots.clear()
        self.copies.clear()
