"""ggml's types of tensor, as our weight formats. Every value stays exactly the same."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ...formats import MXFP4, NVFP4, QUANTIZATIONS, CodedMatrix, Stored, WeightFormat
from ...formats.bit_moves import BlockEncoding
from ..file_matrix import float_encoding
from . import block_codes as codes
from . import block_grids as grids
from .block_codes import Parts

_CHUNK_WEIGHTS = 1 << 19  # so that the intermediate arrays stay in the cache
# Their levels come from grids or from arithmetic, or their scales do. All other types only keep bits in other places.
_COMPUTED = {"F8_E4M3", "IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "TQ1_0", "NVFP4"}


@dataclass(frozen=True)
class TensorType:
    name: str
    format: WeightFormat
    layout: np.dtype  # of a block in the file
    block: int = 1  # how many weights a block holds
    unpack: Callable[[np.ndarray], Parts] | None = None  # None where a block is one value

    @functools.cached_property
    def encoding(self) -> BlockEncoding | None:
        """What packs this type straight from a file, if moving bits is enough for that."""
        if self.name in _COMPUTED:
            return None
        if not self.format.bits:
            return float_encoding(self.format.dtype)
        return BlockEncoding(format=self.format, block=self.block, block_bytes=self.layout.itemsize, decode=self.decode)

    def decode(self, data: np.ndarray, rows: int) -> Stored:
        """Returns the matrix of so many rows whose bytes are `data`. A NaN in it shows in its scales."""
        if self.format.floating:
            nan = (data & 0x7F).reshape(rows, -1).max(1, keepdims=True) == 0x7F
            values = torch.from_numpy(data).view(torch.float8_e4m3fn).view(rows, -1)
            return CodedMatrix(self.format, values, torch.where(torch.from_numpy(nan), torch.nan, 1.0))
        if self.unpack is None:
            return torch.from_numpy(data).view(self.format.dtype).view(rows, -1)
        blocks = data.view(self.layout)
        chunk_blocks = _CHUNK_WEIGHTS // self.block
        parts = [np.empty((len(blocks), *part.shape[1:]), part.dtype) for part in self.unpack(blocks[:1])]
        for start in range(0, len(blocks), chunk_blocks):
            for whole, part in zip(parts, self.unpack(blocks[start : start + chunk_blocks]), strict=True):
                whole[start : start + chunk_blocks] = part
        return CodedMatrix(self.format, *(torch.from_numpy(part).view(rows, -1, *part.shape[2:]) for part in parts))


def _half(bits: int, group: int = 32, **options: Any) -> WeightFormat:
    return WeightFormat(torch.float16, bits, group, **options)


def _type(name: str, format: WeightFormat, unpack: Callable[[np.ndarray], Parts], *fields: Any) -> TensorType:
    """Describes a type whose block is one super-block of its format or, without those, one group."""
    block = format.block or format.group
    assert isinstance(block, int)
    return TensorType(name=name, format=format, layout=np.dtype(list(fields)), block=block, unpack=unpack)


def _bytes(**counts: int) -> list[tuple[str, str, int]]:
    return [(name, "u1", count) for name, count in counts.items()]


_IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_TERNARY_LEVELS = (-1, 0, 1, 2)
_Q2_K = _half(2, 16, minimum=True, block=256, sub_scale="uint4")
_Q3_K = _half(3, 16, block=256, sub_scale="int6")
_TERNARY = _half(2, 256, table=_TERNARY_LEVELS)
_IQ3_XXS = _half(4, block=256, table=grids.IQ3_XXS_LEVELS, divisor=4)
_IQ3_S = _half(4, block=256, table=grids.IQ3_S_LEVELS)
_IQ2_XXS = _half(3, block=256, table=grids.IQ2_LEVELS, divisor=8)
_IQ2 = _half(3, 16, block=256, table=grids.IQ2_LEVELS, divisor=8)
_IQ1_M = _half(3, 16, block=256, table=grids.IQ1_M_LEVELS, divisor=8)
_IQ1_S = _half(2, block=256, table=grids.IQ1_S_LEVELS, divisor=8)
_IQ4_XS = _half(4, block=256, table=_IQ4_LEVELS)

_SCALE = ("scale", "<f2")
_MINIMUM = ("minimum", "<f2")
_K_SCALES = [_SCALE, _MINIMUM, ("sub_scales", "u1", (3, 4))]
_NVFP4_LAYOUT = np.dtype(_bytes(sub_scales=4, low=32))

# By their numbers in a file.
TYPES = {
    0: TensorType("F32", WeightFormat(torch.float32), np.dtype("V4")),
    1: TensorType("F16", WeightFormat(torch.float16), np.dtype("V2")),
    30: TensorType("BF16", WeightFormat(torch.bfloat16), np.dtype("V2")),
    43: TensorType("F8_E4M3", WeightFormat(torch.float32, 8, "row", floating=True), np.dtype("V1")),
    8: _type("Q8_0", _half(8), codes.q8_0, _SCALE, ("codes", "i1", 32)),
    2: _type("Q4_0", _half(4), codes.q4_0, _SCALE, *_bytes(low=16)),
    3: _type("Q4_1", _half(4, minimum=True), codes.q4_1, _SCALE, _MINIMUM, *_bytes(low=16)),
    6: _type("Q5_0", _half(5), codes.q5_0, _SCALE, *_bytes(high=4, low=16)),
    7: _type("Q5_1", _half(5, minimum=True), codes.q5_1, _SCALE, _MINIMUM, *_bytes(high=4, low=16)),
    10: _type("Q2_K", _Q2_K, codes.q2_k, *_bytes(sub_scales=16, low=64), _SCALE, _MINIMUM),
    11: _type("Q3_K", _Q3_K, codes.q3_k, *_bytes(high=32, low=64, low_scales=8, high_scales=4), _SCALE),
    12: _type("Q4_K", QUANTIZATIONS["q4_k"], codes.q4_k, *_K_SCALES, *_bytes(low=128)),
    13: _type("Q5_K", QUANTIZATIONS["q5_k"], codes.q5_k, *_K_SCALES, *_bytes(high=32, low=128)),
    14: _type("Q6_K", QUANTIZATIONS["q6_k"], codes.q6_k, *_bytes(low=128, high=64), ("sub_scales", "i1", 16), _SCALE),
    20: _type("IQ4_NL", _half(4, table=_IQ4_LEVELS), codes.q4_0, _SCALE, *_bytes(low=16)),
    23: _type("IQ4_XS", _IQ4_XS, codes.iq4_xs, _SCALE, *_bytes(high_scales=2, low_scales=4, low=128)),
    21: _type("IQ3_S", _IQ3_S, grids.iq3_s, _SCALE, *_bytes(indices=64, high=8, signs=32, sub_scales=4)),
    18: _type("IQ3_XXS", _IQ3_XXS, grids.iq3_xxs, _SCALE, *_bytes(indices=64), ("signs", "<u4", 8)),
    22: _type("IQ2_S", _IQ2, grids.iq2_s, _SCALE, *_bytes(indices=32, signs=32, high=8, sub_scales=8)),
    17: _type("IQ2_XS", _IQ2, grids.iq2_xs, _SCALE, ("vectors", "<u2", 32), *_bytes(sub_scales=8)),
    16: _type("IQ2_XXS", _IQ2_XXS, grids.iq2_xxs, _SCALE, ("groups", [*_bytes(indices=4), ("signs", "<u4")], 8)),
    29: _type("IQ1_M", _IQ1_M, grids.iq1_m, *_bytes(indices=32, high=16), ("sub_scales", "<u2", 4)),
    19: _type("IQ1_S", _IQ1_S, grids.iq1_s, _SCALE, *_bytes(indices=32), ("high", "<u2", 8)),
    34: _type("TQ1_0", _TERNARY, codes.tq1_0, *_bytes(first=32, second=16, third=4), _SCALE),
    35: _type("TQ2_0", _TERNARY, codes.tq2_0, *_bytes(low=64), _SCALE),
    41: _type("Q1_0", _half(1, 128, table=(-1, 1)), codes.q1_0, _SCALE, *_bytes(low=16)),
    42: _type("Q2_0", _half(2, 64, table=_TERNARY_LEVELS), codes.q2_0, _SCALE, *_bytes(low=16)),
    39: _type("MXFP4", MXFP4, codes.mxfp4, ("exponent", "u1"), *_bytes(low=16)),
    40: TensorType(name="NVFP4", format=NVFP4, layout=_NVFP4_LAYOUT, block=64, unpack=codes.nvfp4),
}

# Types that hold no weights. They are known by name, so that a refusal can say what it found.
OTHER_TYPES = {9: "Q8_1", 15: "Q8_K", **dict(enumerate(["I8", "I16", "I32", "I64", "F64"], 24))}
