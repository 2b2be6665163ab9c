"""Vector types for kernels. The only package that knows an instruction set; see docs/kernels.md."""

from .arithmetic import (
    absolute, any_lane, clamp, copysign, erfc, exp, fma, log, max_lanes, maximum, min_lanes, minimum, round_to_int, sqrt,
    sum_lanes, tanh, where,
)
from .convert import cast
from .dot import dot_bytes, dot_offset
from .dtypes import BF16, F8, F16, F32, F64, I8, I16, I32, I64, U8, U16, U32, U64, DType
from .lanes import bitcast, full, iota, item, join_lanes, join_rows, split_lanes, split_rows, swap_pairs, take_lanes, transpose
from .markers import Buffer, Const, inline, primitive, routine
from .memory import (
    CACHE_LINE, atomic_add, atomic_load, atomic_store, call_address, compare_and_swap, copy, load, load_part, local, pause, pointer,
    prefetch, store, store_part, view, yield_core,
)
from .target import Target
from .vector import Ptr, Vec
