"""What sequences remember between steps, and who owns which page."""

from .kv import PAGE_SIZE, FullKV, KVPages
from .pool import PagePool

__all__ = ["PAGE_SIZE", "FullKV", "KVPages", "PagePool"]
