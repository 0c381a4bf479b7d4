"""The exponential and the logarithm as polynomials. A loop that calls the C library's cannot be vectorised."""

import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from streammetrics.kernels.native.intrinsics import intrinsic, register_jitable

# ln 2 in two parts. The first is so short that its product with any exponent is exact.
LN2_HIGH = 355 / 512
LN2_LOW = -2.1219444005469058e-4
SQRT2 = math.sqrt(2)
# For each float width: the number of series terms that reach its precision, and the power below which the result is 0.
# Squares of smaller results would be subnormal, which is slow on many processors.
TERMS_AND_CUTOFF = {32: (8, -43.0), 64: (14, -350.0)}
# log(x) is 2 * atanh(s), where s = (x - 1) / (x + 1). This is the series of that over s, in powers of s squared.
LOG_SERIES = tuple(2 / power for power in range(21, 0, -2))
FRACTION_BITS, EXPONENT_BIAS = 52, 1023  # of float64


@intrinsic
def compute_negative_exp(typing_context: Any, power: Any) -> Any:
    """Return exp(`power`) for `power` <= 0, in the precision of `power` and to about 1 ulp. NaN gives 0."""
    term_count, cutoff = TERMS_AND_CUTOFF[power.bitwidth]
    float_info = np.finfo(power.name)

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        float_type, int_type = args[0].type, ir.IntType(power.bitwidth)

        def call_llvm(name: str, *values: Any) -> Any:
            function_type = ir.FunctionType(float_type, [float_type] * len(values))
            return builder.call(builder.module.declare_intrinsic(f"llvm.{name}", [float_type], function_type), values)

        # power = binary_exponent * ln 2 + remainder, where the remainder is small enough for a short Taylor series.
        is_above_cutoff = builder.fcmp_ordered(">", args[0], float_type(cutoff))
        x = builder.select(is_above_cutoff, args[0], float_type(cutoff))
        binary_exponent = call_llvm("rint", builder.fmul(x, float_type(1 / math.log(2))))
        remainder = call_llvm(
            "fmuladd",
            binary_exponent,
            float_type(-LN2_LOW),
            call_llvm("fmuladd", binary_exponent, float_type(-LN2_HIGH), x),
        )
        series = float_type(1 / math.factorial(term_count - 1))
        for term in reversed(range(term_count - 1)):
            series = call_llvm("fmuladd", series, remainder, float_type(1 / math.factorial(term)))
        exponent = builder.sext(builder.fptosi(binary_exponent, ir.IntType(32)), int_type)
        bits = builder.add(builder.bitcast(series, int_type), builder.shl(exponent, int_type(float_info.nmant)))
        return builder.select(is_above_cutoff, builder.bitcast(bits, float_type), float_type(0))

    return power(power), generate_code


@intrinsic
def _split_float(typing_context: Any, value: Any) -> Any:
    """Split a positive float64 into a fraction in [1, 2) and a binary exponent."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        int_type = ir.IntType(64)
        bits = builder.bitcast(args[0], int_type)
        exponent = builder.sub(builder.lshr(bits, int_type(FRACTION_BITS)), int_type(EXPONENT_BIAS))
        fraction = builder.bitcast(builder.sub(bits, builder.shl(exponent, int_type(FRACTION_BITS))), args[0].type)
        power = builder.sitofp(builder.trunc(exponent, ir.IntType(32)), args[0].type)
        return context.make_tuple(builder, signature.return_type, [fraction, power])

    return types.UniTuple(types.float64, 2)(types.float64), generate_code


@register_jitable
def compute_log(value: float, value_minus_one: float) -> float:
    """Return log(`value`) for a positive float64. `value_minus_one` is unrounded, for precision near 1."""
    fraction, power = _split_float(value)
    should_halve = fraction > SQRT2
    fraction, power = fraction / 2 if should_halve else fraction, power + 1 if should_halve else power
    ratio = (value_minus_one if power == 0 else fraction - 1) / (fraction + 1)
    square, series = ratio * ratio, 0.0
    for coefficient in LOG_SERIES:
        series = series * square + coefficient
    return ratio * series + power * math.log(2)  # type: ignore[no-any-return]
