"""Chooses the processors on which each thread of the team runs, and the NUMA nodes that hold the weights.

Threads are pinned to cores only if they take every core. With fewer, any choice of cores could be another process's
choice too, so they are at most spread evenly over the nodes.
"""

import collections
import contextlib
import ctypes
import functools
import itertools
import os
import threading
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from ..host import Core, allowed_cpus, memory_nodes, openmp_places, physical_cores, worthwhile_cores
from .numa import Node, has_memory_policy, set_affinity

MAX_NODES = 64

_current_cpu = getattr(ctypes.CDLL(None), "sched_getcpu", lambda: -1)


class Share(NamedTuple):
    """This process's place among the ranks on this machine."""

    rank: int = 0
    ranks: int = 1


class Slot(NamedTuple):
    """Where one thread runs."""

    cpus: frozenset[int]
    home: int = 0  # the index, in the binding's `nodes`, of the node whose weights it reads first


class Binding(NamedTuple):
    level: Literal["core", "node", "none"]  # to what each thread is pinned
    slots: tuple[Slot, ...]  # one for each thread
    cpus: frozenset[int]  # on which any further thread runs
    nodes: tuple[Node, ...] = ()  # each holds an equal part of every weight. With none, the system places them
    reason: str = ""  # why threads are not pinned to cores


def _cpus_of(cores: Sequence[Core]) -> frozenset[int]:
    return frozenset(cpu for core in cores for cpu in core.cpus)


def _by_node(cores: Sequence[Core]) -> dict[int, list[Core]]:
    groups = collections.defaultdict(list)
    for core in cores:
        groups[core.node].append(core)
    return groups


def _interleaved(cores: Sequence[Core]) -> list[Core]:
    """Takes a core from each node in turn, so that the first few threads are spread as evenly as all."""
    return [core for turn in itertools.zip_longest(*_by_node(cores).values()) for core in turn if core]


def share_of(cores: Sequence[Core], share: Share) -> list[Core]:
    """Returns a rank's cores. They are consecutive, so they lie on as few nodes as they can."""
    worthwhile = worthwhile_cores(cores)
    return worthwhile[len(worthwhile) * share.rank // share.ranks : len(worthwhile) * (share.rank + 1) // share.ranks]


def _nodes_for(chosen: Sequence[Core], cores: Sequence[Core]) -> tuple[Node, ...]:
    """Returns the nodes of the `chosen` cores, but for any with too few of them to read an equal part of a weight."""
    counts = collections.Counter(core.node for core in chosen)
    numbers = sorted(node for node, count in counts.items() if 2 * count >= max(counts.values()))
    return tuple(Node(number=node, cpus=_cpus_of(_by_node(cores)[node])) for node in numbers[:MAX_NODES])


def plan(cores: Sequence[Core], threads: int, *, share: Share, proc_bind: str, places_weights: bool) -> Binding:
    """Binds `threads` threads to some of `cores`.

    proc_bind: OpenMP's policy, such as "close", "spread" or "false", or "" if the user has given none.
    places_weights: whether there are several nodes, and the choice among them is ours.
    """

    def unpinned(among: Sequence[Core], reason: str) -> Binding:
        cpus = _cpus_of(among)
        return Binding(level="none", slots=(Slot(cpus),) * threads, cpus=cpus, reason=reason)

    if proc_bind == "false":
        return unpinned(cores, "OMP_PROC_BIND is false")
    own = share_of(cores, share)
    if threads > len(own):
        if share.ranks > 1 or threads > len(cores):
            return unpinned(cores, "there are more threads than cores")
        own = list(cores)  # the user wants slow cores too
    groups = _by_node(own)
    is_pinned = threads == len(own) or bool(proc_bind)
    reason = "" if is_pinned else "other processes may use the spare cores"
    if is_pinned:
        chosen = [own[index * len(own) // threads] for index in range(threads)] if proc_bind == "spread" else own
        chosen = _interleaved(chosen[:threads])
    elif len(groups) > 1 and threads >= len(groups) and threads > max(map(len, groups.values())):
        chosen = _interleaved(own)[:threads]
    elif len(groups) == 1 and share.ranks > 1 and places_weights:
        chosen = own[:threads]
    else:
        return unpinned(cores, reason)
    nodes = _nodes_for(chosen, cores) if places_weights else ()
    homes = {node.number: index for index, node in enumerate(nodes)}
    node_cpus = {node: _cpus_of(members) for node, members in _by_node(cores).items()}
    slots = tuple(
        Slot(
            cpus=core.cpus if is_pinned else node_cpus[core.node], home=homes.get(core.node, index % (len(nodes) or 1))
        )
        for index, core in enumerate(chosen)
    )
    return Binding(level="core" if is_pinned else "node", slots=slots, cpus=_cpus_of(cores), nodes=nodes, reason=reason)


_share = Share()
_shared_out: frozenset[int] = frozenset()  # the affinity from before `take_share`, if that has narrowed it


@functools.cache
def _places_weights() -> bool:
    return len(memory_nodes()) > 1 and not has_memory_policy()


@functools.lru_cache(maxsize=64)
def _binding(allowed: frozenset[int], threads: int, share: Share) -> Binding:
    if not hasattr(os, "sched_setaffinity"):
        return Binding(level="none", slots=(Slot(allowed),) * threads, cpus=allowed, reason="the system cannot pin")
    proc_bind = os.environ.get("OMP_PROC_BIND", "").partition(",")[0].strip().lower()
    if proc_bind != "false":
        proc_bind = (proc_bind or "true") if openmp_places() else ""
    return plan(physical_cores(allowed), threads, share=share, proc_bind=proc_bind, places_weights=_places_weights())


def binding_for(threads: int) -> Binding:
    """Returns the binding of a team of `threads`, within the calling thread's affinity as it is now."""
    return _binding(_shared_out or allowed_cpus(), threads, _share)


def weight_nodes(threads: int) -> tuple[Node, ...]:
    """Returns the nodes that each hold an equal part of a weight, for a team of `threads`."""
    return binding_for(threads).nodes if _places_weights() else ()


def take_share(share: Share) -> None:
    """Binds later teams within a rank's share of the cores.

    The first rank's calling thread is the user's, and stays as it is. That of any other only ever serves the first, so
    it moves to its own nodes, or off the place where OpenMP has put those of all ranks.
    """
    global _share, _shared_out
    _share = share
    allowed = _shared_out or allowed_cpus()
    cores = physical_cores(allowed)
    own = share_of(cores, share)
    if not (share.rank and own):
        return
    if openmp_places():
        set_affinity(0, _cpus_of(own))
    elif nodes := weight_nodes(len(own)):
        _shared_out = allowed
        set_affinity(0, _cpus_of(own).union(*(node.cpus for node in nodes)))


def give_up_share(share: Share | None) -> None:
    """Undoes `take_share`, unless another share has been taken since."""
    global _share
    if _share is share:
        _share = Share()


@contextlib.contextmanager
def unconfined() -> Iterator[None]:
    """Inside the block, a process that this thread starts inherits all of OpenMP's places, and not only the first."""
    if not (openmp_places() and hasattr(os, "sched_getaffinity")):
        yield
        return
    before = os.sched_getaffinity(0)
    set_affinity(0, openmp_places())
    try:
        yield
    finally:
        set_affinity(0, before)


class Pinner:
    """Pins a team's helpers, which are threads 1 and up.

    Thread 0 is whoever calls. It is never pinned, since the threads and processes that it starts would inherit that.
    Instead it gets the slot in which it happens to run, and the helper that had this slot takes the free one.
    """

    def __init__(self) -> None:
        self._helpers: list[int] = []  # native ids
        self._binding: Binding | None = None
        self._slots: list[Slot] = []

    def add(self, helper: threading.Thread) -> None:
        assert helper.native_id is not None
        self._helpers.append(helper.native_id)
        self._binding = None

    def home(self, thread: int) -> int:
        return self._slots[thread].home if thread < len(self._slots) else 0

    def update(self, threads: int) -> bool:
        """Follows changes in the number of threads, the caller's affinity and its core. Returns whether any moved."""
        binding = binding_for(threads)
        moved: Sequence[int] = ()
        if binding is not self._binding:
            self._binding = binding
            first = os.getpid() % threads  # a small launch takes only the first helpers, so processes differ in those
            self._slots = [*binding.slots[first:], *binding.slots[:first]]
            moved = range(1, len(self._helpers) + 1)
        slots = self._slots
        cpu = _current_cpu()
        if cpu not in slots[0].cpus and (other := next((i for i, slot in enumerate(slots) if cpu in slot.cpus), 0)):
            slots[0], slots[other] = slots[other], slots[0]
            moved = moved or [other]
        for thread in moved:
            if thread <= len(self._helpers):
                set_affinity(self._helpers[thread - 1], slots[thread].cpus if thread < threads else binding.cpus)
        return bool(moved)


def _ranges(numbers: frozenset[int]) -> str:
    """Writes numbers in the form that `taskset` reads, such as "0-3,8"."""
    runs = itertools.groupby(enumerate(sorted(numbers)), lambda pair: pair[1] - pair[0])
    members = ([number for _, number in run] for _, run in runs)
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in members)


def describe(binding: Binding) -> list[str]:
    """Returns a line about the threads, and one for each node that holds weights."""
    cpus = _ranges(frozenset().union(*(slot.cpus for slot in binding.slots)))
    how = {"core": "one thread pinned to each core", "node": "pinned to NUMA nodes", "none": "not pinned"}
    lines = [f"{how[binding.level]}, on CPUs {cpus}" + (f" ({binding.reason})" if binding.reason else "")]
    part = f"1/{len(binding.nodes)} of the" if len(binding.nodes) > 1 else "all"
    for index, node in enumerate(binding.nodes):
        readers = sum(slot.home == index for slot in binding.slots)
        lines.append(f"node {node.number}: {part} weights, read by {readers} of the threads")
    return lines
