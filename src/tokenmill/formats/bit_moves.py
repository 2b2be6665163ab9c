"""Describes how a block in a file becomes packed lines, where that only moves bits and inverts some.

The description is traced from the plain decoder and packer, so no layout is written down twice. Each bit of a block
gets a number, and probe k has those bits set whose number has bit k. A packed bit then spells, over all probes, the
number of the bit that it came from.
"""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from .codec import E8M0, WeightFormat
from .coded import CodedMatrix, Stored
from .packing import PANEL
from .weights import PackedWeight

WORD_BITS = 32

# The columns of `BitMoves.lines`.
OFFSET = 0  # in bytes, within the block's share of its part
LANE_BYTES = 1  # of each row: 1, 2 or 4
INVERTED = 2  # the bits that are set where the block is all zeros
EXPONENTS = 3  # the exponent fields of any floats. One that is all ones means NaN or infinity
MOVES_STOP = 4  # its moves start where those of the line before it stop
LINE_COLUMNS = 5

# The columns of `BitMoves.moves`.
WORD = 0  # of the block
ROTATION = 1  # to the left
MASK = 2  # of the rotated word
MOVE_COLUMNS = 3

_EXPONENT_FIELDS = {torch.float32: 0x7F800000, torch.bfloat16: 0x7F807F80, torch.float16: 0x7C00, E8M0: 0xFF}


class BitMoves(NamedTuple):
    """What fills the lines that one block has in each part of a `PackedWeight`: its data, scales and minimums."""

    lines: torch.Tensor  # uint32 bits as int32 [lines, LINE_COLUMNS], part after part. Lines of zeros are left out
    moves: torch.Tensor  # likewise [moves, MOVE_COLUMNS]
    line_stops: tuple[int, ...]  # for each part
    part_bytes: tuple[int, ...]  # that a block of a panel takes in each part


@dataclass(frozen=True, eq=False)
class BlockEncoding:
    """A way to store a row as blocks, such that each packed bit is constant or follows one bit of its block."""

    format: WeightFormat
    block: int  # weights: one super-block of the format or, without those, one group
    block_bytes: int
    decode: Callable[[np.ndarray, int], Stored]  # takes the bytes of so many rows

    @functools.cached_property
    def bit_moves(self) -> BitMoves:
        numbers = np.arange(1, 8 * self.block_bytes + 1)
        probes = np.packbits(numbers >> np.arange(PANEL)[:, None] & 1, axis=1, bitorder="little")
        assert not probes[-1].any()  # so it shows which bits are inverted
        parts = _packed(self.decode(probes.ravel(), PANEL)).parts()
        lines = []
        moves: list[tuple[int, int, int]] = []
        line_stops = []
        for index, part in enumerate(parts):
            for offset, lanes, exponents in _lines(part, self.format, is_data=not index):
                own = _moves_of(lanes)
                moves += own
                if own or lanes[-1]:
                    lines.append((offset, lanes.itemsize, lanes[-1], exponents, len(moves)))
            line_stops.append(len(lines))
        return BitMoves(
            lines=torch.from_numpy(np.array(lines, np.uint32).view(np.int32)),
            moves=torch.from_numpy(np.array(moves, np.uint32).view(np.int32)),
            line_stops=tuple(line_stops),
            part_bytes=tuple(part.nbytes for part in parts),
        )


def _packed(matrix: Stored) -> PackedWeight:
    if isinstance(matrix, CodedMatrix):
        return matrix.packed()
    weight = PackedWeight.zeros(WeightFormat(matrix.dtype), (len(matrix), matrix.shape[1]))
    weight.set_values(matrix)
    return weight


def _lines(part: torch.Tensor, format: WeightFormat, *, is_data: bool) -> Iterator[tuple[int, np.ndarray, int]]:
    """Yields each line of one panel's block: its offset, an unsigned integer for each row, and its exponent fields."""
    octets = part.flatten().view(torch.uint8).numpy()
    offset = 0
    while offset < len(octets):
        is_super_scale = not is_data and format.block and not offset
        lane_bytes = format.dtype.itemsize if is_super_scale else part[0, 0, 0].nbytes
        holds_floats = not format.bits if is_data else is_super_scale or not format.block
        lanes = octets[offset : offset + PANEL * lane_bytes].view(f"u{lane_bytes}")
        yield offset, lanes, _EXPONENT_FIELDS[format.dtype] if holds_floats else 0
        offset += lanes.nbytes


def _moves_of(lanes: np.ndarray) -> list[tuple[int, int, int]]:
    """Returns the moves that fill a line, given what each probe made of it. Bits that travel together share one."""
    spelled = (lanes ^ lanes[-1]).astype(np.int64)[:, None] >> np.arange(WORD_BITS) & 1
    masks: dict[tuple[int, int], int] = {}
    for bit, number in enumerate((spelled << np.arange(PANEL)[:, None]).sum(0).tolist()):
        if number:
            word, source_bit = divmod(number - 1, WORD_BITS)
            route = word, (bit - source_bit) % WORD_BITS
            masks[route] = masks.get(route, 0) | 1 << bit
    return [(*route, mask) for route, mask in masks.items()]
