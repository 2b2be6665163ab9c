"""What the scheduler knows of a sequence, of the request that it belongs to, and of the client that sent that."""

import collections
from array import array
from collections.abc import Hashable, Iterable

from ..cache import PAGE_SIZE


class Share:
    """How many sequences a client or a request has in the scheduler."""

    def __init__(self) -> None:
        self.running = 0
        self.unfinished = 0  # running or waiting


class Group(Share):
    """The sequences of one request, which take turns with other requests as one."""

    def __init__(self, client: Hashable = None) -> None:
        super().__init__()
        self.client = client
        self.client_share = Share()  # the scheduler replaces it by the one that the client's groups have in common
        self.waiting: collections.OrderedDict[Sequence, int] = collections.OrderedDict()  # with its tokens to compute
        self.waiting_tokens = 0  # the sum of those
        self.prompt_tokens = 0
        self.last_prefill = 0  # the number of the last step that gave it a turn
        self.next_claim = 0  # and of the first in which it may try to displace another's sequence

    @property
    def paused(self) -> bool:
        """Whether its reader has fallen behind, so that nothing more is to be generated for now."""
        return False

    def enqueue(self, sequence: "Sequence", tokens: int, *, first: bool = False) -> None:
        self.waiting[sequence] = tokens
        self.waiting.move_to_end(sequence, last=not first)
        self.waiting_tokens += tokens

    def dequeue(self, sequence: "Sequence") -> None:
        self.waiting_tokens -= self.waiting.pop(sequence)


class Sequence:
    """A list of tokens, of which the first `computed` have their keys and values in the cache."""

    def __init__(
        self, tokens: Iterable[int], cache_salt: Hashable = 0, group: Group | None = None, max_tokens: int = 0
    ) -> None:
        """Only sequences with the same `cache_salt` share pages. It may grow by `max_tokens`."""
        self.tokens = array("i", tokens)
        self.group = group or Group()
        self.max_length = len(self.tokens) + max_tokens
        self.computed = 0
        self.pages = array("i")
        self.prefixes = [cache_salt]  # the pool's names for no page, for its first page, for its first two, and so on
        self.slot = 0  # of its recurrent state, if the model has one
        self.found: int | None = None  # tokens that were in the cache when it first ran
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

    def reusable(self) -> int:
        """How many tokens may come from the cache. The last must be computed, for its logits."""
        return len(self.tokens) - 1

    def must_wait(self) -> bool:
        """Whether admission must wait, for example until an earlier sample has scored the prompt."""
        return self.blocked

    def page_tokens(self, index: int) -> bytes:
        return self.tokens[index * PAGE_SIZE : (index + 1) * PAGE_SIZE].tobytes()

    def next_page(self) -> tuple[Hashable, bytes]:
        """The prefix-cache key of the first page that has no name yet: its parent's name and its tokens."""
        return self.prefixes[-1], self.page_tokens(len(self.prefixes) - 1)

    def pages_short(self) -> int:
        return -(-len(self.tokens) // PAGE_SIZE) - len(self.pages)
