"""The gradient of `grid_sample`. Each result is a weighted sum over the corners of a cell."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ipu_dynamo.capture.composites.table import composite
from ipu_dynamo.ir.primitives import ops
from ipu_dynamo.lowering.rules.sampling import CUBIC, LINEAR, REFLECTION, SHARPNESS, ZEROS, is_sampled
from ipu_dynamo.torch_internals import all_decompositions, is_surely

aten = torch.ops.aten


class _Corner(NamedTuple):
    position: Tensor  # in the input's flattened space, and in range even where the corner is not `inside`
    inside: Tensor
    weights: Sequence[Tensor]  # a factor for each dimension
    slopes: Sequence[Tensor]  # of each factor, with respect to the grid's coordinate


def _source_position(coordinate: Tensor, extent: int, padding: int, align_corners: bool) -> tuple[Tensor, Tensor]:
    """From [-1, 1] to the input's own coordinates, and the slope of that map."""
    span = extent - 1 if align_corners else extent
    return _padded((coordinate + 1) / 2 * span, torch.full_like(coordinate, span / 2), extent, padding, align_corners)


def _padded(position: Tensor, slope: Tensor, extent: int, padding: int, align_corners: bool) -> tuple[Tensor, Tensor]:
    """From a position that counts from the grid's -1 to the one that is read."""
    low, span = (0, extent - 1) if align_corners else (-0.5, extent)
    if padding == REFLECTION and span > 0:
        past_end = position.abs() % (2 * span) - span
        position, slope = span - past_end.abs(), torch.where((position < 0) == (past_end >= 0), slope, -slope)
    position = position + low
    if padding == ZEROS:
        return position, slope
    return position.clamp(0, extent - 1), torch.where((position > 0) & (position < extent - 1), slope, 0)


def _cubic_neighbours(
    coordinate: Tensor, extent: int, padding: int, align_corners: bool
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Here it is each neighbour that is padded, and not the position."""
    position, slope = _source_position(coordinate, extent, ZEROS, align_corners)
    below, a = position.floor(), SHARPNESS
    for step in (-1, 0, 1, 2):
        d = position - below - step if step <= 0 else step - (position - below)
        if step in (0, 1):
            weight, rate = ((a + 2) * d - (a + 3)) * d * d + 1, (3 * (a + 2) * d - 2 * (a + 3)) * d
        else:
            weight, rate = ((a * d - 5 * a) * d + 8 * a) * d - 4 * a, (3 * a * d - 10 * a) * d + 8 * a
        place, _ = _padded(below + (step if align_corners else step + 0.5), slope, extent, padding, align_corners)
        yield place, weight, rate * (slope if step <= 0 else -slope)


def _corners(x: Tensor, grid: Tensor, interpolation: int, padding: int, align_corners: bool) -> Iterator[_Corner]:
    neighbours = []  # for each dimension, the positions to read with their weights and slopes
    for extent, coordinate in zip(x.shape[2:], reversed(grid.flatten(1, -2)[:, None].unbind(-1))):
        position, slope = _source_position(coordinate, extent, padding, align_corners)
        below = position.floor()
        if interpolation == CUBIC:
            neighbours.append(list(_cubic_neighbours(coordinate, extent, padding, align_corners)))
        elif interpolation == LINEAR:
            neighbours.append([(below, below + 1 - position, -slope), (below + 1, position - below, slope)])
        else:
            neighbours.append([(position.round(), torch.ones_like(slope), torch.zeros_like(slope))])

    # Floats convert to int32 in one instruction, and to int64 lane by lane.
    integer = torch.int32 if is_surely(math.prod(x.shape[2:]) < 2**31) else torch.int64
    for corner in itertools.product(*neighbours):
        places, weights, slopes = zip(*corner)
        inside = functools.reduce(torch.logical_and, ((p >= 0) & (p < n) for p, n in zip(places, x.shape[2:])))
        flat = places[0].new_zeros((), dtype=integer)
        for place, extent in zip(places, x.shape[2:]):
            flat = flat * extent + torch.where(inside, place, 0).to(integer)
        yield _Corner(flat.expand(-1, x.shape[1], -1), inside, weights, slopes)


@composite(aten.grid_sampler_2d.default)
def grid_sample(x: Tensor, grid: Tensor, interpolation: int, *options: Any) -> Tensor:
    """Our rule takes the usual cases. Torch's decomposition takes the half types."""
    if is_sampled(x, grid, interpolation):
        return NotImplemented
    return all_decompositions[aten.grid_sampler_2d.default](x, grid, interpolation, *options)


@composite(aten.grid_sampler_2d_backward.default, aten.grid_sampler_3d_backward.default)
def grid_sample_backward(
    gradient: Tensor, x: Tensor, grid: Tensor, interpolation: int, padding: int, align_corners: bool, _: Sequence[bool]
) -> tuple[Tensor, Tensor]:
    dtype = x.dtype
    if dtype in (torch.float16, torch.bfloat16) and grid.dtype == dtype:
        gradient, x, grid = gradient.float(), x.float(), grid.float()
    if not is_sampled(x, grid, interpolation):
        return NotImplemented
    gradient, values = gradient.flatten(2), x.flatten(2)
    if not is_surely(x.shape[1] == 1):  # channels that lie side by side are moved as vectors
        gradient, values = (ops.row_major(each.mT).mT for each in (gradient, values))
    of_input, of_coordinates = x.new_zeros(values.shape), [x.new_zeros(())] * (x.dim() - 2)
    for position, inside, weights, slopes in _corners(x, grid, interpolation, padding, align_corners):
        of_input = of_input.scatter_add(2, position, torch.where(inside, gradient * math.prod(weights), 0))
        pull = (gradient * values.gather(2, position)).sum(1, keepdim=True)
        for dim, slope in enumerate(slopes):
            others = math.prod(weight for other, weight in enumerate(weights) if other != dim)
            of_coordinates[dim] = of_coordinates[dim] + torch.where(inside, pull * slope * others, 0)
    return of_input.view(x.shape).to(dtype), torch.stack(of_coordinates[::-1], -1).view(grid.shape).to(dtype)
