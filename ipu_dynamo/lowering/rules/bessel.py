"""Bessel functions of orders 0 and 1, in float64: a power series near zero, and Hankel's asymptotic one far from it."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import torch

from ipu_dynamo.codegen.loops.expressions import Expr, apply, fma, function, polynomial, sqrt, where
from ipu_dynamo.lowering.registry import expected, lowers
from ipu_dynamo.lowering.tensors.context import Unsupported
from ipu_dynamo.lowering.tensors.lazy import Lazy

aten = torch.ops.aten

_EULER = 0.5772156649015329


class _Series(NamedTuple):
    """Where one series gives way to the other, and how many terms each needs there."""

    far_from: float
    near_terms: int
    far_terms: int
    decay_type: torch.dtype = torch.float64  # of `exp(-|x|)`


_MODIFIED_FLOAT32, _MODIFIED_FLOAT64 = _Series(10, 18, 12, torch.float32), _Series(25, 42, 20)
# Good to 1e-11, which also keeps float32's digits near a zero.
_OSCILLATING = _Series(12, 26, 22)


def _near(order: int, terms: int) -> list[float]:
    """Of `I(x) / (x / 2)^order`, in `x^2 / 4`. J has the same in `-x^2 / 4`."""
    return [1 / (math.factorial(k) * math.factorial(k + order)) for k in range(terms)]


def _far(order: int, terms: int) -> list[float]:
    """Hankel's coefficients, of powers of `1 / x`."""
    return [math.prod((4 * order - (2 * j - 1) ** 2) / (8 * j) for j in range(1, k + 1)) for k in range(terms)]


def _sum(x: Expr, coefficients: list[float]) -> Expr:
    """Even and odd powers are summed apart, which halves the chain of operations that wait for each other."""
    return fma(polynomial(x * x, coefficients[1::2]), x, polynomial(x * x, coefficients[::2]))


def _modified(order: int, is_scaled: bool, series: _Series, x: Expr) -> Expr:
    """I, times `exp(-|x|)` if it is scaled."""
    size = abs(x)
    is_near, inverse = size < series.far_from, 1.0 / size
    near = _sum(x * x * 0.25, _near(order, series.near_terms)) * (size * 0.5 if order else 1.0)
    far = _sum(-inverse, _far(order, series.far_terms)) * sqrt(inverse * (0.5 / math.pi))
    decay = function("exp_of_nonpositive", -size.to(series.decay_type))
    near, far = (near * decay, far) if is_scaled else (near, far * function("exp", size))
    value = where(is_near, near, far)
    return apply("copysign", value, x) if order else value


def _first_kind_near(order: int, x: Expr) -> Expr:
    return _sum(x * x * -0.25, _near(order, _OSCILLATING.near_terms)) * (x * 0.5 if order else 1.0)


def _second_kind_near(order: int, x: Expr) -> Expr:
    harmonic = [sum(1 / j for j in range(1, k + 1)) for k in range(_OSCILLATING.near_terms + 1)]
    weights = [c * (harmonic[k] + harmonic[k + order]) for k, c in enumerate(_near(order, _OSCILLATING.near_terms))]
    rest = _sum(x * x * -0.25, weights)
    rest = fma(rest, x * 0.25, 1.0 / x) if order else rest * 0.5
    value = fma(function("log", x * 0.5) + _EULER, _first_kind_near(order, x), -rest) * (2 / math.pi)
    return where(x.eq(0.0), -math.inf, value)


def _far_pair(order: int, x: Expr) -> tuple[Expr, Expr]:
    """J and Y. The phase's offset comes from the sum formulas, since subtracting it would round a large angle."""
    inverse, coefficients = 1.0 / x, _far(order, _OSCILLATING.far_terms)
    p, q = (polynomial(-(inverse * inverse), coefficients[start::2]) for start in (0, 1))
    sine, cosine, q = function("sin", x), function("cos", x), q * inverse
    along, across = (sine - cosine, -(sine + cosine)) if order else (sine + cosine, sine - cosine)
    scale = sqrt(inverse * (1 / math.pi))
    return fma(p, along, -(q * across)) * scale, fma(p, across, q * along) * scale


def _first_kind(order: int, x: Expr) -> Expr:
    far = _far_pair(order, abs(x))[0]
    return where(abs(x) < _OSCILLATING.far_from, _first_kind_near(order, x), where(x < 0, -far, far) if order else far)


def _second_kind(order: int, x: Expr) -> Expr:
    return where(x < _OSCILLATING.far_from, _second_kind_near(order, x), _far_pair(order, x)[1])


def _mapped(x: Lazy, formula: Callable[[Expr], Expr]) -> Lazy:
    return x.to(expected().dtype).to(torch.float64).map(formula)


def _oscillating(kind: Callable[[int, Expr], Expr], order: int, x: Lazy) -> Lazy:
    if expected().dtype == torch.float64:
        raise Unsupported  # eager's are up to 1e-6 away from the true values
    return _mapped(x, functools.partial(kind, order))


def _growing(order: int, is_scaled: bool, x: Lazy) -> Lazy:
    series = _MODIFIED_FLOAT64 if expected().dtype == torch.float64 else _MODIFIED_FLOAT32
    return _mapped(x, functools.partial(_modified, order, is_scaled, series))


lowers(aten.special_bessel_j0)(functools.partial(_oscillating, _first_kind, 0))
lowers(aten.special_bessel_j1)(functools.partial(_oscillating, _first_kind, 1))
lowers(aten.special_bessel_y0)(functools.partial(_oscillating, _second_kind, 0))
lowers(aten.special_bessel_y1)(functools.partial(_oscillating, _second_kind, 1))
lowers(aten.i0, aten.special_modified_bessel_i0)(functools.partial(_growing, 0, False))
lowers(aten.special_i1, aten.special_modified_bessel_i1)(functools.partial(_growing, 1, False))
lowers(aten.special_i0e)(functools.partial(_growing, 0, True))
lowers(aten.special_i1e)(functools.partial(_growing, 1, True))
