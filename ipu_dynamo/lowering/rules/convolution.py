"""Convolutions of any dimension, and their gradients, as products over windows that are read in place."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from ipu_dynamo.codegen.loops.expressions import compute_type
from ipu_dynamo.codegen.loops.indices import Index, Shape, ceil_divide, dot, product, typical
from ipu_dynamo.lowering.products import (
    guarded_winograd,
    narrow_groups,
    quantised,
    quantised_convolution,
    winograd,
    words,
)
from ipu_dynamo.lowering.products.contract import contract
from ipu_dynamo.lowering.products.window_product import WindowProduct, channels_second
from ipu_dynamo.lowering.registry import READS_MEMORY, expected, lowers
from ipu_dynamo.lowering.tasks import View
from ipu_dynamo.lowering.tensors.context import Unsupported, current
from ipu_dynamo.lowering.tensors.lazy import Lazy, assign, full, stored
from ipu_dynamo.lowering.tensors.reduce import reduce, total, without
from ipu_dynamo.lowering.tensors.windows import Window, channels_last, windows_of, with_halo

aten = torch.ops.aten

_UNROLLED_TAPS = 16
_SHIFT_COST = 8  # multiplications that take as long as storing a partial sum and adding it to another


def _windows(outputs: Shape, taps: Shape, stride: Any, padding: Any, dilation: Any) -> list[Window]:
    stride, padding, dilation = (list(values) * (len(taps) // len(values)) for values in (stride, padding, dilation))
    if not all(isinstance(value, int) for value in (*taps, *stride, *padding, *dilation)):
        raise Unsupported
    return [Window(*values, values[-1]) for values in zip(outputs, taps, stride, dilation, padding)]


def _without_dead_taps(x: Lazy, windows: Sequence[Window]) -> tuple[list[Window], list[int]]:
    """The windows less the taps that only ever see padding, as on the small images deep in a network."""
    cropped = [window.cropped(extent) for window, extent in zip(windows, x.shape[2:])]
    return [window for window, _ in cropped], [first for _, first in cropped]


def correlate(x: Lazy, weight: Lazy, windows: Sequence[Window], groups: Index) -> Lazy:
    """`[batch, in, *space]` with `[out, in / groups, *taps]`, as `[batch, out, *outputs]`."""
    windows, first_taps = _without_dead_taps(x, windows)
    for dim, (window, first) in enumerate(zip(windows, first_taps)):
        weight = weight.narrow(2 + dim, first, window.taps)
    if (y := quantised_convolution.correlate(x, weight, windows, groups)) is not None:
        return y
    if not x.dtype.is_floating_point:
        raise Unsupported
    (outs, ins, *_), is_float = weight.shape, weight.quantised is None
    is_reused = is_float and current().is_reused(weight.keep_unless_cheap().sample().leaves)
    if is_float and (size := winograd.tile_size(x, outs, windows, typical(groups), is_reused)):
        return channels_second(winograd.correlate(x, weight, windows, size))
    is_narrow = narrow_groups.is_narrow(weight, groups, windows[-1].outputs)
    may_guard = is_float and (groups == 1 or not is_narrow)
    if may_guard and (blocks := guarded_winograd.choose_blocks(x, weight, windows, groups)):
        return guarded_winograd.correlate(x, weight, windows, groups, blocks)
    if is_narrow:
        return narrow_groups.correlate(windows_of(with_halo(x, windows), windows), weight, groups)
    if groups == 1 and _has_few_outputs(weight, windows[-1]):
        return _tap_by_tap(x, weight, windows)
    padded = with_halo(x, windows, widen=not words.can_pair(ins, x.dtype, weight.dtype))
    layout = WindowProduct(weight.shape, windows, groups)
    left, right = layout.left(padded), layout.right(weight)
    return layout.result(quantised.contract(left, right, True) or contract(left, right, batch_inside=True), x.shape[0])


def _has_few_outputs(weight: Lazy, last: Window) -> bool:
    """So few that a vector is better filled with a row of taps of each."""
    if last.stride != 1 or not all(isinstance(extent, int) for extent in weight.shape):
        return False
    (outs, *summed, taps), lanes = weight.shape, current().target.lanes(compute_type(weight.dtype))
    direct = product(summed) * taps * ceil_divide(outs, lanes) * last.outputs
    by_taps = product(summed) * ceil_divide(outs * taps, lanes) * last.span + taps * _SHIFT_COST * last.outputs
    return 3 * typical(by_taps) < 2 * typical(direct)


def _tap_by_tap(x: Lazy, weight: Lazy, windows: Sequence[Window]) -> Lazy:
    """The taps of the last dimension are channels of a partial result, which are then shifted and added."""
    (outs, *summed, taps), last = weight.shape, windows[-1]
    stacked = weight.permute([weight.ndim - 1, *range(weight.ndim - 1)]).reshape((taps * outs, *summed, 1))
    parts = correlate(x, stacked, [*windows[:-1], replace(last, outputs=last.span, taps=1)], 1)
    shifted = parts.reindex(
        (x.shape[0], outs, *(window.outputs for window in windows), taps),
        lambda i: (i[0], i[-1] * outs + i[1], *i[2:-2], i[-2] + i[-1] * last.dilation),
    )
    return without(reduce(shifted, [x.ndim], "add", _UNROLLED_TAPS), [x.ndim])


def _phase(window: Window, phase: int, inputs: Index) -> tuple[Window, list[int]]:
    """For the inputs at `phase` modulo the stride: the window over the outputs that touch them, and its taps."""
    reaching = [
        t for t in range(typical(window.taps)) if (phase + window.before - t * window.dilation) % window.stride == 0
    ]
    taps = reaching[::-1]
    before = (taps[0] * window.dilation - phase - window.before) // window.stride if taps else 0
    dilation = window.dilation // math.gcd(window.dilation, window.stride)
    overhang = typical(window.taps) * window.dilation + 1
    return Window(ceil_divide(inputs - phase, window.stride), len(taps), 1, dilation, before, overhang), taps


def spread(y: Lazy, weight: Lazy, windows: Sequence[Window], space: Shape, groups: Index) -> Lazy:
    """The transpose of `correlate`: its input's gradient. A stride splits it into phases that multiply no zeros."""
    outs, ins, *taps = weight.shape
    swapped = weight.reshape((groups, outs // groups, ins, *taps)).permute([0, 2, 1, *range(3, 3 + len(taps))])
    swapped = swapped.reshape((groups * ins, outs // groups, *taps))
    phases = [[_phase(w, phase, extent) for phase in range(w.stride)] for w, extent in zip(windows, space)]

    def part(chosen: Sequence[tuple[Window, list[int]]]) -> Lazy:
        narrowed = swapped
        for dim, (_, picked) in enumerate(chosen):
            narrowed = narrowed.narrow(2 + dim, picked[0], len(picked), picked[1] - picked[0] if picked[1:] else 1)
        return correlate(y, narrowed, [window for window, _ in chosen], groups)

    if all(window.stride == 1 for window in windows):
        return part([options[0] for options in phases])
    result = current().allocate((y.shape[0], groups * ins, *space), compute_type(y.dtype), channels_last(y.ndim))
    strides = (*result.strides[:2], *(stride * w.stride for stride, w in zip(result.strides[2:], windows)))
    # The phase with the most taps goes first, so that the others find its padded copy wide enough.
    for starts in sorted(itertools.product(*(range(w.stride) for w in windows)), reverse=True):
        chosen = [options[start] for options, start in zip(phases, starts)]
        shape = (*result.shape[:2], *(window.outputs for window, _ in chosen))
        place = View(result.buffer, shape, strides, dot(starts, result.strides[2:]))
        if 0 not in shape:
            assign(place, part(chosen) if all(picked for _, picked in chosen) else full(shape, 0, result.dtype))
    return stored(result)


def _has_few_gradients(x: Lazy, gradient: Lazy) -> bool:
    """Vectors usually run along the gradient's channels, which may be too few to fill one."""
    ins, outs, lanes = typical(x.shape[1]), typical(gradient.shape[1]), current().target.lanes(compute_type(x.dtype))
    return 2 * outs <= min(ins, lanes)


def _along_input_channels(patches: Lazy, gradient: Lazy) -> Lazy:
    """The weights' gradient as a product for each tap, with a row for each of the few output channels."""
    (batch, outs, *outputs), ins, taps = gradient.shape, patches.shape[1], patches.shape[gradient.ndim :]
    depth = batch * product(outputs[:-1]), outputs[-1]
    left = gradient.permute([1, 0, *range(2, gradient.ndim)]).reshape((1, outs, *depth))
    right = patches.permute([*range(gradient.ndim, patches.ndim), 0, *range(2, gradient.ndim), 1])
    sums = contract(left.expand((product(taps), outs, *depth)), right.reshape((product(taps), *depth, ins)))
    return sums.permute([1, 2, 0]).reshape((outs, ins, *taps))


def weight_gradient(x: Lazy, gradient: Lazy, windows: Sequence[Window], groups: Index) -> Lazy:
    all_taps = [window.taps for window in windows]
    windows, first_taps = _without_dead_taps(x, windows)
    (batch, outs, *outputs), ins, count = gradient.shape, x.shape[1] // groups, len(windows)
    if [w.taps for w in windows] == all_taps and (size := winograd.tile_size(x, outs, windows, typical(groups), False)):
        return winograd.weight_gradient(x, gradient, windows, size).permute([3, 0, 1, 2])
    taps, patches = [w.taps for w in windows], windows_of(with_halo(x, windows), windows)
    gradient = with_halo(gradient, [Window(extent, 1) for extent in outputs])
    if narrow_groups.has_narrow_gradient((outs, ins, *taps), groups, patches.dtype):
        result = narrow_groups.weight_gradient(patches, gradient, groups)
    elif ins == 1 and groups != 1:
        shape = (batch, outs, *outputs, *taps)
        products = Lazy(
            shape, patches.dtype, lambda i: gradient[i[: 2 + count]] * patches[(i[0], i[1] // (outs // groups), *i[2:])]
        )
        result = total(products, [0, *range(2, 2 + count)]).reshape((outs, 1, *taps))
    elif groups == 1 and _has_few_gradients(x, gradient):
        result = _along_input_channels(patches, gradient)
    else:
        # The sum runs over the batch and the outputs. Its inner loop takes them all if they are evenly spaced.
        summed = [0, *range(3, 3 + count)]
        runs: Index
        if product(outputs) == 1 or (all((w.taps, w.stride, w.before) == (1, 1, 0) for w in windows) and not x.halos):
            runs, steps = 1, batch * product(outputs)
        else:
            runs, steps = batch * product(outputs[:-1]), outputs[-1]
        left = patches.reshape((batch, groups, ins, *outputs, *taps)).permute(
            [1, *range(3 + count, 3 + 2 * count), 2, *summed]
        )
        right = gradient.reshape((batch, groups, outs // groups, *outputs)).permute([1, *summed, 2])
        sums = contract(
            left.reshape((groups, product(taps) * ins, runs, steps)),
            right.reshape((groups, runs, steps, outs // groups)),
            True,
        )
        result = sums.reshape((groups, *taps, ins, outs // groups)).permute(
            [0, count + 2, count + 1, *range(1, 1 + count)]
        )
        result = result.reshape((outs, ins, *taps))
    return result if taps == all_taps else result.pad([0, 0, *first_taps], (outs, ins, *all_taps))


def _require_floats(*tensors: Lazy) -> None:
    if any(not tensor.dtype.is_floating_point or 0 in tensor.shape for tensor in tensors):
        raise Unsupported


@lowers(aten.convolution, kind=READS_MEMORY)
def convolution(
    x: Lazy,
    weight: Lazy,
    bias: Lazy | None,
    stride: Any,
    padding: Any,
    dilation: Any,
    transposed: bool,
    _: Any,
    groups: Index,
) -> Lazy:
    if transposed or x.dtype != torch.int32 or 0 in x.shape + weight.shape:
        _require_floats(x, weight)
    space = expected().shape[2:]
    windows = _windows(x.shape[2:] if transposed else space, weight.shape[2:], stride, padding, dilation)
    y = spread(x, weight, windows, space, groups) if transposed else correlate(x, weight, windows, groups)
    y = y.to(compute_type(x.dtype))
    return y if bias is None else y + bias.reshape((bias.shape[0],) + (1,) * len(space))


@lowers(aten.convolution_backward, kind=READS_MEMORY)
def convolution_backward(
    gradient: Lazy,
    x: Lazy,
    weight: Lazy,
    _: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    transposed: bool,
    __: Any,
    groups: Index,
    wanted: Sequence[bool],
) -> list[Lazy | None]:
    _require_floats(gradient, x, weight)
    wide, narrow = (gradient, x) if transposed else (x, gradient)
    windows = _windows(narrow.shape[2:], weight.shape[2:], stride, padding, dilation)
    results: list[Lazy | None] = [None] * 3
    if wanted[0]:
        results[0] = (
            correlate(gradient, weight, windows, groups)
            if transposed
            else spread(gradient, weight, windows, x.shape[2:], groups)
        )
    if wanted[1]:
        results[1] = weight_gradient(wide, narrow, windows, groups)
    if wanted[2]:
        results[2] = total(gradient, [0, *range(2, gradient.ndim)])
    return results
