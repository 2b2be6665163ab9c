"""From the makers' codes, scales and zero points to a `CodedMatrix` of exactly the same values, and on to floats."""

import math
import reprlib
from collections.abc import Sequence

import torch

from ... import ops
from ...formats import SPAN, CodedMatrix, Group, WeightFormat
from ...formats.activations import grouping
from ...formats.input_transform import InputTransform, adapted, intake_of
from .. import limits
from ..config import Config
from ..safetensors import SafeTensors
from ..tensors import FLOATS

# Inputs are rounded to int8 in the weight's groups. A checkpoint that was made for float inputs gets none longer.
_LONGEST_GROUP = 128


def checked_group(settings: Config, key: str, size: object) -> Group:
    if type(size) is not int or not (size in (-1, 16) or (0 < size <= limits.CHANNELS and size % SPAN == 0)):
        raise ValueError(
            f"{key} in {settings.origin} gives groups of {reprlib.repr(size)}; supported: 16, multiples of 32, and -1"
        )
    return "row" if size == -1 else size


def group_count(width: int, group: Group) -> int:
    return 1 if group == "row" else -(-width // group)


def word_count(codes: int, bits: int) -> int:
    """Of the int32 that hold so many codes."""
    return -(-codes * bits // 32)


def unpacked(words: torch.Tensor, bits: int) -> torch.Tensor:
    """A uint8 for each field of 4 or 8 bits along the last dimension, from the lowest bits up."""
    octets = words.flatten().view(torch.uint8).view(*words.shape[:-1], -1)
    return octets if bits == 8 else torch.stack([octets & 15, octets >> 4], -1).flatten(-2)


def read_scales(
    files: SafeTensors, name: str, shape: Sequence[int], dtypes: Sequence[torch.dtype] = FLOATS
) -> torch.Tensor:
    return files.raw(name, shape, dtypes)


def read_order(files: SafeTensors, name: str, width: int, group: Group, reordered: bool) -> torch.Tensor | None:
    """From each input's group, the order that makes groups contiguous. None if there is nothing to reorder.

    In a `reordered` checkpoint, an expert that happens to keep its order must still take the same steps as the rest.
    """
    if not reordered and name not in files:
        return None
    groups, order = files.raw(name, (width,), (torch.int32, torch.int64)).sort(stable=True)
    if not torch.equal(groups.long(), torch.arange(width) // grouping(width, group)[1]):
        raise files.fault(name, f"does not put the inputs into groups of {width if group == 'row' else group}")
    return order.int() if (reordered and groups[-1] > 0) or not torch.equal(order, torch.arange(width)) else None


def integer_matrix(
    codes: torch.Tensor,
    bits: int,
    group: Group,
    scales: torch.Tensor,
    zeros: torch.Tensor | None,
    order: torch.Tensor | None = None,
    float_inputs: bool = True,
) -> CodedMatrix:
    """scales * (codes - zeros), for uint8 codes [rows, width] and [rows, groups]. Zeros default to 2^(bits - 1).

    float_inputs: its maker meant it to multiply floats.
    """
    width = codes.shape[1]
    minimums = None
    if zeros is not None:
        scales = scales.float()  # so that the minimums are exact
        minimums = scales * ((128.0 if bits == 8 else 0.0) - zeros)
    if float_inputs and (size := grouping(width, group)[1]) > _LONGEST_GROUP:
        group = _LONGEST_GROUP if group == "row" else math.gcd(group, _LONGEST_GROUP)
        whole = torch.arange(0, width, group) // size
        scales = scales[:, whole]
        minimums = None if minimums is None else minimums[:, whole]
    codes = codes.contiguous() if order is None else codes[:, order]
    format = WeightFormat(scales.dtype, bits, group, minimum=zeros is not None)
    matrix = CodedMatrix(format, (codes ^ 128).view(torch.int8) if bits == 8 else codes, scales, minimums)
    return adapted(matrix, InputTransform(order))


def fp8_matrix(codes: torch.Tensor, scales: torch.Tensor, height: int, group: Group) -> CodedMatrix:
    """`scales` has an entry for each block of `height` rows and `group` columns. The last blocks may be partial."""
    by_row = scales.float()[torch.arange(len(codes)) // height]
    return CodedMatrix(WeightFormat(torch.float32, 8, group, floating=True), codes, by_row)


def dequantized(matrix: CodedMatrix) -> torch.Tensor:
    """The float32 matrix that does the same to the model's own inputs."""
    assert matrix.format.group is not None
    values = matrix.codes.float().sub_(matrix.format.zero)
    intake = intake_of(matrix)
    for index, group in enumerate(values.split(grouping(matrix.shape[1], matrix.format.group)[1], 1)):
        group.mul_(matrix.scales[:, index, None])
        if matrix.minimums is not None:
            group.add_(matrix.minimums[:, index, None])
    if intake.smooth is not None:
        values *= intake.smooth
    if intake.rotation:
        ops.hadamard(values, block=intake.rotation, out=values)
    return values if intake.order is None else values[:, intake.order.argsort()]
