"""FP4 (E2M1) weights: two codes to a byte along the inputs, with the even input in the low half.

MXFP4 has an E8M0 scale for every 32 inputs. NVFP4 has an E4M3 scale for every 16, and a float factor for the tensor.
"""

from collections.abc import Sequence

import numpy as np
import torch

from ...formats import MXFP4, NVFP4, CodedMatrix, WeightFormat
from ...formats.bit_moves import BlockEncoding
from ...formats.packing import powers_of_two
from ..file_matrix import Extent, FileMatrix
from ..safetensors import SafeTensors
from ..tensors import ALL
from .codes import unpacked
from .scheme import Scheme

_E8M0_NAN = 0xFF
_PAIRS = 16  # bytes of codes in a group of MXFP4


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


def _decode_codes(data: np.ndarray, rows: int) -> CodedMatrix:
    """Decodes blocks of codes alone. Their exponents are left as zeros."""
    pairs = torch.from_numpy(data).view(rows, -1)
    return CodedMatrix(MXFP4, unpacked(pairs, 4), powers_of_two(torch.zeros_like(pairs[:, ::_PAIRS])))


def _decode_exponents(data: np.ndarray, rows: int) -> CodedMatrix:
    """Decodes the exponents of blocks alone. Their codes are left as zeros."""
    exponents = torch.from_numpy(data).view(rows, -1)
    return CodedMatrix(MXFP4, exponents.new_zeros(rows, exponents.shape[1] * 2 * _PAIRS), powers_of_two(exponents))


_CODES = BlockEncoding(format=MXFP4, block=2 * _PAIRS, block_bytes=_PAIRS, decode=_decode_codes)
_EXPONENTS = BlockEncoding(format=MXFP4, block=2 * _PAIRS, block_bytes=1, decode=_decode_exponents)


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
        pairs = files.raw(name, (*groups, _PAIRS), [torch.uint8], index).flatten(1)[rows]
        scales = _e8m0_scales(files, name.removesuffix("blocks") + "scales", groups, index)[rows]
        return CodedMatrix(MXFP4, unpacked(pairs, 4), scales)

    def locate_codes_in_stack(
        self, files: SafeTensors, name: str, shape: tuple[int, int, int], index: int
    ) -> FileMatrix | None:
        groups = (*shape[:2], _groups(files, name, shape[2], MXFP4))
        parts = (name, (*groups, _PAIRS), _CODES), (name.removesuffix("blocks") + "scales", groups, _EXPONENTS)
        extents = []
        for part, stored_shape, encoding in parts:
            entry = files.entry(part)
            if (entry.dtype, entry.shape) != (torch.uint8, stored_shape):
                return None
            files.mark_read(part)
            extents.append(Extent.of(entry.file, encoding, entry.start + entry.nbytes // shape[0] * index, shape[1:]))
        return FileMatrix(
            extents=tuple(extents), width=shape[2], read=lambda: self.codes_in_stack(files, name, shape, index, ALL)
        )
