"""Reading a tensor at other places than its own grid."""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ipu_dynamo.passes.composites.table import composite

aten = torch.ops.aten


@composite(
    aten.replication_pad1d_backward.default,
    aten.replication_pad2d_backward.default,
    aten.replication_pad3d_backward.default,
)
def replication_pad_backward(gradient: Tensor, x: Tensor, padding: Sequence[int]) -> Tensor:
    for dim, before in zip(reversed(range(x.dim())), padding[::2]):
        sources = (torch.arange(gradient.shape[dim]) - before).clamp(0, x.shape[dim] - 1)
        zeros = gradient.new_zeros(*gradient.shape[:dim], x.shape[dim], *gradient.shape[dim + 1 :])
        gradient = zeros.index_add(dim, sources, gradient)
    return gradient


_LINEAR, _NEAREST = range(2)
_ZEROS, _BORDER, _REFLECTION = range(3)


def _source_position(coordinate: Tensor, extent: int, padding: int, align_corners: bool) -> Tensor:
    """From [-1, 1] to the input's own coordinates."""
    low, span = (0, extent - 1) if align_corners else (-0.5, extent)
    position = (coordinate + 1) / 2 * span
    if padding == _REFLECTION and span > 0:
        position = span - (position.abs() % (2 * span) - span).abs()
    return position + low if padding == _ZEROS else (position + low).clamp(0, extent - 1)


@composite(aten.grid_sampler_3d.default)
def grid_sample(x: Tensor, grid: Tensor, interpolation: int, padding: int, align_corners: bool) -> Tensor:
    if interpolation not in (_LINEAR, _NEAREST) or x.dtype not in (torch.float32, torch.float64):
        return NotImplemented
    neighbours = []  # for each dimension, the positions to read with their weights
    for extent, coordinate in zip(x.shape[2:], reversed(grid[:, None].unbind(-1))):
        position = _source_position(coordinate, extent, padding, align_corners)
        below = position.floor()
        taps = [(below, below + 1 - position), (below + 1, position - below)]
        neighbours.append(taps if interpolation == _LINEAR else [(position.round(), 1)])

    batch, channel = torch.arange(x.shape[0]).view(-1, 1, 1, 1, 1), torch.arange(x.shape[1]).view(-1, 1, 1, 1)
    result = x.new_zeros(())
    for corner in itertools.product(*neighbours):
        places, weights = zip(*corner)
        inside = math.prod((place >= 0) & (place < extent) for place, extent in zip(places, x.shape[2:])).bool()
        values = x[(batch, channel, *(torch.where(inside, place, 0).long() for place in places))]
        result = result + torch.where(inside, values * math.prod(weights), 0)
    return result
