"""What the scheduler knows of a sequence, of the request that it belongs to, and of the client that sent that."""

import collections
from collections.abc import Hashable, Iterable, Sequence

from ..cache import CachedSequence


class Share:
    """How many sequences a client or a request has in the scheduler."""

    def __init__(self) -> None:
        self.running = 0
        self.unfinished = 0  # running or waiting


class SequenceGroup(Share):
    """The sequences of one request, which take turns with other requests as one."""

    def __init__(self, client: Hashable = None) -> None:
        super().__init__()
        self.client = client
        self.client_share = Share()  # the scheduler replaces it by the one that the client's groups have in common
        self.waiting: collections.OrderedDict[SequenceState, int] = (
            collections.OrderedDict()
        )  # with its tokens to compute
        self.waiting_tokens = 0  # the sum of those
        self.prompt_tokens = 0
        self.last_prefill = 0  # the number of the last step that gave it a turn
        self.next_claim = 0  # and of the first in which it may try to displace another's sequence

    @property
    def paused(self) -> bool:
        """Whether its reader has fallen behind, so that nothing more is to be generated for now."""
        return False

    def enqueue(self, sequence: "SequenceState", tokens: int, *, first: bool = False) -> None:
        self.waiting[sequence] = tokens
        self.waiting.move_to_end(sequence, last=not first)
        self.waiting_tokens += tokens

    def dequeue(self, sequence: "SequenceState") -> None:
        self.waiting_tokens -= self.waiting.pop(sequence)


class SequenceState(CachedSequence):
    """One output in the making, from the scheduler's side."""

    indivisible: Sequence[range] = ()  # spans of tokens that attend both ways, so that no step may end inside one

    def __init__(
        self, tokens: Iterable[int], cache_salt: Hashable = 0, group: SequenceGroup | None = None, max_tokens: int = 0
    ) -> None:
        """It may grow by `max_tokens`."""
        super().__init__(tokens, cache_salt)
        self.group = group or SequenceGroup()
        self.max_length = len(self.tokens) + max_tokens
        self.is_running = False
        self.cached_tokens: int | None = None  # that were in the cache when it first ran
        self.preempted_at = 0  # the most that it had computed before a preemption
        self.protected_until = 0  # it is not displaced for its size before it has computed so many

    @property
    def blocked(self) -> bool:
        """Whether it must sit out the next step."""
        return self.group.paused

    @property
    def stalled(self) -> bool:
        """Whether it may be blocked for long, so that any other request may have its place."""
        return self.group.paused

    @property
    def is_prepared(self) -> bool:
        """Whether it can run at once, and would not itself stall in a place that it was given."""
        return True

    @property
    def token_cost(self) -> int:
        """How much of a step's budget each of its prompt tokens takes."""
        return 1

    def chunk_end(self, stop: int, *, may_overrun: bool) -> int:
        """Returns where a step that has room up to `stop` ends, which may leave it no token unless it `may_overrun`."""
        span = next((span for span in self.indivisible if span.start < stop < span.stop), None)
        if span is None:
            return stop
        return span.stop if may_overrun and span.start <= self.computed else max(span.start, self.computed)

    def must_wait(self) -> bool:
        """Whether admission must wait, for example until an earlier sample has scored the prompt."""
        return self.blocked
