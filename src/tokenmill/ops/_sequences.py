"""Cumulative lengths for a batch, or one sequence, that is cut into parts."""

import torch

from ._checks import INDICES, INT32_MAX, check, check_count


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
