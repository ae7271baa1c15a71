"""Elementary functions, activations and their gradients."""

import functools
import math

import torch

from ipu_dynamo.codegen.loops.expressions import HALF_TYPES, Expr, apply, fma, function, maximum, minimum, sqrt, where
from ipu_dynamo.lowering.registry import elementwise, expected, lowers
from ipu_dynamo.lowering.tensors.context import Unsupported
from ipu_dynamo.lowering.tensors.lazy import Lazy, pointwise

aten = torch.ops.aten

_SAME_NAME = (
    *("exp", "exp2", "expm1", "log", "log1p", "sin", "cos", "tan", "asin", "acos", "atan", "atan2", "sinh", "cosh"),
    *("tanh", "asinh", "acosh", "atanh", "erf", "erfc", "hypot", "lgamma", "log2", "log10", "sigmoid"),
)
for _name in _SAME_NAME:
    elementwise(getattr(aten, _name))(functools.partial(function, _name))


def _rounded(op: str, x: Expr) -> Expr:
    return apply(op, x) if x.dtype.is_floating_point else x


for _op, _name in {aten.floor: "floor", aten.ceil: "ceil", aten.trunc: "trunc", aten.round.default: "rint"}.items():
    elementwise(_op)(functools.partial(_rounded, _name))


@elementwise(aten.round.decimals)
def round_to_decimals(x: Expr, decimals: int) -> Expr:
    scale = 10.0 ** abs(decimals)
    return _rounded("rint", x * scale) / scale if decimals >= 0 else _rounded("rint", x / scale) * scale


def _bits(x: Expr) -> Expr:
    return x.bits_as(torch.int64 if x.dtype == torch.float64 else torch.int32)


@lowers(aten.nextafter)
def next_after(x: Lazy, towards: Lazy) -> Lazy:
    dtype = expected().dtype
    if dtype in HALF_TYPES:
        raise Unsupported

    def neighbour(value: Expr, goal: Expr) -> Expr:
        """Floats of one sign are in the order of their bits."""
        bits = _bits(value)
        stepped = where((value < goal) ^ (value < 0), bits + 1, bits - 1).bits_as(dtype)
        smallest = apply("copysign", torch.finfo(dtype).tiny * torch.finfo(dtype).eps, goal)
        moved = where(value.eq(goal), goal, where(value.eq(0), smallest, stepped))
        return where(value.ne(value) | goal.ne(goal), math.nan, moved)

    return pointwise(neighbour, x.to(dtype), towards.to(dtype))


@lowers(aten.signbit)
def sign_bit(x: Lazy) -> Lazy:
    return x.map(
        lambda value: (apply("copysign", 1.0, value) if x.dtype.is_floating_point else value.to(torch.int64)) < 0
    )


@lowers(aten.frexp.Tensor)
def mantissa_and_exponent(x: Lazy) -> tuple[Lazy, Lazy]:
    x = x.map(Expr.widened)
    limits = torch.finfo(x.dtype)
    digits, half = -round(math.log2(limits.eps)), -round(math.log2(limits.tiny))  # and the stored exponent of 1/2

    def parts(value: Expr) -> tuple[Expr, Expr]:
        is_subnormal, is_regular = abs(value) < limits.tiny, value.ne(0) & (abs(value) < math.inf)
        normal = where(is_subnormal, value / limits.eps, value)
        power = (_bits(abs(normal)) >> digits) - half
        mantissa = (_bits(normal) - (power << digits)).bits_as(x.dtype)
        return where(is_regular, mantissa, value), where(is_regular, where(is_subnormal, power - digits, power), 0)

    return x.map(lambda value: parts(value)[0]), x.map(lambda value: parts(value)[1])


elementwise(aten.sqrt)(sqrt)
elementwise(aten.rsqrt)(lambda x: 1.0 / sqrt(x))
elementwise(aten.relu)(lambda x: maximum(x, 0))
elementwise(aten.threshold_backward)(lambda gradient, x, threshold: where(x <= threshold, 0, gradient))
elementwise(aten.tanh_backward)(lambda gradient, y: gradient * fma(-y, y, 1.0))
elementwise(aten.sigmoid_backward)(lambda gradient, y: gradient * (1.0 - y) * y)
elementwise(aten.leaky_relu)(lambda x, slope=0.01: where(x > 0, x, x * slope))


@elementwise(aten.hardtanh)
def hardtanh(x: Expr, low: Expr | float = -1.0, high: Expr | float = 1.0) -> Expr:
    return minimum(maximum(x, low), high)


@elementwise(aten.hardtanh_backward)
def hardtanh_backward(gradient: Expr, x: Expr, low: Expr, high: Expr) -> Expr:
    """NaN gets no gradient, as in eager's vector loop. Its scalar tail passes one on."""
    return where((x > low) & (x < high), gradient, 0)


@elementwise(aten.silu)
def silu(x: Expr) -> Expr:
    return x * function("sigmoid", x)


@elementwise(aten.silu_backward)
def silu_backward(gradient: Expr, x: Expr) -> Expr:
    return gradient * fma(x, function("sigmoid_slope", x), function("sigmoid", x))


@elementwise(aten.elu)
def elu(x: Expr, alpha: Expr | float = 1.0, scale: Expr | float = 1.0, input_scale: Expr | float = 1.0) -> Expr:
    return where(x > 0, x, function("expm1", x * input_scale) * alpha) * scale


# The approximate GELU's gate, `(1 + tanh(u)) / 2`, is the sigmoid of `2 u`.
_GATE_SCALE, _GATE_CUBIC = 2 * math.sqrt(2 / math.pi), 0.044715
_GATE_CLOSED = -8.0  # below it the gate is zero, as in eager, and not a slow subnormal


def _gate_logit(x: Expr) -> Expr:
    return fma(x * x, _GATE_SCALE * _GATE_CUBIC, _GATE_SCALE) * x


@elementwise(aten.gelu)
def gelu(x: Expr, approximate: str = "none") -> Expr:
    if approximate == "tanh":
        return x * where(x < _GATE_CLOSED, 0.0, function("sigmoid", _gate_logit(x)))
    return x * function("normal_cdf", x)


@elementwise(aten.gelu_backward)
def gelu_backward(gradient: Expr, x: Expr, approximate: str = "none") -> Expr:
    if approximate == "tanh":
        gate, slope = (
            where(x < _GATE_CLOSED, 0.0, function(name, _gate_logit(x))) for name in ("sigmoid", "sigmoid_slope")
        )
        return gradient * fma(x * slope, fma(x * x, 3 * _GATE_SCALE * _GATE_CUBIC, _GATE_SCALE), gate)
    return gradient * fma(x * (1 / math.sqrt(2 * math.pi)), function("bell", x), function("normal_cdf", x))
