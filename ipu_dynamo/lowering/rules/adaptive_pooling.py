"""Pooling to a given size. Output `o` of `m` covers the inputs from `floor(o * n / m)` to `ceil((o + 1) * n / m)`.

The relation is symmetric, so the outputs that cover an input are found by the same formula, with the sizes swapped.
"""

from collections.abc import Callable
from typing import Any

import torch

from ipu_dynamo.codegen.loops.expressions import (
    HALF_TYPES,
    Expr,
    all_of,
    as_expr,
    compute_type,
    guarded,
    identity_of,
    index_of,
    is_less,
    maximum,
    minimum,
    value_of,
    where,
)
from ipu_dynamo.codegen.loops.indices import Index, Shape, ceil_divide, product, typical
from ipu_dynamo.lowering.registry import expected, lowers
from ipu_dynamo.lowering.rules.indexing import checked
from ipu_dynamo.lowering.rules.pooling import UNROLLED_TAPS, peaks_and_positions, sent_back
from ipu_dynamo.lowering.tensors.bands import banded_sum
from ipu_dynamo.lowering.tensors.context import Unsupported
from ipu_dynamo.lowering.tensors.lazy import Lazy
from ipu_dynamo.lowering.tensors.reduce import reduce

aten = torch.ops.aten


def _bounds(position: Index, outputs: Index, inputs: Index) -> tuple[Index, Index]:
    return position * inputs // outputs, ceil_divide((position + 1) * inputs, outputs)


def _windows_of_each(outputs: Index, inputs: Index) -> Lazy:
    """The start and the stop of each output's window."""

    def bound(index: Shape) -> Expr:
        return where(is_less(index[0], 1), *map(value_of, _bounds(index[1], outputs, inputs)))

    return Lazy((2, outputs), torch.int64, bound)


def _longest(outputs: Index, inputs: Index) -> Index:
    if isinstance(outputs, int) and isinstance(inputs, int):
        return max((stop - start for start, stop in (_bounds(o, outputs, inputs) for o in range(outputs))), default=0)  # type: ignore[type-var]
    return inputs // outputs + 2


def _over_windows(
    source: Shape, shape: Shape, count: int, dtype: torch.dtype, reduction: str, term: Callable[[Shape, Shape], Expr]
) -> Lazy:
    """Reduce `term(source index, result index)` over each window of the last `count` dimensions."""
    ndim, sizes = len(shape), list(zip(shape[-count:], source[-count:]))

    def element(index: Shape) -> Expr:
        output, taps = index[:ndim], index[ndim:]
        bounds = [_bounds(position, *pair) for position, pair in zip(output[-count:], sizes)]
        place = [start + tap for (start, _), tap in zip(bounds, taps)]
        inside = all_of(is_less(position, stop) for position, (_, stop) in zip(place, bounds))
        return guarded(inside, term((*output[:-count], *place), output).to(dtype), identity_of(reduction, dtype))

    terms = Lazy((*shape, *(_longest(*pair) for pair in sizes)), dtype, element)
    return reduce(terms, range(ndim, terms.ndim), reduction, UNROLLED_TAPS).reshape(shape)


def _per_area(x: Lazy, source: Shape, count: int) -> Lazy:
    """Each element of a pooled tensor, divided by the size of its window."""

    def element(index: Shape) -> Expr:
        bounds = map(_bounds, index[-count:], x.shape[-count:], source[-count:])
        return x[index] / value_of(product(stop - start for start, stop in bounds)).to(compute_type(x.dtype))

    return Lazy(x.shape, compute_type(x.dtype), element)


def _register(count: int, average: Any, average_backward: Any, largest: Any, largest_backward: Any) -> None:
    @lowers(average)
    def average_pool(x: Lazy, _: Any) -> Lazy:
        x.keep()
        sums = _over_windows(x.shape, expected().shape, count, compute_type(x.dtype), "add", lambda place, _: x[place])
        return _per_area(sums, x.shape, count)

    @lowers(average_backward)
    def average_pool_backward(gradient: Lazy, x: Lazy) -> Lazy:
        shares = _per_area(gradient, x.shape, count).keep()
        if shares.memory_order()[-1] == x.ndim - 1 and typical(shares.shape[-1]) > 1:  # vectors would be gathers
            for dim in reversed(range(x.ndim - count, x.ndim)):
                shares = banded_sum(shares, dim, _windows_of_each(x.shape[dim], shares.shape[dim]))
            return shares
        return _over_windows(shares.shape, x.shape, count, shares.dtype, "add", lambda place, _: shares[place])

    @lowers(largest)
    def max_pool(x: Lazy, _: Any) -> tuple[Lazy, Lazy]:
        shape = expected().shape
        return peaks_and_positions(x, count, lambda _, *args: _over_windows(x.shape, shape, count, *args))

    lowers(largest_backward)(lambda gradient, x, chosen: _sent_back(gradient, x, count, chosen))


def _sent_back(gradient: Lazy, x: Lazy, count: int, chosen: Lazy) -> Lazy:
    return sent_back(gradient, x, count, checked(chosen, product(x.shape[-count:])).keep())


def _register_fractional(count: int, forward: Any, backward: Any) -> None:
    """Windows of a fixed size, at uneven steps whose phase is drawn for each plane."""

    @lowers(forward)
    def max_pool(x: Lazy, taps: Shape, outputs: Shape, draws: Lazy) -> tuple[Lazy, Lazy]:
        if x.dtype in HALF_TYPES:
            raise Unsupported
        shape, leading = expected().shape, x.ndim - count

        def start(dim: int, output: Shape) -> Index:
            # Eager reads a 2-d pool's draws from the last dimension to the first.
            draw = draws[(*(0, *output[:leading])[-2:], 1 - dim if count == 2 else dim)]
            last, position = x.shape[leading + dim] - taps[dim], value_of(output[leading + dim])
            step = as_expr(last, x.dtype) / maximum(as_expr(outputs[dim] - 1, x.dtype), 1)
            offset = ((draw + position) * step).to(torch.int64) - (draw * step).to(torch.int64)
            offset = where(position < value_of(outputs[dim] - 1), offset, value_of(last))
            return index_of(minimum(maximum(offset, 0), value_of(last)), last + 1)

        def over_windows(_: Lazy, dtype: torch.dtype, reduction: str, term: Callable[[Shape, Shape], Expr]) -> Lazy:
            def element(index: Shape) -> Expr:
                place = (start(dim, index) + tap for dim, tap in enumerate(index[x.ndim :]))
                return term((*index[:leading], *place), index[: x.ndim]).to(dtype)

            terms = Lazy((*shape, *taps), dtype, element)
            return reduce(terms, range(x.ndim, terms.ndim), reduction).reshape(shape)

        return peaks_and_positions(x, count, over_windows)

    lowers(backward)(lambda gradient, x, _, __, chosen: _sent_back(gradient, x, count, chosen))


_register_fractional(2, aten.fractional_max_pool2d, aten.fractional_max_pool2d_backward)
_register_fractional(3, aten.fractional_max_pool3d, aten.fractional_max_pool3d_backward)
_register(
    2,
    *(aten._adaptive_avg_pool2d, aten._adaptive_avg_pool2d_backward),
    *(aten.adaptive_max_pool2d, aten.adaptive_max_pool2d_backward),
)
_register(
    3,
    *(aten._adaptive_avg_pool3d, aten._adaptive_avg_pool3d_backward),
    *(aten.adaptive_max_pool3d, aten.adaptive_max_pool3d_backward),
)
