"""Unpacks ggml's I-quants, whose blocks hold indices into a grid (a codebook) of vectors of 4 or 8 weights.

A grid has few distinct magnitudes. So each weight gets a code of its own: the rank of its magnitude, with its sign in
the bit above. The tables here give those codes their levels.
"""

import functools

import numpy as np

from .block_codes import Parts, in_order, scale_pairs


def _with_signs(*magnitudes: int) -> tuple[int, ...]:
    return *magnitudes, *(-magnitude for magnitude in magnitudes)


IQ3_S_LEVELS = _with_signs(1, 3, 5, 7, 9, 11, 13, 15)
IQ3_XXS_LEVELS = _with_signs(4, 12, 20, 28, 36, 44, 52, 62)
IQ2_LEVELS = _with_signs(8, 25, 43, 0)
# IQ1's grid holds -1, 0 and 1, to which an eighth is added or, by a bit of the block, from which it is taken.
IQ1_S_LEVELS = (-7, 1, 9, 0)
IQ1_M_LEVELS = (*IQ1_S_LEVELS, -9, -1, 7, 0)

_EACH_BYTE = np.uint64(0x0101010101010101)
_SEVEN_BITS = np.arange(0, 28, 7, dtype=np.uint32)
_THREE_BITS = np.arange(0, 12, 3, dtype=np.uint16)


@functools.cache
def _grid(name: str) -> np.ndarray:
    """Returns a type's vectors, each as one integer whose bytes are the ranks of its values."""
    from gguf import quants  # here, since most files need no grid

    kind = getattr(quants, name)
    kind.init_grid()
    ranks: np.ndarray = np.searchsorted(sorted(kind.grid_map), kind.grid.reshape(kind.grid_shape)).astype(np.uint8)
    return ranks.view(f"u{ranks.shape[1]}")[:, 0]


@functools.cache
def _sign_codes(bit: int, parity: bool) -> np.ndarray:
    """Maps 8 signs to 8 bytes that have them in `bit`. With `parity`, the last sign makes the count of minuses even."""
    signs = in_order(np.arange(128 if parity else 256, dtype=np.uint8)[:, None], 1)
    if parity:
        signs[:, 7] = signs.sum(1) & 1
    signs <<= bit
    return signs.view(np.uint64)[:, 0]


def _signed_codes(name: str, indices: np.ndarray, signs: np.ndarray, parity: bool) -> np.ndarray:
    """Returns codes [blocks, 256], given the indices of a block's vectors and a field of signs for every 8 weights."""
    magnitudes = _grid(name).take(indices.reshape(len(indices), -1)).view(np.uint64)
    bit = 3 if name.startswith("IQ3") else 2
    codes: np.ndarray = magnitudes | _sign_codes(bit, parity).take(signs.reshape(len(signs), -1))
    return codes.view(np.uint8)


def _odd_scales(super_scales: np.ndarray, stored: np.ndarray) -> np.ndarray:
    return scale_pairs(super_scales, stored.astype(np.int8) * 2 + 1)


def _joined(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    indices: np.ndarray = low | high.reshape(low.shape).astype(np.uint16) << 8
    return indices


def _xxs(name: str, indices: np.ndarray, words: np.ndarray, super_scales: np.ndarray) -> Parts:
    """Each of the `words` serves 32 weights, with four fields of 7 signs and then a sub-scale."""
    codes = _signed_codes(name, indices, words[..., None] >> _SEVEN_BITS & 127, parity=True)
    return codes, _odd_scales(super_scales, words >> 28)


def iq2_xxs(blocks: np.ndarray) -> Parts:
    return _xxs("IQ2_XXS", blocks["groups"]["indices"], blocks["groups"]["signs"], blocks["scale"])


def iq3_xxs(blocks: np.ndarray) -> Parts:
    return _xxs("IQ3_XXS", blocks["indices"], blocks["signs"], blocks["scale"])


def iq2_xs(blocks: np.ndarray) -> Parts:
    codes = _signed_codes("IQ2_XS", blocks["vectors"] & 511, blocks["vectors"] >> 9, parity=True)
    return codes, _odd_scales(blocks["scale"], in_order(blocks["sub_scales"], 4))


def _s(name: str, high_bits: int, blocks: np.ndarray) -> Parts:
    indices = _joined(blocks["indices"], in_order(blocks["high"], high_bits))
    codes = _signed_codes(name, indices, blocks["signs"], parity=False)
    return codes, _odd_scales(blocks["scale"], in_order(blocks["sub_scales"], 4))


iq2_s = functools.partial(_s, "IQ2_S", 2)
iq3_s = functools.partial(_s, "IQ3_S", 1)


def iq1_s(blocks: np.ndarray) -> Parts:
    """A group that takes the eighth away is stored negated, with a negative sub-scale, so two bits suffice."""
    words = blocks["high"]
    indices = _joined(blocks["indices"], words[..., None] >> _THREE_BITS & 7)
    negated = words >> 15
    grid = _grid("IQ1_S")
    both = np.concatenate([grid, 2 * _EACH_BYTE - grid])
    codes = both.take(indices | negated.repeat(4, 1) << 11).view(np.uint8)
    sub_scales = ((words >> 12 & 7).astype(np.int8) * 2 + 1) * (1 - 2 * negated.astype(np.int8))
    return codes, scale_pairs(blocks["scale"], sub_scales)


def iq1_m(blocks: np.ndarray) -> Parts:
    """An index has a twelfth bit, which takes the eighth away. The scale is the top nibbles of the four words."""
    words = blocks["sub_scales"]
    grid = _grid("IQ1_S")
    both = np.concatenate([grid, grid | 4 * _EACH_BYTE])
    codes = both.take(_joined(blocks["indices"], in_order(blocks["high"], 4))).view(np.uint8)
    super_scales = np.bitwise_or.reduce(words >> 12 << np.arange(0, 16, 4, dtype=np.uint16), 1).view(np.float16)
    return codes, _odd_scales(super_scales, (words[..., None] >> _THREE_BITS & 7).reshape(len(words), -1))
