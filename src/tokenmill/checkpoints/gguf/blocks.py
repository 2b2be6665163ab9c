"""ggml's types of tensor, as our weight formats. Codes keep their bit width, and every value stays exactly the same."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from ...formats import CodedMatrix, Stored, WeightFormat

_CHUNK_WEIGHTS = 1 << 19  # so that the intermediate arrays stay in the cache

Parts = tuple[np.ndarray, ...]  # codes, scales and perhaps minimums, each with a row for each block


def _fields(packed: np.ndarray, bits: int, run: int) -> np.ndarray:
    """Unpacks bytes [blocks, n] into fields of `bits`. Each `run` of bytes gives its lowest fields, then the next."""
    packed = np.ascontiguousarray(packed)
    whole_run = np.dtype((np.void, run))
    fields = [(packed >> shift & (1 << bits) - 1).view(whole_run) for shift in range(0, 8, bits)]
    return np.stack(fields, 2).reshape(len(packed), -1).view(np.uint8)


def _five_bits(blocks: np.ndarray) -> np.ndarray:
    high = np.unpackbits(blocks["high"].ravel(), bitorder="little").reshape(len(blocks), -1)
    codes: np.ndarray = _fields(blocks["low"], 4, 16) | high * np.uint8(16)
    return codes


def _scale_pairs(super_scales: np.ndarray, sub_scales: np.ndarray) -> np.ndarray:
    """Returns float16 [blocks, sub-blocks, 2], which pairs each sub-scale with its super-block's scale."""
    pairs = torch.empty(*sub_scales.shape, 2, dtype=torch.float16)  # NumPy converts to float16 slowly
    pairs[..., 0] = torch.from_numpy(super_scales.copy())[:, None]
    pairs[..., 1] = torch.from_numpy(sub_scales.copy())
    return pairs.numpy()


def _six_bit_scales(blocks: np.ndarray) -> Parts:
    """Unpacks the 6-bit sub-scales and minimums of a Q4_K or Q5_K super-block.

    Sub-blocks 0 to 3 have a byte each for scale and minimum. The others take its top two bits, and a nibble besides.
    """
    scales, minimums, nibbles = np.ascontiguousarray(blocks["sub_scales"].transpose(1, 0, 2))
    return tuple(
        _scale_pairs(super_scale, np.hstack([first & 63, low | first >> 6 << 4]))
        for super_scale, first, low in (
            (blocks["scale"], scales, nibbles & 15),
            (-blocks["minimum"], minimums, nibbles >> 4),
        )
    )


def _q4_0(blocks: np.ndarray) -> Parts:
    return _fields(blocks["low"], 4, 16), blocks["scale"]


def _q4_1(blocks: np.ndarray) -> Parts:
    return *_q4_0(blocks), blocks["minimum"]


def _q5_0(blocks: np.ndarray) -> Parts:
    return _five_bits(blocks), blocks["scale"]


def _q5_1(blocks: np.ndarray) -> Parts:
    return *_q5_0(blocks), blocks["minimum"]


def _q8_0(blocks: np.ndarray) -> Parts:
    return blocks["codes"], blocks["scale"]


def _q4_k(blocks: np.ndarray) -> Parts:
    return _fields(blocks["low"], 4, 32), *_six_bit_scales(blocks)


def _q5_k(blocks: np.ndarray) -> Parts:
    low, *scales = _q4_k(blocks)
    return low | _fields(blocks["high"], 1, 32) * np.uint8(16), *scales


def _q6_k(blocks: np.ndarray) -> Parts:
    codes = _fields(blocks["low"], 4, 64) | _fields(blocks["high"], 2, 32) * np.uint8(16)
    return codes, _scale_pairs(blocks["scale"], blocks["sub_scales"])


@dataclass(frozen=True)
class TensorType:
    name: str
    format: WeightFormat
    layout: np.dtype  # of a block in the file; for floats, a block is one value
    unpack: Callable[[np.ndarray], Parts] | None = None

    @property
    def block(self) -> int:
        """How many weights a block holds."""
        return self.format.block or (32 if self.format.bits else 1)

    def decode(self, data: np.ndarray, rows: int) -> Stored:
        """Returns the matrix of so many rows whose bytes are `data`."""
        if self.unpack is None:
            return torch.from_numpy(data).view(self.format.dtype).view(rows, -1)
        blocks = data.view(self.layout)
        chunk_blocks = _CHUNK_WEIGHTS // self.block
        parts = [np.empty((len(blocks), *part.shape[1:]), part.dtype) for part in self.unpack(blocks[:1])]
        for start in range(0, len(blocks), chunk_blocks):
            for whole, part in zip(parts, self.unpack(blocks[start : start + chunk_blocks]), strict=True):
                whole[start : start + chunk_blocks] = part
        return CodedMatrix(self.format, *(torch.from_numpy(part).view(rows, -1, *part.shape[2:]) for part in parts))


def _half(bits: int, group: int = 32, *, minimum: bool = False, block: int = 0) -> WeightFormat:
    return WeightFormat(torch.float16, bits, group, minimum, block=block)


_SCALE = ("scale", "<f2")
_MINIMUM = ("minimum", "<f2")
_LOW = ("low", "u1", 16)
_HIGH = ("high", "u1", 4)
_K_SCALES = [_SCALE, _MINIMUM, ("sub_scales", "u1", (3, 4))]
_K_LOW = ("low", "u1", 128)
_Q6_K_LAYOUT = [_K_LOW, ("high", "u1", 64), ("sub_scales", "i1", 16), _SCALE]

# By their numbers in a file.
TYPES = {
    0: TensorType("F32", WeightFormat(torch.float32), np.dtype("V4")),
    1: TensorType("F16", WeightFormat(torch.float16), np.dtype("V2")),
    30: TensorType("BF16", WeightFormat(torch.bfloat16), np.dtype("V2")),
    8: TensorType("Q8_0", _half(8), np.dtype([_SCALE, ("codes", "i1", 32)]), _q8_0),
    2: TensorType("Q4_0", _half(4), np.dtype([_SCALE, _LOW]), _q4_0),
    3: TensorType("Q4_1", _half(4, minimum=True), np.dtype([_SCALE, _MINIMUM, _LOW]), _q4_1),
    6: TensorType("Q5_0", _half(5), np.dtype([_SCALE, _HIGH, _LOW]), _q5_0),
    7: TensorType("Q5_1", _half(5, minimum=True), np.dtype([_SCALE, _MINIMUM, _HIGH, _LOW]), _q5_1),
    12: TensorType("Q4_K", _half(4, minimum=True, block=256), np.dtype([*_K_SCALES, _K_LOW]), _q4_k),
    13: TensorType(
        "Q5_K", _half(5, minimum=True, block=256), np.dtype([*_K_SCALES, ("high", "u1", 32), _K_LOW]), _q5_k
    ),
    14: TensorType("Q6_K", _half(6, 16, block=256), np.dtype(_Q6_K_LAYOUT), _q6_k),
}

# Known only by name, so that a refusal can say what it found.
OTHER_TYPES = {
    **dict(enumerate(["Q8_1", "Q2_K", "Q3_K"], 9)),
    **dict(enumerate(["Q8_K", "IQ2_XXS", "IQ2_XS", "IQ3_XXS", "IQ1_S", "IQ4_NL", "IQ3_S", "IQ2_S", "IQ4_XS"], 15)),
    **dict(enumerate(["I8", "I16", "I32", "I64", "F64", "IQ1_M"], 24)),
    **{34: "TQ1_0", 35: "TQ2_0", 39: "MXFP4", 40: "NVFP4", 41: "Q1_0", 42: "Q2_0"},
}
