"""A register tile written into its kernel, with the epilogue run on its registers.

Where the sums are short, as in a convolution over few channels, passing them through memory takes as long as making
them. Elsewhere the shared routine is as fast, and needs no compiling.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from ipu_dynamo.codegen.loops.builder import Kernel, address_of
from ipu_dynamo.codegen.loops.expressions import Expr, shuffle
from ipu_dynamo.codegen.loops.indices import Index, Shape, lane, typical
from ipu_dynamo.lowering.kernels.gemm.register_tile import Left, Submatrix, Tile, TileShape

_DEEPEST = 128
_FEWEST_RESULTS = 32768  # that are worth the time to compile


def is_shallow(sizes: Shape, repeats: int) -> bool:
    (rows, columns, runs, steps), is_static = sizes, all(isinstance(size, int) for size in sizes)
    return is_static and typical(runs * steps) <= _DEEPEST and typical(rows * columns) * repeats >= _FEWEST_RESULTS


def tile_sums(
    k: Kernel, shape: TileShape, left: Left, panel: Submatrix, first_row: Index, size: Shape
) -> Iterator[tuple[int, Index, Expr]]:
    """Multiply one tile of `size` = (rows, columns), and yield each vector of sums with its place in the tile."""
    (height, width), lanes = map(typical, size), shape.lanes
    panel = Submatrix(k.pointer(address_of(panel.buffer, panel.start), panel.buffer.dtype), 0, panel.stride)
    tile = Tile(k, replace(shape, rows=height, vectors=-(-width // lanes)), left, panel, first_row, height)
    unroll = 2 if left.steps % 2 == 0 else 1
    with k.loop(left.runs) as run:
        tile.start_run(run)
        with k.loop(left.steps // unroll) as turn:
            tile.advance(run * left.steps + turn * unroll, unroll)
    tile.gather()
    for row in range(height):
        for start, position in zip(range(0, width, lanes), tile.columns):
            count, total = min(lanes, width - start), tile.sums[row, position]
            yield row, start + lane(count), total if count == lanes else shuffle(total, total, lanes, range(count))
