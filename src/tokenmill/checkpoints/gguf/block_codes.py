"""Unpacks ggml's blocks that hold a code for each weight. Each function takes the blocks of the type that it names."""

import numpy as np
import torch

from ...formats.packing import powers_of_two

Parts = tuple[np.ndarray, ...]  # codes, scales and perhaps minimums, each with a row for each block

_NVFP4_SCALES = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float().abs().numpy()
_NVFP4_SCALES[0x7F] = 0  # as ggml reads this NaN. It ignores the sign, too


def bit_fields(packed: np.ndarray, bits: int, run: int) -> np.ndarray:
    """Unpacks bytes [blocks, n] into fields of `bits`. Each `run` of bytes gives its lowest fields, then the next."""
    packed = np.ascontiguousarray(packed)
    whole_run = np.dtype((np.void, run))
    fields = [(packed >> shift & (1 << bits) - 1).view(whole_run) for shift in range(0, 8, bits)]
    return np.stack(fields, 2).reshape(len(packed), -1).view(np.uint8)


def _five_bits(blocks: np.ndarray) -> np.ndarray:
    high = np.unpackbits(blocks["high"].ravel(), bitorder="little").reshape(len(blocks), -1)
    codes: np.ndarray = bit_fields(blocks["low"], 4, 16) | high * np.uint8(16)
    return codes


def scale_pairs(super_scales: np.ndarray, sub_scales: np.ndarray) -> np.ndarray:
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
        scale_pairs(super_scale, np.hstack([first & 63, low | first >> 6 << 4]))
        for super_scale, first, low in (
            (blocks["scale"], scales, nibbles & 15),
            (-blocks["minimum"], minimums, nibbles >> 4),
        )
    )


def q4_0(blocks: np.ndarray) -> Parts:
    return bit_fields(blocks["low"], 4, 16), blocks["scale"]


def q4_1(blocks: np.ndarray) -> Parts:
    return *q4_0(blocks), blocks["minimum"]


def q5_0(blocks: np.ndarray) -> Parts:
    return _five_bits(blocks), blocks["scale"]


def q5_1(blocks: np.ndarray) -> Parts:
    return *q5_0(blocks), blocks["minimum"]


def q8_0(blocks: np.ndarray) -> Parts:
    return blocks["codes"], blocks["scale"]


def q4_k(blocks: np.ndarray) -> Parts:
    return bit_fields(blocks["low"], 4, 32), *_six_bit_scales(blocks)


def q5_k(blocks: np.ndarray) -> Parts:
    low, *scales = q4_k(blocks)
    return low | bit_fields(blocks["high"], 1, 32) * np.uint8(16), *scales


def q6_k(blocks: np.ndarray) -> Parts:
    codes = bit_fields(blocks["low"], 4, 64) | bit_fields(blocks["high"], 2, 32) * np.uint8(16)
    return codes, scale_pairs(blocks["scale"], blocks["sub_scales"])


def in_order(packed: np.ndarray, bits: int) -> np.ndarray:
    """Unpacks bytes [blocks, n] into fields of `bits`, where each byte gives all of its fields, the lowest first."""
    octets = np.arange(256, dtype=np.uint8)[:, None]
    table = (octets >> np.arange(0, 8, bits, dtype=np.uint8) & (1 << bits) - 1).view(f"u{8 // bits}")[:, 0]
    return table.take(packed).view(np.uint8)


def q2_k(blocks: np.ndarray) -> Parts:
    both = blocks["sub_scales"]
    codes = bit_fields(blocks["low"], 2, 32)
    return codes, scale_pairs(blocks["scale"], both & 15), scale_pairs(-blocks["minimum"], both >> 4)


def q3_k(blocks: np.ndarray) -> Parts:
    codes = bit_fields(blocks["low"], 2, 32) | bit_fields(blocks["high"], 1, 32) * np.uint8(4)
    sub_scales = bit_fields(blocks["low_scales"], 4, 8) | bit_fields(blocks["high_scales"], 2, 4) << 4
    return codes, scale_pairs(blocks["scale"], sub_scales.view(np.int8) - 32)


def iq4_xs(blocks: np.ndarray) -> Parts:
    sub_scales = in_order(blocks["low_scales"], 4) | in_order(blocks["high_scales"], 2) << 4
    return bit_fields(blocks["low"], 4, 16), scale_pairs(blocks["scale"], sub_scales.view(np.int8) - 32)


def q1_0(blocks: np.ndarray) -> Parts:
    return in_order(blocks["low"], 1), blocks["scale"]


def q2_0(blocks: np.ndarray) -> Parts:
    return in_order(blocks["low"], 2), blocks["scale"]


def tq2_0(blocks: np.ndarray) -> Parts:
    return bit_fields(blocks["low"], 2, 32), blocks["scale"]


def tq1_0(blocks: np.ndarray) -> Parts:
    """A byte is a fraction of 256 in base 3. Each run of bytes gives its first digits, then its second, and so on."""
    runs = ((blocks["first"], 5), (blocks["second"], 5), (blocks["third"], 4))
    shifted = np.hstack([run * np.uint8(3**digit) for run, digits in runs for digit in range(digits)])
    return (shifted > 85).view(np.uint8) + (shifted > 170).view(np.uint8), blocks["scale"]


def mxfp4(blocks: np.ndarray) -> Parts:
    return bit_fields(blocks["low"], 4, 16), powers_of_two(torch.from_numpy(blocks["exponent"].copy())).float().numpy()


def nvfp4(blocks: np.ndarray) -> Parts:
    """The tensor's factor, which is stored apart, starts as 1."""
    stored = blocks["sub_scales"]
    pairs = np.ones((*stored.shape, 2), np.float32)
    pairs[..., 1] = _NVFP4_SCALES.take(stored)
    return bit_fields(blocks["low"], 4, 8), pairs
