"""Which expert lies in which slot. Each rank owns a run of slots, and a busy expert may fill several."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from .communicator import Communicator


@dataclass
class ExpertParallelism:
    """How whole experts are spread over ranks, and how that has gone."""

    communicator: Communicator
    redundant: int  # slots in each layer beyond one for each expert
    rebalance_tokens: int | None  # between two looks at a layer's load
    moves: int = 0  # experts copied to other slots so far
    # By name, each layer's (layout, loads, cuts). It counts its loads in place.
    layers: dict[str, tuple[np.ndarray, np.ndarray, Sequence[int]]] = field(default_factory=dict)

    def worst_imbalance(self) -> float:
        """Any thread may ask, even during a step."""
        return max([1.0, *(imbalance(*layer) for layer in self.layers.values())])


def first_layout(experts: int, cuts: Sequence[int]) -> np.ndarray:
    """The expert in each slot, before any load is known. Rank r owns slots `cuts[r]` to `cuts[r + 1]`."""
    return np.arange(cuts[-1]) % experts


def imbalance(layout: np.ndarray, loads: np.ndarray, cuts: Sequence[int]) -> float:
    """The busiest rank's load over the mean. An expert's replicas share its load evenly."""
    each = np.add.reduceat((loads / np.bincount(layout))[layout], cuts[:-1])
    return float(each.max() / each.mean()) if each.any() else 1.0


def _replicas(loads: np.ndarray, slots: int, ranks: int) -> np.ndarray:
    counts = np.ones(len(loads), np.int64)
    for _ in range(slots - len(loads)):
        counts[np.where(counts < ranks, loads / counts, -1).argmax()] += 1
    return counts


def _even_out(held: list[list[int]], weights: np.ndarray) -> None:
    """Swaps an expert of the busiest rank with another rank's, while that lowers the busier of the two."""
    for _ in range(sum(map(len, held))):
        totals = np.array([weights[experts].sum() for experts in held])
        busiest = int(totals.argmax())
        best = totals[busiest] * (1 - 1e-9)
        swap = None
        for other, experts in enumerate(held):
            moved = weights[held[busiest]][:, None] - weights[experts]
            peaks = np.maximum(totals[busiest] - moved, totals[other] + moved)
            if other != busiest and peaks.min() < best:
                best = peaks.min()
                swap = (other, *np.unravel_index(peaks.argmin(), peaks.shape))
        if swap is None:
            return
        other, i, j = swap
        held[busiest][i], held[other][j] = held[other][j], held[busiest][i]


def balanced_layout(old: np.ndarray, loads: np.ndarray, cuts: Sequence[int]) -> np.ndarray:
    """Spare slots go to the highest load per replica. Then each replica, heaviest first, goes to the lightest rank."""
    room = np.diff(cuts)
    counts = _replicas(loads, len(old), len(room))
    weights = loads / counts
    totals = np.zeros(len(room))
    held: list[list[int]] = [[] for _ in room]
    for expert in sorted(np.repeat(np.arange(len(loads)), counts).tolist(), key=lambda expert: -weights[expert]):
        free = (rank for rank in range(len(room)) if len(held[rank]) < room[rank])
        rank = min(free, key=lambda rank: (expert in held[rank], totals[rank]))
        held[rank].append(expert)
        totals[rank] += weights[expert]
    _even_out(held, weights)

    layout = np.full_like(old, -1)
    for experts, (start, stop) in zip(held, itertools.pairwise(cuts), strict=True):
        for slot in range(start, stop):  # an expert that stays on its rank keeps its slot
            if old[slot] in experts:
                layout[slot] = old[slot]
                experts.remove(old[slot])
        layout[start:stop][layout[start:stop] < 0] = experts
    return layout


def moves_between(old: np.ndarray, new: np.ndarray, cuts: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
    """(source slots, target slots), in order of source rank and then of target. A rank copies from itself if it can."""
    rank_of = np.repeat(np.arange(len(cuts) - 1), np.diff(cuts))
    targets = np.flatnonzero(old != new)
    sources = np.array(
        [min(np.flatnonzero(old == new[t]), key=lambda slot: rank_of[slot] != rank_of[t]) for t in targets], np.int64
    )
    order = np.argsort(rank_of[sources], kind="stable")
    return sources[order], targets[order]
