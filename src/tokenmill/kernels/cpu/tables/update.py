"""The optimisers. Each reads and writes a row and its slots once."""

from typing import NamedTuple

from ..jit import Kernel
from ..rows import WIDTH, Rows, row_at
from ..simd import (
    Buffer,
    Const,
    Ptr,
    Vec,
    absolute,
    copysign,
    exp,
    inline,
    load_part,
    log,
    maximum,
    prefetch,
    sqrt,
    store_part,
    where,
)
from .index import own_keys

_AHEAD = 4  # rows
_NEGLIGIBLE = 1e-35


class Rule(NamedTuple):
    """The numbers of one step. Each optimiser uses some."""

    name: str
    rate: float
    shrink: float = 1.0  # multiplies the row first
    first_keep: float = 0.0  # the share of a running mean that stays, and the share of what is new
    first_new: float = 0.0
    second_keep: float = 0.0
    second_new: float = 0.0
    eps: float = 0.0
    power: float = 0.0
    by_root: bool = False  # the power is 1/2
    l1: float = 0.0
    twice_l2: float = 0.0
    weight_decay: float = 0.0  # this multiple of the row is added to its gradient
    flushes: bool = False  # slots that decay for many steps become 0, and not denormal, which is many times slower


class Update(NamedTuple):
    table: Rows
    width: int
    slots: Const
    size: int
    rows: Buffer  # all different. A negative one is skipped
    gradients: Rows
    scale: float
    rule: Rule


@inline
def _ftrl(rule: Rule, w: Vec, g: Vec, squares: Vec, z: Vec) -> tuple[Vec, Vec, Vec]:
    grown = squares + g * g
    if rule.by_root:
        after = sqrt(grown)
        rise = g * g / (after + sqrt(squares))  # the difference of the roots would cancel
    else:
        after = exp(log(grown) * rule.power)
        rise = after - exp(log(squares) * rule.power)
    z = z + g - rise * w / rule.rate
    return (
        where(absolute(z) <= rule.l1, 0.0, (copysign(rule.l1, z) - z) / (after / rule.rate + rule.twice_l2)),
        grown,
        z,
    )


@inline
def _flushed(slot: Vec) -> Vec:
    return where(absolute(slot) < _NEGLIGIBLE, 0.0, slot)


@inline
def _stepped(rule: Rule, w: Vec, g: Vec, first: Vec, second: Vec, third: Vec) -> tuple[Vec, Vec, Vec, Vec]:
    if rule.weight_decay != 0.0:
        g = g + w * rule.weight_decay
    if rule.name == "sgd":
        w = w - g * rule.rate
    elif rule.name == "momentum":  # the second pair of shares mixes the buffer and the gradient, for Nesterov's form
        first = first * rule.first_keep + g * rule.first_new
        w = w - (first * rule.second_keep + g * rule.second_new) * rule.rate
    elif rule.name == "adagrad":
        first = first + g * g
        w = w - where(first == 0.0, 0.0, g * rule.rate / (sqrt(first) + rule.eps))
    elif rule.name == "adam":
        first = first * rule.first_keep + g * rule.first_new
        second = second * rule.second_keep + g * g * rule.second_new
        w = w * rule.shrink - first * rule.rate / (sqrt(second) + rule.eps)
    elif rule.name == "amsgrad":
        first = first * rule.first_keep + g * rule.first_new
        second = second * rule.second_keep + g * g * rule.second_new
        third = maximum(third, second)
        w = w * rule.shrink - first * rule.rate / (sqrt(third) + rule.eps)
    elif rule.name == "rmsprop":
        first = first * rule.first_keep + g * g * rule.first_new
        second = second * rule.second_keep + g * rule.rate / sqrt(first + rule.eps)
        w = w - second
    elif rule.name == "torch_rmsprop":  # eps is outside the root, and the rate outside the momentum buffer
        first = first * rule.first_keep + g * g * rule.first_new
        second = second * rule.second_keep + g / (sqrt(first) + rule.eps)
        w = w - second * rule.rate
    elif rule.name == "centered_rmsprop":
        first = first * rule.first_keep + g * g * rule.first_new
        third = third * rule.first_keep + g * rule.first_new
        second = second * rule.second_keep + g / (sqrt(maximum(first - third * third, 0.0)) + rule.eps)
        w = w - second * rule.rate
    else:
        w, first, second = _ftrl(rule, w, g, first, second)
    return w, first, second, third


@Kernel
def update_rows(a: Update, task: int, scratch: Ptr) -> None:
    for i in own_keys(task, a.size):
        if a.rows[i] < 0:
            continue
        row = row_at(a.table, a.rows[i])
        upcoming = row_at(a.table, a.rows[min(i + _AHEAD, a.size - 1)])
        for j in range(0, a.width, WIDTH):
            for part in range(a.slots + 1):
                prefetch(upcoming + part * a.width + j)
            at = row + j
            left = a.width - j
            w = load_part(at, WIDTH, left)
            g = load_part(row_at(a.gradients, i) + j, WIDTH, left) * a.scale
            first = load_part(at + a.width, WIDTH, left) if a.slots > 0 else g
            second = load_part(at + 2 * a.width, WIDTH, left) if a.slots > 1 else g
            third = load_part(at + 3 * a.width, WIDTH, left) if a.slots > 2 else g
            w, first, second, third = _stepped(a.rule, w, g, first, second, third)
            if a.rule.flushes:
                first = _flushed(first)
                second = _flushed(second)
                third = _flushed(third)
            store_part(at, w, left)
            if a.slots > 0:
                store_part(at + a.width, first, left)
            if a.slots > 1:
                store_part(at + 2 * a.width, second, left)
            if a.slots > 2:
                store_part(at + 3 * a.width, third, left)
