"""Scalar and vector expressions. Operators build them, and Python numbers take the other operand's dtype.

    Expr = Constant | IndexValue | Local | Load | Checked | Apply(op, Expr...)

float16 and bfloat16 are storage types: they can be loaded, selected, cast and stored, and arithmetic widens them.
Complex arithmetic is taken apart into real arithmetic when it is emitted.
"""

from __future__ import annotations

import ctypes
import math
import struct
from collections.abc import Callable, Sequence
from functools import cached_property, reduce
from typing import Any

import torch

from ipu_dynamo.codegen.loops.indices import Computed, Index, Poly, is_nonnegative, magnitude
from ipu_dynamo.codegen.loops.nodes import Leaf, Node, descendants, of_type, transform

HALF_TYPES = (torch.float16, torch.bfloat16)
COMPLEX_TYPES = (torch.complex64, torch.complex128)
INTEGER_TYPES = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
SUPPORTED_TYPES = (torch.bool, *INTEGER_TYPES, *HALF_TYPES, torch.float32, torch.float64, *COMPLEX_TYPES)

_COMPARISONS = ("lt", "le", "eq", "ne")
# Rough cycles per vector, for deciding what is cheaper to recompute than to store. Other ops cost one.
_COSTS = {"div": 5, "sqrt": 6, "quotient": 20, "remainder": 20, "function": 20}
_BOUNDS: dict[str, Callable[..., float]] = {"add": sum, "sub": sum, "mul": math.prod, "max": max, "min": max}
_BOUNDS |= dict.fromkeys(("cast", "neg", "abs"), max)


def compute_type(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in HALF_TYPES else dtype


class Buffer(Leaf):
    """A flat range of memory. `kind` says who owns it; `work` lists the kinds."""

    name: str
    dtype: torch.dtype
    size: Any = 0
    kind: str = "temporary"

    def __getitem__(self, index: Index) -> Load:
        return Load(self.dtype, self, index)

    def __repr__(self) -> str:
        return self.name


def _operator(op: str, swap: bool = False) -> Callable[[Expr, Any], Expr]:
    return (lambda self, other: apply(op, other, self)) if swap else (lambda self, other: apply(op, self, other))


class Expr(Node):
    dtype: torch.dtype

    __add__, __radd__ = _operator("add"), _operator("add", swap=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", swap=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", swap=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", swap=True)
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")
    __lshift__, __rshift__ = _operator("shl"), _operator("shr")
    __lt__, __gt__ = _operator("lt"), _operator("lt", swap=True)
    __le__, __ge__ = _operator("le"), _operator("le", swap=True)
    # `==` stays Python's identity, which interning makes structural equality.
    eq, ne = _operator("eq"), _operator("ne")

    def __neg__(self) -> Expr:
        return apply("neg", self) if self.dtype.is_floating_point or self.dtype.is_complex else 0 - self

    def __invert__(self) -> Expr:
        return self ^ -1

    def __abs__(self) -> Expr:
        return apply("abs", self) if self.dtype.is_floating_point else where(self < 0, -self, self)

    def __bool__(self) -> bool:
        raise TypeError("An expression has no value at compile time; use where().")

    def to(self, dtype: torch.dtype) -> Expr:
        if dtype == self.dtype:
            return self
        if dtype.is_complex:
            parts = parts_of(self) if self.dtype.is_complex else (self, constant(0, self.dtype))
            return complex_of(*(part.to(dtype.to_real()) for part in parts))
        if self.dtype.is_complex:
            return self.ne(0) if dtype == torch.bool else parts_of(self)[0].to(dtype)
        if isinstance(self, Constant) and (dtype.is_floating_point or not self.dtype.is_floating_point):
            return constant(self.value, dtype)
        if torch.float32 not in (dtype, self.dtype) and (dtype in HALF_TYPES or self.dtype in HALF_TYPES):
            return self.to(torch.float32).to(dtype)
        if dtype in HALF_TYPES and isinstance(self, Apply) and self.op == "cast" and self.operands[0].dtype == dtype:
            return self.operands[0]
        crosses = torch.int64 in (dtype, self.dtype) and (dtype.is_floating_point or self.dtype.is_floating_point)
        if crosses and self.bound < 2**30:  # AVX2 converts int32 by the vector, and int64 lane by lane
            return self.to(torch.int32).to(dtype)
        return self.ne(0) if dtype == torch.bool else Apply(dtype, "cast", (self,))

    def widened(self) -> Expr:
        return self.to(compute_type(self.dtype))

    def bits_as(self, dtype: torch.dtype) -> Expr:
        return Apply(dtype, "bitcast", (self,))

    @cached_property
    def loads(self) -> tuple[Load, ...]:
        return tuple(of_type(Load, descendants(self)))

    @cached_property
    def bound(self) -> float:
        """Its absolute value is no greater, but for rounding. Only formulas of positions have a finite one."""
        if isinstance(self, Constant):
            return abs(self.value) if self.value == self.value else math.inf
        if isinstance(self, IndexValue):
            return largest if isinstance(largest := magnitude(self.index), int) else math.inf
        if not isinstance(self, Apply) or self.op not in _BOUNDS or self.dtype.itemsize < 4 or self.loads:
            return math.inf
        bounds = [operand.bound for operand in self.operands]
        return _BOUNDS[self.op](bounds) if max(bounds) < 2**30 else math.inf

    @cached_property
    def cost(self) -> int:
        return sum(_COSTS.get(node.op, 1) for node in of_type(Apply, descendants(self)))


class Constant(Expr):
    bits: int  # a float is held as its float64 bits, which tell 0.0 from -0.0 and make NaN equal itself

    @property
    def value(self) -> Any:
        return struct.unpack("d", struct.pack("q", self.bits))[0] if self.dtype.is_floating_point else self.bits

    def __repr__(self) -> str:
        return repr(self.value)


class IndexValue(Expr):
    index: Any

    def rebuild(self, parts: tuple) -> Expr:
        return value_of(parts[1])

    def __repr__(self) -> str:
        return f"({self.index})"


class Local(Expr, Leaf):
    """A named value in a kernel."""

    name: str

    def __repr__(self) -> str:
        return self.name


class Load(Expr):
    """`buffer[index]`, in units of the load's dtype. Where `mask` is false it is zero, and touches no memory."""

    buffer: Buffer
    index: Any
    mask: Expr | None = None

    def __repr__(self) -> str:
        return f"{self.buffer}[{self.index}{'' if self.mask is None else f' if {self.mask}'}]"


class Checked(Expr):
    """`value` where `valid`. Elsewhere it is `safe`, and the run fails with error `code` unless `mask` is false."""

    value: Expr
    valid: Expr
    safe: Expr
    code: Any
    mask: Expr | None = None

    def __repr__(self) -> str:
        return f"checked({self.value}, {self.valid})"


class Apply(Expr):
    op: str
    operands: tuple[Expr, ...]
    detail: Any = None  # a function's name, a shuffle's width and lanes, or which part of a complex value

    def __repr__(self) -> str:
        name = {"function": self.detail, "cast": str(self.dtype).removeprefix("torch.")}.get(self.op, self.op)
        return f"{name}({', '.join(map(repr, self.operands))})"


Operand = Expr | Poly | int | float | bool


def _rounded(value: float, dtype: torch.dtype) -> float:
    if dtype in HALF_TYPES:
        return torch.tensor(value, dtype=torch.float64).to(dtype).item()
    return ctypes.c_float(value).value if dtype == torch.float32 else value


def constant(value: Any, dtype: torch.dtype) -> Expr:
    if dtype.is_complex:
        return complex_of(*(constant(part, dtype.to_real()) for part in (value.real, value.imag)))
    if dtype == torch.bool:
        return Constant(dtype, int(bool(value)))
    if dtype.is_floating_point:
        return Constant(dtype, struct.unpack("q", struct.pack("d", _rounded(float(value), dtype)))[0])
    span = 1 << (8 * dtype.itemsize)
    lowest = -span // 2 if dtype.is_signed else 0
    return Constant(dtype, (int(value) - lowest) % span + lowest)


def complex_of(real: Expr, imag: Expr) -> Expr:
    return Apply(real.dtype.to_complex(), "complex", (real, imag))


def parts_of(z: Expr) -> tuple[Expr, Expr]:
    """The real and the imaginary part."""
    if isinstance(z, Apply) and z.op == "complex":
        return z.operands[0], z.operands[1]
    return Apply(z.dtype.to_real(), "part", (z,), 0), Apply(z.dtype.to_real(), "part", (z,), 1)


def value_of(index: Index) -> Expr:
    return Constant(torch.int64, index) if isinstance(index, int) else IndexValue(torch.int64, index)


def index_of(value: Expr, extent: Index | None = None) -> Index:
    """An integer expression as part of an address. Give `extent` only if the value is sure to be within it."""
    value = value.to(torch.int64)
    if isinstance(value, Constant):
        return value.value
    return value.index if isinstance(value, IndexValue) else Computed(value, extent).index


def as_expr(value: Operand, dtype: torch.dtype) -> Expr:
    if isinstance(value, Poly):
        value = value_of(value)
    return value.to(dtype) if isinstance(value, Expr) else constant(value, dtype)


def _common_type(operands: tuple[Operand, ...]) -> torch.dtype:
    dtypes = [operand.dtype for operand in operands if isinstance(operand, Expr)]
    if dtypes:
        return reduce(torch.promote_types, dtypes) if len(set(dtypes)) > 1 else dtypes[0]
    return torch.float32 if any(isinstance(operand, float) for operand in operands) else torch.int64


def apply(op: str, *operands: Operand, detail: Any = None) -> Expr:
    dtype = compute_type(_common_type(operands))
    values = tuple(as_expr(operand, dtype) for operand in operands)
    if dtype == torch.bool:
        op = {"add": "or", "max": "or", "mul": "and", "min": "and"}.get(op, op)
    for kept, other in (values, values[::-1]) if len(values) == 2 else ():
        if isinstance(other, Constant):
            if other.value == 1 and (op == "mul" or (op == "and" and dtype == torch.bool)):
                return kept
            if other.value == 0 and op in ("add", "or") and not dtype.is_floating_point:
                return kept
    return Apply(torch.bool if op in _COMPARISONS else dtype, op, values, detail)


def where(condition: Expr, if_true: Operand, if_false: Operand) -> Expr:
    dtype = _common_type((if_true, if_false))
    if isinstance(condition, Constant):
        return as_expr(if_true if condition.value else if_false, dtype)
    return Apply(dtype, "where", (condition, as_expr(if_true, dtype), as_expr(if_false, dtype)))


def maximum(a: Operand, b: Operand) -> Expr:
    """The greater operand, or NaN if either is."""
    return apply("max", a, b)


def minimum(a: Operand, b: Operand) -> Expr:
    return apply("min", a, b)


def fma(a: Operand, b: Operand, c: Operand) -> Expr:
    """`a * b + c`, rounded once."""
    return apply("fma", a, b, c) if _common_type((a, b, c)).is_floating_point else apply("mul", a, b) + c


def polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    """The coefficients go from the lowest power."""
    result = fma(x, coefficients[-1], coefficients[-2])
    for coefficient in reversed(coefficients[:-2]):
        result = fma(result, x, coefficient)
    return result


def sqrt(x: Expr) -> Expr:
    return apply("sqrt", x)


def function(name: str, *operands: Operand) -> Expr:
    """A function of C's math library, by its float64 name. `elementary` has vector versions of the common ones."""
    return apply("function", *operands, detail=name)


def library_call(name: str, *operands: Operand) -> Expr:
    """`function`, from the library itself."""
    return apply("library", *operands, detail=name)


def rarely(condition: Expr, slow: Expr, usual: Expr) -> Expr:
    """`where`, with a branch around `slow`."""
    return Apply(usual.dtype, "rarely", (condition, slow, usual))


def shuffle(a: Expr, b: Expr, width: int, lanes: Any) -> Expr:
    """The chosen lanes of two vectors of `width` lanes each, laid end to end."""
    return Apply(a.dtype, "shuffle", (a, b), (width, tuple(lanes)))


def index_minimum(a: Index, b: Index) -> Index:
    if is_nonnegative(b - a):
        return a
    return b if is_nonnegative(a - b) else index_of(minimum(value_of(a), value_of(b)))


def is_less(a: Index, b: Index) -> Expr:
    """`a < b`, decided at compile time where the loop bounds allow."""
    if is_nonnegative(b - a - 1) or is_nonnegative(a - b):
        return constant(is_nonnegative(b - a - 1), torch.bool)
    return value_of(a) < value_of(b)


def in_range(index: Index, start: Index, stop: Index) -> Expr:
    return is_less(start - 1, index) & is_less(index, stop)


def all_of(conditions: Any) -> Expr:
    return reduce(lambda a, b: a & b, conditions, TRUE)


def guarded(condition: Expr, value: Expr, otherwise: Operand) -> Expr:
    """Like `where`, but `value` touches no memory and fails no check where `condition` is false."""
    if isinstance(condition, Constant):
        return where(condition, value, otherwise)

    def restrict(node: Node) -> Node:
        if isinstance(node, (Load, Checked)):
            return node.with_(mask=condition if node.mask is None else node.mask & condition)
        return node

    safe = transform(value, set(of_type(Buffer, value.leaves)), restrict)
    if isinstance(value, Load) and as_expr(otherwise, value.dtype) is constant(0, value.dtype):
        return safe
    return where(condition, safe, otherwise)


def loads_in(tree: Expr | tuple[Expr, ...]) -> list[Load]:
    if isinstance(tree, Expr):
        return list(tree.loads)
    return list(dict.fromkeys(load for value in tree for load in value.loads))


def identity_of(reduction: str, dtype: torch.dtype) -> Expr:
    """The value that a reduction by "add", "mul", "max" or "min" starts from."""
    if reduction in ("add", "mul") or dtype == torch.bool:
        return constant(reduction in ("mul", "min"), dtype)
    low, high = (-math.inf, math.inf) if dtype.is_floating_point else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    return constant(high if reduction == "min" else low, dtype)


def fold_lanes(reduction: str, vector: Expr, width: int) -> Expr:
    """Reduce a vector to a scalar, by halves."""
    if width == 1:
        return vector
    half = width // 2
    low, high = (shuffle(vector, vector, width, range(start, start + half)) for start in (0, half))
    folded = fold_lanes(reduction, apply(reduction, low, high), half)
    return apply(reduction, folded, shuffle(vector, vector, width, [width - 1])) if width % 2 else folded


TRUE = constant(True, torch.bool)
