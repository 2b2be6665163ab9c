"""The tables of cos and sin that rotary position embedding turns by."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ._autograd import guarded
from ._checks import (
    FLOAT32,
    FLOATS,
    INDICES,
    INT32_MAX,
    check,
    check_apart,
    check_count,
    check_range,
    check_writable,
    number,
    output_matrix,
)
from ._rope_frequencies import checked_base, geometric, ntk_power


def axis_of_each_pair(sections: Any, pairs: int, interleave: bool) -> list[int]:
    if not isinstance(sections, list | tuple) or any(type(size) is not int for size in sections):
        raise TypeError(f"sections must be a list or tuple of integers, not {sections!r}")
    if not sections or min(sections) < 0 or sum(sections) != pairs:
        raise ValueError(f"sections must be counts that add up to the {pairs} frequencies, not {sections}")
    if not interleave:
        return [axis for axis, size in enumerate(sections) for _ in range(size)]
    if len(sections) not in (3, 4):
        raise ValueError(f"interleave_sections needs 3 or 4 sections, not {len(sections)}")
    spare = 3 if len(sections) == 4 else 0
    return [pair % 3 if pair // 3 < sections[pair % 3] else spare for pair in range(pairs)]


def _cos_and_sin(angles: torch.Tensor) -> list[torch.Tensor]:
    if angles.device.type != "cpu":
        return [angles.cos(), angles.sin()]
    if torch.compiler.is_compiling() or angles.requires_grad:
        return [angles.double().cos(), angles.double().sin()]
    # NumPy keeps to one thread, whereas torch's would spin on beside the kernels' own.
    return [torch.from_numpy(wave(angles.double().numpy(force=True))) for wave in (np.cos, np.sin)]


@guarded
def rope_tables(
    positions: torch.Tensor,
    frequencies: torch.Tensor,
    *,
    interleaved: bool = False,
    scale: float = 1.0,
    sections: Sequence[int] | None = None,
    interleave_sections: bool = False,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns float32 (cos, sin), each [P, 2 * pairs] and times `scale`, for `positions` [P] and `frequencies` [pairs].

    Angles are float32 products, as in the training of the common models, so `frequencies` must be float32.

    Positions [B, P], frequencies [B, pairs] or both give a table for each sequence, [B, P, 2 * pairs], for the
    `tables` of `rope`.

    interleaved: as in `rope`, which must be given the same.

    sections: how many pairs follow each axis of multi-axis positions, which then have a first dimension of that many
    axes. The axes take consecutive runs of pairs (Qwen2-VL). With `interleave_sections` (Qwen3-VL), pair i follows axis
    `i % 3` if `i // 3` is below that axis's count; other pairs follow the fourth axis if there is one, else the first.
    """
    check("positions", positions, INDICES)
    check("frequencies", frequencies, FLOAT32, device=positions.device)
    if frequencies.ndim not in (1, 2):
        raise ValueError(f"frequencies must have shape [pairs] or [B, pairs], not {list(frequencies.shape)}")
    scale = number("scale", scale)
    if sections is None:
        if interleave_sections:
            raise ValueError("interleave_sections does not apply without sections")
        if positions.ndim not in (1, 2):
            raise ValueError(f"positions must have shape [P] or [B, P], not {list(positions.shape)}")
        by_pair = positions[..., None]
    else:
        axes = axis_of_each_pair(sections, frequencies.shape[-1], interleave_sections)
        count = len(sections)
        if positions.ndim not in (2, 3) or len(positions) != count:
            raise ValueError(f"positions must have shape [{count}, P] or [{count}, B, P], not {list(positions.shape)}")
        by_pair = positions.movedim(0, -1)[..., axes]
    if by_pair.ndim == 3 and frequencies.ndim == 2 and len(by_pair) != len(frequencies):
        raise ValueError(f"frequencies has {len(frequencies)} sequences, but positions has {len(by_pair)}")

    angles = by_pair.float() * frequencies.unsqueeze(-2)
    halves = [(wave * scale).float() for wave in _cos_and_sin(angles)]
    cos, sin = (half.repeat_interleave(2, -1) if interleaved else half.tile(2) for half in halves)
    return cos, sin


@guarded
def update_rope_tables(
    cos: torch.Tensor,
    sin: torch.Tensor,
    alphas: torch.Tensor,
    lengths: torch.Tensor,
    *,
    original_length: int,
    base: float = 10000.0,
    interleaved: bool = False,
) -> None:
    """Dynamic NTK in steps: rewrites in place the tables, and `alphas`, of the sequences whose factor has changed.

    A sequence's NTK factor, alpha, is 1 while its length is at most `original_length`, 3 up to twice that, 7 up to four
    times, and so on.

    cos, sin: floats [B, P, R], for positions 0 to P - 1. They may be the two halves of one [B, P, 2 * R].
    alphas: float32 [B], the factor that each table holds. 0 marks a table that is yet to be filled.
    lengths: [B].
    """
    check("cos", cos, FLOATS, (None, None, None))
    batch, size, width = cos.shape
    device = cos.device
    if width == 0 or width % 2:
        raise ValueError(f"cos has {width} columns; it needs a positive even number")
    check("sin", sin, FLOATS, cos.shape, device)
    check("alphas", alphas, FLOAT32, (batch,), device)
    check("lengths", lengths, INDICES, (batch,), device)
    check_count("original_length", original_length, INT32_MAX)
    base = checked_base(base)
    check_writable("cos", cos)
    check_writable("sin", sin)
    check_writable("alphas", alphas, any_strides=True)
    check_apart("cos", output_matrix("cos", cos), sin=output_matrix("sin", sin))
    check_apart("alphas", alphas, cos=cos, sin=sin)

    # An exponent counts the doublings exactly, where a rounded logarithm could miss a length just past a step.
    doublings = torch.frexp(((lengths.clamp(min=1) - 1) // original_length).double()).exponent
    wanted = (2 ** (doublings.double() + 1) - 1).float()
    stale = wanted != alphas
    if torch.compiler.is_compiling():  # no shape in a graph may depend on values, so every table is worked out
        chosen = torch.arange(batch, device=device)
    else:
        check_range("lengths", lengths, 0, INT32_MAX)
        chosen = stale.nonzero()[:, 0]
    bases = (base * wanted[chosen, None].double() ** ntk_power(width)).float()
    fresh = rope_tables(torch.arange(size, device=device), geometric(width, bases), interleaved=interleaved)
    for table, new in zip((cos, sin), fresh, strict=True):
        table[chosen] = torch.where(stale[chosen, None, None], new.to(table.dtype), table[chosen])
    alphas.copy_(wanted)
