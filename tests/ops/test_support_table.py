"""The table of types and backends in docs/operators.md is made from the cases. Run as a module, this rewrites it."""

import inspect
import re
from pathlib import Path
from unittest import mock

import pytest
import torch

from tokenmill import ops
from tokenmill.kernels.cpu import jit
from tokenmill.runtime.devices import forced, setting

from .cases import BF16, CASES, DTYPES, F8, F16, F32, Draw

PAGE = Path(__file__).parents[2] / "docs" / "operators.md"
TABLE = re.compile(r"^\| Operator \| fp32 \|.*\n(?:\|.*\n)*", re.MULTILINE)
NAMES = {F32: "fp32", F16: "fp16", BF16: "bf16", torch.int8: "int8", F8: "fp8"}
COLUMNS = ["fp32", "fp16", "bf16", "int8", "int4", "fp8", "packed"]
WITHOUT_GPU_KERNEL = {"pack_weight", "pack_experts", "preload", "copy_pages"}


class Launched(Exception):
    pass


def types_in(value):
    match value:
        case torch.Tensor():
            return {NAMES.get(value.dtype)}
        case ops.QuantizedTensor():
            return {"int4"} if value.nibbles else types_in(value.codes)
        case ops.QuantizedRows():
            return {"int8"}
        case ops.PackedWeight() | ops.PackedExperts():
            return {"packed"}
        case tuple() | list():
            return set().union(*map(types_in, value))
    return set()


def types_of(case, dtype):
    """Of the arguments and the results, on the reference."""
    with ops.use_reference():
        call = case.build(Draw(4), dtype)
        return types_in([*call.values(), getattr(ops, case.operator)(**call)])


def assert_launches_a_kernel(case):
    with ops.use_reference():
        call = case.build(Draw(4), F32)
    # With a backend forced, a call that other tests have repeated takes no shortcut past `launch`.
    with (
        mock.patch.object(jit.Kernel, "launch", side_effect=Launched),
        setting(forced, "cpu"),
        pytest.raises(Launched),
    ):
        getattr(ops, case.operator)(**call)


def backends(operator):
    return "CPU, reference" if operator in WITHOUT_GPU_KERNEL else "CPU, GPU, reference"


def row(operator):
    cases = [case for case in CASES if case.operator == operator]
    assert_launches_a_kernel(cases[0])
    found = set().union(*(types_of(case, dtype) for case in cases for dtype in DTYPES))
    return [f"`{operator}`", *("✓" * (column in found) for column in COLUMNS), backends(operator)]


def table():
    header = ["Operator", *COLUMNS, "Backends"]
    rows = [header, ["---"] * len(header), *map(row, sorted({case.operator for case in CASES}))]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in rows)


def test_the_table_is_current():
    assert TABLE.findall(PAGE.read_text("utf-8")) == [table()], f"run `python -m {__name__}`"


def test_every_operator_is_described():
    prose = TABLE.sub("", PAGE.read_text("utf-8"))
    assert not [name for name in ops.__all__ if inspect.isfunction(getattr(ops, name)) and f"`{name}`" not in prose]


def test_every_class_has_the_members_that_are_promised():
    x = torch.ones(2, 32)
    with ops.use_reference():
        made = [ops.pack_weight(x), ops.pack_experts(x[None]), ops.quantize_rows(x), ops.quantize_groups(x)]
    examples = {type(one).__name__: one for one in (*made, ops.Norm(), ops.Penalties(x, x, x))}
    section = PAGE.read_text("utf-8").split("## Public members")[1].split("\n## ")[0]
    promised = dict(re.findall(r"^\| `(\w+)` \|.*\|(.*)\|$", section, re.MULTILINE))
    assert set(promised) == {name for name in ops.__all__ if inspect.isclass(getattr(ops, name))}
    for name, members in promised.items():
        assert not [member for member in re.findall(r"`(\w+)", members) if not hasattr(examples[name], member)]


if __name__ == "__main__":
    PAGE.write_text(TABLE.sub(table(), PAGE.read_text("utf-8")), "utf-8")
