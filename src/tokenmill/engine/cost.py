"""What a step costs, worked out from the bytes that it reads and the products that it takes. No clock is read.

The unit is the time of reading one byte. The model is a roofline with a rounded knee, set for the slower processors of
each kind. That errs towards short drafts, which loses little.
"""

import collections
from dataclasses import dataclass

import torch

from .. import runtime
from ..cache import KVCacheSpec, Precision, RecurrentCacheSpec
from ..layers import AttentionSpec, LatentSpec, Loader, MoESpec
from ..models import Decoder, Model
from ..runtime.devices import is_gpu

_FLOAT_PRODUCT = 3  # a product of floats takes as long as so many of bytes
_GPU_PRODUCTS_PER_BYTE = 50
_KNEE = 1.5  # the norm that joins reading and computing: 1 if they never overlapped, and infinite if they always did


@dataclass(frozen=True)
class AttentionCost:
    """The cost of each visible key, summed over the layers that see at most `reach` keys."""

    reach: int
    per_sequence: float
    per_row: float


@dataclass(frozen=True, kw_only=True)
class StepCost:
    """The cost of one network's steps."""

    dense: float  # the weights that every step reads
    per_row: float  # the products with weights
    experts: float = 0  # the weights of all routed experts
    expert_share: float = 0  # of those, that one row reads
    attention: tuple[AttentionCost, ...] = ()
    state: float = 0  # the recurrent state of one sequence

    def of_weights(self, rows: int) -> float:
        """Returns the cost of all matmuls. Rows are taken to choose their experts independently."""
        read = self.dense + self.experts * (1 - (1 - self.expert_share) ** rows)
        return float((read**_KNEE + (self.per_row * rows) ** _KNEE) ** (1 / _KNEE))

    def of_attending(self, length: int) -> float:
        """Returns the cost of attention for one row of a sequence with `length` tokens."""
        return sum(min(length, group.reach) * group.per_row for group in self.attention)

    def of_decoding(self, sequences: int, length: int) -> float:
        """Returns the cost of a step with one row for each of the sequences, whose mean length is `length`."""
        keys = sum(min(length, group.reach) * (group.per_sequence + group.per_row) for group in self.attention)
        return self.of_weights(sequences) + sequences * (keys + self.state)


def _products_per_byte(device: torch.device) -> float:
    """Returns how many products of bytes take as long as reading one, on the slower processors of each kind."""
    if is_gpu(device):
        return _GPU_PRODUCTS_PER_BYTE
    target = runtime.settings().target
    if target.byte_dot == "plain":
        return 1
    return 8 if target.byte_dot == "vnni" and target.lanes == 16 else 4


def _attention_costs(model: Decoder, precision: Precision, product: float) -> tuple[AttentionCost, ...]:
    read: collections.Counter[int] = collections.Counter()
    products: collections.Counter[int] = collections.Counter()
    for mixer, _ in model.specs:
        if isinstance(mixer, AttentionSpec | LatentSpec):
            kv = mixer.kv
            limit = (mixer.window or mixer.chunk) if isinstance(mixer, AttentionSpec) else None
            reach = limit or model.max_context
            width = 2 * kv.head_dim if isinstance(kv, KVCacheSpec) else 2 * kv.kv_lora_rank + kv.rope_dim
            read[reach] += kv.bytes_per_token(precision)
            products[reach] += mixer.num_heads * width
    return tuple(
        AttentionCost(reach=reach, per_sequence=read[reach], per_row=products[reach] * _FLOAT_PRODUCT * product)
        for reach in read
    )


def step_cost(model: Model, loader: Loader, precision: Precision) -> StepCost:
    """Returns the cost of a model that `loader` has loaded."""
    product = 1 / _products_per_byte(loader.device)
    per_row = (loader.quantised_products + _FLOAT_PRODUCT * loader.float_products) * product
    streamed = max(loader.streamed_bytes, 1)
    if not isinstance(model, Decoder):
        return StepCost(dense=streamed, per_row=per_row)
    routed = [spec.experts for _, spec in model.specs if isinstance(spec, MoESpec)]
    share = min((sizes.top_k / sizes.count for sizes in routed), default=1)
    # What one token leaves unread is mostly the experts that it did not choose.
    experts = min((loader.weight_bytes - streamed) / (1 - share), streamed / share) if share < 1 else 0
    return StepCost(
        dense=streamed - experts * share,
        per_row=per_row,
        experts=experts,
        expert_share=share,
        attention=_attention_costs(model, precision, product),
        state=sum(spec.bytes_per_slot for spec in model.cache_specs() if isinstance(spec, RecurrentCacheSpec)),
    )
