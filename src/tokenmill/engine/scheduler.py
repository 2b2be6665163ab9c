"""Decides which tokens each step computes: continuous batching with chunked prefill. This is policy only.

Each step lets sequences catch up with their tokens, within one budget. Those that are one token behind always do, and
the others share the rest by the rules in `fairness`. Prefill, decode and recomputing after preemption are all that one
case.
"""

import collections
from collections.abc import Callable, Hashable, Iterator
from typing import Generic, NamedTuple, TypeAlias, TypeVar, cast

from ..cache import PAGE_SIZE, Admission, KVCacheManager
from . import fairness
from .sequence import SequenceGroup, SequenceState, Share

S = TypeVar("S", bound=SequenceState)

# After a request has found nothing to displace, it waits so long that about this many try in a step.
_CLAIMS_PER_STEP = 16
_FUTILE_CLAIM_PAUSE = 256  # steps, after it has displaced some sequences and still found no room


class ScheduledTokens(NamedTuple, Generic[S]):
    """The positions of a sequence that one step computes."""

    sequence: S
    start: int
    stop: int


SchedulerOutput: TypeAlias = list[ScheduledTokens[S]]


class Scheduler(Generic[S]):
    """No sequence may be longer than the cache's context. Then one can always run, and all finish."""

    def __init__(
        self, cache: KVCacheManager, step_tokens: int | None = None, is_encoded: Callable[[S], bool] | None = None
    ) -> None:
        """`step_tokens` is the budget. The cache may have room for more, so that an indivisible span fits.

        A sequence with images starts only once it `is_encoded`.
        """
        self.unencoded: S | None = None  # whose turn with the vision tower it is, after `schedule`
        self._is_encoded = is_encoded
        self.cache = cache
        self.groups: dict[SequenceGroup, None] = {}  # that have unfinished sequences, oldest first
        self.running: list[S] = []  # in order of admission
        self.waiting = 0
        self.preemptions = 0
        self._step_tokens = step_tokens or cache.config.step_tokens
        self._places = min(cache.config.max_sequences, self._step_tokens)
        self._clients: dict[Hashable, Share] = {}
        self._step = 0
        self._decoding: dict[S, None] = {}  # in this step
        self._prefills: dict[S, ScheduledTokens[S]] = {}
        self._short_of_pages: S | None = None  # the last that this step could not admit for that reason
        self._starved: S | None = None  # of the oldest request, if that cannot start for lack of pages

    def add(self, sequence: S) -> None:
        group = sequence.group
        if group not in self.groups:
            self.groups[group] = None
            group.client_share = self._clients.setdefault(group.client, Share())
            group.last_prefill = self._step
        previous = next(reversed(group.waiting), None)
        if previous and previous.has_prompt_of(sequence):
            sequence.known_hashes = previous.known_hashes.copy()
            group.enqueue(sequence, len(sequence.tokens) % PAGE_SIZE)  # another sample of the same prompt
        else:
            group.enqueue(sequence, len(sequence.tokens) - self.cache.cached_tokens(sequence))
        group.prompt_tokens += len(sequence.tokens)
        group.unfinished += 1
        group.client_share.unfinished += 1
        self.waiting += 1

    def remove(self, sequence: S) -> None:
        group = sequence.group
        if sequence in group.waiting:
            group.dequeue(sequence)
            self.waiting -= 1
        elif sequence.is_running:
            self._stop(sequence)
        else:
            return
        group.unfinished -= 1
        group.client_share.unfinished -= 1
        if not group.unfinished:
            del self.groups[group]
        if not group.client_share.unfinished:
            del self._clients[group.client]
        if sequence is self._starved:
            self._starved = None

    def schedule(self) -> SchedulerOutput[S]:
        """Returns the next step's work, in the order of its adapters. There is none if all is blocked."""
        self._step += 1
        self.unencoded = None
        for sequence in list(self.running):
            if sequence.is_running and not sequence.blocked:
                self._find_pages(sequence)
        behind: dict[SequenceGroup, list[S]] = collections.defaultdict(list)
        for sequence in self.running:
            if sequence.blocked:
                continue
            if len(sequence.tokens) - sequence.computed == 1:
                self._decoding[sequence] = None
            else:
                behind[sequence.group].append(sequence)
        try:
            if behind or self.waiting:
                self._schedule_prefills(behind)
            decodes = [self._schedule_tokens(sequence, len(sequence.tokens)) for sequence in self._decoding]
            return sorted([*decodes, *self._prefills.values()], key=lambda part: part.sequence.adapter)
        finally:
            self._decoding = {}
            self._prefills = {}
            self._short_of_pages = None

    def _backlogs(self, behind: dict[SequenceGroup, list[S]]) -> dict[SequenceGroup, int]:
        """Returns the tokens left to compute, for each request that may get some of them into this step."""
        has_place = len(self.running) < self._places
        if not (behind or self._decoding) and any(sequence.stalled for sequence in self.running):
            for group in self.groups:
                group.next_claim = 0  # or steps would go by in which nothing runs
        return {
            group: group.waiting_tokens + sum(len(own.tokens) - own.computed for own in behind.get(group, ()))
            for group in self.groups
            if group in behind or (group.waiting and (has_place or group.next_claim <= self._step) and not group.paused)
        }

    def _schedule_prefills(self, behind: dict[SequenceGroup, list[S]]) -> None:
        if not (backlogs := self._backlogs(behind)):
            return
        sizes = {own.group: max(own.group.prompt_tokens, len(own.tokens)) for own in self._decoding}
        oldest = next(iter(backlogs))
        spent = 0
        for group in fairness.prefill_order(backlogs, self._step):
            smallest = min((size for other, size in sizes.items() if other is not group), default=self._step_tokens)
            allowance = fairness.prefill_allowance(group, smallest, self._step_tokens)
            for sequence in self._candidates(group, behind.get(group, []), is_oldest=group is oldest):
                budget = min(self._step_tokens - len(self._decoding) - spent, allowance)
                affordable = -(-budget // sequence.token_cost)
                stop = min(len(sequence.tokens), sequence.computed + affordable)
                if (stop := sequence.chunk_end(stop, may_overrun=not self._prefills)) == sequence.computed:
                    return
                span = self._schedule_tokens(sequence, stop)
                cost = min((span.stop - span.start) * sequence.token_cost, budget)
                self._prefills[sequence] = span
                group.last_prefill = self._step
                sizes[group] = max(group.prompt_tokens, len(sequence.tokens))
                spent += cost
                allowance -= cost
                if cost == budget:
                    if span.stop < len(sequence.tokens) or len(self._decoding) + spent == self._step_tokens:
                        return
                    break

    def _candidates(self, group: SequenceGroup, behind: list[S], *, is_oldest: bool) -> Iterator[S]:
        """Yields the request's running sequences that are behind, and then admits its waiting ones, one by one."""
        yield from (sequence for sequence in behind if sequence.is_running)
        while group.waiting:
            sequence = cast(S, next(iter(group.waiting)))
            if sequence.must_wait() or not self._may_pass(sequence) or self._awaits_tower(sequence):
                return
            admitted = self._admit(sequence)
            if sequence is self._starved and admitted:
                self._starved = None
            elif is_oldest and sequence is self._short_of_pages and not group.running:
                self._starved = sequence
            if not admitted:
                return
            yield sequence

    def _awaits_tower(self, sequence: S) -> bool:
        """The first in a step that does gets the tower, which counts as its request's turn."""
        if sequence.images is None or self._is_encoded is None:
            return False
        self.cache.restore(sequence)
        if self._is_encoded(sequence):
            return False
        if self.unencoded is None:
            self.unencoded = sequence
            sequence.group.last_prefill = self._step
        return True

    def _may_pass(self, sequence: S) -> bool:
        """Only a much shorter sequence overtakes one that waits for pages, and not if its like are what holds them."""
        if self._short_of_pages and not fairness.is_much_shorter(sequence, self._short_of_pages):
            return False
        starved = self._starved
        if starved is None or starved.group is sequence.group or starved.blocked:
            return True
        waits_for_others = any(not fairness.is_much_shorter(other, starved) for other in self.running)
        return waits_for_others and fairness.is_much_shorter(sequence, starved)

    def preempt_all(self) -> None:
        while self.running:
            self._preempt(self.running[-1])

    def _schedule_tokens(self, sequence: S, stop: int) -> ScheduledTokens[S]:
        return ScheduledTokens(sequence, sequence.computed, self.cache.schedule(sequence, stop))

    def _admit(self, sequence: S) -> bool:
        """Finds it a place and pages, if need be from requests that hold more than their share."""
        group = sequence.group
        preemptions = self.preemptions
        while len(self.running) == self._places or not self._start(sequence):
            lacks_room = len(self.running) == self._places or sequence is self._short_of_pages
            if not lacks_room or group.next_claim > self._step:
                return False
            if (victim := self._victim_for(sequence)) is None:
                futile = self.preemptions > preemptions
                group.next_claim = self._step + (
                    _FUTILE_CLAIM_PAUSE if futile else len(self.groups) // _CLAIMS_PER_STEP
                )
                return False
            self._preempt(victim)
            self._short_of_pages = None
        return True

    def _victim_for(self, sequence: S) -> S | None:
        unscheduled = (other for other in reversed(self.running) if other not in self._prefills)
        victims = (other for other in unscheduled if fairness.may_displace(sequence, other))
        return max(victims, key=fairness.preemption_rank, default=None)

    def _start(self, sequence: S) -> bool:
        if self._awaits_tower(sequence):  # making room may have cost it a part of its cached prefix
            return False
        self.cache.restore(sequence)
        admission = self.cache.admit(sequence)
        if admission is Admission.NO_PAGES:
            self._short_of_pages = sequence
        if admission is not Admission.STARTED:
            return False
        if sequence.cached_tokens is None:
            sequence.cached_tokens = sequence.computed
        sequence.protected_until = fairness.protection(sequence)
        sequence.is_running = True
        sequence.group.dequeue(sequence)
        sequence.group.running += 1
        sequence.group.client_share.running += 1
        self.waiting -= 1
        self.running.append(sequence)
        return True

    def _find_pages(self, sequence: S) -> None:
        """Preempts sequences until there is room for this one to grow, or until that has come to itself."""
        while not self.cache.allocate(sequence):
            self._preempt(victim := max(reversed(self.running), key=fairness.preemption_rank))
            if victim is sequence:
                return

    def _preempt(self, sequence: S) -> None:
        """Its full pages stay in the prefix cache, so it computes again only those that others take meanwhile."""
        left = len(sequence.tokens) - sequence.computed // PAGE_SIZE * PAGE_SIZE
        sequence.preempted_at = max(sequence.preempted_at, sequence.computed)
        self._stop(sequence)
        sequence.group.enqueue(sequence, left, first=True)
        self.waiting += 1
        self.preemptions += 1

    def _stop(self, sequence: S) -> None:
        self.running.remove(sequence)
        self._decoding.pop(sequence, None)
        sequence.group.running -= 1
        sequence.group.client_share.running -= 1
        sequence.is_running = False
        self.cache.free(sequence)
