"""Tensors put together from parts: concatenation, padding, and overwriting a region."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ipu_dynamo.codegen.loops.expressions import Constant, loads_in
from ipu_dynamo.codegen.loops.indices import Index, Shape, axes_for, dot, is_nonnegative, is_within, positions, typical
from ipu_dynamo.lowering.host import eager_order
from ipu_dynamo.lowering.kernels import domains
from ipu_dynamo.lowering.kernels.scatter import Scatter
from ipu_dynamo.lowering.registry import expected, lowers
from ipu_dynamo.lowering.rules.views import diagonal_source, from_start, slice_start
from ipu_dynamo.lowering.tasks import Copy, View
from ipu_dynamo.lowering.tensors.context import Unsupported, current
from ipu_dynamo.lowering.tensors.lazy import Lazy, assign, is_dense, replaced, stored
from ipu_dynamo.lowering.tensors.sizes import to_index, to_shape

aten = torch.ops.aten


@lowers(aten.cat)
def cat(tensors: Sequence[Lazy], dim: int = 0) -> Lazy:
    return joined(tensors, dim, *expected())


def joined(tensors: Sequence[Lazy], dim: int, shape: Shape, dtype: torch.dtype) -> Lazy:
    """Each part is written straight into its place, by the kernel that computes it."""
    parts = [tensor for tensor in tensors if 0 not in tensor.shape]
    if len(parts) < 2:
        return (parts or tensors)[0]
    dim %= len(shape)
    result = current().allocate(shape, dtype, max(parts, key=lambda part: typical(part.numel)).memory_order())
    start: Index = 0
    for part in parts:
        assign(View(result.buffer, part.shape, result.strides, start * result.strides[dim]), part)
        start += part.shape[dim]
    return stored(result)


@lowers(aten.constant_pad_nd)
def constant_pad(x: Lazy, padding: Sequence[Index], value: Any = 0) -> Lazy:
    before = [0] * (x.ndim - len(padding) // 2) + list(padding[::2])[::-1]
    return x.pad(before, expected().shape, value)


def updatable(x: Lazy, order: Sequence[int] | None = None) -> View:
    """A copy of `x` to scatter into. Scheduling drops the copy if nothing needs the old contents afterwards."""
    lowering, view = current(), x.as_view()
    result = lowering.allocate(x.shape, x.dtype, order or x.memory_order())
    if view is not None and view.fills_buffer:
        lowering.add(Copy(result, view))
    else:
        assign(result, x)
    return result


def read_before(x: Lazy, value: Lazy) -> Lazy:
    """`value`, stored first if it reads the old contents of `x`, so that an update of `x` can run in place."""
    if not x.sample().leaves & {load.buffer for load in loads_in(value.sample())}:
        return value
    before = current().allocate(value.shape, value.dtype, value.memory_order())
    assign(before, value)
    return stored(before)


def _overwritten(x: Lazy, source: Lazy, region: Callable[[Lazy], Lazy]) -> Lazy:
    if 0 in source.shape:
        return x
    axes, value = axes_for(source.shape), read_before(x, source.to(x.dtype))
    result = updatable(x)
    target = region(stored(result))[positions(axes)]
    parallel = domains.in_memory_order(axes, target.index)  # type: ignore[attr-defined]
    current().add(Scatter(parallel, (), target, value.sample(), None))  # type: ignore[arg-type]
    return stored(result)


@lowers(aten.slice_scatter)
def slice_scatter(x: Lazy, source: Lazy, dim: int = 0, start: Any = None, end: Any = None, step: Index = 1) -> Lazy:
    if source.shape == x.shape:
        return source
    dim %= x.ndim
    first, filling = slice_start(start, x.shape[dim]), x.sample()
    is_most = 4 * typical(source.shape[dim]) >= 3 * typical(x.shape[dim])
    if isinstance(filling, Constant) and isinstance(first, int) and step == 1 and is_most:  # it is only a margin
        return source.to(x.dtype).pad(replaced([0] * x.ndim, dim, first), x.shape, filling)
    return _overwritten(x, source, lambda t: t.narrow(dim, first, source.shape[dim], step))


@lowers(aten.select_scatter)
def select_scatter(x: Lazy, source: Lazy, dim: int, position: Index) -> Lazy:
    dim %= x.ndim
    position = from_start(position, x.shape[dim])
    return _overwritten(x, source, lambda t: t.reindex(source.shape, lambda i: (*i[:dim], position, *i[dim:])))


@lowers(aten.diagonal_scatter)
def diagonal_scatter(x: Lazy, source: Lazy, *where: Any) -> Lazy:
    return _overwritten(x, source, lambda t: t.reindex(source.shape, diagonal_source(x.ndim, *where)))


@lowers(aten.as_strided_scatter)
def as_strided_scatter(x: Lazy, source: Lazy, shape: Shape, strides: Shape, offset: Index | None = None) -> Lazy:
    """The strides refer to eager's layout of `x`, and the offset to the start of its storage."""
    traced = current().node.args[0].meta["val"]  # type: ignore[union-attr]
    order, start = eager_order(traced), 0 if offset is None else offset - to_index(traced.storage_offset())
    is_inside = is_nonnegative(start) and is_within(start + dot((n - 1 for n in shape), strides), x.numel)
    if not is_inside or not is_dense(View(x.store().buffer, x.shape, to_shape(traced.stride())), order) or 0 in strides:
        raise Unsupported
    laid_out = x.permute(order)
    flat = laid_out.reshape((x.numel,))
    flat = _overwritten(flat, source, lambda t: t.reindex(shape, lambda index: (start + dot(index, strides),)))
    return flat.reshape(laid_out.shape).permute([order.index(dim) for dim in range(x.ndim)])
