"""In float64. The polynomials go from the lowest power, and are Taylor series unless they are listed."""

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

_EXP = [1 / math.factorial(n) for n in range(2, 14)]  # (e^r - 1 - r) / r^2 for |r| <= ln(2) / 2
_LOG = [2 / n for n in range(3, 23, 2)]  # (log((1 + s) / (1 - s)) - 2 s) / s^3 in s^2, for |s| < 0.18
# (sin(r) - r) / r^3 and cos(r), in r^2, for |r| <= pi / 4
_SIN = [(-1) ** n / math.factorial(2 * n + 1) for n in range(1, 9)]
_COS = [(-1) ** n / math.factorial(2 * n) for n in range(9)]
# A Chebyshev fit of erf(x) / x - 1 in x^2, for |x| <= 1
_ERF = (
    *(0.12837916709551256, -0.37612638903183543, 0.11283791670945006, -0.02686617064323777),
    *(0.0052239776071164225, -0.0008548325975389692, 0.00012055294904839707, -1.492473690741966e-05),
    *(1.6447424703317362e-06, -1.6208483801871705e-07, 1.3720064546777686e-08, -7.795898827002142e-10),
)
# And one of (1 + 2 x) e^(x^2) erfc(x) in (x - 4) / (x + 4), for 0 <= x <= 28
_ERFC = (
    *(1.2329951186255526, -0.1396211168405629, 0.01537965210262074, 0.06809705425473732, -0.10103906603635213),
    *(0.09373283499679412, -0.06633036581152939, 0.03716751556249286, -0.016197734059115006, 0.005031969755895426),
    *(-0.00075777334141333, -0.00019925550755614952, 0.000150622243948303, -2.4403169244974074e-05),
    *(-1.1224789135154701e-05, 5.7178872846321855e-06, 3.0135049944875397e-07, -8.351619688696847e-07),
    *(6.270727157198311e-08, 1.1534943745754157e-07, -7.71541861441783e-09, -1.3670989863347383e-08),
    -1.8206098680308682e-09,
)

# Each term is what those before it leave out.
_LN2 = (math.log(2), 2.3190468138462996e-17)
_HALF_PI = (math.pi / 2, 6.123233995736766e-17, -1.4973849048591698e-33)
_ROUNDER = 1.5 * 2**52  # adding it rounds to an integer, which lands in the low bits
_ROOT_OF_HALF = 0x3FE6A09E667F3BCD


def _power_of_two(n: Expr) -> Expr:
    """Of the nearest integer."""
    return (((n + _ROUNDER).bits_as(torch.int64) + 1023) << 52).bits_as(torch.float64)


def _split_exponent(x: Expr) -> tuple[Expr, Expr]:
    """(n, p) with e^x = 2^n * (1 + p)."""
    n = apply("rint", x * (1 / math.log(2)))
    r = fma(n, -_LN2[1], fma(n, -_LN2[0], x))
    return n, fma(polynomial(r, _EXP), r * r, r)


def exp(x: Expr) -> Expr:
    n, p = _split_exponent(minimum(maximum(x, -746.0), 710.0))
    half = apply("floor", n * 0.5)  # two factors reach both the subnormals and infinity
    return (p + 1.0) * _power_of_two(half) * _power_of_two(n - half)


def expm1_of_moderate(x: Expr) -> Expr:
    n, p = _split_exponent(x)
    return fma(p, _power_of_two(n), _power_of_two(n) - 1.0)


def log(x: Expr) -> Expr:
    subnormal = x < 2.0**-1022
    bits = where(subnormal, x * 2.0**52, x).bits_as(torch.int64)
    exponent = ((bits - _ROOT_OF_HALF) >> 32).to(torch.int32) >> 20
    f = (bits - (exponent.to(torch.int64) << 52)).bits_as(torch.float64) - 1.0
    n, s = exponent.to(torch.float64) - where(subnormal, 52.0, 0.0), f / (f + 2.0)
    small_terms = fma(s, fma(polynomial(s * s, _LOG), s * s, -f), n * _LN2[1])
    finite = fma(n, _LN2[0], small_terms + f)
    return where(x > 0.0, where(x < math.inf, finite, x), where(x.eq(0.0), -math.inf, math.nan))


def _erf_near_zero(x: Expr) -> Expr:
    return fma(polynomial(x * x, _ERF), x, x)


def _erfc_of_size(x: Expr) -> Expr:
    x = minimum(abs(x), 28.0)
    scaled = polynomial((x - 4.0) / (x + 4.0), _ERFC) / fma(x, 2.0, 1.0)
    return fma(scaled, fma(-x, x, x * x), scaled) * exp(-(x * x))  # the first factor mends the rounding of the square


def _erf(x: Expr) -> Expr:
    return where(abs(x) > 1.0, apply("copysign", 1.0 - _erfc_of_size(x), x), _erf_near_zero(x))


def erfc(x: Expr) -> Expr:
    return where(abs(x) < 0.5, 1.0 - _erf_near_zero(x), where(x < 0.0, 2.0 - _erfc_of_size(x), _erfc_of_size(x)))


def _sigmoid(x: Expr) -> Expr:
    return 1.0 / (exp(-x) + 1.0)


def _tanh(x: Expr) -> Expr:
    grown = expm1_of_moderate(minimum(abs(x), 20.0) * 2.0)
    return apply("copysign", grown / (grown + 2.0), x)


def sine(x: Expr, quarter_turns: int) -> Expr:
    shifted = fma(x, 2 / math.pi, _ROUNDER)
    r, quadrant = x, shifted.bits_as(torch.int64) + quarter_turns
    for term in _HALF_PI:
        r = fma(shifted - _ROUNDER, -term, r)
    value = where((quadrant & 1).eq(0), fma(polynomial(r * r, _SIN) * (r * r), r, r), polynomial(r * r, _COS))
    signed = where((quadrant & 2).eq(0), value, -value)
    exact = library_call("cos" if quarter_turns else "sin", x)
    return rarely(abs(x) > 1e9, exact, signed if quarter_turns else where(x.eq(0.0), x, signed))


FUNCTIONS: dict[str, Callable[..., Expr]] = {
    "attention_weight": exp,
    "bell": lambda x: exp(x * x * -0.5),
    "cos": lambda x: sine(x, 1),
    "erf": _erf,
    "erfc": erfc,
    "exp": exp,
    "exp_of_nonpositive": exp,
    "expm1_of_moderate": expm1_of_moderate,
    "log": log,
    "normal_cdf": lambda x: erfc(x * -math.sqrt(0.5)) * 0.5,
    "sigmoid": _sigmoid,
    "sigmoid_slope": lambda x: _sigmoid(x) * (1.0 - _sigmoid(x)),
    "sin": lambda x: sine(x, 0),
    "tanh": _tanh,
}
