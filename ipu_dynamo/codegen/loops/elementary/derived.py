"""The functions that follow from others in the same way in float32 and float64."""

import math
from collections.abc import Callable

from ipu_dynamo.codegen.loops.expressions import Expr, function, where

_MODERATE = 40.0  # beyond it, e^x - 1 is e^x or -1


def _expm1(x: Expr) -> Expr:
    return where(x.eq(0.0), x, where(abs(x) < _MODERATE, function("expm1_of_moderate", x), function("exp", x) - 1.0))


def _log1p(x: Expr) -> Expr:
    # The ratio makes up for the rounding of 1 + x.
    rounded = x + 1.0
    return where(rounded.eq(1.0) | x.eq(math.inf), x, function("log", rounded) * (x / (rounded - 1.0)))


FUNCTIONS: dict[str, Callable[..., Expr]] = {"expm1": _expm1, "log1p": _log1p}
