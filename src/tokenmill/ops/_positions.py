"""Positions that have several axes: those of images and video, and GLM's."""

from collections.abc import Sequence
from typing import Any

import torch

from ._checks import INDICES, INT32_MAX, check, check_count, check_writable, number


def _segment_positions(name: str, segment: Any) -> torch.Tensor:
    if type(segment) is int:
        if segment < 0:
            raise ValueError(f"{name} must be at least 0, not {segment}")
        return torch.arange(segment, device="cpu").expand(3, -1)
    if not isinstance(segment, list | tuple) or len(segment) not in (3, 4):
        raise TypeError(f"{name} must be an integer, (t, h, w) or (t, h, w, time step), not {segment!r}")
    for extent in segment[:3]:
        check_count(f"an extent of {name}", extent, INT32_MAX)
    time_step = number(f"the time step of {name}", segment[3], 0) if len(segment) == 4 else 1
    frames, rows, columns = (torch.arange(extent, device="cpu") for extent in segment[:3])
    return torch.cartesian_prod((frames.float() * time_step).long(), rows, columns).T


def multimodal_positions(
    segments: Sequence[int | tuple[int, int, int] | tuple[int, int, int, float]], *, device: torch.device | str = "cpu"
) -> torch.Tensor:
    """Returns a sequence's (t, h, w) positions for M-RoPE, int64 [3, tokens], for `rope_tables` with `sections`.

    A segment is a number of text tokens, whose three positions are equal, or the (t, h, w) grid of the tokens of an
    image or a video, after its patches are merged. A fourth number spaces the frames: frame f is at time
    `floor(f * time step)`. Each segment starts one past the largest position before it, as does generated text.
    """
    if not isinstance(segments, list | tuple):
        raise TypeError(f"segments must be a list or tuple, not {type(segments).__name__}")
    parts = [torch.empty(3, 0, dtype=torch.int64, device="cpu")]
    start = 0
    for index, segment in enumerate(segments):
        part = start + _segment_positions(f"segments[{index}]", segment)
        if part.numel():
            parts.append(part)
            start = int(part.max()) + 1
    return torch.cat(parts, 1).to(device)


def next_glm_positions(positions: torch.Tensor) -> torch.Tensor:
    """Returns GLM's positions for the first generated token, a new [B, rows, 1], from the prompt's, [B, rows, S].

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
