"""Data parallelism: each rank is a replica with a batch and a cache of its own, and rank 0 routes requests to them."""

from .engine import DataParallelEngine

__all__ = ["DataParallelEngine"]
