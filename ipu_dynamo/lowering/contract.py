"""Sums of products of lazy tensors, as tasks for the product kernel. Matmuls and convolutions all come here."""

from __future__ import annotations

from ipu_dynamo.lowering.context import current
from ipu_dynamo.lowering.kernels import tiling
from ipu_dynamo.lowering.kernels.nest import Statement
from ipu_dynamo.lowering.kernels.packing import Pack, is_adjacent
from ipu_dynamo.lowering.kernels.product import Product, ProductAxes
from ipu_dynamo.lowering.kernels.register_tile import TileShape
from ipu_dynamo.lowering.lazy import Lazy, full, stored
from ipu_dynamo.lowering.loops.expressions import Buffer, Expr, Load, compute_type
from ipu_dynamo.lowering.loops.indices import (
    Axis,
    Computed,
    extents,
    positions,
    round_up,
    stride_along,
    terms_of,
    typical,
)
from ipu_dynamo.lowering.loops.nodes import descendants, leaves_of, of_type, substitute

_FEW_ROWS = 16  # up to here, packing the right operand costs more than it saves
_SHORT_STRIDE = 256  # bytes between the rows of an operand that is as good as packed
_REPACKED_ROWS = 1200  # from here, one shared packing beats one for each block of rows


def contract(left: Lazy, right: Lazy, batch_inside: bool = False) -> Lazy:
    """`[batch, row, run, step]` times `[batch, run, step, column]`, as `[batch, row, column]` in the compute type.

    The left operand is read where it is if its address is linear in the step. With `batch_inside`, the result is
    laid out as `[row, batch, column]`.
    """
    lowering, dtype = current(), compute_type(left.dtype)
    (batches, rows, runs, steps), columns = left.shape, right.shape[3]
    if 0 in (*left.shape, columns):
        return full((batches, rows, columns), 0, dtype)
    names = "batch", "row", "column", "run", "step"
    axes = ProductAxes(*map(Axis, names, (batches, rows, columns, runs, steps)))
    left_load = _left_in_memory(left.to(dtype), axes)
    right_element = right.keep_unless_cheap()[positions((axes.batch, axes.run, axes.step, axes.column))]

    sizes = tiling.Sizes(*(max(typical(extent), 1) for extent in extents(axes.parts)))
    shape = tiling.choose_tile(sizes.rows, sizes.columns, dtype, lowering.target)
    mode = _choose_mode(left_load, right_element, axes, shape)
    is_streamed = False
    if mode == tiling.PACKED:
        # Few rows are bound by the traffic in weights, so half types stay narrow for them.
        right_element = _packed(right_element if sizes.rows <= _FEW_ROWS else right_element.to(dtype), axes, shape)
    elif mode == tiling.DOT:
        shape = tiling.dot_tile(dtype, lowering.target)
    elif mode == tiling.DIRECT:
        is_streamed = _row_bytes(right_element, axes) > _SHORT_STRIDE
    can_cut = mode != tiling.LOCAL or runs == 1 or _is_blockwise_packable(right_element, axes)
    blocks = tiling.choose_tiling(sizes, mode, shape, dtype.itemsize, can_cut, is_streamed, lowering.target)

    result = lowering.allocate((batches, rows, columns), dtype, (1, 0, 2) if batch_inside else None)
    place = result[positions((axes.batch, axes.row, axes.column))]
    sums = Buffer(f"sums{lowering.number()}", dtype)
    lowering.levels[sums] = lowering.level_of(())
    lowering.add(Product((Statement(place, sums[0]),), axes, left_load, right_element, sums, blocks))
    return stored(result)


def _is_plain(element: Expr) -> bool:
    return isinstance(element, Load) and element.mask is None and not of_type(Computed, descendants(element))


def _left_in_memory(left: Lazy, axes: ProductAxes) -> Load:
    at = positions((axes.batch, axes.row, axes.run, axes.step))
    element = left.keep()[at]
    if isinstance(element, Load) and _is_plain(element) and stride_along(element.index, axes.step) is not None:
        mixed = (leaves_of(atoms) for atoms, _ in terms_of(element.index))
        if not any(axes.run in leaves and not leaves.isdisjoint((axes.batch, axes.row)) for leaves in mixed):
            return element
    return left.store_dense(range(4))[at]


def _row_bytes(right: Expr, axes: ProductAxes) -> int:
    assert isinstance(right, Load)
    return abs(typical(stride_along(right.index, axes.step) or 0)) * right.dtype.itemsize


def _is_blockwise_packable(right: Expr, axes: ProductAxes) -> bool:
    return any(
        is_adjacent(lambda index, axis=axis: substitute(right, {axis: index})) for axis in (axes.column, axes.step)
    )  # type: ignore[misc]


def _choose_mode(left: Load, right: Expr, axes: ProductAxes, shape: TileShape) -> str:
    rows = typical(axes.row.extent)
    if current().is_reused(leaves_of((right, extents(axes.parts[2:]), axes.batch.extent))):
        return tiling.PACKED
    if isinstance(right, Load) and _is_plain(right):
        column, run, step = (stride_along(right.index, axis) for axis in (axes.column, axes.run, axes.step))
        is_matrix = None not in (column, step) and (axes.run.extent == 1 or run == step * axes.step.extent)  # type: ignore[operator]
        if is_matrix and column == 1 and axes.column.extent % shape.columns == 0:
            if rows <= shape.rows or (_row_bytes(right, axes) <= _SHORT_STRIDE and right.dtype == left.dtype):
                return tiling.DIRECT
        both_adjacent = step == 1 and stride_along(left.index, axes.step) == 1 and axes.run.extent == 1
        if is_matrix and both_adjacent and (rows <= _FEW_ROWS or typical(axes.column.extent) < shape.lanes):
            return tiling.DOT
    return tiling.PACKED if rows >= _REPACKED_ROWS else tiling.LOCAL


def _packed(right: Expr, axes: ProductAxes, shape: TileShape) -> Load:
    packed_axes = axes.batch, axes.run, axes.step, axes.column
    panels = current().allocate((*extents(packed_axes[:3]), round_up(axes.column.extent, shape.columns)), right.dtype)
    current().add(Pack(packed_axes, right, shape, panels.buffer))
    return panels.buffer[0]
