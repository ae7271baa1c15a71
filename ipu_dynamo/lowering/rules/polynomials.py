"""The classical orthogonal polynomials, by their three-term recurrences. A negative degree gives zero."""

import math
from collections.abc import Callable
from typing import Any

import torch

from ipu_dynamo.codegen.loops.expressions import Expr, compute_type, function, rarely, where
from ipu_dynamo.lowering.kernels.iteration import iterate
from ipu_dynamo.lowering.registry import expected, lowers
from ipu_dynamo.lowering.tensors.lazy import Lazy, full, pointwise

aten = torch.ops.aten

Next = Callable[[Expr, Expr, Expr, Expr], Expr]  # (x, k, P[k], P[k - 1]) to P[k + 1]


def _operands(*operands: Any) -> list[Lazy]:
    shape, dtype = expected()
    tensors = (x.expand(shape) if isinstance(x, Lazy) else full(shape, x, dtype) for x in operands)
    x, degree = (tensor.to(dtype).to(compute_type(dtype)) for tensor in tensors)
    return [x, degree.to(torch.int64)]


def _recurrence(x: Lazy, degree: Lazy, first: Lazy, following: Next) -> Lazy:
    def step(value: Expr, before: Expr, k: Expr, x: Expr, degree: Expr) -> tuple[Expr, list[Expr]]:
        return (k < degree) & value.eq(value), [following(x, k.to(x.dtype), value, before), value, k + 1]

    (last,) = iterate(step, [first, full(x.shape, 1, x.dtype), full(x.shape, 1, torch.int64)], [x, degree])
    return pointwise(lambda value, n: where(n > 0, value, n.eq(0).to(value.dtype)), last, degree)


@lowers(aten.special_legendre_polynomial_p)
def legendre(*operands: Any) -> Lazy:
    x, degree = _operands(*operands)
    return _recurrence(x, degree, x, lambda x, k, p, q: ((k + k + 1) * x * p - k * q) / (k + 1))


@lowers(aten.special_laguerre_polynomial_l)
def laguerre(*operands: Any) -> Lazy:
    x, degree = _operands(*operands)
    return _recurrence(x, degree, 1.0 - x, lambda x, k, p, q: ((k + k + (1 - x)) * p - k * q) / (k + 1))


def _register_hermite(op: Any, scale: int) -> None:
    @lowers(op)
    def hermite(*operands: Any) -> Lazy:
        x, degree = _operands(*operands)
        highest = 512 if x.dtype == torch.float64 else 128  # past it, eager gives NaN
        first = pointwise(lambda x, n: where(n > highest, math.nan, x * scale), x, degree)
        return _recurrence(x, degree, first, lambda x, k, p, q: x * scale * p - k * scale * q)


_register_hermite(aten.special_hermite_polynomial_h, 2)
_register_hermite(aten.special_hermite_polynomial_he, 1)

# Within (-1, 1), a higher degree is cheaper and more accurate from the closed form in the angle `acos(x)`.
_HIGHEST_RECURRING = 8


def _register_chebyshev(kind: str, first: Callable[[Expr], Expr], wave: str, phase: float) -> None:
    """The closed form is `wave((n + phase) * angle) / wave(phase * angle)`."""

    def is_closed(x: Expr, degree: Expr) -> Expr:
        return (degree > _HIGHEST_RECURRING) & (abs(x) < 1)

    def choose(x: Expr, degree: Expr, recurred: Expr) -> Expr:
        angle = function("acos", x.to(torch.float64))
        closed = function(wave, (degree.to(torch.float64) + phase) * angle) / function(wave, angle * phase)
        return rarely(is_closed(x, degree), closed.to(x.dtype), recurred)

    def chebyshev(x: Lazy, degree: Lazy) -> Lazy:
        steps = pointwise(lambda x, n: where(is_closed(x, n), 0, n), x, degree)
        return pointwise(choose, x, degree, _recurrence(x, steps, x.map(first), lambda x, _, p, q: (x + x) * p - q))

    lowers(getattr(aten, f"special_chebyshev_polynomial_{kind}"))(lambda *operands: chebyshev(*_operands(*operands)))

    @lowers(getattr(aten, f"special_shifted_chebyshev_polynomial_{kind}"))
    def shifted(*operands: Any) -> Lazy:
        x, degree = _operands(*operands)
        return chebyshev(x + x - 1.0, degree)


_register_chebyshev("t", lambda x: x, "cos", 0)
_register_chebyshev("u", lambda x: x + x, "sin", 1)
_register_chebyshev("v", lambda x: x + x - 1, "cos", 0.5)
_register_chebyshev("w", lambda x: x + x + 1, "sin", 0.5)
