"""Compute only the rows that are read.

A classifier reads one token of a transformer's last layer, and a language model only the logits of its last position.
Going backwards, each task that works row by row keeps the rows that later ones read, and so reads fewer itself.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from ipu_dynamo.codegen.loops.expressions import Buffer, Checked, Load
from ipu_dynamo.codegen.loops.indices import (
    Axis,
    Index,
    bounds,
    extents,
    is_nonnegative,
    is_uniform,
    is_within,
    positions,
    product,
    stride_along,
    typical,
)
from ipu_dynamo.codegen.loops.nodes import descendants, leaves_of, of_type, substitute
from ipu_dynamo.codegen.target import Cpu
from ipu_dynamo.lowering.kernels import domains
from ipu_dynamo.lowering.kernels.attention import Attention
from ipu_dynamo.lowering.kernels.gemm.product import Product
from ipu_dynamo.lowering.kernels.gemm.tiling import Reading, choose_tiling
from ipu_dynamo.lowering.kernels.nest import Nest
from ipu_dynamo.lowering.products.reading import sizes_of
from ipu_dynamo.lowering.tasks import Task, Work
from ipu_dynamo.lowering.tensors.context import Lowering

_MOST_READ = 0.5  # of a tensor. Beyond it, the loops that no longer fuse can cost more than is saved


class _Rows(NamedTuple):
    first: Index
    step: Index
    number: Index


def without_unread_rows(tasks: Sequence[Task], owned: set[Buffer], lowering: Lowering) -> list[Task]:
    readers: defaultdict[Buffer, list[Work]] = defaultdict(list)
    result = []
    for task in reversed(tasks):
        work, (target, axes) = task.work, _rows_of(task.work)
        # What is hoisted is computed once, for calls that may each read other rows.
        if target is not None and target.buffer in owned and lowering.level_of([target.buffer]) >= lowering.depth:
            reads = _sparse_reads(readers[target.buffer], target.buffer)
            for axis in axes if reads else ():
                if (rows := _rows_read(target.index, axis, reads)) is not None and not _checks_along(work, axis):
                    work = _narrowed(work, axis, rows, lowering.target)
        for buffer in work.buffers():
            readers[buffer].append(work)
        result.append(Task(work, task.origin))
    return result[::-1]


def _rows_of(work: Work) -> tuple[Load | None, Sequence[Axis]]:
    """Its result, and the axes along which any part of that can be computed alone."""
    if isinstance(work, Nest) and len(work.statements) == 1:
        return work.statements[0].target, work.outer
    if isinstance(work, Product) and stride_along(work.left.index, work.axes.step) == 1 and not work.tiling.stages_left:
        return work.statements[0].target, [work.axes.row]
    if isinstance(work, Attention) and not (work.is_trained or work.problem.is_causal):
        return work.out, [work.problem.axes[2]]
    return None, ()


def _checks_along(work: Work, axis: Axis) -> bool:
    """A bad index must raise, as in eager, even in a row that nothing reads."""
    return any(axis in check.leaves for check in of_type(Checked, descendants(work)))


def _loads_of(work: Work, buffer: Buffer) -> list[Load] | None:
    """None unless they are all that it reads of the buffer."""
    if isinstance(work, Nest):
        return [load for statement in work.statements for load in statement.value.loads if load.buffer is buffer]
    if isinstance(work, Product) and buffer not in leaves_of((work.right, work.decoding, work.statements)):
        return [work.left]
    if isinstance(work, Attention) and buffer not in leaves_of(work.problem.with_(query=None)):
        return [load for load in work.problem.query.loads if load.buffer is buffer]
    return None


def _sparse_reads(readers: Iterable[Work], buffer: Buffer) -> list[Index]:
    """The indices at which a buffer is read, or none if they may cover much of it."""
    reads = []
    for reader in readers:
        loads = _loads_of(reader, buffer)
        if loads is None or not all(map(_is_sparse, loads)):
            return []
        reads += [load.index for load in loads]
    return reads


def _is_sparse(load: Load) -> bool:
    """A load of words counts in other units than its buffer."""
    points = product(extents(of_type(Axis, leaves_of(load.index))))
    return load.dtype == load.buffer.dtype and typical(points) <= typical(load.buffer.size) * _MOST_READ


def _rows_read(written: Index, axis: Axis, reads: Sequence[Index]) -> _Rows | None:
    """The positions along an axis that the reads come to, if all come to the same few, evenly spaced."""
    stride = stride_along(written, axis)
    if stride is None or not is_nonnegative(stride - 1) or _position(written, stride, axis) != axis.index:
        return None
    found = {_evenly_spaced(_position(index, stride, axis), axis.extent) for index in reads}
    rows = found.pop()
    return rows if rows and not found and typical(rows.number) <= typical(axis.extent) * _MOST_READ else None


def _position(index: Index, stride: Index, axis: Axis) -> Index:
    """`index // stride % axis.extent`, with no division left where its result is the same for every element."""

    def divided(numerator: Index, denominator: Index) -> Index:
        ends = {end // denominator for end in bounds(numerator) or ()}
        return ends.pop() if len(ends) == 1 else numerator // denominator

    steps = divided(index, stride)
    return steps - divided(steps, axis.extent) * axis.extent


def _evenly_spaced(position: Index, extent: Index) -> _Rows | None:
    may_be_empty = not is_nonnegative(extent - 1)  # then a masked load reads a row that does not exist
    if may_be_empty or not is_within(position, extent):
        return None
    match of_type(Axis, leaves_of(position)):
        case []:
            return _Rows(position, 0, 1) if is_uniform(position) else None
        case [axis] if (step := stride_along(position, axis)) is not None and is_nonnegative(step - 1):
            first = position - step * axis.index
            return _Rows(first, step, axis.extent) if is_uniform(first) else None
    return None


def _narrowed(work: Work, old: Axis, rows: _Rows, target: Cpu) -> Work:
    new = Axis(old.name, rows.number)
    values = {old: rows.first + rows.step * positions([new])[0]}
    if isinstance(work, Nest):
        outer = tuple(new if axis is old else axis for axis in work.outer)
        return domains.normalized(Nest(substitute(work.statements, values), outer, work.inner))
    if isinstance(work, Attention):
        axes = tuple(new if axis is old else axis for axis in work.problem.axes)
        return substitute(work.with_(problem=work.problem.with_(axes=axes)), values)
    assert isinstance(work, Product)
    work, before = substitute(work.with_(axes=work.axes.with_(row=new)), values), work.tiling
    if before.shape.pieces:
        return work
    tiling = choose_tiling(sizes_of(work.axes), Reading(before.mode, before.shape), work.left.dtype.itemsize, target)
    return work.with_(tiling=replace(tiling, depth_block=before.depth_block))
