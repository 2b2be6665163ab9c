"""Chooses between torch's matmul and our kernel, and for ours the operands' type, the tile and split-K."""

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
from ..runtime import Hardware, hardware, launch, max_tiles, next_power_of_two, plans_to_run, varying, view
from ..tensor_cores import TILE_HEIGHTS, TYPES
from .epilogue import output_of, reduce_splits
from .kernel import Sizes, Tile, multiply
from .operands import Operand, operand_of

Input = torch.Tensor | QuantizedRows | QuantizedTensor

_HALVES = (torch.float16, torch.bfloat16)
_DECODE_ROWS = 16
_MAX_BLOCK_K = 128
_MIN_BYTE_BLOCK_K = 32  # the shortest step that the tensor cores take in 8-bit types
_K_PER_SPLIT = 512
_MAX_SPLITS = 8


class _Config(NamedTuple):
    block_m: int
    block_n: int
    block_k: int
    steps: int
    stages: int
    warps: int


def _float32_sums(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """Returns x @ weight.T as float32 [1, rows, columns]. Only on CUDA can torch do that from 16-bit operands."""
    return (torch.mm(x, weight.T, out_dtype=torch.float32) if x.is_cuda else x.float() @ weight.float().T)[None]


def _by_torch(
    x: torch.Tensor, weight: torch.Tensor, gate: torch.Tensor | None, epilogue: Epilogue, out: torch.Tensor
) -> None:
    gate_sums = None if gate is None else _float32_sums(x, gate)
    reduce_splits(_float32_sums(x, weight), gate_sums, output_of(epilogue, out), None)


def _prepare_inputs(x: Input, weight: Matrix, weight_only: bool, offsets: torch.Tensor | None) -> Input:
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


def _operand_type(x: Operand, w: Operand, block_k: int) -> torch.dtype:
    """Returns the narrowest tensor-core type that holds both operands exactly."""
    if floats := {one.dtype for one in (x, w) if not one.BITS.value}:
        return floats.pop() if len(floats) == 1 else torch.float32
    if block_k >= _MIN_BYTE_BLOCK_K and x.dtype == w.dtype:
        return x.dtype
    small = all(one.FLOATING.value or (one.BITS.value <= 4 and not one.codec.table) for one in (x, w))
    return torch.float8_e4m3fn if block_k >= _MIN_BYTE_BLOCK_K and small else torch.float16


def _choose_config(
    gpu: Hardware, rows: int, block_k: int, operand: torch.dtype, stepwise: bool, matrices: int
) -> _Config:
    """Returns the tile, warps and pipeline stages that fit the GPU's shared memory.

    `rows` is what an expert has on average, and `block_k` the longest step that the quantisation groups allow.
    """
    # Three matmuls in TF32 keep two parts of each float32.
    element_bytes = 8 if operand == torch.float32 else operand.itemsize
    if rows <= _DECODE_ROWS:
        block_m = _DECODE_ROWS
        block_n = 64
        k_per_iteration = 256 // element_bytes
    else:
        block_m = min(next_power_of_two(rows), 64 if stepwise or element_bytes == 8 else 128)
        block_n = 64 if matrices > 1 or element_bytes == 8 else 128
        k_per_iteration = max(128 // element_bytes, 32)
    bytes_per_k = element_bytes * (block_m + matrices * block_n)  # bytes of shared memory, in one stage
    if 4 * k_per_iteration * bytes_per_k > gpu.shared_bytes:  # three stages, and room for the rest
        k_per_iteration = max(k_per_iteration // 2, _MIN_BYTE_BLOCK_K)
    block_k = min(block_k, k_per_iteration)
    steps = min(k_per_iteration // block_k, 4)
    stages = min(max(gpu.shared_bytes // (steps * block_k * bytes_per_k) - 1, 1), 4)
    return _Config(
        block_m=block_m, block_n=block_n, block_k=block_k, steps=steps, stages=stages, warps=8 if block_m >= 64 else 4
    )


def _grid(rows: int, columns: int, experts: int, config: _Config) -> tuple[int, int]:
    return max_tiles(rows, experts, config.block_m), -(-columns // config.block_n)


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
    k = x.shape[-1]
    experts = 1 if offsets is None else offsets.shape[0] - 1
    if not rows:
        return
    plain = isinstance(x, torch.Tensor) and isinstance(weight, torch.Tensor) and offsets is None
    if plain and x.dtype == weight.dtype and x.dtype in _HALVES:  # type: ignore[union-attr]
        _by_torch(x, weight, gate, epilogue, out)  # type: ignore[arg-type]
        return
    inputs = operand_of(_prepare_inputs(x, weight, weight_only, offsets))
    w = operand_of(weight, experts)
    gpu = hardware(out.device)
    matrices = 1 if gate is None else 2
    step = math.gcd(inputs.GROUP.value, w.GROUP.value, _MAX_BLOCK_K)
    operand = _operand_type(inputs, w, step)
    stepwise = bool(inputs.GROUP.value or w.GROUP.value or w.minimums)
    operands = inputs, w, None if gate is None else operand_of(gate, experts)
    output = output_of(epilogue, out)

    def plan(rows: int) -> tuple[_Config, int]:
        """Returns the tile and the number of splits for so many rows."""
        config = _choose_config(gpu, -(-rows // experts), step, operand, stepwise, matrices)
        wanted = 4 * gpu.num_sms // math.prod(_grid(rows, columns, experts, config))
        return config, max(min(wanted, k // _K_PER_SPLIT, _MAX_SPLITS), 1) if config.block_m == _DECODE_ROWS else 1

    other_rows = [1, *(experts * height for height in TILE_HEIGHTS)] if rows > 1 else []
    for config, splits in plans_to_run(plan(rows), map(plan, other_rows)):
        sizes = Sizes(
            rows=varying(rows),
            columns=columns,
            k=k,
            k_per_split=round_up(-(-k // splits), config.block_k * config.steps),
            experts=experts,
        )
        tile = Tile(
            BLOCK_M=tl.constexpr(config.block_m),
            BLOCK_N=tl.constexpr(config.block_n),
            BLOCK_K=tl.constexpr(config.block_k),
            STEPS=tl.constexpr(config.steps),
            STAGES=tl.constexpr(config.stages),
            OPERAND=tl.constexpr(TYPES[operand]),
            STEPWISE=tl.constexpr(stepwise),
        )
        padded = matrices, splits, round_up(rows, 16), columns  # so that the strides are always multiples of 16
        parts = out.new_empty(padded, dtype=torch.float32)[:, :, :rows] if splits > 1 else None
        results = (output, None) if parts is None else (None, view(parts))
        grid = *_grid(rows, columns, experts, config), splits
        launch(
            multiply, grid, *operands, view(offsets), sizes, *results, tile, warps=config.warps, stages=config.stages
        )
        if parts is not None:
            reduce_splits(parts[0], None if gate is None else parts[1], output, offsets)
