"""Gathers and scatters. Every index that comes from data is checked before it is used."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ipu_dynamo.codegen.loops.expressions import (
    HALF_TYPES,
    Checked,
    Expr,
    constant,
    guarded,
    identity_of,
    index_of,
    is_less,
    loads_in,
    maximum,
    value_of,
    where,
)
from ipu_dynamo.codegen.loops.indices import Axis, Index, Shape, axes_for, positions, product, terms_of, typical
from ipu_dynamo.errors import DeviceIndexError
from ipu_dynamo.ir.primitives import ops
from ipu_dynamo.lowering.kernels import domains
from ipu_dynamo.lowering.kernels.range_sums import RangeSums
from ipu_dynamo.lowering.kernels.routing import Routes, Routing, route_shapes
from ipu_dynamo.lowering.kernels.scatter import Scatter
from ipu_dynamo.lowering.products.quantised_tables import offer_packed_rows
from ipu_dynamo.lowering.registry import expected, lowers
from ipu_dynamo.lowering.rules.joining import read_before, updatable
from ipu_dynamo.lowering.tensors.context import Unsupported, current
from ipu_dynamo.lowering.tensors.lazy import (
    Element,
    Lazy,
    broadcast_shape,
    full,
    pointwise,
    replaced,
    require_shape,
    stored,
)

aten = torch.ops.aten

_COMBINATIONS = {"sum": "add", "add": "add", "prod": "mul", "multiply": "mul", "amax": "max", "amin": "min"}


def checked(indices: Lazy, extent: Index, wraps: bool = False) -> Lazy:
    """The indices, within `[0, extent)`. With `wraps`, negative ones count from the end."""
    if extent == 0:
        raise Unsupported
    size = f"size {extent}" if isinstance(extent, int) else "its size"
    subject = indices.sample(), indices.shape, extent, wraps
    code = current().failure(DeviceIndexError, f"Index {{}} is out of range for a dimension of {size}.", subject)

    # Narrow indices stay narrow, which halves the vectors that check them and the memory that holds them.
    is_narrow = indices.dtype == torch.int32 and isinstance(extent, int) and extent < 2**31
    dtype = torch.int32 if is_narrow else torch.int64

    def check(index: Expr) -> Expr:
        valid = (index >= (-extent if wraps else 0)) & (index < extent)
        safe = Checked(dtype, index, valid, constant(0, dtype), code)
        return where(safe < 0, safe + extent, safe) if wraps else safe

    return indices.to(dtype).map(check)


def _kept(picked: Lazy, extent: Index) -> Lazy:
    """Checked indices in memory, in half the room where they fit."""
    return (picked.to(torch.int32) if isinstance(extent, int) and extent < 2**31 else picked).keep()


def _is_gathered_again(x: Lazy, dim: int) -> bool:
    """Whether each of several rows is read lane by lane at the same indices, which are then best checked once."""
    return typical(x.numel) > typical(x.shape[dim]) > 1 and x.memory_order()[-1] == dim


def _looked_up(x: Lazy, source: Callable[[Shape], Sequence[Index]]) -> Element:
    """Read `x` at `source(index)`. The load is masked if `x` may be empty at run time, when even index 0 is invalid."""
    if x.quantised is None:  # a quantised table is decoded only where it is read
        x.keep_unless_cheap()
    return lambda index: guarded(is_less(0, x.numel), x[source(index)], 0)


def at_least_1d(x: Lazy) -> Lazy:
    return x if x.ndim else x.reshape((1,))


@lowers(aten.embedding)
def embedding(table: Lazy, indices: Lazy, *_: Any) -> Element:
    rows = checked(indices, table.shape[0])
    offer_packed_rows(table)
    return _looked_up(table, lambda index: (index_of(rows[index[:-1]], table.shape[0]), index[-1]))


@lowers(aten.index_select.default)
def index_select(x: Lazy, dim: int, indices: Lazy) -> Element:
    x = at_least_1d(x)
    dim %= x.ndim
    picked = checked(at_least_1d(indices), x.shape[dim])
    if _is_gathered_again(x, dim):
        picked = _kept(picked, x.shape[dim])
    if dim == 0:
        offer_packed_rows(x)
    return _looked_up(x, lambda index: replaced(index, dim, index_of(picked[((index or (0,))[dim],)], x.shape[dim])))


@lowers(aten.gather.default)
def gather(x: Lazy, dim: int, indices: Lazy, sparse_grad: bool = False) -> Element:
    x = at_least_1d(x)
    dim %= x.ndim
    indices = at_least_1d(indices)
    picked = (checked if _distinct(indices).shape == indices.shape else _checked_once)(indices, x.shape[dim])
    return _looked_up(x, lambda index: replaced(index or (0,), dim, index_of(picked[index or (0,)], x.shape[dim])))


class _Advanced:
    """NumPy's advanced indexing: the shape of `x[indices]`, and where each of its elements is in `x`."""

    def __init__(self, x: Lazy, indices: Sequence[Lazy | None], stores: bool) -> None:
        given = {dim: tensor for dim, tensor in enumerate(indices) if tensor is not None}
        if any(tensor.dtype in (torch.bool, torch.uint8) for tensor in given.values()):
            raise Unsupported
        self.x, common = x, broadcast_shape([tensor.shape for tensor in given.values()])
        self.picks = {dim: checked(tensor, x.shape[dim], wraps=True) for dim, tensor in given.items()}
        first = min(given) if max(given) - min(given) + 1 == len(given) else 0
        self.picked = slice(first, first + len(common))
        others = [extent for dim, extent in enumerate(x.shape) if dim not in given]
        self.shape = (*others[:first], *common, *others[first:])
        for dim, tensor in self.picks.items():
            # A table that a formula gives, as in resizing, would otherwise be worked out and checked for each use.
            is_table = not loads_in(tensor.sample()) and 1 < typical(tensor.numel) < typical(product(self.shape))
            is_kept = stores or is_table or (len(given) == 1 and _is_gathered_again(x, dim))
            self.picks[dim] = (_kept(tensor, x.shape[dim]) if is_kept else tensor).expand(common)

    def source(self, index: Shape) -> list[Index]:
        others = iter(index[: self.picked.start] + index[self.picked.stop :])
        return [
            index_of(self.picks[dim][index[self.picked]], extent) if dim in self.picks else next(others)
            for dim, extent in enumerate(self.x.shape)
        ]


@lowers(aten.index.Tensor, aten._unsafe_index.Tensor)
def index(x: Lazy, indices: Sequence[Lazy | None]) -> Element:
    return _looked_up(x, _Advanced(x, indices, stores=False).source)


def scattered(x: Lazy, values: Lazy, place: Callable[[Shape], Sequence[Index]], combine: str | None) -> Lazy:
    """`x` with each of `values` put at `place(index)`. Its indices are stored first, so a bad one changes nothing."""
    if 0 in values.shape:
        return x
    if combine in ("add", "mul") and x.dtype in HALF_TYPES:  # a running sum in bfloat16 stops growing after 256 terms
        return scattered(x.map(Expr.widened), values.to(x.dtype), place, combine)
    if typical(values.numel) < typical(x.numel):  # else it is cheaper to copy `x`
        values = read_before(x, values)
    axes = axes_for(values.shape)
    where_to = place(positions(axes))
    # An axis that indexes a dimension directly writes a different element on each iteration, so it can run in parallel.
    apart = {axis: dim for axis in axes for dim, at in enumerate(where_to) if terms_of(at) == terms_of(axis.index)}
    # If `x` is a constant, lay it out with the values' innermost axis innermost, so that the stores are whole vectors.
    inside = None if loads_in(x.sample()) or not apart else apart.get(axes[values.memory_order()[-1]])
    result = updatable(x, None if inside is None else sorted(range(x.ndim), key=lambda dim: dim == inside))
    target = result[where_to]
    serial = tuple(axis for axis in axes if axis not in apart)
    parallel = domains.in_memory_order(list(apart), target.index)
    current().add(_routed(Scatter(parallel, serial, target, values.to(x.dtype).sample(), combine)))
    return stored(result)


def _routed(scatter: Scatter) -> Scatter:
    """Sort the updates by destination first, if that is the way to give all the threads work."""
    lowering = current()
    owners = scatter.owners_wanted(lowering.target)
    if owners == 1:
        return scatter
    parallel, destination = scatter.rows()
    order, starts = (lowering.allocate(shape, torch.int64) for shape in route_shapes(parallel, scatter.serial, owners))
    routes = Routes(parallel, scatter.serial, owners, order.buffer, starts.buffer)
    lowering.add(Routing(routes, destination))
    return scatter.with_(routes=routes)


@lowers(aten.index_put, aten._unsafe_index_put)
def index_put(x: Lazy, indices: Sequence[Lazy | None], values: Lazy, accumulate: bool = False) -> Lazy:
    mask = indices[0] if len(indices) == 1 else None
    if mask is not None and mask.dtype == torch.bool and mask.shape == x.shape[: mask.ndim]:
        trailing = x.ndim - mask.ndim
        picked = max(values.ndim - trailing, 0)
        if product(values.shape[:picked]) == 1:  # the same values go wherever the mask is true
            value, mask = values.reshape(values.shape[picked:]).to(x.dtype), mask.reshape(mask.shape + (1,) * trailing)
            return pointwise(where, mask, (x + value).to(x.dtype) if accumulate else value, x)
    advanced = _Advanced(x, indices, stores=True)
    values = values.reshape(values.shape[max(values.ndim - len(advanced.shape), 0) :])
    return scattered(x, values.expand(advanced.shape), advanced.source, "add" if accumulate else None)


def _scatter(x: Lazy, dim: int, indices: Lazy, source: Any, combine: str | None) -> Lazy:
    if 0 in indices.shape:
        return x
    x, indices = at_least_1d(x), at_least_1d(indices)
    dim %= x.ndim
    picked = _checked_once(indices, x.shape[dim])
    if isinstance(source, Lazy):
        values = at_least_1d(source).reindex(indices.shape, lambda index: index)
    else:
        values = full(indices.shape, source, x.dtype)
    if combine is None and indices.shape == replaced(x.shape, dim, 1) and x.as_view() is None:
        # One value for each row of a tensor not yet computed, as in a one-hot or a loss's gradient: a select will do.
        places = Lazy(x.shape, picked.dtype, lambda index: value_of(index[dim]).to(picked.dtype))
        return pointwise(
            lambda place, pick, new, old: where(place.eq(pick), new, old), places, picked, values.to(x.dtype), x
        )
    return scattered(x, values, lambda index: replaced(index, dim, index_of(picked[index], x.shape[dim])), combine)


def _distinct(indices: Lazy) -> Lazy:
    """The indices without their repeats: an extent of 1 in each dimension that they were expanded along."""
    axes, element = axes_for(indices.shape), indices.sample()
    return indices.reindex([axis.extent if axis in element.leaves else 1 for axis in axes], lambda index: index)


def _checked_once(indices: Lazy, extent: Index) -> Lazy:
    """Check and store indices, but not again for each position of a dimension that they were expanded along."""
    return _kept(checked(_distinct(indices), extent), extent).expand(indices.shape)


@lowers(aten.scatter.src, aten.scatter.value, aten.scatter.reduce, aten.scatter.value_reduce)
def scatter(x: Lazy, dim: int, indices: Lazy, source: Any, reduce: str | None = None) -> Lazy:
    return _scatter(x, dim, indices, source, _COMBINATIONS[reduce] if reduce else None)


@lowers(aten.scatter_add.default)
def scatter_add(x: Lazy, dim: int, indices: Lazy, source: Lazy) -> Lazy:
    return _scatter(x, dim, indices, source, "add")


@lowers(aten.scatter_reduce.two)
def scatter_reduce(x: Lazy, dim: int, indices: Lazy, source: Lazy, reduce: str, include_self: bool = True) -> Lazy:
    if reduce == "mean":
        if not x.dtype.is_floating_point:
            raise Unsupported
        counts = _scatter(full(x.shape, include_self, torch.int64), dim, indices, 1, "add")
        sums = scatter_reduce(x, dim, indices, source, "sum", include_self)
        return pointwise(lambda total, count: total / maximum(count, 1), sums, counts)
    start = x if include_self else _scatter(x, dim, indices, identity_of(_COMBINATIONS[reduce], x.dtype), None)
    return _scatter(start, dim, indices, source, _COMBINATIONS[reduce])


@lowers(aten.embedding_dense_backward)
def embedding_backward(
    gradient: Lazy, indices: Lazy, rows: Index, padding_row: Index, scale_by_frequency: bool
) -> Lazy:
    require_shape(indices, gradient.shape[:-1])
    picked = checked(indices, rows).keep()
    values = Lazy(
        gradient.shape, gradient.dtype, lambda i: where(picked[i[:-1]].eq(value_of(padding_row)), 0, gradient[i])
    )
    values = values.map(Expr.widened)
    zeros = full(expected().shape, 0, values.dtype)
    sums = scattered(zeros, values, lambda index: (index_of(picked[index[:-1]], rows), index[-1]), "add")
    if not scale_by_frequency:
        return sums
    ones = full(picked.shape, 1, torch.int64)
    counts = scattered(full((rows, 1), 0, torch.int64), ones, lambda index: (index_of(picked[index], rows), 0), "add")
    return sums / counts.map(lambda count: maximum(count, 1))


@lowers(ops.sum_ranges)
def sum_ranges(terms: Lazy, starts: Lazy, stops: Lazy) -> Lazy:
    (rows, width), (count,) = terms.shape, starts.shape
    require_shape(stops, starts.shape)
    axes = Axis("range", count), Axis("row", rows), Axis("column", width)
    (number, row, column), sums = positions(axes), current().allocate((count, width), terms.dtype)
    ends = starts[[number]].to(torch.int64), stops[[number]].to(torch.int64)
    current().add(RangeSums(*axes, ends, terms[row, column], sums[number, column]))
    return stored(sums)
