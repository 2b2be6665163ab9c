"""The records of arguments that travel together from an operator to its backend."""

from typing import NamedTuple

import torch

from .quantized import Cache

SWIGLU_LIMIT = 7.0  # at which the activation "swiglu_oai" clamps


class Norm(NamedTuple):
    """A norm inside a fused operator: `rms_norm` or, if `centered`, `layer_norm`."""

    weight: torch.Tensor | None = None
    shift: torch.Tensor | None = None
    eps: float = 1e-6
    centered: bool = False


class Epilogue(NamedTuple):
    """What is fused after a matmul: scale * activation(matmul + bias) + residual_scale * residual.

    If `last`, the activation applies to that whole sum instead. With a gate, the activation takes the gate's matmul,
    and multiplies the other. Biases are [experts, columns].
    """

    bias: torch.Tensor | None = None
    gate_bias: torch.Tensor | None = None
    activation: str | None = None
    last: bool = False
    residual: torch.Tensor | None = None
    scale: torch.Tensor | float = 1.0  # a tensor has one for each expert
    residual_scale: torch.Tensor | float = 1.0


class Sequences(NamedTuple):
    """The metadata of a variable-length attention batch. A sequence's queries are its last positions."""

    page_table: torch.Tensor
    query_starts: torch.Tensor
    kv_lengths: torch.Tensor
    kv_starts: torch.Tensor | None = None  # rows of its pages that come before each sequence's keys
    later: torch.Tensor | None = None  # keys of each sequence that follow these, in another cache
    earlier: torch.Tensor | None = None  # and that come before them. Only chunks need to know


class Scoring(NamedTuple):
    """What turns Q·K into attention scores, in this order: scale, soft-cap, ALiBi, bias and mask."""

    scale: float
    softcap: float | None
    slopes: torch.Tensor | None  # ALiBi's, [sequences or 1, heads]
    bias: torch.Tensor | None  # [sequences or 1, heads or 1, queries, keys]
    before: int  # the sliding window: a query sees this many keys before its own position
    after: int  # and this many after it
    chunk: int | None = None  # but none before the last multiple of this position
    sinks: torch.Tensor | None = None  # [heads]: one more score in each softmax, whose value is zero


class Rotation(NamedTuple):
    """RoPE, with an optional norm of queries and keys (QK-norm)."""

    cos: torch.Tensor  # [positions, rotary_dim] or [tables, positions, rotary_dim]
    sin: torch.Tensor
    positions: torch.Tensor
    tables: torch.Tensor | None  # of each token; None if there is one for all
    interleaved: bool
    q_norm: Norm | None = None
    k_norm: Norm | None = None
    norm_last: bool = False


class Destination(NamedTuple):
    """The paged KV caches that tokens are written to, and the slot of each token."""

    k_cache: Cache
    v_cache: Cache | None
    slots: torch.Tensor | None  # the slot mapping. None puts token t in slot t


class Routing(NamedTuple):
    """Which rows a step of a mixture of experts works on."""

    offsets: torch.Tensor | None = None  # expert e owns rows offsets[e] to offsets[e + 1]; the rest are skipped
    sources: torch.Tensor | None = None  # the input row of each output row
