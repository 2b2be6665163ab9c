"""Turns stored codes, scales and zero points into a `CodedMatrix` of exactly the same values, or into floats."""

import math
import reprlib
from collections.abc import Sequence

import torch

from ... import ops
from ...formats import SPAN, CodedMatrix, Group, WeightFormat
from ...formats.activations import grouping
from ...formats.input_transform import InputTransform, transform_of, with_input_transform
from .. import limits
from ..config import Config
from ..safetensors import SafeTensors
from ..tensors import FLOATS

# Inputs are rounded to int8 in the weight's groups. A checkpoint that was made for float inputs gets none longer.
_MAX_GROUP_SIZE = 128


def checked_group(settings: Config, key: str, size: object) -> Group:
    if type(size) is not int or not (size in (-1, 16) or (0 < size <= limits.CHANNELS and size % SPAN == 0)):
        raise ValueError(
            f"{key} in {settings.origin} gives groups of {reprlib.repr(size)}; supported: 16, multiples of 32, and -1"
        )
    return "row" if size == -1 else size


def group_count(in_features: int, group: Group) -> int:
    return 1 if group == "row" else -(-in_features // group)


def word_count(codes: int, bits: int) -> int:
    """Returns the number of int32 words that hold so many codes."""
    return -(-codes * bits // 32)


def unpacked(words: torch.Tensor, bits: int) -> torch.Tensor:
    """Returns a uint8 for each field of 4 or 8 bits along the last dimension, from the lowest bits up."""
    octets = words.flatten().view(torch.uint8).view(*words.shape[:-1], -1)
    return octets if bits == 8 else torch.stack([octets & 15, octets >> 4], -1).flatten(-2)


def read_scales(
    files: SafeTensors, name: str, shape: Sequence[int], dtypes: Sequence[torch.dtype] = FLOATS
) -> torch.Tensor:
    """Reads a tensor of scales, which by default may have any float dtype."""
    return files.raw(name, shape, dtypes)


def read_order(files: SafeTensors, name: str, in_features: int, group: Group, act_order: bool) -> torch.Tensor | None:
    """Reads `g_idx`, and returns the permutation of the inputs that makes groups contiguous, or None.

    In an `act_order` checkpoint, an expert that happens to keep its order must still take the same steps as the rest.
    """
    if not act_order and name not in files:
        return None
    groups, order = files.raw(name, (in_features,), (torch.int32, torch.int64)).sort(stable=True)
    if not torch.equal(groups.long(), torch.arange(in_features) // grouping(in_features, group)[1]):
        raise files.fault(name, f"does not put the inputs into groups of {in_features if group == 'row' else group}")
    return order.int() if (act_order and groups[-1] > 0) or not torch.equal(order, torch.arange(in_features)) else None


def integer_matrix(
    codes: torch.Tensor,
    bits: int,
    group: Group,
    scales: torch.Tensor,
    zeros: torch.Tensor | None,
    order: torch.Tensor | None = None,
    float_inputs: bool = True,
) -> CodedMatrix:
    """Returns scales * (codes - zeros), for uint8 codes [outputs, inputs] and scales [outputs, groups].

    Zero points default to 2^(bits - 1).

    float_inputs: whether it was quantised for float activations.
    """
    in_features = codes.shape[1]
    minimums = None
    if zeros is not None:
        scales = scales.float()  # so that the minimums are exact
        minimums = scales * ((128.0 if bits == 8 else 0.0) - zeros)
    if float_inputs and (size := grouping(in_features, group)[1]) > _MAX_GROUP_SIZE:
        group = _MAX_GROUP_SIZE if group == "row" else math.gcd(group, _MAX_GROUP_SIZE)
        whole = torch.arange(0, in_features, group) // size
        scales = scales[:, whole]
        minimums = None if minimums is None else minimums[:, whole]
    codes = codes.contiguous() if order is None else codes[:, order]
    format = WeightFormat(dtype=scales.dtype, bits=bits, group=group, minimum=zeros is not None)
    matrix = CodedMatrix(format, (codes ^ 128).view(torch.int8) if bits == 8 else codes, scales, minimums)
    return with_input_transform(matrix, InputTransform(order))


def fp8_matrix(codes: torch.Tensor, scales: torch.Tensor, block_rows: int, group: Group) -> CodedMatrix:
    """Returns a block-scaled FP8 matrix. A block has `block_rows` rows and `group` columns; the last may be partial."""
    by_row = scales.float()[torch.arange(len(codes)) // block_rows]
    return CodedMatrix(WeightFormat(dtype=torch.float32, bits=8, group=group, floating=True), codes, by_row)


def dequantized(matrix: CodedMatrix) -> torch.Tensor:
    """Returns the float32 matrix with the same effect, with any smoothing, rotation and permutation folded in."""
    values = matrix.dequantize().contiguous()
    transform = transform_of(matrix)
    if transform.smooth is not None:
        values *= transform.smooth
    if transform.rotation:
        ops.hadamard(values, block=transform.rotation, out=values)
    return values if transform.order is None else values[:, transform.order.argsort()]
