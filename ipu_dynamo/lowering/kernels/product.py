"""The blocked product behind matmuls and convolutions, with a fused epilogue.

    result[batch, row, column] = sum over (run, step) of left[batch, row, run, step] * right[batch, run, step, column]

A tile sums a block of the result in scratch memory, then runs the epilogue's statements over it while it is in cache.
"""

from __future__ import annotations

import torch

from ipu_dynamo.lowering.kernels.packing import pack_panel
from ipu_dynamo.lowering.kernels.register_tile import Block, Left, dot_rows, multiply
from ipu_dynamo.lowering.kernels.statements import WithEpilogue, run_statements
from ipu_dynamo.lowering.kernels.tiling import DIRECT, DOT, PACKED, STREAMED, Tiling
from ipu_dynamo.lowering.llvm.target import Target
from ipu_dynamo.lowering.loops.builder import Kernel, address_of
from ipu_dynamo.lowering.loops.expressions import Expr, Load, is_less
from ipu_dynamo.lowering.loops.indices import Axis, Index, ceil_divide, extents, lane, product, stride_along, unflatten
from ipu_dynamo.lowering.loops.nodes import Node, substitute

_LIGHT_EPILOGUE = 12


class ProductAxes(Node):
    batch: Axis
    row: Axis
    column: Axis
    run: Axis
    step: Axis


class Product(WithEpilogue):
    axes: ProductAxes
    left: Load
    right: Expr  # when packed, a load of the first panel
    tiling: Tiling

    @property
    def result_axes(self) -> tuple[Axis, ...]:
        return self.axes.batch, self.axes.row, self.axes.column

    def operations(self) -> Index:
        return product(extents(self.result_axes)) * (2 * self.axes.run.extent * self.axes.step.extent)

    def cycles(self, target: Target) -> Index:
        batches, rows, columns, runs, steps = extents(self.axes.parts)
        return (
            batches * columns * (runs * steps * (rows + 4) + 2 * rows * self.statement_cost()) // (2 * target.lanes())
        )

    def emit(self, k: Kernel, tile: Index, target: Target) -> Index:
        axes, tiling = self.axes, self.tiling
        row_blocks = ceil_divide(axes.row.extent, tiling.row_block)
        column_blocks = ceil_divide(axes.column.extent, tiling.column_block)
        if tiling.columns_first:
            batch, column_block, row_block = unflatten(tile, (axes.batch.extent, column_blocks, row_blocks))
        else:
            batch, row_block, column_block = unflatten(tile, (axes.batch.extent, row_blocks, column_blocks))
        batch, row_block, column_block = (k.pinned(index) for index in (batch, row_block, column_block))
        block = _Block(k, self, batch, row_block * tiling.row_block, column_block * tiling.column_block)
        block.sum()
        block.finish()
        return axes.batch.extent * row_blocks * column_blocks

    def __repr__(self) -> str:
        axes = ", ".join(f"{axis} < {axis.extent}" for axis in self.axes.parts)
        lines = [f"product {axes}, {self.tiling}:", f"{self.sums} = sum of {self.left} * {self.right}"]
        return "\n  ".join([*lines, *map(repr, self.statements)])


class _Block:
    def __init__(self, k: Kernel, work: Product, batch: Index, first_row: Index, first_column: Index) -> None:
        self.k, self.work, self.axes, self.tiling = k, work, work.axes, work.tiling
        self.batch, self.first_row, self.first_column = batch, first_row, first_column
        self.rows = k.block_length(first_row, self.tiling.row_block, self.axes.row.extent)
        self.columns = k.block_length(first_column, self.tiling.column_block, self.axes.column.extent)
        # The padding keeps a stride that is a power of two from piling a tile's rows into one cache set.
        self.stride = (
            self.tiling.column_block + 16 * (self.tiling.column_block % 256 == 0) + 4 * (self.tiling.mode == DOT)
        )
        self.sums = k.scratch(self.tiling.row_block * self.stride, work.left.dtype)

    def _left_index(self, row: Index, run: Index, step: Index) -> Index:
        axes = self.axes
        return substitute(self.work.left.index, {axes.batch: self.batch, axes.row: row, axes.run: run, axes.step: step})

    def _right(self, run: Index, step: Index, column: Index) -> Expr:
        axes = self.axes
        return substitute(
            self.work.right, {axes.batch: self.batch, axes.run: run, axes.step: step, axes.column: column}
        )

    def sum(self) -> None:
        k, axes, size = self.k, self.axes, self.tiling.depth_block
        row_offsets = k.scratch(self.tiling.row_block, torch.int64)
        with k.loop(self.rows) as row:
            k.store(row_offsets, row, self._left_index(self.first_row + row, 0, 0))

        runs, steps = axes.run.extent, axes.step.extent
        cut = axes.step if runs == 1 else axes.run
        most = (runs, steps) if size is None else (1, size) if cut is axes.step else (size, steps)
        run_offsets = k.scratch(most[0], torch.int64)
        with k.loop(1 if size is None else ceil_divide(cut.extent, size)) as number:
            first_run = first_step = number * (size or 0)
            if size is not None and cut is axes.step:
                first_run, steps = 0, k.block_length(first_step, size, steps)
            elif size is not None:
                first_step, runs = 0, k.block_length(first_run, size, runs)
            with k.loop(runs) as run:
                k.store(run_offsets, run, self._left_index(0, first_run + run, first_step) - self._left_index(0, 0, 0))
            step_stride = stride_along(self.work.left.index, axes.step)
            assert step_stride is not None
            left = Left(self.work.left.buffer, row_offsets, run_offsets, self.rows, runs, steps, step_stride)
            self._multiply(left, first_run, first_step, product(most), is_less(0, number))

    def _staged(self, left: Left, most_depth: Index) -> Left:
        """A copy of the block in strips that are one vector of rows wide, which a tile then reads in order."""
        k, lanes, row_block = self.k, self.tiling.shape.lanes, self.tiling.row_block
        strip = (most_depth + 2) * lanes  # the margin keeps the strips out of each other's cache sets
        strips = k.scratch(row_block // lanes * strip, left.buffer.dtype)
        row_offsets, run_offsets = k.scratch(row_block, torch.int64), k.scratch(1, torch.int64)
        k.store(run_offsets, 0, 0)
        for row, _ in k.vector_loop(row_block, lanes):
            k.store(row_offsets, row, row // lanes * strip + row % lanes)
        with k.loop(left.runs) as run:
            start = k.read(left.run_offsets[run])
            with k.loop(left.steps) as step:
                for row, width in k.vector_loop(left.rows, lanes):
                    source = start + step * left.step_stride + k.read(left.row_offsets[row - lane(width)]) + lane(width)
                    place = row // lanes * strip + (run * left.steps + step) * lanes + row % lanes
                    k.store(strips, place, left.buffer[source])
        return Left(strips, row_offsets, run_offsets, left.rows, 1, left.runs * left.steps, lanes)

    def _multiply(self, left: Left, first_run: Index, first_step: Index, most_depth: Index, accumulate: Expr) -> None:
        k, axes, shape, right = self.k, self.axes, self.tiling.shape, self.work.right
        if self.tiling.mode == DOT:
            out = Block(self.sums, 0, self.stride)
            dot_rows(k, shape, left, self._in_place(0, 0, self.first_column, axes.column), self.columns, out)
            return
        depth_block = left.runs, left.steps
        if self.tiling.stages_left:
            left = self._staged(left, most_depth)
        with k.loop(ceil_divide(self.columns, shape.columns)) as number:
            column = self.first_column + number * shape.columns
            ahead = None
            if self.tiling.mode == PACKED:
                assert isinstance(right, Load)
                depth, panels = axes.run.extent * axes.step.extent, ceil_divide(axes.column.extent, shape.columns)
                start = (self.batch * panels * shape.columns + column) * depth
                start += (first_run * axes.step.extent + first_step) * shape.columns
                panel = Block(right.buffer, start, shape.columns)
                ahead = address_of(right.buffer, start + depth * shape.columns)
            elif self.tiling.mode in (DIRECT, STREAMED):
                panel = self._in_place(first_run, first_step, column, axes.step)
            else:
                panel = Block(k.scratch(most_depth * shape.columns, left.buffer.dtype), 0, shape.columns)

                def source(run: Index, step: Index, column: Index) -> Expr:
                    return self._right(first_run + run, first_step + step, column).widened()

                pack_panel(k, shape, source, depth_block, (column, axes.column.extent), panel)
                if isinstance(right, Load) and stride_along(right.index, axes.column) == most_depth:
                    ahead = address_of(right.buffer, self._in_place(0, 0, column + shape.columns, axes.column).start)
            multiply(k, shape, left, panel, Block(self.sums, number * shape.columns, self.stride), accumulate, ahead)

    def _in_place(self, run: Index, step: Index, column: Index, strided: Axis) -> Block:
        first, right = self._right(run, step, column), self.work.right
        assert isinstance(first, Load) and isinstance(right, Load)
        return Block(first.buffer, first.index, stride_along(right.index, strided) or 0)

    def finish(self) -> None:
        k, axes, width = self.k, self.axes, self.tiling.shape.lanes
        if self.work.statement_cost() <= _LIGHT_EPILOGUE and self.columns % (2 * width) == 0:
            width *= 2
        with k.loop(self.rows) as row:
            for column, _ in k.vector_loop(self.columns, width):
                at = {axes.batch: self.batch, axes.row: self.first_row + row, axes.column: self.first_column + column}
                run_statements(k, self.work.statements, at, {self.work.sums: self.sums[row * self.stride + column]})
