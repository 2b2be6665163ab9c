"""Runs Numba's front end on routines, and makes routines, primitives and operators callable from them."""

import functools
import inspect
import operator
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba.core import compiler, errors, types
from numba.core.codegen import CodeLibrary
from numba.core.typing import templates
from numba.extending import lower_builtin, lower_getattr_generic

from ....runtime.isa import Target
from ..simd.dtypes import I64
from ..simd.markers import Primitive, Routine, constant_names
from ..simd.memory import get_element, set_element
from ..simd.record import Layout, Slot
from ..simd.vector import current_target, emitting
from .folding import field_type, fold_constants
from .pipeline import Pipeline, target_context, typing_context
from .values import ConstantType, PtrType, RecordType, VecType, from_numba, to_numba


class Library(CodeLibrary):
    """Keeps a routine's IR as text, where Numba's libraries would optimise and compile it."""

    def __init__(self, name: str) -> None:
        super().__init__(target_context.codegen(), name)
        self.text = ""
        self.callees: list[CodeLibrary] = []

    def add_ir_module(self, ir_module: ir.Module) -> None:
        self.text = str(ir_module)

    def add_linking_library(self, library: CodeLibrary) -> None:
        self.callees.append(library)

    def get_llvm_str(self) -> str:
        return self.text

    def finalize(self) -> None:
        """There is nothing to finish."""

    get_function = get_asm_str = None


_compiled: dict[Any, compiler.CompileResult] = {}


def compile_routine(routine: Routine, arguments: Sequence[types.Type]) -> compiler.CompileResult:
    names = inspect.signature(routine.function).parameters
    constants = constant_names(routine.function)
    if len(names) != len(arguments):
        raise errors.TypingError(f"{routine} takes {len(names)} arguments, not {len(arguments)}")
    arguments = tuple(
        kind if name in constants or isinstance(kind, types.BooleanLiteral) else types.unliteral(kind)
        for name, kind in zip(names, arguments, strict=True)
    )
    key = routine, arguments, current_target()
    if key not in _compiled:
        flags = compiler.Flags()
        flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = flags.no_rewrites = True
        flags.forceinline = routine.inline
        flags.error_model = "numpy"
        flags.nrt = False
        function = compiler.run_frontend(routine.function)
        fold_constants(function, arguments)
        _compiled[key] = compiler.compile_ir(
            typing_context,
            target_context,
            function,
            arguments,
            None,
            flags,
            {},
            library=Library(str(routine)),
            pipeline_class=Pipeline,
        )
    return _compiled[key]


def _emit(function: Callable[..., Any], context: Any, into: ir.IRBuilder, kinds: Sequence[Any], values: Any) -> Any:
    with emitting(into, current_target()):
        return to_numba(context, function(*map(from_numba, kinds, values)))


@functools.cache
def _result_type(function: Callable[..., Any], arguments: tuple[types.Type, ...], target: Target) -> types.Type:
    """Infers what a primitive returns by running it once into a throwaway function."""
    context = target_context
    kind = ir.FunctionType(ir.VoidType(), [context.get_value_type(argument) for argument in arguments])
    throwaway = ir.Function(ir.Module(), kind, "throwaway")
    into = ir.IRBuilder(throwaway.append_basic_block())
    try:
        return _emit(function, context, into, arguments, throwaway.args)[0]
    except TypeError as error:
        raise errors.TypingError(f"{function}: {error}") from error


def call_signature(callee: ConstantType, arguments: Sequence[types.Type], keywords: Any) -> templates.Signature:
    if keywords:
        raise errors.TypingError(f"inside a kernel, pass arguments to {callee.value} by position")
    if isinstance(callee.value, Routine):
        signature = compile_routine(callee.value, arguments).signature
        return templates.signature(signature.return_type, *signature.args, recvr=callee)
    if isinstance(callee.value, Primitive):
        return templates.signature(
            _result_type(callee.value, tuple(arguments), current_target()), *arguments, recvr=callee
        )
    raise errors.TypingError(f"{callee.value} is neither a routine nor a primitive, so it takes only constants")


@lower_builtin(ConstantType, ConstantType, types.VarArg(types.Any))
def _lower_call(context: Any, into: ir.IRBuilder, signature: Any, values: Sequence[ir.Value]) -> ir.Value:
    callee = signature.args[0].value
    arguments = signature.args[1:]
    if isinstance(callee, Primitive):
        return _emit(callee, context, into, arguments, values[1:])[1]
    compiled = compile_routine(callee, arguments)
    context.add_linking_libs([compiled.library])
    return context.call_internal_no_propagate(into, compiled.fndesc, compiled.signature, values[1:])[1]


def _register_operator(symbol: Callable[..., Any], function: Callable[..., Any], *patterns: tuple[Any, ...]) -> None:
    @templates.infer_global(symbol)
    class Template(templates.AbstractTemplate):
        def generic(self, arguments: Sequence[types.Type], keywords: Any) -> templates.Signature | None:
            if any(isinstance(argument, VecType | PtrType) for argument in arguments):
                return templates.signature(_result_type(function, tuple(arguments), current_target()), *arguments)
            return None

    for pattern in patterns:
        lower_builtin(symbol, *pattern)(
            lambda context, into, sig, values: _emit(function, context, into, sig.args, values)[1]
        )


_VECTORS = [(VecType, VecType), (VecType, types.Number), (types.Number, VecType)]
for _name in ("add", "sub", "mul", "truediv", "and_", "or_", "xor", "lshift", "rshift"):
    for _symbol in (_name, "i" + _name.rstrip("_")):
        _register_operator(getattr(operator, _symbol), getattr(operator, _name), *_VECTORS, (PtrType, types.Integer))
for _name in ("lt", "le", "gt", "ge", "eq", "ne"):
    _register_operator(getattr(operator, _name), getattr(operator, _name), *_VECTORS)
_register_operator(operator.neg, operator.neg, (VecType,))
_register_operator(operator.getitem, get_element, (PtrType, types.Integer))
_register_operator(operator.setitem, set_element, (PtrType, types.Integer, types.Any))


@templates.infer_getattr
class _Fields(templates.AttributeTemplate):
    key = RecordType

    def generic_resolve(self, record: RecordType, name: str) -> types.Type:
        return field_type(record.layout[name])


@lower_getattr_generic(RecordType)
def _lower_field(context: Any, into: ir.IRBuilder, record: RecordType, slots: ir.Value, name: str) -> ir.Value:
    field = record.layout[name]
    if isinstance(field, Layout):
        return into.gep(slots, [I64.llvm(field.start)])
    if not isinstance(field, Slot):
        return context.get_constant_null(field_type(field))
    address = into.gep(slots, [I64.llvm(field.index)])
    value = into.load(into.bitcast(address, context.get_value_type(field_type(field)).as_pointer()))
    value.set_metadata("invariant.load", into.module.add_metadata([]))  # lets LLVM lift it out of loops
    return value
