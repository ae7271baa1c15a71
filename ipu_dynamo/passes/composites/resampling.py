"""Reading a tensor at other places than its own grid."""

import functools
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


@composite(aten._upsample_bilinear2d_aa.default)
def antialiased_resize(x: Tensor, size: Sequence[int], align_corners: bool, *scales: float | None) -> Tensor:
    """One dimension at a time, under a triangle that widens as the image shrinks."""
    if not x.is_floating_point() or not all(isinstance(extent, int) for extent in (*size, *x.shape[2:])):
        return NotImplemented
    result = x.to(torch.promote_types(x.dtype, torch.float32))
    for dim, scale in reversed(list(zip((2, 3), (*scales, None, None)))):
        old, new = x.shape[dim], size[dim - 2]
        if old == new:
            continue
        step = 1 / scale if scale else old / new
        if align_corners:
            step = (old - 1) / (new - 1) if new > 1 else 0.0
        reach, centres = max(step, 1.0), (torch.arange(new, dtype=result.dtype)[:, None] + 0.5) * step
        places = (centres - reach + 0.5).long().clamp(min=0) + torch.arange(2 * math.ceil(reach) + 1)
        weights = (1 - ((places - centres + 0.5) / reach).abs()).clamp(min=0) * (places < old)
        taps = result.movedim(dim, -1)[..., places.clamp(max=old - 1)]
        result = torch.where(weights > 0, taps * (weights / weights.sum(1, keepdim=True)), 0).sum(-1).movedim(-1, dim)
    return result.to(x.dtype).contiguous()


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
        inside = functools.reduce(torch.logical_and, ((p >= 0) & (p < n) for p, n in zip(places, x.shape[2:])))
        values = x[(batch, channel, *(torch.where(inside, place, 0).long() for place in places))]
        result = result + torch.where(inside, values * math.prod(weights), 0)
    return result
