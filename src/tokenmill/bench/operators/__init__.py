"""`tokenmill bench ops`: each operator against the machine's limits, and against the best plain PyTorch form."""

from . import attention, caches, experts, products, recurrent, rows

BENCHMARKS = {
    entry.name: entry for family in (rows, caches, attention, products, experts, recurrent) for entry in family.TABLE
}
