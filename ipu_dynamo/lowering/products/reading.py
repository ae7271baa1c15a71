"""Which unit multiplies a product, in what tiles, and how it reads the operands where they lie."""

from __future__ import annotations

from dataclasses import replace

import torch

from ipu_dynamo.codegen.loops.expressions import Expr, Load
from ipu_dynamo.codegen.loops.indices import Computed, Index, extents, stride_along, terms_of, typical
from ipu_dynamo.codegen.loops.nodes import Leaf, descendants, leaves_of, of_type
from ipu_dynamo.lowering.kernels.gemm import tiling
from ipu_dynamo.lowering.kernels.gemm.formats import WORD, Multiplier
from ipu_dynamo.lowering.kernels.gemm.matrix_unit import costs as unit_costs
from ipu_dynamo.lowering.kernels.gemm.matrix_unit.pieces import SIDE
from ipu_dynamo.lowering.kernels.gemm.operands import ProductAxes
from ipu_dynamo.lowering.kernels.gemm.register_tile import TileShape
from ipu_dynamo.lowering.kernels.gemm.tiling import Reading
from ipu_dynamo.lowering.kernels.statements import reads_along, strides_in_vector
from ipu_dynamo.lowering.tensors.context import FROZEN, current

FEW_ROWS = 16  # up to here, packing the right operand costs more than it saves
_SHORT_STRIDE = 256  # bytes between rows that still follow each other closely enough for the caches


def sizes_of(axes: ProductAxes) -> tiling.Sizes:
    rows = axes.row.extent
    fewest = None if isinstance(rows, int) else max(sum(abs(factor) for _, factor in terms_of(rows)), 1)
    return tiling.Sizes(*(max(typical(extent), 1) for extent in extents(axes.parts)), fewest)  # type: ignore[call-arg]


def is_plain(element: Expr) -> bool:
    return isinstance(element, Load) and element.mask is None and not of_type(Computed, descendants(element))


def choose_reading(left: Load, right: Expr, axes: ProductAxes, pieces: int, may_keep: bool) -> Reading:
    """`pieces` is how many the matrix unit would split each value into. Packing outlasts a call if it `may_keep`."""
    multiplier = Multiplier.BFLOAT16_PAIRS if left.dtype == WORD else Multiplier.FLOATS
    reading = _reading(left, right, axes, pieces, multiplier.sum_type(left.dtype), may_keep and _is_reused(right, axes))
    return replace(reading, shape=replace(reading.shape, multiplier=multiplier))


def _reading(left: Load, right: Expr, axes: ProductAxes, pieces: int, dtype: torch.dtype, is_reused: bool) -> Reading:
    sizes, target = sizes_of(axes), current().target
    if dtype == torch.float32 and _can_split(left, axes):
        mode = tiling.PACKED if is_reused else _matrix_unit_mode(right, axes)
        if unit_costs.gain(sizes, pieces, target, mode == tiling.PACKED and not is_reused) > 1:
            return Reading(mode, unit_costs.tile_shape(pieces))
    if is_reused and is_frozen(right, axes):
        shape = tiling.tile_for_any_rows(sizes.columns, dtype, target)
    else:
        shape = tiling.choose_tile(sizes.rows, sizes.columns, dtype, target)
    mode = tiling.PACKED if is_reused else _vector_unit_mode(left, right, axes, shape)
    # A convolution's weights in PyTorch's layout are transposed with all their taps together.
    can_cut = mode != tiling.LOCAL or sizes.runs == 1 or any(reads_along(right, a) for a in (axes.column, axes.step))
    shape = tiling.dot_tile(dtype, target) if mode == tiling.DOT else shape
    return Reading(mode, shape, _is_worth_staging(left, axes, shape), can_cut)


def _can_split(left: Load, axes: ProductAxes) -> bool:
    if stride_along(left.index, axes.step) == 1:
        return axes.run.extent == 1 or axes.step.extent % SIDE == 0
    return strides_in_vector([left.index], axes.row, SIDE) == [1]


def _matrix_unit_mode(right: Expr, axes: ProductAxes) -> str:
    column, step = _matrix_strides(right, axes)
    if 1 not in (column, step):
        return tiling.PACKED
    return tiling.DIRECT if column == 1 else tiling.DOT


def _vector_unit_mode(left: Load, right: Expr, axes: ProductAxes, shape: TileShape) -> str:
    rows, (column, step) = typical(axes.row.extent), _matrix_strides(right, axes)
    if isinstance(right, Load) and column == 1 and axes.column.extent % shape.columns == 0:
        is_close = _step_bytes(right, axes) <= _SHORT_STRIDE
        if rows <= shape.rows:
            return tiling.DIRECT if is_close else tiling.STREAMED
        if right.dtype == left.dtype and (step == shape.columns or (is_close and rows <= 2 * FEW_ROWS)):
            return tiling.DIRECT
    both_adjacent = step == 1 and stride_along(left.index, axes.step) == 1 and axes.run.extent == 1
    if both_adjacent and left.dtype != WORD and (rows <= FEW_ROWS or typical(axes.column.extent) < shape.lanes):
        return tiling.DOT
    # Threads that divide the rows would each pack the same panels, but they divide a batch first.
    is_staged = _is_worth_staging(left, axes, shape) and rows > 4 * FEW_ROWS
    is_shared = rows > tiling.LOCAL_ROWS or (is_staged and typical(axes.batch.extent) < current().target.threads)
    return tiling.PACKED if is_shared else tiling.LOCAL


def is_frozen(right: Expr, axes: ProductAxes) -> bool:
    return current().level_of(_depends_on(right, axes)) == FROZEN


def _is_reused(right: Expr, axes: ProductAxes) -> bool:
    return current().is_reused(_depends_on(right, axes))


def _depends_on(right: Expr, axes: ProductAxes) -> frozenset[Leaf]:
    return leaves_of((right, extents(axes.parts[2:]), axes.batch.extent))


def _matrix_strides(right: Expr, axes: ProductAxes) -> tuple[Index, Index] | tuple[None, None]:
    """Along the columns and the depth, if the right operand lies in memory as a matrix."""
    if isinstance(right, Load) and is_plain(right):
        column, run, step = (stride_along(right.index, axis) for axis in (axes.column, axes.run, axes.step))
        if column is not None and step is not None and (axes.run.extent == 1 or run == step * axes.step.extent):
            return column, step
    return None, None


def _step_bytes(load: Load, axes: ProductAxes) -> int:
    return abs(typical(stride_along(load.index, axes.step) or 0)) * load.dtype.itemsize


def _is_worth_staging(left: Load, axes: ProductAxes, shape: TileShape) -> bool:
    """A transposed left operand, as in a weight gradient, would cost a cache line for every step."""
    is_transposed = strides_in_vector([left.index], axes.row, shape.lanes) == [1]
    return (
        is_transposed and _step_bytes(left, axes) >= _SHORT_STRIDE // 2 and typical(axes.column.extent) > shape.columns
    )
