"""The routine that takes a block of transformed tiles through one panel of filters, and says which tiles were safe.

Its sizes are run-time arguments, so a machine compiles it once for all layers.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
from dataclasses import dataclass

import torch

from ipu_dynamo.codegen.loops.builder import Kernel, address_of
from ipu_dynamo.codegen.loops.expressions import (
    TRUE,
    Buffer,
    Expr,
    Local,
    all_of,
    fold_lanes,
    is_less,
    value_of,
    where,
)
from ipu_dynamo.codegen.loops.indices import Index, ceil_divide, typical
from ipu_dynamo.lowering.kernels.gemm.register_tile import Left, Submatrix, TileShape, matrix_parameter, multiply
from ipu_dynamo.lowering.kernels.gemm.slabs import vectors_of
from ipu_dynamo.lowering.kernels.gemm.tiling import even_block
from ipu_dynamo.lowering.kernels.winograd import points
from ipu_dynamo.lowering.kernels.winograd.points import GUARDS, OUTPUTS, POINTS, TAPS

MOST_TILES = 96  # in a block
_ABOVE, _BELOW = POINTS, POINTS + 1


@dataclass(frozen=True)
class Operands:
    inputs: Buffer  # `[point or guard][tile][depth]`
    panel: Buffer  # `[run][tap][channel][column]`, where the depth is the runs of channels
    magnitudes: Buffer  # `[guard][depth][column]`
    results: Buffer  # `[place in order][output][column]`
    order: Buffer  # the safe tiles, then the doubtful ones, then the number that are safe
    plane: Index  # from one point's inputs to the next
    row_stride: Index
    tiles: Index
    depth: Index
    channels: Index


def planes(k: Kernel, count: int, size: int) -> Submatrix:
    """A row for each point. An odd number of cache lines in each keeps them out of each other's sets."""
    stride = (-(-size // 16) | 1) * 16
    return Submatrix(k.scratch(count * stride, torch.float32), 0, stride)


def _deepest_slab(shape: TileShape) -> int:
    """The steps whose weights are transformed at a time. Each slab is a pass over the sums, and must stay in L2."""
    return 96 if shape.columns <= 32 else 64


def sum_safe_tiles(k: Kernel, shape: TileShape, operands: Operands) -> Index:
    """Fill `results` for the safe tiles, and return their number."""
    routine = _routine(shape, operands.panel.dtype, operands.depth != operands.channels)
    fields = (address_of(field) if isinstance(field, Buffer) else field for field in vars(operands).values())
    slab = even_block(typical(operands.depth), _deepest_slab(shape), 4)
    k.call(routine, *fields, slab, address_of(k.scratch(routine.scratch_bytes, torch.uint8)))
    return k.size(operands.order[operands.tiles])


@functools.cache
def _routine(shape: TileShape, dtype: torch.dtype, has_runs: bool) -> Kernel:
    k = Kernel()
    types = torch.float32, dtype, torch.bfloat16, torch.float32, torch.int64
    names = [field.name for field in dataclasses.fields(Operands)]
    buffers = [matrix_parameter(k, name, kind) for name, kind in zip(names, types)]
    operands = Operands(*buffers, *map(k.parameter, names[len(buffers) :]))  # type: ignore[arg-type]
    slab, k.scratch_base = k.parameter("slab"), k.parameter("scratch")
    panel = _Panel(k, shape, operands, has_runs)
    hopeful = panel.guard()
    with k.when(is_less(0, hopeful)):
        panel.multiply_points(hopeful, slab)
        panel.transform_sums(hopeful)
    k.store(operands.order, operands.tiles, panel.safe)
    return k


class _Panel:
    def __init__(self, k: Kernel, shape: TileShape, operands: Operands, has_runs: bool) -> None:
        self.k, self.shape, self.operands, self.has_runs = k, shape, operands, has_runs
        self.weights, self.sums = (
            planes(k, POINTS, _deepest_slab(shape) * shape.columns),
            planes(k, POINTS + GUARDS, MOST_TILES * shape.columns),
        )
        self.hopeful = k.scratch(MOST_TILES, torch.int64)  # the tiles that pass the guard, one for each row of sums
        self.row_offsets, self.one_run = k.scratch(MOST_TILES, torch.int64), k.scratch(1, torch.int64)
        k.store(self.one_run, 0, 0)
        self.safe, self.last_free = k.variable(value_of(0)), k.variable(value_of(operands.tiles - 1))

    def _multiply(
        self, point: Index, rows: Index, depth: tuple[Index, Index], right: Submatrix, ahead: Submatrix
    ) -> None:
        """`depth` is the first step, and the number of them."""
        k, operands, (first, steps) = self.k, self.operands, depth
        start = k.pointer(address_of(operands.inputs, point * operands.plane + first), torch.float32)
        out = Submatrix(self.sums.buffer, point * self.sums.stride, self.shape.columns)
        multiply(
            k, self.shape, Left(start, self.row_offsets, self.one_run, rows, 1, steps, 1), right, out, first, ahead
        )

    def _sum(self, point: int, row: Index, column: Index) -> Expr:
        return self.sums.buffer[point * self.sums.stride + row * self.shape.columns + column]

    def _list_tile(self, tile: Index, passes: Expr, table: Buffer, length: Local) -> None:
        """Append a tile to `table` if all lanes pass, and else to the doubtful. Writing both needs no branch."""
        k = self.k
        step = k.let(fold_lanes("and", passes, self.shape.lanes).to(torch.int64))
        k.store(table, k.size(length), tile)
        k.store(self.operands.order, k.size(self.last_free), tile)
        k.assign(length, length + step)
        k.assign(self.last_free, self.last_free + step - 1)

    def guard(self) -> Index:
        """List the `hopeful` tiles, and return their number."""
        k, operands, size = self.k, self.operands, self.operands.depth * self.shape.columns
        with k.loop(operands.tiles) as tile:
            k.store(self.row_offsets, tile, tile * operands.row_stride)
        with k.loop(GUARDS) as guard:
            right = Submatrix(operands.magnitudes, guard * size, self.shape.columns)
            self._multiply(POINTS + guard, operands.tiles, (0, operands.depth), right, right.from_column(GUARDS * size))
        count = k.variable(value_of(0))
        with k.loop(operands.tiles) as tile:
            bounds = ((self._sum(_ABOVE, tile, at), self._sum(_BELOW, tile, at)) for at in vectors_of(self.shape))
            self._list_tile(tile, all_of(itertools.starmap(points.terms_are_safe, bounds)), self.hopeful, count)
        return k.size(count)

    def multiply_points(self, rows: Index, slab: Index) -> None:
        k, operands, width = self.k, self.operands, self.shape.columns
        with k.loop(rows) as row:
            k.store(self.row_offsets, row, self.hopeful[row] * operands.row_stride)
        with k.loop(k.pinned(ceil_divide(operands.depth, slab))) as number:
            first = k.pinned(number * slab)
            steps = k.shorter(slab, operands.depth - first)
            self._transform_weights(first, steps)
            has_more = is_less(first + slab, operands.depth)
            following = k.size(where(has_more, self._weight_at(first + slab, 0), operands.depth * TAPS * width))
            with k.loop(POINTS) as point:
                tap = k.shorter(point, TAPS - 1)  # meanwhile the next slab is fetched, a tap at a time
                ahead = Submatrix(operands.panel, following + tap * operands.channels * width, width)
                weights = Submatrix(self.weights.buffer, point * self.weights.stride, width)
                self._multiply(point, rows, (first, steps), weights, ahead)

    def _weight_at(self, step: Index, tap: int) -> Index:
        channels = self.operands.channels
        run = step // channels if self.has_runs else 0
        return (step + (run * (TAPS - 1) + tap) * channels) * self.shape.columns

    def _transform_weights(self, first: Index, steps: Index) -> None:
        k, weights, width = self.k, self.weights, self.shape.columns
        with k.loop(steps) as step:
            for column, _ in k.vector_loop(width, self.shape.lanes):
                taps = [
                    self.operands.panel[self._weight_at(first + step, tap) + column].widened() for tap in range(TAPS)
                ]
                for point, value in enumerate(points.of_taps(k, [taps[:3], taps[3:6], taps[6:]])):
                    k.store(weights.buffer, point * weights.stride + step * width + column, value)

    def transform_sums(self, rows: Index) -> None:
        k, width, lanes = self.k, self.shape.columns, self.shape.lanes
        with k.loop(rows) as row:
            tile, start = k.size(self.hopeful[row]), k.size(self.safe) * OUTPUTS * width
            passes = k.variable(TRUE, lanes)
            for column, _ in k.vector_loop(width, lanes):
                sums = [[k.let(self._sum(4 * i + j, row, column)) for j in range(4)] for i in range(4)]
                outputs = [k.let(value) for value in points.of_sums(k, sums)]
                k.assign(passes, passes & points.sums_are_safe(k, sums, outputs, self._sum(_BELOW, tile, column)))
                for number, value in enumerate(outputs):
                    k.store(self.operands.results, start + number * width + column, value)
            self._list_tile(tile, passes, self.operands.order, self.safe)
