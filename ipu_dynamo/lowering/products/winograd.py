"""3 x 3 convolutions with fewer multiplications, by Winograd's minimal filtering (Lavin and Gray, 2015).

A tile of m x m outputs takes (m + 2)^2 products, not 9 m^2: inputs and weights are evaluated as polynomials at m + 2
points, multiplied there, and interpolated back. The products at each point are one matmul over the channels.

Every output of a tile then takes rounding errors and NaNs from all of the tile's inputs, including those outside its
own window. So this is used only where the user has allowed reduced precision.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from ipu_dynamo.codegen.loops.expressions import compute_type
from ipu_dynamo.codegen.loops.indices import Index, Shape, axes_for, ceil_divide, positions, product, typical
from ipu_dynamo.lowering.kernels.gemm.matrix_unit import costs as unit_costs
from ipu_dynamo.lowering.kernels.gemm.matrix_unit.pieces import unpaired_pieces
from ipu_dynamo.lowering.kernels.gemm.tiling import Sizes
from ipu_dynamo.lowering.kernels.statements import Statement
from ipu_dynamo.lowering.kernels.winograd.tile_transform import Matrix, TiledResult, Tiles, TileTransform
from ipu_dynamo.lowering.products.contract import contract, contract_panels, tile_for
from ipu_dynamo.lowering.products.words import can_pair
from ipu_dynamo.lowering.tasks import View
from ipu_dynamo.lowering.tensors.context import current
from ipu_dynamo.lowering.tensors.lazy import Lazy, stored
from ipu_dynamo.lowering.tensors.windows import Window, windows_of, with_halo

# Besides 0 and infinity. These are exact in binary, and round about three times less than the usual 1 and 2.
_POINTS = {2: (1.0, -1.0), 4: (0.625, -0.625, 1.5, -1.5)}
_LEAST_CHANNELS = 32
# Costs, in vector multiplications that the register tile does in the same time.
_VALUE_COST = 2.5  # of transforming, writing and reading back one value of an input or output tile
_FETCH_COST = 0.9  # of streaming one transformed weight from memory
_WEIGHT_COST = 1.8  # of making one on every call
_LEAST_GAIN = 1.2


class Transforms(NamedTuple):
    inputs: Matrix
    weights: Matrix
    outputs: Matrix


def _as_matrix(array: np.ndarray) -> Matrix:
    return tuple(tuple(float(value) for value in row) for row in array)


def _transposed(matrix: Matrix) -> Matrix:
    return tuple(zip(*matrix))


@functools.cache
def transforms(size: int) -> Transforms:
    """Toom-Cook's matrices. Each row of the inputs' is a polynomial that vanishes at all points but its own."""
    points = (0.0, *_POINTS[size])
    others = [[q for q in points if q != p] for p in points]
    scales = [math.prod(p - q for q in rest) for p, rest in zip(points, others)]

    def evaluation(terms: int) -> np.ndarray:
        return np.vstack([np.vander(points, terms, increasing=True), np.eye(terms)[-1]])

    inputs = [[*np.poly(roots)[::-1], 0.0][: size + 2] for roots in (*others, points)]
    weights = evaluation(3) / np.array([*scales, 1.0])[:, None]
    return Transforms(*map(_as_matrix, (np.array(inputs), weights, evaluation(size).T)))


def tile_size(x: Lazy, outs: Index, windows: Sequence[Window], groups: int, reuses_weights: bool) -> int | None:
    """The output tile that makes this convolution fastest, or None if direct is."""
    ins, lanes = x.shape[1], current().target.lanes()
    if not current().allows_reduced_precision:
        return None
    if groups != 1 or compute_type(x.dtype) != torch.float32 or len(windows) != 2:
        return None
    if any((w.taps, w.stride, w.dilation) != (3, 1, 1) for w in windows):
        return None
    if (
        not (isinstance(ins, int) and isinstance(outs, int))
        or min(ins, outs) < _LEAST_CHANNELS
        or ins % lanes
        or outs % lanes
    ):
        return None

    def cost(size: int) -> float:
        tiles = typical(x.shape[0] * product(ceil_divide(w.outputs, size) for w in windows))
        multiplying = max(tiles / _unit_gain((size + 2) ** 2, tiles, ins, outs), _FETCH_COST * lanes)
        per_weight = multiplying + (_FETCH_COST / 2 if reuses_weights else _WEIGHT_COST) * lanes
        return (size + 2) ** 2 * (ins * outs * per_weight + tiles * (ins + outs) * _VALUE_COST * lanes)

    best = min(_POINTS, key=cost)
    pixels = typical(x.shape[0] * product(w.outputs for w in windows))
    direct = 9 * ins * outs * pixels / direct_gain(pixels, ins, outs, x.dtype)
    return best if cost(best) * _LEAST_GAIN < direct else None


def _unit_gain(points: int, tiles: Index, ins: Index, outs: Index) -> float:
    sizes = Sizes(points, max(typical(tiles), 1), typical(outs), 1, typical(ins))
    return unit_costs.gain(sizes, unpaired_pieces(torch.float32), current().target)


def direct_gain(pixels: int, ins: int, outs: int, dtype: torch.dtype) -> float:
    """Over multiplying float32 in the vector unit."""
    target, is_paired = current().target, can_pair(ins, dtype)
    if is_paired and not target.has_matrix_unit:
        return 2
    steps, pieces = (ins // 2, 1) if is_paired else (ins, unpaired_pieces(dtype))
    return unit_costs.gain(Sizes(1, max(pixels, 1), outs, 9, steps), pieces, target)


def _tiles(x: Lazy, matrix: Matrix) -> Tiles:
    """`x` is `[*grid, row, column, channel]`."""
    *grid, row, column, channel = axes = axes_for(x.shape)
    return Tiles(tuple(grid), row, column, channel, x[positions(axes)], matrix)


def _transform(x: Lazy, matrix: Matrix, target: View | None = None) -> View:
    if target is None:
        target = current().allocate((*x.shape[:-3], len(matrix), len(matrix), x.shape[-1]), torch.float32)
    current().add(TileTransform(_tiles(x, matrix), target[positions(axes_for(x.shape))]))
    return target


def _cut_up(x: Lazy, windows: Sequence[Window], size: int, reach: int, matrix: Matrix) -> Lazy:
    """The transformed tiles of an image, as `[point, tile, channel]`. Each holds `reach` squared of its pixels."""
    tiling = [
        dataclasses.replace(w, outputs=ceil_divide(w.outputs, size), taps=reach, stride=size, after=w.after + size - 1)
        for w in windows
    ]
    tiles = _transform(windows_of(with_halo(x, tiling), tiling).permute([0, 2, 3, 4, 5, 1]), matrix)
    return stored(tiles).reshape((product(tiles.shape[:3]), len(matrix) ** 2, x.shape[1])).permute([1, 0, 2])


def _laid_out(tiles: Lazy, matrix: Matrix, shape: Shape) -> Lazy:
    lowering, axes = current(), axes_for(shape, "o")
    result, sums = lowering.allocate(shape, torch.float32), lowering.stand_in(torch.float32)
    lowering.add(TiledResult((Statement(result[positions(axes)], sums[0]),), sums, _tiles(tiles, matrix), axes))  # type: ignore[arg-type]
    return stored(result)


def correlate(x: Lazy, weight: Lazy, windows: Sequence[Window], size: int) -> Lazy:
    """As `[batch, *outputs, out]`."""
    matrices, (outs, ins, _, _), reach = transforms(size), weight.shape, size + 2
    inputs = _cut_up(x, windows, size, reach, matrices.inputs)
    shape = tile_for(inputs.shape[1], outs, x)
    if outs % shape.columns:
        shape = tile_for(inputs.shape[1], shape.lanes * (1 if outs % (2 * shape.lanes) else 2), x)
    unit_shape = unit_costs.tile_shape(unpaired_pieces(torch.float32))
    if outs % unit_shape.columns == 0 and _unit_gain(reach**2, inputs.shape[1], ins, outs) > 1:
        shape = unit_shape

    # The weights are transformed straight into panels: `[point][panel][in][column]`.
    count = outs // shape.columns
    panels = current().allocate((count, ins, reach, reach, shape.columns), torch.float32, (2, 3, 0, 1, 4))
    _transform(weight.reshape((count, shape.columns, ins, 3, 3)).permute([0, 2, 3, 4, 1]), matrices.weights, panels)
    sums = contract_panels(inputs.reshape((*inputs.shape[:2], 1, ins)), panels.buffer[0], outs, shape)
    grid = (x.shape[0], *(ceil_divide(w.outputs, size) for w in windows))
    tiles = sums.permute([1, 0, 2]).reshape((*grid, reach, reach, outs))
    return _laid_out(tiles, matrices.outputs, (x.shape[0], *(w.outputs for w in windows), outs))


def weight_gradient(x: Lazy, gradient: Lazy, windows: Sequence[Window], size: int) -> Lazy:
    """The transpose of `correlate` in the weights, as `[in, *taps, out]`."""
    matrices, ins, outs, reach = transforms(size), x.shape[1], gradient.shape[1], size + 2
    inputs = _cut_up(x, windows, size, reach, matrices.inputs)
    upstream = _cut_up(gradient, [Window(w.outputs, 1) for w in windows], size, size, _transposed(matrices.outputs))
    points, tiles, _ = inputs.shape
    sums = contract(
        inputs.permute([0, 2, 1]).reshape((points, ins, 1, tiles)), upstream.reshape((points, 1, tiles, outs)), True
    )
    return _laid_out(
        sums.permute([1, 0, 2]).reshape((ins, 1, 1, reach, reach, outs)),
        _transposed(matrices.weights),
        (ins, 3, 3, outs),
    )
