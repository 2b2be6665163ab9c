"""What sequences remember between steps, and who owns which page."""

from .kv import PAGE_SIZE, PRECISIONS, FullKV, KVPages, Precision
from .pool import PagePool, new_root
from .recent import RecentPages

__all__ = ["PAGE_SIZE", "PRECISIONS", "FullKV", "KVPages", "PagePool", "Precision", "RecentPages", "new_root"]
