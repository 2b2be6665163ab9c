"""Numba's types for `Vec`, `Ptr`, argument records and constants, and the passage between the two worlds."""

from typing import Any

from llvmlite import ir
from numba.core import types
from numba.core.datamodel import models
from numba.extending import register_model

from ..simd.dtypes import BY_NAME, I64, MASK, DType
from ..simd.record import Layout
from ..simd.vector import Ptr, Scalar, Vec, builder, row_type


class VecType(types.Type):
    def __init__(self, dtype: DType, rows: int, lanes: int) -> None:
        self.dtype = dtype
        self.rows = rows
        self.lanes = lanes
        super().__init__(f"Vec[{dtype}, {rows}, {lanes}]")


class PtrType(types.Type):
    def __init__(self, dtype: DType) -> None:
        self.dtype = dtype
        super().__init__(f"Ptr[{dtype}]")


class RecordType(types.Type):
    """A pointer to the slots of a `Layout`."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        super().__init__(f"Record[{layout.fields}]")


class ConstantType(types.Callable, types.Dummy):
    """Any Python object, known at compile time. Routines and primitives are called through this type."""

    def __init__(self, value: Any) -> None:
        self.value = value
        super().__init__(f"Constant[{value!r}]")

    @property
    def key(self) -> Any:
        return type(self.value), self.value

    def get_call_type(self, context: Any, arguments: Any, keywords: Any) -> Any:
        from .frontend import call_signature

        return call_signature(self, arguments, keywords)

    def get_call_signatures(self) -> tuple[tuple[()], bool]:
        return (), True

    def get_impl_key(self, signature: Any) -> type:
        return ConstantType


def _model(llvm_type: Any) -> type:
    class Model(models.PrimitiveModel):
        def __init__(self, manager: Any, numba_type: Any) -> None:
            super().__init__(manager, numba_type, llvm_type(numba_type))

    return Model


register_model(VecType)(_model(lambda t: ir.ArrayType(row_type(t.dtype, t.lanes), t.rows)))
register_model(PtrType)(_model(lambda t: t.dtype.llvm.as_pointer()))
register_model(RecordType)(_model(lambda t: I64.llvm.as_pointer()))
register_model(ConstantType)(models.OpaqueModel)


def scalar_type(dtype: DType) -> types.Type:
    return types.boolean if dtype == MASK else getattr(types, dtype.name)


def from_numba(numba_type: types.Type, value: ir.Value) -> Any:
    """Converts a Numba value into what a primitive receives."""
    if isinstance(numba_type, VecType):
        parts = [builder().extract_value(value, row) for row in range(numba_type.rows)]
        return Vec(numba_type.dtype, numba_type.lanes, parts)
    if isinstance(numba_type, PtrType):
        return Ptr(numba_type.dtype, value)
    if isinstance(numba_type, types.BaseTuple):
        return tuple(from_numba(member, builder().extract_value(value, i)) for i, member in enumerate(numba_type))
    if isinstance(numba_type, RecordType):
        return Ptr(I64, value)
    if isinstance(numba_type, ConstantType):
        return numba_type.value
    if isinstance(numba_type, types.Literal):
        return numba_type.literal_value
    if numba_type == types.none:
        return None
    return Vec(MASK if numba_type == types.boolean else BY_NAME[numba_type.name], 1, [value])


def to_numba(context: Any, result: Any) -> tuple[types.Type, ir.Value]:
    """Converts what a primitive returned into a Numba type and value."""
    if isinstance(result, Vec):
        numba_type = VecType(result.dtype, result.rows, result.lanes)
        packed = ir.Constant(context.get_value_type(numba_type), ir.Undefined)
        for row, part in enumerate(result.parts):
            packed = builder().insert_value(packed, part, row)
        return numba_type, packed
    if isinstance(result, Ptr):
        return PtrType(result.dtype), result.value
    if isinstance(result, Scalar):
        return scalar_type(result.element.dtype), result.element.value
    if isinstance(result, tuple):
        members, values = zip(*(to_numba(context, member) for member in result), strict=True)
        numba_type = types.Tuple(members)
        return numba_type, context.make_tuple(builder(), numba_type, values)
    if result is None:
        return types.none, context.get_dummy_value()
    raise TypeError(f"a primitive cannot return {result!r}")
