"""Pooling in any dimension, and its gradients. Most gradients gather from the windows that cover each input."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from ipu_dynamo.codegen.loops.expressions import (
    Expr,
    all_of,
    as_expr,
    compute_type,
    guarded,
    identity_of,
    in_range,
    index_of,
    is_less,
    maximum,
    minimum,
    rarely,
    value_of,
    where,
)
from ipu_dynamo.codegen.loops.indices import Index, Shape, flatten, is_nonnegative, is_within, product, typical
from ipu_dynamo.lowering.registry import expected, is_used, lowers
from ipu_dynamo.lowering.rules.indexing import scattered
from ipu_dynamo.lowering.tensors.context import Unsupported, current
from ipu_dynamo.lowering.tensors.lazy import Lazy, full, pointwise, require_shape, stored
from ipu_dynamo.lowering.tensors.reduce import reduce
from ipu_dynamo.lowering.tensors.windows import Window

aten = torch.ops.aten

# Given a tensor, a dtype, a reduction and `term(input index, output index)`, it reduces each window.
Stage = Callable[[Lazy, torch.dtype, str, Callable[[Shape, Shape], Expr]], Lazy]

UNROLLED_TAPS = 9
_TESTS_PER_LANE = 2  # testing a window for a whole vector takes about half as long as scattering one element


def _windows(count: int, outputs: Shape, taps: Any, stride: Any, padding: Any, dilation: Any = 1) -> list[Window]:
    settings = [
        [value] if isinstance(value, int) else list(value) for value in (taps, stride or taps, dilation, padding)
    ]
    if not all(isinstance(value, int) for values in settings for value in values):
        raise Unsupported
    return [
        Window(*values) for values in zip(outputs[-count:], *(values * (count // len(values)) for values in settings))
    ]


def _clamped(position: Index, extent: Index) -> Index:
    if is_within(position, extent):
        return position
    return index_of(minimum(maximum(value_of(position), 0), extent - 1), extent)


def _over_windows(
    windows: Sequence[Window], x: Lazy, dtype: torch.dtype, reduction: str, term: Callable[[Shape, Shape], Expr]
) -> Lazy:
    """Reduce `term(input index, output index)` over the taps of each window that fall inside `x`."""
    count, leading = len(windows), x.ndim - len(windows)
    windows = [window.cropped(extent)[0] for window, extent in zip(windows, x.shape[leading:])]
    shape = (*x.shape[:leading], *(w.outputs for w in windows))
    # An extreme does not change if an element is read twice, which is cheaper than a mask where lanes share the place.
    repeats_edges = reduction != "add" and x.memory_order()[-1] < leading and all(w.dilation == 1 for w in windows)

    def element(index: Shape) -> Expr:
        output, taps = index[: x.ndim], index[x.ndim :]
        place = [o * w.stride + t * w.dilation - w.before for w, o, t in zip(windows, output[leading:], taps)]
        if repeats_edges:
            place = list(map(_clamped, place, x.shape[leading:]))
        inside = all_of(in_range(position, 0, extent) for position, extent in zip(place, x.shape[leading:]))
        return guarded(inside, term((*output[:leading], *place), output).to(dtype), identity_of(reduction, dtype))

    terms = Lazy((*shape, *(w.taps for w in windows)), dtype, element)
    return reduce(terms, range(x.ndim, x.ndim + count), reduction, UNROLLED_TAPS).reshape(shape)


def _over_covering_windows(x: Lazy, windows: Sequence[Window], term: Callable[[Shape, Shape, Expr], Expr]) -> Lazy:
    """Sum `term(input index, output index, whether that window exists and spans the input)` for each input."""
    leading, dtype = x.ndim - len(windows), compute_type(x.dtype)
    windows = [window.cropped(extent)[0] for window, extent in zip(windows, x.shape[leading:])]
    reaches = [(w.taps - 1) * w.dilation + 1 for w in windows]

    def element(index: Shape) -> Expr:
        place, conditions, outputs = index[: x.ndim], [], []
        for w, reach, position, back in zip(windows, reaches, place[leading:], index[x.ndim :]):
            outputs.append((position + w.before) // w.stride - back)
            conditions.append(in_range(outputs[-1], 0, w.outputs))
            if reach % w.stride and not is_nonnegative(reach - (back + 1) * w.stride):
                conditions.append(is_less(position + w.before - outputs[-1] * w.stride, reach))
        return term(place, (*place[:leading], *outputs), all_of(conditions)).to(dtype)

    terms = Lazy((*x.shape, *(-(-reach // w.stride) for w, reach in zip(windows, reaches))), dtype, element)
    return reduce(terms, range(x.ndim, terms.ndim), "add", UNROLLED_TAPS).reshape(x.shape)


def _position_in_plane(x: Lazy, count: int, place: Shape) -> Expr:
    return value_of(flatten(place[-count:], x.shape[-count:]))


def _position_type(x: Lazy, count: int) -> torch.dtype:
    return torch.int32 if isinstance(plane := math.prod(x.shape[-count:]), int) and plane < 2**31 else torch.int64


def peaks_and_positions(x: Lazy, count: int, *stages: Stage) -> tuple[Lazy, Lazy]:
    """Max pooling of the last `count` dimensions, in one stage or with each pooling the results of the one before.

    Eager picks the first of equal values, but the last NaN. So the least mark wins, and a NaN's is `~position`.
    """
    dtype = _position_type(x, count)
    places = Lazy(x.shape, dtype, lambda place: _position_in_plane(x, count, place).to(dtype))
    peaks, marks = x, pointwise(lambda value, place: where(value.ne(value), ~place, place), x.keep(), places)
    for stage in stages:
        values, peaks = peaks, _peaks(stage, peaks.keep())
        if is_used(1):
            marks = _least_marks(stage, values, peaks.keep(), marks)
            if values is x and marks.is_computed():  # the windows are unrolled, so a branch can skip the search for NaN
                usual = _least_marks(stage, values, peaks, places)
                marks = pointwise(lambda peak, *choices: rarely(peak.ne(peak), *choices), peaks, marks, usual)
            marks = marks if stage is stages[-1] else marks.keep()
    return peaks, marks.map(lambda p: maximum(p, ~p)).keep() if is_used(1) else full(peaks.shape, 0, dtype)


def _peaks(stage: Stage, values: Lazy) -> Lazy:
    return stage(values, compute_type(values.dtype), "max", lambda place, _: values[place])


def _least_marks(stage: Stage, values: Lazy, peaks: Lazy, marks: Lazy) -> Lazy:
    """Of the values that are no less than their window's peak. If that is NaN, all are."""
    unmarked = torch.iinfo(marks.dtype).max
    return stage(
        values, marks.dtype, "min", lambda place, output: where(values[place] < peaks[output], unmarked, marks[place])
    )


def _in_stages(x: Lazy, windows: Sequence[Window]) -> list[list[Window]]:
    """Large windows that overlap are taken one dimension at a time, from the last."""
    if math.prod(typical(w.taps) for w in windows) <= UNROLLED_TAPS or all(
        w.stride >= typical(w.taps) for w in windows
    ):
        return [list(windows)]
    before = x.shape[-len(windows) :]
    return [
        [*(Window(extent, 1) for extent in before[:dim]), window, *(Window(w.outputs, 1) for w in windows[dim + 1 :])]
        for dim, window in reversed(list(enumerate(windows)))
        if window != Window(before[dim], 1)
    ]


def _with_channels_last(x: Lazy, count: int) -> Lazy:
    """If there are enough channels to fill vectors, which then need no masks at the edges of the windows."""
    channels = x.ndim - count - 1
    if typical(x.shape[channels]) < current().target.lanes() or x.memory_order()[-1] == channels:
        return x
    return stored(x.store_dense(sorted(range(x.ndim), key=lambda dim: dim == channels)))


def sent_back(gradient: Lazy, x: Lazy, count: int, chosen: Lazy) -> Lazy:
    """The gradient of a max pool: each output's is added to the input that it chose, which must exist."""
    plane = product(x.shape[-count:])
    zeros = full((*x.shape[:-count], plane), 0, compute_type(x.dtype))
    sums = scattered(zeros, gradient, lambda index: (*index[:-count], index_of(chosen[index], plane)), "add")
    return sums.reshape(x.shape)


def _is_better_gathered(gradient: Lazy, windows: Sequence[Window]) -> bool:
    """A gather tests each window that covers an input, a vector at a time. A scatter takes each output alone."""
    tests = math.prod(-(-((typical(w.taps) - 1) * w.dilation + 1) // w.stride) * w.stride for w in windows)
    is_along_rows = gradient.memory_order()[-1] == gradient.ndim - 1
    return tests <= (current().target.lanes() // 2 if is_along_rows else _TESTS_PER_LANE * current().target.lanes())


def _register_max_pool(count: int, forward: Any, backward: Any) -> None:
    @lowers(forward)
    def max_pool(x: Lazy, taps: Any, stride: Any = (), padding: Any = 0, dilation: Any = 1, ceil: bool = False) -> Any:
        stages = _in_stages(x, _windows(count, expected().shape, taps, stride, padding, dilation))
        x = _with_channels_last(x, count) if len(stages) > 1 else x
        return peaks_and_positions(x, count, *(partial(_over_windows, windows) for windows in stages))

    @lowers(backward)
    def max_pool_backward(
        gradient: Lazy, x: Lazy, taps: Any, stride: Any, padding: Any, dilation: Any, ceil: bool, chosen: Lazy
    ) -> Lazy:
        require_shape(chosen, gradient.shape)
        windows = _windows(count, gradient.shape, taps, stride, padding, dilation)
        dtype = _position_type(x, count)
        if not _is_better_gathered(chosen, windows):
            # A window that holds nothing but padding has chosen no input.
            exists = chosen.map(lambda position: (position >= 0) & (position < product(x.shape[-count:])))
            return sent_back(pointwise(where, exists, gradient, 0), x, count, pointwise(where, exists, chosen, 0))
        gradient, chosen = gradient.keep(), chosen.to(dtype).keep()
        lanes_share_places = chosen.memory_order()[-1] < x.ndim - count

        def share(place: Shape, output: Shape, spans: Expr) -> Expr:
            position = _position_in_plane(x, count, place).to(dtype)
            if not lanes_share_places:
                return guarded(spans, where(chosen[output].eq(position), gradient[output], 0), 0)
            # Asking a window for a position that none can have chosen is cheaper than masking its loads.
            nearest = (*output[:-count], *map(_clamped, output[-count:], chosen.shape[-count:]))
            return where(chosen[nearest].eq(where(spans, position, torch.iinfo(dtype).min)), gradient[nearest], 0)

        return _over_covering_windows(x, windows, share)


def _divisor(x: Lazy, windows: Sequence[Window], output: Shape, counts_padding: bool, override: Index | None) -> Expr:
    size = value_of(override or 1)
    for w, position, extent in zip(windows, output[-len(windows) :], x.shape[-len(windows) :]) if not override else ():
        margin, start = w.before * counts_padding, position * w.stride - w.before
        size *= minimum(value_of(start + w.taps), value_of(extent + margin)) - maximum(value_of(start), -margin)
    return as_expr(size.to(torch.int32), compute_type(x.dtype))


def _register_average_pool(count: int, forward: Any, backward: Any) -> None:
    @lowers(forward)
    def average_pool(
        x: Lazy,
        taps: Any,
        stride: Any = (),
        padding: Any = 0,
        ceil: bool = False,
        counts_padding: bool = True,
        override: Any = None,
    ) -> Any:
        if not x.dtype.is_floating_point:
            raise Unsupported
        windows = _windows(count, expected().shape, taps, stride, padding)
        sums = _over_windows(windows, x.keep(), compute_type(x.dtype), "add", lambda place, _: x[place])
        return lambda index: sums[index] / _divisor(x, windows, index, counts_padding, override)

    @lowers(backward)
    def average_pool_backward(
        gradient: Lazy, x: Lazy, taps: Any, stride: Any, padding: Any, ceil: bool, counts_padding: bool, override: Any
    ) -> Lazy:
        windows = _windows(count, gradient.shape, taps, stride, padding)
        shares = Lazy(
            gradient.shape,
            compute_type(x.dtype),
            lambda i: gradient[i] / _divisor(x, windows, i, counts_padding, override),
        )
        shares.keep()
        return _over_covering_windows(x, windows, lambda _, output, spans: guarded(spans, shares[output], 0))


_register_max_pool(2, aten.max_pool2d_with_indices, aten.max_pool2d_with_indices_backward)
_register_max_pool(3, aten.max_pool3d_with_indices, aten.max_pool3d_with_indices_backward)
_register_average_pool(2, aten.avg_pool2d, aten.avg_pool2d_backward)
_register_average_pool(3, aten.avg_pool3d, aten.avg_pool3d_backward)
