"""The engine that rank 0 shows its users. Its requests are only handles of those that the replicas run."""

import collections
import contextlib
import itertools
import queue
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NoReturn

from ...cache import PAGE_SIZE
from ...cache.offload import BlockStore
from ...parallel.links import Letter
from ..config import EngineConfig
from ..core import EngineCore, Status
from ..messages import blank_message
from ..parent_request import ParentRequest
from ..ranks import Ranks
from ..request import Request
from ..signals import DeferredSignals
from .replica import Replica
from .routing import Load, choose
from .wire import read_chunk, write_prompt

if TYPE_CHECKING:
    from ..setup import Loaded

_WAIT_SECONDS = 0.2  # for a letter, between two looks at the heartbeat
_LEAST_HANDED = 128  # tokens to compute. Fewer hold up no stream for longer than taking their pages would
_HANDED_AT_ONCE = 2  # prompts for one decoder, which holds their pages twice until they start


@dataclass
class _Routed:
    """A prompt, from its routing to its end."""

    parent: ParentRequest
    requests: list[Request]
    decoder: Load
    prefiller: Load | None  # if it is another
    tokens: int  # that count in the load of whichever of the two computes them
    has_begun: bool = False  # whether a chunk has come


def _weakly(method: Callable[..., None]) -> Callable[..., None]:
    """The links' threads must not keep the engine alive, since the ranks end when it is collected."""
    reference = weakref.WeakMethod(method)

    def call(*arguments: Any) -> None:
        if alive := reference():
            alive(*arguments)

    return call


class DataParallelEngine(EngineCore):
    """Every rank makes one. On all but the first, it only follows."""

    def __init__(self, local: "Loaded", ranks: Ranks, options: EngineConfig, store: BlockStore | None) -> None:
        super().__init__(local.engine.scheduler, local.engine.runner, local.threads)
        self.ranks: Ranks = ranks
        self._coordinator = ranks.coordinator
        self._dispatcher = ranks.expert_parallelism and ranks.expert_parallelism.dispatcher
        self._replica = Replica(local, store, _weakly(self._send))
        loads = [Load(rank, self.cache.paged[0].pool.capacity) for rank in range(options.data_parallel)]
        self._decoders = loads[: len(loads) - options.prefill_ranks]
        self._prefillers = loads[len(self._decoders) :]
        self._statuses = [local.engine.status()] * len(loads)
        self._reports: queue.SimpleQueue[list[Any]] = queue.SimpleQueue()
        self._numbers = itertools.count()
        self._routed: dict[int, _Routed] = {}
        self._number_of: dict[int, int] = {}  # by the `id` of a prompt's parent
        self._held: collections.deque[int] = collections.deque()  # prompts that wait to be handed over
        self._handed: collections.Counter[int] = collections.Counter()  # on their way, by the decoder's rank
        self._groups: dict[Any, tuple[int, bool]] = {}  # each one's number, and whether the replicas have it paused
        rank = ranks.coordinator.rank
        others = self._decoders if rank >= len(self._decoders) else self._prefillers
        peers = range(1, len(loads)) if rank == 0 else {0, *(other.rank for other in others)}
        self._links = ranks.coordinator.link(peers, _weakly(self._receive))
        self._links.open()

    # On every rank.

    def _send(self, rank: int, letter: Letter) -> None:
        if rank == self._coordinator.rank:
            self._receive(rank, letter)
        else:
            self._links.send(rank, letter)

    def _receive(self, rank: int, letter: Letter) -> None:
        if "chunks" in letter.fields:
            self._statuses[rank] = Status(*letter.fields["status"])
            chunks = letter.fields["chunks"]
            # A prompt may be cancelled on its way from one rank to another, before the second knows of it.
            for number in {number for number, _ in chunks if number not in self._routed}:
                self._send(rank, Letter({"cancel": number}))
            if chunks:
                self._reports.put(chunks)
        else:
            self._replica.obey(letter)
            if self._coordinator.rank == 0:
                self._reports.put([])

    def _step_replica(self) -> None:
        """With experts on all ranks, all step whenever rank 0 does."""
        if not self._dispatcher:
            self._replica.step()
            return
        with self._coordinator.in_step():
            self._coordinator.control.broadcast(blank_message())
            self._replica.step()
            self._dispatcher.finish_step()

    def follow(self) -> NoReturn:
        """Runs the prompts that rank 0 sends, until that ends."""

        def work() -> None:
            self._coordinator.check()
            if not self._dispatcher and self._replica.engine.idle:
                self._replica.work.wait(_WAIT_SECONDS)
                self._replica.work.clear()
            self._step_replica()

        self.ranks.follow(work)

    # On rank 0.

    def compile_all(self) -> None:
        self._replica.engine.compile_all()

    @property
    def idle(self) -> bool:
        if self._arrived or self._abandoned or not self._reports.empty():
            return False
        return all(group.paused and is_told for group, (_, is_told) in list(self._groups.items()))

    def status(self) -> Status:
        totals = Status(*map(sum, zip(self._replica.engine.status(), *self._statuses[1:], strict=True)))
        experts = super().status()
        return totals._replace(
            waiting=totals.waiting + len(self._arrived) + len(self._held),
            expert_moves=experts.expert_moves,
            expert_imbalance=experts.expert_imbalance,
        )

    def add(self, requests: Sequence[Request]) -> None:
        super().add(requests)
        self._reports.put([])  # which ends the wait of a step in progress

    def _accept(self, request: Request) -> None:
        parent = request.parent
        if (number := self._number_of.get(id(parent))) is not None:
            self._routed[number].requests.append(request)
            self._routed[number].decoder.sequences += 1
            return
        length = len(request.tokens)
        hashes = request.page_hashes(request.reusable() // PAGE_SIZE)
        decoder = choose(self._decoders, hashes, length)
        prefiller = None
        is_long = decoder.uncached(hashes, length) >= max(_LEAST_HANDED, length // 4)
        if self._prefillers and is_long and parent.max_tokens and not parent.params.prompt_logprobs:
            prefiller = choose(self._prefillers, hashes, length)
        tokens = (prefiller or decoder).uncached(hashes, length)
        (prefiller or decoder).prompt_tokens += tokens
        decoder.sequences += 1
        for load in filter(None, (decoder, prefiller)):
            load.remember(hashes)
        self._number_of[id(parent)] = number = next(self._numbers)
        self._routed[number] = _Routed(parent, [request], decoder, prefiller, tokens)
        self._groups.setdefault(parent.group, (number, False))
        parent.group.unfinished += 1
        if prefiller:
            self._held.append(number)
        else:
            self._order(number)

    def _order(self, number: int) -> None:
        routed = self._routed[number]
        parent = routed.parent
        prompt = write_prompt(parent.source)
        group, paused = self._groups[parent.group]
        order = {"number": number, "prompt": prompt.fields, "salt": parent.client_salt, "group": group}
        order |= {"client": repr(parent.group.client), "decoder": routed.prefiller and routed.decoder.rank}
        if not routed.prefiller:  # which could be out of date by the time that it has passed the order on
            order["paused"] = paused
        self._send((routed.prefiller or routed.decoder).rank, Letter(order, prompt.parts))

    def _release_held(self) -> None:
        for number in list(self._held):
            if self._handed[rank := self._routed[number].decoder.rank] < _HANDED_AT_ONCE:
                self._handed[rank] += 1
                self._held.remove(number)
                self._order(number)

    def _note_beginning(self, number: int) -> None:
        routed = self._routed[number]
        if routed.has_begun:
            return
        routed.has_begun = True
        (routed.prefiller or routed.decoder).prompt_tokens -= routed.tokens
        if number in self._held:
            self._held.remove(number)
        elif routed.prefiller:
            self._handed[routed.decoder.rank] -= 1
            group, paused = self._groups[routed.parent.group]
            self._send(routed.decoder.rank, Letter({"group": group, "paused": paused}))

    def _end(self, number: int, *, cancel: bool) -> None:
        self._note_beginning(number)
        routed = self._routed.pop(number)
        del self._number_of[id(routed.parent)]
        routed.decoder.sequences -= len(routed.requests)
        group = routed.parent.group
        group.unfinished -= 1
        if not group.unfinished:
            del self._groups[group]
        for request in routed.requests:
            request.close()
        for load in filter(None, (routed.prefiller, routed.decoder)) if cancel else ():
            self._send(load.rank, Letter({"cancel": number}))

    def _drop(self, request: Request) -> None:
        """Callers abandon all samples of a prompt together."""
        if (number := self._number_of.get(id(request.parent))) is not None:
            self._end(number, cancel=True)

    def _tell_pauses(self) -> None:
        for group, (number, paused) in self._groups.items():
            if group.paused != paused:
                self._groups[group] = number, not paused
                for rank in {one.decoder.rank for one in self._routed.values() if one.parent.group is group}:
                    self._send(rank, Letter({"group": number, "paused": not paused}))

    def _deliver(self, number: int, written: dict[str, Any]) -> None:
        if (routed := self._routed.get(number)) is None:
            return
        chunk = read_chunk(written, routed.parent.index, routed.parent.prompt)
        self._note_beginning(number)
        if chunk.completion:
            routed.requests[chunk.sample_index].close()
        if chunk._error or (chunk.completion and all(request.finished for request in routed.requests)):
            self._end(number, cancel=chunk._error is not None)
        routed.parent.group.deliver(chunk)

    def _step(self, signals: DeferredSignals) -> None:
        self._coordinator.check()
        self._tell_pauses()
        self._release_held()
        waits = self._replica.engine.idle and not self._dispatcher
        self._step_replica()
        with contextlib.suppress(queue.Empty):
            chunks = self._reports.get(waits, _WAIT_SECONDS)
            while True:
                for number, written in chunks:
                    self._deliver(number, written)
                chunks = self._reports.get_nowait()
