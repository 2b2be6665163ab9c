"""RMSNorm over channels that tensor parallelism divides among ranks."""

import torch

from .. import ops
from ..ops.internal import allocator
from .linear import InputFormat, Linear, Rows
from .loader import Loader
from .norm import RMSNorm


class ParallelRMSNorm:
    """One rank's part of a norm. The ranks all-reduce only each token's mean square, and all must call it together."""

    def __init__(self, loader: Loader, own: RMSNorm, width: int, group: int = 0, groups: int = 1) -> None:
        """`own` has this rank's weights, of a norm over `width` channels.

        A layer may have several `groups` of channels, each with its own norm. The rank's channels lie in one `group`.
        """
        self._own = own
        self._shard = loader.shard
        self._group = slice(group, group + 1)
        means = torch.zeros(groups, len(own.weight))
        means[group] = 1 / width
        self._means = Linear(loader.pack("the mean of a norm", means, None))

    def to_format(self, x: torch.Tensor, input_format: InputFormat) -> Rows:
        """Normalises this rank's channels `x` [tokens, channels], as `RMSNorm.to_format` does."""
        squares = ops.mul(x, x, out=allocator(x.device)(x.shape, torch.float32))
        mean_squares = self._shard.sum(self._means(squares))
        return self._own.to_format(x, input_format, mean_square=mean_squares[:, self._group])
