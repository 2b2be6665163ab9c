"""Conversion between float32 and the types that are only stored. All round to nearest, ties to even."""

from llvmlite import ir

from .arithmetic import absolute, any_lane, maximum, minimum, round_to_int, where
from .dtypes import BF16, F8, F16, F32, I8, I32, MASK, U8, U16, U32, DType
from .lanes import bitcast, join_lanes, split_lanes
from .markers import primitive
from .vector import Vec, builder, call, change_type, current_target, joined, row_type

_MANTISSA_BITS = {F16: 10, F8: 3}
_EXPONENT_BIAS = {F16: 15, F8: 7}
_CODE = {16: U16, 8: U8}
_SUBNORMAL_CLASSES = 0x90  # of llvm.is.fpclass
F8_MAX = 448.0


def _half_row(lanes: int) -> ir.Type:
    return ir.HalfType() if lanes == 1 else ir.VectorType(ir.HalfType(), lanes)


def _widen(x: Vec) -> Vec:
    emit = builder()
    if x.dtype == F16 and current_target().converts_half:
        halves = [emit.bitcast(part, _half_row(x.lanes)) for part in x.parts]
        return Vec(F32, x.lanes, [emit.fpext(half, row_type(F32, x.lanes)) for half in halves])
    code = change_type(bitcast(x, _CODE[x.dtype.bits]), U32)
    if x.dtype == BF16:
        return bitcast(code << 16, F32)
    sign_bit = x.dtype.bits - 1
    mantissa = _MANTISSA_BITS[x.dtype]
    bias = _EXPONENT_BIAS[x.dtype]
    magnitude = code & ((1 << sign_bit) - 1)
    normal = (magnitude << (23 - mantissa)) + ((127 - bias) << 23)
    subnormal = bitcast(change_type(bitcast(magnitude, I32), F32) * 2.0 ** (1 - bias - mantissa), U32)
    bits = where(magnitude < (1 << mantissa), subnormal, normal)
    bits = where(magnitude >= (0x7C00 if x.dtype == F16 else 0x7F), bits | 0x7F800000, bits)
    return bitcast(bits | (code >> sign_bit << 31), F32)


def _round_off(bits: Vec, dropped: int) -> Vec:
    return (bits + ((1 << (dropped - 1)) - 1) + ((bits >> dropped) & 1)) >> dropped


def _narrow(x: Vec, dtype: DType) -> Vec:
    emit = builder()
    if dtype == F16 and current_target().converts_half:
        halves = [emit.fptrunc(part, _half_row(x.lanes)) for part in x.parts]
        return Vec(F16, x.lanes, [emit.bitcast(half, row_type(F16, x.lanes)) for half in halves])
    bits = bitcast(x, U32)
    sign_bit = dtype.bits - 1
    if dtype == BF16:
        code = _round_off(bits, 16)
    else:
        mantissa = _MANTISSA_BITS[dtype]
        bias = _EXPONENT_BIAS[dtype]
        magnitude = minimum(absolute(x), F8_MAX if dtype == F8 else 65536.0)  # FP8 saturates; 65536 encodes as inf
        normal = _round_off(bitcast(magnitude, U32) - ((127 - bias) << 23), 23 - mantissa)
        subnormal = bitcast(round_to_int(magnitude * 2.0 ** (bias + mantissa - 1)), U32)
        code = where(magnitude < 2.0 ** (1 - bias), subnormal, normal) | (bits >> 31 << sign_bit)
    nan = (1 << sign_bit) - 1
    return bitcast(change_type(where(x != x, nan, code), _CODE[dtype.bits]), dtype)


def _to_bfloat16_natively(x: Vec) -> Vec:
    """Rounds with `vcvtneps2bf16`, except in a row with subnormal numbers, which that would flush to zero."""
    emit = builder()
    mask = row_type(MASK, x.lanes)
    subnormal = call(f"llvm.is.fpclass.v{x.lanes}f32", mask, x.value, I32.llvm(_SUBNORMAL_CLASSES))
    with emit.if_else(any_lane(Vec(MASK, x.lanes, [subnormal])).element.value, likely=False) as (rare, usual):
        with rare:
            arrivals = [(_narrow(x, BF16).value, emit.block)]
        with usual:
            kind = ir.FunctionType(row_type(BF16, 16), [row_type(F32, 16)])
            parts = [emit.asm(kind, "vcvtneps2bf16 $1, $0", "=v,v", [part.value], False) for part in split_lanes(x, 16)]
            arrivals.append((join_lanes([Vec(BF16, 16, [part]) for part in parts]).value, emit.block))
    return joined(BF16, x.lanes, arrivals)


@primitive
def cast(x: Vec, dtype: DType) -> Vec:
    """Converts to `dtype`. Floats round and saturate on the way to int8, and are truncated for other integers."""
    if x.dtype == dtype:
        return x
    if x.dtype in (F16, BF16, F8):
        return cast(_widen(x), dtype)
    if dtype == BF16 and current_target().pair_dot and x.rows == 1 and x.lanes % 16 == 0:
        return _to_bfloat16_natively(change_type(x, F32))
    if dtype in (F16, BF16, F8):
        return _narrow(change_type(x, F32), dtype)
    if x.dtype == F32 and dtype == I8:
        if current_target().arch == "aarch64":
            x += 0.0  # quiets a signalling NaN, which `fmaxnm` would pass on instead of the bound
        # The integer clamp changes nothing, but lets the narrowing be a saturating pack.
        x = minimum(maximum(round_to_int(minimum(maximum(x, -128.0), 127.0)), -128), 127)
    return change_type(x, dtype)
