"""Several processes, called ranks, that hold one model between them."""

from .balance import Spread
from .crew import Crew, RanksLost
from .launch import Launch, is_follower
from .link import Link
from .shard import WHOLE, Shard

__all__ = ["WHOLE", "Crew", "Launch", "Link", "RanksLost", "Shard", "Spread", "is_follower"]
