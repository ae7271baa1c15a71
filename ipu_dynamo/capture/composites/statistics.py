"""Counting values, and reducing segments."""

import torch
from torch import Tensor

from ipu_dynamo.capture.composites.table import composite

aten = torch.ops.aten


@composite(aten.histc.default)
def histogram(x: Tensor, bins: int = 100, start: float = 0, stop: float = 0) -> Tensor:
    if x.dtype not in (torch.float32, torch.float64) or x.numel() == 0 or bins <= 0 or start > stop:
        return NotImplemented
    low, high = (x.min(), x.max()) if start == stop else (x.new_full((), start), x.new_full((), stop))
    aten._assert_async.msg(low.isfinite() & high.isfinite(), "The range of a histogram must be finite.")
    margin = (low == high).to(x.dtype)
    x, low, high = x.flatten(), low - margin, high + margin
    inside = (x >= low) & (x <= high)
    chosen = torch.where(inside, (x - low) * bins / (high - low), 0).long().clamp(0, bins - 1)
    return chosen.new_zeros(bins).index_add(0, chosen, inside.long()).to(x.dtype)


@composite(aten.mode.default)
def mode(x: Tensor, dim: int = -1, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    """The least of the commonest values, and its last position."""
    if x.dim() == 0 or x.numel() == 0:
        return NotImplemented
    values, positions = x.movedim(dim, -1).sort(stable=True)
    ranks = torch.arange(values.shape[-1])
    run_starts = torch.where(values != values.roll(1, -1), ranks, 0).cummax(-1).values
    end = (ranks - run_starts).argmax(-1, keepdim=True)
    value, position = (part.gather(-1, end).movedim(-1, dim) for part in (values, positions))
    return (value, position) if keepdim else (value.squeeze(dim), position.squeeze(dim))


_REDUCTIONS = {
    "sum": ("sum", 0),
    "mean": ("sum", 0),
    "prod": ("prod", 1),
    "max": ("amax", -torch.inf),
    "min": ("amin", torch.inf),
}


def _segments(x: Tensor, offsets: Tensor) -> Tensor:
    """The segment of each element, counting from 1. Those before the first or after the last have a spare one."""
    places = torch.arange(x.shape[offsets.dim() - 1]).expand(x.shape[: offsets.dim()])
    return torch.searchsorted(offsets, places, right=True)[(..., *[None] * (x.dim() - offsets.dim()))].expand(x.shape)


@composite(aten.segment_reduce.default)
def segment_reduce(
    x: Tensor,
    reduce: str,
    lengths: Tensor | None = None,
    indices: Tensor | None = None,
    offsets: Tensor | None = None,
    axis: int = 0,
    unsafe: bool = False,
    initial: float | None = None,
) -> Tensor:
    if offsets is None and lengths is not None:
        is_valid = (lengths >= 0).all() & (unsafe | (lengths.sum(-1) == x.shape[axis]).all())
        aten._assert_async.msg(is_valid, "Segment lengths must not be negative, and must add up to the data's.")
        offsets = torch.nn.functional.pad(lengths.cumsum(-1), (1, 0))
    if offsets is None or indices is not None or offsets.dim() != axis + 1:
        return NotImplemented
    count, trailing = offsets.shape[-1] - 1, (..., *[None] * (x.dim() - offsets.dim()))
    reduction, identity = _REDUCTIONS[reduce]
    start = x.new_full((*x.shape[:axis], count + 2, *x.shape[axis + 1 :]), identity if initial is None else initial)
    result = start.scatter_reduce(axis, _segments(x, offsets), x, reduction).narrow(axis, 1, count)
    return result / offsets.diff()[trailing].clamp(min=int(initial is not None)) if reduce == "mean" else result


@composite(aten._segment_reduce_backward.default)
def segment_reduce_backward(
    gradient: Tensor,
    result: Tensor,
    x: Tensor,
    reduce: str,
    lengths: Tensor | None = None,
    offsets: Tensor | None = None,
    axis: int = 0,
    initial: float | None = None,
) -> Tensor:
    if offsets is None and lengths is not None:
        offsets = torch.nn.functional.pad(lengths.cumsum(-1), (1, 0))
    if offsets is None or offsets.dim() != axis + 1 or reduce == "prod":
        return NotImplemented
    segments, trailing = _segments(x, offsets), x.dim() - offsets.dim()

    def with_spares(each: Tensor) -> Tensor:
        return torch.nn.functional.pad(each, (*[0, 0] * trailing, 1, 1))

    if reduce == "mean":
        gradient = gradient / offsets.diff()[(..., *[None] * trailing)]
    shares = with_spares(gradient).gather(axis, segments)
    if reduce in ("sum", "mean"):
        return shares
    is_extreme = (x == with_spares(result).gather(axis, segments)) | x.isnan()
    ties = torch.zeros_like(with_spares(result), dtype=torch.int32).scatter_add(axis, segments, is_extreme.int())
    # Eager divides a gradient among equal extremes only if it is positive.
    return torch.where(is_extreme, torch.where(shares > 0, shares / ties.gather(axis, segments), shares), 0)
