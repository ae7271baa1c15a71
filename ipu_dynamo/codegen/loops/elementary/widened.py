"""The float32 functions that are worked out in float64.

They round once, so a result that float32 can hold, such as 10 ** 3, is exact.
"""

import math
from collections.abc import Callable

import torch

from ipu_dynamo.codegen.loops.elementary import fitted
from ipu_dynamo.codegen.loops.elementary.float64 import exp, expm1_of_moderate, log
from ipu_dynamo.codegen.loops.expressions import (
    Expr,
    apply,
    constant,
    fma,
    function,
    library_call,
    maximum,
    minimum,
    polynomial,
    rarely,
    sqrt,
    where,
)

_ATAN = [(-1) ** n / (2 * n + 1) for n in range(12)]  # atan(t) / t, in t^2, for |t| <= tan(pi / 8)
_LARGEST_QUOTIENT = 2.0**28  # below it, float64 cannot round a quotient of float32 values to a whole number


def _is_whole(x: Expr) -> Expr:
    return apply("trunc", x).eq(x)


def _power(x: Expr, y: Expr) -> Expr:
    size = exp(where(y.eq(0.0) | abs(x).eq(1.0), 0.0, y * log(abs(x))))
    signed = where(_is_whole(y) & ~_is_whole(y * 0.5), apply("copysign", size, x), size)
    return where((x < 0.0) & (x > -math.inf) & ~_is_whole(y), math.nan, signed)


def _atan2(y: Expr, x: Expr) -> Expr:
    short, long = minimum(abs(x), abs(y)), maximum(abs(x), abs(y))
    is_steep = short > long * math.tan(math.pi / 8)
    t = where(is_steep, short - long, short) / where(is_steep, short + long, long)
    angle = polynomial(t * t, _ATAN) * t
    angle = where(is_steep, angle + math.pi / 4, angle)
    angle = where(long.eq(0.0), 0.0, where(short.eq(math.inf), math.pi / 4, angle))
    angle = where(abs(y) > abs(x), math.pi / 2 - angle, angle)
    return apply("copysign", where(x.bits_as(torch.int64) < 0, math.pi - angle, angle), y)


def _sinh(x: Expr) -> Expr:
    grown = expm1_of_moderate(minimum(abs(x), 100.0))
    return apply("copysign", (grown + grown / (grown + 1.0)) * 0.5, x)


def _asinh(x: Expr) -> Expr:
    size = function("log1p", abs(x) + x * x / (1.0 + sqrt(1.0 + x * x)))
    return where(abs(x).eq(math.inf), x, apply("copysign", size, x))


def _remainder(x: Expr, y: Expr) -> Expr:
    rest = apply("copysign", fma(-apply("trunc", x / y), y, x), x)
    return rarely((abs(x / y) >= _LARGEST_QUOTIENT) | abs(y).eq(math.inf), library_call("fmod", x, y), rest)


def _in_float64(wide: Callable[..., Expr]) -> Callable[..., Expr]:
    return lambda *operands: wide(*(x.to(torch.float64) for x in operands)).to(torch.float32)


_WIDE: dict[str, Callable[..., Expr]] = {
    "acosh": lambda x: where(x < 1.0, math.nan, log(x + sqrt(x * x - 1.0))),
    "asinh": _asinh,
    "atan": lambda x: _atan2(x, constant(1, x.dtype)),
    "atan2": _atan2,
    "cosh": lambda x: (exp(x) + 1.0 / exp(x)) * 0.5,
    "fmod": _remainder,
    "hypot": lambda x, y: where(abs(x).eq(math.inf) | abs(y).eq(math.inf), math.inf, sqrt(x * x + y * y)),
    "pow": _power,
    "sinh": _sinh,
}
FUNCTIONS = {name: _in_float64(wide) for name, wide in (_WIDE | fitted.FUNCTIONS).items()}
# For float64 formulas whose result is rounded to float32.
FOR_FLOAT32 = {"pow_for_float32": _power, "erfinv_for_float32": fitted.FUNCTIONS["erfinv"]}
