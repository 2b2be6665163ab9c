"""Tensor parallelism and expert parallelism: several processes, called ranks, hold one model between them."""

from .balance import ExpertParallelism
from .communicator import Communicator
from .coordinator import GroupCoordinator, RanksLost
from .launch import Launch, is_follower
from .shard import WHOLE, Shard

__all__ = [
    "WHOLE",
    "Communicator",
    "ExpertParallelism",
    "GroupCoordinator",
    "Launch",
    "RanksLost",
    "Shard",
    "is_follower",
]
