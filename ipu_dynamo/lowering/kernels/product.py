"""The blocked product behind matmuls and convolutions, with a fused epilogue.

    result[batch, row, column] = sum over (run, step) of left[batch, row, run, step] * right[batch, run, step, column]

A tile sums a block of the result in scratch memory, then runs the epilogue's statements over it while it is in cache.
"""

from __future__ import annotations

import dataclasses

import torch

from ipu_dynamo.lowering.kernels.packing import pack_panel
from ipu_dynamo.lowering.kernels.register_tile import DOT_COLUMNS, PAIR, Block, Left, dot_rows, multiply
from ipu_dynamo.lowering.kernels.shallow import is_shallow, tile_sums
from ipu_dynamo.lowering.kernels.statements import WithEpilogue, run_statements
from ipu_dynamo.lowering.kernels.tiling import DOT, LOCAL, PACKED, Tiling
from ipu_dynamo.lowering.llvm.target import Target
from ipu_dynamo.lowering.loops.builder import Kernel, address_of
from ipu_dynamo.lowering.loops.expressions import Buffer, Expr, Load, is_less, where
from ipu_dynamo.lowering.loops.indices import (
    Axis,
    Index,
    ceil_divide,
    extents,
    is_nonnegative,
    lane,
    product,
    round_up,
    stride_along,
    unflatten,
)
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
        return (
            product(extents(self.result_axes))
            * self.axes.run.extent
            * self.axes.step.extent
            * (4 if self.left.dtype == PAIR else 2)
        )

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
        if block.plain_result is None and not block.finishes_in_registers:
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
        self.plain_result = self._plain_result()
        is_simple = self.tiling.mode == PACKED and self.tiling.depth_block is None and not self.tiling.stages_left
        is_light = self.plain_result is None and work.statement_cost() <= _LIGHT_EPILOGUE
        self.finishes_in_registers = is_simple and is_light and is_shallow(*extents(self.axes.parts[1:]))
        # The padding keeps a stride that is a power of two from piling a tile's rows into one cache set.
        width = self.tiling.column_block
        stride = width + 16 * (width % 256 == 0) + DOT_COLUMNS * (self.tiling.mode == DOT)
        self.sums = self.plain_result or Block(k.scratch(self.tiling.row_block * stride, work.sums.dtype), 0, stride)

    def _plain_result(self) -> Block | None:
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
        corner = {axes.batch: self.batch, axes.row: self.first_row, axes.column: self.first_column}
        return Block(target.buffer, substitute(target.index, corner), row_stride)

    def _memory_of(self, load: Load) -> Buffer:
        return load.buffer if load.dtype == load.buffer.dtype else self.k.pointer(address_of(load.buffer), load.dtype)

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
        most = (runs, steps) if size is None else (1, size) if runs == 1 else (size, steps)
        run_offsets = k.scratch(most[0], torch.int64)
        with k.loop(self._depth_blocks()) as number:
            first_run, first_step = self._depth_start(number)
            if size is not None and runs == 1:
                steps = k.block_length(first_step, size, steps)
            elif size is not None:
                runs = k.block_length(first_run, size, runs)
            with k.loop(runs) as run:
                k.store(run_offsets, run, self._left_index(0, first_run + run, first_step) - self._left_index(0, 0, 0))
            step_stride = stride_along(self.work.left.index, axes.step)
            assert step_stride is not None
            left = Left(self._memory_of(self.work.left), row_offsets, run_offsets, self.rows, runs, steps, step_stride)
            self._multiply(left, number, product(most))

    def _depth_blocks(self) -> Index:
        size, cut = self.tiling.depth_block, (self.axes.step if self.axes.run.extent == 1 else self.axes.run).extent
        if size is None:
            return 1
        # Even an empty depth needs a block, to store its zeros.
        return ceil_divide(cut, size) if is_nonnegative(cut - 1) else cut // size + 1

    def _depth_start(self, number: Index) -> tuple[Index, Index]:
        """The first run and step of a block of the depth."""
        start = number * (self.tiling.depth_block or 0)
        return (0, start) if self.axes.run.extent == 1 else (start, 0)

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

    def _multiply(self, left: Left, number: Index, most_depth: Index) -> None:
        k, axes, shape, mode = self.k, self.axes, self.tiling.shape, self.tiling.mode
        if mode == DOT:
            dot_rows(k, shape, left, self._in_place(0, 0, self.first_column, axes.column), self.columns, self.sums)
            return
        if self.finishes_in_registers:
            self._multiply_and_finish(left)
            return
        depth, (first_run, first_step) = (left.runs, left.steps), self._depth_start(number)
        if self.tiling.stages_left:
            left = self._staged(left, most_depth)

        def source(run: Index, step: Index, column: Index) -> Expr:
            return self._right(first_run + run, first_step + step, column).widened()

        panels = ceil_divide(self.columns, shape.columns)
        with k.loop(panels) as position:
            column = self.first_column + position * shape.columns
            if mode == LOCAL:
                panel = Block(k.scratch(most_depth * shape.columns, left.buffer.dtype), 0, shape.columns)
                pack_panel(k, shape, source, depth, (column, axes.column.extent), panel)
            else:
                panel = self._panel(number, column)
            ahead = self._fetchable(*self._following(number, position, panels)) if mode in (LOCAL, PACKED) else None
            out = Block(self.sums.buffer, self.sums.start + position * shape.columns, self.sums.stride)
            multiply(k, shape, left, panel, out, is_less(0, number), ahead)

    def _multiply_and_finish(self, left: Left) -> None:
        k, axes, shape = self.k, self.axes, self.tiling.shape
        with k.loops((ceil_divide(self.rows, shape.rows), ceil_divide(self.columns, shape.columns))) as (down, across):
            top, edge = down * shape.rows, across * shape.columns
            panel = self._panel(0, self.first_column + edge)
            for height in k.blocks(self.first_row // shape.rows + down, shape.rows, axes.row.extent):
                for width in k.blocks(self.first_column // shape.columns + across, shape.columns, axes.column.extent):
                    for row, column, total in tile_sums(k, shape.lanes, left, panel, top, (height, width)):
                        self._run_epilogue(top + row, edge + column, total)

    def _run_epilogue(self, row: Index, column: Index, total: Expr) -> None:
        at = dict(zip(self.work.result_axes, (self.batch, self.first_row + row, self.first_column + column)))
        run_statements(self.k, self.work.statements, at, {self.work.sums: total})

    def _following(self, number: Index, position: Index, panels: Index) -> tuple[Index, Index]:
        """The depth block and first column of the panel that this thread is likely to need next."""
        k, blocks = self.k, self._depth_blocks()
        is_last = ~is_less(position + 1, panels)
        deeper = is_less(number + 1, blocks)
        number = 0 if blocks == 1 else k.size(where(is_last, where(deeper, number + 1, 0), number))
        position = position + 1 if blocks == 1 else k.size(where(is_last & deeper, 0, position + 1))
        return number, self.first_column + position * self.tiling.shape.columns

    def _panel(self, number: Index, column: Index) -> Block:
        axes, width, right = self.axes, self.tiling.shape.columns, self.work.right
        run, step = self._depth_start(number)
        if self.tiling.mode != PACKED:
            return self._in_place(run, step, column, axes.step)
        assert isinstance(right, Load)
        before = (self.batch * round_up(axes.column.extent, width) + column) * axes.run.extent * axes.step.extent
        return Block(right.buffer, before + (run * axes.step.extent + step) * width, width)

    def _fetchable(self, number: Index, column: Index) -> Block | None:
        """The memory that a panel is made from, if it has a shape that the register tile can prefetch."""
        axes, right = self.axes, self.work.right
        if not isinstance(right, Load):
            return None
        column_stride = stride_along(right.index, axes.column)
        if self.tiling.mode == PACKED or column_stride == 1:
            return self._panel(number, column)
        if self.tiling.depth_block is None and column_stride == axes.run.extent * axes.step.extent:
            return dataclasses.replace(self._panel(0, column), stride=self.tiling.shape.columns)
        return None

    def _in_place(self, run: Index, step: Index, column: Index, strided: Axis) -> Block:
        first, right = self._right(run, step, column), self.work.right
        assert isinstance(first, Load) and isinstance(right, Load)
        return Block(self._memory_of(first), first.index, stride_along(right.index, strided) or 0)

    def finish(self) -> None:
        k, width = self.k, self.tiling.shape.lanes
        if self.work.statement_cost() <= _LIGHT_EPILOGUE and self.columns % (2 * width) == 0:
            width *= 2
        with k.loop(self.rows) as row:
            for column, _ in k.vector_loop(self.columns, width):
                self._run_epilogue(row, column, self.sums.buffer[row * self.sums.stride + column])
