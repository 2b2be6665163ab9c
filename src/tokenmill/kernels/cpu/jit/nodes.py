"""Work stealing by NUMA node: a thread claims the pieces whose weights lie on its own node, and then the others'.

    for turn in range(nodes):
        node = node_in_turn(scratch, turn, nodes)
        while (piece := claim_on(scratch, node)) < pieces: ...
    finish_claims(claim(a), tasks, scratch, nodes)

Every task visits every node, so all pieces are run whichever threads take part, and wherever those are.
"""

from ..simd import I64, Ptr, atomic_add, inline, pointer, view
from .team import COUNTER_STRIDE, COUNTERS, HOME


@inline
def _counter(scratch: Ptr, node: int) -> Ptr:
    return pointer(view(scratch, I64)[COUNTERS], I64) + node * COUNTER_STRIDE


@inline
def node_in_turn(scratch: Ptr, turn: int, nodes: int) -> int:
    """Returns the node whose pieces the running thread takes in this `turn`. Turn 0 is its own."""
    home: int = view(scratch, I64)[HOME]
    return (home + turn) % nodes


@inline
def claim_on(scratch: Ptr, node: int) -> int:
    """Returns 0, 1, 2 and so on across all tasks of this launch, from the counter of `node`."""
    piece: int = atomic_add(_counter(scratch, node), 1)
    return piece


@inline
def finish_claims(finished: int, tasks: int, scratch: Ptr, nodes: int) -> None:
    """Each task must end with this, given how many have `finished` before it. The last zeroes the counters."""
    if finished == tasks - 1:
        for node in range(nodes):
            _counter(scratch, node)[0] = 0
