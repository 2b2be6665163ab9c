"""Runs the calls that docs/ggml.md names, straight from the page, against loops that do what ggml does."""

import itertools
import math
import operator
import re
from pathlib import Path

import pytest
import torch

_PAGE = (Path(__file__).parents[2] / "docs" / "ggml.md").read_text()
_TABLE = _PAGE.split("## Operators that PyTorch has")[1].split("\n## ")[0]
CALLS = {name.replace("`", ""): call for name, call in re.findall(r"^\| (.+?) \| `(.+?)` \|", _TABLE, re.MULTILINE)}


def tabulate(shape, entry, dtype=torch.float32):
    entries = [float(entry(*index)) for index in itertools.product(*map(range, shape))]
    return torch.tensor(entries, dtype=torch.float64).view(shape).to(dtype)


def argmax():
    x = torch.randn(3, 7)
    return {"x": x}, tabulate([3], lambda row: max(range(7), key=lambda i: x[row, i]), torch.int32)


def conv_transpose_1d():
    x, w, stride = torch.randn(2, 4), torch.randn(2, 3, 5), 2
    out = torch.zeros(3, (4 - 1) * stride + 5)
    for source, target, step, tap in itertools.product(range(2), range(3), range(4), range(5)):
        out[target, step * stride + tap] += x[source, step] * w[source, target, tap]
    return {"x": x, "w": w, "stride": stride}, out


def count_equal():
    a, b = torch.randint(3, (2, 4, 9), dtype=torch.int32)
    return {"a": a, "b": b}, torch.tensor(sum(map(operator.eq, a.flatten().tolist(), b.flatten().tolist())))


def cross_entropy_loss():
    logits, labels = torch.randn(3, 5), torch.randn(3, 5).softmax(-1)
    total = sum(
        label * (math.log(sum(map(math.exp, row))) - logit)
        for row, wanted in zip(logits.tolist(), labels.tolist(), strict=True)
        for logit, label in zip(row, wanted, strict=True)
    )
    return {"logits": logits, "labels": labels}, torch.tensor(total / 3)


def cumsum():
    x = torch.randn(2, 6)
    return {"x": x}, tabulate(x.shape, lambda row, i: sum(x[row, : i + 1].tolist()))


def diag():
    x = torch.randn(2, 1, 4)
    return {"x": x}, tabulate([2, 4, 4], lambda batch, i, j: x[batch, 0, i] if i == j else 0)


def fill():
    return {"x": torch.randn(2, 3), "value": 1.5}, tabulate([2, 3], lambda row, i: 1.5)


def l2_norm():
    x, eps = torch.randn(3, 5) * torch.tensor([[1], [1e-3], [0]]), 0.1
    return {"x": x, "eps": eps}, tabulate(x.shape, lambda row, i: x[row, i] / max(math.hypot(*x[row].tolist()), eps))


def out_prod(group=1):
    a, b = torch.randn(2, 3, 4), torch.randn(2 * group, 3, 5)
    out = tabulate([2 * group, 5, 4], lambda i, n, m: sum(a[i // group, k, m] * b[i, k, n] for k in range(3)))
    return {"a": a, "b": b, "group": group}, out


def pad_reflect_1d():
    x, sources = torch.randn(2, 3, 5), [2, 1, 0, 1, 2, 3, 4, 3, 2, 1]
    return {"x": x, "left": 2, "right": 3}, tabulate([2, 3, 10], lambda batch, row, i: x[batch, row, sources[i]])


def softplus():
    x = torch.tensor([-30, -1, 0, 2, 19.5, 20.5, 200])
    return {"x": x}, tabulate(x.shape, lambda i: x[i] if x[i] > 20 else math.log(1 + math.exp(x[i])))


def solve_tri():
    a, b, x = torch.rand(2, 4, 4) + 2 * torch.eye(4), torch.randn(2, 4, 3), torch.zeros(2, 4, 3)
    for batch, row in itertools.product(range(2), range(4)):
        known = sum(a[batch, row, i] * x[batch, i] for i in range(row))
        x[batch, row] = (b[batch, row] - known) / a[batch, row, row]
    return {"a": a, "b": b}, x


def step():
    x = torch.tensor([-2, -0.0, 0, 1e-3, 5], dtype=torch.float16)
    return {"x": x}, torch.tensor([0, 0, 0, 1, 1], dtype=torch.float16)


def tri(keeps):
    x = torch.randn(2, 4, 4)
    return {"x": x}, tabulate(x.shape, lambda batch, row, column: x[batch, row, column] if keeps(column, row) else 0)


def add_scalar():
    x = torch.tensor([-4, 0, 2**30 + 1], dtype=torch.int32)
    return {"x": x, "value": 3, "out": x}, torch.tensor([-1, 3, 2**30 + 4], dtype=torch.int32)


_NAMED_ALIKE = [argmax, conv_transpose_1d, count_equal, cross_entropy_loss, cumsum, diag, fill, l2_norm, out_prod]
LOOPS = {loop.__name__: loop for loop in [*_NAMED_ALIKE, pad_reflect_1d, softplus, solve_tri, step]} | {
    "out_prod, grouped": lambda: out_prod(group=3),
    "tri, LOWER": lambda: tri(operator.lt),
    "tri, LOWER_DIAG": lambda: tri(operator.le),
    "tri, UPPER": lambda: tri(operator.gt),
    "tri, UPPER_DIAG": lambda: tri(operator.ge),
    "Adding a scalar to int32": add_scalar,
}


def test_every_row_has_a_loop():
    assert CALLS.keys() == LOOPS.keys()


@pytest.mark.parametrize("name", LOOPS)
def test_the_call_computes_the_operator(name):
    arguments, expected = LOOPS[name]()
    inputs = {key: x for key, x in arguments.items() if torch.is_tensor(x) and x is not arguments.get("out")}
    before = {key: x.clone() for key, x in inputs.items()}
    torch.testing.assert_close(eval(CALLS[name], {"torch": torch, "F": torch.nn.functional} | arguments), expected)
    torch.testing.assert_close(inputs, before, rtol=0, atol=0)
