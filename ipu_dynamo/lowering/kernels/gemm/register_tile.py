"""The inner loops of every matmul, convolution and attention: a tile of sums that stays in registers.

They are routines with run-time sizes, so a machine compiles each tile shape once and all kernels call it.
The left operand is read where it lies, through two tables: an offset for each row, and an offset for each run of
evenly spaced depth. That covers a plain matrix, a transposed one, and the windows of a convolution.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from ipu_dynamo.codegen.loops.builder import CACHE_LINE, Kernel, address_of
from ipu_dynamo.codegen.loops.expressions import (
    Buffer,
    Expr,
    Local,
    Operand,
    constant,
    fma,
    fold_lanes,
    index_minimum,
    is_less,
    maximum,
    shuffle,
    value_of,
    where,
)
from ipu_dynamo.codegen.loops.indices import Index, ceil_divide, lane
from ipu_dynamo.lowering.kernels.gemm.formats import Multiplier

_UNROLL = 4
LONGEST_SUM = 384  # terms added one after another; the rounding error grows with their square root
_ROWS_FETCHED = 2  # of the next panel, in each unrolled turn
DOT_COLUMNS = 4
FETCH_AHEAD = 2048  # bytes; a hardware prefetcher stops at the end of each page


@dataclass(frozen=True)
class TileShape:
    rows: int
    vectors: int
    lanes: int
    pieces: int = 0  # of each value, if the tile is the matrix unit's
    multiplier: Multiplier = Multiplier.FLOATS

    @property
    def columns(self) -> int:
        return self.vectors * self.lanes


@dataclass(frozen=True)
class Left:
    """Element (row, run, step) is at `buffer[row_offsets[row] + run_offsets[run] + step * step_stride]`."""

    buffer: Buffer
    row_offsets: Buffer
    run_offsets: Buffer
    rows: Index
    runs: Index
    steps: Index
    step_stride: Index
    row_counts: tuple[int, ...] = ()  # the values that `rows` can take, if they are known

    def tile_heights(self, tallest: int) -> tuple[int, ...]:
        """Those that `each_tile` can come to. Each height is code to compile."""
        counts = (self.rows,) if isinstance(self.rows, int) else self.row_counts
        if not counts:
            return tuple(range(tallest, 0, -1))
        means = [rows / math.ceil(rows / tallest) for rows in counts if rows]
        return tuple(sorted({rounded(mean) for mean in means for rounded in (math.floor, math.ceil)}, reverse=True))


@dataclass(frozen=True)
class Submatrix:
    """A matrix whose columns are adjacent."""

    buffer: Buffer
    start: Index
    stride: Index

    def from_column(self, column: Index) -> Submatrix:
        return Submatrix(self.buffer, self.start + column, self.stride)


def multiply(
    k: Kernel,
    shape: TileShape,
    left: Left,
    panel: Submatrix,
    out: Submatrix,
    accumulate: Operand,
    ahead: Submatrix | None = None,
) -> None:
    """`out (+)= left @ panel`, for one tile's worth of columns. Meanwhile the panel `ahead` is prefetched."""
    dtypes, heights = (left.buffer.dtype, panel.buffer.dtype), left.tile_heights(shape.rows)
    # A routine for each stride is more to compile, but without one LLVM spills the sums of a tile that is three wide.
    is_special = left.step_stride == 1 or (isinstance(left.step_stride, int) and shape.vectors == 3)
    known_stride = left.step_stride if is_special else None
    routine = _multiply_routine(shape, *dtypes, known_stride, panel.stride == shape.columns, heights)
    tiles = k.pinned(ceil_divide(left.rows, shape.rows))
    if ahead is None:
        prefetch: tuple[Operand, ...] = (0, 0, 0)
    else:
        # A dense panel is fetched evenly over all the tiles, so that memory is never idle and never in a burst.
        # Rows that are far apart take the first tiles, as a fraction of their stride would miss them.
        stride, busy = ahead.stride * ahead.buffer.dtype.itemsize, _UNROLL // _ROWS_FETCHED
        pace = (stride * busy // tiles, tiles) if ahead.stride == shape.columns else (stride, busy)
        prefetch = (address_of(ahead.buffer, ahead.start), *pace)
    tables = (address_of(table) for table in (left.buffer, left.row_offsets, left.run_offsets))
    sizes = tiles, left.rows // tiles, left.rows % tiles, left.runs, left.steps, left.step_stride, *_stretch(k, left)
    k.call(routine, *tables, *sizes, *_address_and_stride(panel), *_address_and_stride(out), accumulate, *prefetch)


def _stretch(k: Kernel, left: Left) -> tuple[Index, Index]:
    """How many runs, and steps of each, are summed in registers before they are added to the result."""
    parts = k.pinned(left.steps // (LONGEST_SUM + 1) + 1)
    steps = k.pinned((left.steps // (parts * _UNROLL) + 1) * _UNROLL)
    return k.size(maximum(value_of(LONGEST_SUM // steps), 1)), steps


def _address_and_stride(block: Submatrix) -> tuple[Expr, Index]:
    return address_of(block.buffer, block.start), block.stride


def matrix_parameter(k: Kernel, name: str, dtype: torch.dtype) -> Buffer:
    return k.pointer(k.parameter(name), dtype)


def each_tile(
    k: Kernel, tiles: Index, least: Index, taller: Index, heights: tuple[int, ...]
) -> Iterator[tuple[Index, Index, int]]:
    """Yield (tile, first row, height) under a test for each height.

    Short tiles are slow, so rows are spread evenly: each tile has the `least`, and the first `taller` have one more.
    """
    with k.loop(tiles) as tile:
        first = k.pinned(tile * least + k.shorter(tile, taller))
        height = k.let(is_less(tile, taller).to(torch.int64) + least)
        for candidate in heights:
            with k.when(height.eq(candidate)):
                yield tile, first, candidate


@functools.cache
def _multiply_routine(
    shape: TileShape,
    dtype: torch.dtype,
    panel_dtype: torch.dtype,
    known_stride: int | None,
    dense_panel: bool,
    heights: tuple[int, ...],
) -> Kernel:
    k = Kernel()
    buffer = matrix_parameter(k, "left", dtype)
    row_offsets, run_offsets = (matrix_parameter(k, name, torch.int64) for name in ("row_offsets", "run_offsets"))
    tiles, least, taller, runs, steps, stride = map(
        k.parameter, ("tiles", "least", "taller", "runs", "steps", "stride")
    )
    stretch = k.parameter("stretch_runs"), k.parameter("stretch_steps")
    left = Left(buffer, row_offsets, run_offsets, tiles * least + taller, runs, steps, known_stride or stride)
    panel_buffer, panel_stride = matrix_parameter(k, "panel", panel_dtype), k.parameter("panel_stride")
    panel = Submatrix(panel_buffer, 0, shape.columns if dense_panel else panel_stride)
    out = Submatrix(matrix_parameter(k, "out", shape.multiplier.sum_type(dtype)), 0, k.parameter("out_stride"))
    accumulate, ahead, pace, fetching = map(k.parameter, ("accumulate", "ahead", "pace", "fetching_tiles"))
    cursor = k.variable(where(is_less(0, fetching), ahead, address_of(panel_buffer)))
    row_bytes = shape.columns * panel_dtype.itemsize

    for first_run, run_count, first_step, step_count in _each_stretch(k, (runs, steps), stretch):
        adds, turns = k.let(value_of(accumulate + first_run + first_step).ne(0)), k.pinned(step_count // _UNROLL)
        for number, first, height in each_tile(k, tiles, least, taller, heights):
            tile = Tile(k, shape, left, panel, first, height)
            advance = k.let(where(is_less(number, fetching), pace, 0))
            with k.loop(first_run + run_count, first_run) as run:
                tile.start_run(run, first_step)
                depth = run * steps + first_step
                rounds = turns if height >= shape.rows - 1 or height == 1 else 0
                if rounds != 0:
                    with k.loop(rounds) as turn:
                        tile.advance(depth + turn * _UNROLL, _UNROLL)
                        if height > 1:
                            _fetch_rows(k, cursor, advance, row_bytes)
                        elif dense_panel:  # one row waits for memory alone, so it asks for this very panel early
                            here = address_of(panel_buffer, (depth + turn * _UNROLL) * shape.columns)
                            for offset in range(0, _UNROLL * row_bytes, CACHE_LINE):
                                k.call("prefetch", here + (FETCH_AHEAD + offset))
                with k.loop(step_count, rounds * _UNROLL) as position:
                    tile.advance(depth + position, 1)
            tile.finish(out, adds)
    return k


def _each_stretch(k: Kernel, depth: tuple[Index, Index], most: tuple[Index, Index]) -> Iterator[tuple[Index, ...]]:
    """Yield (first run, runs, first step, steps) inside a loop. Even an empty depth has one, to store its zeros."""
    run, step = (k.variable(value_of(0)) for _ in depth)
    with k.forever():
        first_run, first_step = k.size(run), k.size(step)
        yield first_run, k.shorter(most[0], depth[0] - first_run), first_step, k.shorter(most[1], depth[1] - first_step)
        has_more_steps = k.let(is_less(first_step + most[1], depth[1]))
        k.assign(step, where(has_more_steps, first_step + most[1], 0))
        k.assign(run, where(has_more_steps, first_run, first_run + most[0]))
        k.break_if(run >= value_of(depth[0]))


def _fetch_rows(k: Kernel, cursor: Local, advance: Expr, row_bytes: int) -> None:
    for _ in range(_ROWS_FETCHED):
        for offset in range(0, row_bytes, CACHE_LINE):
            k.call("prefetch", cursor + offset)
        k.assign(cursor, cursor + advance)


class Tile:
    """Sums in registers, by row and column, for `height` rows from the `first`."""

    def __init__(self, k: Kernel, shape: TileShape, left: Left, panel: Submatrix, first: Index, height: int) -> None:
        self.k, self.left, self.panel, self.first = k, left, panel, first
        self.columns = [vector * shape.lanes + lane(shape.lanes) for vector in range(shape.vectors)]
        self.multiplier = shape.multiplier
        dtype = shape.multiplier.sum_type(left.buffer.dtype)
        self.rows = [k.let(address_of(left.buffer, k.read(left.row_offsets[first + i]))) for i in range(height)]
        self.offset = k.variable(value_of(0))  # in bytes, along each row
        self.sums = {(i, j): k.variable(constant(0, dtype), shape.lanes) for i in range(height) for j in self.columns}
        # One row has too few sums to keep the multiplier busy, so its odd steps go to others.
        self._odd_sums = {place: k.variable(constant(0, dtype), shape.lanes) for place in self.sums if height == 1}

    def start_run(self, run: Index, step: Index = 0) -> None:
        left = self.left
        self.k.assign(self.offset, (left.run_offsets[run] + step * left.step_stride) * left.buffer.dtype.itemsize)

    def advance(self, depth: Index, steps: int) -> None:
        k, dtype = self.k, self.left.buffer.dtype
        stride = self.left.step_stride * dtype.itemsize
        # An even stride folds into the addresses. Any other would take a register for each step.
        together = steps if isinstance(stride, int) else 1
        for first in range(0, steps, together):
            offset = k.opaque(self.offset)
            rows = [k.pointer(row + offset, dtype) for row in self.rows]
            for step in range(together):
                start = (depth + first + step) * self.panel.stride
                weights = {j: k.let(self.panel.buffer[start + j].widened()) for j in self.columns}
                for (i, j), total in (self._odd_sums if step % 2 and self._odd_sums else self.sums).items():
                    value = rows[i][step * self.left.step_stride]
                    k.assign(total, self.multiplier.multiply_add(value, weights[j], total))
            k.assign(self.offset, offset + together * stride)

    def gather(self) -> None:
        """Make `sums` whole, after the last step."""
        for place, odd in self._odd_sums.items():
            self.k.assign(self.sums[place], self.sums[place] + odd)

    def finish(self, out: Submatrix, accumulate: Expr) -> None:
        k = self.k
        self.gather()
        with k.when(accumulate):
            for (i, j), total in self.sums.items():
                k.assign(total, total + out.buffer[(self.first + i) * out.stride + j])
        for (i, j), total in self.sums.items():
            k.store(out.buffer, (self.first + i) * out.stride + j, total)


def dot_rows(k: Kernel, shape: TileShape, left: Left, right: Submatrix, columns: Index, out: Submatrix) -> None:
    """`out = left @ right.T` where both are adjacent along the depth. With few rows this beats packing `right`."""
    routine = _dot_routine(shape, left.buffer.dtype, right.buffer.dtype, left.tile_heights(shape.rows))
    blocks = *_address_and_stride(right), *_address_and_stride(out)
    k.call(routine, address_of(left.buffer), address_of(left.row_offsets), left.rows, columns, left.steps, *blocks)


@functools.cache
def _dot_routine(shape: TileShape, dtype: torch.dtype, right_dtype: torch.dtype, heights: tuple[int, ...]) -> Kernel:
    k, lanes = Kernel(), shape.lanes
    left, row_offsets = matrix_parameter(k, "left", dtype), matrix_parameter(k, "at", torch.int64)
    rows, columns, depth = map(k.parameter, ("rows", "columns", "depth"))
    right, right_stride = matrix_parameter(k, "right", right_dtype), k.parameter("right_stride")
    out, out_stride = matrix_parameter(k, "out", dtype), k.parameter("out_stride")
    tiles = k.pinned(ceil_divide(rows, shape.rows))
    advance = DOT_COLUMNS * lanes * right_dtype.itemsize // tiles

    with k.loop(ceil_divide(columns, DOT_COLUMNS)) as group:
        # A group past the last column repeats it, and its results land in the padding of `out`.
        starts = [index_minimum(group * DOT_COLUMNS + j, columns - 1) * right_stride for j in range(DOT_COLUMNS)]
        weights = [k.pointer(address_of(right, start), right_dtype) for start in starts]
        cursor = k.variable(address_of(right, (group + 1) * DOT_COLUMNS * right_stride))
        for _, first, height in each_tile(k, tiles, rows // tiles, rows % tiles, heights):
            inputs = [k.pointer(address_of(left, k.read(row_offsets[first + i])), dtype) for i in range(height)]
            results = [k.variable(constant(0, dtype), DOT_COLUMNS) for _ in inputs]
            with k.loop(ceil_divide(depth // lanes, LONGEST_SUM)) as stretch:
                sums = [[k.variable(constant(0, dtype), lanes) for _ in weights] for _ in inputs]
                start = stretch * LONGEST_SUM
                with k.loop(k.shorter(depth // lanes, start + LONGEST_SUM), start) as vector:
                    position = vector * lanes + lane(lanes)
                    values = [k.let(row[position]) for row in inputs]
                    for j, column in enumerate(weights):
                        weight = k.let(column[position].widened())
                        for value, totals in zip(values, sums):
                            k.assign(totals[j], fma(value, weight, totals[j]))
                    k.call("prefetch", cursor)
                    k.assign(cursor, cursor + advance)
                for result, totals in zip(results, sums):
                    k.assign(result, result + sum_each(list(totals), lanes))
            for i, (row, result) in enumerate(zip(inputs, results)):
                with k.loop(depth, depth // lanes * lanes) as position:
                    k.assign(result, fma(row[position], _join([w[position].widened() for w in weights]), result))
                k.store(out, (first + i) * out_stride + group * DOT_COLUMNS + lane(DOT_COLUMNS), result)
    return k


def _join(scalars: list[Expr]) -> Expr:
    low, high = (shuffle(a, b, 1, (0, 1)) for a, b in (scalars[:2], scalars[2:]))
    return shuffle(low, high, 2, range(4))


def sum_each(vectors: list[Expr], lanes: int) -> Expr:
    """The sums of four vectors, as one vector of four."""
    if lanes < 4:
        return _join([fold_lanes("add", vector, lanes) for vector in vectors])

    def add_neighbours(a: Expr, b: Expr) -> Expr:
        evens = [group + source + pick for group in range(0, lanes, 4) for source in (0, lanes) for pick in (0, 2)]
        return shuffle(a, b, lanes, evens) + shuffle(a, b, lanes, [even + 1 for even in evens])

    total, width = add_neighbours(add_neighbours(*vectors[:2]), add_neighbours(*vectors[2:])), lanes
    while width > 4:
        total = shuffle(total, total, width, range(width // 2)) + shuffle(total, total, width, range(width // 2, width))
        width //= 2
    return total
