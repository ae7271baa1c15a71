"""Vector float32 functions that are worked out in float64, by Taylor series.

They round once, so a result that float32 can hold, such as 10 ** 3, is exact.
"""

import math
from collections.abc import Callable

import torch

from ipu_dynamo.lowering.loops.expressions import Expr, apply, constant, maximum, minimum, polynomial, sqrt, where

_EXP2 = [math.log(2) ** n / math.factorial(n) for n in range(11)]  # for |r| <= 1/2
_LOG2 = [2 / math.log(2) / (2 * n + 1) for n in range(8)]  # log2((1 + s) / (1 - s)) / s, in s^2, for |s| < 0.18
_ATAN = [(-1) ** n / (2 * n + 1) for n in range(12)]  # atan(t) / t, in t^2, for |t| <= tan(pi / 8)
_ROUNDER = 1.5 * 2**52  # adding it rounds to an integer, which lands in the low bits
_ROOT_OF_HALF = 0x3FE6A09E667F3BCD


def _exp2(x: Expr) -> Expr:
    x = minimum(maximum(x, -200.0), 200.0)
    shifted = x + _ROUNDER
    scale = ((shifted.bits_as(torch.int64) + 1023) << 52).bits_as(torch.float64)
    return polynomial(x - (shifted - _ROUNDER), _EXP2) * scale


def _log2(x: Expr) -> Expr:
    bits = x.bits_as(torch.int64)
    exponent = ((bits - _ROOT_OF_HALF) >> 32).to(torch.int32) >> 20
    mantissa = (bits - (exponent.to(torch.int64) << 52)).bits_as(torch.float64)
    s = (mantissa - 1.0) / (mantissa + 1.0)
    finite = polynomial(s * s, _LOG2) * s + exponent.to(torch.float64)
    return where(x > 0.0, where(x < math.inf, finite, x), where(x.eq(0.0), -math.inf, math.nan))


def _is_whole(x: Expr) -> Expr:
    return apply("trunc", x).eq(x)


def _power(x: Expr, y: Expr) -> Expr:
    size = _exp2(where(y.eq(0.0) | abs(x).eq(1.0), 0.0, y * _log2(abs(x))))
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


def _other_side(x: Expr) -> Expr:
    return sqrt((1.0 - x) * (1.0 + x))


def _in_float64(function: Callable[..., Expr]) -> Callable[..., Expr]:
    return lambda *operands: function(*(x.to(torch.float64) for x in operands)).to(torch.float32)


_FUNCTIONS: dict[str, Callable[..., Expr]] = {
    "acos": lambda x: _atan2(_other_side(x), x),
    "asin": lambda x: _atan2(x, _other_side(x)),
    "atan": lambda x: _atan2(x, constant(1, x.dtype)),
    "atan2": _atan2,
    "exp2": _exp2,
    "log10": lambda x: _log2(x) * math.log10(2),
    "log2": _log2,
    "pow": _power,
}
FLOAT32 = {name: _in_float64(function) for name, function in _FUNCTIONS.items()}
