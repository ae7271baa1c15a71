"""A 3 x 3 convolution in tiles of 2 x 2 outputs, with half the multiplications and the accuracy of a direct sum.

Winograd's F(2, 3) makes each output from its own window alone, but multiplies each input there by sums of several taps.
That is as good as the direct sum unless a large input meets a small tap. So two more products over the channels guard
each tile and filter:

    above = sum of (the tile's largest input) * (all the filter's taps together)     bounds what Winograd adds up
    below = sum of (its emptiest window's inputs together) * (the smallest tap)      is less than the direct sum's terms

All are magnitudes. Where `above` is not finite, or is many times `below`, the tile is summed directly. So it is if its
sums turn out to be large and to cancel, since the roundings of a long sum grow with its total, and if integers that a
direct sum holds exactly could outgrow float32's digits.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import torch

from ipu_dynamo.codegen.loops.builder import Kernel, address_of
from ipu_dynamo.codegen.loops.expressions import Buffer, Load, is_less
from ipu_dynamo.codegen.loops.indices import (
    Axis,
    Index,
    Shape,
    ceil_divide,
    extents,
    product,
    round_up,
    typical,
    unflatten,
)
from ipu_dynamo.codegen.loops.nodes import substitute
from ipu_dynamo.codegen.target import Cpu
from ipu_dynamo.lowering.kernels.gemm.register_tile import Left, Submatrix, TileShape, multiply
from ipu_dynamo.lowering.kernels.statements import WithEpilogue, run_statements
from ipu_dynamo.lowering.kernels.winograd import points
from ipu_dynamo.lowering.kernels.winograd.panel import Operands, planes, sum_safe_tiles
from ipu_dynamo.lowering.kernels.winograd.points import GUARDS, OUTPUTS, POINTS, TAPS


class GuardedWinograd(WithEpilogue):
    axes: tuple[Axis, ...]  # image, row, column, channel
    group: Axis
    taps: tuple[Axis, ...]  # those of any further dimensions, down, across, input channel of the group
    patch: Load  # at all but the channel, and linear in the row, the column and their taps
    panels: Buffer  # `[group][panel][*taps][column]`
    magnitudes: Buffer  # `[group][panel][the taps together, the smallest][depth][column]`
    dilation: tuple[int, ...]
    shape: TileShape
    tile_block: int
    column_block: int

    @property
    def result_axes(self) -> tuple[Axis, ...]:
        return self.axes

    @property
    def depth(self) -> int:
        return typical(self.taps[0].extent * self.taps[3].extent)

    @property
    def filters(self) -> int:
        """Of each group."""
        return typical(self.axes[3].extent // self.group.extent)

    @property
    def grid(self) -> Shape:
        images, *space, _ = extents(self.axes)
        return images, *(tiles_along(extent, step) for extent, step in zip(space, self.dilation))

    def operations(self) -> Index:
        return self.flops() + product(extents(self.axes)) * self.statement_cost()

    def flops(self) -> Index:
        """Tiles that are summed directly do more."""
        return 2 * (POINTS + GUARDS) * product(self.grid) * self.depth * self.axes[3].extent

    def cycles(self, target: Cpu) -> Index:
        return self.operations() // (4 * target.lanes())

    def emit(self, k: Kernel, tile: Index, target: Cpu) -> Index:
        tile_blocks = ceil_divide(product(self.grid), self.tile_block)
        blocks = tile_blocks, self.group.extent, ceil_divide(self.filters, self.column_block)
        tile_block, group, column_block = map(k.pinned, unflatten(tile, blocks))
        block = _Block(k, self, tile_block * self.tile_block, group)
        first, width = column_block * self.column_block, self.shape.columns
        block.transform_inputs()
        with k.loop(ceil_divide(k.block_length(first, self.column_block, self.filters), width)) as position:
            panel = k.pinned(first // width + position)
            safe = block.sum_safe_tiles(panel)
            with k.when(is_less(safe, block.count)):
                block.sum_directly(panel, safe)
            block.finish(panel)
        return product(blocks)


def tiles_along(outputs: Index, dilation: int) -> Index:
    """A tile's two outputs are as far apart as the taps, so they pair up within each of `dilation` interleaved rows."""
    length, longer = outputs // dilation, outputs % dilation  # this many rows have one more
    return (dilation - longer) * ceil_divide(length, 2) + longer * ceil_divide(length + 1, 2)


class _Block:
    """Some tiles, whose transformed inputs serve one panel of filters after another."""

    def __init__(self, k: Kernel, work: GuardedWinograd, first: Index, group: Index) -> None:
        self.k, self.work, self.first, self.group, self.shape = k, work, first, group, work.shape
        most, width, self.lanes = work.tile_block, work.shape.columns, work.shape.lanes
        self.count = k.block_length(first, most, product(work.grid))
        self.row_stride = work.depth + 16 * (work.depth % 256 == 0)
        self.inputs = planes(k, POINTS + GUARDS, most * self.row_stride)
        self.results, self.order = k.scratch(most * OUTPUTS * width, torch.float32), k.scratch(most + 1, torch.int64)
        self.corners = [k.scratch(most, torch.int64) for _ in work.grid]  # each tile's image, row and column

    def _patch(self, place: Sequence[Index], taps: Sequence[Index] = (0, 0, 0, 0)) -> Load:
        work = self.work
        return substitute(work.patch, dict(zip((*work.axes[:3], work.group, *work.taps), (*place, self.group, *taps))))

    def _corner(self, row: Index) -> list[Index]:
        """The image, row and column of the first output for a row of the results."""
        tile = self.k.size(self.order[row])
        return [self.k.size(table[tile]) for table in self.corners]

    def _has_second(self, corner: Sequence[Index]) -> list[Index]:
        """For down and across: 1 if the tile has a second output that way, and 0 where the result ends first."""
        edges = zip(corner[1:], extents(self.work.axes[1:3]), self.work.dilation)
        return [
            1 if extent % (2 * step) == 0 else self.k.size(is_less(at + step, extent).to(torch.int64))
            for at, extent, step in edges
        ]

    def _output_place(self, corner: Sequence[Index], i: Index, j: Index) -> list[Index]:
        (image, top, left), (down, across) = corner, self.work.dilation
        return [image, top + i * down, left + j * across]

    def transform_inputs(self) -> None:
        k, work, inputs = self.k, self.work, self.inputs
        runs, _, _, channels = extents(work.taps)
        with k.loop(self.count) as tile:
            image, *numbers = map(k.pinned, unflatten(self.first + tile, work.grid))
            corner = image, *(k.pinned(n // step * 2 * step + n % step) for n, step in zip(numbers, work.dilation))
            for table, position in zip(self.corners, corner):
                k.store(table, tile, position)
            # Only the second output reads the fourth pixel. Without it, the first stands in, and sways no guard.
            down, across = ((0, 1, 2, 3 * second) for second in self._has_second(corner))
            with k.loop(runs) as run:
                for channel, _ in k.vector_loop(channels, self.lanes):
                    pixels = [[self._patch(corner, (run, i, j, channel)) for j in across] for i in down]
                    place = tile * self.row_stride + run * channels + channel
                    values = [*points.of_inputs(k, pixels), *points.guards_of(k, pixels)]
                    for point, value in enumerate(values):
                        k.store(inputs.buffer, point * inputs.stride + place, value)

    def _panel(self, whole: Buffer, panel: Index, rows: int) -> Buffer:
        """It has this many `rows` for each step of the depth."""
        columns = self.group * round_up(self.work.filters, self.shape.columns) + panel * self.shape.columns
        return self.k.pointer(address_of(whole, columns * rows * self.work.depth), whole.dtype)

    def sum_safe_tiles(self, panel: Index) -> Index:
        work, inputs = self.work, self.inputs
        weights = self._panel(work.panels, panel, TAPS), self._panel(work.magnitudes, panel, GUARDS)
        sizes = inputs.stride, self.row_stride, self.count, work.depth, work.taps[3].extent
        return sum_safe_tiles(self.k, self.shape, Operands(inputs.buffer, *weights, self.results, self.order, *sizes))

    def sum_directly(self, panel: Index, safe: Index) -> None:
        k, work, width = self.k, self.work, self.shape.columns
        *taps, channels = extents(work.taps)
        doubtful = k.pinned(self.count - safe)
        row_offsets, run_offsets = (k.scratch(size, torch.int64) for size in (work.tile_block * OUTPUTS, product(taps)))
        with k.loop(doubtful) as row:
            corner = self._corner(safe + row)
            down, across = ((0, second) for second in self._has_second(corner))
            for output, (i, j) in enumerate(itertools.product(down, across)):
                k.store(row_offsets, row * OUTPUTS + output, self._patch(self._output_place(corner, i, j)).index)
        with k.loop(product(taps)) as run:
            offset = self._patch((0, 0, 0), (*unflatten(run, taps), 0)).index - self._patch((0, 0, 0)).index
            k.store(run_offsets, run, offset)
        left = Left(work.patch.buffer, row_offsets, run_offsets, doubtful * OUTPUTS, product(taps), channels, 1)
        weights = Submatrix(self._panel(work.panels, panel, TAPS), 0, width)
        multiply(k, self.shape, left, weights, Submatrix(self.results, safe * OUTPUTS * width, width), 0)

    def finish(self, panel: Index) -> None:
        k, work, width = self.k, self.work, self.shape.columns
        together = width if work.has_light_epilogue() else self.lanes
        with k.loop(self.count) as row:
            corner = self._corner(row)
            with k.loops([1 + second for second in self._has_second(corner)]) as (i, j):
                for count in k.blocks(panel, width, work.filters):
                    for column, _ in k.vector_loop(count, together):
                        channel = self.group * work.filters + panel * width + column
                        at = dict(zip(work.axes, (*self._output_place(corner, i, j), channel)))
                        total = self.results[(row * OUTPUTS + 2 * i + j) * width + column]
                        run_statements(k, work.statements, at, {work.sums: total})
