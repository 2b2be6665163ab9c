"""Lays a matrix out as ggml's blocks, with no value changed. This is the inverse of `TensorType.decode`."""

import functools
from collections.abc import Callable

import numpy as np
import torch

from ...checkpoints.gguf.blocks import TYPES, TensorType
from ...formats import CodedMatrix, Stored, WeightFormat

Fields = dict[str, np.ndarray]  # by the names in a type's layout, each with a row for each block


def _packed(codes: np.ndarray, low: int, bits: int, run: int) -> np.ndarray:
    """Packs `bits` of codes [blocks, n] from bit `low` up. Each `run` of codes fills a field of as many bytes."""
    fields = (codes >> low & (1 << bits) - 1).reshape(len(codes), -1, 8 // bits, run)
    packed: np.ndarray = functools.reduce(np.bitwise_or, (fields[:, :, i] << i * bits for i in range(8 // bits)))
    return packed


def _q8_0(codes: np.ndarray, scales: np.ndarray) -> Fields:
    return {"scale": scales, "codes": codes}


def _q4_0(codes: np.ndarray, scales: np.ndarray) -> Fields:
    return {"scale": scales, "low": _packed(codes, 0, 4, 16)}


def _q5_0(codes: np.ndarray, scales: np.ndarray) -> Fields:
    return _q4_0(codes, scales) | {"high": _packed(codes, 4, 1, 1)}


def _q5_1(codes: np.ndarray, scales: np.ndarray, minimums: np.ndarray) -> Fields:
    return _q5_0(codes, scales) | {"minimum": minimums}


def _q4_k(codes: np.ndarray, scales: np.ndarray, minimums: np.ndarray) -> Fields:
    """The first four sub-scales and sub-minimums have a byte each. The others take its top bits, and a nibble."""
    six_bits = [pairs[:, 1::2].astype(np.uint8) for pairs in (scales, minimums)]
    own_bytes = [values[:, :4] | values[:, 4:] >> 4 << 6 for values in six_bits]
    nibbles = six_bits[0][:, 4:] & 15 | six_bits[1][:, 4:] << 4
    return {
        "scale": scales[:, 0],
        "minimum": -minimums[:, 0],
        "sub_scales": np.hstack([*own_bytes, nibbles]),
        "low": _packed(codes, 0, 4, 32),
    }


def _q5_k(codes: np.ndarray, scales: np.ndarray, minimums: np.ndarray) -> Fields:
    return _q4_k(codes, scales, minimums) | {"high": _packed(codes, 4, 1, 32)}


def _q6_k(codes: np.ndarray, scales: np.ndarray) -> Fields:
    return {
        "low": _packed(codes, 0, 4, 64),
        "high": _packed(codes, 4, 2, 32),
        "sub_scales": scales[:, 1::2].astype(np.int8),
        "scale": scales[:, 0],
    }


_FIELDS: dict[str, Callable[..., Fields]] = {
    "Q8_0": _q8_0,
    "Q4_0": _q4_0,
    "Q5_0": _q5_0,
    "Q5_1": _q5_1,
    "Q4_K": _q4_k,
    "Q5_K": _q5_k,
    "Q6_K": _q6_k,
}


def type_of(matrix: Stored) -> TensorType:
    format = matrix.format if isinstance(matrix, CodedMatrix) else WeightFormat(matrix.dtype)
    return next(kind for kind in TYPES.values() if kind.format == format)


def encode(matrix: Stored) -> np.ndarray:
    """Returns the bytes of floats, or of codes whose rows are whole blocks, as a flat array of uint8."""
    if isinstance(matrix, torch.Tensor):
        return matrix.contiguous().flatten().view(torch.uint8).numpy()
    kind = type_of(matrix)
    blocks = np.empty(matrix.codes.numel() // kind.block, kind.layout)
    for name, values in _FIELDS[kind.name](*(part.reshape(len(blocks), -1).numpy() for part in matrix.parts)).items():
        blocks[name] = values.reshape(blocks[name].shape)
    return blocks.view(np.uint8)
