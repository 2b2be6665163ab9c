"""ggml's types of tensor, as our weight formats. Codes keep their bit width, and every value stays exactly the same."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from ...formats import CodedMatrix, Stored, WeightFormat

_WEIGHTS_AT_ONCE = 1 << 19  # so that the intermediate arrays stay in the cache

Parts = tuple[np.ndarray, ...]  # codes, scales and perhaps minimums, each with a row for each block


def _fields(packed: np.ndarray, width: int, run: int) -> np.ndarray:
    """Bytes [blocks, n] as fields of `width` bits. Each `run` of bytes gives its lowest fields, then the next ones."""
    packed = np.ascontiguousarray(packed)
    whole_run = np.dtype((np.void, run))
    fields = [(packed >> shift & (1 << width) - 1).view(whole_run) for shift in range(0, 8, width)]
    return np.stack(fields, 2).reshape(len(packed), -1).view(np.uint8)


def _five_bits(blocks: np.ndarray) -> np.ndarray:
    top = np.unpackbits(blocks["top"].ravel(), bitorder="little").reshape(len(blocks), -1)
    codes: np.ndarray = _fields(blocks["low"], 4, 16) | top * np.uint8(16)
    return codes


def _factors(units: np.ndarray, multiples: np.ndarray) -> np.ndarray:
    pairs = torch.empty(*multiples.shape, 2, dtype=torch.float16)  # NumPy converts to float16 slowly
    pairs[..., 0], pairs[..., 1] = torch.from_numpy(units.copy())[:, None], torch.from_numpy(multiples.copy())
    return pairs.numpy()


def _six_bit_scales(blocks: np.ndarray) -> Parts:
    """Groups 0 to 3 have a byte each for scale and minimum. The others take its top two bits, and a nibble besides."""
    scales, minimums, nibbles = np.ascontiguousarray(blocks["multiples"].transpose(1, 0, 2))
    return tuple(
        _factors(unit, np.hstack([first & 63, low | first >> 6 << 4]))
        for unit, first, low in ((blocks["scale"], scales, nibbles & 15), (-blocks["minimum"], minimums, nibbles >> 4))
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
    return low | _fields(blocks["top"], 1, 32) * np.uint8(16), *scales


def _q6_k(blocks: np.ndarray) -> Parts:
    codes = _fields(blocks["low"], 4, 64) | _fields(blocks["top"], 2, 32) * np.uint8(16)
    return codes, _factors(blocks["scale"], blocks["multiples"])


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
        """The matrix whose bytes are `data`."""
        if self.unpack is None:
            return torch.from_numpy(data).view(self.format.dtype).view(rows, -1)
        blocks = data.view(self.layout)
        at_once = _WEIGHTS_AT_ONCE // self.block
        parts = [np.empty((len(blocks), *part.shape[1:]), part.dtype) for part in self.unpack(blocks[:1])]
        for start in range(0, len(blocks), at_once):
            for whole, part in zip(parts, self.unpack(blocks[start : start + at_once]), strict=True):
                whole[start : start + at_once] = part
        return CodedMatrix(self.format, *(torch.from_numpy(part).view(rows, -1, *part.shape[2:]) for part in parts))


def _half(bits: int, group: int = 32, *, minimum: bool = False, block: int = 0) -> WeightFormat:
    return WeightFormat(torch.float16, bits, group, minimum, block=block)


_SCALE = ("scale", "<f2")
_MINIMUM = ("minimum", "<f2")
_LOW = ("low", "u1", 16)
_TOP = ("top", "u1", 4)
_K_SCALES = [_SCALE, _MINIMUM, ("multiples", "u1", (3, 4))]
_K_LOW = ("low", "u1", 128)
_Q6_K_LAYOUT = [_K_LOW, ("top", "u1", 64), ("multiples", "i1", 16), _SCALE]

# By their numbers in a file.
TYPES = {
    0: TensorType("F32", WeightFormat(torch.float32), np.dtype("V4")),
    1: TensorType("F16", WeightFormat(torch.float16), np.dtype("V2")),
    30: TensorType("BF16", WeightFormat(torch.bfloat16), np.dtype("V2")),
    8: TensorType("Q8_0", _half(8), np.dtype([_SCALE, ("codes", "i1", 32)]), _q8_0),
    2: TensorType("Q4_0", _half(4), np.dtype([_SCALE, _LOW]), _q4_0),
    3: TensorType("Q4_1", _half(4, minimum=True), np.dtype([_SCALE, _MINIMUM, _LOW]), _q4_1),
    6: TensorType("Q5_0", _half(5), np.dtype([_SCALE, _TOP, _LOW]), _q5_0),
    7: TensorType("Q5_1", _half(5, minimum=True), np.dtype([_SCALE, _MINIMUM, _TOP, _LOW]), _q5_1),
    12: TensorType("Q4_K", _half(4, minimum=True, block=256), np.dtype([*_K_SCALES, _K_LOW]), _q4_k),
    13: TensorType("Q5_K", _half(5, minimum=True, block=256), np.dtype([*_K_SCALES, ("top", "u1", 32), _K_LOW]), _q5_k),
    14: TensorType("Q6_K", _half(6, 16, block=256), np.dtype(_Q6_K_LAYOUT), _q6_k),
}

# Known only by name, so that a refusal can say what it found.
OTHER_TYPES = {
    **dict(enumerate(["Q8_1", "Q2_K", "Q3_K"], 9)),
    **dict(enumerate(["Q8_K", "IQ2_XXS", "IQ2_XS", "IQ3_XXS", "IQ1_S", "IQ4_NL", "IQ3_S", "IQ2_S", "IQ4_XS"], 15)),
    **dict(enumerate(["I8", "I16", "I32", "I64", "F64", "IQ1_M"], 24)),
    **{34: "TQ1_0", 35: "TQ2_0", 39: "MXFP4", 40: "NVFP4", 41: "Q1_0", 42: "Q2_0"},
}
