"""`Vec` and `Ptr`: the values that kernels compute with, as LLVM instructions in the making."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

from llvmlite import ir

from ....runtime.isa import Target
from .dtypes import F32, F64, I32, I64, MASK, DType

Operand: TypeAlias = "Vec | float"
Binary: TypeAlias = "Callable[[Vec, Operand], Vec]"

_sites: list[tuple[ir.IRBuilder, Target]] = []


@contextlib.contextmanager
def emitting(into: ir.IRBuilder, target: Target) -> Iterator[None]:
    """Directs the instructions that primitives emit. Only the holder of the compiler's lock may enter."""
    _sites.append((into, target))
    try:
        yield
    finally:
        _sites.pop()


def builder() -> ir.IRBuilder:
    return _sites[-1][0]


def current_target() -> Target:
    return _sites[-1][1]


def row_type(dtype: DType, lanes: int) -> ir.Type:
    return dtype.llvm if lanes == 1 else ir.VectorType(dtype.llvm, lanes)


def call(name: str, returns: ir.Type, *args: ir.Value) -> ir.Value:
    """Calls an LLVM intrinsic or a function of the C library."""
    module = builder().module
    declared = module.globals.get(name) or ir.Function(module, ir.FunctionType(returns, [a.type for a in args]), name)
    return builder().call(declared, args)


def shuffle(a: ir.Value, b: ir.Value, indices: Sequence[int]) -> ir.Value:
    if len(indices) == 1:
        return builder().extract_element(a, I32.llvm(indices[0]))
    return builder().shuffle_vector(a, b, ir.Constant(row_type(I32, len(indices)), list(indices)))


def _arithmetic(on_floats: str, on_signed: str, on_unsigned: str = "", *, flipped: bool = False) -> Binary:
    def apply(self: Vec, other: Operand) -> Vec:
        dtype = common_type(self, other)
        name = {"float": on_floats, "signed": on_signed, "unsigned": on_unsigned or on_signed}[dtype.kind]
        if not name:
            raise TypeError(f"this operator does not apply to {dtype}")
        operands = (other, self) if flipped else (self, other)
        return elementwise(getattr(builder(), name), *operands)

    return apply


def _comparison(symbol: str) -> Binary:
    def apply(self: Vec, other: Operand) -> Vec:
        on_floats = "fcmp_unordered" if symbol == "!=" else "fcmp_ordered"
        names = {"float": on_floats, "signed": "icmp_signed", "unsigned": "icmp_unsigned"}
        compare = getattr(builder(), names[common_type(self, other).kind])
        return elementwise(lambda a, b: compare(symbol, a, b), self, other, result=MASK)

    return apply


@dataclass(frozen=True, eq=False)
class Vec:
    """A tile of `rows` x `lanes` elements, held in registers.

    A row may be wider than a register; LLVM splits it. Operators work element by element and broadcast a single row
    or lane as NumPy does. No operation is reordered or contracted, so a result does not depend on the tile's shape.
    """

    dtype: DType
    lanes: int
    parts: Sequence[ir.Value]  # a value for each row

    @property
    def rows(self) -> int:
        return len(self.parts)

    @property
    def value(self) -> ir.Value:
        [only] = self.parts
        return only

    __add__ = _arithmetic("fadd", "add")
    __radd__ = _arithmetic("fadd", "add", flipped=True)
    __sub__ = _arithmetic("fsub", "sub")
    __rsub__ = _arithmetic("fsub", "sub", flipped=True)
    __mul__ = _arithmetic("fmul", "mul")
    __rmul__ = _arithmetic("fmul", "mul", flipped=True)
    __truediv__ = _arithmetic("fdiv", "")
    __rtruediv__ = _arithmetic("fdiv", "", flipped=True)
    __and__ = _arithmetic("", "and_")
    __or__ = _arithmetic("", "or_")
    __xor__ = _arithmetic("", "xor")
    __lshift__ = _arithmetic("", "shl")
    __rshift__ = _arithmetic("", "ashr", "lshr")
    __lt__ = _comparison("<")
    __le__ = _comparison("<=")
    __gt__ = _comparison(">")
    __ge__ = _comparison(">=")
    __eq__ = _comparison("==")  # type: ignore[assignment]
    __ne__ = _comparison("!=")  # type: ignore[assignment]

    def __neg__(self) -> Vec:
        return elementwise(builder().fneg, self) if self.dtype.kind == "float" else 0 - self

    def __bool__(self) -> bool:
        raise TypeError("a primitive cannot branch on a run-time value; use `where`")


@dataclass(frozen=True)
class Scalar:
    """Returned from a primitive, a one-element `Vec` becomes an ordinary number in the kernel."""

    element: Vec


@dataclass(frozen=True)
class Ptr:
    """The address of an element. Offsets count elements and are 64 bits wide."""

    dtype: DType
    value: ir.Value

    def __add__(self, offset: int | Vec) -> Ptr:
        index = as_vec(offset, I64).value
        return Ptr(self.dtype, builder().gep(self.value, [index]))

    def __sub__(self, offset: int | Vec) -> Ptr:
        return self + (0 - offset)

    if TYPE_CHECKING:  # in a kernel these are `load` and `store` of one element

        def __getitem__(self, index: int) -> Any: ...
        def __setitem__(self, index: int, element: Any) -> None: ...


def joined(dtype: DType, lanes: int, arrivals: Sequence[tuple[ir.Value, ir.Block]]) -> Vec:
    """Returns the row that came from whichever branch was taken (a phi node)."""
    row = builder().phi(row_type(dtype, lanes))
    for arrival in arrivals:
        row.add_incoming(*arrival)
    return Vec(dtype, lanes, [row])


def as_vec(operand: Operand, dtype: DType) -> Vec:
    """Converts a number or a one-element `Vec` to `dtype`. Anything wider must have that type already."""
    if not isinstance(operand, Vec):
        if dtype.kind != "float" and isinstance(operand, float):
            raise TypeError(f"cannot combine {dtype} with {operand}")
        return Vec(dtype, 1, [dtype.llvm(float(operand) if dtype.kind == "float" else int(operand))])
    if operand.dtype != dtype and (operand.rows, operand.lanes) != (1, 1):
        raise TypeError(f"cannot combine {dtype} with {operand.dtype}")
    return change_type(operand, dtype)


def change_type(x: Vec, dtype: DType) -> Vec:
    """Converts as C does, among the types that have arithmetic."""
    emit = builder()
    source = x.dtype
    if source.llvm == dtype.llvm:
        return Vec(dtype, x.lanes, x.parts)
    if source.kind == "float" and dtype.kind == "float":
        step = emit.fpext if dtype.bits > source.bits else emit.fptrunc
    elif source.kind == "float":
        step = emit.fptosi
    elif dtype.kind == "float":
        step = emit.sitofp if source.kind == "signed" else emit.uitofp
    elif dtype.bits < source.bits:
        step = emit.trunc
    else:
        step = emit.sext if source.kind == "signed" else emit.zext
    return Vec(dtype, x.lanes, [step(part, row_type(dtype, x.lanes)) for part in x.parts])


def broadcast_row(x: Vec, row: int, lanes: int) -> ir.Value:
    part = x.parts[row if x.rows > 1 else 0]
    if x.lanes == lanes:
        return part
    if isinstance(part, ir.Constant):
        return ir.Constant(row_type(x.dtype, lanes), [part] * lanes)
    seed = builder().insert_element(ir.Constant(row_type(x.dtype, lanes), None), part, I32.llvm(0))
    return shuffle(seed, seed, [0] * lanes)


def common_type(*operands: Operand) -> DType:
    """Returns the type of the largest operand. Among single elements float32 wins, then any float, then the widest."""
    vectors = [x for x in operands if isinstance(x, Vec)]
    return max(
        vectors, key=lambda x: (x.dtype != MASK, x.rows * x.lanes, x.dtype == F32, x.dtype == F64, x.dtype.bits)
    ).dtype


def elementwise(emit: Callable[..., ir.Value], *operands: Operand, result: DType | None = None) -> Vec:
    """Applies `emit` to each row of the broadcast operands, all but masks converted to their common type."""
    dtype = common_type(*operands)
    tiles = [x if isinstance(x, Vec) and x.dtype == MASK else as_vec(x, dtype) for x in operands]
    rows = max(x.rows for x in tiles)
    lanes = max(x.lanes for x in tiles)
    if any(x.rows not in (1, rows) or x.lanes not in (1, lanes) for x in tiles):
        raise TypeError(f"cannot broadcast tiles of shapes {[(x.rows, x.lanes) for x in tiles]}")
    return Vec(result or dtype, lanes, [emit(*(broadcast_row(x, row, lanes) for x in tiles)) for row in range(rows)])
