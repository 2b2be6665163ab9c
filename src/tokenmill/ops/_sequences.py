"""Indices that describe a batch of sequences: GLM's positions, and cumulative lengths for work that is split."""

import torch

from ._checks import INDICES, INT32_MAX, check, check_count, check_writable


def next_glm_positions(positions: torch.Tensor) -> torch.Tensor:
    """GLM's positions for the first generated token, a new [B, rows, 1], from those of the prompt, [B, rows, S].

    That is the last column, with 1 added to the second row, the position within the block, if there are two rows.
    """
    check("positions", positions, INDICES, (None, None, None))
    if positions.shape[1] not in (1, 2) or positions.shape[2] == 0:
        raise ValueError(f"positions must have shape [B, 1 or 2, S] with S at least 1, not {list(positions.shape)}")
    last = positions[..., -1:].clone(memory_format=torch.contiguous_format)
    last[:, 1:] += 1
    return last


def advance_glm_positions(positions: torch.Tensor) -> torch.Tensor:
    """Moves GLM's `positions` [B, 2, 1] on by a token in place, adding 1 to the second row, and returns them."""
    check("positions", positions, INDICES, (None, 2, 1))
    check_writable("positions", positions)
    positions[:, 1] += 1
    return positions


def split_starts(starts: torch.Tensor, parts: int) -> torch.Tensor:
    """Splits a batch with cumulative lengths `starts` [B + 1] into runs of `ceil(B / parts)` sequences.

    The result [B + runs] holds the starts of one run after another, each from 0. The last run may be shorter, and there
    may be fewer runs than `parts`. [0, 2, 5, 9] in 2 parts gives [0, 2, 5, 0, 4].
    """
    check("starts", starts, INDICES, (None,))
    check_count("parts", parts, INT32_MAX)
    if len(starts) == 0 or (not torch.compiler.is_compiling() and (starts[0] != 0 or (starts[1:] < starts[:-1]).any())):
        raise ValueError("starts must begin at 0 and never fall")
    batch = len(starts) - 1
    if batch == 0:
        return starts.new_empty(0)
    run = (batch + parts - 1) // parts
    return torch.cat([starts[first : first + run + 1] - starts[first] for first in range(0, batch, run)])


def chunk_starts(
    length: int, parts: int, *, causal: bool = True, device: torch.device | str = "cpu"
) -> tuple[torch.Tensor, torch.Tensor]:
    """Cuts one sequence into chunks of `ceil(length / parts)` queries; returns the starts of (queries, keys).

    Each is int32 [2 * chunks], with a pair (0, n) for each chunk: its number of queries, or of the keys that they see.
    Those reach to the chunk's end if `causal`, else to the sequence's. There may be fewer chunks than `parts`.
    """
    check_count("length", length, INT32_MAX)
    check_count("parts", parts, INT32_MAX)
    chunk = (length + parts - 1) // parts
    spans = [(first, min(first + chunk, length)) for first in range(0, length, chunk)]
    queries = [(0, stop - first) for first, stop in spans]
    keys = [(0, stop if causal else length) for _, stop in spans]
    query_starts, key_starts = torch.tensor([queries, keys], dtype=torch.int32, device=device).flatten(1)
    return query_starts, key_starts
