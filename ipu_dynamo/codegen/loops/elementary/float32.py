"""In float32. The polynomials are weighted minimax fits on the stated ranges, lowest power first."""

import math
from collections.abc import Callable

import torch

from ipu_dynamo.codegen.loops.expressions import (
    Expr,
    apply,
    fma,
    library_call,
    maximum,
    minimum,
    polynomial,
    rarely,
    where,
)

# (e^r - 1 - r) / r^2 for |r| <= ln(2) / 2
_EXP = (0.499999981, 0.166665432, 0.0416672018, 0.00836658048, 0.00138825076)
# 2^r for |r| <= 1/2
_EXP2 = (1.0, 0.693147203, 0.240226479, 0.0555033247, 0.00961843737, 0.00133988749, 0.000153533606)
_SHORT_EXP2 = (1.0, 0.693146978, 0.24022242, 0.0555073376, 0.00967151657, 0.00132647369)
# (log(1 + f) - f + f^2 / 2) / f^3 for 1 + f within a factor of sqrt(2) of 1
_LOG = (0.333333317, -0.250008211, 0.200012267, -0.166233565, 0.142017625, -0.131601951, 0.127615504, -0.0763442991)
# erf(x) / x - 1 in x^2, for |x| <= 1
_ERF = (0.128379166, -0.376126258, 0.112835851, -0.0268538119, 0.00518832756, -0.000801019252, 7.8538577e-05)
# log2(erfc(x)) for 1 <= x <= 4
_ERFC = (-0.000510294117, -1.62597513, -0.920764912, -0.148651597, 0.031458472, -0.00424096904, 0.000267727978)
# (sin(r) / r - 1) / r^2 and cos(r), in r^2, for |r| <= pi / 4
_SIN = (-0.166666542, 0.00833213149, -0.000195108381)
_COS = (1.0, -0.499999997, 0.0416666207, -0.0013886678, 2.43822505e-05)

_LN2_HIGH = 0.693145751953125  # short enough that its multiples are exact
_LOG10_2_HIGH = 0.301025390625
_LN2_LOW = math.log(2) - _LN2_HIGH
_HALF_PI_LOW = 6.123233995736766e-17  # what float64's pi / 2 leaves out
_ROUNDER = 1.5 * 2**23  # adding it rounds to an integer, which lands in the low bits


def _power_of_two(exponent: Expr) -> Expr:
    return ((exponent + 127) << 23).bits_as(torch.float32)


def _split_exponent(x: Expr) -> tuple[Expr, Expr]:
    """(n, p) with e^x = 2^n * (1 + p). Only the low nine bits of n are meaningful."""
    shifted = fma(x, 1 / math.log(2), _ROUNDER)
    n = shifted - _ROUNDER
    r = fma(n, -_LN2_LOW, fma(n, -_LN2_HIGH, x))
    return shifted.bits_as(torch.int32), fma(polynomial(r, _EXP), r * r, r)


def _exp(x: Expr) -> Expr:
    n, p = _split_exponent(minimum(maximum(x, -104.0), 89.0))
    n = (n << 23) >> 23
    # Two factors reach both the subnormals and infinity.
    return (p + 1.0) * _power_of_two(n >> 1) * _power_of_two(n - (n >> 1))


def _exp_of_nonpositive(x: Expr) -> Expr:
    """For softmax. Results under 2^-126 become zero, which spares the matmul that follows slow subnormals."""
    n, p = _split_exponent(maximum(x, -88.0))
    scale = _power_of_two(n)
    return fma(p, scale, scale)


def _attention_weight(x: Expr) -> Expr:
    """`e^x` for x < 88, in fewer steps. It errs by two ulp, and by a third of what x's own rounding is worth."""
    x = maximum(x, -88.0)
    shifted = fma(x, 1 / math.log(2), _ROUNDER + 127)
    fraction = fma(x, 1 / math.log(2), (_ROUNDER + 127) - shifted)
    return polynomial(fraction, _SHORT_EXP2) * (shifted.bits_as(torch.int32) << 23).bits_as(torch.float32)


def _exp2_of_moderate(x: Expr) -> Expr:
    shifted = x + _ROUNDER
    return polynomial(x - (shifted - _ROUNDER), _EXP2) * _power_of_two(shifted.bits_as(torch.int32))


def _expm1_of_moderate(x: Expr) -> Expr:
    n, p = _split_exponent(x)
    scale = _power_of_two(n)
    return fma(p, scale, scale - 1.0)


def _exp2(x: Expr) -> Expr:
    x = minimum(maximum(x, -151.0), 129.0)
    shifted = x + _ROUNDER
    n = (shifted.bits_as(torch.int32) << 23) >> 23
    return polynomial(x - (shifted - _ROUNDER), _EXP2) * _power_of_two(n >> 1) * _power_of_two(n - (n >> 1))


def _split_logarithm(x: Expr) -> tuple[Expr, Expr, Expr]:
    """(n, f, c) with log(x) = n * log(2) + f + c * f^2."""
    subnormal = x < 2.0**-126
    bits = where(subnormal, x * 2.0**23, x).bits_as(torch.int32)
    exponent = (bits - 0x3F3504F3) >> 23  # the bits of sqrt(1/2)
    f = (bits - (exponent << 23)).bits_as(torch.float32) - 1.0
    return exponent.to(torch.float32) - where(subnormal, 23.0, 0.0), f, fma(polynomial(f, _LOG), f, -0.5)


def _with_limits(x: Expr, logarithm: Expr) -> Expr:
    return where(x > 0.0, where(x < math.inf, logarithm, x), where(x.eq(0.0), -math.inf, math.nan))


def _log(x: Expr) -> Expr:
    n, f, curve = _split_logarithm(x)
    return _with_limits(x, fma(n, _LN2_HIGH, fma(curve, f * f, n * _LN2_LOW) + f))


def _log2(x: Expr) -> Expr:
    n, f, curve = _split_logarithm(x)
    return _with_limits(x, fma(fma(curve, f * f, f), 1 / math.log(2), n))


def _log10(x: Expr) -> Expr:
    n, f, curve = _split_logarithm(x)
    small_terms = fma(fma(curve, f * f, f), 1 / math.log(10), n * (math.log10(2) - _LOG10_2_HIGH))
    return _with_limits(x, fma(n, _LOG10_2_HIGH, small_terms))


def _erf(x: Expr) -> Expr:
    far = 1.0 - _exp2_of_moderate(polynomial(minimum(abs(x), 4.0), _ERFC))
    return where(abs(x) > 1.0, apply("copysign", far, x), fma(polynomial(x * x, _ERF), x, x))


def _sine(x: Expr, quarter_turns: int) -> Expr:
    wide = x.to(torch.float64)
    n = apply("rint", wide * (2 / math.pi))
    r = fma(n, -_HALF_PI_LOW, fma(n, -math.pi / 2, wide)).to(torch.float32)
    quadrant = n.to(torch.int32) + quarter_turns
    value = where((quadrant & 1).eq(0), fma(polynomial(r * r, _SIN) * (r * r), r, r), polynomial(r * r, _COS))
    signed = where((quadrant & 2).eq(0), value, -value)
    exact = library_call("cos" if quarter_turns else "sin", wide).to(torch.float32)
    return rarely(abs(x) > 1e9, exact, signed if quarter_turns else where(x.eq(0.0), x, signed))


FUNCTIONS: dict[str, Callable[..., Expr]] = {
    "cos": lambda x: _sine(x, 1),
    "erf": _erf,
    "exp": _exp,
    "attention_weight": _attention_weight,
    "exp2": _exp2,
    "exp_of_nonpositive": _exp_of_nonpositive,
    "expm1_of_moderate": _expm1_of_moderate,
    "log": _log,
    "log10": _log10,
    "log2": _log2,
    "sin": lambda x: _sine(x, 0),
}
