"""Chooses each matrix's format, and the rotation, smoothing and rounding that go with it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch

from .. import ops
from ..checkpoints.quantized.native import FORMATS
from ..decoding.params import check_number
from ..formats import QUANTIZATIONS, CodedMatrix
from ..formats.input_transform import InputTransform, with_input_transform
from .rounding import gptq, round_to_nearest
from .smoothing import smoothing_for
from .statistics import InputStatistics

CALIBRATION_TOKENS = 16384


@dataclass(frozen=True)
class Recipe:
    quant: str | None  # None keeps floats
    experts: str | None = None  # for routed experts, in the place of `quant`
    calibration: str | None = None  # text
    calibration_tokens: int | None = None

    def __post_init__(self) -> None:
        for name, choices in (("quant", QUANTIZATIONS), ("experts", FORMATS)):
            if getattr(self, name) not in [*choices, None]:
                raise ValueError(f"{name} must be one of {', '.join(choices)}, not {getattr(self, name)!r}")
        if not (self.quant or self.experts):
            raise ValueError("there is nothing to do: give --quant, --experts or both")
        if self.calibration is None and self.calibration_tokens is not None:
            raise ValueError("--calibration-tokens needs --calibration")
        check_number("calibration_tokens", self.calibration_tokens, 1, whole=True)

    def format_for(self, routed: bool) -> str | None:
        return (routed and self.experts) or self.quant


def rotation_for(kind: str, in_features: int, is_down_proj: bool) -> int:
    """Returns the block size of a projection's Hadamard rotation, or 0 for none.

    Four bits with one scale a row need outliers spread out, and those meet an expert's down projection.
    """
    block = in_features & -in_features
    return block if is_down_proj and block > 1 and kind in ("w4a8", "w4afp8") else 0


def rotated(x: torch.Tensor, rotation: int) -> torch.Tensor:
    return ops.hadamard(x, block=rotation) if rotation else x


def quantized(
    matrices: Mapping[str, torch.Tensor], kind: str, rotation: int = 0, stats: InputStatistics | None = None
) -> dict[str, CodedMatrix]:
    """Quantises matrices that share an input to `kind`. `stats` describes that input after its `rotation`."""
    format, dtype = FORMATS[kind]
    smooth = None
    if stats is None:
        coded = [
            round_to_nearest(rotated(matrix.float(), rotation) if rotation else matrix, format)
            for matrix in matrices.values()
        ]
    else:
        weights = rotated(torch.cat([*matrices.values()]).float(), rotation)
        smooth = smoothing_for(weights, stats) if kind == "w8a8" else None
        together = gptq(weights, format, stats, smooth)
        heights = [len(matrix) for matrix in matrices.values()]
        parts = zip(together.codes.split(heights), together.scales.split(heights), strict=True)
        coded = [replace(together, codes=codes.clone(), scales=scales.clone()) for codes, scales in parts]
    for name, one in zip(matrices, coded, strict=True):
        if not one.scales.isfinite().all():
            raise ValueError(f"{name} holds values too large for {kind}")
    return {
        name: with_input_transform(one, InputTransform(order=None, rotation=rotation, smooth=smooth, dtype=dtype))
        for name, one in zip(matrices, coded, strict=True)
    }
