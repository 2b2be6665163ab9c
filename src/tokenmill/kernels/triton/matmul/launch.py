"""Chooses between torch and our kernel, and for that the operands' type, the tile and the number of splits."""

import math
from typing import NamedTuple

import torch
import triton.language as tl

from ....formats import Epilogue, Matrix, QuantizedRows, QuantizedTensor, Routing
from ....formats.quantized import as_cache
from ....formats.weights import format_of
from ....runtime.memory import round_up
from ..cache import read_cache
from ..quantize import quantize_rows
from ..runtime import Hardware, hardware, launch, most_tiles, power_of_two, view
from ..tensor_cores import TYPES
from .epilogue import finish_of, finish_product
from .kernel import Sizes, Tile, multiply
from .operands import Operand, operand_of

Input = torch.Tensor | QuantizedRows | QuantizedTensor

_HALVES = (torch.float16, torch.bfloat16)
_FEW_ROWS = 16
_DEEPEST_STEP = 128
_SHALLOWEST_BYTE_STEP = 32  # that the tensor cores take in 8-bit types
_DEPTH_FOR_A_SPLIT = 512
_MOST_SPLITS = 8


class _Shape(NamedTuple):
    height: int
    width: int
    depth: int
    steps: int
    stages: int
    warps: int


def _float32_sums(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """Only on CUDA can torch return the float32 sums of 16-bit factors."""
    return (torch.mm(x, weight.T, out_dtype=torch.float32) if x.is_cuda else x.float() @ weight.float().T)[None]


def _by_torch(
    x: torch.Tensor, weight: torch.Tensor, gate: torch.Tensor | None, epilogue: Epilogue, out: torch.Tensor
) -> None:
    gate_sums = None if gate is None else _float32_sums(x, gate)
    finish_product(_float32_sums(x, weight), gate_sums, finish_of(epilogue, out), None)


def _as_taken(x: Input, weight: Matrix, weight_only: bool, offsets: torch.Tensor | None) -> Input:
    """Quantises floats that meet integer weights, and expands codes whose groups would not fill a step."""
    if isinstance(x, torch.Tensor) and not weight_only and (group := format_of(weight).input_group):
        codes = QuantizedRows.empty(x.shape, x.dtype, group, lambda shape, kind: x.new_empty(shape, dtype=kind))
        quantize_rows(x, None, Routing(offsets), codes)
        return codes
    if isinstance(x, QuantizedTensor) and (x.nibbles == -2 or (x.scales.shape[1] > 1 and x.group_size % 16)):
        floats = x.codes.new_empty(x.shape, dtype=torch.float32)
        read_cache(as_cache(x), None, floats[:, None])
        return floats
    return x


def _operand_type(x: Operand, w: Operand, depth: int) -> torch.dtype:
    """The narrowest that holds both exactly."""
    if floats := {one.dtype for one in (x, w) if not one.BITS.value}:
        return floats.pop() if len(floats) == 1 else torch.float32
    if depth >= _SHALLOWEST_BYTE_STEP and x.dtype == w.dtype:
        return x.dtype
    small = all(one.FLOATING.value or one.BITS.value == 4 for one in (x, w))
    return torch.float8_e4m3fn if depth >= _SHALLOWEST_BYTE_STEP and small else torch.float16


def _shape(gpu: Hardware, rows: int, depth: int, operand: torch.dtype, stepwise: bool, matrices: int) -> _Shape:
    """`rows` is what an expert has on average, and `depth` the deepest step that the groups allow."""
    size = 8 if operand == torch.float32 else operand.itemsize  # three products in TF32 keep two parts of each float32
    if rows <= _FEW_ROWS:
        height = _FEW_ROWS
        width = 64
        turn = 256 // size
    else:
        height = min(power_of_two(rows), 64 if stepwise or size == 8 else 128)
        width = 64 if matrices > 1 or size == 8 else 128
        turn = max(128 // size, 32)
    for_an_input = size * (height + matrices * width)  # bytes of shared memory, in one stage
    if 4 * turn * for_an_input > gpu.shared_bytes:  # three stages, and room for the rest
        turn = max(turn // 2, _SHALLOWEST_BYTE_STEP)
    depth = min(depth, turn)
    steps = min(turn // depth, 4)
    stages = min(max(gpu.shared_bytes // (steps * depth * for_an_input) - 1, 1), 4)
    return _Shape(height, width, depth, steps, stages, 8 if height >= 64 else 4)


def linear(
    x: Input,
    weight: Matrix,
    gate: Matrix | None,
    weight_only: bool,
    epilogue: Epilogue,
    offsets: torch.Tensor | None,
    out: torch.Tensor,
) -> None:
    rows, columns = out.shape
    depth = x.shape[-1]
    experts = 1 if offsets is None else offsets.shape[0] - 1
    if not rows:
        return
    plain = isinstance(x, torch.Tensor) and isinstance(weight, torch.Tensor) and offsets is None
    if plain and x.dtype == weight.dtype and x.dtype in _HALVES:  # type: ignore[union-attr]
        _by_torch(x, weight, gate, epilogue, out)  # type: ignore[arg-type]
        return
    inputs = operand_of(_as_taken(x, weight, weight_only, offsets))
    w = operand_of(weight, experts)
    gpu = hardware(out.device)
    matrices = 1 if gate is None else 2
    step = math.gcd(inputs.GROUP.value, w.GROUP.value, _DEEPEST_STEP)
    operand = _operand_type(inputs, w, step)
    stepwise = bool(inputs.GROUP.value or w.GROUP.value or w.minimums)
    shape = _shape(gpu, -(-rows // experts), step, operand, stepwise, matrices)

    grid = most_tiles(rows, experts, shape.height), -(-columns // shape.width)
    wanted = 4 * gpu.processors // math.prod(grid) if shape.height == _FEW_ROWS else 1
    splits = max(min(wanted, depth // _DEPTH_FOR_A_SPLIT, _MOST_SPLITS), 1)
    sizes = Sizes(rows, columns, depth, round_up(-(-depth // splits), shape.depth * shape.steps), experts)
    parts = out.new_empty((matrices, splits, rows, columns), dtype=torch.float32) if splits > 1 else None
    finish = finish_of(epilogue, out)
    tile = Tile(*map(tl.constexpr, (*shape[:5], TYPES[operand], stepwise)))
    factors = inputs, w, None if gate is None else operand_of(gate, experts)
    results = (finish, None) if parts is None else (None, view(parts))
    launch(
        multiply,
        (*grid, splits),
        *factors,
        view(offsets),
        sizes,
        *results,
        tile,
        warps=shape.warps,
        stages=shape.stages,
    )
    if parts is not None:
        finish_product(parts[0], None if gate is None else parts[1], finish, offsets)
