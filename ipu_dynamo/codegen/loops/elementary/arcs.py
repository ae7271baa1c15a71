"""Inverse sines, cosines and hyperbolic tangents, in float32."""

import math
from collections.abc import Callable

from ipu_dynamo.codegen.loops.expressions import Expr, apply, fma, function, polynomial, sqrt, where

# A minimax fit of (asin(s) / s - 1) / s^2 in s^2, for |s| <= 1/2, lowest power first
_ASIN = (0.166667539, 0.0749524175, 0.0454771016, 0.0241475864, 0.0422185932)


def _small_angle(x: Expr) -> Expr:
    """`asin(|x|)` up to a half, and beyond that `acos(|x|) / 2`."""
    is_steep = abs(x) > 0.5
    square = where(is_steep, fma(abs(x), -0.5, 0.5), x * x)
    sine = where(is_steep, sqrt(square), abs(x))
    return fma(polynomial(square, _ASIN) * square, sine, sine)


def _asin(x: Expr) -> Expr:
    angle = _small_angle(x)
    return apply("copysign", where(abs(x) > 0.5, fma(angle, -2.0, math.pi / 2), angle), x)


def _acos(x: Expr) -> Expr:
    angle = apply("copysign", _small_angle(x), x)
    return where(abs(x) > 0.5, fma(angle, 2.0, where(x < 0.0, math.pi, 0.0)), math.pi / 2 - angle)


def _atanh(x: Expr) -> Expr:
    return apply("copysign", function("log1p", 2.0 * (abs(x) / (1.0 - abs(x)))) * 0.5, x)


FUNCTIONS: dict[str, Callable[..., Expr]] = {"acos": _acos, "asin": _asin, "atanh": _atanh}
