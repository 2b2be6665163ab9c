"""Groups of arguments that travel together from an operator to its backend."""

from typing import NamedTuple

import torch

from .quantized import Cache


class Norm(NamedTuple):
    """A norm inside a fused operator: `rms_norm` or, if `centered`, `layer_norm`."""

    weight: torch.Tensor | None = None
    shift: torch.Tensor | None = None
    eps: float = 1e-6
    centered: bool = False


class Epilogue(NamedTuple):
    """scale * activation(product + bias) + residual_scale * residual, or the activation of all that if it is `last`.

    With a gate, the activation takes the gate's product, and multiplies the other. Biases are [experts, columns].
    """

    bias: torch.Tensor | None = None
    gate_bias: torch.Tensor | None = None
    activation: str | None = None
    last: bool = False
    residual: torch.Tensor | None = None
    scale: torch.Tensor | float = 1.0  # a tensor has one for each expert
    residual_scale: torch.Tensor | float = 1.0


class Sequences(NamedTuple):
    """Which queries and keys belong together. A sequence's queries are its last positions."""

    page_table: torch.Tensor
    query_starts: torch.Tensor
    kv_lengths: torch.Tensor
    kv_starts: torch.Tensor | None = None  # rows of its pages that come before each sequence's keys
    later: torch.Tensor | None = None  # keys of each sequence that follow these, in another cache
    earlier: torch.Tensor | None = None  # and that come before them. Only chunks need to know


class Scoring(NamedTuple):
    """What becomes of q . k, in this order."""

    scale: float
    softcap: float | None
    slopes: torch.Tensor | None  # [sequences or 1, heads]
    bias: torch.Tensor | None  # [sequences or 1, heads or 1, queries, keys]
    before: int  # a query sees this many keys before its own position
    after: int  # and this many after it
    chunk: int | None = None  # but none before the last multiple of this position


class Rotation(NamedTuple):
    cos: torch.Tensor  # [positions, width] or [tables, positions, width]
    sin: torch.Tensor
    positions: torch.Tensor
    tables: torch.Tensor | None  # of each token; None if there is one for all
    interleaved: bool
    q_norm: Norm | None = None
    k_norm: Norm | None = None
    norm_last: bool = False


class Destination(NamedTuple):
    k_cache: Cache
    v_cache: Cache | None
    slots: torch.Tensor | None  # None puts token t in slot t


class Routing(NamedTuple):
    """Which rows a step of a mixture of experts works on."""

    offsets: torch.Tensor | None = None  # expert e owns rows offsets[e] to offsets[e + 1]; the rest are skipped
    sources: torch.Tensor | None = None  # the input row of each output row
