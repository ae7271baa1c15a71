"""Small constant matrices applied to both sides of every tile of a tensor: `out = matrix @ tile @ matrix.T`.

Vectors run along the channels. These are the transforms of Winograd's convolution.
"""

from __future__ import annotations

from collections.abc import Sequence

from ipu_dynamo.codegen.loops.builder import Kernel
from ipu_dynamo.codegen.loops.expressions import Buffer, Expr, Load, fma
from ipu_dynamo.codegen.loops.indices import Axis, Index, ceil_divide, extents, product, unflatten
from ipu_dynamo.codegen.loops.nodes import Node, substitute
from ipu_dynamo.codegen.target import Cpu
from ipu_dynamo.lowering.kernels.statements import WithEpilogue, run_statements
from ipu_dynamo.lowering.tasks import KernelWork

Matrix = tuple[tuple[float, ...], ...]

_CHANNEL_BLOCK = 128  # a tile's values for this many channels stay in L1


class Tiles(Node):
    """`element` is a tile's value at the axes."""

    grid: tuple[Axis, ...]
    row: Axis
    column: Axis
    channel: Axis
    element: Expr
    matrix: Matrix

    def operations(self) -> Index:
        outputs, inputs = len(self.matrix), len(self.matrix[0])
        return product(extents(self.grid)) * self.channel.extent * 2 * outputs * inputs * (outputs + inputs)

    def transformed(self, k: Kernel, point: Sequence[Index], channel: Index) -> list[list[Expr]]:
        at = dict(zip(self.grid, point)) | {self.channel: channel}
        element, size = substitute(self.element, at), range(len(self.matrix[0]))
        columns = [[substitute(element, {self.row: i, self.column: j}).widened() for i in size] for j in size]
        halfway = [[k.let(value) for value in _multiplied(self.matrix, column)] for column in columns]
        return [_multiplied(self.matrix, row) for row in zip(*halfway)]


def _weighted_sum(weights: Sequence[float], values: Sequence[Expr]) -> Expr:
    (first, total), *others = sorted(((w, v) for w, v in zip(weights, values) if w), key=lambda term: term[0] != 1)
    total *= first
    for weight, value in others:
        total = total + value if weight == 1 else total - value if weight == -1 else fma(value, weight, total)
    return total


def _multiplied(matrix: Matrix, values: Sequence[Expr]) -> list[Expr]:
    """`matrix @ values`, sharing work between the rows or columns that belong to the points p and -p."""
    columns, values = [list(column) for column in zip(*matrix)], list(values)
    for j in range(len(columns) - 1):
        a, b = columns[j : j + 2]
        if all(abs(x) == abs(y) for x, y in zip(a, b)):
            columns[j : j + 2] = [x * (x == y) for x, y in zip(a, b)], [x * (x != y) for x, y in zip(a, b)]
            values[j : j + 2] = values[j] + values[j + 1], values[j] - values[j + 1]
    rows, results = [list(row) for row in zip(*columns)], []
    while rows:
        a = rows.pop(0)
        if rows and all(abs(x) == abs(y) for x, y in zip(a, rows[0])):
            b = rows.pop(0)
            even, odd = (
                _weighted_sum([x * ((x == y) == same) for x, y in zip(a, b)], values) for same in (True, False)
            )
            results += [even + odd, even - odd]
        else:
            results.append(_weighted_sum(a, values))
    return results


class TileTransform(KernelWork):
    tiles: Tiles
    target: Load  # at the same axes

    def outputs(self) -> set[Buffer]:
        return {self.target.buffer}

    def operations(self) -> Index:
        return self.tiles.operations()

    def emit(self, k: Kernel, tile: Index, target: Cpu) -> Index:
        tiles, grid = self.tiles, extents(self.tiles.grid)
        point = [k.pinned(position) for position in unflatten(tile, grid)]
        for channel, _ in k.vector_loop(tiles.channel.extent, target.lanes()):
            place = substitute(self.target.index, dict(zip(tiles.grid, point)) | {tiles.channel: channel})
            for i, row in enumerate(tiles.transformed(k, point, channel)):
                for j, value in enumerate(row):
                    k.store(self.target.buffer, substitute(place, {tiles.row: i, tiles.column: j}), value)
        return product(grid)


class TiledResult(WithEpilogue):
    """Transformed tiles laid side by side as `[image, row, column, channel]`, and cropped to the axes."""

    tiles: Tiles  # whose grid is image, tile row, tile column
    axes: tuple[Axis, Axis, Axis, Axis]

    @property
    def result_axes(self) -> tuple[Axis, ...]:
        return self.axes

    def operations(self) -> Index:
        return self.tiles.operations() + product(extents(self.axes)) * self.statement_cost()

    def emit(self, k: Kernel, tile: Index, target: Cpu) -> Index:
        tiles, size, lanes = self.tiles, len(self.tiles.matrix), target.lanes()
        grid = (*extents(tiles.grid), ceil_divide(tiles.channel.extent, _CHANNEL_BLOCK))
        *point, block = (k.pinned(position) for position in unflatten(tile, grid))
        first, (image, top, left) = block * _CHANNEL_BLOCK, (point[0], point[1] * size, point[2] * size)
        channels = k.block_length(first, _CHANNEL_BLOCK, tiles.channel.extent)
        values = k.scratch(size * size * _CHANNEL_BLOCK, self.sums.dtype)
        for channel, _ in k.vector_loop(channels, lanes):
            for i, row in enumerate(tiles.transformed(k, point, first + channel)):
                for j, value in enumerate(row):
                    k.store(values, (i * size + j) * _CHANNEL_BLOCK + channel, value)
        inside = k.block_length(top, size, self.axes[1].extent), k.block_length(left, size, self.axes[2].extent)
        with k.loops(inside) as (down, across):
            for channel, _ in k.vector_loop(channels, lanes):
                at = dict(zip(self.axes, (image, top + down, left + across, first + channel)))
                run_statements(
                    k, self.statements, at, {self.sums: values[(down * size + across) * _CHANNEL_BLOCK + channel]}
                )
        return product(grid)
