"""The host's side of a product: choosing tiles, and cutting up the work."""

import torch

from ....formats import PANEL, Epilogue, Matrix, PackedWeight, QuantizedRows, QuantizedTensor, Routing
from ....runtime import settings
from ....runtime.memory import round_up
from ..rows import LEAST_WORK
from .epilogue import Output
from .inputs import prepare
from .loose import describe, stage_floats
from .schedule import Operand, Product, Runs, multiply
from .tiles import byte_tile, float_tile
from .weights import Weight

_INPUT_BYTES_PER_LANE = 24 << 10  # a block of rows stays in the second-level cache, which is larger where vectors are
_ROUNDS = 2
_FEW_PANELS = 8  # cutting up fewer would spend more on converting the inputs again than it evens out


def _operand(weight: Matrix) -> Operand:
    return Operand(Weight.of(weight), None) if isinstance(weight, PackedWeight) else Operand(*describe(weight))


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
    threads = threads if rows * columns * w.depth >= LEAST_WORK else 1
    inputs = prepare(x, w, weight_only, Routing(offsets), target)
    tall, abreast = (
        byte_tile(target) if inputs.statistics or (w.format.bits and target.lanes < PANEL) else float_tile(target)
    )
    row_bytes = inputs.stride * inputs.staged_type.size if inputs.staged_type else w.depth * inputs.data.element_size()  # type: ignore[union-attr]
    fitting_rows = _INPUT_BYTES_PER_LANE * target.lanes // row_bytes
    most_rows = min(max(fitting_rows, 4 * tall if operand.loose is None or panels <= _FEW_PANELS else 16 * tall), 256)
    unit = 2 if gate is None else 1
    experts = 1 if offsets is None else offsets.shape[0] - 1
    if offsets is not None:  # how rows fall to experts is known only to the kernel
        block_rows = round_up(most_rows, tall)
        tasks = threads
        runs = Runs(panels, unit, 1, -(-4 * threads // min(experts, rows)))
    else:
        blocks = max(-(-rows // most_rows), min(threads, rows // 4) if panels <= _FEW_PANELS else 1)
        block_rows = round_up(-(-rows // (round_up(blocks, threads) if blocks > threads else blocks)), tall)
        blocks = -(-rows // block_rows)
        runs = Runs(
            panels, unit, _ROUNDS + (rows >= tall) if threads > 1 and panels > _FEW_PANELS else 1, -(-threads // blocks)
        )
        tasks = blocks * runs.rounds * runs.each
    staged = 0 if operand.loose is None else stage_floats(w, operand.loose)
    operands = inputs, operand, None if gate is None else _operand(gate), Output.of(epilogue, out)
    arguments = Product(rows, block_rows, runs, *operands, tall, abreast == 2, offsets, experts, staged)
    multiply.launch(
        tasks, arguments, 8 * (block_rows * PANEL + staged) + block_rows * row_bytes * (inputs.data is None)
    )
