"""What sequences remember between steps, and who owns which page."""

from typing import TypeAlias

from .batch import ForwardBatch
from .kv import PAGE_SIZE, PRECISIONS, FullKV, KVPages, LatentKV, PagedState, Precision
from .pool import PagePool, new_root
from .recent import RecentPages
from .recurrent import RecurrentState, SlotPool, StateSlots

State: TypeAlias = PagedState | RecurrentState  # describes what a layer remembers
Memory: TypeAlias = KVPages | StateSlots  # holds it

__all__ = [
    "PAGE_SIZE",
    "PRECISIONS",
    "ForwardBatch",
    "FullKV",
    "KVPages",
    "LatentKV",
    "Memory",
    "PagePool",
    "PagedState",
    "Precision",
    "RecentPages",
    "RecurrentState",
    "SlotPool",
    "State",
    "StateSlots",
    "new_root",
]
