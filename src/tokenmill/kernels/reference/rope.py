"""Rotary position embedding."""

import torch

from ...formats import Norm, Rotation
from .norm import normalized
from .precision import wide


def rotated(x: torch.Tensor, rotation: Rotation, norm: Norm | None) -> torch.Tensor:
    tables = 0 if rotation.tables is None else rotation.tables
    cos, sin = (
        (wave if wave.ndim == 3 else wave[None])[tables, rotation.positions, None]
        for wave in (rotation.cos, rotation.sin)
    )
    width = cos.shape[-1]
    x = normalized(wide(x), norm) if norm and not rotation.norm_last else wide(x)
    y = x[..., :width]
    if rotation.interleaved:
        turned = torch.stack([-y[..., 1::2], y[..., ::2]], -1).flatten(-2)
    else:
        turned = torch.cat([-y[..., width // 2 :], y[..., : width // 2]], -1)
    x = torch.cat([y * cos + turned * sin, x[..., width:]], -1)
    return normalized(x, norm) if norm and rotation.norm_last else x
