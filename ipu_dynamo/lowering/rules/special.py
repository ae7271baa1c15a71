"""Special functions: the gamma family and inverse error functions. They compute in float64."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from ipu_dynamo.codegen.loops.expressions import (
    Expr,
    apply,
    as_expr,
    compute_type,
    constant,
    fma,
    function,
    minimum,
    polynomial,
    rarely,
    sqrt,
    where,
)
from ipu_dynamo.lowering.kernels.iteration import iterate
from ipu_dynamo.lowering.registry import elementwise, expected, lowers
from ipu_dynamo.lowering.tensors.lazy import Lazy, full, pointwise

aten = torch.ops.aten

_EPSILON, _FLOAT32_EPSILON = 2.0**-54, 2.0**-32  # of a term that no longer matters
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510, 43867 / 798, -174611 / 330)
# From here on, series in the Bernoulli numbers reach float64's precision.
_ASYMPTOTIC_FROM = 10
_HUGE = 1e30  # its reciprocal is negligible, and its tenth power is finite
# Above this power, eager's zeta gives NaN: it multiplies zero by 23 such factors, whose product overflows.
_OVERFLOWING_POWER = 2 ** (1024 / 23)


def _wide(x: Any) -> Lazy:
    shape, dtype = expected()
    return (x.expand(shape) if isinstance(x, Lazy) else full(shape, x, dtype)).to(dtype).to(torch.float64)


def _scalar(*ops: Any) -> Callable[[Callable[[Expr], Expr]], Callable[[Expr], Expr]]:
    def register(rule: Callable[[Expr], Expr]) -> Callable[[Expr], Expr]:
        elementwise(*ops)(lambda x: rule(x.to(torch.float64)))
        return rule

    return register


def _is_pole(x: Expr) -> Expr:
    return (x <= 0) & x.eq(apply("floor", x))


@_scalar(aten.digamma)
def digamma(x: Expr) -> Expr:
    """Reflect a negative argument, then step up to where the asymptotic series holds."""
    positive = where(x < 0, 1 - x, x)
    far, series = positive + _ASYMPTOTIC_FROM, as_expr(0, x.dtype)
    for order, number in reversed(list(enumerate(_BERNOULLI, 1))):
        series = (series + number / (2 * order)) * (1 / (far * far))
    value = function("log", far) - 0.5 / far - series - _reciprocals(minimum(positive, _HUGE))
    angle = (x - apply("rint", x)) * math.pi
    reflected = where(_is_pole(x), math.nan, value - math.pi * function("cos", angle) / function("sin", angle))
    return rarely(x <= 0, where(x.eq(0), -1 / x, reflected), value)


def _reciprocals(x: Expr) -> Expr:
    """`1 / x + 1 / (x + 1) + ...`, as one fraction, since a division costs as much as ten products."""
    numerator, denominator = as_expr(1, x.dtype), x
    for step in range(1, _ASYMPTOTIC_FROM):
        numerator, denominator = fma(numerator, x + step, denominator), denominator * (x + step)
    return numerator / denominator


def _zeta(s: Lazy, q: Lazy) -> Lazy:
    """Hurwitz's zeta function: the first terms one by one, and the rest by the Euler-Maclaurin formula."""

    is_exact = expected().dtype == torch.float64
    power = functools.partial(function, "pow" if is_exact else "pow_for_float32")

    def is_near(base: Expr, s: Expr) -> Expr:
        """Short of the asymptotic range, which begins half as far out for float32's precision."""
        return base < (s + _ASYMPTOTIC_FROM) * (1.0 if is_exact else 0.5)

    def add_term(total: Expr, base: Expr, s: Expr, q: Expr) -> tuple[Expr, list[Expr]]:
        term = power(base, -s)
        matters = (base < 0) | (term > abs(total) * (_EPSILON if is_exact else _FLOAT32_EPSILON))
        return is_near(base, s) & (s > 1) & ~_is_pole(q) & matters & term.eq(term), [
            total + term,
            base + 1,
        ]

    def finish(total: Expr, base: Expr, s: Expr, q: Expr) -> Expr:
        tail, factor = base / (s - 1) + 0.5, s / base
        for order, number in enumerate(_BERNOULLI, 1):
            tail = fma(factor, number / math.factorial(2 * order), tail)
            factor = factor * (s + (2 * order - 1)) * (s + 2 * order) * (1 / (base * base))
        # Short of the asymptotic range, the sum stopped because the rest is too small to matter.
        value = total + power(base, -s) * where(is_near(base, s), 1.0, tail)
        return where(
            (s < 1) | ((s > _OVERFLOWING_POWER) & (q > 1)), math.nan, where(s.eq(1) | _is_pole(q), math.inf, value)
        )

    sums = iterate(add_term, [full(s.shape, 0, s.dtype), q], [s, q], results=2, by_vector=not is_exact)
    return pointwise(finish, *sums, s, q)


lowers(aten.special_zeta)(lambda s, q: _zeta(_wide(s), _wide(q)))


@lowers(aten.polygamma)
def polygamma(order: int, x: Lazy) -> Lazy:
    x = _wide(x)
    if order == 0:
        return x.map(digamma)
    if order > 1:
        return _zeta(_wide(order + 1), x) * (function("tgamma", constant(order + 1, x.dtype)) * (-1) ** (order + 1))

    angle_type = compute_type(expected().dtype)  # how eager rounds the angle decides the value near a pole

    def reflect(x: Expr, value: Expr) -> Expr:
        sine = function("sin", (x.to(angle_type) * math.pi).to(x.dtype))
        return where(x < 0.5, math.pi**2 / (sine * sine) - value, where(x.eq(math.inf), 0.0, value))

    return x.map(lambda x: reflect(x, _trigamma(where(x < 0.5, 1 - x, x))))


def _trigamma(x: Expr) -> Expr:
    """Of a positive number: step up to where the asymptotic series holds."""
    inverse = 1 / (x + _ASYMPTOTIC_FROM)
    value = fma(fma(polynomial(inverse * inverse, _BERNOULLI), inverse, 0.5), inverse * inverse, inverse)
    for step in reversed(range(_ASYMPTOTIC_FROM)):
        value = value + 1 / ((x + step) * (x + step))
    return value


# The constant in Winitzki's approximation to the inverse error function, which is good to 0.2%.
_WINITZKI = 0.147
_NEWTON_STEPS = 3
_FITTED_TAIL = 2.0**-25  # the fit for float32 reaches as close to 1 as a float32 can be


def _inverse_erf(y: Expr, rest: Expr) -> Expr:
    """For `y` in [0, 1]. `rest` is `1 - y`, which the caller may know more exactly."""
    central, log_rest = y < 0.5, function("log", rest)
    logarithm = log_rest + function("log1p", y)
    middle = logarithm * 0.5 + 2 / (math.pi * _WINITZKI)
    x = where(y < 1e-3, y, sqrt(sqrt(middle * middle - logarithm / _WINITZKI) - middle))
    for _ in range(_NEWTON_STEPS):
        # In the tail, the steps are on the logarithm of erfc, which is nearly a parabola.
        tail = function("erfc", x)
        error = where(central, y - function("erf", x), (function("log", tail) - log_rest) * tail)
        x = x + error / (function("exp", -x * x) * (2 / math.sqrt(math.pi)))
    return where(rest.eq(0), math.inf, x)


@elementwise(aten.erfinv)
def inverse_erf(y: Expr) -> Expr:
    if y.dtype == torch.float32:
        return function("erfinv", y)
    return apply("copysign", _inverse_erf(abs(y), 1 - abs(y)), y)


@elementwise(aten.special_ndtri)
def normal_quantile(probability: Expr) -> Expr:
    p = probability.to(torch.float64)
    tail = where(p < 0.5, p, 1 - p)
    value = apply("copysign", _inverse_erf(abs(p + p - 1), tail * 2), p - 0.5)
    if probability.dtype == torch.float32:
        value = rarely(tail < _FITTED_TAIL, value, function("erfinv_for_float32", p + p - 1))
    return value * math.sqrt(2)


@_scalar(aten.special_erfcx)
def scaled_erfc(x: Expr) -> Expr:
    series = as_expr(1, x.dtype)
    for odd in range(15, 0, -2):
        series = 1 - series * (odd / 2) / (x * x)
    return where(x > 20, series / (x * math.sqrt(math.pi)), function("exp", x * x) * function("erfc", x))


_scalar(aten.special_spherical_bessel_j0)(
    lambda x: where(x.eq(0), 1.0, where(abs(x).eq(math.inf), 0.0, function("sin", x) / x))
)
