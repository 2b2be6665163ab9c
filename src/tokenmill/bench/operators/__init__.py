"""`tokenmill bench ops`: each operator against the machine's limits, and against the best plain PyTorch form."""

from . import attention, caches, experts, matmuls, recurrent, rows

BENCHMARKS = {
    entry.name: entry for family in (rows, caches, attention, matmuls, experts, recurrent) for entry in family.TABLE
}
