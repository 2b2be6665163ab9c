"""Load balancing for expert parallelism (EPLB): which logical expert lies in which physical slot.

Each rank owns a run of slots, and a busy expert may have replicas in several.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from .communicator import Communicator
from .dispatcher import Dispatcher


@dataclass
class ExpertParallelism:
    """The settings of expert parallelism, and the statistics that its layers keep."""

    communicator: Communicator
    redundant: int  # slots in each layer beyond one for each expert
    rebalance_tokens: int | None  # between two looks at a layer's load
    dispatcher: Dispatcher | None = None  # if each rank has tokens of its own
    moves: int = 0  # experts copied to other slots so far
    # By name, each layer's (layout, loads, cuts). It counts its loads in place.
    layers: dict[str, tuple[np.ndarray, np.ndarray, Sequence[int]]] = field(default_factory=dict)

    def worst_imbalance(self) -> float:
        """Returns the highest `imbalance` of any layer. Any thread may ask, even during a step."""
        return max([1.0, *(imbalance(*layer) for layer in self.layers.values())])


def first_layout(experts: int, cuts: Sequence[int]) -> np.ndarray:
    """Returns the expert in each slot, before any load is known. Rank r owns slots `cuts[r]` to `cuts[r + 1]`."""
    return np.arange(cuts[-1]) % experts


def imbalance(layout: np.ndarray, loads: np.ndarray, cuts: Sequence[int]) -> float:
    """Returns the busiest rank's load over the mean. An expert's replicas share its load evenly."""
    each = np.add.reduceat((loads / np.bincount(layout))[layout], cuts[:-1])
    return float(each.max() / each.mean()) if each.any() else 1.0


def _replicas(loads: np.ndarray, slots: int, ranks: int) -> np.ndarray:
    counts = np.ones(len(loads), np.int64)
    for _ in range(slots - len(loads)):
        counts[np.where(counts < ranks, loads / counts, -1).argmax()] += 1
    return counts


def _even_out(assigned: list[list[int]], weights: np.ndarray) -> None:
    """Swaps an expert of the busiest rank with another rank's, while that lowers the busier of the two."""
    for _ in range(sum(map(len, assigned))):
        totals = np.array([weights[experts].sum() for experts in assigned])
        busiest = int(totals.argmax())
        best = totals[busiest] * (1 - 1e-9)
        swap = None
        for other, experts in enumerate(assigned):
            moved = weights[assigned[busiest]][:, None] - weights[experts]
            peaks = np.maximum(totals[busiest] - moved, totals[other] + moved)
            if other != busiest and peaks.min() < best:
                best = peaks.min()
                swap = (other, *np.unravel_index(peaks.argmin(), peaks.shape))
        if swap is None:
            return
        other, i, j = swap
        assigned[busiest][i], assigned[other][j] = assigned[other][j], assigned[busiest][i]


def balanced_layout(old: np.ndarray, loads: np.ndarray, cuts: Sequence[int]) -> np.ndarray:
    """Returns the expert in each slot, for these `loads`.

    Spare slots go to the highest load per replica. Then each replica, heaviest first, goes to the lightest rank.
    """
    capacities = np.diff(cuts)
    counts = _replicas(loads, len(old), len(capacities))
    weights = loads / counts
    totals = np.zeros(len(capacities))
    assigned: list[list[int]] = [[] for _ in capacities]
    for expert in sorted(np.repeat(np.arange(len(loads)), counts).tolist(), key=lambda expert: -weights[expert]):
        free = (rank for rank in range(len(capacities)) if len(assigned[rank]) < capacities[rank])
        rank = min(free, key=lambda rank: (expert in assigned[rank], totals[rank]))
        assigned[rank].append(expert)
        totals[rank] += weights[expert]
    _even_out(assigned, weights)

    layout = np.full_like(old, -1)
    for experts, (start, stop) in zip(assigned, itertools.pairwise(cuts), strict=True):
        for slot in range(start, stop):  # an expert that stays on its rank keeps its slot
            if old[slot] in experts:
                layout[slot] = old[slot]
                experts.remove(old[slot])
        layout[start:stop][layout[start:stop] < 0] = experts
    return layout


def moves_between(old: np.ndarray, new: np.ndarray, cuts: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
    """Returns the source and target slots of the copies that turn the layout `old` into `new`.

    They are in order of source rank and then of target. A rank copies from itself if it can.
    """
    rank_of = np.repeat(np.arange(len(cuts) - 1), np.diff(cuts))
    targets = np.flatnonzero(old != new)
    sources = np.array(
        [min(np.flatnonzero(old == new[t]), key=lambda slot: rank_of[slot] != rank_of[t]) for t in targets], np.int64
    )
    order = np.argsort(rank_of[sources], kind="stable")
    return sources[order], targets[order]
