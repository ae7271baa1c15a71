"""The gates of activation functions in float32, which run on every element of a model's widest tensors.

Each ends in a division, so its exponential can be a ratio as well: `e^r = (c + r) / (c - r)` for `c = r coth(r / 2)`,
and three terms of `c` are enough. That is half as long a chain of operations as a polynomial, and these functions wait
on their chains more than they fill the multipliers. A slope is built of the same nodes as its function, so a kernel
that needs both computes them once.
"""

import math
from collections.abc import Callable

import torch

from ipu_dynamo.codegen.loops.expressions import Expr, fma, maximum, minimum, polynomial, where

# Minimax fits of `c` in r^2, lowest power first, for the r that remain when whole powers of two are taken out.
_FOR_E_TO_R = (2.0, 0.166666175, -0.00276596442)
_FOR_E_TO_2R = (1.0, 0.333332511, -0.0221338224)
_FOR_2_TO_R = (2 / math.log(2), 0.115524188, -0.000921128308)
# The numerator and denominator of e^(x^2 / 2) P(Z > x). Up to `_NORMAL_END`, the probability errs by under 2e-8.
_SCALED_TAIL = (0.5, 0.188672317, 0.0359248932), (1.0, 1.17523081, 0.509524146, 0.0850085959, 0.000333060628)
_NORMAL_END = 8.0  # what lies beyond is zero, which spares the matmul that follows slow subnormals

_LN2_HIGH = 0.693145751953125  # short enough that its multiples are exact
_LN2_LOW = math.log(2) - _LN2_HIGH
_ROUNDER = 1.5 * 2**23 + 127  # adding it rounds to an integer, which lands in the low bits with an exponent's bias
# At one end the power of two is zero. At the other it is the largest, and the denominator overflows.
_SIGMOID_END = 88.2
_TANH_END = 9.1  # where it rounds to one


def _whole_powers(x: Expr, factor: float) -> tuple[Expr, Expr]:
    """(n, 2^n) for the integer nearest to `x * factor`, from -127, whose power is zero, to 127."""
    shifted = fma(x, factor, _ROUNDER)
    return shifted - _ROUNDER, (shifted.bits_as(torch.int32) << 23).bits_as(torch.float32)


def _clamped(x: Expr, end: float) -> Expr:
    return minimum(maximum(x, -end), end)


def _sigmoid_and_complement(x: Expr) -> tuple[Expr, Expr]:
    x = _clamped(x, _SIGMOID_END)
    n, power = _whole_powers(x, -1 / math.log(2))
    r = fma(n, _LN2_LOW, fma(n, _LN2_HIGH, x))  # e^-x = 2^n e^-r
    c = polynomial(r * r, _FOR_E_TO_R)
    total = fma(c - r, power, c + r)
    return (c + r) / total, (c - r) / total * power


def _sigmoid_slope(x: Expr) -> Expr:
    sigmoid, complement = _sigmoid_and_complement(x)
    return sigmoid * complement


def _tanh(x: Expr) -> Expr:
    """Where n is zero, this is `r / c`, which keeps a small x's precision and a zero's sign."""
    x = _clamped(x, _TANH_END)
    n, power = _whole_powers(x, 2 / math.log(2))
    r = fma(n, -math.log(2) / 2, x)
    c = polynomial(r * r, _FOR_E_TO_2R)
    less, more = 1.0 - power, 1.0 + power
    return fma(-less, c, more * r) / fma(-less, r, more * c)


def _normal_tail_and_bell(x: Expr) -> tuple[Expr, Expr]:
    """P(Z > |x|) and e^(-x^2 / 2)."""
    factor = -0.5 / math.log(2)
    n, power = _whole_powers(x * x, factor)
    r = fma(x * x, factor, -n)
    c = polynomial(r * r, _FOR_2_TO_R)
    above, below = (polynomial(abs(x), coefficients) for coefficients in _SCALED_TAIL)
    tail, bell = (c + r) * above / ((c - r) * below), (c + r) / (c - r)
    is_far = abs(x) > _NORMAL_END
    return where(is_far, 0.0, tail * power), where(is_far, 0.0, bell * power)


def _normal_cdf(x: Expr) -> Expr:
    """Accurate in absolute terms, as `(1 + erf(x / sqrt(2))) / 2` is."""
    tail, _ = _normal_tail_and_bell(x)
    return where(x.bits_as(torch.int32) < 0, tail, 1.0 - tail)


FUNCTIONS: dict[str, Callable[..., Expr]] = {
    "bell": lambda x: _normal_tail_and_bell(x)[1],
    "normal_cdf": _normal_cdf,
    "sigmoid": lambda x: _sigmoid_and_complement(x)[0],
    "sigmoid_slope": _sigmoid_slope,
    "tanh": _tanh,
}
