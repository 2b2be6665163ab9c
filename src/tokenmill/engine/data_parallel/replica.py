"""One rank's own engine, which takes its prompts from letters and reports its chunks to rank 0."""

import collections
import functools
import threading
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING

from ...background import in_background
from ...cache.offload import BlockStore
from ...decoding import SamplingParams
from ...parallel.links import Letter
from ..admission import make_requests
from ..outputs import Chunk
from ..parent_request import RequestGroup
from ..request import Request
from .wire import Fields, error_fields, read_prompt, write_chunk

if TYPE_CHECKING:
    from ..setup import Loaded


class _RemoteGroup(RequestGroup):
    """Its reader is on rank 0, which says when that has fallen behind."""

    is_paused = False

    @property
    def paused(self) -> bool:
        return self.is_paused


class Replica:
    """Letters may come on any thread. Rank 0 numbers the prompts, and the groups that they belong to."""

    def __init__(self, loaded: "Loaded", store: BlockStore | None, send: Callable[[int, Letter], None]) -> None:
        self.engine = loaded.engine
        self.work = threading.Event()  # a letter has come
        self._loaded = loaded
        self._store = store
        self._send = send
        self._lock = threading.RLock()
        self._groups: weakref.WeakValueDictionary[int, _RemoteGroup] = weakref.WeakValueDictionary()
        self._requests: dict[int, list[Request]] = {}  # none while a prompt's constraint is compiled
        self._handing: dict[int, Letter] = {}  # the orders of prompts that are computed here for another rank
        self._chunks: collections.deque[Chunk] = collections.deque()

    def obey(self, letter: Letter) -> None:
        order = letter.fields
        if "prompt" in order:
            self._begin(letter)
        elif "cancel" in order:
            self.engine.abandon(self._forget(order["cancel"]))
            self._report([])
        elif group := self._groups.get(order["group"]):
            group.is_paused = order["paused"]
        self.work.set()

    def _begin(self, letter: Letter) -> None:
        order = letter.fields
        number = order["number"]
        keys = [bytes.fromhex(key) for key in order.get("blocks", ())]
        tiles = len(letter.parts) - len(keys)
        with self._lock:
            self._requests[number] = []
            group = self._groups.setdefault(order["group"], _RemoteGroup(self._chunks.append, order["client"]))
            group.is_paused = order.get("paused", group.is_paused)
            if self._store and keys:
                self._store.handed[number] = dict(zip(keys, letter.parts[tiles:], strict=True))
            if order["decoder"] is not None:
                self._handing[number] = letter
        admit = functools.partial(self._admit, Letter(order, letter.parts[:tiles]), group)
        if order["prompt"]["grammar"]:
            in_background(admit)
        else:
            admit()

    def _admit(self, letter: Letter, group: RequestGroup) -> None:
        order = letter.fields
        number = order["number"]
        try:
            prompt = read_prompt(Letter(order["prompt"], letter.parts), self._loaded.chat.image_reader)
            if order["decoder"] is not None:
                prompt = prompt._replace(params=SamplingParams(max_tokens=0), grammar=None)
            requests = make_requests(
                self._loaded, [prompt], group, order["salt"], lambda: number not in self._requests, first_index=number
            )
        except Exception as error:  # rank 0 has checked it, so this rank lacks something that that one has
            self._forget(number)
            self._report([(number, error_fields(error))])
            return
        with self._lock:
            if number in self._requests:
                for request in requests:
                    request.cached_tokens = order.get("cached")  # what was handed over does not count
                self._requests[number] = requests
                self.engine.add(requests)
        self.work.set()

    def _forget(self, number: int) -> list[Request]:
        with self._lock:
            self._handing.pop(number, None)
            if self._store:
                self._store.handed.pop(number, None)
            return self._requests.pop(number, [])

    def step(self) -> None:
        """Advances its requests, if it has any that can run."""
        if self.engine.idle:
            return
        self.engine.step()
        chunks = [self._chunks.popleft() for _ in range(len(self._chunks))]
        for chunk in chunks:
            if self._store:
                self._store.handed.pop(chunk.prompt_index, None)
        written = [(chunk.prompt_index, write_chunk(chunk)) for chunk in chunks if not self._hand_over(chunk)]
        for number in {chunk.prompt_index for chunk in chunks if chunk.completion or chunk._error}:
            if all(request.finished for request in self._requests.get(number, ())):
                self._forget(number)
        self._report(written)

    def _hand_over(self, chunk: Chunk) -> bool:
        """Passes on a prompt that has been computed for another rank, while its pages are still there."""
        with self._lock:
            if chunk._error or (letter := self._handing.get(chunk.prompt_index)) is None:
                return False
            [request] = self._requests[chunk.prompt_index]
        blocks = self.engine.cache.export(request)
        order = letter.fields | {
            "decoder": None,
            "blocks": [key.hex() for key in blocks],
            "cached": request.cached_tokens,
        }
        self._send(letter.fields["decoder"], Letter(order, [*letter.parts, *blocks.values()]))
        return True

    def _report(self, chunks: list[tuple[int, Fields]]) -> None:
        with self._lock:  # or an older status from another thread could arrive last, and stay
            self._send(0, Letter({"chunks": chunks, "status": self.engine.status()}))
