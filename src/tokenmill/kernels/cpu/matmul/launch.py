"""The host's side of a matmul, which chooses the register tile and the cache blocking, and divides the work."""

import torch

from ....formats import PANEL, Epilogue, Matrix, PackedWeight, QuantizedRows, QuantizedTensor, Routing
from ....runtime import settings
from ....runtime.binding import weight_nodes
from ....runtime.memory import round_up
from ..rows import MIN_PARALLEL_WORK
from .epilogue import Output
from .inputs import prepare_inputs
from .opposed import opposed_row_bytes, opposes
from .schedule import MatmulArgs, Operand, Runs, Sharing, multiply
from .tiles import byte_tile, float_tile
from .unpacked import describe_unpacked, stage_floats
from .weights import Weight

_INPUT_BYTES_PER_LANE = 24 << 10  # a block of rows stays in the second-level cache, which is larger where vectors are
_ROWS_PER_STAGE = 64  # repay the unpacking of a panel, even if they then come from the third-level cache
_ROUNDS = 2
_FEW_PANELS = 8  # cutting up fewer would spend more on converting the inputs again than it evens out


def _operand(weight: Matrix) -> Operand:
    return Operand(Weight.of(weight), None) if isinstance(weight, PackedWeight) else Operand(*describe_unpacked(weight))


def linear(
    x: torch.Tensor | QuantizedRows | QuantizedTensor,
    weight: Matrix,
    gate: Matrix | None,
    weight_only: bool,
    epilogue: Epilogue,
    offsets: torch.Tensor | None,
    out: torch.Tensor,
) -> None:
    rows, columns = out.shape
    if rows == 0:
        return
    operand = _operand(weight)
    target = settings().target
    threads = settings().threads
    w = operand.packed
    panels = -(-columns // PANEL)
    threads = threads if rows * columns * w.padded_k >= MIN_PARALLEL_WORK else 1
    inputs = prepare_inputs(x, w, weight_only, Routing(offsets), target)
    unpacks_codes = inputs.statistics or (w.format.bits and target.lanes < PANEL and rows < _ROWS_PER_STAGE)
    tile_rows, tile_panels = byte_tile(target) if unpacks_codes else float_tile(target)
    opposed = inputs.statistics is not None and opposes(w.format, target)
    if opposed:
        row_bytes = opposed_row_bytes(w)
    elif inputs.record:
        row_bytes = inputs.stride * -(-w.padded_k // inputs.record.block)
    elif inputs.staged_type:
        row_bytes = inputs.stride * inputs.staged_type.size
    else:
        row_bytes = w.padded_k * inputs.data.element_size()  # type: ignore[union-attr]
    fitting_rows = _INPUT_BYTES_PER_LANE * target.lanes // row_bytes
    min_tiles = 4 if operand.unpacked is None or panels <= _FEW_PANELS else 16  # staging a panel needs more to repay it
    stages_weights = inputs.record or (w.format.bits and not inputs.statistics)
    min_rows = max(min_tiles * tile_rows, _ROWS_PER_STAGE * (2 if opposed else bool(stages_weights)))
    max_rows = min(max(fitting_rows, min_rows), 256)
    panels_together = 2 if gate is None else 1
    experts = 1 if offsets is None else offsets.shape[0] - 1
    is_spread = threads > 1 and operand.unpacked is None and (experts > 1 or panels > _FEW_PANELS)
    nodes = max(len(weight_nodes(threads)), 1) if is_spread else 1
    if offsets is not None:  # how rows fall to experts is known only to the kernel
        block_rows = round_up(max_rows, tile_rows)
        tasks = threads
        runs = Runs(
            panels=panels, panels_together=panels_together, rounds=1, per_round=-(-4 * threads // min(experts, rows))
        )
    else:
        blocks = max(-(-rows // max_rows), min(threads, rows // 4) if panels <= _FEW_PANELS else 1)
        block_rows = round_up(-(-rows // (round_up(blocks, threads) if blocks > threads else blocks)), tile_rows)
        blocks = -(-rows // block_rows)
        runs = Runs(
            panels=panels,
            panels_together=panels_together,
            rounds=_ROUNDS + (rows >= tile_rows) if threads > 1 and panels > _FEW_PANELS else 1,
            per_round=-(-threads // (blocks * nodes)),
            nodes=nodes if nodes > 1 else None,
        )
        tasks = threads if nodes > 1 else blocks * runs.rounds * runs.per_round
    staged = 0 if operand.unpacked is None else stage_floats(w, operand.unpacked)
    arguments = MatmulArgs(
        rows=rows,
        block_rows=block_rows,
        runs=runs,
        x=inputs._replace(block_stride=block_rows * inputs.stride),
        weight=operand,
        gate=None if gate is None else _operand(gate),
        output=Output.of(epilogue, out),
        tile_rows=tile_rows,
        two_panels=tile_panels == 2,
        opposed=opposed,
        offsets=offsets,
        experts=experts,
        sharing=Sharing(nodes=nodes, tasks=tasks) if nodes > 1 else None,
        stage_floats=staged,
    )
    staged_input_bytes = block_rows * row_bytes if opposed or inputs.data is None else 0
    multiply.launch(tasks, arguments, 8 * (block_rows * PANEL + staged) + staged_input_bytes)
