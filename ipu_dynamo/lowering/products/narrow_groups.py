"""Convolutions whose groups are no wider than a vector. There is no product to make: vectors run along the channels."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable

import torch

from ipu_dynamo.codegen.loops.expressions import Expr, Load, compute_type
from ipu_dynamo.codegen.loops.indices import (
    Axis,
    Index,
    Shape,
    axes_for,
    ceil_divide,
    extents,
    positions,
    product,
    typical,
)
from ipu_dynamo.lowering.kernels.depthwise import Depthwise
from ipu_dynamo.lowering.kernels.depthwise_gradient import DepthwiseGradient, Segments
from ipu_dynamo.lowering.kernels.gemm.register_tile import LONGEST_SUM
from ipu_dynamo.lowering.kernels.statements import Statement
from ipu_dynamo.lowering.tensors.context import current
from ipu_dynamo.lowering.tensors.lazy import Lazy, replaced, stored
from ipu_dynamo.lowering.tensors.reduce import reduce, total
from ipu_dynamo.lowering.tensors.windows import channels_last

_UNROLLED_TAPS = 49
_WIDEST_GRADIENT = 2  # vectors in a group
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
    turns = typical(ins) if groups != 1 and typical(outs // groups) < lanes else 1
    blocks = _for_turning_sums(weight, turns).to(patches.dtype).reshape((outs // width, width, ins, *taps))
    filters = stored(blocks.store_dense([0, *range(2, ndim + 1), 1])).reshape(weight.shape)
    shape = (patches.shape[0], outs, *patches.shape[2:ndim], ins, *taps)

    def factors(index: Shape) -> tuple[Expr, Expr]:
        (batch, out, *place), (within, *tap) = index[:ndim], index[ndim:]
        channel = out if turns > 1 else out // (outs // groups) * ins + within
        return patches[(batch, channel, *place, *tap)], filters[(out, within, *tap)]

    # Neighbours in a strip also share the work of converting each input.
    is_worth_strips = taps[-1] in _STRIP_TAPS or (patches.sample().cost > 0 and taps[-1] == 2)
    if ins != 1 or groups == 1 or (isinstance(shape[ndim - 1], int) and is_worth_strips):
        return _in_strips(shape, factors, patches.dtype, turns > 1)
    products = Lazy(shape, patches.dtype, lambda index: operator.mul(*factors(index)))
    return reduce(products, range(ndim, len(shape)), "add", _UNROLLED_TAPS).reshape(shape[:ndim])


def _for_turning_sums(weight: Lazy, turns: int) -> Lazy:
    """At turn `j`, the lane of a group's input `i` holds the sum of its output `i + j`, modulo the group's width."""
    if turns == 1:
        return weight
    return weight.reindex(weight.shape, lambda i: (i[0] // turns * turns + (i[0] + i[1]) % turns, i[0] % turns, *i[2:]))


def _in_strips(shape: Shape, factors: Callable[[Shape], tuple[Expr, Expr]], dtype: torch.dtype, turns: bool) -> Lazy:
    """`shape` is `[batch, out, *outputs, in of the group, *taps]`."""
    lowering, axes, ndim = current(), axes_for(shape, "d"), (len(shape) + 1) // 2
    result, sums = lowering.allocate(shape[:ndim], dtype, channels_last(ndim)), lowering.stand_in(dtype)
    store = Statement(result[positions(axes[:ndim])], sums[0])
    ordered = tuple(axes[dim] for dim in channels_last(ndim))
    within, *outer, last = axes[ndim:]
    taps = (within, *outer, last) if turns else (*outer, within, last)
    lowering.add(Depthwise((store,), sums, ordered, taps, *factors(positions(axes)), turns))
    return stored(result)


def has_narrow_gradient(weight_shape: Shape, groups: Index, dtype: torch.dtype) -> bool:
    """Whether the weights' gradient is better summed in vectors of channels than as a product for each group."""
    if not all(isinstance(extent, int) for extent in (*weight_shape, groups)):
        return False
    (outs, ins, *taps), lanes = map(typical, weight_shape), current().target.lanes(dtype)
    if groups != 1 and lanes % ins == 0:
        return True
    widest = lanes // 2 if current().target.has_matrix_unit and groups == 1 else lanes * _WIDEST_GRADIENT
    has_enough_sums = groups != 1 or math.prod(taps) > 2
    return ins % lanes == 0 and outs // typical(groups) <= widest and has_enough_sums


def weight_gradient(patches: Lazy, upstream: Lazy, groups: Index) -> Lazy:
    """`[batch, in, *outputs, *taps]` with `[batch, out, *outputs]`, as `[out, in / groups, *taps]`."""
    lowering, (images, outs, *space), channels = current(), upstream.shape, patches.shape[1]
    batch, channel, *outputs = axes_for((images, channels, *space), "d")
    taps = axes_for((outs // groups, *patches.shape[upstream.ndim :]), "t")
    segments, ins = Segments.of((batch, *outputs)), channels // groups
    in_each_part = segments.in_each_part(channels, lowering.target.threads)
    part = Axis("part", ceil_divide(product(segments.grid), in_each_part))

    at, (within, *tap) = positions((batch, channel, *outputs)), positions(taps)
    spreads = outs == channels and 1 < typical(ins) < lowering.target.lanes(patches.dtype)
    patch = patches[(*at, *tap)]
    factor = upstream[at if spreads else replaced(at, 1, at[1] // ins * (outs // groups) + within)]
    assert isinstance(patch, Load) and isinstance(factor, Load)
    sums = lowering.allocate(extents((part, *taps, channel)), patches.dtype)
    place = sums[positions((part, *taps, channel))]
    lowering.add(DepthwiseGradient(segments, in_each_part, part, channel, taps, patch, factor, place, spreads))
    by_groups, last = total(stored(sums), [0]).reshape((*extents(taps), groups, ins)), len(taps)
    return by_groups.permute([last, 0, last + 1, *range(1, last)]).reshape((outs, ins, *extents(taps[1:])))
