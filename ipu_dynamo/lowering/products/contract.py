"""Sums of products of lazy tensors, as tasks for the product kernel. Matmuls and convolutions all come here."""

from __future__ import annotations

import torch

from ipu_dynamo.codegen.loops.expressions import Buffer, Expr, Load, compute_type
from ipu_dynamo.codegen.loops.indices import Axis, Index, extents, positions, round_up, stride_along, terms_of, typical
from ipu_dynamo.codegen.loops.nodes import leaves_of
from ipu_dynamo.ir.program import Panels
from ipu_dynamo.lowering.kernels.gemm import tiling
from ipu_dynamo.lowering.kernels.gemm.formats import WORD
from ipu_dynamo.lowering.kernels.gemm.matrix_unit import costs as unit_costs
from ipu_dynamo.lowering.kernels.gemm.matrix_unit.pieces import unpaired_pieces
from ipu_dynamo.lowering.kernels.gemm.operands import ProductAxes
from ipu_dynamo.lowering.kernels.gemm.packing import Pack
from ipu_dynamo.lowering.kernels.gemm.product import Product
from ipu_dynamo.lowering.kernels.gemm.register_tile import TileShape
from ipu_dynamo.lowering.kernels.gemm.slabs import Decoding
from ipu_dynamo.lowering.kernels.gemm.tiling import Reading
from ipu_dynamo.lowering.kernels.statements import Statement, reads_along
from ipu_dynamo.lowering.products import words
from ipu_dynamo.lowering.products.reading import FEW_ROWS, choose_reading, is_frozen, is_plain, sizes_of
from ipu_dynamo.lowering.tensors.context import FROZEN, current
from ipu_dynamo.lowering.tensors.lazy import Lazy, full, stored
from ipu_dynamo.lowering.tensors.reduce import total

_LONG_ROW = 2048
_SHALLOWEST_PART = 256
_DEEP = 2  # the depth for each thread, over the result's longer side


def contract(left: Lazy, right: Lazy, batch_inside: bool = False) -> Lazy:
    """`[batch, row, run, step]` times `[batch, run, step, column]`, as `[batch, row, column]` in the compute type.

    The left operand is read where it is if its address is linear in the step. With `batch_inside`, the result is
    laid out as `[row, batch, column]`.
    """
    dtype, columns = compute_type(left.dtype), right.shape[3]
    if 0 in (*left.shape, columns):
        return full((*left.shape[:2], columns), 0, dtype)
    axes = product_axes(left, columns)
    element = _right_element(right, axes)
    if words.can_pair(left.shape[3], left.dtype, right.dtype) and _is_worth_pairing(element, axes):
        single, axes = axes, axes.with_(step=Axis("step", left.shape[3] // 2))
        left_load, element = (
            left_in_words(left, single, axes),
            words.word_at(element, single.step, *positions([axes.step])),
        )
    else:
        left_load = left_in_memory(left.to(dtype), axes)
    pieces = 1 if left_load.dtype == WORD else unpaired_pieces(left.dtype, right.dtype)
    # Quantised weights that come here are decoded for each call: a float copy would take several times their memory.
    is_kept = right.quantised is None
    reading = choose_reading(left_load, element, axes, pieces, is_kept)
    if not is_frozen(element, axes) and (parts := _depth_parts(axes, reading.mode, reading.shape)) > 1:
        return _in_parts(left, right, parts)
    if reading.mode == tiling.PACKED:
        # Half types stay narrow where they are stored for good, are to be split, or are read by only a few rows.
        stays_narrow = (
            is_frozen(element, axes) or reading.shape.pieces or typical(axes.row.extent) <= reading.shape.lanes
        )
        element = packed(element if stays_narrow else element.widened(), axes, reading.shape, not is_kept)
        if not reading.shape.pieces:
            note_whole(element.buffer, right, reading.shape.columns, 2 if element.dtype == WORD else 1)
    return add_product(axes, left_load, element, reading, batch_inside)


def note_whole(panels: Buffer, right: Lazy, width: int, together: int, shift: int = 0) -> None:
    """If the panels hold every element of a weight, tell the device how, so that it can let go of the weight."""
    view = right.as_view() if current().level_of([panels]) == FROZEN else None
    if view is not None and view.fills_buffer and all(typical(stride) >= 0 for stride in view.strides):
        shape, strides = (tuple(map(typical, sizes)) for sizes in (view.shape, view.strides))
        current().packed[panels] = view.buffer, Panels(shape, strides, width, together, shift)  # type: ignore[arg-type]


def _depth_parts(axes: ProductAxes, mode: str, shape: TileShape) -> int:
    """Into how many separate sums to cut the depth, where dividing the result would serve the threads worse."""
    batches, rows, columns, runs, steps = extents(axes.parts)
    threads, cut = current().target.threads, steps if runs == 1 else runs
    if batches != 1 or not isinstance(cut, int):
        return 1
    rows, columns, depth = typical(rows), typical(columns), typical(runs * steps)
    tiles = -(-rows // (2 * shape.rows)) * -(-columns // shape.columns)
    # Whole rows of a streamed operand come from memory faster than each thread's slice of every row.
    is_streamed = mode == tiling.STREAMED and columns < _LONG_ROW * threads
    # In a deep product, as for a weight's gradient, each thread would read and pack one operand whole.
    is_deep = depth >= _DEEP * threads * max(rows, columns)
    wanted = threads if is_streamed or is_deep else threads // max(tiles, 1)
    most = min(wanted, cut, depth // _SHALLOWEST_PART, rows * columns * depth // tiling.LEAST_PIECE)
    return max(most, 1) if is_deep else next((parts for parts in range(most, 1, -1) if cut % parts == 0), 1)


def _in_parts(left: Lazy, right: Lazy, parts: int) -> Lazy:
    (_, rows, runs, steps), columns = left.shape, right.shape[3]
    dim = 3 if runs == 1 else 2
    length, rest = divmod(typical(left.shape[dim]), parts)

    def narrowed(start: int, count: int) -> tuple[Lazy, Lazy]:
        return left.narrow(dim, start, count), right.narrow(dim - 1, start, count)

    (a, b), depth = narrowed(0, length * parts), (1, length) if runs == 1 else (length, steps)
    sums = contract(a.reshape((rows, parts, *depth)).permute([1, 0, 2, 3]), b.reshape((parts, *depth, columns)))
    return total(sums, [0]) + contract(*narrowed(length * parts, rest)) if rest else total(sums, [0])


def contract_panels(left: Lazy, panels: Load, columns: Index, shape: TileShape) -> Lazy:
    """`contract` with `batch_inside`, for a right operand that is already packed for tiles of this shape."""
    axes = product_axes(left, columns)
    return add_product(axes, left_in_memory(left, axes), panels, Reading(tiling.PACKED, shape), True)


def tile_for(rows: Index, columns: Index, like: Lazy) -> TileShape:
    return tiling.choose_tile(
        max(typical(rows), 1), max(typical(columns), 1), compute_type(like.dtype), current().target
    )


def product_axes(left: Lazy, columns: Index) -> ProductAxes:
    batches, rows, runs, steps = left.shape
    return ProductAxes(*map(Axis, ("batch", "row", "column", "run", "step"), (batches, rows, columns, runs, steps)))


def add_product(
    axes: ProductAxes, left: Load, right: Expr, reading: Reading, batch_inside: bool, decoding: Decoding | None = None
) -> Lazy:
    lowering, sizes = current(), sizes_of(axes)
    if reading.shape.pieces:
        depth_varies = not isinstance(axes.run.extent * axes.step.extent, int)
        blocks = unit_costs.choose_tiling(sizes, reading, depth_varies, lowering.target)
    else:
        blocks = tiling.choose_tiling(sizes, reading, left.dtype.itemsize, lowering.target)
    result_axes = axes.batch, axes.row, axes.column
    is_scaled = decoding is not None and decoding.format.scale_type is not None
    dtype = torch.float32 if is_scaled else reading.shape.multiplier.sum_type(left.dtype)
    result = lowering.allocate(extents(result_axes), dtype, (1, 0, 2) if batch_inside else None)
    sums = lowering.stand_in(result.dtype)
    lowering.add(
        Product((Statement(result[positions(result_axes)], sums[0]),), sums, axes, left, right, blocks, decoding)
    )
    return stored(result)


def left_in_memory(left: Lazy, axes: ProductAxes) -> Load:
    at = positions((axes.batch, axes.row, axes.run, axes.step))
    element = left.keep()[at]
    if isinstance(element, Load) and is_plain(element) and stride_along(element.index, axes.step) is not None:
        mixed = (leaves_of(atoms) for atoms, _ in terms_of(element.index))
        if not any(axes.run in leaves and not leaves.isdisjoint((axes.batch, axes.row)) for leaves in mixed):
            return element
    rows_inside = reads_along(element, axes.row) and not reads_along(element, axes.step)
    return left.store_dense((0, 2, 3, 1) if rows_inside else range(4))[at]


def _is_worth_pairing(right: Expr, axes: ProductAxes) -> bool:
    """Few rows read live weights where they are."""
    return typical(axes.row.extent) > FEW_ROWS or current().is_reused(right.leaves)


def left_in_words(left: Lazy, single: ProductAxes, axes: ProductAxes) -> Load:
    """`single` has a step for each element, and `axes` one for each word."""
    element = words.word_at(left_in_memory(left, single), single.step, *positions([axes.step]))
    return element if isinstance(element, Load) else left_in_memory(words.in_words(left), axes)


def _right_element(right: Lazy, axes: ProductAxes) -> Expr:
    """Packing reads each element once, so it can compute them too, if it reads whole vectors."""
    at = positions((axes.batch, axes.run, axes.step, axes.column))
    if right.quantised is not None:
        return right[at]
    is_packed_once = typical(axes.row.extent) > 2 * FEW_ROWS and right[at].leaves.issuperset(
        axis for axis in (axes.batch, axes.run, axes.step) if axis.extent != 1
    )
    return (right if is_packed_once and reads_along(right[at], axes.column) else right.keep_unless_cheap())[at]


def packed(right: Expr, axes: ProductAxes, shape: TileShape, stays: bool = False) -> Load:
    packed_axes = axes.batch, axes.run, axes.step, axes.column
    panels = current().allocate((*extents(packed_axes[:3]), round_up(axes.column.extent, shape.columns)), right.dtype)
    current().add(Pack(packed_axes, right, shape, panels.buffer), stays)
    return panels.buffer[0]
