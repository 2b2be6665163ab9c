"""Element-wise functions and reductions beyond the operators."""

import math
from typing import Any

from llvmlite import ir

from .dtypes import F32, F64, I32, MASK, U32
from .lanes import bitcast, reduce_lanes
from .markers import primitive
from .vector import Operand, Scalar, Vec, as_vec, builder, call, change_type, elementwise

# Adding this to a float32 below 2^22 in magnitude leaves the nearest integer in the low bits of the sum.
ROUNDING_BIAS = 1.5 * 2**23
# Below this exp gives 0: the result is too small to matter, and its products could be slow subnormal numbers.
_EXP_FLOOR = -80.0


def _intrinsic(name: str, *operands: Operand) -> Vec:
    def emit(*values: ir.Value) -> ir.Value:
        kind = values[0].type
        suffix = (
            f"v{kind.count}{kind.element.intrinsic_name}" if isinstance(kind, ir.VectorType) else kind.intrinsic_name
        )
        return call(f"llvm.{name}.{suffix}", kind, *values)

    return elementwise(emit, *operands)


@primitive
def fma(a: Operand, b: Operand, c: Operand) -> Vec:
    """Returns a * b + c, rounded once on every processor that has a fused multiply-add."""
    return _intrinsic("fmuladd", a, b, c)


@primitive
def absolute(x: Vec) -> Vec:
    return _intrinsic("fabs", x) if x.dtype.kind == "float" else where(x < 0, -x, x)


@primitive
def sqrt(x: Vec) -> Vec:
    return _intrinsic("sqrt", x)


@primitive
def copysign(x: Operand, sign: Vec) -> Vec:
    return _intrinsic("copysign", x, sign)


@primitive
def where(mask: Vec, a: Operand, b: Operand) -> Vec:
    """Selects `a` where `mask` is set and `b` elsewhere. Between two plain floats, the result is float32."""
    if all(isinstance(x, float) or (isinstance(x, Vec) and x.dtype == F64 and x.lanes == 1) for x in (a, b)):
        a = as_vec(a, F32)
    return elementwise(builder().select, mask, a, b)


@primitive
def maximum(a: Any, b: Any) -> Vec:
    """Returns the larger of each pair, and `b` where either is NaN, as x86 does in one instruction."""
    return where(a > b, a, b)


@primitive
def minimum(a: Any, b: Any) -> Vec:
    """Returns the smaller of each pair, and `b` where either is NaN."""
    return where(a < b, a, b)


@primitive
def larger(a: Any, b: Any) -> Any:
    """Stands in for the built-in `max` of two numbers inside a kernel."""
    return Scalar(elementwise(builder().select, a > b, a, b))


@primitive
def smaller(a: Any, b: Any) -> Any:
    """Stands in for the built-in `min` of two numbers inside a kernel."""
    return Scalar(elementwise(builder().select, a < b, a, b))


@primitive
def divide(a: Any, b: Any) -> tuple[Any, Any]:
    """Returns `divmod` of integers that are not negative, without the checks and corrections that `//` brings."""
    return Scalar(elementwise(builder().udiv, a, b)), Scalar(elementwise(builder().urem, a, b))


@primitive
def clamp(x: Vec, low: float, high: float) -> Vec:
    """Limits `x` to the range from `low` to `high`. NaN stays NaN."""
    return minimum(high, maximum(low, x))


@primitive
def sum_lanes(x: Vec) -> Vec:
    return reduce_lanes(x, lambda a, b: a + b)


@primitive
def max_lanes(x: Vec) -> Vec:
    return reduce_lanes(x, maximum)


@primitive
def min_lanes(x: Vec) -> Vec:
    return reduce_lanes(x, minimum)


@primitive
def any_lane(mask: Vec) -> Any:
    bits = builder().bitcast(mask.value, ir.IntType(mask.lanes))
    return Scalar(Vec(MASK, 1, [builder().icmp_unsigned("!=", bits, bits.type(0))]))


@primitive
def round_to_int(x: Vec) -> Vec:
    """Returns the nearest int32, ties to even, for |x| below 2^22."""
    return bitcast(x + ROUNDING_BIAS, I32) - bitcast(as_vec(ROUNDING_BIAS, F32), I32)


def split_mix(x: Vec) -> Vec:
    """Applies the output function of SplitMix64 to uint64 values."""
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB
    return x ^ (x >> 31)


def polynomial(x: Vec, *coefficients: float) -> Vec:
    """Evaluates a polynomial by Horner's rule. The coefficient of the highest power comes first."""
    total = fma(x, coefficients[0], coefficients[1])
    for coefficient in coefficients[2:]:
        total = fma(total, x, coefficient)
    return total


def _exp_parts(x: Vec) -> tuple[Vec, Vec]:
    """Returns 2^n and exp(r) - 1 for x = n ln 2 + r in [-87, 88], by Cody-Waite range reduction."""
    shifted = fma(x, 1 / math.log(2), ROUNDING_BIAS + 127)
    n = shifted - (ROUNDING_BIAS + 127)
    ln2_high = 0.693359375  # few enough bits that n * ln2_high is exact
    r = fma(n, ln2_high - math.log(2), fma(n, -ln2_high, x))
    series = polynomial(r, *(1 / math.factorial(power) for power in range(6, 0, -1)))
    return bitcast(bitcast(shifted, U32) << 23, F32), series * r


@primitive
def exp(x: Vec) -> Vec:
    """Returns e^x with a relative error below 3e-7. It is exactly 1 at 0 and 0 below -80, and stops growing at 88."""
    power, rest = _exp_parts(minimum(88.0, x))
    return where(x < _EXP_FLOOR, 0.0, fma(power, rest, power))


@primitive
def log(x: Vec) -> Vec:
    """Returns the natural logarithm of positive normal numbers, and -inf for 0."""
    bits = bitcast(x, I32)
    exponent = (bits - bitcast(as_vec(math.sqrt(0.5), F32), I32)) >> 23
    mantissa = bitcast(bits - (exponent << 23), F32)  # between sqrt(1/2) and sqrt(2)
    s = (mantissa - 1.0) / (mantissa + 1.0)
    series = s * polynomial(s * s, 2 / 9, 2 / 7, 2 / 5, 2 / 3, 2.0)
    result = fma(change_type(exponent, F32), math.log(2), series)
    return where(x > 0.0, result, where(x == 0.0, -math.inf, math.nan))


@primitive
def tanh(x: Vec) -> Vec:
    power, rest = _exp_parts(2.0 * clamp(x, -10.0, 10.0))
    grown = fma(power, rest, power - 1.0)  # exp(2x) - 1, without cancellation near 0
    return grown / (grown + 2.0)


@primitive
def normal_tail(x: Vec) -> Vec:
    """Returns the chance that a standard normal value exceeds x, for x from 0 to 9, to within 3e-7.

    Both polynomials are minimax fits: of the tail's base-2 logarithm, weighted by the tail, and of 2^r near 0.
    """
    power = polynomial(x, 2.38614793e-5, -6.89340115e-4, 7.82349985e-3, -0.0530276597, -0.459041536, -1.15112185, -1.0)
    shifted = power + (ROUNDING_BIAS + 127)
    r = power - (shifted - (ROUNDING_BIAS + 127))
    rest = polynomial(r, 1.32647424e-3, 9.67151765e-3, 0.0555073358, 0.240222424, 0.693147004, 1.0)
    return bitcast(bitcast(shifted, U32) << 23, F32) * rest
