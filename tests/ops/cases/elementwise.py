"""The plain operators of model code."""

from functools import partial

from .draw import F32, Case


def add(g, dtype, in_place=False):
    shape = g.rows(), g.width()
    if not in_place:
        return {"x": g.floats(dtype, *shape), "y": g.floats(F32, shape[1])}
    x = g.out(dtype, *shape)
    return {"x": x, "y": g.floats(dtype, *shape), "out": x}


def mul(g, dtype, by_row=False):
    rows, width = g.rows(), g.width()
    y = g.floats(dtype, rows, 1) if by_row else g.floats(dtype, width)
    return {"x": g.floats(dtype, rows, width), "y": y, "out": g.out(dtype, rows, width)}


def cast(g, dtype):
    rows, width = g.rows(), g.width()
    return {"x": g.floats(F32, 3, rows, width).transpose(0, 1), "out": g.out(dtype, rows, 3, width)}


def gather(g, dtype):
    rows, count, shape = g.width(), g.rows(), (*(2, 3)[: g.index % 3], g.width())
    return {"x": g.floats(dtype, rows, *shape), "indices": g.integers(0, rows, count), "out": g.out(F32, count, *shape)}


CASES = [
    Case("add", "in-place", partial(add, in_place=True), True),
    Case("add", "by-channel", add),
    Case("mul", "by-row", partial(mul, by_row=True), True),
    Case("mul", "by-channel", mul),
    Case("cast", "transposed", cast, True),
    Case("gather", "floats", gather, True),
]
