"""Constant folding and dead-branch elimination, which run on a routine before Numba types it.

So `2 * a.tile.lanes` can size a vector, and the dead side of `if a.bias is None` need not even have a type.
"""

import collections
import operator
from collections.abc import Sequence
from types import ModuleType
from typing import Any

from numba.core import ir, ir_utils, types
from numba.extending import typeof_impl

from ..simd.arithmetic import larger, smaller
from ..simd.markers import Primitive, Routine
from ..simd.record import Layout, Slot
from .values import ConstantType, PtrType, RecordType, VecType, scalar_type

_UNKNOWN = object()
# Numba's versions of these are compiled by its JIT engine, at some cost, and `min` and `max` widen float32.
_BUILTINS = {min: smaller, max: larger}


class _Boxed:
    def __init__(self, value: Any) -> None:
        self.value = value


def constant_type(value: Any) -> types.Type:
    if value is None:
        return types.none
    return types.literal(value) if type(value) in (int, bool) else ConstantType(value)


def field_type(field: Any) -> types.Type:
    if isinstance(field, Slot):
        return PtrType(field.dtype) if field.is_pointer else scalar_type(field.dtype)
    return RecordType(field) if isinstance(field, Layout) else constant_type(field)


typeof_impl.register(_Boxed)(lambda boxed, context: ConstantType(boxed.value))


def _known(numba_type: types.Type) -> Any:
    """Returns a constant's value, or a run-time value's type, which still answers `.lanes` and `is None`."""
    if numba_type == types.none:
        return None
    if isinstance(numba_type, ConstantType):
        return numba_type.value
    return numba_type.literal_value if isinstance(numba_type, types.Literal) else numba_type


def _is_constant(value: Any) -> bool:
    return value is not _UNKNOWN and not isinstance(value, types.Type)


def _evaluate(node: Any, known: dict[str, Any], arguments: Sequence[types.Type]) -> Any:
    def of(variable: ir.Var) -> Any:
        return known.get(variable.name, _UNKNOWN)

    if isinstance(node, ir.Arg):
        return _known(arguments[node.index])
    if isinstance(node, ir.Const | ir.Global | ir.FreeVar):
        return node.value.value if isinstance(node.value, _Boxed) else node.value
    if isinstance(node, ir.Var):
        return of(node)
    operands = [of(variable) for variable in node.list_vars()]
    if node.op == "getattr":
        [owner] = operands
        if isinstance(owner, RecordType):
            return _known(field_type(owner.layout[node.attr]))
        if owner is None:
            return _UNKNOWN  # in a branch that is about to be dropped; if not, typing reports it
        if _is_constant(owner) or isinstance(owner, VecType | PtrType):
            return getattr(owner, node.attr)
    elif node.op == "binop":
        identity = node.fn in (operator.is_, operator.is_not) and not any(x is _UNKNOWN for x in operands)
        if identity or all(map(_is_constant, operands)):
            return node.fn(of(node.lhs), of(node.rhs))
    elif node.op == "unary" and all(map(_is_constant, operands)):
        return node.fn(*operands)
    elif node.op == "call" and all(map(_is_constant, operands)):
        function = of(node.func)
        if function is not range and not isinstance(function, Primitive | Routine):
            return function(*map(of, node.args))
    return _UNKNOWN


def _literal(value: Any, location: ir.Loc) -> Any:
    if value is None or type(value) in (bool, int, float):
        return ir.Const(value, location)
    if value is range or value is bool or isinstance(value, ModuleType):
        return ir.Global("constant", value, location)
    return ir.Global("constant", _Boxed(_BUILTINS.get(value, value)), location)


def _drop_unused_constants(function: ir.FunctionIR) -> None:
    """Removes unused constants, which are most of what folding leaves and would slow every later pass."""

    def is_constant(node: ir.Stmt) -> bool:
        return isinstance(node, ir.Assign) and isinstance(node.value, ir.Const | ir.Global)

    nodes = [node for block in function.blocks.values() for node in block.body]
    used = {variable.name for node in nodes if not is_constant(node) for variable in node.list_vars()}
    for block in function.blocks.values():
        block.body = [node for node in block.body if not is_constant(node) or node.target.name in used]


def fold_constants(function: ir.FunctionIR, arguments: Sequence[types.Type]) -> None:
    """Rewrites `function` in place. A variable is constant if its only live assignment is."""
    known: dict[str, Any] = {}
    progress = True
    while progress:
        progress = False
        assignments = [node for block in function.blocks.values() for node in block.find_insts(ir.Assign)]
        counts = collections.Counter(node.target.name for node in assignments)
        for node in assignments:
            if counts[node.target.name] == 1 and node.target.name not in known:
                value = _evaluate(node.value, known, arguments)
                if value is not _UNKNOWN:
                    known[node.target.name] = value
                    progress = True
        for block in function.blocks.values():
            branch = block.terminator
            if isinstance(branch, ir.Branch) and _is_constant(known.get(branch.cond.name, _UNKNOWN)):
                block.body[-1] = ir.Jump(branch.truebr if known[branch.cond.name] else branch.falsebr, branch.loc)
                progress = True
        for label in ir_utils.compute_cfg_from_blocks(function.blocks).dead_nodes():
            del function.blocks[label]

    for block in function.blocks.values():
        for node in block.find_insts(ir.Assign):
            value = _evaluate(node.value, known, arguments)
            if _is_constant(value) and not isinstance(node.value, ir.Arg):
                node.value = _literal(value, node.loc)
            elif (
                getattr(node.value, "op", None) == "getitem" and type(index := known.get(node.value.index.name)) is int
            ):
                # Only so can the members of a tuple differ in type.
                node.value = ir.Expr.static_getitem(node.value.value, index, node.value.index, node.loc)
    _drop_unused_constants(function)
    function._definitions = ir_utils.build_definitions(function.blocks)
