"""The gradient of `grid_sample`, linear or nearest. Each result is a weighted sum over the corners of a cell."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ipu_dynamo.capture.composites.table import composite
from ipu_dynamo.lowering.rules.sampling import CUBIC, LINEAR, REFLECTION, ZEROS, is_sampled
from ipu_dynamo.torch_internals import all_decompositions, is_surely

aten = torch.ops.aten


class _Corner(NamedTuple):
    position: Tensor  # in the input's flattened space, and in range even where the corner is not `inside`
    inside: Tensor
    weights: Sequence[Tensor]  # a factor for each dimension
    slopes: Sequence[Tensor]  # of each factor, with respect to the grid's coordinate


def _source_position(coordinate: Tensor, extent: int, padding: int, align_corners: bool) -> tuple[Tensor, Tensor]:
    """From [-1, 1] to the input's own coordinates, and the slope of that map."""
    low, span = (0, extent - 1) if align_corners else (-0.5, extent)
    position, slope = (coordinate + 1) / 2 * span, torch.full_like(coordinate, span / 2)
    if padding == REFLECTION and span > 0:
        past_end = position.abs() % (2 * span) - span
        position, slope = span - past_end.abs(), torch.where((position < 0) == (past_end >= 0), slope, -slope)
    position = position + low
    if padding == ZEROS:
        return position, slope
    return position.clamp(0, extent - 1), torch.where((position > 0) & (position < extent - 1), slope, 0)


def _corners(x: Tensor, grid: Tensor, interpolation: int, padding: int, align_corners: bool) -> Iterator[_Corner]:
    neighbours = []  # for each dimension, the positions to read with their weights and slopes
    for extent, coordinate in zip(x.shape[2:], reversed(grid.flatten(1, -2)[:, None].unbind(-1))):
        position, slope = _source_position(coordinate, extent, padding, align_corners)
        below = position.floor()
        if interpolation == LINEAR:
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
    if interpolation == CUBIC or not is_sampled(x, grid, interpolation):
        return NotImplemented
    gradient, values = gradient.flatten(2), x.flatten(2)
    of_input, of_coordinates = x.new_zeros(values.shape), [x.new_zeros(())] * (x.dim() - 2)
    for position, inside, weights, slopes in _corners(x, grid, interpolation, padding, align_corners):
        of_input = of_input.scatter_add(2, position, torch.where(inside, gradient * math.prod(weights), 0))
        pull = (gradient * values.gather(2, position)).sum(1, keepdim=True)
        for dim, slope in enumerate(slopes):
            others = math.prod(weight for other, weight in enumerate(weights) if other != dim)
            of_coordinates[dim] = of_coordinates[dim] + torch.where(inside, pull * slope * others, 0)
    return of_input.view(x.shape), torch.stack(of_coordinates[::-1], -1).view(grid.shape)
