"""Products of a lazy tensor with a banded matrix, along one dimension."""

from collections.abc import Callable

import torch

from ipu_dynamo.codegen.loops.expressions import Expr, Load, as_expr, compute_type
from ipu_dynamo.codegen.loops.indices import Axis, Index, axes_for, positions, product, typical
from ipu_dynamo.lowering.kernels.banded import BandedSum
from ipu_dynamo.lowering.tensors.context import current
from ipu_dynamo.lowering.tensors.lazy import Lazy, replaced, stored

_SHORTEST_VECTOR = 4


def banded_sum(x: Lazy, dim: int, ranges: Lazy, weight: Callable[[Index, Index], Expr] | None = None) -> Lazy:
    """Element `i` along `dim` is the sum of `weight(i, j) * x[j]` for `j` from `ranges[0, i]` up to `ranges[1, i]`.

    The ranges must lie within `x`. Half types give float32.
    """
    order, dtype = _order_for_vectors(x, dim), compute_type(x.dtype)
    x = stored(x.store() if order == _memory_order(x) else x.store_dense(order))
    shape = replaced(x.shape, dim, ranges.shape[1])
    result = current().allocate(shape, dtype, order)

    # As many of the innermost dimensions as lie evenly in memory become one. If there is none, it has the extent 1.
    place = order.index(dim)
    source, target = x.permute(order), stored(result).permute(order)
    cut = next(cut for cut in range(place + 1, x.ndim + 1) if _joined(source, cut).as_view() is not None)
    source, target = _joined(source, cut), _joined(target, cut)

    axes, term = axes_for(target.shape), Axis("term", x.shape[dim])
    index = positions(axes)
    start, stop = (ranges[side, index[place]].to(torch.int64) for side in (0, 1))
    factor = as_expr(weight(index[place], term.index) if weight else 1, dtype)
    value = source[replaced(index, place, term.index)].to(dtype)
    terms = typical(x.shape[dim]) // max(typical(shape[dim]), 1) + 1
    sums = target[index]
    assert isinstance(sums, Load)
    current().add(BandedSum(axes, term, start, stop, factor, value, sums, terms))
    return stored(result)


def _joined(x: Lazy, first: int) -> Lazy:
    return x.reshape((*x.shape[:first], product(x.shape[first:])))


def _memory_order(x: Lazy) -> list[int]:
    return sorted(x.memory_order(), key=lambda dim: x.shape[dim] != 1)


def _order_for_vectors(x: Lazy, dim: int) -> list[int]:
    """The order that `x` is in, unless that leaves too few elements inside `dim`: then another dimension goes last."""
    order = _memory_order(x)
    place = order.index(dim)
    if typical(product(x.shape[each] for each in order[place + 1 :])) >= _SHORTEST_VECTOR - 1:
        return order
    wide = [each for each in order[:place] if typical(x.shape[each]) >= _SHORTEST_VECTOR]
    if not wide:
        return order
    # Channels are what a convolution wants last.
    last = 1 if 1 in wide and typical(x.shape[1]) >= current().target.lanes() else wide[-1]
    return sorted(order, key=lambda each: each == last)
