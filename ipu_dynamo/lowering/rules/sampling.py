"""`grid_sample`, in float32 or float64. Half types and the gradient are decomposed before they get here."""

import functools
import itertools
import operator
from collections.abc import Iterator

import torch

from ipu_dynamo.codegen.loops.expressions import Expr, all_of, apply, as_expr, function, maximum, minimum, where
from ipu_dynamo.codegen.loops.indices import Index, axes_for, positions, product, typical
from ipu_dynamo.lowering.kernels.sampling import LEFT_OUT, Sampling
from ipu_dynamo.lowering.registry import READS_MEMORY, expected, lowers
from ipu_dynamo.lowering.tensors.context import Unsupported, current
from ipu_dynamo.lowering.tensors.lazy import Lazy, stored

aten = torch.ops.aten

# PyTorch's codes for the interpolation and the padding.
LINEAR, NEAREST, CUBIC = range(3)
ZEROS, BORDER, REFLECTION = range(3)

SHARPNESS = -0.75  # of the cubic, as in eager


def is_sampled(x: Lazy | torch.Tensor, grid: Lazy | torch.Tensor, interpolation: int) -> bool:
    """Whether we cover the case. Mismatched operands are left for PyTorch to refuse."""
    fits = x.ndim == grid.ndim == grid.shape[-1] + 2 and x.shape[0] == grid.shape[0] and x.dtype == grid.dtype
    modes = (LINEAR, NEAREST, CUBIC) if x.ndim == 4 else (LINEAR, NEAREST)
    return fits and interpolation in modes and x.dtype in (torch.float32, torch.float64)


def _source_position(coordinate: Expr, extent: Expr, padding: int, align_corners: bool) -> Expr:
    """From [-1, 1] to the input's own coordinates."""
    span = extent - 1.0 if align_corners else extent
    return _padded((coordinate + 1.0) * 0.5 * span, extent, padding, align_corners)


def _padded(position: Expr, extent: Expr, padding: int, align_corners: bool) -> Expr:
    """From a position that counts from the grid's -1 to the one that is read."""
    span = extent - 1.0 if align_corners else extent
    if padding == REFLECTION:
        position = where(span > 0, span - abs(function("fmod", abs(position), span * 2.0) - span), position)
    position = position if align_corners else position - 0.5
    return position if padding == ZEROS else minimum(maximum(position, 0.0), extent - 1.0)


def _neighbours(position: Expr, interpolation: int) -> Iterator[tuple[Expr, Expr]]:
    """Along one dimension, the whole positions to read and their weights."""
    if interpolation == NEAREST:
        yield apply("rint", position), as_expr(1, position.dtype)
    else:
        below = apply("floor", position)
        yield below, below + 1.0 - position
        yield below + 1.0, position - below


def _cubic_neighbours(coordinate: Expr, extent: Expr, padding: int, align_corners: bool) -> Iterator[tuple[Expr, Expr]]:
    """Here it is each neighbour that is padded, and not the position."""
    position = _source_position(coordinate, extent, ZEROS, align_corners)
    below, a = apply("floor", position), SHARPNESS
    for step in (-1, 0, 1, 2):
        d = abs(position - below - step)
        weight = ((a + 2) * d - (a + 3)) * d * d + 1 if step in (0, 1) else ((a * d - 5 * a) * d + 8 * a) * d - 4 * a
        yield _padded(below + (step if align_corners else step + 0.5), extent, padding, align_corners), weight


@lowers(aten.grid_sampler_2d.default, aten.grid_sampler_3d.default, kind=READS_MEMORY)
def grid_sample(x: Lazy, grid: Lazy, interpolation: int, padding: int, align_corners: bool) -> Lazy:
    if not is_sampled(x, grid, interpolation) or 0 in x.shape or 0 in grid.shape:
        raise Unsupported
    source, rank = x.store(), x.ndim - 2
    coordinates = grid.reshape((grid.shape[0], product(grid.shape[1:-1]), rank))
    is_channels_last = source.strides[1] == 1 and typical(x.shape[1]) >= current().target.lanes(x.dtype)
    result = current().allocate((*x.shape[:2], coordinates.shape[1]), x.dtype, [0, 2, 1] if is_channels_last else None)
    images, channels, points = axes_for(result.shape)
    axes = images, channels, points
    batch, channel, point = positions(axes)
    # Floats convert to int32 in one instruction, and to int64 lane by lane.
    integer = torch.int32 if isinstance(source.buffer.size, int) and source.buffer.size < 2**31 else torch.int64

    def choices(dim: int, extent: Index, stride: Index) -> Iterator[tuple[Expr, Expr, Expr]]:
        size = as_expr(extent, x.dtype)
        where_from = coordinates[batch, point, rank - 1 - dim], size, padding, align_corners
        is_cubic = interpolation == CUBIC
        pairs = (
            _cubic_neighbours(*where_from) if is_cubic else _neighbours(_source_position(*where_from), interpolation)
        )
        for place, weight in pairs:
            inside = (place >= 0) & (place < size)
            yield inside, minimum(where(inside, place, 0.0).to(integer), extent - 1) * stride, weight

    taps = []
    for corner in itertools.product(*map(choices, range(rank), x.shape[2:], source.strides[2:])):
        inside, offsets, weights = zip(*corner)
        weight = functools.reduce(operator.mul, weights)
        # Eager's cubic weighs the zeros outside too, so a coordinate that is not finite gives NaN.
        weight = where(all_of(inside), weight, weight * 0.0 + LEFT_OUT if interpolation == CUBIC else LEFT_OUT)
        taps.append((functools.reduce(operator.add, offsets), weight))
    current().add(Sampling(axes, tuple(taps), source[(batch, channel, *[0] * rank)], result[batch, channel, point]))
    return stored(result).reshape(expected().shape)
