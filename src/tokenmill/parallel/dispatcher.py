"""Lets data-parallel ranks agree on which layer of experts they all serve next.

They need not be at the same one, since a rank may skip a block, draft, or have nothing to do. So a round starts with
each telling all others which layer it wants. The earliest is served, and the others ask again.
"""

from typing import Protocol

import numpy as np
import torch

from .communicator import Communicator

_NO_LAYER = np.iinfo(np.int32).max
_LAYER, CHOICES, COUNTS = range(3)  # in an announcement. The counts are the rows for each of the receiver's slots


class SharedLayer(Protocol):
    device: torch.device

    def serve_others(self, heard: np.ndarray) -> None:
        """Takes part in a round with no tokens of its own."""


class Dispatcher:
    """The layers of one rank, in the same order on all."""

    def __init__(self, communicator: Communicator) -> None:
        self.communicator = communicator
        self.layers: list[SharedLayer] = []
        self.most_slots = 0  # that a rank has in any layer

    def announcement(self, layer: int) -> np.ndarray:
        """Returns a row for each rank, which says that this one wants a `layer`, so far for no token."""
        rows = np.zeros((self.communicator.ranks, COUNTS + self.most_slots), np.int32)
        rows[:, _LAYER] = layer
        return rows

    def wait_for_turn(self, announcement: np.ndarray) -> np.ndarray:
        """Serves the other ranks until the announced layer is the earliest. Returns the announcements for that one."""
        ones = [1] * self.communicator.ranks
        while True:
            sent = torch.from_numpy(announcement).to(self.layers[0].device)
            heard = self.communicator.exchange(sent, ones, ones).numpy(force=True)
            layer = heard[:, _LAYER].min()
            heard[heard[:, _LAYER] != layer] = 0
            if layer == announcement[0, _LAYER]:
                return heard
            self.layers[layer].serve_others(heard)

    def finish_step(self) -> None:
        """Serves the other ranks until all have ended their step."""
        self.wait_for_turn(self.announcement(_NO_LAYER))
