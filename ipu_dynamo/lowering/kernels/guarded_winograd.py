"""A 3 x 3 convolution in tiles of 2 x 2 outputs, with half the multiplications and the accuracy of a direct sum.

Winograd's F(2, 3) makes each output from its own window alone, but multiplies each input there by sums of several taps.
That is as good as the direct sum unless a large input meets a small tap. So two more products over the channels guard
each tile and filter:

    above = sum of (the tile's largest input) * (all the filter's taps together)     bounds what Winograd adds up
    below = sum of (its emptiest window's inputs together) * (the smallest tap)      is less than the direct sum's terms

All are magnitudes. Where `above` is not finite, or is many times `below`, the tile is summed directly. So it is if its
sums turn out to be large and to cancel, since the roundings of a long sum grow with its total.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence

import torch

from ipu_dynamo.codegen.loops.builder import Kernel, address_of
from ipu_dynamo.codegen.loops.expressions import (
    TRUE,
    Buffer,
    Expr,
    Load,
    Local,
    all_of,
    apply,
    fma,
    fold_lanes,
    is_less,
    value_of,
    where,
)
from ipu_dynamo.codegen.loops.indices import Axis, Index, Shape, ceil_divide, extents, product, typical, unflatten
from ipu_dynamo.codegen.loops.nodes import substitute
from ipu_dynamo.codegen.target import Cpu
from ipu_dynamo.lowering.counting import bytes_touched
from ipu_dynamo.lowering.kernels.gemm.register_tile import Left, Submatrix, TileShape, multiply
from ipu_dynamo.lowering.kernels.gemm.slabs import vectors_of
from ipu_dynamo.lowering.kernels.gemm.tiling import even_block
from ipu_dynamo.lowering.kernels.statements import WithEpilogue, run_statements

POINTS, GUARDS, TAPS, OUTPUTS = 16, 2, 9, 4  # of a tile
_ABOVE, _BELOW = POINTS, POINTS + 1
# These keep an output within about 64 epsilons of its own terms, which a long direct sum can lose too.
_MOST_TERMS = 80  # `above` over `below`. In trained networks it is mostly 20 to 60
_MOST_SUM = 8  # the largest sum over `below` or, if that is more, over the smallest output
_GROWTH = 4  # a transformed input is at most this many times the largest
_HUGE = 1e37  # sums below this are far from overflowing
_SLAB_BYTES = 96 << 10  # of transformed weights at a time
_LIGHT_EPILOGUE = 12

Grid = Sequence[Sequence[Expr]]


class GuardedWinograd(WithEpilogue):
    axes: tuple[Axis, ...]  # image, row, column, channel
    taps: tuple[Axis, ...]  # those of any further dimensions, down, across, input channel
    patch: Load  # at all but the channel, and linear in the row, the column and their taps
    panels: Buffer  # `[panel][*taps][column]`
    magnitudes: Buffer  # `[panel][the taps together, the smallest][depth][column]`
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

    def bytes(self) -> Index:
        return bytes_touched(self, self.buffers())

    def emit(self, k: Kernel, tile: Index, target: Cpu) -> Index:
        blocks = ceil_divide(product(self.grid), self.tile_block), ceil_divide(self.axes[3].extent, self.column_block)
        tile_block, column_block = map(k.pinned, unflatten(tile, blocks))
        block, first, width = (
            _Block(k, self, tile_block * self.tile_block),
            column_block * self.column_block,
            self.shape.columns,
        )
        block.transform_inputs()
        with k.loop(ceil_divide(k.block_length(first, self.column_block, self.axes[3].extent), width)) as position:
            panel = k.pinned(first // width + position)
            ranking = _Ranking(k, block.order, block.count)
            hopeful = block.guard(panel, ranking)
            with k.when(is_less(0, hopeful)):
                block.multiply_points(panel, hopeful)
                block.transform_sums(hopeful, ranking)
            safe = k.size(ranking.front)
            with k.when(is_less(safe, block.count)):
                block.sum_directly(panel, safe)
            block.finish(panel)
        return product(blocks)


def tiles_along(outputs: Index, dilation: int) -> Index:
    """A tile's two outputs are as far apart as the taps."""
    return sum(ceil_divide(outputs - phase, 2 * dilation) for phase in range(dilation))


class _Ranking:
    """Fills a table of tiles with the finished ones from its front, and the doubtful ones from its back."""

    def __init__(self, k: Kernel, order: Buffer, count: Index) -> None:
        self.k, self.order = k, order
        self.front, self.back = k.variable(value_of(0)), k.variable(value_of(count - 1))

    def add(self, tile: Index, is_safe: Expr, table: Buffer, length: Local) -> None:
        """Append a safe tile to `table`. Both places are written, which is harmless and needs no branch."""
        k, step = self.k, self.k.let(is_safe.to(torch.int64))
        k.store(table, k.size(length), tile)
        k.store(self.order, k.size(self.back), tile)
        k.assign(length, length + step)
        k.assign(self.back, self.back + step - 1)


class _Block:
    """Some tiles, whose transformed inputs serve one panel of filters after another."""

    def __init__(self, k: Kernel, work: GuardedWinograd, first: Index) -> None:
        self.k, self.work, self.first, self.shape = k, work, first, work.shape
        most, width, self.lanes = work.tile_block, work.shape.columns, work.shape.lanes
        self.count = k.block_length(first, most, product(work.grid))
        self.slab = even_block(work.depth, _SLAB_BYTES / (POINTS * width * 4), 4)
        self.row_stride = work.depth + 16 * (work.depth % 256 == 0)
        self.inputs = self._planes(POINTS + GUARDS, most * self.row_stride)
        self.weights, self.sums = self._planes(POINTS, self.slab * width), self._planes(POINTS + GUARDS, most * width)
        self.results = k.scratch(most * OUTPUTS * width, torch.float32)
        self.corners = [k.scratch(most, torch.int64) for _ in work.grid]  # each tile's image, row and column
        self.hopeful, self.order = (k.scratch(most, torch.int64) for _ in range(2))  # the tiles of `sums` and `results`
        self.row_offsets = k.scratch(most * OUTPUTS, torch.int64)
        self.one_run, self.each_tap = k.scratch(1, torch.int64), k.scratch(product(extents(work.taps[:3])), torch.int64)
        k.store(self.one_run, 0, 0)

    def _planes(self, count: int, size: int) -> Submatrix:
        """A row for each point. An odd number of cache lines in each keeps them out of each other's sets."""
        stride = (-(-size // 16) | 1) * 16
        return Submatrix(self.k.scratch(count * stride, torch.float32), 0, stride)

    def _patch(self, place: Sequence[Index], taps: Sequence[Index] = (0, 0, 0, 0)) -> Load:
        return substitute(self.work.patch, dict(zip((*self.work.axes[:3], *self.work.taps), (*place, *taps))))

    def _corner(self, row: Index) -> list[Index]:
        """The image, row and column of the first output for a row of the results."""
        tile = self.k.size(self.order[row])
        return [self.k.size(table[tile]) for table in self.corners]

    def _seconds(self, corner: Sequence[Index]) -> list[Index]:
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
            down, across = ((0, 1, 2, 3 * second) for second in self._seconds(corner))
            with k.loop(runs) as run:
                for channel, _ in k.vector_loop(channels, self.lanes):
                    pixels = [[self._patch(corner, (run, i, j, channel)) for j in across] for i in down]
                    place = tile * self.row_stride + run * channels + channel
                    values = [*_both_ways(k, _of_inputs, pixels), *_guards_of(pixels)]
                    for point, value in enumerate(values):
                        k.store(inputs.buffer, point * inputs.stride + place, value)

    def _left(self, point: Index, rows: Index, first_step: Index, steps: Index) -> Left:
        start = self.k.pointer(address_of(self.inputs.buffer, point * self.inputs.stride + first_step), torch.float32)
        return Left(start, self.row_offsets, self.one_run, rows, 1, steps, 1)

    def _sums_at(self, point: Index) -> Submatrix:
        return Submatrix(self.sums.buffer, point * self.sums.stride, self.shape.columns)

    def _sum(self, point: int, row: Index, column: Index) -> Expr:
        return self.sums.buffer[point * self.sums.stride + row * self.shape.columns + column]

    def guard(self, panel: Index, ranking: _Ranking) -> Index:
        """List the tiles that pass with all the panel's filters as `hopeful`, and return their number."""
        k, depth, width = self.k, self.work.depth, self.shape.columns
        with k.loop(self.count) as tile:
            k.store(self.row_offsets, tile, tile * self.row_stride)
        with k.loop(GUARDS) as guard:
            magnitudes = Submatrix(self.work.magnitudes, (panel * GUARDS + guard) * depth * width, width)
            left, ahead = (
                self._left(POINTS + guard, self.count, 0, depth),
                magnitudes.from_column(GUARDS * depth * width),
            )
            multiply(k, self.shape, left, magnitudes, self._sums_at(POINTS + guard), 0, ahead)

        hopeful = k.variable(value_of(0))
        with k.loop(self.count) as tile:
            bounds = [(self._sum(_ABOVE, tile, at), self._sum(_BELOW, tile, at)) for at in vectors_of(self.shape)]
            passes = all_of((above <= below * (_MOST_TERMS * _GROWTH)) & (above < _HUGE) for above, below in bounds)
            ranking.add(tile, fold_lanes("and", passes, self.lanes), self.hopeful, hopeful)
        return k.size(hopeful)

    def multiply_points(self, panel: Index, rows: Index) -> None:
        k, depth, width = self.k, self.work.depth, self.shape.columns
        with k.loop(rows) as row:
            k.store(self.row_offsets, row, self.hopeful[row] * self.row_stride)
        with k.loop(ceil_divide(depth, self.slab)) as slab:
            first = slab * self.slab
            steps = k.block_length(first, self.slab, depth)
            self._transform_weights(panel, first, steps)
            is_last = ~is_less(first + self.slab, depth)
            following = k.size(where(is_last, self._weight_at(panel + 1, 0), self._weight_at(panel, first + self.slab)))
            with k.loop(POINTS) as point:
                weights = Submatrix(self.weights.buffer, point * self.weights.stride, width)
                tap = k.shorter(point, TAPS - 1)  # meanwhile the next slab is fetched, a tap at a time
                ahead = Submatrix(self.work.panels, following + tap * self.work.taps[3].extent * width, width)
                multiply(
                    k, self.shape, self._left(point, rows, first, steps), weights, self._sums_at(point), first, ahead
                )

    def _weight_at(self, panel: Index, step: Index, tap: int = 0) -> Index:
        runs, _, _, channels = extents(self.work.taps)
        run, channel = unflatten(step, (runs, channels))
        return (((panel * runs + run) * TAPS + tap) * channels + channel) * self.shape.columns

    def _transform_weights(self, panel: Index, first: Index, steps: Index) -> None:
        k, panels, weights = self.k, self.work.panels, self.weights
        with k.loop(steps) as step:
            for column, _ in k.vector_loop(self.shape.columns, self.lanes):
                taps = [panels[self._weight_at(panel, first + step, tap) + column].widened() for tap in range(TAPS)]
                for point, value in enumerate(_both_ways(k, _of_taps, [taps[:3], taps[3:6], taps[6:]])):
                    k.store(weights.buffer, point * weights.stride + step * self.shape.columns + column, value)

    def transform_sums(self, rows: Index, ranking: _Ranking) -> None:
        k, width = self.k, self.shape.columns
        with k.loop(rows) as row:
            tile, start = k.size(self.hopeful[row]), k.size(ranking.front) * OUTPUTS * width
            passes = k.variable(TRUE, self.lanes)
            for column, _ in k.vector_loop(width, self.lanes):
                points = [[k.let(self._sum(4 * i + j, row, column)) for j in range(4)] for i in range(4)]
                outputs = [k.let(value) for value in _both_ways(k, _of_sums, points)]
                own_terms = _extreme("max", [self._sum(_BELOW, tile, column), _extreme("min", map(abs, outputs))])
                k.assign(passes, passes & (_largest_sum(points) <= own_terms * _MOST_SUM))
                for number, value in enumerate(outputs):
                    k.store(self.results, start + number * width + column, value)
            ranking.add(tile, fold_lanes("and", passes, self.lanes), self.order, ranking.front)

    def sum_directly(self, panel: Index, safe: Index) -> None:
        k, work, width = self.k, self.work, self.shape.columns
        *taps, channels = extents(work.taps)
        doubtful = k.pinned(self.count - safe)
        with k.loop(doubtful) as row:
            corner = self._corner(safe + row)
            down, across = ((0, second) for second in self._seconds(corner))
            for output, (i, j) in enumerate(itertools.product(down, across)):
                k.store(self.row_offsets, row * OUTPUTS + output, self._patch(self._output_place(corner, i, j)).index)
        with k.loop(product(taps)) as run:
            offset = self._patch((0, 0, 0), (*unflatten(run, taps), 0)).index - self._patch((0, 0, 0)).index
            k.store(self.each_tap, run, offset)
        left = Left(work.patch.buffer, self.row_offsets, self.each_tap, doubtful * OUTPUTS, product(taps), channels, 1)
        weights = Submatrix(work.panels, self._weight_at(panel, 0), width)
        multiply(k, self.shape, left, weights, Submatrix(self.results, safe * OUTPUTS * width, width), 0)

    def finish(self, panel: Index) -> None:
        k, work, width = self.k, self.work, self.shape.columns
        together = width if work.statement_cost() <= _LIGHT_EPILOGUE else self.lanes
        with k.loop(self.count) as row:
            corner = self._corner(row)
            with k.loops([1 + second for second in self._seconds(corner)]) as (i, j):
                for count in k.blocks(panel, width, work.axes[3].extent):
                    for column, _ in k.vector_loop(count, together):
                        at = dict(zip(work.axes, (*self._output_place(corner, i, j), panel * width + column)))
                        total = self.results[(row * OUTPUTS + 2 * i + j) * width + column]
                        run_statements(k, work.statements, at, {work.sums: total})


def _both_ways(k: Kernel, transform: Callable[..., list[Expr]], grid: Grid) -> list[Expr]:
    """A transform of each row and then of each column, with the results row by row."""
    rows = [[k.let(value) for value in transform(*row)] for row in grid]
    return [value for row in zip(*(transform(*column) for column in zip(*rows))) for value in row]


def _of_inputs(a: Expr, b: Expr, c: Expr, d: Expr) -> list[Expr]:
    return [a - c, b + c, c - b, d - b]


def _of_taps(a: Expr, b: Expr, c: Expr) -> list[Expr]:
    """The middle two are twice the usual, since halving their sums is free."""
    return [a, a + c + b, a + c - b, c]


def _of_sums(a: Expr, b: Expr, c: Expr, d: Expr) -> list[Expr]:
    return [fma(b + c, 0.5, a), fma(b - c, 0.5, d)]


def _guards_of(pixels: Grid) -> tuple[Expr, Expr]:
    """The inputs' factors of `above` and `below`."""

    def windows(a: Expr, b: Expr, c: Expr, d: Expr) -> list[Expr]:
        return [b + c + a, b + c + d]

    sizes = [[abs(pixel) for pixel in row] for row in pixels]
    sums = [total for column in zip(*(windows(*row) for row in sizes)) for total in windows(*column)]
    return _extreme("max", itertools.chain(*sizes)) * _GROWTH, _extreme("min", sums)


def _largest_sum(points: Grid) -> Expr:
    """As it counts in an output."""

    def largest(a: Expr, b: Expr, c: Expr, d: Expr) -> Expr:
        return _extreme("max", [a, d, _extreme("max", [b, c]) * 0.5])

    return largest(*(largest(*map(abs, row)) for row in points))


def _extreme(which: str, magnitudes: Iterable[Expr]) -> Expr:
    """By their bits, which is quick and counts a NaN as the largest."""
    bits = (value.bits_as(torch.int32) for value in magnitudes)
    return functools.reduce(functools.partial(apply, which), bits).bits_as(torch.float32)
