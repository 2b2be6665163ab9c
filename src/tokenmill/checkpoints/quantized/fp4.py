"""FP4 (E2M1) weights: two codes to a byte along the inputs, with the even input in the low half.

MXFP4 has an E8M0 scale for every 32 inputs. NVFP4 has an E4M3 scale for every 16, and a float factor for the tensor.
"""

from collections.abc import Sequence

import torch

from ...formats import MXFP4, NVFP4, CodedMatrix, WeightFormat
from ...formats.packing import powers_of_two
from ..safetensors import SafeTensors
from .codes import unpacked
from .scheme import Scheme

_E8M0_NAN = 0xFF


def _groups(files: SafeTensors, name: str, in_features: int, format: WeightFormat) -> int:
    assert isinstance(format.group, int)
    if in_features % format.group:
        raise files.fault(name, f"cannot hold {in_features} inputs, since {format} has whole groups of {format.group}")
    return in_features // format.group


def _e8m0_scales(files: SafeTensors, name: str, shape: Sequence[int], index: int | None = None) -> torch.Tensor:
    exponents = files.raw(name, shape, [torch.uint8], index)
    if (exponents == _E8M0_NAN).any():
        raise files.fault(name, "holds NaN")
    return powers_of_two(exponents)


def mxfp4_matrix(files: SafeTensors, codes: str, scales: str, shape: tuple[int, int]) -> CodedMatrix:
    """Reads the matrix [outputs, inputs] whose codes and scales have these names."""
    groups = _groups(files, codes, shape[1], MXFP4)
    pairs = files.raw(codes, (shape[0], shape[1] // 2), [torch.uint8])
    return CodedMatrix(MXFP4, unpacked(pairs, 4), _e8m0_scales(files, scales, (shape[0], groups)))


def nvfp4_matrix(
    files: SafeTensors, codes: str, scales: str, shape: tuple[int, int], factor: torch.Tensor
) -> CodedMatrix:
    """Reads the matrix [outputs, inputs] whose codes and scales have these names, times a scalar `factor`."""
    groups = _groups(files, codes, shape[1], NVFP4)
    pairs = files.raw(codes, (shape[0], shape[1] // 2), [torch.uint8])
    sub_scales = files.raw(scales, (shape[0], groups), [torch.float8_e4m3fn]).float()
    return CodedMatrix(NVFP4, unpacked(pairs, 4), torch.stack([factor.float().expand_as(sub_scales), sub_scales], 2))


class MXFP4Experts(Scheme):
    """gpt-oss's stacks of experts: `X_blocks` [experts, outputs, groups, 16] and `X_scales` [experts, outputs, groups].

    They go by the name `X_blocks`, since the float checkpoint's `X` has its inputs before its outputs.
    """

    def is_coded(self, files: SafeTensors, name: str) -> bool:
        return name.endswith("_blocks") and name in files

    def codes(self, files: SafeTensors, name: str, shape: tuple[int, int]) -> CodedMatrix:
        raise files.fault(name, "is no stack of experts, and only those are MXFP4 in this format")

    def codes_in_stack(
        self, files: SafeTensors, name: str, shape: tuple[int, int, int], index: int, rows: slice
    ) -> CodedMatrix:
        groups = (*shape[:2], _groups(files, name, shape[2], MXFP4))
        pairs = files.raw(name, (*groups, 16), [torch.uint8], index).flatten(1)[rows]
        scales = _e8m0_scales(files, name.removesuffix("blocks") + "scales", groups, index)[rows]
        return CodedMatrix(MXFP4, unpacked(pairs, 4), scales)
