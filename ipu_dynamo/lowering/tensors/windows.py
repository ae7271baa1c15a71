"""Sliding windows over `[batch, channel, *space]` tensors, which are stored with their channels adjacent."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from ipu_dynamo.codegen.loops.expressions import Operand, compute_type
from ipu_dynamo.codegen.loops.indices import Index, Shape, dot
from ipu_dynamo.lowering.tasks import View
from ipu_dynamo.lowering.tensors.context import current
from ipu_dynamo.lowering.tensors.lazy import Lazy, assign, full, replaced, stored


@dataclass(frozen=True)
class Window:
    """Along one dimension, output `o` reads input `o * stride + tap * dilation - before` for each tap."""

    outputs: Index
    taps: Index
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0  # the most that the last window can overhang the input by

    @property
    def span(self) -> Index:
        return (self.outputs - 1) * self.stride + (self.taps - 1) * self.dilation + 1

    def overhang(self, inputs: Index) -> int:
        exact = self.span - self.before - inputs
        return exact if isinstance(exact, int) else self.after

    def live_taps(self, inputs: Index) -> range | None:
        """The taps that ever see an input and not just padding, if that is known now."""
        if not all(isinstance(value, int) for value in (inputs, self.outputs, self.taps)):
            return None
        first = -(((self.outputs - 1) * self.stride - self.before) // self.dilation)
        return range(max(first, 0), min((inputs - 1 + self.before) // self.dilation + 1, self.taps))  # type: ignore[arg-type, type-var]

    def cropped(self, inputs: Index) -> tuple[Window, int]:
        """This window less the taps that only ever see padding, and the number of the first that is left."""
        live = self.live_taps(inputs)
        if not live:
            return self, 0
        return replace(self, taps=len(live), before=self.before - live.start * self.dilation), live.start


def channels_last(ndim: int) -> list[int]:
    return [0, *range(2, ndim), 1]


def windows_of(padded: Lazy, windows: Sequence[Window]) -> Lazy:
    """`[batch, channel, *outputs, *taps]` of a tensor that starts where the first window does."""
    count = len(windows)

    def source(index: Shape) -> list[Index]:
        places = zip(windows, index[2 : 2 + count], index[2 + count :])
        return [*index[:2], *(output * w.stride + tap * w.dilation for w, output, tap in places)]

    return padded.reindex((*padded.shape[:2], *(w.outputs for w in windows), *(w.taps for w in windows)), source)


def with_halo(x: Lazy, windows: Sequence[Window], widen: bool = True, fill: Operand = 0) -> Lazy:
    """`x` in memory, channels last and if asked in its compute type, with `fill` wherever the windows overhang it."""
    before, spans = (0, 0, *(w.before for w in windows)), (*x.shape[:2], *(w.span for w in windows))
    after = [0, 0, *(w.overhang(extent) for w, extent in zip(windows, x.shape[2:]))]
    margins = [(max(low, 0), max(high, 0)) for low, high in zip(before, after)]
    view = _covering(x, margins, compute_type(x.dtype) if widen else x.dtype, fill)
    current().padded.setdefault(view.buffer, (view, fill))
    return stored(View(view.buffer, spans, view.strides, view.offset - dot(before, view.strides)))


def _covering(x: Lazy, margins: Sequence[tuple[int, int]], dtype: torch.dtype, fill: Operand) -> View:
    """A view of `x` that has at least these margins around it."""
    order = channels_last(x.ndim)
    if all(margin == (0, 0) for margin in margins) and dtype == x.dtype:
        view = x.as_view()
        return view if view is not None and (view.strides[1] == 1 or x.shape[1] == 1) else x.store_dense(order)
    for known, value, view in x.halos:
        if (view.dtype, value) == (dtype, fill) and all(
            have >= need for pair, needed in zip(known, margins) for have, need in zip(pair, needed)
        ):
            return view
    whole = current().allocate(
        tuple(low + extent + high for (low, high), extent in zip(margins, x.shape)), dtype, order
    )
    region = whole
    for dim, (low, high) in enumerate(margins):
        for start, length in ((0, low), (low + x.shape[dim], high)):
            border = _narrowed(region, dim, start, length)
            assign(border, full(border.shape, fill, dtype))
        region = _narrowed(region, dim, low, x.shape[dim])
    x.move_to(region)
    x.halos.append((margins, fill, region))
    return region


def _narrowed(view: View, dim: int, start: Index, length: Index) -> View:
    return View(view.buffer, replaced(view.shape, dim, length), view.strides, view.offset + start * view.strides[dim])
