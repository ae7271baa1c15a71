"""Convolutions whose groups are no wider than a vector. There is no product to make: vectors run along the channels."""

from __future__ import annotations

import operator
from collections.abc import Callable

import torch

from ipu_dynamo.codegen.loops.expressions import Expr, compute_type
from ipu_dynamo.codegen.loops.indices import Index, Shape, axes_for, positions, product, typical
from ipu_dynamo.lowering.kernels.depthwise import Depthwise
from ipu_dynamo.lowering.kernels.gemm.register_tile import LONGEST_SUM
from ipu_dynamo.lowering.kernels.statements import Statement
from ipu_dynamo.lowering.tensors.context import current
from ipu_dynamo.lowering.tensors.lazy import Lazy, stored
from ipu_dynamo.lowering.tensors.reduce import reduce
from ipu_dynamo.lowering.tensors.windows import channels_last

_UNROLLED_TAPS = 49
_STRIP_TAPS = range(3, 32)  # in a row of a depthwise filter; with fewer, the weights all stay in registers anyway


def is_narrow(weight: Lazy, groups: Index, columns: Index) -> bool:
    """`columns` is the number of outputs along the last dimension."""
    (outs, ins, *taps), lanes = weight.shape, current().target.lanes(compute_type(weight.dtype))
    if groups != 1 and ins == 1:
        return True
    if not all(isinstance(extent, int) for extent in (outs, ins, groups, columns, *taps)):
        return False
    width, depth, row = typical(outs // groups), typical(product([ins, *taps])), typical(taps[-1])
    is_square = groups != 1 and width == ins and width < lanes and lanes % width == 0
    # A product one vector wide loads a value for each multiplication. A strip uses each value for a row of taps.
    is_one_vector = width == lanes and row > 1 and depth <= LONGEST_SUM
    return (is_square or is_one_vector) and row < _STRIP_TAPS.stop


def correlate(patches: Lazy, weight: Lazy, groups: Index) -> Lazy:
    """`[batch, in, *outputs, *taps]` with `[out, in / groups, *taps]`, as `[batch, out, *outputs]`."""
    (outs, ins, *taps), ndim = weight.shape, weight.ndim
    # Each vector of channels has its weights together. Rows that are a power of two apart would fight for cache sets.
    lanes = current().target.lanes(patches.dtype)
    width = lanes if ins != 1 and outs % lanes == 0 else outs
    blocks = weight.to(patches.dtype).reshape((outs // width, width, ins, *taps))
    filters = stored(blocks.store_dense([0, *range(2, ndim + 1), 1])).reshape(weight.shape)
    shape = (patches.shape[0], outs, *patches.shape[2:ndim], ins, *taps)

    def factors(index: Shape) -> tuple[Expr, Expr]:
        (batch, out, *place), (within, *tap) = index[:ndim], index[ndim:]
        return patches[(batch, out // (outs // groups) * ins + within, *place, *tap)], filters[(out, within, *tap)]

    # Neighbours in a strip also share the work of converting each input.
    is_worth_strips = taps[-1] in _STRIP_TAPS or (patches.sample().cost > 0 and taps[-1] == 2)
    if ins != 1 or groups == 1 or (isinstance(shape[ndim - 1], int) and is_worth_strips):
        return _in_strips(shape, factors, patches.dtype)
    products = Lazy(shape, patches.dtype, lambda index: operator.mul(*factors(index)))
    return reduce(products, range(ndim, len(shape)), "add", _UNROLLED_TAPS).reshape(shape[:ndim])


def _in_strips(shape: Shape, factors: Callable[[Shape], tuple[Expr, Expr]], dtype: torch.dtype) -> Lazy:
    """`shape` is `[batch, out, *outputs, in of the group, *taps]`."""
    lowering, axes, ndim = current(), axes_for(shape, "d"), (len(shape) + 1) // 2
    result, sums = lowering.allocate(shape[:ndim], dtype, channels_last(ndim)), lowering.stand_in(dtype)
    store = Statement(result[positions(axes[:ndim])], sums[0])
    ordered = tuple(axes[dim] for dim in channels_last(ndim))
    within, *outer, last = axes[ndim:]
    lowering.add(Depthwise((store,), sums, ordered, (*outer, within, last), *factors(positions(axes))))
    return stored(result)
