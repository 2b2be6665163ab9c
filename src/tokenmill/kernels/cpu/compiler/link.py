"""Joins a kernel's routines behind a C entry point, optimises them together and generates code."""

import llvmlite.binding as llvm
from llvmlite import ir
from numba.core import types
from numba.core.codegen import CodeLibrary

from ....runtime.isa import Target, target_machine
from ..simd.dtypes import I64, U8
from ..simd.markers import Routine
from ..simd.record import Layout
from ..simd.vector import emitting
from .frontend import Library, compile_routine
from .pipeline import compiling, target_context
from .values import PtrType, RecordType


def _entry_point(body: Routine, layout: Layout, symbol: str, target: Target) -> Library:
    """Emits the C function `void symbol(int64 *arguments, int64 task, uint8 *scratch)`, which calls `body`."""
    library = Library(symbol)
    module = library.create_ir_module(symbol)
    kind = ir.FunctionType(ir.VoidType(), [I64.llvm.as_pointer(), I64.llvm, U8.llvm.as_pointer()])
    entry = ir.Function(module, kind, symbol)
    into = ir.IRBuilder(entry.append_basic_block())
    with emitting(into, target):
        compiled = compile_routine(body, (RecordType(layout), types.int64, PtrType(U8)))
    target_context.call_internal_no_propagate(into, compiled.fndesc, compiled.signature, entry.args)
    into.ret_void()
    library.add_ir_module(module)
    library.add_linking_library(compiled.library)
    return library


def _reachable(library: CodeLibrary) -> dict[CodeLibrary, None]:
    found = {library: None}
    for callee in getattr(library, "callees", ()):  # one of Numba's own libraries already contains its callees
        found |= _reachable(callee)
    return found


def _optimised(body: Routine, layout: Layout, symbol: str, target: Target) -> tuple[llvm.TargetMachine, llvm.ModuleRef]:
    machine = target_machine(target)
    llvm.initialize_native_asmparser()  # for inline assembly
    linked = llvm.parse_assembly("")
    linked.triple = target.triple
    linked.data_layout = str(machine.target_data)
    for library in _reachable(_entry_point(body, layout, symbol, target)):
        module = llvm.parse_assembly(library.get_llvm_str())
        module.triple = linked.triple
        module.data_layout = linked.data_layout
        linked.link_in(module)
    for value in (*linked.functions, *linked.global_variables):
        if not value.is_declaration and value.name != symbol:
            value.linkage = "internal"
    for function in linked.functions:
        if not function.is_declaration and b"alwaysinline" not in b" ".join(function.attributes):
            function.add_function_attribute("noinline")
    linked.verify()
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    # Kernels say themselves what is vectorised and unrolled.
    options.loop_vectorization = options.slp_vectorization = options.loop_unrolling = False
    passes = llvm.create_pass_builder(machine, options)
    passes.getModulePassManager().run(linked, passes)
    return machine, linked


def object_code(body: Routine, layout: Layout, symbol: str, target: Target) -> bytes:
    with compiling():
        machine, module = _optimised(body, layout, symbol, target)
        return bytes(machine.emit_object(module))


def assembly(body: Routine, layout: Layout, target: Target) -> str:
    with compiling():
        machine, module = _optimised(body, layout, "kernel", target)
        return str(machine.emit_assembly(module))
