"""Resizing, one dimension at a time. Each is a product with a banded matrix, and its gradient one with the transpose.

Eager has several kernels, which round positions in different ways. That can change which element is the nearest, so the
tables are made as the kernel that eager would choose makes them.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from ipu_dynamo.codegen.loops.expressions import (
    TRUE,
    Expr,
    all_of,
    apply,
    as_expr,
    compute_type,
    constant,
    fma,
    index_of,
    is_less,
    maximum,
    minimum,
    where,
)
from ipu_dynamo.codegen.loops.indices import Index, Shape, dense_strides, exact_quotient, product, typical
from ipu_dynamo.ir.interpolation import NEAREST_MODES
from ipu_dynamo.ir.primitives import ops
from ipu_dynamo.lowering.registry import lowers
from ipu_dynamo.lowering.rules.ordering import insertion_points
from ipu_dynamo.lowering.tensors.bands import banded_sum
from ipu_dynamo.lowering.tensors.context import current
from ipu_dynamo.lowering.tensors.lazy import Lazy, replaced, stored
from ipu_dynamo.lowering.tensors.reduce import reduce
from ipu_dynamo.lowering.tensors.sizes import to_index, to_shape
from ipu_dynamo.lowering.tensors.windows import channels_last

aten = torch.ops.aten

_CUBIC = -0.75  # the slope of the cubic's weights at a distance of one
_EXACT_POSITIONS = 2**21  # float32 tells this many positions from their neighbours, with room for rounding
_SMALL_IMAGE = 128  # up to this height plus width, eager resizes any image as it does one that is channels-last
_UNROLLED_REPEATS = 4
_FALSE = constant(False, torch.bool)


@dataclass(frozen=True)
class _Band:
    """How the `new` elements of a dimension are made from its `old` ones. Each has a few taps, side by side."""

    old: Index
    new: Index
    mode: str
    align_corners: bool
    scale: float
    dtype: torch.dtype
    # Eager's gradients, and its kernel for `nearest` that copies whole pixels, have formulas of their own.
    is_other_kernel: Expr
    is_copy: Expr  # whether eager ignores the scale, and leaves this dimension as it is

    @property
    def taps(self) -> int:
        return 1 if self.mode in NEAREST_MODES else 4 if self.mode == "bicubic" else 2

    @property
    def repeats(self) -> int | None:
        """How often each element is repeated, if that is all that happens."""
        if self.is_copy is TRUE:
            return 1
        count = exact_quotient(self.new, self.old)
        if self.taps > 1 or not isinstance(count, int) or self.scale not in (0, count):
            return None
        is_short = not isinstance(self.new, int) or self.new < _EXACT_POSITIONS
        # A step that is rounded down would put some first copies with the element before.
        is_safe = self.mode == "nearest-exact" or constant(1 / count, torch.float32).value * count >= 1  # type: ignore[attr-defined]
        return count if is_short and is_safe else None

    def _step(self, dtype: torch.dtype) -> Expr:
        old, new = as_expr(self.old, dtype), as_expr(self.new, dtype)
        if self.align_corners:
            return where(new > 1, (old - 1) / (new - 1), 0)
        return constant(1 / self.scale, dtype) if self.scale > 0 else old / new

    def _position(self, output: Index) -> Expr:
        """Where the output lies among the old elements."""
        number, step = as_expr(output, self.dtype), self._step(self.dtype)
        if self.align_corners or self.mode == "nearest":
            position = number * step
        elif self.mode == "bicubic":
            position = where(self.is_other_kernel, (number + 0.5) * step - 0.5, fma(number + 0.5, step, -0.5))
        else:
            position = maximum(fma(number + 0.5, step, -0.5), 0)
        return where(self.is_copy, number, position)

    def _whole(self, position: Expr) -> Expr:
        return minimum(apply("floor", position.to(torch.float32)).to(self._integer), self.old - 1)

    @property
    def _integer(self) -> torch.dtype:
        is_narrow = all(isinstance(extent, int) and extent < 2**30 for extent in (self.old, self.new))
        return torch.int32 if is_narrow else torch.int64

    def _nearest(self, output: Index) -> Expr:
        number, step = as_expr(output, torch.float32), self._step(torch.float32)
        if self.mode == "nearest-exact":
            return self._whole(where(self.is_other_kernel, (number + 0.5) * step, self._position(output) + 0.5))
        other = where(_equal(self.new, 2 * self.old), number * 0.5, number * step)
        other = where(_equal(self.new, self.old), number, other)
        return self._whole(where(self.is_other_kernel, other, self._position(output)))

    def _place(self, tap: Index, output: Index) -> Expr:
        first = self._nearest(output) if self.taps == 1 else self._whole(self._position(output)) - (self.taps == 4)
        return maximum(minimum(first + as_expr(tap, first.dtype), self.old - 1), 0)

    def _weight(self, tap: Index, output: Index) -> Expr:
        position = self._position(output)
        past = minimum(maximum(position - self._whole(position).to(self.dtype), 0), 1)
        if self.taps == 2:
            return where(is_less(tap, 1), 1 - past, past)
        near = where(is_less(tap, 2), past, 1 - past)
        far = near + 1
        of_near = fma(fma(near, _CUBIC + 2, -_CUBIC - 3) * near, near, 1)
        of_far = fma(fma(fma(far, _CUBIC, -5 * _CUBIC), far, 8 * _CUBIC), far, -4 * _CUBIC)
        return where(is_less(0, tap) & is_less(tap, 3), of_near, of_far)

    def _table(self, dtype: torch.dtype, entry: Callable[[Index, Index], Expr]) -> Lazy:
        return Lazy((self.taps, self.new), dtype, lambda index: entry(*index)).keep()

    def _shared_weight(self, offset: Index, output: Index) -> Expr:
        """Of the old element at an offset from the first tap's. At an edge, several taps fall on one element."""
        place = self._place(0, output) + as_expr(offset, self._integer)
        taps = (where(self._place(tap, output).eq(place), self._weight(tap, output), 0) for tap in range(self.taps))
        return functools.reduce(operator.add, taps)

    def apply(self, x: Lazy, dim: int) -> Lazy:
        shape = replaced(x.shape, dim, self.new)
        if count := self.repeats:
            return x.reindex(shape, lambda index: replaced(index, dim, index[dim] // count))
        places = self._table(self._integer, self._place)

        def source(tap: int, index: Shape) -> Shape:
            return replaced(index, dim, index_of(places[tap, index[dim]], self.old))

        if self.taps == 1:
            return x.reindex(shape, functools.partial(source, 0))
        weights = self._table(self.dtype, self._weight)

        def element(index: Shape) -> Expr:
            total = x[source(0, index)] * weights[0, index[dim]]
            for tap in range(1, self.taps):
                total = fma(x[source(tap, index)], weights[tap, index[dim]], total)
            return total

        return Lazy(shape, self.dtype, element)

    def apply_transposed(self, x: Lazy, dim: int) -> Lazy:
        """Places never fall as the output rises, so the outputs that read an old element are a range."""
        if (count := self.repeats) and count <= _UNROLLED_REPEATS:
            copies = x.reshape((*x.shape[:dim], self.old, count, *x.shape[dim + 1 :]))
            return reduce(copies, [dim + 1], "add", count).reshape(replaced(x.shape, dim, self.old))
        places = self._table(self._integer, self._place)
        last_and_first = places.reindex((2, self.new), lambda index: ((1 - index[0]) * (self.taps - 1), index[1]))
        sought = Lazy((2, self.old), places.dtype, lambda index: as_expr(index[0] + index[1], places.dtype))
        ranges = insertion_points(last_and_first, sought)
        if self.taps == 1:
            return banded_sum(x, dim, ranges)
        weights = self._table(self.dtype, self._shared_weight)
        return banded_sum(x, dim, ranges, lambda old, new: weights[old - index_of(places[0, new]), new])


def _equal(a: Index, b: Index) -> Expr:
    return is_less(a, b + 1) & is_less(b, a + 1) if not isinstance(a - b, int) else constant(a == b, torch.bool)


def _copies_pixels(size: Shape) -> Expr:
    """Whether eager would take its kernel for channels-last tensors, for the node being lowered."""
    x = current().node.args[0].meta["val"]  # type: ignore[union-attr]
    shape, strides = to_shape(x.shape), to_shape(x.stride())
    dense = dense_strides(shape, channels_last(len(shape)))
    is_channels_last = len(size) > 1 and all(extent == 1 or a == b for extent, a, b in zip(shape, strides, dense))
    is_wide = is_less(3, shape[1]) if is_channels_last else _FALSE
    return is_wide | is_less(size[0] + size[1], _SMALL_IMAGE + 1) if len(size) == 2 else is_wide


def _in_its_readers_order(x: Lazy) -> Lazy:
    """A tensor that is about to grow, laid out as the result is likely to be wanted, while that is cheap."""
    node, order = current().node, x.memory_order()
    fills_vectors = x.shape[1] % current().target.lanes() == 0
    is_returned = any(user.op == "output" for user in node.users)
    if any(later > node for later in node.graph.find_nodes(op="call_function", target=aten.convolution.default)):
        order = channels_last(x.ndim) if fills_vectors else order
    elif to_index(node.meta["val"].stride(1)) != 1 and (is_returned or not fills_vectors):
        order = list(range(x.ndim))
    return x.keep_unless_cheap() if order == x.memory_order() else stored(x.store_dense(order))


def _in_turn(x: Lazy, size: Shape) -> list[int]:
    """The dimensions that shrink come first. The innermost, which needs gathers, comes where the tensor is smallest."""
    spatial = [dim for dim in x.memory_order() if dim >= 2]
    shrinking = [dim for dim in spatial if typical(size[dim - 2]) < typical(x.shape[dim])]
    return shrinking + [dim for dim in reversed(spatial) if dim not in shrinking]


@lowers(ops.interpolate.default)
def interpolate(x: Lazy, size: Shape, mode: str, align_corners: bool, scales: Sequence[float]) -> Lazy:
    if 0 in x.shape:
        return x
    is_other_kernel = _copies_pixels(size) if mode in NEAREST_MODES else _FALSE
    if typical(product(size)) > typical(product(x.shape[2:])):
        x = _in_its_readers_order(x)
    for dim in _in_turn(x, size):
        old, new = x.shape[dim], size[dim - 2]
        is_copy = _equal(old, new) if "linear" in mode else _FALSE
        band = _Band(old, new, mode, align_corners, scales[dim - 2], compute_type(x.dtype), is_other_kernel, is_copy)
        if typical(new) * band.taps > typical(old):
            x.keep_unless_cheap()
        x = band.apply(x, dim)
    return x


@lowers(ops.interpolate_backward.default)
def interpolate_backward(gradient: Lazy, size: Shape, mode: str, align_corners: bool, scales: Sequence[float]) -> Lazy:
    if 0 in gradient.shape:
        return gradient
    x, is_same = gradient, all_of(map(_equal, size, gradient.shape[2:]))
    for dim in _in_turn(x, size):
        old, new = size[dim - 2], x.shape[dim]
        is_copy = _equal(old, new) if "linear" in mode else is_same if mode == "bicubic" else _FALSE
        band = _Band(old, new, mode, align_corners, scales[dim - 2], compute_type(x.dtype), TRUE, is_copy)
        x = band.apply_transposed(x, dim)
    return x
