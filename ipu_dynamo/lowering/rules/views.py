"""Ops that only re-index a tensor. They cost nothing: whoever reads the result reads the source."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from ipu_dynamo.codegen.loops.expressions import index_of, maximum, value_of, where
from ipu_dynamo.codegen.loops.indices import Index, Shape, dot, is_nonnegative
from ipu_dynamo.ir.primitives import ops
from ipu_dynamo.lowering.host import eager_order
from ipu_dynamo.lowering.registry import VIEWS, expected, lowers, wrap_dims
from ipu_dynamo.lowering.tasks import View
from ipu_dynamo.lowering.tensors.context import Unsupported, current
from ipu_dynamo.lowering.tensors.lazy import Lazy, assign, full, replaced, stored
from ipu_dynamo.lowering.tensors.sizes import to_index, to_shape

aten, prims = torch.ops.aten, torch.ops.prims


@lowers(aten.alias, aten.clone, aten.detach, aten.lift_fresh_copy, aten.lift_fresh, prims.copy_strided, kind=VIEWS)
def identity(x: Lazy, *_: Any, **__: Any) -> Lazy:
    return x


@lowers(ops.opaque)
def opaque(x: Lazy) -> Lazy:
    return x.keep()


@lowers(aten.view.default, aten._unsafe_view, aten.squeeze, aten.unsqueeze, kind=VIEWS)
def reshape(x: Lazy, *_: Any) -> Lazy:
    return x.reshape(expected().shape)


@lowers(aten.view.dtype)
def reinterpret(x: Lazy, dtype: torch.dtype) -> Lazy:
    if dtype.itemsize != x.dtype.itemsize or torch.bool in (dtype, x.dtype):
        raise Unsupported
    return Lazy(x.shape, dtype, lambda index: x[index].bits_as(dtype))


@lowers(aten.expand, kind=VIEWS)
def expand(x: Lazy, *_: Any, **__: Any) -> Lazy:
    return x.expand(expected().shape)


@lowers(aten.permute, kind=VIEWS)
def permute(x: Lazy, dims: Sequence[int]) -> Lazy:
    return x.permute([dim % x.ndim for dim in dims])


@lowers(aten.transpose.int, aten.t, kind=VIEWS)
def transpose(x: Lazy, first: int = 0, second: int = -1) -> Lazy:
    dims = list(range(x.ndim))
    if dims:
        dims[first], dims[second] = dims[second], dims[first]
    return x.permute(dims)


def from_start(position: Index, extent: Index) -> Index:
    """A position that may count from the end, as one that counts from the start."""
    if is_nonnegative(position) or is_nonnegative(-position - 1):
        return position if is_nonnegative(position) else position + extent
    return index_of(where(value_of(position) < 0, value_of(position + extent), value_of(position)))


def slice_start(start: Index | None, extent: Index) -> Index:
    """Where a slice begins. A start past the end gives an empty slice, so only the low side needs clamping."""
    position = from_start(start or 0, extent)
    if isinstance(position, int):
        return max(position, 0)
    return position if is_nonnegative(position) else index_of(maximum(value_of(position), 0))


@lowers(aten.slice.Tensor, kind=VIEWS)
def slice_(x: Lazy, dim: int = 0, start: Index | None = None, end: Index | None = None, step: Index = 1) -> Lazy:
    dim %= x.ndim
    return x.narrow(dim, slice_start(start, x.shape[dim]), expected().shape[dim], step)


@lowers(aten.select.int, kind=VIEWS)
def select(x: Lazy, dim: int, position: Index) -> Lazy:
    dim %= x.ndim
    position = from_start(position, x.shape[dim])
    return x.reindex(expected().shape, lambda index: (*index[:dim], position, *index[dim:]))


@lowers(aten.split.Tensor, aten.split_with_sizes, kind=VIEWS)
def split(x: Lazy, _: Any, dim: int = 0) -> list[Lazy]:
    dim %= x.ndim
    parts: list[Lazy] = []
    start: Index = 0
    for number in range(len(current().node.meta["val"])):
        parts.append(x.narrow(dim, start, expected(number).shape[dim]))
        start += parts[-1].shape[dim]
    return parts


@lowers(aten.flip, kind=VIEWS)
def flip(x: Lazy, dims: Sequence[int]) -> Lazy:
    flipped = wrap_dims(dims, x.ndim) if dims else []
    return x.reindex(
        x.shape, lambda index: [n - 1 - i if d in flipped else i for d, (i, n) in enumerate(zip(index, x.shape))]
    )


@lowers(aten.roll.default)
def roll(x: Lazy, shifts: Sequence[Index], dims: Sequence[int] = ()) -> Lazy:
    if len(shifts) != max(len(dims), 1):
        raise Unsupported
    if 0 in x.shape or x.ndim == 0:
        return x
    if not dims:
        return roll(x.reshape((x.numel,)), shifts, [0]).reshape(x.shape)
    steps: list[Index] = [0] * x.ndim
    for dim, shift in zip(dims, shifts):
        steps[dim] -= shift
    return x.keep_unless_cheap().reindex(
        x.shape, lambda index: [(i + step % n) % n for i, step, n in zip(index, steps, x.shape)]
    )


@lowers(aten.repeat)
def repeat(x: Lazy, _: Any) -> Lazy:
    shape = expected().shape
    return x.keep_unless_cheap().reindex(
        shape, lambda index: [i % n for i, n in zip(index[len(shape) - x.ndim :], x.shape)]
    )


def diagonal_source(ndim: int, offset: int = 0, first: int = 0, second: int = 1) -> Callable[[Shape], list[Index]]:
    """Where each element of a diagonal is in the whole tensor."""
    starts = {first % ndim: max(-offset, 0), second % ndim: max(offset, 0)}

    def source(index: Shape) -> list[Index]:
        others = iter(index)
        return [index[-1] + starts[dim] if dim in starts else next(others) for dim in range(ndim)]

    return source


@lowers(aten.diagonal.default, kind=VIEWS)
def diagonal(x: Lazy, *where: Any) -> Lazy:
    return x.reindex(expected().shape, diagonal_source(x.ndim, *where))


@lowers(aten.unfold, kind=VIEWS)
def unfold(x: Lazy, dim: int, size: Index, step: Index) -> Lazy:
    if x.ndim == 0:
        return x.expand(expected().shape)
    dim %= x.ndim
    return x.keep_unless_cheap().reindex(
        expected().shape, lambda index: replaced(index[:-1], dim, index[dim] * step + index[-1])
    )


def _laid_out_like(x: Lazy, traced: torch.Tensor) -> View:
    strides, view = to_shape(traced.stride()), x.store_dense(eager_order(traced))
    if view.layout() == view.with_(strides=strides).layout():
        return view
    span = 1 + dot([extent - 1 for extent in x.shape], strides)
    with_gaps = View(current().allocate((span,), x.dtype).buffer, x.shape, strides)
    assign(with_gaps, x)
    return with_gaps


@lowers(aten.as_strided)
def as_strided(x: Lazy, shape: Shape, strides: Shape, *_: Any) -> Lazy:
    """A pass has made `x` the storage's owner. It is stored in eager's layout, which the strides refer to."""
    node = current().node
    assert isinstance(node.args[0], fx.Node)
    if 0 in shape:
        return full(shape, 0, x.dtype)
    owner, view = node.args[0].meta["val"], x.as_view()
    eager = View(view.buffer, x.shape, to_shape(owner.stride())) if view else None
    if view is None or eager is None or view.layout() != eager.layout():
        view = _laid_out_like(x, owner)
    offset = to_index(node.meta["val"].storage_offset() - owner.storage_offset())
    return stored(View(view.buffer, tuple(shape), tuple(strides), view.offset + offset))


@lowers(ops.row_major.default)
def row_major(x: Lazy) -> Lazy:
    return stored(x.store_dense(range(x.ndim)))
