"""Turns the host's inputs into a `ForwardBatch`. The operators check tokens, positions, slots and pages."""

from collections.abc import Mapping
from typing import Any

import torch

from ...cache import ForwardBatch

_REQUIRED = [
    "input_ids",
    "position_ids",
    "cos_embed",
    "sin_embed",
    "block_tables",
    "slot_mapping",
    "batch_valid_length",
    "lm_head_indices",
    "seq_lens",
]


def _indices(inputs: Mapping[str, Any], key: str, count: int | None = None) -> torch.Tensor:
    """Returns the input `key` as flat int32, after checking that it has `count` entries."""
    given = torch.as_tensor([] if inputs[key] is None else inputs[key]).flatten()
    if given.is_floating_point() or not len(given) or not torch.equal(given.int().long(), given.long()):
        raise ValueError(f"{key} must hold one or more 32-bit integers")
    if count is not None and len(given) != count:
        raise ValueError(f"{key} has {len(given)} entries, but there must be {count}")
    return given.int().contiguous()


def forward_batch_of(inputs: Mapping[str, Any], prefill: bool, context: int) -> ForwardBatch:
    if missing := [key for key in _REQUIRED if key not in inputs]:
        raise ValueError(f"boost_inputs lacks {', '.join(missing)}")
    lengths = _indices(inputs, "batch_valid_length")
    counts = _indices(inputs, "seq_lens", len(lengths)) if prefill else torch.ones_like(lengths)
    if not ((counts > 0) & (counts <= lengths) & (lengths <= context)).all():
        raise ValueError(f"batch_valid_length must lie between the new tokens and max_decode_length, {context}")
    tokens = _indices(inputs, "input_ids", int(counts.sum()))
    if torch.as_tensor(inputs["block_tables"]).shape[:-1] != lengths.shape:
        raise ValueError(f"block_tables must have a row for each of the {len(lengths)} sequences")
    rows = _indices(inputs, "lm_head_indices") if prefill else torch.arange(len(tokens), dtype=torch.int32)
    if rows.min() < 0 or rows.max() >= len(tokens):
        raise ValueError(f"lm_head_indices must lie between 0 and {len(tokens) - 1}")
    return ForwardBatch(
        input_ids=tokens,
        positions=_indices(inputs, "position_ids", len(tokens)) if prefill else lengths - 1,
        query_starts=torch.nn.functional.pad(counts.cumsum(0, dtype=torch.int32), (1, 0)),
        kv_lengths=lengths,
        output_rows=rows,
        slot_mappings=_indices(inputs, "slot_mapping", len(tokens))[None],
        page_tables=_indices(inputs, "block_tables").view(1, len(lengths), -1),
    )


def rope_table_of(inputs: Mapping[str, Any], key: str, head_dim: int) -> torch.Tensor:
    table = torch.as_tensor(inputs[key])
    if table.ndim != 2 or table.shape[1] != head_dim or not table.is_floating_point():
        raise ValueError(f"{key} must be floats of shape [positions, {head_dim}], not {list(table.shape)}")
    return table
