"""Chooses each matrix's format, and the rotation, smoothing and rounding that go with it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch

from .. import ops
from ..checkpoints import Tensors
from ..checkpoints.quantized.native import FORMATS
from ..decoding.params import check_number
from ..formats import QUANTIZATIONS, SPAN, CodedMatrix, WeightFormat
from ..formats.input_transform import InputTransform, with_input_transform
from ..layers.quant_mix import importance_in_layer, importance_of, projection_quant
from ..ops.internal import is_searched, searched
from .rounding import gptq, round_to_nearest
from .smoothing import smoothing_for
from .statistics import InputStatistics

CALIBRATION_TOKENS = 16384
# What stands in, as in llama.cpp, where a GGUF file's rows would not be whole super-blocks: Q5_0, Q5_1 and Q8_0.
_FALLBACKS = {
    "q4_k": WeightFormat(dtype=torch.float16, bits=5, group=32),
    "q5_k": WeightFormat(dtype=torch.float16, bits=5, group=32, minimum=True),
    "q6_k": QUANTIZATIONS["q8_0"],
}
_GGUF_KINDS = ("q8_0", "q4_0", *_FALLBACKS)


class Target(NamedTuple):
    """What some matrices are quantised to."""

    kind: str
    for_gguf: bool = False
    mixed: bool = True  # a K-quant gives some projections more bits, as `quant` does

    def format_of(self, name: str, width: int) -> WeightFormat:
        kind = (self.mixed and projection_quant(self.kind, name)) or self.kind
        format, _ = FORMATS[kind]
        if self.for_gguf and width % SPAN:  # no type of GGUF holds such rows, so they will be floats
            return QUANTIZATIONS["q8_0"]
        return _FALLBACKS[kind] if self.for_gguf and format.block and width % format.block else format


@dataclass(frozen=True)
class Recipe:
    quant: str | None  # None keeps floats
    experts: str | None = None  # for routed experts, in the place of `quant`
    calibration: str | None = None  # text
    calibration_tokens: int | None = None
    for_gguf: bool = False  # `quantize` sets this by the name of its output

    def __post_init__(self) -> None:
        for name, choices in (("quant", QUANTIZATIONS), ("experts", FORMATS)):
            if getattr(self, name) not in [*choices, None]:
                raise ValueError(f"{name} must be one of {', '.join(choices)}, not {getattr(self, name)!r}")
            if self.for_gguf and getattr(self, name) not in [*_GGUF_KINDS, None]:
                raise ValueError(f"a GGUF file holds {', '.join(_GGUF_KINDS)}, but not {getattr(self, name)}")
        if not (self.quant or self.experts):
            raise ValueError("there is nothing to do: give --quant, --experts or both")
        if self.calibration is None and self.calibration_tokens is not None:
            raise ValueError("--calibration-tokens needs --calibration")
        check_number("calibration_tokens", self.calibration_tokens, 1, whole=True)

    def format_for(self, routed: bool) -> Target | None:
        kind = (routed and self.experts) or self.quant
        return Target(kind=kind, for_gguf=self.for_gguf) if kind else None


def rotation_for(target: Target, in_features: int, is_down_proj: bool) -> int:
    """Returns the block size of a projection's Hadamard rotation, or 0 for none.

    Four bits with one scale a row need outliers spread out, and those meet an expert's down projection.
    """
    block = in_features & -in_features
    return block if is_down_proj and block > 1 and target.kind in ("w4a8", "w4afp8") else 0


def rotated(x: torch.Tensor, rotation: int) -> torch.Tensor:
    return ops.hadamard(x, block=rotation) if rotation else x


def _rounded(
    name: str, matrices: Mapping[str, torch.Tensor], format: WeightFormat, rotation: int, layer: Tensors | None
) -> CodedMatrix:
    """Rounds the matrix `name` without calibration, as loading does."""
    matrix = matrices[name]
    if not is_searched(format):
        return round_to_nearest(rotated(matrix.float(), rotation) if rotation else matrix, format)
    heights = {other: len(values) for other, values in matrices.items()}
    importance = importance_of(matrix) if layer is None else importance_in_layer(name, matrix, layer, heights)
    return searched(name, matrix, format, importance)


def quantized(
    matrices: Mapping[str, torch.Tensor],
    target: Target,
    rotation: int = 0,
    stats: InputStatistics | None = None,
    layer: Tensors | None = None,
) -> dict[str, CodedMatrix]:
    """Quantises matrices that share an input. `stats` describes that input after its `rotation`.

    The dense projections of a block are given the `layer` in which to find their neighbours.
    """
    formats = {name: target.format_of(name, matrix.shape[1]) for name, matrix in matrices.items()}
    smooth = None
    coded = dict[str, CodedMatrix]()
    for format in dict.fromkeys(formats.values()):
        names = [name for name in matrices if formats[name] == format]
        if stats is None:
            coded |= {name: _rounded(name, matrices, format, rotation, layer) for name in names}
            continue
        weights = rotated(torch.cat([matrices[name] for name in names]).float(), rotation)
        smooth = smoothing_for(weights, stats) if target.kind == "w8a8" else None
        together = gptq(" or ".join(names), weights, format, stats, smooth)
        pieces = [part.split([len(matrices[name]) for name in names]) for part in together.parts]
        for name, *parts in zip(names, *pieces, strict=True):
            coded[name] = CodedMatrix(format, *(part.clone() for part in parts))
    for name, one in coded.items():
        if not one.scales.isfinite().all():
            raise ValueError(f"{name} holds values too large for {target.kind}")
    transform = InputTransform(order=None, rotation=rotation, smooth=smooth, dtype=FORMATS[target.kind][1])
    return {name: with_input_transform(coded[name], transform) for name in matrices}
