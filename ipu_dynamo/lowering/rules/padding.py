"""Padding with the tensor's own elements: mirrored, or with the edge repeated. And the gradients of both."""

from collections.abc import Sequence
from functools import partial

import torch

from ipu_dynamo.codegen.loops.expressions import (
    Expr,
    all_of,
    compute_type,
    guarded,
    in_range,
    index_of,
    maximum,
    minimum,
    rarely,
    value_of,
    where,
)
from ipu_dynamo.codegen.loops.indices import Axis, Index, Shape, axes_for, positions, typical
from ipu_dynamo.lowering.kernels.segments import Segments
from ipu_dynamo.lowering.registry import expected, lowers
from ipu_dynamo.lowering.tasks import View
from ipu_dynamo.lowering.tensors.bands import banded_sum
from ipu_dynamo.lowering.tensors.context import current
from ipu_dynamo.lowering.tensors.lazy import Lazy, assign, full, replaced, require_shape, stored

aten = torch.ops.aten

_LONG_ROW = 2048  # its ends are a small share of its cache lines, and it is worth dividing among threads


def _source(position: Index, extent: Index, mirrors: bool) -> Index:
    """The element that stands at a position, which may lie before the first or after the last."""
    place, last = value_of(position), value_of(extent - 1)
    if mirrors:
        place = last - abs(last - abs(place))
    return index_of(minimum(maximum(place, 0), last), extent)


def _looked_up(x: Lazy, dim: int, before: Index, length: Index, mirrors: bool) -> Lazy:
    return x.reindex(
        replaced(x.shape, dim, length),
        lambda index: replaced(index, dim, _source(index[dim] - before, x.shape[dim], mirrors)),
    )


def _in_three_parts(x: Lazy, result: View, order: Sequence[int], before: int, after: int, mirrors: bool) -> None:
    """Pad the innermost dimension, where looking up each element would make every vector a gather."""
    *outer, dim = order
    extent, step = x.shape[dim], -1 if mirrors else 0
    parts = {
        0: x.narrow(dim, -step * before, before, step),
        before: x,
        before + extent: x.narrow(dim, extent - 1 + step, after, step),
    }
    targets = [
        (View(result.buffer, part.shape, result.strides, start), part)
        for start, part in parts.items()
        if part.shape[dim] != 0
    ]
    if typical(extent) >= _LONG_ROW:
        for target, part in targets:
            assign(target, part)
        return
    axes = axes_for(result.shape)

    def segment(target: View, part: Lazy) -> tuple:
        along = Axis("along", part.shape[dim])
        index = positions(replaced(axes, dim, along))
        return along, target[index], part[index]

    current().add(Segments(tuple(axes[each] for each in outer), tuple(segment(*pair) for pair in targets)))


def _pad(x: Lazy, padding: Shape, mirrors: bool) -> Lazy:
    shape = expected().shape
    if 0 in shape:
        return x
    x = x.keep_unless_cheap()
    order = x.memory_order()
    result = current().allocate(shape, x.dtype, order)
    margins = dict(zip(reversed(range(x.ndim)), zip(padding[::2], padding[1::2])))
    innermost = margins.get(order[-1], ())
    is_split = any(innermost) and all(isinstance(margin, int) and margin >= 0 for margin in innermost)
    for dim, (before, after) in margins.items():
        if (before, after) != (0, 0) and not (is_split and dim == order[-1]):
            x = _looked_up(x, dim, before, shape[dim], mirrors)
    if is_split:
        _in_three_parts(x, result, order, *innermost, mirrors)  # type: ignore[arg-type, call-arg]
    else:
        assign(result, x)
    return stored(result)


lowers(aten.reflection_pad1d, aten.reflection_pad2d, aten.reflection_pad3d)(partial(_pad, mirrors=True))
lowers(aten.replication_pad1d, aten.replication_pad2d, aten.replication_pad3d)(partial(_pad, mirrors=False))


def _margins_before(gradient: Lazy, x: Lazy, padding: Shape) -> dict[int, Index]:
    """By padded dimension. A negative margin is a crop."""
    margins = dict(zip(reversed(range(x.ndim)), zip(padding[::2], padding[1::2])))
    require_shape(gradient, [extent + sum(margins.get(dim, ())) for dim, extent in enumerate(x.shape)])
    return {dim: before for dim, (before, after) in margins.items() if (before, after) != (0, 0)}


def _reflections(position: Index, before: Index, extent: Index, length: Index) -> list[tuple[Index, Expr]]:
    """The places in the two margins that mirror an element, and whether each exists."""
    low, high = before - position, before + 2 * (extent - 1) - position
    return [
        (low, in_range(low, 0, length) & in_range(position, 1, extent)),
        (high, in_range(high, 0, length) & in_range(position, 0, extent - 1)),
    ]


def _with_margins_folded_in(x: Lazy, dim: int, before: Index, extent: Index) -> Lazy:
    shape = replaced(x.shape, dim, extent)
    middle = x.pad(replaced([0] * x.ndim, dim, -before), shape)

    def element(index: Shape) -> Expr:
        total = middle[index].widened()
        for place, exists in _reflections(index[dim], before, extent, x.shape[dim]):
            total += guarded(exists, x[replaced(index, dim, place)], 0)
        return total

    return Lazy(shape, compute_type(x.dtype), element)


@lowers(aten.reflection_pad1d_backward, aten.reflection_pad2d_backward, aten.reflection_pad3d_backward)
def reflection_pad_backward(gradient: Lazy, x: Lazy, padding: Shape) -> Lazy:
    """Most elements have no reflection, and a branch keeps them to one load."""
    margins, folded = _margins_before(gradient, x, padding), gradient.keep()
    middle = gradient.pad([-margins.get(dim, 0) for dim in range(x.ndim)], x.shape)
    if 0 in gradient.shape:
        return middle
    for dim, before in margins.items():
        folded = _with_margins_folded_in(folded, dim, before, x.shape[dim])

    def element(index: Shape) -> Expr:
        reflections = (_reflections(index[d], before, x.shape[d], gradient.shape[d]) for d, before in margins.items())
        is_reflected = ~all_of(~exists for pair in reflections for _, exists in pair)
        return rarely(is_reflected, folded[index], middle[index].widened())

    return Lazy(x.shape, compute_type(x.dtype), element)


def _copies_of_each(extent: Index, before: Index, length: Index) -> Lazy:
    """The range of places that each element is replicated to."""

    def bound(index: Shape) -> Expr:
        position = value_of(sum(index))
        inner = minimum(maximum(position + before, 0), length)
        return where(position.eq(0), 0, where(position.eq(extent), value_of(length), inner))

    return Lazy((2, extent), torch.int64, bound)


@lowers(aten.replication_pad1d_backward, aten.replication_pad2d_backward, aten.replication_pad3d_backward)
def replication_pad_backward(gradient: Lazy, x: Lazy, padding: Shape) -> Lazy:
    margins = _margins_before(gradient, x, padding)
    if 0 in gradient.shape or 0 in x.shape:
        return full(x.shape, 0, x.dtype)
    for dim in sorted(margins):
        gradient = banded_sum(gradient, dim, _copies_of_each(x.shape[dim], margins[dim], gradient.shape[dim]))
    return gradient
