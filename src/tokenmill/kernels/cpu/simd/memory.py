"""Loads, stores, prefetches and atomics. Nothing needs to be aligned."""

from typing import Any

from llvmlite import ir

from .arithmetic import maximum
from .convert import cast
from .dtypes import BF16, F8, F16, F32, I32, I64, U8, DType
from .lanes import full, iota, join_rows
from .markers import primitive
from .vector import Operand, Ptr, Scalar, Vec, as_vec, builder, call, change_type, current_target, joined, row_type

CACHE_LINE = 64
STREAM_AHEAD = 4096  # bytes: what a core reads while one request is on its way to memory and back


@primitive
def view(at: Ptr, dtype: DType) -> Ptr:
    return Ptr(dtype, builder().bitcast(at.value, dtype.llvm.as_pointer()))


@primitive
def pointer(address: Any, dtype: DType) -> Ptr:
    return Ptr(dtype, builder().inttoptr(address.value, dtype.llvm.as_pointer()))


@primitive
def local(dtype: DType, count: int) -> Ptr:
    """Allocates uninitialised stack memory that lasts until the enclosing routine returns."""
    emit = builder()
    with emit.goto_entry_block():
        block = emit.alloca(ir.ArrayType(dtype.llvm, count))
    block.align = CACHE_LINE
    return view(Ptr(dtype, block), dtype)


def _row_address(at: Ptr, lanes: int) -> ir.Value:
    return builder().bitcast(at.value, row_type(at.dtype, lanes).as_pointer())


def _widened(x: Vec) -> Vec:
    return cast(x, F32) if x.dtype in (F16, BF16, F8) else x


def _read(at: Ptr, lanes: int) -> Vec:
    return Vec(at.dtype, lanes, [builder().load(_row_address(at, lanes), align=1)])


@primitive
def load(at: Ptr, lanes: int, rows: int = 1, stride: int = 0) -> Vec:
    """Loads a tile whose rows start `stride` elements apart. Narrow floats arrive as float32."""
    return _widened(join_rows([_read(at + row * stride, lanes) for row in range(rows)]))


@primitive
def store(at: Ptr, x: Vec, stride: int = 0) -> None:
    """Stores a tile whose rows start `stride` elements apart, converted to the pointer's type as by `cast`."""
    for row, part in enumerate(cast(x, at.dtype).parts):
        builder().store(part, _row_address(at + row * stride, x.lanes), align=1)


@primitive
def copy(to: Ptr, source: Ptr, count: Any) -> None:
    size = as_vec(count, I64) * to.dtype.size
    addresses = view(to, U8).value, view(source, U8).value
    call("llvm.memcpy.p0.p0.i64", ir.VoidType(), *addresses, size.value, ir.IntType(1)(0))


def _masked(name: str, at: Ptr, count: Vec, x: Vec) -> ir.Value:
    """Loads over `x`, or stores it, in the first `count` lanes. `count` is less than there are."""
    mask = (iota(x.lanes) < change_type(maximum(count, 0), I32)).value
    kind = row_type(at.dtype, x.lanes)
    name = f"llvm.masked.{name}.v{x.lanes}{kind.element.intrinsic_name}.p0"
    place = (view(at, U8).value, I32.llvm(1), mask)
    return call(name, kind, *place, x.value) if "load" in name else call(name, ir.VoidType(), x.value, *place)


def _has_masks(lanes: int) -> bool:
    return lanes > 1 and "avx512bw" in current_target().features


@primitive
def load_part(at: Ptr, lanes: int, count: Any, fill: float = 0) -> Vec:
    """Loads the first `count` elements of a row (a masked load), and `fill` after them. `count` may be any number."""
    emit = builder()
    count = as_vec(count, I64)
    with emit.if_else((count >= lanes).value, likely=True) as (whole, partial):
        with whole:
            arrivals = [(_read(at, lanes).value, emit.block)]
        with partial:
            one = cast(as_vec(fill, F32 if at.dtype.kind == "float" else at.dtype), at.dtype)
            filler = full(one, at.dtype, lanes)
            if _has_masks(lanes):
                arrivals.append((_masked("load", at, count, filler), emit.block))
            else:
                store(padded := local(at.dtype, lanes), filler)
                copy(padded, at, maximum(count, 0))
                arrivals.append((_read(padded, lanes).value, emit.block))
    return _widened(joined(at.dtype, lanes, arrivals))


@primitive
def store_part(at: Ptr, x: Vec, count: Any) -> None:
    """Stores the first `count` elements of a row (a masked store). `count` may be any number."""
    x = cast(x, at.dtype)
    count = as_vec(count, I64)
    with builder().if_else((count >= x.lanes).value, likely=True) as (whole, partial):
        with whole:
            store(at, x)
        with partial:
            if _has_masks(x.lanes):
                _masked("store", at, count, x)
            else:
                store(padded := local(at.dtype, x.lanes), x)
                copy(at, padded, maximum(count, 0))


@primitive
def load_ahead(at: Ptr, lanes: int, count: Any) -> Vec:
    """Does `load_part` and prefetches the stream ahead, across the page boundaries where the processor would stop."""
    prefetch(at + STREAM_AHEAD // at.dtype.size, lanes)
    return load_part(at, lanes, count)


@primitive
def store_ahead(at: Ptr, x: Vec, count: Any) -> None:
    """Does `store_part` and prefetches the stream ahead."""
    prefetch(at + STREAM_AHEAD // at.dtype.size, x.lanes)
    store_part(at, x, count)


@primitive
def is_aligned(at: Ptr) -> Any:
    return Scalar((Vec(I64, 1, [builder().ptrtoint(at.value, I64.llvm)]) & CACHE_LINE - 1) == 0)


@primitive
def store_around_cache(at: Ptr, line: Vec) -> None:
    """Writes an aligned cache line with a non-temporal store. The atomic that ends a task makes it visible."""
    written = builder().store(line.value, _row_address(at, line.lanes), align=CACHE_LINE)
    written.set_metadata("nontemporal", builder().module.add_metadata([I32.llvm(1)]))


def get_element(at: Ptr, index: int) -> Scalar:
    return Scalar(load(at + index, 1))


def set_element(at: Ptr, index: int, element: Operand) -> None:
    store(at + index, as_vec(element, F32 if at.dtype.kind == "float" else at.dtype))


@primitive
def prefetch(at: Ptr, count: int = 1) -> None:
    """Prefetches the cache lines of `count` elements. Any address is safe.

    They go to the second-level cache. The first can wait for too few lines at once to keep memory busy.
    """
    read = I32.llvm(0)
    second_level = I32.llvm(2)
    data = I32.llvm(1)
    for offset in range(0, count * at.dtype.size, CACHE_LINE):
        call("llvm.prefetch.p0", ir.VoidType(), (view(at, U8) + offset).value, read, second_level, data)


def _number(value: ir.Value, dtype: DType) -> Any:
    return Scalar(Vec(dtype, 1, [value]))


@primitive
def atomic_load(at: Ptr) -> Any:
    return _number(builder().load_atomic(at.value, "acquire", at.dtype.size), at.dtype)


@primitive
def atomic_store(at: Ptr, element: int) -> None:
    builder().store_atomic(as_vec(element, at.dtype).value, at.value, "release", at.dtype.size)


@primitive
def atomic_add(at: Ptr, step: int) -> Any:
    """Adds `step` atomically, and returns the value from before."""
    return _number(builder().atomic_rmw("add", at.value, as_vec(step, at.dtype).value, "acq_rel"), at.dtype)


@primitive
def compare_and_swap(at: Ptr, expected: int, element: int) -> Any:
    """Stores `element` atomically if the value is `expected`, and returns the value from before."""
    values = as_vec(expected, at.dtype).value, as_vec(element, at.dtype).value
    return _number(builder().extract_value(builder().cmpxchg(at.value, *values, "acq_rel", "acquire"), 0), at.dtype)


@primitive
def pause() -> None:
    """Tells the processor that this thread is waiting in a loop."""
    if current_target().arch == "x86_64":
        call("llvm.x86.sse2.pause", ir.VoidType())
    elif current_target().arch == "aarch64":
        call("llvm.aarch64.hint", ir.VoidType(), I32.llvm(1))


@primitive
def yield_core() -> None:
    call("sched_yield", I32.llvm)


@primitive
def read_file(descriptor: Any, to: Ptr, size: Any, offset: Any) -> Any:
    """Reads up to `size` bytes from `offset` in an open file (`pread`). Returns how many came, or -1."""
    place = as_vec(size, I64).value, as_vec(offset, I64).value
    return _number(call("pread", I64.llvm, as_vec(descriptor, I32).value, view(to, U8).value, *place), I64)


@primitive
def call_address(address: Any, *arguments: Any) -> None:
    """Calls a C function that takes 64-bit integers and returns nothing."""
    kind = ir.FunctionType(ir.VoidType(), [I64.llvm] * len(arguments))
    builder().call(builder().inttoptr(address.value, kind.as_pointer()), [as_vec(x, I64).value for x in arguments])
