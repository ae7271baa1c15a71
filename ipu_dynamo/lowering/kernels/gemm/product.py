"""The blocked product behind matmuls and convolutions, with a fused epilogue.

    result[batch, row, column] = sum over (run, step) of left[batch, row, run, step] * right[batch, run, step, column]

A tile sums a block of the result in scratch memory, then runs the epilogue's statements over it while it is in cache.
"""

from __future__ import annotations

from ipu_dynamo.codegen.loops.builder import Kernel
from ipu_dynamo.codegen.loops.expressions import Buffer, Expr, Load, is_less
from ipu_dynamo.codegen.loops.indices import Axis, Index, ceil_divide, extents, product, stride_along, unflatten
from ipu_dynamo.codegen.loops.nodes import leaves_of, of_type, substitute
from ipu_dynamo.codegen.target import Cpu
from ipu_dynamo.lowering.counting import bytes_touched
from ipu_dynamo.lowering.kernels.gemm.decoding import sum_decoded
from ipu_dynamo.lowering.kernels.gemm.matrix_unit.block import sum_on_matrix_unit
from ipu_dynamo.lowering.kernels.gemm.matrix_unit.pieces import PRODUCTS
from ipu_dynamo.lowering.kernels.gemm.operands import Operands, Place, ProductAxes
from ipu_dynamo.lowering.kernels.gemm.register_tile import DOT_COLUMNS, Submatrix, dot_rows, multiply
from ipu_dynamo.lowering.kernels.gemm.shallow import is_shallow, tile_sums
from ipu_dynamo.lowering.kernels.gemm.slabs import Decoding
from ipu_dynamo.lowering.kernels.gemm.small_integers import sum_small_integers
from ipu_dynamo.lowering.kernels.gemm.tiling import DOT, PACKED, Tiling
from ipu_dynamo.lowering.kernels.statements import WithEpilogue, run_statements


class Product(WithEpilogue):
    axes: ProductAxes
    left: Load
    right: Expr  # when packed, a load of the first panel
    tiling: Tiling
    decoding: Decoding | None = None  # of panels that hold integers which the multiplier cannot take as they are
    repeats: int = 1  # how often a larger kernel runs it

    @property
    def result_axes(self) -> tuple[Axis, ...]:
        return self.axes.batch, self.axes.row, self.axes.column

    def operations(self) -> Index:
        return (
            product(extents(self.result_axes))
            * self.axes.run.extent
            * self.axes.step.extent
            * 2
            * self.tiling.shape.multiplier.steps
        )

    def unit(self) -> str:
        if self.tiling.shape.pieces:
            return "matrix bfloat16"
        return "vector " + str(self.tiling.shape.multiplier.operand_type or self.sums.dtype).removeprefix("torch.")

    def flops(self) -> Index:
        """The matrix unit multiplies several pieces of each value. The epilogue is left out."""
        pieces = self.tiling.shape.pieces
        return self.operations() * (len(PRODUCTS[pieces]) if pieces else 1)

    def bytes(self) -> Index:
        panels = of_type(Buffer, leaves_of((self.right, self.decoding))) if self.tiling.mode == PACKED else []
        return bytes_touched(self, self.buffers(), whole=panels)

    def cycles(self, target: Cpu) -> Index:
        batches, rows, columns, runs, steps = extents(self.axes.parts)
        return (
            batches * columns * (runs * steps * (rows + 4) + 2 * rows * self.statement_cost()) // (2 * target.lanes())
        )

    def grid(self) -> tuple[Index, Index, Index]:
        """How many tiles it has along the batch, the rows and the columns."""
        batches, rows, columns = extents(self.result_axes)
        return batches, ceil_divide(rows, self.tiling.row_block), ceil_divide(columns, self.tiling.column_block)

    def emit(self, k: Kernel, tile: Index, target: Cpu) -> Index:
        axes, tiling, (_, row_blocks, column_blocks) = self.axes, self.tiling, self.grid()
        if tiling.columns_first:
            batch, column_block, row_block = unflatten(tile, (axes.batch.extent, column_blocks, row_blocks))
        else:
            batch, row_block, column_block = unflatten(tile, (axes.batch.extent, row_blocks, column_blocks))
        batch, row_block, column_block = (k.pinned(index) for index in (batch, row_block, column_block))
        corner = batch, row_block * tiling.row_block, column_block * tiling.column_block
        _BlockEmitter(k, self, Operands(k, axes, self.left, self.right, tiling, corner), target).compute()
        return axes.batch.extent * row_blocks * column_blocks

    def __repr__(self) -> str:
        axes = ", ".join(f"{axis} < {axis.extent}" for axis in self.axes.parts)
        lines = [f"product {axes}, {self.tiling}:", f"{self.sums} = sum of {self.left} * {self.right}"]
        return "\n  ".join([*lines, *map(repr, self.statements)])


class _BlockEmitter:
    def __init__(self, k: Kernel, work: Product, operands: Operands, target: Cpu) -> None:
        self.k, self.work, self.axes, self.tiling, self.operands = k, work, work.axes, work.tiling, operands
        self.target = target
        self.has_light_epilogue = work.has_light_epilogue()

    def compute(self) -> None:
        tiling = self.tiling
        is_simple = tiling.mode == PACKED and tiling.depth_block is None and not tiling.stages_left
        is_simple = is_simple and self.work.decoding is None
        if tiling.shape.pieces:
            self._finish(sum_on_matrix_unit(self.operands, self._scratch_sums()))
        elif (result := self._plain_result()) is not None:
            self._sum(result)
        elif is_simple and self.has_light_epilogue and is_shallow(extents(self.axes.parts[1:]), self.work.repeats):
            self._finish_in_registers()
        else:
            self._finish(self._sum(self._scratch_sums()))

    def _scratch_sums(self) -> Submatrix:
        # The padding keeps a stride that is a power of two from piling a tile's rows into one cache set.
        width = self.tiling.column_block
        stride = width + 16 * (width % 256 == 0) + DOT_COLUMNS * (self.tiling.mode == DOT)
        return Submatrix(self.k.scratch(self.tiling.row_block * stride, self.work.sums.dtype), 0, stride)

    def _plain_result(self) -> Submatrix | None:
        """Where the sums go, if they can be stored straight from the registers."""
        axes, stored = self.axes, [statement for statement in self.work.statements if statement.is_stored]
        if len(stored) != 1 or not all(isinstance(statement.value, Load) for statement in self.work.statements):
            return None
        own = {self.work.sums, *(statement.target.buffer for statement in self.work.statements)}
        target, is_copy = (
            stored[0].target,
            all(load.buffer in own - {stored[0].target.buffer} for s in self.work.statements for load in s.value.loads),
        )
        row_stride, column_stride = (stride_along(target.index, axis) for axis in (axes.row, axes.column))
        fits = (
            self.tiling.mode != DOT
            and self.tiling.depth_block is None
            and axes.column.extent % self.tiling.shape.columns == 0
        )
        if not (is_copy and fits and column_stride == 1 and row_stride is not None):
            return None
        return Submatrix(target.buffer, substitute(target.index, self._at(0, 0)), row_stride)

    def _sum(self, sums: Submatrix) -> Submatrix:
        k, shape, operands = self.k, self.tiling.shape, self.operands
        if self.work.decoding is not None and self.work.decoding.stretch:
            return sum_small_integers(operands, self.work.decoding, sums, self.target.multiplies_bytes)
        if self.work.decoding is not None:
            return sum_decoded(operands, self.work.decoding, sums)
        for slab, left in operands.each_slab():
            if self.tiling.mode == DOT:
                dot_rows(k, shape, left, operands.stored_panel(Place(0, 0), self.axes.column), operands.columns, sums)
                continue
            if self.tiling.stages_left:
                left = operands.staged(left)
            with k.loop(operands.panels) as position:
                place = Place(slab, position)
                panel, ahead = operands.panel(place), operands.fetchable(operands.following(place))
                multiply(k, shape, left, panel, sums.from_column(position * shape.columns), is_less(0, slab), ahead)
        return sums

    def _finish(self, sums: Submatrix) -> None:
        k, width, columns = self.k, self.tiling.shape.lanes, self.operands.columns
        if self.has_light_epilogue and columns % (2 * width) == 0:
            width *= 2
        with k.loop(self.operands.rows) as row:
            for column, _ in k.vector_loop(columns, width):
                self._run_epilogue(row, column, sums.buffer[row * sums.stride + column])

    def _finish_in_registers(self) -> None:
        k, shape, operands = self.k, self.tiling.shape, self.operands
        first_tile, first_panel = operands.first_row // shape.rows, operands.first_column // shape.columns
        for _, left in operands.each_slab():
            with k.loops((ceil_divide(operands.rows, shape.rows), operands.panels)) as (down, across):
                top, edge, panel = down * shape.rows, across * shape.columns, operands.panel(Place(0, across))
                for height in k.blocks(first_tile + down, shape.rows, self.axes.row.extent):
                    for width in k.blocks(first_panel + across, shape.columns, self.axes.column.extent):
                        for row, column, total in tile_sums(k, shape, left, panel, top, (height, width)):
                            self._run_epilogue(top + row, edge + column, total)

    def _at(self, row: Index, column: Index) -> dict[Axis, Index]:
        operands = self.operands
        position = operands.batch, operands.first_row + row, operands.first_column + column
        return dict(zip(self.work.result_axes, position))

    def _run_epilogue(self, row: Index, column: Index, total: Expr) -> None:
        run_statements(self.k, self.work.statements, self._at(row, column), {self.work.sums: total})
