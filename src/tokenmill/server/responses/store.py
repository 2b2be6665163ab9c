"""The responses that later requests can name. They are kept in memory, and each only for the client that made it."""

import collections
import threading
from typing import NamedTuple

from ... import limits

_OVERHEAD = 512  # bytes that an entry takes beside its JSON


class Stored(NamedTuple):
    conversation: bytes  # the JSON of the messages that led to it, without its instructions
    response: bytes

    @property
    def size(self) -> int:
        return len(self.conversation) + len(self.response) + _OVERHEAD


class ResponseStore:
    """When it is full, the client that holds the most loses what it has used least recently."""

    def __init__(self, capacity: int = limits.STORED_BYTES) -> None:
        self._capacity = capacity
        self._lock = threading.Lock()
        self._entries: dict[bytes, collections.OrderedDict[str, Stored]] = {}  # by client, the oldest use first
        self._sizes: collections.Counter[bytes] = collections.Counter()
        self._total = 0

    def get(self, client: bytes, identity: str) -> Stored | None:
        with self._lock:
            if stored := self._entries[client].get(identity) if client in self._entries else None:
                self._entries[client].move_to_end(identity)
            return stored

    def put(self, client: bytes, identity: str, stored: Stored) -> None:
        with self._lock:
            self._entries.setdefault(client, collections.OrderedDict())[identity] = stored
            self._sizes[client] += stored.size
            self._total += stored.size
            while self._total > self._capacity:
                [(largest, _)] = self._sizes.most_common(1)
                self._remove(largest, next(iter(self._entries[largest])))

    def delete(self, client: bytes, identity: str) -> bool:
        """Returns whether there was such a response."""
        with self._lock:
            if found := identity in self._entries.get(client, ()):
                self._remove(client, identity)
            return found

    def _remove(self, client: bytes, identity: str) -> None:
        size = self._entries[client].pop(identity).size
        self._sizes[client] -= size
        self._total -= size
        if not self._entries[client]:
            del self._entries[client], self._sizes[client]
