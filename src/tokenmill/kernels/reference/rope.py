"""Rotary position embedding (RoPE), with an optional QK-norm before or after it."""

import torch

from ...formats import Norm, Rotation
from .norm import normalized
from .precision import upcast


def rotated(x: torch.Tensor, rotation: Rotation, norm: Norm | None) -> torch.Tensor:
    tables = 0 if rotation.tables is None else rotation.tables
    cos, sin = (
        (wave if wave.ndim == 3 else wave[None])[tables, rotation.positions, None]
        for wave in (rotation.cos, rotation.sin)
    )
    rotary_dim = cos.shape[-1]
    x = normalized(upcast(x), norm) if norm and not rotation.norm_last else upcast(x)
    y = x[..., :rotary_dim]
    if rotation.interleaved:
        rotated_half = torch.stack([-y[..., 1::2], y[..., ::2]], -1).flatten(-2)
    else:
        rotated_half = torch.cat([-y[..., rotary_dim // 2 :], y[..., : rotary_dim // 2]], -1)
    x = torch.cat([y * cos + rotated_half * sin, x[..., rotary_dim:]], -1)
    return normalized(x, norm) if norm and rotation.norm_last else x
