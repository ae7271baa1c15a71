"""Sorting, selection, searching and running extremes. NaN is greater than every number, and ties keep their order."""

from typing import Any

import torch

from ipu_dynamo.codegen.loops.expressions import Expr, index_of, maximum, minimum, value_of, where
from ipu_dynamo.codegen.loops.indices import Axis, Index, Shape, axes_for, is_nonnegative, positions, typical
from ipu_dynamo.lowering.kernels.iteration import iterate
from ipu_dynamo.lowering.kernels.sort import Sort
from ipu_dynamo.lowering.registry import expected, lowers, operand_type
from ipu_dynamo.lowering.rules.indexing import at_least_1d, checked
from ipu_dynamo.lowering.rules.reductions import running_total
from ipu_dynamo.lowering.tensors.context import Unsupported, current
from ipu_dynamo.lowering.tensors.lazy import Lazy, full, pointwise, replaced, stored
from ipu_dynamo.lowering.tensors.reduce import total

aten = torch.ops.aten


def _key(value: Expr) -> Expr:
    """A signed integer that orders as the value does, with one key for all NaNs and one for both zeros."""
    if not value.dtype.is_floating_point:
        return value.to(torch.promote_types(value.dtype, torch.int32))
    value = value.widened()
    bits = abs(value).bits_as(torch.int64 if value.dtype == torch.float64 else torch.int32)
    return where(value.ne(value), torch.iinfo(bits.dtype).max, where(value < 0, -bits, bits))


def _ranked(x: Lazy, dim: int, count: Index, descending: bool = False, skipped: Lazy | Index = 0) -> tuple[Lazy, Lazy]:
    """The first `count` values in order along `dim`, after the `skipped` ones, and their positions."""
    x = at_least_1d(x).keep()
    dim %= x.ndim
    axes, rank = axes_for(x.shape), Axis("rank", count)
    order = current().allocate(replaced(x.shape, dim, count), torch.int64)
    if 0 not in order.shape:
        key, target = _key(x.sample()), order[replaced(positions(axes), dim, rank.index)]
        first = skipped[replaced(positions(axes), dim, 0)] if isinstance(skipped, Lazy) else value_of(skipped)
        current().add(Sort(axes[:dim] + axes[dim + 1 :], axes[dim], rank, ~key if descending else key, target, first))
    values = Lazy(order.shape, x.dtype, lambda index: x[replaced(index, dim, index_of(order[index], x.shape[dim]))])
    return values, stored(order)


def _length(x: Lazy, dim: int) -> Index:
    return at_least_1d(x).shape[dim]


@lowers(aten.sort.default, aten.sort.stable)
def sort(x: Lazy, dim: int = -1, descending: bool = False, stable: bool | None = None) -> tuple[Lazy, Lazy]:
    return _ranked(x, dim, _length(x, dim), descending)


@lowers(aten.topk.default)
def topk(x: Lazy, count: Index, dim: int = -1, largest: bool = True, sorted: bool = True) -> tuple[Lazy, Lazy]:
    return _ranked(x, dim, count, largest)


@lowers(aten.kthvalue.default)
def kth_value(x: Lazy, k: Index, dim: int = -1, keepdim: bool = False) -> tuple[Lazy, Lazy]:
    if typical(k) < 1 or typical(k) > typical(_length(x, dim)):
        raise Unsupported
    return _ranked(x, dim, 1, skipped=k - 1)


def _median(x: Lazy, dim: int, skips_nan: bool) -> tuple[Lazy, Lazy]:
    """The lower of the two middle values. Unless NaNs are skipped, the first of them is the result."""
    if 0 in x.shape or not is_nonnegative(_length(x, dim) - 1):  # a length that depends on data may be zero
        raise Unsupported
    x = at_least_1d(x).keep()
    dim %= x.ndim
    length = x.shape[dim]
    numbers = total(x.map(lambda value: value.eq(value).to(torch.int64)), [dim])

    def rank(count: Expr) -> Expr:
        middle = maximum(count - 1, 0) >> 1
        return middle if skips_nan else where(count < value_of(length), count, middle)

    return _ranked(x, dim, 1, skipped=numbers.map(rank))


lowers(aten.median.dim)(lambda x, dim, keepdim=False: _median(x, dim, skips_nan=False))
lowers(aten.nanmedian.dim)(lambda x, dim, keepdim=False: _median(x, dim, skips_nan=True))
lowers(aten.median.default)(lambda x: _median(x.reshape((x.numel,)), 0, skips_nan=False)[0])
lowers(aten.nanmedian.default)(lambda x: _median(x.reshape((x.numel,)), 0, skips_nan=True)[0])


def _coordinate(shape: Shape, dim: int) -> Lazy:
    return Lazy(shape, torch.int64, lambda index: value_of(index[dim]))


@lowers(aten.searchsorted.Tensor, aten.searchsorted.Scalar)
def search_sorted(
    sequence: Lazy, values: Any, right: bool = False, side: str | None = None, sorter: Lazy | None = None, **_: Any
) -> Lazy:
    shape, length, dtype = expected().shape, sequence.shape[-1], operand_type()
    if (sequence.ndim > 1 and sequence.shape[:-1] != shape[:-1]) or (sorter and sorter.shape != sequence.shape):
        raise Unsupported
    if length == 0:
        return full(shape, 0, torch.int64)
    values = values.to(dtype) if isinstance(values, Lazy) else full(shape, values, dtype)
    return insertion_points(sequence, values, right or side == "right", sorter and checked(sorter, length).keep())


def insertion_points(sequence: Lazy, values: Lazy, right: bool = False, order: Lazy | None = None) -> Lazy:
    """How many elements of its row of the sequence are less than each value, or with `right`, no greater."""
    sequence, shape, length, dtype = sequence.keep(), values.shape, sequence.shape[-1], values.dtype

    def bisect(low: Expr, high: Expr, value: Expr, *row: Expr) -> tuple[Expr, list[Expr]]:
        middle = (low + high) >> 1
        place = [*map(index_of, row), index_of(minimum(middle, length - 1), length)]
        found = sequence[replaced(place, len(row), index_of(order[place], length)) if order else place].to(dtype)
        is_before = found > value if right else found >= value
        return low < high, [where(is_before, low, middle + 1), where(is_before, middle, high)]

    rows = [_coordinate(shape, dim) for dim in range(sequence.ndim - 1)]
    integer = torch.int32 if isinstance(length, int) and length < 2**30 else torch.int64
    return iterate(bisect, [full(shape, 0, integer), full(shape, length, integer)], [values, *rows])[0]


@lowers(aten.bucketize.Tensor, aten.bucketize.Scalar)
def bucketize(values: Any, boundaries: Lazy, **options: Any) -> Lazy:
    if boundaries.ndim != 1:
        raise Unsupported
    return search_sorted(boundaries, values, **options)


def _running_extreme(x: Lazy, dim: int, reduction: str) -> tuple[Lazy, Lazy]:
    """The extreme so far, and the last position at which it occurred."""
    x = at_least_1d(x).keep()
    dim %= x.ndim
    extreme = running_total(x, dim, reduction)

    def record(value: Expr, best: Expr, position: Expr) -> Expr:
        return where(value.eq(best) | value.ne(value), position, 0)

    return extreme, running_total(pointwise(record, x, extreme, _coordinate(x.shape, dim)), dim, "max")


lowers(aten.cummax.default)(lambda x, dim: _running_extreme(x, dim, "max"))
lowers(aten.cummin.default)(lambda x, dim: _running_extreme(x, dim, "min"))
