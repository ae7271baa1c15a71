"""Reading a tensor at other places than its own grid."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ipu_dynamo.capture.composites.table import composite
from ipu_dynamo.ir.interpolation import ATEN_NAMES, NEAREST_MODES
from ipu_dynamo.ir.primitives import ops
from ipu_dynamo.torch_internals import all_decompositions

aten = torch.ops.aten


def _register_resizing(mode: str, forward: Any, backward: Any) -> None:
    """For the calls that do not come through `interpolate`. Torch's decompositions take images of bytes."""

    def settings(rank: int, rest: Sequence[Any]) -> tuple[str, bool, list[float]]:
        align_corners, *scales = (False, *rest) if mode in NEAREST_MODES else rest
        return mode, align_corners, [scale or 0.0 for scale in (*scales, *[None] * rank)[:rank]]

    @composite(forward)
    def resize(x: Tensor, size: Sequence[int], *rest: Any) -> Tensor:
        if not x.is_floating_point() or x.dim() != len(size) + 2:
            return all_decompositions[forward](x, size, *rest)
        return ops.interpolate(x, size, *settings(len(size), rest))

    @composite(backward)
    def resize_backward(gradient: Tensor, size: Sequence[int], shape: Sequence[int], *rest: Any) -> Tensor:
        if tuple(gradient.shape) != (*shape[:2], *size):
            return NotImplemented
        return ops.interpolate_backward(gradient, shape[2:], *settings(len(size), rest))


for (_mode, _), _name in ATEN_NAMES.items():
    _register_resizing(_mode, getattr(aten, _name).default, getattr(aten, f"{_name}_backward").default)


class _Filter(NamedTuple):
    radius: int
    weigh: Callable[[Tensor], Tensor]  # a distance within the radius


_TRIANGLE = _Filter(1, lambda d: 1 - d)
_CUBIC = _Filter(2, lambda d: torch.where(d < 1, (1.5 * d - 2.5) * d * d + 1, (((d - 5) * d + 8) * d - 4) * -0.5))


def _passes(
    kind: _Filter,
    before: Sequence[int],
    after: Sequence[int],
    align_corners: bool,
    scales: Sequence[float | None],
    dtype: torch.dtype,
) -> Iterator[tuple[int, Tensor, Tensor]]:
    """Each resized dimension, with its `[outputs, taps]` places and weights. The filter widens as the image shrinks."""
    for dim, old, new, scale in reversed(list(zip((2, 3), before, after, (*scales, None, None)))):
        if old == new:
            continue
        step = 1 / scale if scale else old / new
        if align_corners:
            step = (old - 1) / (new - 1) if new > 1 else 0.0
        reach, centres = max(step, 1.0) * kind.radius, (torch.arange(new, dtype=dtype)[:, None] + 0.5) * step
        places = (centres - reach + 0.5).long().clamp(min=0) + torch.arange(2 * math.ceil(reach) + 1)
        distances = ((places - centres + 0.5) / max(step, 1.0)).abs()
        weights = torch.where((distances < kind.radius) & (places < old), kind.weigh(distances), 0)
        yield dim, places.clamp(max=old - 1), weights / weights.sum(1, keepdim=True)


def _are_fixed(*extents: int) -> bool:
    return all(isinstance(extent, int) for extent in extents)


def _stored_like(x: Tensor, result: Tensor) -> Tensor:
    is_channels_last = x.is_contiguous(memory_format=torch.channels_last) and not x.is_contiguous()
    layout = torch.channels_last if is_channels_last else torch.contiguous_format
    return result.to(x.dtype).contiguous(memory_format=layout)


def antialiased_resize(
    kind: _Filter, x: Tensor, size: Sequence[int], align_corners: bool, *scales: float | None
) -> Tensor:
    if not x.is_floating_point() or not _are_fixed(*size, *x.shape[2:]):
        return NotImplemented
    result = x.to(torch.promote_types(x.dtype, torch.float32))
    passes = list(_passes(kind, x.shape[2:], size, align_corners, scales, result.dtype))
    # Rows are mixed by whole vectors and columns lane by lane, so the columns go when there are fewer rows.
    for dim, places, weights in passes[::-1] if size[0] < x.shape[2] else passes:
        places, weights = ops.opaque(places.T.flatten().int()), ops.opaque(weights.T.flatten()).view(-1, size[dim - 2])
        taps = ops.opaque(result).index_select(dim, places).unflatten(dim, weights.shape)
        weights = weights[..., None] if dim == 2 else weights
        result = torch.where(weights != 0, taps * weights, 0).sum(dim)
    return _stored_like(x, result)


def antialiased_resize_backward(
    kind: _Filter,
    gradient: Tensor,
    size: Sequence[int],
    shape: Sequence[int],
    align_corners: bool,
    *scales: float | None,
) -> Tensor:
    if not _are_fixed(*size, *shape[2:]):
        return NotImplemented
    result = gradient.to(torch.promote_types(gradient.dtype, torch.float32))
    for dim, places, weights in _passes(kind, shape[2:], size, align_corners, scales, result.dtype):
        shares = torch.where(weights != 0, result.movedim(dim, -1)[..., None] * weights, 0)
        zeros = shares.new_zeros(*shares.shape[:3], shape[dim])
        result = aten.index_put(zeros, [None, None, None, places], shares, True).movedim(-1, dim)
    return _stored_like(gradient, result)


composite(aten._upsample_bilinear2d_aa.default)(partial(antialiased_resize, _TRIANGLE))
composite(aten._upsample_bicubic2d_aa.default)(partial(antialiased_resize, _CUBIC))
composite(aten._upsample_bilinear2d_aa_backward.default)(partial(antialiased_resize_backward, _TRIANGLE))
composite(aten._upsample_bicubic2d_aa_backward.default)(partial(antialiased_resize_backward, _CUBIC))
