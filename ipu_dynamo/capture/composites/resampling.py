"""Reading a tensor at other places than its own grid."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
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


class _Pass(NamedTuple):
    """The resizing of one dimension. The filter widens as the image shrinks."""

    kind: _Filter
    dim: int
    old: int
    new: int
    step: float  # between outputs, among the old elements
    dtype: torch.dtype

    @property
    def reach(self) -> float:
        return max(self.step, 1.0) * self.kind.radius

    def _centres(self, outputs: Tensor) -> Tensor:
        return (outputs.to(self.dtype) + 0.5) * self.step

    def _weigh(self, places: Tensor, outputs: Tensor) -> Tensor:
        distances = ((places - self._centres(outputs) + 0.5) / max(self.step, 1.0)).abs()
        is_tap = (distances < self.kind.radius) & (places < self.old) & (outputs < self.new)
        return torch.where(is_tap, self.kind.weigh(distances), 0)

    def _unscaled(self) -> tuple[Tensor, Tensor]:
        outputs = torch.arange(self.new)[:, None]
        first = (self._centres(outputs) - self.reach + 0.5).long().clamp(min=0)
        places = first + torch.arange(2 * math.ceil(self.reach) + 1)
        return places, self._weigh(places, outputs)

    def taps(self) -> tuple[Tensor, Tensor]:
        """The `[new, taps]` places and weights."""
        places, weights = self._unscaled()
        return places.clamp(max=self.old - 1), weights / weights.sum(1, keepdim=True)

    def transposed_taps(self) -> tuple[Tensor, Tensor]:
        """The `[old, taps]` outputs that read each old element, and its weight in them."""
        places, outputs = torch.arange(self.old)[:, None], torch.arange(self.new).expand(self.old, -1)
        if self.step and (count := math.ceil(2 * self.reach / self.step) + 2) < self.new:
            outputs = ((places.double() + 0.5 - self.reach) / self.step - 0.5).long().clamp(min=0) + torch.arange(count)
        weights, outputs = self._weigh(places, outputs), outputs.clamp(max=self.new - 1)
        return outputs, weights / self._unscaled()[1].sum(1)[outputs]


def _passes(
    kind: _Filter,
    before: Sequence[int],
    after: Sequence[int],
    align_corners: bool,
    scales: Sequence[float | None],
    dtype: torch.dtype,
) -> Iterator[_Pass]:
    for dim, old, new, scale in zip((2, 3), before, after, (*scales, None, None)):
        step = 1 / scale if scale else old / new
        if align_corners:
            step = (old - 1) / (new - 1) if new > 1 else 0.0
        if old != new:
            yield _Pass(kind, dim, old, new, step, torch.promote_types(dtype, torch.float32))


def _mixed(x: Tensor, tables: Mapping[int, tuple[Tensor, Tensor]]) -> Tensor:
    """Weighted sums along each dimension that has places and weights."""
    result = x.to(torch.promote_types(x.dtype, torch.float32))
    # Rows are mixed by whole vectors and columns lane by lane, so the columns go when there are fewer rows.
    for dim in sorted(tables, reverse=2 in tables and len(tables[2][0]) > x.shape[2]):
        places, weights = tables[dim]
        places, weights = ops.opaque(places.T.flatten().int()), ops.opaque(weights.T.flatten()).view(-1, len(places))
        taps = ops.opaque(result).index_select(dim, places).unflatten(dim, weights.shape)
        weights = weights[..., None] if dim == 2 else weights
        result = torch.where(weights != 0, taps * weights, 0).sum(dim)
    return _stored_like(x, result)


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
    passes = _passes(kind, x.shape[2:], size, align_corners, scales, x.dtype)
    return _mixed(x, {each.dim: each.taps() for each in passes})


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
    passes = _passes(kind, shape[2:], size, align_corners, scales, gradient.dtype)
    return _mixed(gradient, {each.dim: each.transposed_taps() for each in passes})


composite(aten._upsample_bilinear2d_aa.default)(partial(antialiased_resize, _TRIANGLE))
composite(aten._upsample_bicubic2d_aa.default)(partial(antialiased_resize, _CUBIC))
composite(aten._upsample_bilinear2d_aa_backward.default)(partial(antialiased_resize_backward, _TRIANGLE))
composite(aten._upsample_bicubic2d_aa_backward.default)(partial(antialiased_resize_backward, _CUBIC))
