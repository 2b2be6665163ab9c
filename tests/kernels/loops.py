"""Counts the instructions in the matmul's inner loops on Arm. `python -m tests.kernels.loops` prints them."""

import re
from typing import NamedTuple

import pytest
import torch

from tokenmill.kernels.cpu import compiler
from tokenmill.kernels.cpu.matmul.schedule import multiply

from ..ops.cases.draw import Case
from ..ops.cases.products import make_weight
from .lowerings import I8MM, NEON
from .test_instructions import launches

FLOATS = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}
KINDS = ["q8_0", "q4_0", "q4_k", "q5_k", "q6_k", *FLOATS]

_BRANCH = re.compile(r"(?:b|b\.\w+|[ct]bn?z)\s.*?(\S+)$")
_SPILL = re.compile(r"(?:ld|st)\w+\s+(?:\{ )?[qdsv]\d.*\[sp\b")
_ARITHMETIC = re.compile(r"(?!ld|st)\w+\s.*\bv\d+\.")


class Loop(NamedTuple):
    instructions: list[str]

    def matching(self, pattern):
        return [line for line in self.instructions if re.match(pattern, line)]

    @property
    def spills(self):
        """The instructions that move vector registers to or from the stack."""
        return self.matching(_SPILL)

    @property
    def arithmetic(self):
        """The instructions that take a vector unit, unlike loads, stores and the arithmetic of addresses."""
        return self.matching(_ARITHMETIC)


def _innermost_loops(text, product):
    """Returns the shortest stretches from a label to a branch back to it that hold a register tile of `product`."""
    lines = [line.strip() for line in text.splitlines()]
    labels = {line[:-1]: at for at, line in enumerate(lines) if line.endswith(":")}
    branches = ((labels.get(found[1], at), at) for at, line in enumerate(lines) if (found := _BRANCH.match(line)))
    loops = {
        (start, end): Loop([line for line in lines[start : end + 1] if line[:1].isalpha()])
        for start, end in branches
        if start < end
    }
    loops = {place: loop for place, loop in loops.items() if len(loop.matching(product)) >= 4}
    return [
        loop
        for (start, end), loop in loops.items()
        if sum(start <= inner_start and inner_end <= end for inner_start, inner_end in loops) == 1
    ]


def matmul_loops(kind, target):
    """Returns the inner loop of each shape of tile for weights of this kind. The tallest tile's is first."""

    def build(g, dtype):
        return {"x": g.normal(8, 512), "weight": make_weight(g, dtype, None if kind in FLOATS else kind, 16, 512)}

    kernels = launches(Case("linear", kind, build), FLOATS.get(kind, torch.float32), target, pytest.MonkeyPatch())
    text = compiler.assembly(multiply.body, dict(kernels)[multiply.body], target)
    loops = _innermost_loops(text, "fmla" if kind in FLOATS else "sdot|smmla")
    return sorted(loops, key=lambda loop: -len(loop.matching("fmla|sdot")) - 2 * len(loop.matching("smmla")))


def _print_table():
    print("| Weights | `neon` | `neon-i8mm` |\n|---|---|---|")
    for kind in KINDS:
        tallest = [matmul_loops(kind, target)[0] for target in (NEON, I8MM)]
        cells = [f"{len(loop.instructions)} / {len(loop.arithmetic)} / {len(loop.spills)}" for loop in tallest]
        print(f"| {kind} | {' | '.join(cells)} |")


if __name__ == "__main__":
    _print_table()
